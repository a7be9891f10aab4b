"""The agents behind the files of format 1, and what is read from each.

The files and `expected.json` were written by `python -m tests.format_1.cases` on commit 2c0da5a, under Python 3.14
and JAX 0.12.1. They stand for what users have saved, so never write them again.
"""

import dataclasses
import hashlib
import json
import lzma
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from flax import nnx

import bayesbandits as bb

FOLDER = Path(__file__).parent
NAMES, PRICES = ["news", "sport", "food"], [60, 80, 100]
PEOPLE = pd.DataFrame({"age": [23, 35, 61], "spend": [5.0, None, 80.0], "device": ["phone", "desk", "phone"]})
VISITORS = [
    {"age": 30, "spend": 10.0, "device": "phone"},
    {"age": None, "spend": None, "device": "desk"},
    {"age": 55, "spend": 40.0, "device": "watch"},
]
VECTORS, FLAGS = [[1.0, -0.5], [0.2, 0.7], [-1.0, 0.1]], [[0.0], [1.0], [0.0]]
CENTURY = timedelta(days=36_500)


def demand(context, price):
    base = numpyro.sample("base", dist.Normal(1.0, 0.3))
    slope = numpyro.sample("slope", dist.Normal(-0.01, 0.005))
    rate = jnp.exp(base + slope * price + 0.2 * context[0])
    numpyro.deterministic("expected_reward", price * rate)
    numpyro.sample("y", dist.Poisson(rate))


