"""The dual-stream network (Duijndam, Koole and van der Mei, section 2.2), and its weights as flat vectors."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from bayesbandits.beliefs.neural.perceptron import Activation, Perceptron, Weights, cut


def soft_sign(x: Array) -> Array:
    """x / √(1 + x²): smooth and bounded like tanh, and cheaper."""
    return x * jax.lax.rsqrt(1 + x * x)


class BaseStream(nnx.Module):
    """Embeds each arm's belief, and turns an embedding, pooled or not, into a value. Trained offline, then frozen."""

    def __init__(self, embed: Perceptron, head: Perceptron) -> None:
        self.embed, self.head = embed, head


class Correction(nnx.Module):
    """The context stream, and the block that fuses it with the base stream's output. Trained online."""

    def __init__(self, context: Perceptron, fusion: Perceptron) -> None:
        self.context, self.fusion = context, fusion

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
        """The fusion block's output. A context far from all earlier ones is clipped to four sds."""
        assert self.correction is not None
        return self.correction(base, jnp.clip((context - self.centre) * self.gain, -4, 4))


@dataclasses.dataclass(frozen=True)
class Architecture[M: (BaseStream, Correction)]:
    """A module of two perceptrons, without its weights.

    The weights are kept as one flat vector, since each array passed to compiled code adds to a live round's time.
    It holds each layer's bias and then its kernel.
    """

    module: type[M]
    first: tuple[int, ...]  # the first perceptron's layer sizes, starting with its inputs
    second: tuple[int, ...]
    activation: Activation

    @property
    def size(self) -> int:
        """The number of weights."""
        return sum(map(math.prod, self._shapes))

    def initial(self, seed: int) -> np.ndarray:
        """Random kernels of variance 1 / inputs, and zero biases. Drawn in NumPy, which compiles nothing."""
        random = np.random.default_rng([seed, *self.first])
        parts = [
            random.normal(size=math.prod(shape)) / max(shape[0], 1) ** 0.5 if len(shape) == 2 else np.zeros(shape)
            for shape in self._shapes
        ]
        return np.concatenate(parts).astype(np.float32)

    def build(self, weights: Weights) -> M:
        """The module with these weights."""
        parts, layers = cut(weights, self._shapes), len(self.first) - 1
        biases, kernels = parts[::2], parts[1::2]
        return self.module(
            Perceptron(kernels[:layers], biases[:layers], self.activation),
            Perceptron(kernels[layers:], biases[layers:], self.activation),
        )

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        layers = [*itertools.pairwise(self.first), *itertools.pairwise(self.second)]
        return [shape for inputs, outputs in layers for shape in [(outputs,), (inputs, outputs)]]


def pooled(embeddings: Float[Array, "*batch arms embedding"], available: Array) -> Float[Array, "*batch 1 embedding"]:
    """The mean over the available arms."""
    total = jnp.sum(jnp.where(available[:, None], embeddings, 0), -2, keepdims=True)
    return total / jnp.maximum(jnp.sum(available, dtype=embeddings.dtype), 1)
