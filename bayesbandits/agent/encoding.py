"""Plain data as JSON text beside one block of array bytes. Reading it back runs no code from the file."""

import dataclasses
import datetime
import importlib
import json
import math
from typing import Any, NamedTuple

import numpy as np

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import Schema
from bayesbandits.data.arms import Arms

# The only modules whose records a file may name.
_RECORDS_FROM = ("bayesbandits.planners.", "bayesbandits.beliefs.")
_WITH_DATA: dict[str, Any] = {"arms": Arms, "schema": Schema}


class Encoded(NamedTuple):
    """The text, in which each array is a dtype, a shape and an offset, and the bytes that those point into."""

    text: str
    arrays: bytes


class Unstorable(ValueError):
    """A value is not plain data, or a file names a record that this version lacks."""


def encode(value: Any) -> Encoded:
    """Encode numbers, text, arrays, containers of them, and this package's own records. A belief is only marked."""
    block = bytearray()

    def data(value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is list:
            return [data(item) for item in value]
        if type(value) is tuple:
            return {"tuple": data(list(value))}
        if type(value) is dict:
            return {"dict": [[data(key), data(item)] for key, item in value.items()]}
        if type(value) is bytes:
            return {"bytes": value.hex()}
        if type(value) is datetime.timedelta:
            return {"seconds": value.total_seconds()}
        if isinstance(value, Belief):
            return {"belief": None}
        for kind, cls in _WITH_DATA.items():
            if isinstance(value, cls):
                return {kind: value.to_data()}
        if hasattr(value, "dtype") and (array := np.asarray(value)).dtype.kind in "biuf":
            offset = len(block)
            block.extend(array.tobytes())
            return {"array": [array.dtype.str, array.shape, offset]}
        if type(value).__module__.startswith(_RECORDS_FROM) and _is_record(type(value)):
            return {"record": [type(value).__module__, type(value).__name__, data(fields_of(value))]}
        raise Unstorable(f"{value!r:.80} cannot be stored; use numbers, text, lists and dicts")

    return Encoded(json.dumps(data(value), separators=(",", ":")), bytes(block))


def decode(encoded: Encoded, belief: Any = None) -> Any:
    """The inverse of `encode`, with `belief` wherever one was marked."""

    def value(data: Any) -> Any:
        if type(data) is list:
            return [value(item) for item in data]
        if type(data) is not dict:
            return data
        [(kind, body)] = data.items()
        match kind:
            case "tuple":
                return tuple(value(body))
            case "dict":
                return dict(value(body))
            case "bytes":
                return bytes.fromhex(body)
            case "seconds":
                return datetime.timedelta(seconds=body)
            case "belief":
                return belief
            case "array" if np.dtype(body[0]).kind in "biuf":
                dtype, shape, offset = body
                return np.frombuffer(encoded.arrays, dtype, math.prod(shape), offset).reshape(shape).copy()
            case "record":
                return _record(*value(body))
            case _ if kind in _WITH_DATA:
                return _WITH_DATA[kind].from_data(body)
        raise Unstorable(f"the file holds a value of the unknown kind {kind!r:.40}")

    return value(json.loads(encoded.text))


def fields_of(record: Any) -> dict[str, Any]:
    """The arguments that build a dataclass or a named tuple again."""
    if isinstance(record, tuple):
        return record._asdict()  # type: ignore[attr-defined]
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.init}


def _is_record(cls: Any) -> bool:
    return isinstance(cls, type) and (dataclasses.is_dataclass(cls) or hasattr(cls, "_asdict"))


def _record(module: str, name: str, fields: dict[str, Any]) -> Any:
    try:
        cls = getattr(importlib.import_module(module), name) if module.startswith(_RECORDS_FROM) else None
        if cls is not None and _is_record(cls) and cls.__module__ == module:
            return cls(**fields)
    except ImportError, AttributeError, TypeError:
        pass
    raise Unstorable(f"the file names the record {module}.{name}, which this version of bayesbandits cannot build")
