"""A Flax NNX module with an output layer for each arm, as a function of one flat vector of weights."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from bayesbandits.beliefs.neural.perceptron import Perceptron, Weights, cut

Inputs = Float[Array, "rows inputs"]
Heads = Int[Array, " rows"]


class BuiltInPerceptron(Perceptron):
    """The built-in networks, which start at f = 0. A seed gives the same weights under any JAX version."""

    def __init__(self, inputs: int, width: int, depth: int, seed: int, paper: bool, rare: int = 0) -> None:
        """The last `rare` inputs are seldom set. Their weights start at zero, and leave the others as they are."""
        inputs -= rare
        rng, sizes = np.random.default_rng(seed), [inputs, *[width] * depth, 1]
        if paper and depth:
            # Two equal halves that cancel: f starts at zero, but its gradient does not.
            blocks = [np.ones((1, 2)), *[np.eye(2)] * (depth - 1), np.array([[1], [-1]]) / math.sqrt(2)]
            halves = [rng.normal(0, 2 / math.sqrt(width), s) for s in pairwise([inputs, *[width // 2] * depth, 1])]
            kernels = list(map(np.kron, blocks, halves, strict=True))
        else:
            kernels = [rng.normal(0, max(shape[0], 1) ** -0.5, shape) for shape in pairwise(sizes)]
            kernels[-1] *= 0
        kernels[0] = np.pad(kernels[0], [(0, rare), (0, 0)])
        super().__init__(
            [jnp.asarray(kernel.astype(np.float32)) for kernel in kernels],
            [jnp.asarray(np.zeros(size, np.float32)) for size in sizes[1:]],
            jax.nn.relu if paper else jax.nn.silu,
        )
        self.gain = math.sqrt(width) if paper else 1.0

    def __call__(self, inputs: Inputs) -> Float[Array, "rows 1"]:
        # The product with the single output column is written out, so that XLA fuses it.
        output = jnp.sum(self.hidden(inputs) * self.kernels[-1][:, 0], -1, keepdims=True)
        return self.gain * (output + self.offsets[-1][...])


class Body:
    """A copy of a module in evaluation mode, its `nnx.Param`s cut into a trunk and a head. It is equal only to itself.

    The head is one column of the output layer: of those parameters that have a column for each output, on which
    no other output depends.
    """

    def __init__(self, module: nnx.Module, inputs: int) -> None:
        module = nnx.clone(module)
        module.eval()
        parts: PyTree = nnx.split(module, nnx.Param, ...)
        self._graph, parameters, self._others = parts
        found, self._structure = jax.tree.flatten(parameters)
        leaves = [np.asarray(leaf, np.float32) for leaf in found]
        self.inputs = inputs
        self.outputs: int = jax.eval_shape(self._call, leaves, np.zeros(inputs, np.float32)).size
        self._in_head = self._output_layer(leaves)
        trunk, head = (
            [leaf for leaf, its in zip(leaves, self._in_head, strict=True) if its == side] for side in (0, 1)
        )
        self.trunk_shapes, self._head_shapes = [leaf.shape for leaf in trunk], [leaf.shape[:-1] for leaf in head]
        self.trunk = np.concatenate([np.zeros(0, np.float32), *map(np.ravel, trunk)])
        columns = [leaf.reshape(-1, self.outputs) for leaf in head]
        self.heads = np.concatenate([np.zeros((0, self.outputs), np.float32), *columns]).T

    def score(self, trunk: list[Array], head: Float[Array, " head"], row: Float[Array, " inputs"]) -> Array:
        """The module's output for one row, with these weights."""
        columns = [jnp.repeat(part[..., None], self.outputs, -1) for part in cut(head, self._head_shapes)]
        sides = iter(trunk), iter(columns)
        return self._call([next(sides[its]) for its in self._in_head], row)[0]

    def _call(self, leaves: Sequence[Array | np.ndarray], row: Array | np.ndarray) -> Float[Array, " outputs"]:
        module = nnx.merge(self._graph, jax.tree.unflatten(self._structure, leaves), self._others, copy=True)
        return module(row[None]).ravel().astype(jnp.float32)

    def _output_layer(self, leaves: list[np.ndarray]) -> list[bool]:
        fits = [leaf.shape[-1:] == (self.outputs,) for leaf in leaves]
        if self.outputs == 1:
            return fits
        # A hidden layer may have the same width, so test the gradients. Add noise first, as zero weights block them.
        rng = np.random.default_rng(0)
        jittered = [leaf + rng.normal(0, 0.01, leaf.shape).astype(np.float32) for leaf in leaves]
        probe = rng.normal(size=(16, self.inputs)).astype(np.float32)
        first = jax.jit(jax.grad(lambda leaves: jax.vmap(self._call, (None, 0))(leaves, probe)[:, 0].sum()))(jittered)
        return [
            bool(fit and gradient[..., 0].any() and not gradient[..., 1:].any())
            for fit, gradient in zip(fits, map(np.asarray, first), strict=True)
        ]


