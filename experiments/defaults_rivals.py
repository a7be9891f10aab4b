"""bayesianbandits and Vowpal Wabbit on the clicks world and the headline tests. It runs in the peers' environment.

Each player returns one run's regret. `python -m experiments.defaults_rivals FOLDER` reads the worlds from that folder,
tunes each peer on the first set, and writes the best setting's regrets on the second.
"""

import functools
import json
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

CLICK_ROUNDS, VIEWS, BATCH = 20_000, 50_000, 2000
TYPICAL_RATE = 0.015  # of a headline's clicks

type Player = Callable[[np.ndarray, int], float]


def _on_clicks(play: Callable[[np.ndarray, np.ndarray], int], weights: np.ndarray, seed: int) -> float:
    """`weights` has each arm's intercept and slopes. `play(context, outcomes)` chooses an arm and learns."""
    rng = np.random.default_rng(seed)
    contexts = rng.normal(size=(CLICK_ROUNDS, weights.shape[1] - 1))
    rates = 1 / (1 + np.exp(-weights[:, 0] - contexts @ weights[:, 1:].T))
    outcomes = (rng.random((CLICK_ROUNDS, 1)) < rates).astype(float)
    arms = list(map(play, contexts, outcomes, strict=True))
    return float(np.sum(rates.max(1) - rates[np.arange(CLICK_ROUNDS), arms]))


