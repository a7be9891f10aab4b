"""The peers, each through its documented interface, and the NumPy floors. This runs in the peers' environment.

Every Bayesian peer is told the prior and the noise that we are told. Contexts are put in each peer's own form
(dicts, text) before the clock starts.
"""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from experiments.peers_harness import JUDGED_ROWS, Traffic, Work, rounds

NOISE_SD = 0.1


class Glm(NamedTuple):
    """A generalised linear model with a standard normal prior: score = offset + design @ weights."""

    design: Callable[[np.ndarray], np.ndarray]
    offset: Callable[[np.ndarray], np.ndarray] | None = None
    payoff: Any = 1.0


def _shared_slope(traffic: Traffic) -> Glm:
    rows = np.eye(traffic.arms, traffic.arms + traffic.width)

    def design(context: np.ndarray) -> np.ndarray:
        rows[:, traffic.arms :] = context
        return rows

    return Glm(design)


def _seat_pricing(prices: list[float], prior_mean: list[float], prior_sd: list[float]) -> Glm:
    """Scaled features and an offset give a zero-mean, unit prior the effect of the benchmark's own."""
    features = np.array([[[1, price, kind, kind * price] for price in prices] for kind in (0, 1)])
    design, offset = features * prior_sd, features @ prior_mean
    return Glm(lambda context: design[int(context[0])], lambda context: offset[int(context[0])], np.array(prices))


def river(traffic: Traffic) -> Work:
    from river.bandit import LinUCBDisjoint

    policy, arms = LinUCBDisjoint(alpha=1.0, beta=NOISE_SD**-2, seed=traffic.seed), list(range(traffic.arms))

    def play(context: dict[int, float], outcomes: list[float]) -> int:
        arm = policy.pull(arms, context=context)
        policy.update(arm, context, outcomes[arm])
        return arm

    return rounds(play, [dict(enumerate(row)) for row in traffic.contexts.tolist()], traffic)


def _mabwiser(traffic: Traffic, thompson: bool = False) -> Any:
    from mabwiser.mab import MAB, LearningPolicy

    policy = LearningPolicy.LinTS if thompson else LearningPolicy.LinUCB
    return MAB(list(range(traffic.arms)), policy(alpha=NOISE_SD * (1 if thompson else 1.5), l2_lambda=NOISE_SD**2))


def mabwiser(traffic: Traffic) -> Work:
    bandit = _mabwiser(traffic)
    bandit.fit([0], [0.0], np.zeros((1, traffic.width)))  # it predicts only after a fit; this row says nothing

    def play(context: np.ndarray, outcomes: list[float]) -> int:
        arm = bandit.predict(context)
        bandit.partial_fit([arm], [outcomes[arm]], context)
        return arm

    return rounds(play, traffic.contexts[:, None], traffic)


def bayesianbandits_linear(traffic: Traffic) -> Work:
    from bayesianbandits import Arm, ContextualAgent, NormalRegressor, ThompsonSampling

    arms = [Arm(arm, learner=NormalRegressor(alpha=1.0, beta=NOISE_SD**-2)) for arm in range(traffic.arms)]
    agent = ContextualAgent(arms, ThompsonSampling(), random_seed=traffic.seed)

    def play(context: np.ndarray, outcomes: list[float]) -> int:
        (arm,) = agent.pull(context)
        agent.update(context, np.array([outcomes[arm]]))
        return arm

    return rounds(play, traffic.contexts[:, None], traffic)


def bayesianbandits_glm(traffic: Traffic, pricing: dict[str, Any] | None = None) -> Work:
    import bayesianbandits as peer

    glm = _seat_pricing(**pricing) if pricing else _shared_slope(traffic)

    def revenue(samples: np.ndarray, action_tokens: list[int], X: np.ndarray) -> np.ndarray:
        return samples * (glm.payoff * np.exp(glm.offset(X[0])))[:, None, None]

    agent = peer.LipschitzContextualAgent(
        [peer.Arm(arm, learner=None) for arm in range(traffic.arms)],
        peer.ThompsonSampling(),
        peer.FunctionArmFeaturizer(lambda X, tokens: glm.design(X[0])[tokens].T[None]),
        peer.BayesianGLM(alpha=1.0, link="log" if pricing else "logit"),
        batch_reward_function=revenue if pricing else None,
        random_seed=traffic.seed,
    )

    def play(context: np.ndarray, outcomes: list[float]) -> int:
        (arm,) = agent.pull(context)
        if pricing:
            exposure = np.exp(glm.offset(context[0])[[arm]])  # its documented way to give an offset
            agent.update(context, outcomes[arm] / exposure, sample_weight=exposure)
        else:
            agent.update(context, np.array([outcomes[arm]]))
        return arm

    return rounds(play, traffic.contexts[:, None], traffic)


def vowpal_wabbit(traffic: Traffic, options: str, best: float = 0.0) -> Work:
    """With `--cb_explore` a round is one line of text; with `--cb_explore_adf` it has a line for each arm too.

    The cost is `best` less the outcome. An untried arm costs 0, so the best possible outcome makes it optimistic.
    """
    from vowpalwabbit import Workspace

    workspace, arms = Workspace(f"{options} --quiet"), range(traffic.arms)
    draw, actions = random.Random(traffic.seed).choices, [f"|a arm{arm}" for arm in arms]
    lines = ["|x " + " ".join(f"f{index}:{value:.5f}" for index, value in enumerate(row)) for row in traffic.contexts]

    def play(line: str, outcomes: list[float]) -> int:
        chances = workspace.predict(line)
        (arm,) = draw(arms, chances)
        workspace.learn(f"{arm + 1}:{best - outcomes[arm]}:{chances[arm]} {line}")
        return arm

    def play_with_actions(line: str, outcomes: list[float]) -> int:
        example = [f"shared {line}", *actions]
        chances = workspace.predict(example)
        (arm,) = draw(arms, chances)
        example[arm + 1] = f"0:{best - outcomes[arm]}:{chances[arm]} {actions[arm]}"
        workspace.learn(example)
        return arm

    return rounds(play_with_actions if "_adf" in options else play, lines, traffic)