def hierarchy(context, arm, n_arms):
    typical = numpyro.sample("typical", dist.Normal(0.0, 1.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("arm", n_arms):
        level = numpyro.sample("level", dist.Normal(typical, spread))
    with numpyro.plate("device", 2):
        device = numpyro.sample("on_device", dist.Normal(0.0, 0.5))
    mean = level[arm] + device[context["device"]] + 0.01 * context["age"]
    numpyro.sample("y", dist.StudentT(5.0, mean, 1.0))


def tempered(context, arm, n_arms):
    with numpyro.plate("arm", n_arms):
        mean = numpyro.sample("mean", dist.Normal(0.0, 1.0))
    with numpyro.handlers.scale(scale=0.01):
        numpyro.sample("y", dist.Normal(mean[arm], 1.0))


def masked(context, arm, n_arms):
    with numpyro.plate("arm", n_arms):
        mean = numpyro.sample("mean", dist.Normal(0.0, 1.0))
    with numpyro.handlers.mask(mask=context[0] == 0):
        numpyro.sample("y", dist.Normal(mean[arm], 1.0))


@dataclasses.dataclass(frozen=True)
class InTurn(bb.Planner):
    """A custom planner with a state, which also draws."""

    noise: float = 2.0

    def start(self, plan, belief):
        return jnp.zeros((), int)

    def scores(self, situation, key):
        arms = situation.belief.n_arms
        return (jnp.arange(arms) == situation.state % arms) + self.noise * jax.random.uniform(key, (arms,))

    def advance(self, situation, arm):
        return situation.state + 1


def network():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(5, 4, rngs=rngs), jax.nn.tanh, nnx.Linear(4, 3, rngs=rngs))


class Case(NamedTuple):
    model: Callable[[], object]
    planner: object
    contexts: list = [None] * 3
    settings: dict = {"expire_after": 6, "default_outcome": 0}  # noqa: RUF012
    seed: int | None = 1
    changes_arms: bool = False


def _coins():
    return bb.models.bernoulli(NAMES)


def _line():
    return bb.models.linear(NAMES, 2, noise_sd=1.0)


_TINY = {"pretrain_steps": 1000, "replay": 16, "online_batch": 2}
CASES = {
    "beta-thompson-unseeded": Case(_coins, bb.Thompson(), seed=None, changes_arms=True),
    "beta-gittins": Case(_coins, bb.Gittins(discount=0.5)),
    "beta-value-iteration": Case(lambda: bb.models.bernoulli(2), bb.ValueIteration(horizon=20)),
    "beta-deep-pooled": Case(_coins, bb.DeepValueIteration.paper(warm_up=1, replay=16, online_batch=2)),
    "beta-custom-planner": Case(_coins, InTurn()),
    "beta-payoff-series": Case(
        lambda: bb.models.bernoulli([49, 99], payoff=pd.Series({99: 99.0, 49: 49.0})), bb.EpsilonGreedy(0.5)
    ),
    "beta-float32-arms": Case(lambda: bb.models.bernoulli(np.float32([9.99, 19.99])), bb.EpsilonGreedy(0.5)),
    "gaussian-information-directed": Case(_line, bb.InformationDirected(), VECTORS),
    "gaussian-deep": Case(_line, bb.DeepValueIteration(horizon=100, **_TINY), VECTORS),
    "gaussian-tempered": Case(lambda: bb.Model(tempered, NAMES), bb.UCB()),
    "inverse-gamma-table-by-clock": Case(
        lambda: bb.models.linear(NAMES, PEOPLE),
        bb.Thompson(),
        VISITORS,
        {"expire_after": CENTURY, "default_outcome": 0, "half_life": 1000 * CENTURY},
    ),
    "logistic-table-ucb": Case(
        lambda: bb.models.logistic(NAMES, PEOPLE),
        bb.UCB(),
        VISITORS,
        {"expire_after": 6, "default_outcome": 0, "half_life": 50},
        changes_arms=True,
    ),
    "poisson-features-lookahead": Case(
        lambda: bb.models.poisson(PRICES, arm_features=[[0.6], [0.8], [1.0]], payoff=PRICES), bb.Lookahead(horizon=100)
    ),
    "glm-value-iteration": Case(
        lambda: bb.Model(demand, PRICES, 1), bb.ValueIteration([[0.0], [1.0]], horizon=30, points=5), FLAGS
    ),
    "glm-value-iteration-fixed": Case(
        lambda: bb.Model(demand, PRICES, 1), bb.ValueIteration.paper([[0.0], [1.0]], sweeps=20), FLAGS
    ),
    "laplace-hierarchy": Case(lambda: bb.Model(hierarchy, NAMES, PEOPLE), bb.Thompson(), VISITORS),
    "laplace-masked": Case(lambda: bb.Model(masked, NAMES, 1), bb.UCB(), FLAGS),
    "neural-table": Case(lambda: bb.models.neural(NAMES, PEOPLE, "binary", width=4, replay=32), bb.UCB(), VISITORS),
    "neural-paper": Case(lambda: bb.models.neural(NAMES, 2, form="paper", width=4, replay=32), bb.Thompson(), VECTORS),
    "neural-own-network": Case(
        lambda: bb.models.neural(NAMES, PEOPLE, network=network(), replay=32), bb.UCB(), VISITORS
    ),
}


def play(agent, case):
    """Leave logged rows, and decisions that are learned, defaulted, held and pending."""
    agent.notes["release"] = {"number": 7, "tags": ["a", "é"], "since": timedelta(hours=1), "pair": (1, 2.5)}
    logged = case.contexts * 2
    agent.update(logged, (agent.arms * 3)[:6], [1, 0, 0, 1, 1, 0])
    for round in range(10):
        decision = agent.choose(case.contexts[round % 3], available=agent.arms[:2] if round == 2 else None)
        if round % 2:
            agent.observe(decision, round % 4 // 2)
        if round == 7:
            agent.update(logged[:2], agent.arms[:2], [1, 1])
    agent.rank(case.contexts[0], 2)
    if case.changes_arms:
        agent.add_arm("travel")
        agent.retire_arm("news")


def reading(agent, case):
    """All that an agent holds, as plain data."""
    ledger = agent.decisions().astype({"time": str})
    # As format 1 held them: the arms as one table, and rows without counts and times.
    belief = agent.belief
    leaves = jax.tree.leaves((belief.replace(arms=np.column_stack(belief.arms)), agent.history.rows[:5]))
    return {
        "arms": agent.arms,
        "planner": repr(agent.planner),
        "notes": repr(agent.notes),
        "ledger": hashlib.sha256(repr(ledger.to_numpy().tolist()).encode()).hexdigest(),
        "statuses": ledger["status"].tolist(),
        "rows": agent.history.count,
        "sizes": [float(np.nansum(np.abs(np.asarray(leaf, float)))) for leaf in leaves],
        "predictions": [agent.predict(context).to_dataarray().values.tolist() for context in case.contexts],
    }


def going_on(agent, case):
    """Settle what is pending, and decide until every window of rounds has closed."""
    pending = agent.decisions().query("status == 'pending'")["id"]
    agent.observe(pending.iloc[-1], 1)
    arms = [agent.choose(case.contexts[round % 3]).arm for round in range(8)]
    return {"arms": arms, "means": agent.predict(case.contexts[0])["mean"].values.tolist()}


def _write():
    expected = {}
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            saved, opened = Path(folder, "saved.db"), Path(folder, "opened.db")
            agent = bb.Agent(case.model(), case.planner, case.seed, **case.settings)
            play(agent, case)
            agent.save(saved)
            with bb.Agent.open(opened, case.model(), case.planner, seed=case.seed, **case.settings) as agent:
                play(agent, case)
            for path in (saved, opened):
                (FOLDER / f"{name}.{path.name}.xz").write_bytes(lzma.compress(path.read_bytes()))
                agent = bb.Agent.load(path, case.model(), case.planner)
                expected[f"{name}.{path.stem}"] = {"held": reading(agent, case), "then": going_on(agent, case)}
    lines = (f"{json.dumps(name)}: {json.dumps(figures)}" for name, figures in expected.items())
    (FOLDER / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    _write()
