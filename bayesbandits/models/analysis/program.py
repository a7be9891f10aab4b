"""A traced function as a list of primitive operations, which can be cut, inspected and run again."""

from collections.abc import Callable, Hashable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var
from jaxtyping import Array, ArrayLike, PyTree

type Atom = Var | Literal
# A pytree with atoms in place of its arrays, such as a traced distribution. A single atom is one too.
type Atoms = PyTree[Atom]
# Gives an atom's value while a program runs.
type Read = Callable[[Atom], Array]
# Computes an equation's result in a way of its own, or returns None to have it computed as usual.
type Override = Callable[[JaxprEqn, Read], Array | None]

# Operations that only select or rearrange the entries of their first operand.
REARRANGING = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "copy", "slice", "rev", "dynamic_slice", "gather"}
)


class Program:
    """The equations that lead from a pytree of input variables to a pytree of outputs."""

    def __init__(
        self, inputs: tuple[Atoms, ...], outputs: Atoms, equations: Iterable[JaxprEqn], constants: dict[Var, np.ndarray]
    ) -> None:
        self.inputs, self.outputs, self.constants = inputs, outputs, constants
        given, self.needed, kept = set(jax.tree.leaves(inputs)), variables(outputs), []
        for equation in reversed(list(equations)):
            if any(result in self.needed and result not in given for result in equation.outvars):
                kept.append(equation)
                self.needed |= variables(equation.invars)
        self.equations = kept[::-1]
        self.source = {result: equation for equation in kept for result in equation.outvars if result not in given}

    @classmethod
    def trace(cls, function: Callable[..., PyTree], *examples: PyTree) -> Program:
        """Trace on the examples' shapes. Calls are inlined, and a repeated expression is computed once."""
        with jax.disable_jit():
            closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
        jaxpr, equations = closed.jaxpr, []
        # The first constant with each content, the first equation of each kind, and what stands in for their repeats.
        first_constants: dict[Hashable, Var] = {}
        first_equations: dict[Hashable, JaxprEqn] = {}
        same: dict[Var, Atom] = {}

        def current(atom: Atom) -> Atom:
            return atom if isinstance(atom, Literal) else same.get(atom, atom)

        constants = {}
        for variable, value in zip(jaxpr.constvars, closed.consts, strict=True):
            constants[variable] = np.asarray(value)
            same[variable] = first_constants.setdefault(_content(constants[variable]), variable)
        for equation in jaxpr.eqns:
            equation = equation.replace(invars=[current(atom) for atom in equation.invars])
            operands = tuple(_content(atom.val) if isinstance(atom, Literal) else atom for atom in equation.invars)
            # Parameters hold inner jaxprs, which compare by identity; their text compares by content.
            earlier = first_equations.setdefault((equation.primitive, operands, repr(equation.params)), equation)
            if earlier is equation:
                equations.append(equation)
            else:
                same.update(zip(equation.outvars, earlier.outvars, strict=True))
        inputs = jax.tree.unflatten(jax.tree.structure(examples), jaxpr.invars)
        return cls(
            inputs, jax.tree.unflatten(jax.tree.structure(shapes), map(current, jaxpr.outvars)), equations, constants
        )

    def giving(self, outputs: Atoms, inputs: tuple[Atoms, ...] | None = None) -> Program:
        """The part that computes other outputs, from other inputs if they are given."""
        return Program(self.inputs if inputs is None else inputs, outputs, self.equations, self.constants)

    def reads(self, inputs: Atoms) -> bool:
        """Whether the outputs depend on any of these inputs."""
        return not self.needed.isdisjoint(variables(inputs))

    def __call__(self, *arguments: PyTree, apply: Override | None = None) -> PyTree:
        """Run it. An argument that is not read may be None. `apply` is tried first on each equation."""
        values: dict[Var, PyTree] = dict(self.constants)

        def bind(variable: Var, argument: ArrayLike) -> None:
            if variable in self.needed:
                values[variable] = jnp.asarray(argument, variable.aval.dtype)

        for inputs, argument in zip(self.inputs, arguments, strict=True):
            if argument is not None:
                jax.tree.map(
                    bind, inputs, {key: argument.get(key) for key in inputs} if type(inputs) is dict else argument
                )

        def read(atom: Atom) -> Array:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in self.equations:
            result = None if apply is None else apply(equation, read)
            results = evaluate(equation, map(read, equation.invars)) if result is None else [result]
            values.update(zip(equation.outvars, results, strict=True))
        return jax.tree.map(lambda atom: jnp.asarray(read(atom), atom.aval.dtype), self.outputs)

    def made_by(self, atom: Atom) -> tuple[str, list[Atom]]:
        """The name and the operands of the operation behind an atom; no name for an input or a constant."""
        equation = self.source.get(atom) if isinstance(atom, Var) else None
        return ("", []) if equation is None else (equation.primitive.name, list(equation.invars))

    def original(self, atom: Atom) -> Atom:
        """The scalar that this one is a copy of, looking through casts, reshapes and wrapped negative indices."""
        name, operands = self.made_by(atom)
        if name in ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "copy") and atom.aval.size == 1:
            return self.original(operands[0])
        if name == "select_n" and len(operands) == 3:
            test, compared = self.made_by(operands[0])
            if (
                test == "lt"
                and isinstance(compared[1], Literal)
                and compared[1].val == 0
                and compared[0] is operands[1]
            ):
                return self.original(operands[1])
        return atom


def evaluate(equation: JaxprEqn, operands: Iterable[ArrayLike], **changes: object) -> list[Array]:
    """Apply an equation's operation, with some of its parameters changed."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return list(results) if primitive.multiple_results else [results]


def steady_power(equation: JaxprEqn, read: Read) -> Array | None:
    """An `Override` that gives a power a zero gradient at a base of zero, where JAX's is NaN.

    A dose of zero in a Hill curve, `dose**h / (k**h + dose**h)`, needs this.
    """
    if equation.primitive.name != "pow":
        return None
    base, exponent = map(read, equation.invars)
    at_zero = jax.lax.stop_gradient(jax.lax.pow(base, exponent))
    return jnp.where(base == 0, at_zero, jax.lax.pow(jnp.where(base == 0, 1, base), exponent))


def variables(tree: Atoms) -> set[Var]:
    """The variables among a pytree's atoms."""
    return {atom for atom in jax.tree.leaves(tree) if isinstance(atom, Var)}


def _content(value: ArrayLike) -> Hashable:
    array = np.asarray(value)
    return array.dtype.str, array.shape, array.tobytes()
