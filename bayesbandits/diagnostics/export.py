"""A belief and its history, as the groups that ArviZ reads."""

import functools
import warnings
from collections.abc import Sequence

import jax
import numpy as np
import xarray as xr
from jaxtyping import ArrayLike, PRNGKeyArray

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.beliefs.structure import Values
from bayesbandits.data import TableLike, checks
from bayesbandits.diagnostics import nuts, outcomes, rewards
from bayesbandits.diagnostics.labelled import arm_coordinate, row_dataset, site_dataset, variable_name
from bayesbandits.inference.history import History
from bayesbandits.inference.pooled_linear import PooledLinear
from bayesbandits.models.base import BaseModel
from bayesbandits.models.model import Model
from bayesbandits.numerics import in_float64, make_key

_ROW_GROUPS = ("log_likelihood", "posterior_predictive", "prior_predictive", "observed_data", "constant_data")
GROUPS = ("posterior", "prior", *_ROW_GROUPS)
DEFAULT_ROWS = 2000
_MAX_DEFAULT_NUMBERS = 10_000_000  # in the prior group
_MOST_AVERAGED = 500  # contexts
_MAX_NUMBERS = 250_000_000  # 2 GB for one group


@in_float64
def to_arviz(
    model: BaseModel,
    belief: Belief,
    history: History,
    *,
    draws: int = 1000,
    method: str = "belief",
    context: TableLike = None,
    groups: str | Sequence[str] | None = None,
    max_rows: int | None = None,
    chains: int = 2,
    seed: int = 0,
    planning: xr.Dataset | None = None,
) -> xr.DataTree:
    """The posterior and its data, as the tree of groups that ArviZ takes.

    The groups that run over rows have a variable for each outcome, and `log_likelihood` also has one for each factor
    that reads the row. A variable that is left out of some rows runs over the others, on a dimension `<name>_row`.

    Args:
        draws: The number of draws: in each chain for NUTS, and in total for the belief. The belief's draws are
            independent, and are split into chains only because ArviZ's summaries need two.
        method: `"belief"` draws from the belief. `"nuts"` runs NumPyro's NUTS on the same function and the
            history's rows, and adds `sample_stats`.
        context: Where to give each arm's `expected_reward`, which leads the posterior: one round's context, or many.
            Without it, they are averaged over recent contexts; a neural model gets them at each of those.
        groups: The groups wanted beside `posterior`, from `prior`, `log_likelihood`, `posterior_predictive`,
            `prior_predictive`, `observed_data` and `constant_data`, or `"all"`. By default all that exist,
            without the two prior groups if they would take more than 80 MB.
        max_rows: The most rows for the groups that grow with them, sampled from all over the history. By default
            2,000, or every row in memory when `groups` is given. Equally long histories give the same sample.
        chains: The number of chains.
        seed: The same seed gives the same draws. The agent's own random stream is not used.
        planning: What the planner has learned, which the agent passes. A learned context kernel joins the
            posterior as `transition`.
    """
    draws, chains = checks.whole_number(draws, "draws"), checks.whole_number(chains, "chains")
    max_rows = None if max_rows is None else checks.whole_number(max_rows, "max_rows")
    checks.one_of(method, "method", "belief", "nuts")
    limit = max_rows or (DEFAULT_ROWS if groups is None else None)
    export = _Export(model, belief, history, method, draws, chains, limit, seed)
    wanted = export.choose(groups)
    contexts = export.contexts(context)
    export.refuse_if_huge(wanted, contexts)
    export.warn_if_partial(wanted, capped_on_request=max_rows is not None)
    found = {"posterior": export.posterior(contexts, averaged=context is None)} | {
        name: getattr(export, name)() for name in wanted
    }
    if planning is not None and "transition_counts" in planning:
        found["posterior"]["transition"] = export.kernel(planning["transition_counts"])
    if method == "nuts":
        found["sample_stats"] = export.sample_stats()
    for name, group in found.items():
        group.attrs |= {"inference_library": "bayesbandits", "method": method, "rows_learned": history.count}
        if name in _ROW_GROUPS or method == "nuts":
            group.attrs["rows_used"] = len(export.rows.arm if name in _ROW_GROUPS else export.window.arm)
    return xr.DataTree.from_dict(found)


