"""Top-two Thompson sampling, for when the aim is to find the best arm rather than to earn while learning.

Thompson sampling soon plays one arm almost always, and so learns little about the runners-up. This planner gives
the leader only a share of the pulls, and the rest to whichever arm beats it in a draw that it loses.

    python planners/top_two.py
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import bayesbandits as bb


@dataclasses.dataclass(frozen=True)
class TopTwoThompson(bb.Planner):
    """Only `scores` is defined, so propensities are estimated from it."""

    leader_share: float = 0.5
    draws: int = 16

    def __post_init__(self):
        if not 0 < self.leader_share <= 1:
            raise ValueError(f"leader_share is {self.leader_share!r}; pass a number above 0, up to 1")

    def scores(self, situation, key):
        belief, context, available = situation.belief, situation.context, situation.available
        coin, key = jax.random.split(key)
        draws = jax.vmap(lambda key: belief.draw(key, context))(jax.random.split(key, self.draws))
        leader = jnp.argmax(jnp.where(available, draws[0], -jnp.inf))
        rivals = available & (jnp.arange(belief.n_arms) != leader)
        # The first draw that the leader loses or, if it loses none, the one that it comes closest to losing.
        lead = jnp.max(jnp.where(rivals, draws[1:], -jnp.inf), -1) - draws[1:, leader]
        challenge = draws[1 + jnp.argmax(jnp.minimum(lead, 0))].at[leader].set(-jnp.inf)
        return jnp.where(jax.random.uniform(coin) < self.leader_share, draws[0], challenge)


class FixedMeans(bb.Env):
    """Arms with these mean rewards, and unit noise."""

    def __init__(self, means):
        self.means, self.model = means, bb.models.linear(len(means), noise_sd=1.0, prior_sd=1.0)

    def step(self, world, key, round):
        return world, None

    def rewards(self, world, context):
        return self.means

    def outcome(self, world, context, arm, key):
        return self.means[arm] + jax.random.normal(key)


def main():
    """By how many standard errors the best arm leads its closest rival, in the median run of 1,000 pulls."""
    means = np.array([0.0, 0.2, 0.4, 0.8])
    planners = {"top two": TopTwoThompson(), "Thompson": bb.Thompson()}
    result = bb.simulate(FixedMeans(means), None, planners, rounds=1000, runs=40, record=True)
    played = result.position.values[..., None] == np.arange(len(means))
    pulls = 1 + played.sum(2)
    found = (played * result.outcome.values[..., None]).sum(2) / pulls
    leads = (found[..., -1:] - found[..., :-1]) / np.sqrt(1 / pulls[..., -1:] + 1 / pulls[..., :-1])
    evidence = dict(zip(planners, np.median(leads.min(-1), -1), strict=True))
    for name, lead in evidence.items():
        print(f"{name}: the best arm leads by {lead:.1f} standard errors")
    return evidence


if __name__ == "__main__":
    main()