def numpy_linear(traffic: Traffic) -> Work:
    """LinUCB by rank-one updates, with no checks, ids or history."""
    mean, covariance = np.zeros((traffic.arms, traffic.width)), np.tile(np.eye(traffic.width), (traffic.arms, 1, 1))

    def play(context: np.ndarray, outcomes: list[float]) -> int:
        spread, estimate = covariance @ context, mean @ context
        variance = spread @ context
        arm = (estimate + 1.5 * np.sqrt(variance)).argmax()
        gain = spread[arm] / (variance[arm] + NOISE_SD**2)
        mean[arm] += gain * (outcomes[arm] - estimate[arm])
        covariance[arm] -= gain[:, None] * spread[arm]
        return arm

    return rounds(play, traffic.contexts, traffic)


def numpy_glm(traffic: Traffic, pricing: dict[str, Any] | None = None) -> Work:
    """Thompson sampling on a square-root Kalman filter: one undamped step a round, and no relinearising."""
    glm = _seat_pricing(**pricing) if pricing else _shared_slope(traffic)
    size, normal = glm.design(traffic.contexts[0]).shape[1], np.random.default_rng(traffic.seed).standard_normal
    mean, root = np.zeros(size), np.eye(size)

    def play(context: np.ndarray, outcomes: list[float]) -> int:
        design = glm.design(context)
        drawn = design @ (mean + root @ normal(size))
        if pricing:
            offset = glm.offset(context)
            arm = (glm.payoff * np.exp(offset + drawn)).argmax()
            information = expected = np.exp(offset[arm] + design[arm] @ mean)
        else:
            arm = drawn.argmax()
            expected = 1 / (1 + np.exp(-design[arm] @ mean))
            information = expected * (1 - expected)
        loading = design[arm] @ root
        spread, growth = root @ loading, 1 + information * (loading @ loading)
        mean[:] += spread * ((outcomes[arm] - expected) / growth)
        root[:] -= spread[:, None] * (loading * (information / (growth + growth**0.5)))
        return arm

    return rounds(play, traffic.contexts, traffic)


class _Batch(NamedTuple):
    fit: Callable[[np.ndarray, np.ndarray, np.ndarray], Any]
    choose: Callable[[np.ndarray], Any]


def _mabwiser_batch(traffic: Traffic, thompson: bool) -> _Batch:
    bandit = _mabwiser(traffic, thompson)
    return _Batch(lambda contexts, arms, outcomes: bandit.fit(arms, outcomes, contexts), bandit.predict)


def _contextualbandits_batch(traffic: Traffic, thompson: bool) -> _Batch:
    from contextualbandits import online

    common = {"lambda_": NOISE_SD**2, "fit_intercept": False, "use_float": True, "beta_prior": None, "random_state": 1}
    if thompson:
        # Sampling from the interval, it uses `v_sq` as a standard deviation.
        policy = online.LinTS(traffic.arms, v_sq=NOISE_SD, sample_from="ci", **common)
    else:
        policy = online.LinUCB(traffic.arms, alpha=1.5 * NOISE_SD, ucb_from_empty=True, **common)
    return _Batch(policy.fit, policy.predict)


def _numpy_batch(traffic: Traffic, thompson: bool) -> _Batch:
    mean, root = np.zeros((traffic.arms, traffic.width)), np.zeros((traffic.arms, traffic.width, traffic.width))
    normal = np.random.default_rng(traffic.seed).standard_normal

    def fit(contexts: np.ndarray, arms: np.ndarray, outcomes: np.ndarray) -> None:
        for arm in range(traffic.arms):
            played = np.flatnonzero(arms == arm)
            rows = contexts[played]
            covariance = np.linalg.inv(np.eye(traffic.width) + rows.T @ rows / NOISE_SD**2)
            mean[arm], root[arm] = covariance @ (outcomes[played] @ rows) / NOISE_SD**2, np.linalg.cholesky(covariance)

    def choose(contexts: np.ndarray) -> np.ndarray:
        chosen, roots = [], np.hstack(root)
        for rows in np.array_split(contexts, len(contexts) // 256 + 1):  # blocks that stay in the cache
            loadings = (rows @ roots).reshape(len(rows), *mean.shape)
            sd = np.sqrt(np.einsum("nad,nad->na", loadings, loadings))
            chosen.append(np.argmax(rows @ mean.T + sd * (normal(sd.shape) if thompson else 1.5), 1))
        return np.concatenate(chosen)

    return _Batch(fit, choose)


_BATCH = {"mabwiser": _mabwiser_batch, "contextualbandits": _contextualbandits_batch, "numpy": _numpy_batch}


def update(traffic: Traffic, library: str) -> Work:
    policy, log = _BATCH[library](traffic, False), traffic.log()

    def work() -> Any:
        policy.fit(*log)
        return lambda: policy.choose(traffic.contexts[-JUDGED_ROWS:])

    return work


def choose_many(traffic: Traffic, library: str, thompson: bool, learned: int) -> Work:
    policy = _BATCH[library](traffic, thompson)
    policy.fit(*(part[:learned] for part in traffic.log()))
    contexts = traffic.contexts.astype(np.float32) if library == "contextualbandits" else traffic.contexts
    return lambda: policy.choose(contexts)
