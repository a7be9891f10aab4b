"""Pytrees as a few arrays: each array that enters or leaves a compiled call costs about a microsecond."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from bayesbandits.jax_internals import inline_cpu
from bayesbandits.numerics import is_key, plain_leaf

# A larger leaf stays an array of its own, which a compiled call can then change in place.
_LARGEST_PACKED = 512

type Packed = Sequence[Array | np.ndarray]


def place(arrays: Packed) -> tuple[jax.Array, ...]:
    """Copies of these arrays on the device that plays live rounds."""
    return tuple(jax.device_put([np.array(array) for array in arrays], inline_cpu()))


class _Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    key_kind: Hashable  # the implementation of a random key, or None

    @classmethod
    def of(cls, leaf: Array) -> _Leaf:
        plain = plain_leaf(leaf)
        return cls(np.shape(plain), jnp.result_type(plain), jax.random.key_impl(leaf) if is_key(leaf) else None)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def packed(self) -> bool:
        return self.size <= _LARGEST_PACKED and self.dtype.kind in "biuf"


@dataclasses.dataclass(frozen=True)
class Packing:
    """Where a pytree's leaves lie: the small ones in one float64 vector, followed by the large ones."""

    structure: jax.tree_util.PyTreeDef
    leaves: tuple[_Leaf, ...]

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        """The packing of this tree, and of every tree with its shapes."""
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(map(_Leaf.of, leaves)))

    @functools.cached_property
    def nbytes(self) -> int:
        """The memory that one such tree takes."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in self.leaves)

    def pack(self, tree: PyTree, xp: ModuleType) -> Packed:
        """The tree's arrays, made with the array module `xp`."""
        small, large = [], []
        for leaf, value in zip(self.leaves, self.structure.flatten_up_to(tree), strict=True):
            array = xp.asarray(plain_leaf(value), leaf.dtype)
            if not leaf.packed:
                large.append(array)
            elif leaf.size:
                # A float64 holds any narrower number exactly, and a 64-bit integer as its bits.
                small.append(array.ravel().view(float) if leaf.dtype.itemsize == 8 else array.ravel().astype(float))
        return (*([xp.concatenate(small)] if small else []), *large)

    def unpack(self, arrays: Packed) -> PyTree:
        """The inverse of `pack`."""
        rest, start, values = iter(arrays), 0, []
        vector = next(rest) if any(leaf.packed and leaf.size for leaf in self.leaves) else np.empty(0)
        for leaf in self.leaves:
            if leaf.packed:
                part, start = vector[start : start + leaf.size], start + leaf.size
                array = (part.view if leaf.dtype.itemsize == 8 else part.astype)(leaf.dtype).reshape(leaf.shape)
            else:
                array = next(rest)
            values.append(jax.random.wrap_key_data(jnp.asarray(array), impl=leaf.key_kind) if leaf.key_kind else array)
        return self.structure.unflatten(values)
