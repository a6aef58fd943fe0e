PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint notebooks install

demo: install
	$(BIN)/lens-arith demo --out runs/demo

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile

notebooks: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[notebooks]"
	$(BIN)/jupyter lab notebooks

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
