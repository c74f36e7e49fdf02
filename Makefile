PYTHON ?= python3
BIN := .venv/bin

VERSIONS := $(shell grep -rl --include='*.py' mark.versions tests)
FETCH_GPT2 = import huggingface_hub as hub; print(hub.snapshot_download('openai-community/gpt2', \
	allow_patterns=['config.json', 'model.safetensors', 'vocab.json', 'merges.txt', 'tokenizer.json']))
AND_WHICH = $(if $(WHICH), and $(WHICH))

# An environment, its Python, and pytest's arguments.
define test_in
	@if [ -x $(1)/bin/python ]; then \
		$(1)/bin/python -m pytest $(3); \
	else \
		echo "Skipped the tests in $(1): no Python $(2) was found (PATH, pyenv, uv)."; \
		echo "Install one, delete $(1), and run make setup."; \
		[ "$$CI" != true ]; \
	fi
endef

.PHONY: setup example hub-example gpt2-example test test-all test-unit test-ray lint bench bench-gpt2 faults sweep soak proto

setup: .venv/.ready .venv-hub/.ready .venv-autodist/.ready .venv-oldest/.ready .venv-newest/.ready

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
	scripts/setup-other autodist
	mkdir -p .venv-autodist && touch $@

.venv-oldest/.ready: pyproject.toml tests/oldest.txt | .venv/.ready
	scripts/setup-other oldest
	mkdir -p .venv-oldest && touch $@

.venv-newest/.ready: pyproject.toml | .venv/.ready
	scripts/setup-other newest
	mkdir -p .venv-newest && touch $@

example: .venv/.ready
	$(BIN)/python examples/keras_fit.py

hub-example: .venv-hub/.ready
	.venv-hub/bin/python examples/fine_tune_text.py

gpt2-example: .venv-hub/.ready
	.venv-hub/bin/python examples/fine_tune_gpt2.py

# The unit tests start no Ray, so they run beside the others. They yield to Ray's workers, which are niced too.
test test-all: setup
	$(MAKE) --jobs=2 --keep-going --output-sync=target test-ray test-unit WHICH="$(if $(filter test,$@),not long)"

test-unit:
	nice -n 19 $(BIN)/python -m pytest tests/unit -m "$(WHICH)"

test-ray:
	$(BIN)/python -m pytest tests/integration -m "$(WHICH)"
	.venv-hub/bin/python -m pytest tests/hub -m "$(WHICH)"
	$(call test_in,.venv-autodist,3.8,tests/autodist_engine -m "$(WHICH)")
	$(call test_in,.venv-oldest,3.10,-m "versions$(AND_WHICH)" $(VERSIONS))
	$(call test_in,.venv-newest,3.13,-m "versions$(AND_WHICH)" $(VERSIONS))

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.ready
	$(BIN)/python -m benchmarks $(ARGS)
	$(if $(filter-out --publish,$(ARGS)),,$(MAKE) bench-gpt2)

# The benchmarks' hosts have no way out, so the model is fetched first.
bench-gpt2: .venv-hub/.ready
	BENCH_GPT2=$$(.venv-hub/bin/python -c "$(FETCH_GPT2)") .venv-hub/bin/python -m benchmarks gpt2 $(ARGS)

faults: .venv/.ready
	$(BIN)/python -m tests.support.faults 100
	$(BIN)/python -m tests.support.script_faults 15

sweep: .venv/.ready
	$(BIN)/python -m tests.support.sweep
	$(BIN)/python -m tests.support.random_programs 5000
	for way in weights rows; do \
		$(BIN)/python -m tests.support.sweep --move $$way || exit; \
		$(BIN)/python -m tests.support.random_programs 500 --move $$way || exit; \
	done

soak: .venv/.ready
	$(BIN)/python -m tests.support.soak 200 100000

proto:
	protoc --python_out=. autodist_ray/strategy/strategy.proto
