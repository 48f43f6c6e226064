PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --timeout 600

.PHONY: lab test test-stacks test-fast test-gpu lint notebooks

lab: .venv/.lab
	$(BIN)/paritylab lab notebooks

test: .venv/.dev
	$(PYTEST) --ignore tests/stacks
	$(MAKE) test-stacks

# A run of its own, so that its fork server can import the frameworks once for all jobs.
test-stacks: .venv/.dev
	$(PYTEST) tests/stacks

test-fast: .venv/.dev
	$(PYTEST) -m fast

# Installs nothing, since GPU machines are often offline. Without a .venv it uses $(PYTHON) as it is.
test-gpu:
	PARITYLAB_REQUIRE_GPU=1 $(or $(wildcard $(BIN)/python),$(PYTHON)) -m pytest tests/gpu -m gpu -rfEs --durations 10

notebooks: .venv/.dev
	$(BIN)/python tests/notebook_runner.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch goes in first, since DeepSpeed looks for it while it builds.
.venv/.lab: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable ".[lab,fairscale]"
	touch $@

# Only torchtitan's optimizers are tested. Its other dependencies would replace the pinned transformers.
.venv/.dev: .venv/.lab
	$(INSTALL) --editable ".[deepspeed,huggingface,dev]"
	$(INSTALL) --no-deps torchtitan spmd_types torch_remat torch_checkpointing
	touch $@
