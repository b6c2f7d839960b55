PYTHON ?= python3
BIN := .venv/bin
# Extra arguments for pip, such as a particular torch, and for the benchmarks.
PIP_ARGS ?=
ARGS ?=
NATIVE := setup.py pyproject.toml $(shell find csrc -type f)
OLDEST_TESTS := tests/test_docs.py tests/test_build.py tests/kernels/test_operators.py \
	tests/kernels/test_backends.py tests/arrays/test_dask_private.py tests/kernels/test_triton_fits.py \
	tests/diffusion/test_adapters.py tests/files \
	-k "not random_shapes"

.PHONY: demo test test-oldest lint bench gpu-report docs

demo: .venv/installed
	$(BIN)/patchpca demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup

# The tests that lean most on other libraries, on the minimum versions in pyproject.toml.
# The native modules are those that .venv built: they serve every version of torch.
test-oldest: .venv/installed-dev .venv-oldest/installed
	PYTHONPATH="$(CURDIR)" OMP_NUM_THREADS=1 \
		.venv-oldest/bin/python -m pytest -n auto --maxprocesses 8 $(OLDEST_TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-dev
	$(BIN)/python -m pytest benchmarks/speed -q --benchmark-quiet $(ARGS)

docs: .venv/installed-dev
	$(BIN)/python -m benchmarks.publishing.publish

# Offline, with $(PYTHON) as it is. The second half runs even if the first fails.
REPORT ?= build/gpu-report
gpu-report:
	status=0; for half in measure test; do \
		$(PYTHON) -m benchmarks.gpu_report $$half $(REPORT) || status=1; \
	done; exit $$status

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(NATIVE) | $(BIN)/python
	$(BIN)/pip install $(PIP_ARGS) -e .
	touch $@

.venv/installed-dev: $(NATIVE) | $(BIN)/python
	$(BIN)/pip install $(PIP_ARGS) -e '.[dev]'
	touch .venv/installed $@

# uv unpacks this second torch several times faster than pip.
.venv-oldest/installed: pyproject.toml | .venv/installed-dev
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python .ci/minimums.py > $(@D)/minimums.txt
	$(BIN)/uv pip install --quiet --python $(@D) -r $(@D)/minimums.txt
	touch $@
