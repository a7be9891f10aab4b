"""The multilayer perceptron and the flat weight vectors that the neural belief and deep value iteration share."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

Weights = Float[Array, " weights"]
Activation = Callable[[Array], Array]


class Perceptron(nnx.Module):
    """Dense float32 layers with the given kernels and biases, and an activation between them."""

    def __init__(self, kernels: Sequence[Array], biases: Sequence[Array], activation: Activation) -> None:
        # Flax orders parameters by attribute name, and a stored neural belief has its kernels first.
        self.kernels = nnx.List([nnx.Param(kernel) for kernel in kernels])
        self.offsets = nnx.List([nnx.Param(bias) for bias in biases])
        self.activation = activation

    def __call__(self, inputs: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return self.hidden(inputs) @ self.kernels[-1][...] + self.offsets[-1][...]

    def hidden(self, inputs: Float[Array, "*batch inputs"]) -> Float[Array, "*batch hidden"]:
        """The activations that the output layer reads."""
        values = inputs.astype(jnp.float32)
        for kernel, bias in list(zip(self.kernels, self.offsets, strict=True))[:-1]:
            values = self.activation(values @ kernel[...] + bias[...])
        return values


def cut(flat: Weights, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Split a flat vector into consecutive arrays of these shapes."""
    parts = jnp.split(flat, np.cumsum([math.prod(shape) for shape in shapes], dtype=int)[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]
