import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesbandits as bb


def events(context, arm, n_arms):
    with numpyro.plate("arm", n_arms):
        rate = numpyro.sample("rate", dist.Gamma(2.0, 4.0))
    numpyro.sample("y", dist.Poisson(rate[arm] * (context[0] - 1)))


def test_a_negative_exposure_is_refused_wherever_a_context_is_taken():
    agent = bb.Agent(bb.Model(events, ["a", "b"], 1), seed=0)
    for call in (agent.choose, agent.rank, agent.predict):
        with pytest.raises(ValueError, match=r"exposure is negative.*-0.5 for arm 'a'"):
            call([0.5])
    for call in (agent.choose_many, agent.probabilities):
        with pytest.raises(ValueError, match="row 299: the exposure is negative"):
            call(np.r_[np.full(299, 2.0), 0.5][:, None])
    each = {"a": [1.0], "b": [0.0]}
    with pytest.raises(ValueError, match="-1 for arm 'b'"):
        agent.choose(each)
    assert agent.decisions().empty
    # An exposure may be zero, and that of an arm which is not on offer does not matter.
    assert agent.choose(each, available=["a"]).arm == "a"
    agent.add_arm("c")
    with pytest.raises(ValueError, match="-1 for arm 'c'"):
        agent.predict({"a": [2.0], "b": [2.0], "c": [0.0]})
