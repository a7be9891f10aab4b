"""Logged A/B/n tests, played again with each variant's observed rate as its truth."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayesbandits import models
from bayesbandits.beliefs.protocol import Context, PerArm
from bayesbandits.data import BadCell, Column, TableLike, cells
from bayesbandits.envs import noise
from bayesbandits.envs.protocol import Env

_COLUMNS = ("test", "impressions", "clicks")


class HeadlineTests(Env):
    """A run's world is one test's click rates, with NaN past its last variant.

    Attributes:
        tests: The tests' names, in the order in which runs play them.
    """

    def __init__(self, tests: tuple[object, ...], rates: Float[np.ndarray, "tests arms"]) -> None:
        self.tests, self.rates, self.model = tests, rates, models.bernoulli(rates.shape[1])

    def start_run(self, key: PRNGKeyArray, run: Array) -> PerArm:
        return jnp.asarray(self.rates)[run % len(self.rates)]

    def step(self, world: PerArm, key: PRNGKeyArray, round: Array) -> tuple[PerArm, Context]:
        return world, jnp.zeros(0)

    def available(self, world: PerArm, context: Context) -> Bool[Array, " arms"]:
        return ~jnp.isnan(world)

    def rewards(self, world: PerArm, context: Context) -> PerArm:
        return jnp.nan_to_num(world)

    def outcome(self, world: PerArm, context: Context, arm: Array, key: PRNGKeyArray) -> Array:
        return noise.bernoulli(key, world[arm])


def headline_tests(table: TableLike) -> HeadlineTests:
    """Play logged A/B/n tests, one in each run, in the table's order and then from the first again.

    A round is one view, and regret counts the clicks lost against the test's best variant.

    Args:
        table: A row for each variant, with the columns `test`, `impressions` and `clicks`. A test's variants become
            the arms 0, 1, ... in the order of their rows.

    Returns:
        An environment whose `.model` is `bernoulli`. Pass `runs=len(env.tests)` to play each test once.

    Example:
        >>> import bayesbandits as bb
        >>> table = {"test": ["a", "a", "b", "b", "b"], "impressions": [900] * 5, "clicks": [9, 18, 5, 7, 30]}
        >>> env = bb.envs.headline_tests(table)
        >>> env.tests, len(env.arms)
        (('a', 'b'), 3)
    """
    found = {str(name).strip().casefold(): column for name, column in (cells.columns_of(table) or {}).items()}
    if missing := [name for name in _COLUMNS if name not in found]:
        raise ValueError(f"the table lacks {cells.listed(missing)}; pass one with the columns {cells.listed(_COLUMNS)}")
    views, clicks = (Column(name).encode_many(found[name]) for name in _COLUMNS[1:])
    codes, tests = pd.factorize(found["test"])
    if not len(codes):
        raise ValueError("the table has no rows; pass a row for each variant of each test")
    for name, is_valid, problem in [
        ("test", codes >= 0, "it is empty"),
        ("impressions", views > 0, "it must be above 0"),
        (
            "clicks",
            (clicks >= 0) & (clicks <= views) & (clicks % 1 == 0),
            "it must be a count from 0 to the row's impressions",
        ),
    ]:
        for row in np.flatnonzero(~is_valid)[:1].tolist():
            raise BadCell(row, name, f"{problem}; correct or drop that row")
    variants = pd.Series(codes).groupby(codes).cumcount().to_numpy()
    rates = np.full((len(tests), variants.max() + 1), np.nan)
    rates[codes, variants] = clicks / views
    return HeadlineTests(tuple(tests.tolist()), rates)
