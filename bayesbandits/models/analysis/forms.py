"""Static analysis of a program: which values are affine, monotone or a power in some of its inputs."""

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, Var

from bayesbandits.beliefs.structure import Form
from bayesbandits.models.analysis.program import REARRANGING, Atom, Atoms, Program, variables

_LINEAR = frozenset(
    {"neg", "reduce_sum", "cumsum", "add", "add_any", "sub", "concatenate", "pad", "stack", "split", "unstack", "tile"}
)
# These are linear in the operands at the given places, if the others are constant.
_LINEAR_IN = {
    "select_n": slice(1, None),
    "div": slice(1),
    "triangular_solve": slice(1, 2),
    "dynamic_update_slice": slice(2),
}
_RISING = frozenset({"exp", "logistic", "tanh", "erf", "log", "log1p", "sqrt", "atan"})
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}


class Forms:
    """The form of every atom of a program, as a function of some of its inputs.

    Whatever is computed from an `opaque` input has no simple form.
    """

    def __init__(self, program: Program, unknowns: Atoms, opaque: Atoms = None) -> None:
        self._forms = dict.fromkeys(variables(unknowns), Form.COPY) | dict.fromkeys(variables(opaque), Form.OTHER)
        for equation in program.equations:
            operands = [self[atom] for atom in equation.invars]
            if any(operands):
                floats = all(jnp.issubdtype(result.aval.dtype, jnp.floating) for result in equation.outvars)
                form = _result(equation.primitive.name, operands) if floats else Form.OTHER
                self._forms.update(dict.fromkeys(equation.outvars, form))

    def __getitem__(self, tree: Atoms) -> Form:
        """The least simple form among these atoms."""
        return max((self._forms.get(variable, Form.CONSTANT) for variable in variables(tree)), default=Form.CONSTANT)


def _result(name: str, operands: list[Form]) -> Form:
    worst, varying = max(operands), [place for place, form in enumerate(operands) if form]
    if name in REARRANGING or name == "convert_element_type":
        return worst if varying == [0] else Form.OTHER
    if name == "exp" and worst <= Form.AFFINE:
        return Form.EXPONENTIAL
    if name in ("mul", "div", "neg") and all(operands[place] == Form.EXPONENTIAL for place in varying):
        return Form.EXPONENTIAL
    linear = (
        name in _LINEAR
        or (name in ("mul", "dot_general") and len(varying) == 1)
        or (name in _LINEAR_IN and set(varying) <= set(range(len(operands))[_LINEAR_IN[name]]))
    )
    return Form.AFFINE if linear and worst <= Form.AFFINE else Form.OTHER


def frontier(program: Program, unknowns: Atoms, opaque: Atoms) -> list[Var]:
    """A small set of affine functions of the unknowns, such that the outputs depend on the unknowns only through it.

    None of them reads the `opaque` inputs.
    """
    forms, order = Forms(program, unknowns, opaque), {variable: place for place, variable in enumerate(program.source)}
    order |= {variable: len(order) + place for place, variable in enumerate(jax.tree.leaves(unknowns))}
    used = [program.outputs, *(eq.invars for eq in program.equations if forms[eq.outvars] > Form.AFFINE)]
    cut = {variable for variable in variables(used) if Form.CONSTANT < forms[variable] <= Form.AFFINE}

    def size(cut: set[Var]) -> int:
        return sum(variable.aval.size for variable in cut)

    def pruned(cut: set[Var]) -> set[Var]:
        """Without the members that the others determine."""
        for variable in sorted(cut, key=order.__getitem__):
            others = cut - {variable}
            if not program.giving(variable, (list(others),)).reads(list(variables(unknowns) - others)):
                cut = others
        return cut

    best = cut = pruned(cut)
    for equation in reversed(program.equations):
        if size(best) > 1 and not cut.isdisjoint(equation.outvars):
            cut = cut - set(equation.outvars) | {atom for atom in variables(equation.invars) if forms[atom]}
            best = min(best, pruned(cut) if len(cut) <= 16 else cut, key=size)
    return sorted(best, key=order.__getitem__)


def rises_with(program: Program, output: Atom, unknown: Var) -> bool:
    """Whether the output is an increasing function of the unknown and of nothing else."""
    while output is not unknown:
        name, operands = program.made_by(output)
        numbers = [float(atom.val) for atom in operands if isinstance(atom, Literal)]
        rising = (
            (name in _RISING and len(operands) == 1)
            or (name in ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze") and output.aval.size == 1)
            or (name == "add" and len(numbers) == 1)
            or (name == "mul" and len(numbers) == 1 and numbers[0] > 0)
        )
        if not rising or not variables(operands):
            return False
        (output,) = variables(operands)
    return True


def is_monotone(program: Program, output: Atom, unknown: Var) -> bool:
    """Whether the output only rises or only falls with the unknown, whatever the program's other inputs are."""
    forms = Forms(program, unknown)
    while forms[output] > Form.EXPONENTIAL:
        name, operands = program.made_by(output)
        varying = [atom for atom in operands if forms[atom]]
        linear = _result(name, [min(forms[atom], Form.COPY) for atom in operands]) <= Form.AFFINE
        if len(varying) != 1 or varying[0].aval.size != 1 or not (linear or name in _RISING):
            return False
        (output,) = varying
    return True


def power_of(program: Program, output: Atom, base: Var) -> float | None:
    """The p for which the output is `base ** p` times something free of the base, if there is one."""
    powers: dict[Var, float | None] = {base: 1.0}

    def power(atom: Atom) -> float | None:
        return powers.get(atom, 0.0) if isinstance(atom, Var) else 0.0

    for equation in program.equations:
        name, found = equation.primitive.name, [power(atom) for atom in equation.invars]
        known = [each for each in found if each is not None]
        if len(known) < len(found):
            result = None
        elif not any(known):
            result = 0.0
        elif name in ("mul", "div"):
            result = known[0] + known[1] * (1 if name == "mul" else -1)
        elif name in _POWERS or name == "integer_pow":
            result = known[0] * _POWERS.get(name, equation.params.get("y", 1))
        elif name == "pow" and isinstance(equation.invars[1], Literal):
            result = known[0] * float(equation.invars[1].val)
        else:
            result = known[0] if name in REARRANGING | {"convert_element_type"} and not any(known[1:]) else None
        powers.update(dict.fromkeys(equation.outvars, result))
    return power(output)
