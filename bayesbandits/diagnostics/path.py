"""The belief's path over time, found by replaying a history."""

import itertools

import numpy as np
import xarray as xr
from jaxtyping import PRNGKeyArray

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import TableLike, cells, checks
from bayesbandits.data.records import Rows
from bayesbandits.diagnostics import outcomes, rewards
from bayesbandits.diagnostics.labelled import arm_coordinate
from bayesbandits.inference.history import History
from bayesbandits.models.base import BaseModel
from bayesbandits.numerics import in_float64, make_key
from bayesbandits.simulation.driver import recorded_outcomes

STATISTICS = ("mean", "sd", "lower", "median", "upper")
_RESERVED = ("round", "statistic", "pulls", "probability_best")
_QUANTILES = (0.05, 0.5, 0.95)


@in_float64
def belief_path(
    model: BaseModel, history: History, *, context: TableLike = None, points: int = 40, seed: int = 0
) -> xr.Dataset:
    """The posterior at up to `points` points in the history, which lie closer together at its start.

    Each site and `expected_reward` run over `round` and `statistic`: `mean`, `sd`, `median`, and the 90% interval
    from `lower` to `upper`. `probability_best` and the running count of `pulls` run over `round` and `arm`. Rewards
    are at `context`, or else averaged over recent contexts.

    The history's window is replayed from the belief held at its start. Under forgetting, rows have today's weights.
    """
    rows = outcomes.counted_rows(history.rows)
    return _replay(model, history.start(model.prior()), rows, history.count - len(rows.arm), context, points, seed)


@in_float64
def simulated_path(
    result: xr.Dataset,
    model: BaseModel,
    *,
    planner: str | None = None,
    run: int = 0,
    context: TableLike = None,
    points: int = 40,
    seed: int = 0,
) -> xr.Dataset:
    """The belief's path in one run of `simulate(..., record=True)`, laid out as `Agent.path` is.

    Args:
        result: What `simulate` returned.
        model: The model that `planner` used.
        planner: The planner's name in the result. It may be left out if there was only one.
        run: Which run to replay, counted from 0.
        context: The context at which rewards are given. By default they are averaged over recent contexts.
        points: The most rounds at which to summarise the posterior. They lie closer together at the start.
        seed: The seed of the posterior draws behind the summaries.

    Returns:
        Each site and `expected_reward` by `round` and `statistic` (`mean`, `sd`, `median`, and the 90% interval from
        `lower` to `upper`), and `probability_best` and the running count of `pulls` by `round` and `arm`.

    Example:
        >>> import bayesbandits as bb
        >>> model = bb.models.bernoulli(["red", "blue"])
        >>> result = bb.simulate(bb.envs.from_model(model), model, bb.Thompson(), rounds=20, runs=2, record=True)
        >>> path = bb.simulated_path(result, model, points=2)
        >>> path["pulls"].sum("arm").values.tolist()
        [5, 20]
    """
    if "position" not in result:
        raise ValueError("this result holds no decisions; call simulate with record=True")
    # The environment may have had more outcomes than this model takes.
    recorded = recorded_outcomes(model.outcomes, model.outcomes if "outcome" in result else ())
    if not set(recorded) <= set(result):
        raise ValueError(f"this result lacks the outcomes {cells.listed(model.outcomes)}; pass the model that played")
    names = result["planner"].values.tolist()
    planner = names[0] if planner is None and len(names) == 1 else checks.one_of(planner, "planner", *names)
    played = result.sel(planner=planner).isel(run=checks.whole_number(run, "run", 0, result.sizes["run"] - 1))
    arm = played["position"].values.astype(int)
    contexts = played["context"].values[:, : model.schema.width] if model.schema.width else np.empty((len(arm), 0))
    rows = Rows.of(contexts, arm, model.arms.table.value[arm], np.column_stack([played[name] for name in recorded]))
    return _replay(model, model.prior(), rows, 0, context, points, seed)


def pulls_over_time(model: BaseModel, history: History, points: int = 200) -> xr.DataArray:
    """The `pulls` of `belief_path` alone, which need no replay."""
    rows = outcomes.counted_rows(history.rows)
    pulls = _running_pulls(model, rows, points)
    return pulls.assign_coords(round=pulls["round"] + history.count - len(rows.arm))


def snapshot(model: BaseModel, belief: Belief, contexts: rewards.Contexts, key: PRNGKeyArray) -> xr.Dataset:
    """The statistics of each site and each arm's expected reward, and each arm's probability of being best."""
    values, draws = rewards.values_and_rewards(model, belief, key, contexts)
    sites = rewards.sites_and_rewards(model, values, draws)
    sites = sites.rename({name: f"{name}_" for name in _RESERVED if name in sites})
    summary = xr.Dataset(
        {name: (("statistic", *site.dims[1:]), _statistics(site.values)) for name, site in sites.items()},
        {"statistic": list(STATISTICS), **sites.coords},
    )
    return summary.assign(probability_best=("arm", rewards.chance_of_best(draws)))


def _statistics(draws: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):  # a vague prior's rewards may overflow
        return np.stack([draws.mean(0), draws.std(0), *np.quantile(draws.astype(float), _QUANTILES, 0)])


def _replay(
    model: BaseModel, belief: Belief, rows: Rows, earlier: int, context: TableLike, points: int, seed: int
) -> xr.Dataset:
    pulls = _running_pulls(model, rows, points)
    contexts, ends = rewards.contexts_or_recent(model, context, rows), pulls["round"].values
    # One key for all points, so that Monte Carlo error does not show up as movement.
    history, key, snapshots = model.history(belief), make_key(seed), []
    for start, end in itertools.pairwise([0, *ends]):
        belief = history.learn(belief, rows.take(slice(start, end)))
        snapshots.append(snapshot(model, belief, contexts, key))
    return xr.concat(snapshots, pulls["round"]).assign(pulls=pulls).assign_coords(round=earlier + ends)


def _running_pulls(model: BaseModel, rows: Rows, points: int) -> xr.DataArray:
    points = checks.whole_number(points, "points")
    if not len(rows.arm):
        raise ValueError("there is no path yet; observe some outcomes first")
    ends = np.unique(np.ceil(len(rows.arm) * (np.arange(1, points + 1) / points) ** 2).astype(int))
    steps = [rewards.count_pulls(model, rows.take(slice(*span))) for span in itertools.pairwise([0, *ends])]
    return xr.DataArray(np.cumsum(steps, 0), {"round": ends, "arm": arm_coordinate(model)})