class _Export:
    """One method for each group, sharing the draws and the sample of rows."""

    def __init__(
        self,
        model: BaseModel,
        belief: Belief,
        history: History,
        method: str,
        draws: int,
        chains: int,
        limit: int | None,
        seed: int,
    ) -> None:
        self.model, self.belief, self.history, self.method, self.seed = model, belief, history, method, seed
        self.draws = draws * chains if method == "nuts" else draws
        self.chains = chains if self.draws % chains == 0 else 1
        self.window = outcomes.weighted_rows(model, history.rows)
        self.rows, positions = outcomes.single_rows(self.window, limit or history.capacity)
        self.row_numbers = positions + max(history.count - len(self.window.arm), 0)

    def choose(self, groups: str | Sequence[str] | None) -> list[str]:
        """The groups to build beside the posterior. One that is asked for by name must exist."""
        asked = groups is not None and groups != "all"
        names = ([groups] if isinstance(groups, str) else list(groups or ())) if asked else GROUPS
        if groups is None and self.draws * rewards.count_parameters(self.model) > _MAX_DEFAULT_NUMBERS:
            names = [name for name in names if not name.startswith("prior")]
        wanted = []
        for name in names:
            reason = self._missing(name)
            if reason and asked:
                raise ValueError(f"there is no group {name!r}: {reason}")
            if not reason and name != "posterior":
                wanted.append(name)
        return wanted

    def contexts(self, context: TableLike) -> rewards.Contexts | None:
        if context is None and self.model.schema.width and isinstance(self.model, Model):
            count = int(np.clip(_MAX_DEFAULT_NUMBERS // (self.draws * len(self.model.arms)), 4, _MOST_AVERAGED))
            return rewards.contexts_or_recent(self.model, None, self.window, count) if len(self.window.arm) else None
        return rewards.contexts_or_recent(self.model, context, self.window)

    def refuse_if_huge(self, wanted: list[str], contexts: rewards.Contexts | None) -> None:
        parameters = rewards.count_parameters(self.model)
        if self.method == "nuts" and not 0 < parameters <= nuts.MAX_PARAMETERS:
            raise ValueError(
                f"NUTS is offered for NumPyro models with up to {nuts.MAX_PARAMETERS:,} parameters, and this one has "
                f"{parameters:,} in its sites; use method='belief'"
            )
        rows = len(self.rows.arm) if {"log_likelihood", "posterior_predictive", "prior_predictive"} & {*wanted} else 0
        rows *= len(self.model.outcomes)
        reward_count = 0 if contexts is None else len(contexts) * len(self.model.arms)
        size, what = max((rows, "rows"), (parameters, "parameters"), (reward_count, "expected rewards"))
        if self.draws * size > _MAX_NUMBERS:
            raise ValueError(
                f"{self.draws:,} draws of {size:,} {what} would take more than 2 GB; "
                "lower `draws` or `max_rows`, or pass fewer contexts"
            )

    def warn_if_partial(self, wanted: list[str], capped_on_request: bool) -> None:
        if isinstance(self.belief.inference, PooledLinear) and not self.belief.leading.has_unit:  # type: ignore[attr-defined]
            warnings.warn("no two outcomes differ yet, so all spreads are in an arbitrary unit", stacklevel=4)
        in_memory, used = outcomes.observations(self.window), len(self.rows.arm)
        total = self.history.count - len(self.window.arm) + in_memory
        window = f"only the window of the latest {in_memory:,} rows, and not what the belief learned before them"
        if self.method == "nuts" and not self.history.complete:
            warnings.warn(f"NUTS sees {window}; its posterior is wider than the belief's", stacklevel=4)
        if "log_likelihood" not in wanted:
            return
        if used < in_memory and not capped_on_request:
            warnings.warn(
                f"LOO and the predictive groups see a sample of {used:,} of the {total:,} rows; pass groups='all' "
                f"for the {in_memory:,} in the window, or groups='posterior' for none",
                stacklevel=4,
            )
        elif not self.history.complete:
            warnings.warn(f"LOO and the predictive groups see {window}", stacklevel=4)

    def posterior(self, contexts: rewards.Contexts | None, averaged: bool) -> xr.Dataset:
        if not isinstance(self.model, Model):
            assert contexts is not None
            draws = rewards.rewards_from_belief(self.model, self.belief, self._key("posterior"), self.draws, contexts)
            return self._numbered(self._reward_dataset(draws))
        dataset = self._sites(self._posterior_values)
        if contexts is not None:
            draws = rewards.rewards_from_sites(self.model, self._posterior_values, contexts)
            reward = self._reward_dataset(draws.mean(1, keepdims=True) if averaged else draws)
            repeats_a_site = any(site.equals(reward.expected_reward) for site in dataset.values())
            if self.model.schema.width or not repeats_a_site:
                dataset = reward.assign(dataset.drop_vars("expected_reward", errors="ignore"))
        return self._numbered(dataset)

    def kernel(self, counts: xr.DataArray) -> xr.DataArray:
        """Draws of a Markov kernel whose rows have these Dirichlet parameters."""
        counts = counts.rename(context="from_context")
        gammas = np.random.default_rng(self.seed).gamma(counts.values, size=(self.draws, *counts.shape))
        draws = self._in_chains(gammas / gammas.sum(-1, keepdims=True))
        return xr.DataArray(draws, counts.coords, ("chain", "draw", *counts.dims))

    def sample_stats(self) -> xr.Dataset:
        stats = self._nuts[1]
        return self._numbered(xr.Dataset({name: (("chain", "draw"), self._in_chains(stats[name])) for name in stats}))

    def prior(self) -> xr.Dataset:
        return self._numbered(self._sites(self._prior_values))

    def log_likelihood(self) -> xr.Dataset:
        return self._pointwise(outcomes.log_likelihood, self._posterior_values, "log_likelihood")

    def posterior_predictive(self) -> xr.Dataset:
        return self._pointwise(outcomes.replicate, self._posterior_values, "posterior_predictive")

    def prior_predictive(self) -> xr.Dataset:
        return self._pointwise(outcomes.replicate, self._prior_values, "prior_predictive")

    def observed_data(self) -> xr.Dataset:
        variables: dict[str, xr.DataArray] = {}
        for at, name in enumerate(self.model.outcomes):
            observed = self.rows.outcomes[:, at]
            kept = self._counted.get(at, ~np.isnan(observed))
            # ArviZ picks its plots by type: bars for integers, and curves for the rest.
            is_whole = isinstance(self.model, Model) and self.model.joint.is_whole(at)
            variables |= self._over_rows(name, observed[kept].astype(np.int64 if is_whole else float), kept)
        return xr.Dataset(variables)

    def constant_data(self) -> xr.Dataset:
        return row_dataset(self.model, self.rows).assign_coords(row=self.row_numbers)

    def _missing(self, group: str) -> str | None:
        if group not in GROUPS:
            return f"choose from {', '.join(GROUPS)}, or pass 'all'"
        if group in _ROW_GROUPS and not len(self.rows.arm):
            return "there are no rows yet; observe some outcomes first"
        if not isinstance(self.model, Model) and group not in ("posterior", "observed_data", "constant_data"):
            return "this model has no NumPyro sites; leave the group out, and check the model with diagnose()"
        return self._prior_problem if group.startswith("prior") else None

    @property
    def _numpyro_model(self) -> Model:
        assert isinstance(self.model, Model)
        return self.model

    @functools.cached_property
    def _posterior_values(self) -> Values:
        model = self._numpyro_model
        if self.method == "nuts":
            return self._nuts[0] | jax.vmap(model.derived)(self._nuts[0])
        return rewards.posterior_draws(model, self.belief, self._key("posterior"), self.draws).values

    @functools.cached_property
    def _nuts(self) -> tuple[Values, dict[str, np.ndarray]]:
        model = self._numpyro_model
        guide = rewards.posterior_draws(model, self.belief, self._key("posterior"), rewards.DRAWS).values
        return nuts.run_nuts(
            model.given(self.belief), guide, self.window, self._key("nuts"), self.draws // self.chains, self.chains
        )

    @functools.cached_property
    def _prior_values(self) -> Values:
        model = self._numpyro_model.given(self.belief)
        return rewards.drawn(model.prior_draws, model, self._key("prior"), self.draws)

    @functools.cached_property
    def _prior_problem(self) -> str | None:
        """Why the prior cannot be drawn from. Nothing is drawn yet, since the size may still be refused."""
        try:
            jax.eval_shape(lambda key: self._numpyro_model.prior_draws(key, 1), self._key("prior"))
        except ValueError as error:
            return str(error)
        return None

    def _key(self, purpose: str) -> PRNGKeyArray:
        return jax.random.fold_in(make_key(self.seed), (*GROUPS, "nuts").index(purpose))

    def _in_chains(self, draws: ArrayLike) -> np.ndarray:
        return np.asarray(draws).reshape(self.chains, self.draws // self.chains, *np.shape(draws)[1:])

    def _numbered(self, dataset: xr.Dataset) -> xr.Dataset:
        return dataset.assign_coords(chain=np.arange(self.chains), draw=np.arange(self.draws // self.chains))

    def _sites(self, values: Values) -> xr.Dataset:
        return site_dataset(self._numpyro_model, jax.tree.map(self._in_chains, values), ("chain", "draw"), self.window)

    def _reward_dataset(self, draws: rewards.RewardDraws) -> xr.Dataset:
        coords = {"context": np.arange(draws.shape[1]), "arm": arm_coordinate(self.model)}
        dataset = xr.Dataset({"expected_reward": (("chain", "draw", *coords), self._in_chains(draws))}, coords)
        return dataset.squeeze("context", drop=True) if draws.shape[1] == 1 else dataset

    def _pointwise(self, measure: outcomes.Measure, values: Values, group: str) -> xr.Dataset:
        model, variables = self._numpyro_model, dict[str, xr.DataArray]()
        names = (*model.outcomes, *model.joint.row_factors * (measure is outcomes.log_likelihood))
        for term, kept in self._counted.items():
            if term < len(names) and kept.any():
                key = jax.random.fold_in(self._key(group), term) if term else self._key(group)
                measured = outcomes.over_rows(measure, model, values, self.rows.take(kept), key, term)
                variables |= self._over_rows(names[term], self._in_chains(measured), kept)
        return self._numbered(xr.Dataset(variables))

    @functools.cached_property
    def _counted(self) -> dict[int, np.ndarray]:
        """The rows in which each term of the likelihood counts, by its place. One that is never scored is left out."""
        if not isinstance(self.model, Model):
            return {}
        weights = outcomes.term_weights(self.model, self._posterior_values, self.rows).T
        return {term: weight > 0 for term, weight in enumerate(weights) if term not in self.model.joint.unscored}

    def _over_rows(self, name: str, array: np.ndarray, kept: np.ndarray) -> dict[str, xr.DataArray]:
        """A variable whose last axis runs over the rows that are `kept`."""
        name = variable_name(name) + "_" * (name in ("chain", "draw", "row"))
        dim = "row" if kept.all() else f"{name}_row"
        return {name: xr.DataArray(array, {dim: self.row_numbers[kept]}, ("chain", "draw", dim)[-array.ndim :])}
