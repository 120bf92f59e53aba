PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
LOWEST := .venv-lowest
PARALLEL := --numprocesses 2 --dist loadfile $(PYTEST_FLAGS)
PYTEST := $(BIN)/pytest $(PARALLEL)

.PHONY: demo test lint test-slow test-exhaustive test-lowest test-gpu test-image demo-models constraints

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
	$(PYTEST) -m "slow and not exhaustive and not image"

test-exhaustive: .venv/has-dev
	$(PYTEST) -m exhaustive

# In a copy of .venv, with the lowest releases that pyproject.toml allows, and tracing libraries to match.
test-lowest: .venv/has-dev
	rm -rf $(LOWEST) && cp -a .venv $(LOWEST)
	$(BIN)/uv pip compile pyproject.toml --extra s3 --resolution lowest-direct --no-deps --quiet \
		--python $(LOWEST)/bin/python --output-file $(LOWEST)/pins.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST)/bin/python --requirements $(LOWEST)/pins.txt \
		opentelemetry-sdk opentelemetry-instrumentation-fastapi
	$(LOWEST)/bin/python -m pytest $(PARALLEL) -m "not slow" tests/stores tests/files tests/http \
		--ignore tests/http/test_console.py

test-gpu: .venv/has-dev
	$(INSTALL) --editable ".[gpu]"
	$(BIN)/pytest -m gpu

test-image: .venv/has-dev
	$(BIN)/pytest -m image

demo-models: .venv/has-dev
	$(BIN)/python -m penchant_train.demo

# Resolved for every platform, because what is installed here may hold another build of torch.
# Pins that still fit are kept. To renew them all, pass UV_FLAGS=--upgrade.
constraints: | $(BIN)/pip
	$(INSTALL) uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --no-build --quiet \
		--no-python-downloads --no-annotate --custom-compile-command "make constraints" \
		--output-file constraints.txt $(UV_FLAGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/has-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/has-runtime
