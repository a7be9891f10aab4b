"""The dual-stream network (Duijndam, Koole and van der Mei, section 2.2), and its weights as flat vectors."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

Weights = Float[Array, " weights"]
Activation = Callable[[Array], Array]


def soft_sign(x: Array) -> Array:
    """x / √(1 + x²): smooth and bounded like tanh, and cheaper."""
    return x * jax.lax.rsqrt(1 + x * x)


class Perceptron(nnx.Module):
    """Dense layers of the given sizes, with an activation between them."""

    def __init__(self, sizes: tuple[int, ...], activation: Activation, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List(
            [nnx.Linear(*pair, kernel_init=nnx.initializers.zeros, rngs=rngs) for pair in itertools.pairwise(sizes)]
        )
        self.activation = activation

    def __call__(self, inputs: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        values = self.layers[0](inputs.astype(jnp.float32))
        for layer in self.layers[1:]:
            values = layer(self.activation(values))
        return values


class BaseStream(nnx.Module):
    """Embeds each arm's belief, and turns an embedding, pooled or not, into a value. Trained offline, then frozen."""

    def __init__(self, embed: tuple[int, ...], head: tuple[int, ...], activation: Activation, rngs: nnx.Rngs) -> None:
        self.embed = Perceptron(embed, activation, rngs)
        self.head = Perceptron(head, activation, rngs)


class Correction(nnx.Module):
    """The context stream, and the block that fuses it with what the base stream says. Trained online."""

    def __init__(
        self, context: tuple[int, ...], fusion: tuple[int, ...], activation: Activation, rngs: nnx.Rngs
    ) -> None:
        self.context = Perceptron(context, activation, rngs)
        self.fusion = Perceptron(fusion, activation, rngs)

    def __call__(self, base: Float[Array, "*batch base"], context: Float[Array, "*batch width"]) -> Array:
        stream = self.context(context)
        stream = jnp.broadcast_to(stream, (*base.shape[:-1], stream.shape[-1]))
        return self.fusion(jnp.concatenate([base.astype(stream.dtype), stream], -1))[..., 0]


class Networks(NamedTuple):
    """Both streams, and the standardisation of the context that the second one reads."""

    base: BaseStream
    correction: Correction | None
    centre: Array | float = 0.0
    gain: Array | float = 0.0

    def fused(self, base: Float[Array, "*batch base"], context: Float[Array, "*batch width"]) -> Array:
        """The fusion block's output. A context far from all earlier ones is read as if at their edge."""
        assert self.correction is not None
        return self.correction(base, jnp.clip((context - self.centre) * self.gain, -4, 4))


class Layout(NamedTuple):
    """A module without its weights. They travel as one vector, since each array passed costs a live round time."""

    module: type[BaseStream] | type[Correction]
    first: tuple[int, ...]
    second: tuple[int, ...]
    activation: Activation

    @property
    def size(self) -> int:
        """The number of weights."""
        return sum(leaf.size for leaf in jax.tree.leaves(_skeleton(self)))

    def initial(self, seed: int) -> np.ndarray:
        """Random kernels of variance 1 / inputs, and zero biases. Drawn in NumPy, which compiles nothing."""
        random = np.random.default_rng([seed, *self.first])
        parts = [
            random.normal(size=leaf.size) / max(leaf.shape[0], 1) ** 0.5 if leaf.ndim == 2 else np.zeros(leaf.size)
            for leaf in jax.tree.leaves(_skeleton(self))
        ]
        return np.concatenate(parts).astype(np.float32)

    def build(self, weights: Weights) -> Any:
        """The module with these weights."""
        leaves, structure = jax.tree.flatten(_skeleton(self))
        parts = jnp.split(weights, np.cumsum([leaf.size for leaf in leaves])[:-1])
        shaped = [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
        return jax.tree.unflatten(structure, shaped)


@functools.cache
def _skeleton(layout: Layout) -> nnx.Module:
    return jax.eval_shape(lambda: layout.module(layout.first, layout.second, layout.activation, nnx.Rngs(0)))


def pooled(embeddings: Float[Array, "*batch arms embedding"], available: Array) -> Float[Array, "*batch 1 embedding"]:
    """The mean over the available arms."""
    total = jnp.sum(jnp.where(available[:, None], embeddings, 0), -2, keepdims=True)
    return total / jnp.maximum(jnp.sum(available, dtype=embeddings.dtype), 1)
