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
PLATFORMS ?= manylinux_2_28_x86_64 manylinux_2_28_aarch64 win_amd64 macosx_11_0_arm64
TOOLS := .venv-wheels/bin
RELEASE := dist/patchpca-$(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)

.PHONY: demo test test-oldest test-windows test-arm lint bench gpu-report docs
.PHONY: sdist wheels cross-compile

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

sdist: .venv-wheels/installed
	$(TOOLS)/uv build --quiet --python $(TOOLS)/python --no-build-isolation --sdist

wheels: $(PLATFORMS:%=wheel-%)

# From the sdist, which shows that it is whole, and keeps stray files out of the wheel.
wheel-%: sdist
	PATCHPCA_PLATFORM=$* \
		$(TOOLS)/uv build --python $(TOOLS)/python --no-build-isolation --wheel $(RELEASE).tar.gz

# Without optimising or linking, which take minutes.
cross-compile: .venv-wheels/installed
	mkdir -p build
	for target in x86_64-windows-gnu aarch64-macos aarch64-linux-gnu; do \
		for source in csrc/cpu/*.cpp; do \
			$(TOOLS)/python -m ziglang c++ -target $$target -std=c++17 -O0 -g0 \
				-fno-sanitize=undefined -c $$source -o build/cross.o || exit; \
		done; \
	done

test-windows: wheel-win_amd64
	.ci/emulated windows $(RELEASE)-*-win_amd64.whl $(ARGS)

test-arm: wheel-manylinux_2_28_aarch64
	.ci/emulated arm $(RELEASE)-*_aarch64.whl $(ARGS)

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

.venv-wheels/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(TOOLS)/pip install --quiet --upgrade setuptools uv $$(grep -o 'ziglang==[0-9.]*' $<)
	touch $@
