# ARCH lists the GPU architectures to build for. PYTHON chooses the interpreter, JAX a requirement
# such as jax==0.10.2, and TESTS is passed to pytest.
PYTHON ?= python3
VENV ?= .venv
COMPILED_VENV ?= .venv-compiled
JAX ?= jax
GPU := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -m1 '^[0-9]' | tr -d .)
ARCH ?= $(or $(JAX_NORM_CUDA_ARCHITECTURES),$(GPU),90)

BIN := $(VENV)/bin
SOURCES := $(shell find src -type f)
CUDA_JAX := $(if $(GPU),"jax[cuda13]")

.PHONY: test test-compiled test-models test-gpu test-other-gpus sanitize demo benchmark wheel lint format install clean FORCE

test: install
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadgroup $(TESTS)

# It compiles with JAX's CUDA plugin, and needs no GPU.
test-compiled:
	$(MAKE) install VENV=$(COMPILED_VENV) JAX="jax[cuda13]"
	JAX_PLATFORMS=cpu $(COMPILED_VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal tests/compiled

# The models' packages are large, and need Python 3.12. Flax 0.12.12 does not import with jax 0.12.
# sentencepiece 0.2.3 needs a newer protobuf than Gemma gets, and its TensorFlow does not import with NumPy 2.6.
test-models:
	$(MAKE) install VENV=.venv-models JAX="jax<0.12"
	.venv-models/bin/python -m pip install gemma penzai "transformers<5" "jax<0.12" "sentencepiece<0.2.3" "numpy<2.5"
	.venv-models/bin/python -m pytest tests/models

test-gpu: install
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadgroup -m gpu --require-gpu

# It plans each launch as for another GPU, and runs it on the one that is here.
test-other-gpus: install
	for chip in A100 A10 L4 RTX5070; do \
	  $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadgroup -m gpu --require-gpu \
	    --plan-for $$chip tests/ops tests/device/test_random.py tests/device/test_*regions.py || exit; \
	done

sanitize: install
	for tool in memcheck racecheck; do \
	  compute-sanitizer --tool $$tool --error-exitcode 1 --report-api-errors no \
	    $(BIN)/python -m pytest -m "gpu and sanitize" --require-gpu || exit; \
	done

demo: install
	$(BIN)/python examples/digits.py

# Later releases of these two have dropped their Flax models.
benchmark: install
	$(BIN)/python -m pip install "diffusers<0.36" "transformers<5"
	$(BIN)/python -m benchmarks

wheel:
	build_support/wheels.sh

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)
	$(BIN)/mypy

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(SOURCES)

install: $(VENV)/installed

$(VENV)/installed: $(VENV)/settings pyproject.toml CMakeLists.txt build_support/backend.py $(SOURCES)
	JAX_NORM_CUDA_ARCHITECTURES="$(ARCH)" $(BIN)/python -m pip install -e ".[test,lint]" "$(JAX)" $(CUDA_JAX)
	touch $@

# Changes only when ARCH or JAX does, which then causes a rebuild.
$(VENV)/settings: FORCE | $(BIN)/python
	@echo "$(ARCH) $(JAX)" | cmp -s - $@ || echo "$(ARCH) $(JAX)" > $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

clean:
	rm -rf $(VENV) $(COMPILED_VENV) .venv-models build dist
