PYTHON ?= python3
BIN := .venv/bin
# Extra arguments for pip, such as a particular torch, and for the benchmarks.
PIP_ARGS ?=
ARGS ?=
NATIVE := setup.py pyproject.toml $(shell find csrc -type f)

.PHONY: demo test lint bench gpu-report docs

demo: .venv/installed
	$(BIN)/patchpca demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-dev
	$(BIN)/python -m pytest benchmarks -q --benchmark-quiet $(ARGS)

docs: .venv/installed-dev
	$(BIN)/python -m benchmarks.publish

# Offline: uses $(PYTHON) as it is, which must have torch, triton, pytest and pytest-benchmark.
# A step that fails does not stop the later ones. To rehearse without a GPU, add
# REPORT=build/rehearsal.json ARGS="--device cpu --size 32x32".
REPORT ?= benchmarks/results/gpu.json
gpu-report:
	$(PYTHON) -m pip install -q --no-index --no-deps --no-build-isolation -e .
	status=0; \
	$(PYTHON) -m patchpca validate || status=1; \
	$(PYTHON) -m pytest benchmarks -q --benchmark-quiet --device cuda --seconds 0.3 --save $(REPORT) $(ARGS) || status=1; \
	$(PYTHON) -m pytest -q -m gpu || status=1; \
	exit $$status

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(NATIVE) | $(BIN)/python
	$(BIN)/pip install $(PIP_ARGS) -e .
	touch $@

.venv/installed-dev: $(NATIVE) | $(BIN)/python
	$(BIN)/pip install $(PIP_ARGS) -e '.[dev]'
	touch .venv/installed $@
