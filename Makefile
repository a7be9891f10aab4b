PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Without cached bytecode, each process that the tests start spends five more seconds on imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs papers-quick test-lowest test-package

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

test-lowest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)/lowest
	$(BIN)/uv pip install --quiet --python $(VENV)/lowest --resolution lowest-direct --editable ".[dev]"
	$(VENV)/lowest/bin/pytest -q -n auto --dist loadfile

test-package: | $(BIN)/uv
	.ci/check-package $(BIN)/uv $(PYTHON)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/core: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable .
	touch $@

$(VENV)/dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[dev]"
	touch $@
