import subprocess
import sys

import pytest

SCRIPT = """
import pathlib
import numpyro, numpyro.distributions as dist
import bayesbandits as bb
from bayesbandits import code_memory

code_memory._LIMIT = pathlib.Path("limit")
code_memory._LIMIT.write_text("2400")

def play(agent):
    arms = []
    for _ in range(10):
        decision = agent.choose()
        agent.observe(decision, decision.arm)
        arms.append(decision.arm)
    return arms

def model(prior_sd):
    def function(context, arm):
        means = numpyro.sample("means", dist.Normal(0.0, prior_sd).expand([3]).to_event(1))
        numpyro.sample("y", dist.Normal(means[arm], 3.0))
    return bb.Model(function, ["a", "b", "c"])

first, twin = (bb.Agent(bb.models.bernoulli(2), seed=0) for _ in range(2))
before, later = play(twin), play(twin)
assert play(first) == before
counts = []
for prior_sd in range(1, 9):
    agent = bb.Agent(model(prior_sd), seed=0)
    agent.observe(agent.choose(), 1.0)
    assert abs(agent.predict()["sd"].min() - (prior_sd**-2 + 1 / 9) ** -0.5) < 1e-9
    counts.append(code_memory.count_mappings())
assert counts != sorted(counts), counts
assert play(first) == later
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory mappings is Linux's")
def test_a_process_with_many_models_releases_their_code_and_its_agents_go_on(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
