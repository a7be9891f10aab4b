"""Threads, processes, forks and kills."""

import multiprocessing
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesbandits as bb
from bayesbandits import DuplicateOutcome
from experiments import kills


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("stored", [False, True])
def test_eight_threads_count_every_outcome_once(coins, tmp_path, stored):
    agent, rounds = (bb.Agent.open(tmp_path / "agent.db", coins), 8) if stored else (bb.Agent(coins), 100)
    contested = agent.choose_many(rounds)

    def work(thread):
        taken = 0
        for row in range(rounds):
            decision = agent.choose()
            agent.observe(decision, 1)
            assert row % 20 or 0 < decision.propensity <= 1
            try:
                agent.observe(contested[row], 0)
                taken += 1
            except DuplicateOutcome:
                pass
        return taken

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(work, range(8))) == rounds
    successes, failures = map(np.asarray, agent.belief.beta_counts())
    assert (successes.sum() - 3, failures.sum() - 3) == (8 * rounds, rounds)


def test_two_threads_that_build_models_each_see_their_own_sites():
    barrier = threading.Barrier(2)

    def build(name):
        def model(context, arm):
            mean = sum(numpyro.sample(f"{name}{index}", dist.Normal()) for index in range(5))
            numpyro.sample("y", dist.Normal(mean * arm, 1.0))

        barrier.wait()
        return set(bb.Model(model, arms=[1.0, 2.0]).sites)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(build, "ab")) == [{f"{name}{index}" for index in range(5)} for name in "ab"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_fork_after_jax_has_run_gets_an_error_and_not_a_hang(coins, tmp_path):
    agent, context = bb.Agent(coins, bb.Thompson()), multiprocessing.get_context("fork")
    decision, messages = agent.choose(), context.SimpleQueue()

    def child():
        for call in (
            agent.choose,
            lambda: decision.propensity,
            lambda: bb.Agent.open(tmp_path / "agent.db", coins),
            lambda: bb.models.logistic(2, context=1).prior(),
        ):
            with pytest.raises(RuntimeError) as error:
                call()
            messages.put(str(error.value))

    with warnings.catch_warnings(action="ignore"):
        process = context.Process(target=child, daemon=True)
        process.start()
    process.join(60)
    assert process.exitcode == 0 and "spawn" in messages.get()
    agent.observe(decision, 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the run forks its writers")
def test_processes_that_share_a_file_and_are_killed_lose_no_acknowledged_outcome(tmp_path):
    tally = kills.run(tmp_path, kills=2, seed=0)
    assert tally.acknowledged > 0 and tally.lost == tally.miscounted == 0
    assert (tally.kills_of_a_migration, tally.changed_by_a_migration) == (1, 0)


POOL = """
import multiprocessing
import bayesbandits as bb

model = bb.models.bernoulli(["a", "b"])

def choose(seed):
    return bb.Agent(model, seed=seed).choose().arm

if __name__ == "__main__":
    context = multiprocessing.get_context("forkserver")
    {setting}
    with context.Pool(1) as pool:
        assert pool.map(choose, [1]) == [choose(1)]
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork server here")
@pytest.mark.parametrize("setting", ["", "context.set_forkserver_preload(['__main__'])"])
def test_a_model_at_module_level_works_in_a_pool_unless_the_program_preloads_it(setting, tmp_path):
    (script := tmp_path / "pool.py").write_text(POOL.format(setting=setting))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert "out of set_forkserver_preload" in done.stderr if setting else done.returncode == 0, done.stderr
