"""Any planner, with a floor on each available arm's chance of being played.

A log in which every arm had some chance can later evaluate any policy, with importance weights of at most
1 / floor. The same floor keeps a control arm in a trial, or every article in view.

    python planners/probability_floor.py
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import bayesbandits as bb


@dataclasses.dataclass(frozen=True)
class ProbabilityFloor(bb.Planner):
    """Spread `floor` on each available arm, and let `inner` place the rest. With too many arms, play them evenly."""

    inner: bb.Planner
    floor: float = 0.02

    def __post_init__(self):
        if not 0 < self.floor <= 1:
            raise ValueError(f"floor is {self.floor!r}; pass a probability above 0")

    def scores(self, situation, key):
        coin, key = jax.random.split(key)
        # Equal scores leave the choice to chance.
        return jnp.where(jax.random.uniform(coin) < self._spread(situation), 0, self.inner.scores(situation, key))

    def probabilities(self, situation, key):
        spread, available = self._spread(situation), situation.available
        return spread * available / available.sum() + (1 - spread) * self.inner.probabilities(situation, key)

    def _spread(self, situation):
        return jnp.minimum(self.floor * situation.available.sum(), 1)

    # The plan, the state and the view of pending decisions are the inner planner's.

    @property
    def sees_pending(self):
        return self.inner.sees_pending

    def for_model(self, model):
        return dataclasses.replace(self, inner=self.inner.for_model(model))

    def solve(self, belief, width, progress):
        return self.inner.solve(belief, width, progress)

    def start(self, plan, belief):
        return self.inner.start(plan, belief)

    def advance(self, situation, arm):
        return self.inner.advance(situation, arm)

    def observe(self, situation, arm, outcome):
        return self.inner.observe(situation, arm, outcome)


def main(rounds=1000):
    """Serve three banners, of which one is clearly the best, and return the log."""
    rates, rng = {"red": 0.05, "green": 0.1, "blue": 0.4}, np.random.default_rng(0)
    agent = bb.Agent(bb.models.bernoulli(list(rates)), ProbabilityFloor(bb.Lookahead(), floor=0.05), seed=0)
    for _ in range(rounds):
        decision = agent.choose()
        agent.observe(decision, rng.random() < rates[decision.arm])
    log = agent.decisions()
    print(log.groupby("arm").propensity.agg(["count", "min", "max"]))
    return log


if __name__ == "__main__":
    main()
