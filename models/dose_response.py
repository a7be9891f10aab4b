"""An Emax dose-response curve: nonlinear in its parameters, three of which are positive.

The response levels off while the burden of a dose keeps growing, so the best dose lies in between. Every patient
informs the whole curve. This shows the modelling only; a real trial needs safety rules of its own.

    python models/dose_response.py
"""

import numpy as np
import numpyro
import numpyro.distributions as dist

import bayesbandits as bb

DOSES = [0, 10, 25, 50, 100, 200]
BURDEN_PER_MG = 0.04  # in units of the response


def response(context, dose):
    placebo = numpyro.sample("placebo", dist.Normal(0.0, 3.0))
    largest_effect = numpyro.sample("largest_effect", dist.LogNormal(2.0, 0.7))
    half_effect_dose = numpyro.sample("half_effect_dose", dist.LogNormal(3.5, 1.0))
    noise = numpyro.sample("noise", dist.LogNormal(0.5, 0.7))
    mean = placebo + largest_effect * dose / (half_effect_dose + dose)
    numpyro.deterministic("expected_reward", mean - BURDEN_PER_MG * dose)
    numpyro.sample("y", dist.Normal(mean, noise))


model = bb.Model(response, arms=DOSES)


def main() -> bb.Agent:
    """Dose 300 made-up patients. Half of the largest effect comes at 20 mg, which makes 50 mg the best dose."""
    agent, rng = bb.Agent(model, bb.Thompson(), seed=0), np.random.default_rng(0)
    opening = np.repeat(DOSES, 5)  # a first cohort on every dose
    agent.update(None, opening, rng.normal(1 + 10 * opening / (20 + opening), 1.5))
    for _ in range(270):
        decision = agent.choose()
        agent.observe(decision, rng.normal(1 + 10 * decision.arm / (20 + decision.arm), 1.5))
    print(agent.predict().to_dataframe())
    return agent


if __name__ == "__main__":
    print(main().diagnose())
