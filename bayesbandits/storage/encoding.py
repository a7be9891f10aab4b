"""Plain data as JSON text followed by one block of array bytes. Reading it back runs no code."""

import datetime
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

_SCALARS = frozenset({type(None), bool, int, float, str})
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

# Numbers, text, bytes, arrays, timedeltas, `Named` values, and lists, tuples and dicts of those.
type Plain = Any


class Named(NamedTuple):
    """Stands for an object that the reader builds from a name and some fields."""

    name: str
    fields: Plain


class Unstorable(ValueError):
    """A value is not plain data, or a store holds one that this version cannot build."""


def encode(value: Plain) -> bytes:
    """JSON, a line break, and the arrays. What JSON lacks is an object with one key, which starts with `$`."""
    arrays: list[bytes] = []
    size = 0

    def data(value: Plain) -> Plain:
        nonlocal size
        kind = type(value)
        if kind in _SCALARS:
            return value
        if kind is list:
            return value if _SCALARS.issuperset(map(type, value)) else list(map(data, value))
        if kind is dict:
            if all(type(key) is str and key[:1] != "$" for key in value):
                return {key: data(item) for key, item in value.items()}
            return {"$dict": [[data(key), data(item)] for key, item in value.items()]}
        if kind is tuple or kind is Named:
            return {"$tuple" if kind is tuple else "$named": data(list(value))}
        if kind is bytes:
            return {"$bytes": value.hex()}
        if kind is datetime.timedelta:
            return {"$seconds": value.total_seconds()}
        if isinstance(value, np.generic):
            return data(value.item())
        if hasattr(value, "dtype") and (array := np.asarray(value)).dtype.kind in "biuf":
            arrays.append(array.tobytes())
            size += array.nbytes
            return {"$array": [array.dtype.str, array.shape, size - array.nbytes]}
        raise Unstorable(f"{value!r:.80} cannot be stored; use numbers, text, lists and dicts")

    try:
        return b"".join([_to_json(data(value)).encode(), b"\n", *arrays])
    except RecursionError:
        raise Unstorable("a list or dict that holds itself cannot be stored; remove the loop") from None


def decode(encoded: bytes, start: int = 0) -> Plain:
    """The inverse of `encode`, for what lies from `start` on."""
    end = encoded.index(b"\n", start)
    text = encoded[start:end].decode()
    if '{"$' not in text:
        return json.loads(text)
    arrays = memoryview(encoded)[end + 1 :]

    def value(data: Mapping[str, Plain]) -> Plain:
        if len(data) != 1 or (tag := next(iter(data)))[:1] != "$":
            return data
        return untagged(tag[1:], data[tag], arrays)

    return json.loads(text, object_hook=value)


def untagged(tag: str, body: Plain, arrays: bytes | memoryview) -> Plain:
    """The value that a tag and its decoded body stand for."""
    match tag:
        case "array" if np.dtype(body[0]).kind in "biuf":
            dtype, shape, offset = body
            return np.frombuffer(arrays, dtype, math.prod(shape), offset).reshape(shape).copy()
        case "tuple":
            return tuple(body)
        case "named":
            return Named(*body)
        case "dict":
            return dict(body)
        case "bytes":
            return bytes.fromhex(body)
        case "seconds":
            return datetime.timedelta(seconds=body)
    raise Unstorable(f"the store holds a value of the unknown kind {tag!r:.40}")
