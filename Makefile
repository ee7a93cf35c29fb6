# Every target sets up what it needs, in .venv.
PYTHON ?= python3
VENV := .venv
OWN_PATH := $(PATH)
export PATH := $(abspath $(VENV))/bin:$(PATH)
PIP_INSTALL := $(VENV)/bin/python -m pip install --constraint constraints.txt

CXX_FILES := $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.h')
PACKAGE_INPUTS := pyproject.toml CMakeLists.txt $(filter csrc/%,$(CXX_FILES)) \
	$(wildcard src/startup/*.p*)

.PHONY: demo test test-quick test-gpu opinfo sweep soak lint format check-install clean
.PHONY: bench bench-advice bench-trl bench-backend bench-convs bench-executorch bench-fit bench-gpu bench-gpu-allocators bench-heap bench-numpy bench-offload bench-plan bench-programs bench-replay bench-report bench-static bench-startup

demo: $(VENV)/.package
	$(VENV)/bin/python -m benchmarks.demo

# With worksteal, a worker mostly runs whole files, and one that is idle takes over from the others.
PYTEST := $(VENV)/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test: $(VENV)/.package $(VENV)/.dev
	$(PYTEST) $(ARGS)

test-quick: $(VENV)/.package $(VENV)/.dev
	$(PYTEST) --quick $(ARGS)

opinfo sweep soak: $(VENV)/.package $(VENV)/.dev
	PYTHONPATH=tests/support $(VENV)/bin/python tests/programs/$@.py $(ARGS)

lint: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/python tests/support/public_api.py
	$(VENV)/bin/python tests/support/aten_effects.py
	$(VENV)/bin/ruff format .
	$(VENV)/bin/clang-format -i $(CXX_FILES)

check-install: $(VENV)/.demo
	bash .ci/check-install $(abspath $(VENV))/bin/python

bench: bench-fit bench-offload bench-plan bench-replay bench-heap bench-numpy bench-backend bench-static bench-convs \
	bench-programs bench-startup bench-report bench-executorch bench-advice bench-trl

bench-fit: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.fit $(ARGS)

bench-offload: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.offload $(ARGS)

bench-trl: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.post_training $(ARGS)

bench-advice: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.advice $(ARGS)

bench-programs: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.programs $(ARGS)

bench-startup: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.startup $(ARGS)

bench-report: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.report $(ARGS)

bench-executorch: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.executorch_arenas

bench-convs: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.convs $(ARGS)

bench-numpy: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.arrays $(ARGS)

bench-static: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.static $(ARGS)

bench-backend: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.backend $(ARGS)

bench-heap: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.heap $(ARGS)

# DATA is a folder that holds buffers/, graphs/ and traces/; see docs/benchmarks.md.
bench-plan: $(VENV)/.package $(VENV)/.peers
	$(VENV)/bin/python -m benchmarks.planner $(DATA)

bench-replay: $(VENV)/.package $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks.replay $(DATA)
	PYTHONPATH=tests/support $(VENV)/bin/python -m fake_cuda.replay_traces $(DATA)

# These download nothing. They borrow the packages of PYTHON.
DEVICE ?= cuda
GPU_ENV := build/gpu-env
GPU_CACHE := MEMSTOW_CACHE_DIR=$(abspath $(GPU_ENV))/cache
GPU_PYTHON := $(GPU_CACHE) $(GPU_ENV)/bin/python

test-gpu: $(GPU_ENV)/.package
	TEST_DEVICE=$(DEVICE) $(GPU_CACHE) bash .ci/test-gpu $(GPU_ENV)/bin/python $(ARGS)

bench-gpu: $(GPU_ENV)/.package
	$(GPU_PYTHON) -m benchmarks.gpu_offload $(ARGS)

bench-gpu-allocators: $(GPU_ENV)/.package
	$(GPU_PYTHON) -m benchmarks.gpu --device $(DEVICE) $(ARGS)
	$(GPU_PYTHON) -m benchmarks.fit --device $(DEVICE) --backend --brief --workloads SmolLM2-135M Hand-written

$(GPU_ENV)/.package: $(PACKAGE_INPUTS) $(shell find src -name '*.py')
	PATH="$(OWN_PATH)" bash .ci/install-offline $(PYTHON) $(GPU_ENV)
	touch $@

clean:
	rm -rf $(VENV) build dist

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"memstow needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); false; }

$(VENV)/.demo: requirements-demo.txt constraints.txt | $(VENV)/pyvenv.cfg
	$(PIP_INSTALL) --requirement requirements-demo.txt
	touch $@

$(VENV)/.dev: requirements-dev.txt $(VENV)/.demo
	$(PIP_INSTALL) --requirement requirements-dev.txt
	touch $@

$(VENV)/.peers: $(VENV)/.dev
	$(PIP_INSTALL) omnimalloc
	touch $@

$(VENV)/.package: $(PACKAGE_INPUTS) $(VENV)/.demo
	$(PIP_INSTALL) --no-build-isolation --config-settings build-dir=build/ext \
		--config-settings cmake.define.MEMSTOW_WERROR=$(if $(CI),ON,OFF) --editable .
	touch $@
