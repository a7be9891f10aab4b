import os
import signal

import pytest
import xarray as xr

import bayesbandits as bb

distributed = pytest.importorskip("distributed")


class KillAWorker(distributed.SchedulerPlugin):
    """Kills the worker that finishes the second chunk, and that chunk's result with it."""

    def __init__(self, pids):
        self.pids, self.finished, self.killed = pids, 0, None

    def transition(self, key, start, finish, *args, worker=None, **kwargs):
        if finish == "memory" and "play" in key:
            self.finished += 1
            if self.finished == 2:
                self.killed = worker
                os.kill(self.pids[worker], signal.SIGKILL)


def test_a_cluster_that_loses_a_worker_gives_the_same_result():
    agent = bb.Agent(bb.models.bernoulli(3))
    arguments = (bb.envs.from_model(agent), agent, {"ts": bb.UCB()}, 60, 24, 3)
    local = bb.simulate(*arguments, record=True, chunk=2)
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        killer = KillAWorker(client.run(os.getpid))
        cluster.scheduler.add_plugin(killer)
        spread = bb.simulate(*arguments, record=True, chunk=2, client=client)
        assert killer.killed and killer.killed not in client.nthreads()
    kept = ["regret", "arm", "outcome"]
    xr.testing.assert_identical(spread[kept], local[kept])
