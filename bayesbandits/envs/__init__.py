"""Simulated worlds for `simulate`: the papers' benchmarks, labelled data, and any model of your own."""

from bayesbandits.envs.headlines import headline_tests
from bayesbandits.envs.labelled import classification, iris
from bayesbandits.envs.pricing import seat_pricing
from bayesbandits.envs.protocol import Env
from bayesbandits.envs.rehearsal import from_model
from bayesbandits.envs.synthetic import logistic, unit_ball

__all__ = ["Env", "classification", "from_model", "headline_tests", "iris", "logistic", "seat_pricing", "unit_ball"]
