"""Rewrites a program to look entries up before it computes with them.

`(mean + spread * z)[arm]` becomes `mean + spread * z[arm]`. If nothing then reads a per-arm site whole, that
proves that a play depends on the played arm's parameters alone, and its cost is free of the number of arms.
"""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var
from jaxtyping import Array

from bayesbandits.models.analysis.program import Atom, Override, Program, Read, evaluate

# For each axis that is looked up, the atom that holds the index.
Picks = dict[int, Atom]

_ELEMENTWISE = frozenset(
    "abs add add_any and atan atan2 cbrt ceil clamp convert_element_type copy cos cosh digamma div eq erf erf_inv erfc "  # noqa: SIM905
    "exp exp2 expm1 floor ge gt integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg not or pow "
    "round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh".split()
)
_DEEPEST = 150


def looking_up_first(
    program: Program,
    position: Var,
    played: Mapping[Var, tuple[int, Array]],
    levels: Mapping[Var, tuple[int, int]],
    arms: int,
) -> Override:
    """An `Override` that runs the program with its lookups moved first.

    Args:
        position: the input that holds the played arm's position.
        played: for each per-arm input, its arm axis and the played arm's entries, with that axis kept.
        levels: for each input that holds a category, the lengths that an array over its levels may have. A level
            past the array's end gets the mean of its entries.
        arms: the number of arms. A gather from a shorter array is not rewritten, so it keeps its out-of-bounds mode.
    """
    memory: dict[tuple[object, ...], Array] = {}

    def entries(atom: Atom, picks: Picks, read: Read, depth: int = 0) -> Array:
        """The atom with each picked axis cut down to one entry."""
        picks = {axis: index for axis, index in picks.items() if atom.aval.shape[axis : axis + 1] > (1,)}
        if isinstance(atom, Var) and atom in played:
            arm_axis, own = played[atom]
            if read(atom).shape[arm_axis] == 1 or is_position(picks.get(arm_axis)):
                return _sliced(own, {axis: index for axis, index in picks.items() if axis != arm_axis}, read)
        if not picks:
            return read(atom)
        key = (atom, *((axis, id(index)) for axis, index in sorted(picks.items())))
        if key not in memory:
            equation, found = program.source.get(atom) if isinstance(atom, Var) else None, None
            if equation is not None and len(equation.outvars) == 1 and depth < _DEEPEST:
                found = _through(equation, picks, read, lambda atom, picks: entries(atom, picks, read, depth + 1))
            memory[key] = _sliced(read(atom), picks, read) if found is None else found
        return memory[key]

    def is_position(index: Atom | None) -> bool:
        return index is not None and program.original(index) is position

    def apply(equation: JaxprEqn, read: Read) -> Array | None:
        if (name := equation.primitive.name) not in ("dynamic_slice", "gather"):
            return None
        operand = equation.invars[0]
        if name == "dynamic_slice":
            shape, sizes = operand.aval.shape, equation.params["slice_sizes"]
            picks = {axis: index for axis, index in enumerate(equation.invars[1:]) if sizes[axis] == 1 < shape[axis]}
            codes = {axis: program.original(index) for axis, index in picks.items()}
            by_level = [
                axis for axis, code in codes.items() if isinstance(code, Var) and shape[axis] in levels.get(code, ())
            ]
            found = entries(operand, {axis: index for axis, index in picks.items() if axis not in by_level}, read)
            for axis in by_level:
                mean = found.mean(axis, keepdims=True).astype(found.dtype)
                found = jnp.where(read(picks[axis]) < shape[axis], _sliced(found, {axis: picks[axis]}, read), mean)
            if any(size != length for size, length in zip(sizes, found.shape, strict=True)):
                return jax.lax.dynamic_slice(found, [read(index) for index in equation.invars[1:]], sizes)
            return found
        if name == "gather" and equation.invars[1].aval.size == 1 and is_position(equation.invars[1]):
            (axis,), sizes = equation.params["dimension_numbers"].start_index_map, equation.params["slice_sizes"]
            if sizes[axis] == 1 and operand.aval.shape[axis] >= arms:
                found = entries(operand, {axis: equation.invars[1]}, read)
                return evaluate(equation, [found, jnp.zeros_like(read(equation.invars[1]))])[0]
        return None

    return apply


