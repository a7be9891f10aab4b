"""The demo and the experiments, on their quick settings."""

import importlib
import itertools
import re

import matplotlib.image
import numpy as np
import pytest

import bayesbandits as bb
from bayesbandits import demo
from experiments import common, papers, peers, peers_harness, peers_ours, peers_rivals, shumway_linear


def cells_of(path):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in path.read_text().splitlines()[2:]]


def overlapping_labels(figure):
    labels = [text for ax in figure.axes for text in (ax.title, ax.xaxis.label, ax.yaxis.label)] + figure.texts
    for axis in (axis for ax in figure.axes if ax.axison for axis in (ax.xaxis, ax.yaxis)):
        low, high = axis.get_view_interval()
        labels += [tick.label1 for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
    boxes = [(text.get_text(), text.get_window_extent()) for text in labels if text.get_visible() and text.get_text()]
    assert len(boxes) > 20
    return [(one, other) for (one, box), (other, beside) in itertools.combinations(boxes, 2) if box.overlaps(beside)]


def test_the_demo_prints_regrets_and_draws_two_figures(tmp_path, capsys, monkeypatch):
    figures = []
    monkeypatch.setattr(demo, "RUNS", 30)
    monkeypatch.setattr(demo.plt, "close", figures.append)
    iris, pricing = (result.regret[..., -1].mean("run") for result in demo.run(tmp_path / "new").values())
    assert iris.max() < 80 and pricing.sel(planner="SoftLookahead (default)") < pricing.sel(planner="Thompson") < 5500
    assert re.search(rf"Thompson.*{pricing.sel(planner='Thompson').item():,.0f} ±", capsys.readouterr().out)
    for name in ("regret.png", "posterior.png"):
        assert matplotlib.image.imread(tmp_path / "new" / name).std() > 0.05
    for figure in figures:
        figure.canvas.draw()
    assert list(map(overlapping_labels, figures)) == [[], []]


def test_linucb_and_lints_learn_the_linear_reward_and_not_the_quadratic():
    planners = {"ucb": bb.UCB(), "ts": bb.Thompson()}
    linear, quadratic = (
        bb.simulate(bb.envs.unit_ball(reward), None, planners, 500, 100).regret.mean("run").values
        for reward in ("linear", "quadratic")
    )
    assert (linear[:, -1] < [40, 55]).all()
    assert (quadratic[:, -1] > 1.7 * quadratic[:, 249]).all()


def test_figure_3_has_the_exact_shares(tmp_path):
    shumway_linear.figure_3(common.parser("").parse_args(["--out", str(tmp_path)]))
    ucb, thompson = (list(map(float, row[1:])) for row in cells_of(tmp_path / "shumway_figure_3.md"))
    assert ucb == [0, 1]
    assert thompson[0] == pytest.approx(0.584, abs=0.05)


def test_the_papers_command_passes_its_options_to_every_experiment(monkeypatch, tmp_path):
    calls = {}
    for name in papers.EXPERIMENTS | papers.WITH_DATA:
        module = importlib.import_module(f"experiments.{name}")
        monkeypatch.setattr(module, "main", lambda argv, name=name: calls.update({name: argv}))
    papers.main(["--quick", "--out", str(tmp_path)])
    assert calls == {name: ["--out", str(tmp_path), "--seed", "0", "--quick"] for name in papers.EXPERIMENTS}
    papers.main(["--data", "sets"])
    assert all(calls[name][-2:] == ["--data", "sets"] for name in papers.WITH_DATA)


def test_missing_data_sets_are_named(tmp_path):
    with pytest.raises(SystemExit, match=r"adult\.csv\.gz does not exist"):
        common.read_uci(tmp_path, "adult")


def test_we_and_the_numpy_floor_both_learn_in_the_peers_benchmark():
    runs = peers_ours.drawn_traffic(peers_ours.env_of("linear"), 300, 1, seed=0)
    sampled = peers_harness.Traffic("linear", 0, *(runs[part][0] for part in ("contexts", "rewards", "outcomes")))
    ours = peers_harness.measure(peers_ours.live, [sampled], {"planner": "UCB"})
    floor = peers_harness.measure(peers_rivals.numpy_linear, [sampled], {})
    assert ours.units == floor.units == 300
    assert ours.regrets[0] == pytest.approx(floor.regrets[0], rel=0.5)
    assert ours.regrets[0] < 0.2 * np.sum(sampled.rewards.max(1) - sampled.rewards.mean(1))


def test_ratios_count_compiling_only_end_to_end():
    ours, peer = peers_harness.Timing(1e-6, 3.0, 10**6, [1.0, 3.0]), peers_harness.Timing(8e-6, 0.0, 1000, [5.0])
    mine, theirs = peers.table_lines("row", {"UCB": ours}, {"peer": peer})
    assert mine[1:] == ["**UCB**", 1.0, "8×", "3.0", "2×", "2.0 ± 1.0 (2)"]
    assert theirs[3] == theirs[5] == "1×"