@functools.lru_cache(maxsize=32)
def built_in_body(inputs: int, width: int, depth: int, seed: int, paper: bool, rare: int) -> Body:
    """Cached, so that equal models share compiled code."""
    return Body(BuiltInPerceptron(inputs, width, depth, seed, paper, rare), inputs)


@dataclasses.dataclass(frozen=True)
class Network:
    """A body with several heads. With `common`, each is the sum of a common head and a part of its own.

    The flat weights hold the trunk, the common head if there is one, then each head, so new arms extend them.
    """

    body: Body
    heads: int
    common: bool
    shared: bool  # whether all arms have the one head

    @property
    def head_size(self) -> int:
        """The number of weights in one head."""
        return self.body.heads.shape[1]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the trunk's parameters, then that of the heads."""
        return [*self.body.trunk_shapes, (self.common + self.heads, self.head_size)]

    @property
    def size(self) -> int:
        """The number of weights."""
        return sum(map(math.prod, self.shapes))

    def start(self) -> Float[np.ndarray, " weights"]:
        """The initial weights. Beside a common head the others start at zero, so that no arm is favoured."""
        given = self.body.heads
        if self.common:
            heads = np.pad(given.mean(0, keepdims=True), [(0, self.heads), (0, 0)])
        else:
            heads = given[np.arange(self.heads) % len(given)]
        return np.concatenate([self.body.trunk, heads.ravel()])

    def scores(self, weights: Weights, inputs: Inputs, head: Heads) -> Float[Array, " rows"]:
        """Each row's score under its head, or one row's under each. A negative head is the common one alone."""
        return self._each_row(self.body.score, weights, inputs, head)

    def linearised_in_heads(self, weights: Weights, inputs: Inputs, head: Heads) -> tuple[Array, Array]:
        """The scores, and the gradient of each with respect to its own head."""
        return self._each_row(jax.value_and_grad(self.body.score, 1), weights, inputs, head)

    def linearised(self, weights: Weights, inputs: Inputs, head: Heads) -> tuple[Array, Array]:
        """The scores, and the gradient of each with respect to all the weights."""
        one = jax.value_and_grad(lambda weights, row, head: self.scores(weights, row[None], head[None])[0])
        return jax.vmap(one, (None, 0, 0))(weights, jnp.broadcast_to(inputs, (len(head), inputs.shape[1])), head)

    def owned_by(self, heads: Array | np.ndarray) -> Array:
        """A mask over the weights that belong to the masked heads alone."""
        own = jnp.repeat(heads, self.head_size)
        return jnp.pad(own, (self.size - len(own), 0))

    def _each_row[T](
        self, function: Callable[[list[Array], Array, Array], T], weights: Weights, inputs: Inputs, head: Heads
    ) -> T:
        *trunk, heads = cut(weights, self.shapes)
        own = heads[int(self.common) :].at[head].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        own = own + heads[0] if self.common else own
        if len(inputs) == 1:  # one pass through the trunk serves every head
            return jax.vmap(function, (None, 0, None))(trunk, own, inputs[0])
        return jax.vmap(function, (None, 0, 0))(trunk, own, inputs)
