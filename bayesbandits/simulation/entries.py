"""What is simulated: each named planner with its model, checked against the environment."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import cells
from bayesbandits.data.arms import Arms
from bayesbandits.envs.protocol import Env
from bayesbandits.envs.rehearsal import is_agent
from bayesbandits.inference.history import History
from bayesbandits.models.base import BaseModel
from bayesbandits.planners.protocol import Planner


class Entry(NamedTuple):
    """A planner, the belief that it starts from, and the environment as its model reads it."""

    name: Hashable
    planner: Planner
    model: BaseModel
    belief: Belief
    history: History
    env: Env
    env_positions: Int[np.ndarray, " arms"]  # where the environment has each of the model's arms; -1 for a spare
    env_outcomes: tuple[str, ...]  # the environment's name for each of the model's outcomes


def entries_of(env: Env, model: object, planners: object) -> list[Entry]:
    """Check `simulate`'s first three arguments and pair them up."""
    if not isinstance(env, Env):
        raise ValueError(f"env is {env!r:.80}; pass one from bb.envs, or an instance of your own subclass of bb.Env")
    if isinstance(planners, Planner):
        planners = {type(planners).__name__: planners}
    if not isinstance(planners, Mapping) or not planners:
        raise ValueError(f"planners is {planners!r:.80}; pass a dict such as {{'ts': bb.Thompson()}}")
    pairs = {name: each if isinstance(each, tuple | list) else (model, each) for name, each in planners.items()}
    return [_entry(name, env, pair) for name, pair in pairs.items()]


def _entry(name: Hashable, env: Env, pair: Sequence[object]) -> Entry:
    if len(pair) != 2 or not isinstance(pair[1], Planner):
        raise ValueError(f"{name!r} is not a planner; pass one such as bb.UCB(), or a pair (model, planner)")
    source, planner = env.model if pair[0] is None else pair[0], pair[1]
    if isinstance(source, BaseModel):
        model, belief, history = source, source.prior(), source.history()
    elif is_agent(source):
        model, belief, history = source.model, source.belief, source.history.copy()
    else:
        raise ValueError(f"the model of {name!r} is {source!r:.80}; pass a bb.Model, one from bb.models, or an agent")
    try:
        # A model without context is a fair baseline anywhere: it is given no context.
        seen = env.encoded_for(model.schema) if model.schema.width else env
        positions, outcomes = _env_positions(model.arms, env.arms), _env_outcomes(model.outcomes, env.outcomes)
        return Entry(name, planner, model, belief, history, seen, positions, outcomes)
    except ValueError as error:
        raise ValueError(f"{name!r} cannot play here: {error}") from None


def _env_outcomes(ours: tuple[str, ...], theirs: tuple[str, ...]) -> tuple[str, ...]:
    """Outcomes are matched by name, unless each side has only one."""
    if len(ours) == len(theirs) == 1:
        return theirs
    if not set(ours) <= set(theirs):
        raise ValueError(
            f"the environment gives the outcomes {cells.listed(theirs)}, but the model takes {cells.listed(ours)}; "
            "use env.model, or a model whose outcomes= are among the environment's"
        )
    return ours


def _env_positions(ours: Arms, theirs: Arms) -> np.ndarray:
    """The environment's position of each of the model's arms: by label, or in order if either has only a count."""
    mine, offered = list(ours.live.labels), list(theirs.live.labels)
    counted = any(
        not arms.numeric and live == list(range(len(live))) for arms, live in [(ours, mine), (theirs, offered)]
    )
    if set(mine) == set(offered):
        offered = mine
    elif len(mine) != len(offered) or not counted:
        raise ValueError(
            f"the environment has the {len(offered)} arms {cells.listed(offered)}, but the model has the {len(mine)} "
            f"arms {cells.listed(mine)}; use env.model, or build the model with arms=env.arms"
        )
    env_positions = np.full(len(ours), -1)
    env_positions[ours.live.positions] = [theirs.position(label) for label in offered]
    return env_positions