def _sliced(value: Array, picks: Picks, read: Read) -> Array:
    for axis, index in picks.items():
        value = jax.lax.dynamic_slice_in_dim(value, jnp.reshape(read(index), ()), 1, axis, allow_negative_indices=False)
    return value


def _is_elementwise(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "custom_jvp_call":
        return equation.primitive.name in _ELEMENTWISE
    inner = equation.params["call_jaxpr"].jaxpr.eqns
    return all(_is_elementwise(each) or not any(atom.aval.shape for atom in each.invars) for each in inner)


def _through(equation: JaxprEqn, picks: Picks, read: Read, entries: Callable[[Atom, Picks], Array]) -> Array | None:
    """The picked entries of an equation's result from those of its operands; None if the operation mixes them."""
    name, params, operands = equation.primitive.name, equation.params, equation.invars
    shape, first = equation.outvars[0].aval.shape, operands[0].aval.shape if operands else ()
    cut = tuple(1 if axis in picks else size for axis, size in enumerate(shape))

    def by_axes(axes: Sequence[int | None], atom: Atom | None = None) -> Array:
        """`axes` gives the operand's axis for each of the result's, or None where it has none."""
        atom = operands[0] if atom is None else atom
        return entries(atom, {source: index for axis, index in picks.items() if (source := axes[axis]) is not None})

    if _is_elementwise(equation):
        parts = [entries(atom, picks) for atom in operands]
        if name != "custom_jvp_call":
            return evaluate(equation, parts)[0]
        # Its custom derivative was traced for the full shape, so broadcast to that and slice the result.
        whole = [jnp.broadcast_to(part, atom.aval.shape) for part, atom in zip(parts, operands, strict=True)]
        return jax.lax.slice(evaluate(equation, whole)[0], (0,) * len(cut), cut)
    if name == "broadcast_in_dim":
        kept = params["broadcast_dimensions"]
        axes = [kept.index(axis) if axis in kept else None for axis in range(len(shape))]
        return jax.lax.broadcast_in_dim(by_axes(axes), cut, kept)
    if name == "transpose":
        return evaluate(equation, [by_axes(params["permutation"])])[0]
    if name == "squeeze" or (name == "reshape" and not params["dimensions"]):
        long = [axis for axis, size in enumerate(first) if size != 1]
        if [first[axis] for axis in long] == [size for size in shape if size != 1]:
            order = iter(long)
            return by_axes([None if size == 1 else next(order) for size in shape]).reshape(cut)
    if name in ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod"):
        return evaluate(equation, [by_axes([axis for axis in range(len(first)) if axis not in params["axes"]])])[0]
    if name in ("cumsum", "cumprod", "concatenate") and params.get("axis", params.get("dimension")) not in picks:
        return evaluate(equation, [entries(atom, picks) for atom in operands])[0]
    if name in ("slice", "dynamic_slice") and all(shape[axis] == first[axis] for axis in picks):
        if name == "dynamic_slice":
            return jax.lax.dynamic_slice(entries(operands[0], picks), [read(atom) for atom in operands[1:]], cut)
        limits = tuple(1 if axis in picks else limit for axis, limit in enumerate(params["limit_indices"]))
        return evaluate(equation, [entries(operands[0], picks)], limit_indices=limits)[0]
    if name == "dot_general":
        (summed, batch), parts, before = params["dimension_numbers"], [], 0
        for side, atom in enumerate(operands):
            free = [axis for axis in range(len(atom.aval.shape)) if axis not in (*summed[side], *batch[side])]
            parts.append(by_axes([*batch[side], *[None] * before, *free, *[None] * len(shape)], atom))
            before += len(free)
        return evaluate(equation, parts)[0]
    return None
