"""A learner as plain data, and back. Arrays are stored by their path, and the model gives them their structure."""

from typing import Any

import jax
import numpy as np

from bayesbandits import step
from bayesbandits.agent import identity, packing
from bayesbandits.agent.encoding import Encoded, Unstorable, decode, encode
from bayesbandits.inference.history import History
from bayesbandits.models.base import BaseModel
from bayesbandits.numerics import in_float64
from bayesbandits.planners.protocol import Planner
from bayesbandits.runtime.learner import Learner


@in_float64
def describe(learner: Learner) -> dict[str, Any]:
    """Everything that a learner holds."""
    learner.flush()
    (belief, state), plan = learner.engine.current(), learner.engine.plan
    return {
        "arms": learner.model.arms,
        "belief": _by_path(belief),
        "history": learner.history.to_arrays(),
        "aged_to": learner.aged_to,
        "learned": learner.learned,
        "planner": identity.describe_planner(learner.planner),
        "plan": _by_path(plan),
        "plan_structure": _structure(plan, belief),
        "state": _by_path(state),
    }


@in_float64
def restore(described: dict[str, Any], base: BaseModel, planner: Planner | None, half_life: float) -> Learner:
    """The inverse of `describe`."""
    model = base if described["arms"] == base.arms else base.with_arms(described["arms"])
    prior, width = model.prior(), model.schema.width
    belief = _filled(prior, described["belief"], "model")

    def solved(planner: Planner) -> tuple[Any, Any]:
        try:
            template = decode(Encoded(*described["plan_structure"]), belief)
        except Unstorable:
            template = step.plan_for(planner, belief, width, progress=True)
        plan = _filled(template, described["plan"], "planner", same_shapes=False)
        return plan, _filled(planner.start(plan, belief), described["state"], "planner")

    learner = Learner(model, History.from_arrays(prior, width, described["history"]), half_life, described["aged_to"])
    learner.attach(identity.stored_planner(described["planner"], planner), belief, solved)
    learner.learned = described["learned"]
    return learner


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _by_path(tree: Any) -> dict[str, np.ndarray]:
    return {_name(path): np.asarray(packing.raw(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)}


def _structure(plan: Any, belief: Any) -> tuple[str, bytes]:
    """A plan without its arrays, so that loading need not solve it again; a mark of its own if that cannot be."""
    try:
        encoded = encode(jax.tree.map(lambda _: 0, plan))
        if packing.Layout.of(
            _filled(decode(encoded, belief), _by_path(plan), "planner", same_shapes=False)
        ) == packing.Layout.of(plan):
            return encoded.text, encoded.arrays
    except ValueError:
        pass
    return '{"solved_again":null}', b""


def _filled(template: Any, arrays: dict[str, np.ndarray], owner: str, same_shapes: bool = True) -> Any:
    shapes = {_name(path): np.shape(packing.raw(leaf)) for path, leaf in jax.tree.leaves_with_path(template)}
    if shapes.keys() != arrays.keys() or (same_shapes and any(arrays[name].shape != shapes[name] for name in shapes)):
        raise identity.ChangedModel(
            f"the stored arrays do not fit this {owner}: it has changed, or another version of bayesbandits kept them "
            "in another form; pass replay=True to learn the stored rows again"
        )
    return jax.tree.map_with_path(lambda path, leaf: packing.like(jax.device_put(arrays[_name(path)]), leaf), template)
