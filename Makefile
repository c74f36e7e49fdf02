PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup example hub-example test lint bench faults sweep soak proto

setup: .venv/.ready .venv-hub/.ready .venv-autodist/.ready

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	scripts/uv pip install --quiet --python .venv --compile-bytecode --editable '.[dev]'
	touch $@

.venv-hub/.ready: pyproject.toml | .venv/.ready
	$(PYTHON) -m venv --without-pip .venv-hub
	scripts/uv pip install --quiet --python .venv-hub --compile-bytecode --editable '.[hub,test]' orbax-checkpoint tensorboard
	touch $@

.venv-autodist/.ready: pyproject.toml | .venv/.ready
	scripts/setup-autodist
	mkdir -p .venv-autodist && touch $@

example: .venv/.ready
	$(BIN)/python examples/linear_regression_ray.py

hub-example: .venv-hub/.ready
	.venv-hub/bin/python examples/fine_tune_text.py

test: setup
	$(BIN)/python -m pytest
	.venv-hub/bin/python -m pytest tests/hub
	@if [ -x .venv-autodist/bin/python ]; then \
		.venv-autodist/bin/python -m pytest tests/autodist_engine; \
	else \
		echo "Skipped the AutoDist engine's tests: no Python 3.8 was found (PATH, pyenv, uv)."; \
		echo "Install one, delete .venv-autodist, and run make setup."; \
		[ "$$CI" != true ]; \
	fi

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.ready
	$(BIN)/python -m benchmarks $(ARGS)

faults: .venv/.ready
	$(BIN)/python -m tests.support.faults 100

sweep: .venv/.ready
	$(BIN)/python -m tests.support.sweep

soak: .venv/.ready
	$(BIN)/python -m tests.support.soak 200 100000

proto:
	protoc --python_out=. autodist_ray/strategy/strategy.proto
