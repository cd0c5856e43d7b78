PYTHON ?= python3
BIN := .venv/bin
ARGS ?=
# The tests start many processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install run test test-slow test-gpu lint docs bench bench-gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@# Hydra's Optuna plugin needs Optuna 2, and would fail on import beside the version that a search needs.
	$(BIN)/python -m pip uninstall --quiet --quiet --yes hydra-optuna-sweeper
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	$(BIN)/python -m runner data=toxic padding=bucketed $(ARGS)

# Three processes keep two cores busy, since some tests wait for servers and signals.
test: install
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile -m 'not slow' $(ARGS)

test-slow: install
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile -m slow $(ARGS)

# A GPU machine has its own torch, so these two install nothing. Without a .venv they take $(PYTHON).
GPU_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

test-gpu:
	$(GPU_PYTHON) -m pytest tests/test_gpu.py $(ARGS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/reference.py

bench: install
	$(BIN)/python -m benchmarks $(if $(RUNNER_TEST_DATA),--data '$(RUNNER_TEST_DATA)') $(ARGS)
