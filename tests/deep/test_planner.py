"""`DeepValueIteration` on real beliefs: its decisions, its regret, and its two phases of training."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesbandits as bb
from bayesbandits import step
from bayesbandits.numerics import in_float64, make_key
from experiments.logistic_ablations import Zeroed

PLANNER = bb.DeepValueIteration(horizon=1000)
OFFLINE = bb.DeepValueIteration(horizon=1000, online=False)


def fresh(planner, belief, context=()):
    plan = step.plan_for(planner, belief, np.shape(context)[-1])
    everything = np.ones(belief.n_arms, bool)
    return bb.Situation(belief, np.asarray(context, float), everything, plan, planner.start(plan, belief))


@in_float64
def chances(planner, situation):
    return np.asarray(jax.jit(planner.probabilities)(situation, make_key(0)))


@in_float64
def test_two_bernoulli_arms_come_within_half_a_percent_of_the_optimum():
    """The policy's exact total reward over 60 rounds, by carrying the chance of every count forward."""
    planner = bb.DeepValueIteration(horizon=60)
    start = fresh(planner, bb.models.bernoulli(2).prior())

    @jax.jit
    @jax.vmap
    def policy(counts):
        belief = start.belief
        for count, (arm, outcome) in zip(counts, itertools.product((0, 1), (1, 0)), strict=True):
            belief = belief.update(start.context, arm, outcome, count)
        state = start.state._replace(counts=start.state.counts.at[0].set(counts.sum()))
        return planner.probabilities(start._replace(belief=belief, state=state), make_key(0))

    counts, mass, total = np.zeros((1, 4), int), np.ones(1), 0.0
    for _ in range(60):
        blocks = np.resize(counts, (-(-len(counts) // 2048), 2048, 4))
        played = np.concatenate([policy(block) for block in blocks])[: len(counts)]
        success = (counts[:, ::2] + 1) / (counts[:, ::2] + counts[:, 1::2] + 2)
        flow = (mass[:, None, None] * played[..., None] * np.stack([success, 1 - success], -1)).ravel()
        total += flow[::2].sum()
        following = (counts[:, None] + np.eye(4, dtype=int)).reshape(-1, 4)[flow > 0]
        _, first, state = np.unique(following @ 61 ** np.arange(4), return_index=True, return_inverse=True)
        counts, mass = following[first], np.bincount(state, flow[flow > 0])
    print(f"expected total reward: {total:.3f}")
    assert 0.995 * 38.5623432 < total <= 38.5623432


@pytest.mark.parametrize(
    ("planner", "model", "context"),
    [
        (PLANNER, lambda: bb.models.bernoulli(7), ()),
        (PLANNER, lambda: bb.models.logistic(21, 2, shared_slope=True, pooled=False), (0.3, -1.0)),
        (OFFLINE, lambda: bb.models.linear(3, 2), (0.3, -1.0)),
        (bb.DeepValueIteration.paper(warm_up=0), lambda: bb.models.bernoulli(3), ()),
    ],
)
def test_arms_that_tie_are_equally_likely(planner, model, context):
    situation = fresh(planner, model().prior(), context)
    np.testing.assert_allclose(chances(planner, situation), 1 / situation.belief.n_arms)


def test_a_batch_takes_turns_among_equal_arms_and_breaks_their_ties_at_random():
    agent = bb.Agent(bb.models.bernoulli(5), bb.DeepValueIteration(discount=0.99), seed=0)
    agent.update(None, [0, 0, 1], [0, 0, 0])
    decisions = agent.choose_many(200, available=[0, 1, 2, 3])
    np.testing.assert_allclose(decisions.propensity[:4], [0.5, 1] * 2)
    counts, tied = np.bincount(decisions.arm, minlength=5), decisions.arm[decisions.propensity == 0.5]
    assert counts[2] == pytest.approx(counts[3], abs=1) and counts[2] > 80 and counts[4] == 0
    assert np.mean(tied == 2) == pytest.approx(0.5, abs=0.15)
    only = agent.choose(available=[0])
    assert (only.arm, only.propensity) == (0, 1)


def test_it_explores_only_while_there_is_time_to_gain():
    belief = bb.models.bernoulli(2).prior().update(np.zeros(0), 0, 1, 60).update(np.zeros(0), 0, 0, 40)
    last = bb.DeepValueIteration(horizon=1)
    assert chances(last, fresh(last, belief)).tolist() == [1, 0]
    assert chances(PLANNER, fresh(PLANNER, belief)).tolist() == [0, 1]


@in_float64
def test_values_scale_with_the_unit_of_reward_and_follow_a_cost():
    """A reward that falls as the outcome rises, with the outcomes mirrored, poses the same problem."""
    random = np.random.default_rng(0)
    arms, outcomes = random.integers(4, size=12), random.normal(size=12)

    def values(unit):
        def visit(context, arm, n_arms):
            with numpyro.plate("arm", n_arms):
                level = numpyro.sample("level", dist.Normal(0.0, 1.0))
            numpyro.deterministic("expected_reward", unit * level[arm])
            numpyro.sample("y", dist.Normal(level[arm], 1.0))

        belief = bb.Model(visit, 4).prior()
        belief, _ = jax.lax.scan(
            lambda belief, row: (belief.update(jnp.zeros(0), *row), None), belief, (arms, np.sign(unit) * outcomes)
        )
        return jax.jit(PLANNER.scores)(fresh(PLANNER, belief), make_key(0)) / abs(unit)

    plain = values(1e-6)
    assert np.ptp(plain) > 0.1
    np.testing.assert_allclose(values(-1e9), plain, atol=1e-4)


def test_it_beats_thompson_and_needs_its_trained_network():
    env = bb.envs.from_model(bb.models.bernoulli(10))
    planners = {
        "trained": PLANNER,
        "thompson": bb.Thompson(),
        "zeroed": Zeroed(horizon=1000),
        "untrained": bb.DeepValueIteration(horizon=1000, pretrain_steps=0),
    }
    trained, thompson, zeroed, untrained = bb.simulate(env, None, planners, 1000, 200).regret[..., -1].mean("run")
    assert trained < 0.7 * thompson
    assert min(zeroed, untrained) > 2 * trained


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"form": "tabular"}, "pass 'per_arm' or 'pooled'"),
        ({"form": "pooled"}, "pass discount="),
        ({"horizon": 10, "discount": 0.9}, "both"),
        ({"hidden": 10**9}, "hidden is 1000000000; pass a whole number from 1 to 1,024"),
        ({"replay": 2.5}, "replay is 2.5"),
        ({"online_batch": 1}, "online_batch is 1"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"online_rate": 0}, "online_rate is 0"),
        ({"online": "no"}, "pass True or False"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        bb.DeepValueIteration(**settings)
