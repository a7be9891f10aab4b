"""Pytrees as a few arrays: each array that enters or leaves a compiled call costs about a microsecond."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib import xla_client

# A larger leaf stays an array of its own, which a compiled call can then change in place.
_LARGEST_PACKED = 512


@functools.cache
def _inline_cpu() -> Any:
    # JAX's own client hands each call to another thread, which triples the time of a live round. The setting
    # that stops it is global and is read once, so the live round has a client of its own.
    client: Any = xla_client.make_cpu_client(asynchronous=False)
    return client.devices()[0]


def place(arrays: Sequence[np.ndarray]) -> tuple[jax.Array, ...]:
    """Copies of these arrays on the device that plays live rounds."""
    return tuple(jax.device_put([np.array(array) for array in arrays], _inline_cpu()))


def raw(leaf: Any) -> Any:
    """A leaf as plain numbers: a random key gives its bits."""
    return jax.random.key_data(leaf) if _key_kind(leaf) else leaf


def like(array: Any, leaf: Any) -> Any:
    """The inverse of `raw`, for an array that stands in for `leaf`."""
    kind = _key_kind(leaf)
    return jax.random.wrap_key_data(array, impl=kind) if kind else array


def _key_kind(leaf: Any) -> Any:
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_impl(leaf) if is_key else None


class _Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    key_kind: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def packed(self) -> bool:
        return self.size <= _LARGEST_PACKED and self.dtype.kind in "biuf"


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a pytree's leaves lie: the small ones in one float64 vector, followed by the large ones."""

    structure: Any
    leaves: tuple[_Leaf, ...]

    @classmethod
    def of(cls, tree: Any) -> Self:
        """The layout of this tree, and of every tree with its shapes."""
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(_Leaf(np.shape(raw(x)), jnp.result_type(raw(x)), _key_kind(x)) for x in leaves))

    @functools.cached_property
    def nbytes(self) -> int:
        """The memory that one such tree takes."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in self.leaves)

    def pack(self, tree: Any, xp: Any) -> tuple[Any, ...]:
        """The tree's arrays, made with the array module `xp`."""
        small, large = [], []
        for leaf, value in zip(self.leaves, self.structure.flatten_up_to(tree), strict=True):
            array = xp.asarray(raw(value), leaf.dtype)
            if not leaf.packed:
                large.append(array)
            elif leaf.size:
                # A float64 holds any narrower number exactly, and a 64-bit integer as its bits.
                small.append(array.ravel().view(float) if leaf.dtype.itemsize == 8 else array.ravel().astype(float))
        return (*([xp.concatenate(small)] if small else []), *large)

    def unpack(self, arrays: Sequence[Any]) -> Any:
        """The inverse of `pack`."""
        rest, start, values = iter(arrays), 0, []
        vector: Any = next(rest) if any(leaf.packed and leaf.size for leaf in self.leaves) else np.empty(0)
        for leaf in self.leaves:
            if leaf.packed:
                part, start = vector[start : start + leaf.size], start + leaf.size
                array = (part.view if leaf.dtype.itemsize == 8 else part.astype)(leaf.dtype).reshape(leaf.shape)
            else:
                array = next(rest)
            values.append(jax.random.wrap_key_data(array, impl=leaf.key_kind) if leaf.key_kind else array)
        return self.structure.unflatten(values)
