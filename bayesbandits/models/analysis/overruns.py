"""Finds out-of-bounds lookups, for which JAX silently returns the array's last entry."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array, Bool

from bayesbandits.beliefs.structure import Play
from bayesbandits.data.arms import Arms
from bayesbandits.models.analysis.joint import Joint
from bayesbandits.models.analysis.program import Read, evaluate


def refuse_overruns(joint: Joint, arms: Arms) -> None:
    """Refuse a function if some arm or level reads past an array's end, and what it finds there changes the play.

    A lookup that the function then discards, as in `jnp.where(arm < 3, effect[arm], 0)`, is fine.
    """
    program = joint.program.giving((joint.stated.likelihood, joint.stated.reward))
    levels = [len(column.levels) - column.has_empty if column.levels else 0 for column in joint.schema.columns]
    suspects = [equation for equation in program.equations if _may_overrun(joint, equation, levels)]
    if not suspects:
        return

    def disturbed(equation: JaxprEqn, read: Read) -> Array | None:
        """Add 1 to whatever is read out of bounds, to see whether it reaches the outputs."""
        if not any(equation is suspect for suspect in suspects):
            return None
        operand, *starts = map(read, equation.invars)
        room = np.subtract(np.shape(operand), equation.params["slice_sizes"])
        found = evaluate(equation, [operand, *starts])[0]
        return jnp.where(jnp.any(jnp.array(starts) > room), found + jnp.ones_like(found), found)

    @jax.jit
    @jax.vmap
    def differs(play: Play) -> Bool[Array, ""]:
        values = joint.shifted_start(0.1)
        both = (program(values, joint.inputs(play), apply=apply) for apply in (None, disturbed))
        return ~jnp.array(jax.tree.leaves(jax.tree.map(lambda a, b: jnp.allclose(a, b, 1e-12, 0, True), *both))).all()

    plays = np.arange(max(len(arms), *levels, 1))
    contexts = np.tile(joint.schema.typical, (len(plays), 1))
    for at in np.flatnonzero(levels):
        contexts[:, at] = plays % levels[at]
    if differs(Play(contexts, plays % len(arms), arms.table.take(plays % len(arms)))).any():  # type: ignore[arg-type]
        lengths = sorted({max(equation.invars[0].aval.shape) for equation in suspects})
        raise ValueError(
            f"the model's function reads past the end of an array of {' or '.join(map(str, lengths))}; give each array "
            f"an entry for every arm ({len(arms)}), level or context column that indexes it"
        )


def _may_overrun(joint: Joint, equation: JaxprEqn, levels: list[int]) -> bool:
    """Whether this is a lookup by the arm, a level or a constant that is not plainly within its array."""
    if equation.primitive.name != "dynamic_slice":
        return False
    program, inputs = joint.program, joint.program.inputs[1]
    counts = {inputs.position: joint.n_arms} | dict(zip(inputs.categories, filter(None, levels), strict=False))
    operand, *starts = equation.invars
    # An index computed from a context's numbers, an outcome or a latent site cannot be checked in advance.
    if program.giving(starts).reads([inputs.context, inputs.outcomes, joint.variables]):
        return False
    for start, length, size in zip(starts, operand.aval.shape, equation.params["slice_sizes"], strict=True):
        start = program.original(start)
        highest = int(start.val) if isinstance(start, Literal) else counts.get(start, np.inf) - 1
        if highest > length - size:
            return True
    return False
