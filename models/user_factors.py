"""Ratings of users × genres as a matrix of rank 2: each user has a taste, and each genre has traits.

What one user says of a genre informs all who are like them, so few need to try every genre. The factors can be rotated
without changing any rating: read the predictions, and not the sites. Particles follow all rotations at once, and are
slow to move along them, so the example learns a day's ratings at a time.

    python models/user_factors.py
"""

import numpy as np
import numpyro
import numpyro.distributions as dist

import bayesbandits as bb

USERS = [f"user {number}" for number in range(8)]
GENRES = ["thriller", "comedy", "drama", "romance", "documentary"]
RANK = 2


def ratings(context, arm, n_arms):
    with numpyro.plate("user", len(USERS)):
        taste = numpyro.sample("taste", dist.Normal(0.0, 1.0).expand([RANK]).to_event(1))
    with numpyro.plate("arm", n_arms):
        traits = numpyro.sample("traits", dist.Normal(0.0, 1.0).expand([RANK]).to_event(1))
    numpyro.sample("y", dist.Normal(3.0 + taste[context["user"]] @ traits[arm], 0.5))


model = bb.Model(ratings, arms=GENRES, context={"user": USERS})


def main() -> bb.Agent:
    """Recommend to made-up users for three days. Five of the eight like thrillers best, and the others romances."""
    agent, rng = bb.Agent(model, bb.Thompson(), seed=0), np.random.default_rng(0)
    tastes = np.array([[1.0, 0.0], [1.1, 0.3], [0.8, -0.3], [1.2, 0.1], [0.9, 0.2], [-1, 0.8], [-0.6, 1], [-1, 0.4]])
    traits = dict(zip(GENRES, [[1.5, -0.3], [0.4, 0.5], [0.0, -0.6], [-0.9, 0.9], [-0.3, -0.2]], strict=True))
    for users in rng.integers(len(USERS), size=(3, 40)):
        decisions = agent.choose_many({"user": np.array(USERS)[users]})
        means = [3.0 + tastes[user] @ traits[decision.arm] for user, decision in zip(users, decisions, strict=True)]
        agent.observe(decisions, rng.normal(means, 0.5))
    print(agent.predict({"user": "user 0"}).to_dataframe())
    return agent


if __name__ == "__main__":
    print(main().diagnose())
