# Every target does its own set-up, in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := pyproject.toml CMakeLists.txt licences.cmake $(shell find xla_ffi cuda -type f ! -name '*.pyc' 2>/dev/null)
# This build stays on this machine, so it has only the kernels that run here.
export JAXGRAD_CPU_BUILDS ?= native
export JAXGRAD_CUDA_ARCHITECTURES ?= native
# The tests import JAX in dozens of processes, which is several times slower without its bytecode.
unexport PYTHONDONTWRITEBYTECODE
SETTINGS := $(JAXGRAD_CPU_BUILDS) $(JAXGRAD_CUDA) $(JAXGRAD_CUDA_ARCHITECTURES)

.PHONY: demo test stress bench wheel machine-code gpu-check lint clean always

demo: $(VENV)/built
	$(BIN)/python -m examples.demo

test: $(VENV)/built
	$(BIN)/python -m pytest -q -rs -n auto --maxprocesses 8

stress:
	$(MAKE) $(VENV)/built JAXGRAD_CPU_BUILDS=all
	JAXGRAD_CUDA=ON JAXGRAD_CPU_BUILDS=all $(BIN)/python -m pytest -q -rs -m stress --durations 0

bench: $(VENV)/built
	$(BIN)/python -m pip install -q dm_pix flax keras matplotlib
	$(BIN)/python -m bench $(ARGS)

# A manylinux wheel in dist/, for PYTHON, which is then installed where no compiler can be found.
wheel: ARCHITECTURES ?= all
wheel: WHEEL_BUILD ?= build/wheel-{wheel_tag}
wheel: export JAXGRAD_CPU_BUILDS = all
wheel: export JAXGRAD_CUDA ?= ON
wheel: export JAXGRAD_CUDA_ARCHITECTURES = $(ARCHITECTURES)
wheel:
	$(PYTHON) -m venv --clear build/packaging
	build/packaging/bin/pip install -q --disable-pip-version-check auditwheel patchelf
	build/packaging/bin/pip wheel -q --disable-pip-version-check --no-deps -w build/packaging/built \
		--config-settings=build-dir='$(WHEEL_BUILD)' .
	PATH="$(abspath build/packaging/bin):$$PATH" auditwheel repair -w build/packaging/repaired build/packaging/built/*.whl
	$(PYTHON) tests/clean_install.py build/packaging/repaired/*.whl
	mkdir -p dist && cp build/packaging/repaired/*.whl dist

# Counts depend on the compiler's version, so this has its own nvcc.
NVCC_HOME := build/nvcc/nvidia/cu13
machine-code: export PATH := $(abspath $(NVCC_HOME))/bin:$(PATH)
machine-code: $(VENV)/built $(NVCC_HOME)/lib64
	$(BIN)/python -m pip install -q nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm
	JAXGRAD_CUDA=ON $(BIN)/python -m pytest -q -rs -n auto --maxprocesses 8 -m "machine_code and not stress" tests/machine_code tests/ops
	$(BIN)/python -m tests.machine_code $(ARGS)

$(NVCC_HOME)/lib64: | $(VENV)/tools
	$(BIN)/python -m pip install -q --target build/nvcc 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.3'
	ln -sfn lib $@

# For a machine with a GPU and no network, so it uses the Python that is there.
gpu-check:
	$(PYTHON) tests/cuda/gpu_check.py $(ARGS)

lint: $(VENV)/tools
	$(BIN)/python -m pip install -q clang-format==23.1.5 import-linter mypy==2.5.0 ruff==0.17.8
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	git ls-files '*.h' '*.cc' '*.cu' '*.cuh' | xargs $(BIN)/clang-format --dry-run --Werror

clean:
	rm -rf $(VENV) build dist

$(VENV)/tools:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxgrad needs Python 3.11 or newer: name one with make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q --disable-pip-version-check \
		"$$($(PYTHON) cuda/toolkit.py jax)" $$($(PYTHON) cuda/toolkit.py requirements) \
		cloudpickle cmake flatbuffers hypothesis nanobind ninja pybind11 scikit-build-core 'pytest>=9' pytest-xdist tqdm
	@touch $@

# Rewritten only when the settings change.
$(VENV)/settings: always | $(VENV)/tools
	@echo '$(SETTINGS)' | cmp -s - $@ || echo '$(SETTINGS)' >$@

# Built in place, so that a change recompiles only what it touches. Python is read from the checkout.
$(VENV)/built: $(VENV)/tools $(VENV)/settings $(NATIVE)
	@echo "Compiling the kernels. The first time takes a minute or two."
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pip install -q --disable-pip-version-check \
		--no-build-isolation --no-deps --config-settings=build-dir=build/make .
	@touch $@
