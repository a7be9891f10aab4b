"""The examples in the docstrings of `bb.Model`, `bb.simulated_path` and `bb.plot`."""

import doctest
import importlib

import pytest


@pytest.mark.parametrize("module", ["models.model", "diagnostics.path", "diagnostics.posterior_plots", "plot"])
def test_the_examples_run(module):
    failed, attempted = doctest.testmod(importlib.import_module(f"bayesbandits.{module}"))
    assert attempted and not failed