def _on_headlines(choose: Callable, learn: Callable, rates: np.ndarray, seed: int) -> float:
    rng, regret = np.random.default_rng(seed), 0.0
    for _ in range(VIEWS // BATCH):
        arms = np.asarray(choose(rng))
        learn(arms, (rng.random(BATCH) < rates[arms]).astype(float))
        regret += np.sum(rates.max() - rates[arms])
    return float(regret)


def _policy(name: str) -> object:
    import bayesianbandits as peer

    kind, _, level = name.partition(" ")
    return peer.ThompsonSampling() if kind == "Thompson" else peer.UpperConfidenceBound(float(level), samples=100)


def bayesianbandits_clicks(weights: np.ndarray, seed: int, policy: str, arm_sd: float, slope_sd: float = 0.0) -> float:
    """One GLM for all arms. Scaling the features gives it a pooled prior, whose spreads are the settings."""
    import bayesianbandits as peer

    arms = np.eye(len(weights))

    def design(context: np.ndarray) -> np.ndarray:
        parts = [np.tile(np.append(3.0, context), (len(arms), 1)), arm_sd * arms]
        return np.hstack(parts + [slope_sd * np.kron(arms, context)] * (slope_sd > 0))

    agent = peer.LipschitzContextualAgent(
        [peer.Arm(arm, learner=None) for arm in range(len(arms))],
        _policy(policy),
        peer.FunctionArmFeaturizer(lambda X, tokens: design(X[0])[tokens].T[None]),
        peer.BayesianGLM(alpha=1.0, link="logit"),
        random_seed=seed,
    )

    def play(context: np.ndarray, outcomes: np.ndarray) -> int:
        (arm,) = agent.pull(context[None])
        agent.update(context[None], outcomes[[arm]])
        return arm

    return _on_clicks(play, weights, seed)


def bayesianbandits_headlines(rates: np.ndarray, seed: int, policy: str, prior_views: float = 0.0) -> float:
    """A Beta prior for each arm: uniform, or at the typical rate with the weight of some views."""
    import bayesianbandits as peer

    prior = (
        {0: 1.0, 1: 1.0} if not prior_views else {0: prior_views * (1 - TYPICAL_RATE), 1: prior_views * TYPICAL_RATE}
    )
    arms = [peer.Arm(arm, lambda draws: draws[..., 1], peer.DirichletClassifier(prior)) for arm in range(len(rates))]
    agent, ones = peer.ContextualAgent(arms, _policy(policy), random_seed=seed), np.ones((BATCH, 1))

    def learn(arms: np.ndarray, clicks: np.ndarray) -> None:
        for arm in np.unique(arms).tolist():
            agent.select_for_update(arm).update(ones[arms == arm], clicks[arms == arm].astype(int))

    return _on_headlines(lambda rng: agent.pull(ones), learn, rates, seed)


def _vowpal(options: str, count: int, best: float) -> tuple[Callable, Callable]:
    """The functions that give a context's chances and learn a row. The cost is `best` less the outcome."""
    from vowpalwabbit import Workspace

    workspace, actions = Workspace(f"--cb_explore_adf {options} --quiet"), [f"|a arm{arm}" for arm in range(count)]

    def chances(line: str) -> np.ndarray:
        found = np.array(workspace.predict([line, *actions]))
        return found / found.sum()

    def learn(line: str, arm: int, outcome: float, chance: float) -> None:
        workspace.learn([line, *actions[:arm], f"0:{best - outcome}:{chance} {actions[arm]}", *actions[arm + 1 :]])

    return chances, learn


def vowpal_clicks(weights: np.ndarray, seed: int, options: str, best: float = 0.0) -> float:
    (chances, learn), rng = _vowpal(options, len(weights), best), np.random.default_rng([seed, 1])

    def play(context: np.ndarray, outcomes: np.ndarray) -> int:
        line = "shared |x " + " ".join(f"f{index}:{value:.5f}" for index, value in enumerate(context))
        arm = int(rng.choice(len(weights), p=(found := chances(line))))
        learn(line, arm, outcomes[arm], found[arm])
        return arm

    return _on_clicks(play, weights, seed)


def vowpal_headlines(rates: np.ndarray, seed: int, options: str, best: float = 0.0) -> float:
    (chances, learn_one), found = _vowpal(options, len(rates), best), np.empty(len(rates))

    def choose(rng: np.random.Generator) -> np.ndarray:
        found[:] = chances("shared |x")
        return rng.choice(len(rates), BATCH, p=found)

    def learn(arms: np.ndarray, clicks: np.ndarray) -> None:
        for arm, click in zip(arms.tolist(), clicks.tolist(), strict=True):
            learn_one("shared |x", arm, click, found[arm])

    return _on_headlines(choose, learn, rates, seed)


def _settings(player: Callable, *settings: tuple) -> dict[str, Player]:
    return {", ".join(map(str, each)): functools.partial(_played, player, each) for each in settings}


def _played(player: Callable, settings: tuple, truth: np.ndarray, seed: int) -> float:
    return player(truth[~np.isnan(truth)] if truth.ndim == 1 else truth, seed, *settings)


PLAYERS = {
    ("clicks", "bayesianbandits"): _settings(
        bayesianbandits_clicks,
        *[(policy, sd) for policy in ("Thompson", "UCB 0.84") for sd in (0.4, 1.0)],
        ("UCB 0.95", 0.4),
        ("Thompson", 0.4, 0.1),
    ),
    ("clicks", "Vowpal Wabbit"): _settings(
        vowpal_clicks,
        *[(f"--squarecb --gamma_scale {gamma} -l {rate}",) for gamma in (100, 1000) for rate in (0.003, 0.02, 0.1)],
        ("--squarecb --gamma_scale 300 -l 0.02 -q xa",),
        ("--squarecb --gamma_scale 100 -l 0.1", 0.1),
        ("--epsilon 0.2 -l 0.01",),
    ),
    ("headlines", "bayesianbandits"): _settings(
        bayesianbandits_headlines, *[("Thompson", views) for views in (0, 100, 500, 2000)], ("UCB 0.84", 500)
    ),
    ("headlines", "Vowpal Wabbit"): _settings(
        vowpal_headlines,
        *[(f"--squarecb --gamma_scale {gamma} -l {rate}",) for gamma in (10, 50, 250) for rate in (0.001, 0.01)],
        ("--epsilon 0.3 -l 0.005",),
    ),
}


def main(folder: Path) -> None:
    worlds, results = np.load(folder / "worlds.npz"), []
    with ProcessPoolExecutor() as pool:

        def regrets(player: Player, name: str) -> list[float]:
            return list(pool.map(player, worlds[name], range(len(worlds[name]))))

        for (task, peer), players in PLAYERS.items():
            tuned = {label: np.mean(regrets(player, f"{task}_tuning")) for label, player in players.items()}
            print(task, peer, {label: round(float(mean), 1) for label, mean in tuned.items()}, file=sys.stderr)
            best = min(tuned, key=tuned.__getitem__)
            results.append([task, peer, f"{best} (of {len(players)})", regrets(players[best], task)])
    (folder / "regrets.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
