PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
# Another command can choose another build of torch. It runs with the new environment active.
export INSTALL_TORCH ?= pip install --quiet
BIN := .venv/bin

.PHONY: demo test test-all lint bench faults clusters hunt layouts matrix zoo test-oldest test-install

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	. $(BIN)/activate && $(INSTALL_TORCH) $$(grep '^torch==' requirements.txt)
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

demo: .venv/installed
	@PATH="$(CURDIR)/$(BIN):$$PATH" bash examples/demo.sh

test: .venv/installed
	$(BIN)/pytest -m "not wider"

test-all: .venv/installed
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python -m benchmarks

faults: .venv/installed
	$(BIN)/python -m tests.faults
	$(BIN)/python -m tests.faults.histories

clusters: .venv/installed
	$(BIN)/pytest tests/clusters/launches.py

# Without their dependencies, which .venv has.
.venv/hunt: .venv/installed tests/hunt/requirements.txt
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ --requirement tests/hunt/requirements.txt
	touch $@

hunt: .venv/hunt
	PYTHONPATH=.venv/hunt $(BIN)/python -m tests.hunt "$(ONLY)"

layouts: .venv/installed
	$(BIN)/python -m tests.layouts.deepspeed

matrix: .venv/installed
	$(BIN)/python -m tests.matrix

zoo: .venv/installed
	$(BIN)/python -m tests.zoo

.venv-oldest/installed: requirements-oldest.txt pyproject.toml
	$(OLDEST_PYTHON) -m venv .venv-oldest
	. .venv-oldest/bin/activate && $(INSTALL_TORCH) $$(grep '^torch==' requirements-oldest.txt)
	.venv-oldest/bin/pip install --quiet --requirement requirements-oldest.txt --editable .
	touch $@

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest -m "not wider"

test-install:
	PYTHON=$(PYTHON) bash tests/install.sh
