"""Our defaults beside bayesianbandits and Vowpal Wabbit, on the clicks world and the headline tests.

Each peer gets the best of several settings, chosen on other worlds of the same kind. All then play the same worlds,
each with noise of its own. The peers are installed as for `experiments.peers`.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np

import bayesbandits as bb
from bayesbandits.numerics import in_float64
from bayesbandits.simulation.rounds import run_seeds, start_world
from experiments import common, defaults, peers, traffic
from experiments.defaults_rivals import BATCH, CLICK_ROUNDS, VIEWS


@in_float64
def _click_weights(env: bb.Env, runs: int, seed: int) -> np.ndarray:
    intercepts, slopes = jax.vmap(lambda seed: start_world(env, seed)[0])(run_seeds(seed, runs)[:, 0])
    return np.concatenate([intercepts[..., None], slopes], -1)


def main(argv: list[str] | None = None) -> None:
    args = common.parser(__doc__, data=True).parse_args(argv)
    if args.data is None:
        raise SystemExit("the headline tests are needed; pass the folder that holds upworthy/ as --data")
    (runs, tests), tuning = (2, 2) if args.quick else (24, 120), (1, 1) if args.quick else (4, 20)
    clicks = traffic.clicks()
    headlines, earlier = (
        bb.envs.headline_tests(defaults.headline_table(args.data, at)) for at in (defaults.FIRST_TEST, 0)
    )
    worlds = {
        "clicks": _click_weights(clicks, runs, args.seed),
        "clicks_tuning": _click_weights(clicks, tuning[0], args.seed + 1),
        "headlines": headlines.rates[:tests],
        "headlines_tuning": earlier.rates[: tuning[1]],
    }
    python = peers.install_peers(args.out / "peers-env")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "worlds.npz"), **worlds)
        command, one_thread = [python, "-m", "experiments.defaults_rivals", folder], {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | one_thread, check=True)
        results = json.loads(Path(folder, "regrets.json").read_text())
    for task, env, rounds, count, batch in [
        ("clicks", clicks, CLICK_ROUNDS, runs, 1),
        ("headlines", headlines, VIEWS, tests, BATCH),
    ]:
        regrets = bb.simulate(env, None, bb.SoftLookahead(), rounds, count, args.seed, batch=batch).regret[0, :, -1]
        results.append([task, "**bayesbandits**", "nothing set", regrets.values])
    lines = [[*row[:3], len(row[3]), common.estimate(row[3])] for row in sorted(results, key=lambda row: row[0])]
    common.write_table(args.out, "defaults_peers", ["world", "library", "setting", "runs", "regret"], lines)


if __name__ == "__main__":
    main()
