PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint notebooks findings install

demo: install
	$(BIN)/lens-arith demo --out runs/demo

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile

notebooks: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[notebooks]"
	$(BIN)/jupyter lab notebooks

# About three hours on one core. Run again after an interruption, it goes on where it stopped.
findings: install
	for seed in 1 2; do \
	  $(BIN)/lens-arith train --config pilot --seed $$seed --steps 10000 \
	    --snapshots 6000 --out runs/small/seed-$$seed || exit; \
	done
	$(BIN)/lens-arith train --config 10m --steps 1500 --out runs/10m
	$(BIN)/lens-arith sweep assets/sweeps/findings.yaml --out runs/findings
	$(BIN)/python scripts/findings.py runs/findings docs/figures

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
