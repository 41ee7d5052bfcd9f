PYTHON ?= python3
BIN := .venv/bin
LAUNCH := PATH="$(CURDIR)/$(BIN):$$PATH" accelerate launch

.PHONY: demo test lint bench faults

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' requirements.txt)
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

demo: .venv/installed
	$(LAUNCH) --config_file configs/distil.yaml examples/distil.py --output out/demo --steps 4
	$(LAUNCH) --config_file configs/distil.yaml examples/distil.py --output out/demo --steps 8 --load out/demo/step-4

test: .venv/installed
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
