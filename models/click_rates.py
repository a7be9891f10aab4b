"""Click rates of many articles, drawn from one population whose mean and spread are unknown.

Each article's clicks teach the population, so a seldom shown article is judged against what is typical. The
belief integrates over the spread, and so the plain, centred form works.

    python models/click_rates.py
"""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import expit

import bayesbandits as bb

ARTICLES = [f"article {number}" for number in range(20)]


def clicks(context, arm, n_arms):
    typical = numpyro.sample("typical", dist.Normal(-3.0, 1.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("arm", n_arms):
        log_odds = numpyro.sample("log_odds", dist.Normal(typical, spread))
    numpyro.sample("y", dist.Bernoulli(logits=log_odds[arm]))


model = bb.Model(clicks, arms=ARTICLES)


def main() -> bb.Agent:
    """Serve 10,000 made-up visitors, 250 at a time. Rates rise from 2% for the first article to 12% for the last."""
    agent, rng = bb.Agent(model, bb.Thompson(), seed=0), np.random.default_rng(0)
    rates = dict(zip(ARTICLES, expit([*np.linspace(-4.0, -2.5, len(ARTICLES) - 1), -2.0]), strict=True))
    for _ in range(40):
        shown = agent.choose_many([None] * 250)
        for decision, article in zip(shown.id, shown.arm, strict=True):
            agent.observe(decision, rng.random() < rates[article])
    print(agent.predict().to_dataframe().nlargest(5, "mean"))
    return agent


if __name__ == "__main__":
    print(main().diagnose())
