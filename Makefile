PYTHON ?= $(shell cat .python-version)
NEWEST_PYTHON = 3.15
VENV ?= .venv
BIN = $(VENV)/bin
# uv finds or fetches that Python. If it is not installed itself, it gets a folder of its own.
TOOLS ?= .tools
UV := $(or $(shell command -v uv),$(TOOLS)/bin/uv)
# Without cached bytecode, each process that the tests start spends five more seconds on imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs papers-quick test-lowest test-wheel test-git

demo: $(VENV)/core
	$(BIN)/bayesbandits demo

test: $(VENV)/dev
	$(BIN)/pytest -q -n auto --dist loadfile

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/dev
	$(BIN)/mkdocs build --strict

papers-quick: $(VENV)/dev
	$(BIN)/python -m experiments.papers --quick --out output/quick

test-lowest: $(VENV)/created
	$(UV) venv --quiet --clear --python $(BIN)/python $(VENV)/lowest
	$(UV) pip install --quiet --python $(VENV)/lowest/bin/python --resolution lowest-direct --editable ".[dev]"
	$(VENV)/lowest/bin/pytest -q -n auto --dist loadfile

test-wheel test-git: | $(UV)
	.ci/check-package $(UV) $(NEWEST_PYTHON) $(@:test-%=%)

# From outside the checkout, where pyenv would insist on the version in .python-version.
$(TOOLS)/bin/uv:
	cd / && python3 -m venv "$(abspath $(TOOLS))"
	$(TOOLS)/bin/python -m pip install --quiet uv

$(VENV)/created: .python-version | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) $(VENV)
	touch $@

$(VENV)/core: pyproject.toml $(VENV)/created
	$(UV) pip install --quiet --python $(BIN)/python --editable .
	touch $@

$(VENV)/dev: pyproject.toml $(VENV)/created
	$(UV) pip install --quiet --python $(BIN)/python --editable ".[dev]"
	touch $@
