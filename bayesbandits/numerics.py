"""Precision, pytrees, padding and random keys: the conventions that all compiled code shares."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.extend.random import define_prng_impl
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from bayesbandits.code_memory import guard_mappings
from bayesbandits.forks import refuse_if_forked

# Everything that compiles imports this module.
guard_mappings()


def in_float64[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` in float64 without changing the caller's JAX settings."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        refuse_if_forked()
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return wrapped


def wrap_in_float64(cls: type) -> None:
    """Make a class's public methods run in float64, since users call them outside any driver too."""
    for name, member in list(vars(cls).items()):
        if callable(member) and not isinstance(member, staticmethod | type) and not name.startswith("_"):
            setattr(cls, name, in_float64(member))


def compiled_method[**P, T](method: Callable[P, T]) -> Callable[P, T]:
    """`jit` for a method of a hashable object."""
    return jax.jit(method, static_argnums=0)


def static(**kwargs: Any) -> Any:
    """Mark a field of a `pytree` as part of its structure: it is hashed, and a change recompiles."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that JAX can carry through `jit`, `vmap` and `scan`."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))


def padded_size(size: int, smallest: int = 64) -> int:
    """Round up to a power of two, so that inputs of any size need few compiles."""
    return max(smallest, 1 << max(size - 1, 0).bit_length())


def padded_rows(rows: int) -> int:
    """The padded length for this many rows. The lengths lie far apart: each is a compile, and padding is skipped."""
    return 2 ** (4 * math.ceil((math.log2(max(rows, 1024)) - 2) / 4) + 2) if rows <= 2**14 else padded_size(rows, 2**17)


def is_key(leaf: object) -> bool:
    """Whether a pytree's leaf is a random key."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def plain_leaf(leaf: ArrayLike) -> ArrayLike:
    """A leaf as plain numbers: a random key gives its bits."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def named_leaves(tree: object) -> dict[str, np.ndarray]:
    """A pytree's arrays, by their dotted paths."""
    return {_dotted(path): np.asarray(plain_leaf(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)}


def with_named_leaves[T](template: T, arrays: Mapping[str, np.ndarray]) -> T:
    """The inverse of `named_leaves`, in the structure of `template`."""

    def filled(path: jax.tree_util.KeyPath, leaf: Array) -> ArrayLike:
        array = arrays[_dotted(path)]
        return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(leaf)) if is_key(leaf) else array

    return jax.tree.map_with_path(filled, template)


def _dotted(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def same_types[T](new: T, old: T) -> T:
    """`new` in the dtypes of `old`, which a loop must keep."""
    return jax.tree.map(
        lambda new, old: new if getattr(new, "dtype", None) == old.dtype else jnp.asarray(new, old.dtype), new, old
    )


@functools.cache
def normal_quadrature(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Hermite nodes and weights for an expectation under the standard normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, weights / weights.sum()


@functools.cache
def stratified_noise(count: int, size: int) -> np.ndarray:
    """Fixed draws of standard normal noise in opposite pairs, where each entry has exactly unit variance."""
    half = count // 2
    levels = scipy.special.ndtri(0.5 + (np.arange(half) + 0.5) / count)
    rng = np.random.RandomState(0)
    noise = levels[rng.rand(half, size).argsort(0)] * rng.choice([-1, 1], (half, size)) / np.sqrt(np.mean(levels**2))
    return np.vstack([noise, -noise])


def standard_gamma(key: PRNGKeyArray, shape: Array) -> Array:
    """Gamma draws for exploring, without the loop that makes `jax.random.gamma` slow (Marsaglia and Tsang, 2000).

    It takes the first of three proposals that is accepted. All three fail less than once in 100,000 draws.
    """
    normal, uniform = jax.random.split(key)
    z = jax.random.normal(normal, (3, *shape.shape), jnp.float32).astype(float)
    log_u = jnp.log(jax.random.uniform(uniform, (4, *shape.shape), jnp.float32, 1e-30))
    d = shape + 2 / 3  # for a shape of one more, which the last uniform takes back
    root = 1 + z * jax.lax.rsqrt(9 * d)
    accepted = (root > 0) & (log_u[:3] < z**2 / 2 + d * (1 - root**3 + 3 * jnp.log(jnp.abs(root))))
    root = jnp.where(accepted[0], root[0], jnp.where(accepted[1], root[1], jnp.where(accepted[2], root[2], 1)))
    return jnp.maximum(d * root**3 * jnp.exp(log_u[3] / shape), 1e-300)


_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(word: Array) -> Array:
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


def _join(key: Array) -> Array:
    return (key[0].astype(jnp.uint64) << np.uint64(32)) | key[1].astype(jnp.uint64)


def _halves(word: Array) -> Array:
    return (word[..., None] >> np.array([32, 0], np.uint64)).astype(jnp.uint32)


def _stream(key: Array, shape: tuple[int, ...]) -> Array:
    return _mix(_join(key) + _GOLDEN * jnp.arange(1, np.prod(shape, dtype=int) + 1, dtype=jnp.uint64)).reshape(shape)


# SplitMix64 (Steele, Lea and Flood, 2014) fuses into the kernel that uses its bits. JAX's default generator
# is a loop of its own on a CPU, which costs more than the rest of a live round.
_SPLITMIX = define_prng_impl(
    key_shape=(2,),
    seed=in_float64(lambda seed: _halves(_mix(seed.astype(jnp.uint64) + _GOLDEN))),
    split=in_float64(lambda key, shape: _halves(_stream(key, shape))),
    fold_in=in_float64(
        lambda key, data: _halves(_mix(_join(key) ^ _mix(jnp.asarray(data).astype(jnp.uint64) + _GOLDEN)))
    ),
    random_bits=in_float64(
        lambda key, bits, shape: (_stream(key, shape) >> np.uint64(64 - bits)).astype(f"uint{bits}")
    ),
    name="splitmix64",
    tag="mix",
)


@in_float64
def make_key(seed: ArrayLike) -> PRNGKeyArray:
    """A key for `jax.random` from an integer, which may be traced. `jax.random.poisson` does not take it."""
    return jax.random.key(seed, impl=_SPLITMIX)


def with_usable_key[T](draw: Callable[[PRNGKeyArray], T], key: PRNGKeyArray) -> T:
    """`draw(key)`, traced again with a key of JAX's default kind if it calls a sampler that takes no other."""
    try:
        return draw(key)
    except NotImplementedError as error:
        if "threefry" not in str(error):
            raise
    return draw(threefry_key(key))


def threefry_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """A key of JAX's default kind, for samplers that accept no other (Poisson, and so any NumPyro outcome)."""
    return jax.random.wrap_key_data(jax.random.key_data(key), impl="threefry2x32")
