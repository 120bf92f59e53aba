PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile $(PYTEST_FLAGS)

.PHONY: demo test lint test-slow test-gpu test-image demo-models constraints

demo: .venv/has-runtime
	$(BIN)/penchant demo --port $(PORT)

test: lint
	$(PYTEST) -m "not slow and not image"

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/has-dev
	$(PYTEST) -m "slow and not image"

test-gpu: .venv/has-dev
	$(INSTALL) --editable ".[gpu]"
	$(BIN)/pytest -m gpu

test-image: .venv/has-dev
	$(BIN)/pytest -m image

demo-models: .venv/has-dev
	$(BIN)/python -m penchant_train.demo

constraints: .venv/has-dev
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//'; } > constraints.new
	mv constraints.new constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/has-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet torch==2.13.0
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/has-runtime
