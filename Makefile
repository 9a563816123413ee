# Each target sets up what it needs. `make test TORCH=2.14.1` picks another torch, PYTHON another Python.
PYTHON ?= python3
TORCH ?= 2.13.0
CUDA_TORCH ?= 2.14.1
VENV ?= .venv

BIN := $(VENV)/bin
# Kernels are started as `python`, so the environment comes first on the path.
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo lab lint stress bench run-benchmarks test test-slow test-frameworks test-ray test-install test-browser
.PHONY: test-cuda-build test-exec test-versions test-oldest test-middle test-newest

demo: $(VENV)/has-demo-$(TORCH)
	$(BIN)/python notebooks/run.py notebooks/quickstart.ipynb

lab: $(VENV)/has-lab-$(TORCH)
	$(BIN)/jupyter lab notebooks

test: $(VENV)/has-test-$(TORCH)
	$(BIN)/pytest $(ARGS)

test-slow: $(VENV)/has-test-$(TORCH)
	$(BIN)/pytest -m "slow and not frameworks" $(ARGS)

# Downloads distilgpt2.
test-frameworks: $(VENV)/has-frameworks-$(TORCH)
	$(BIN)/pytest -m frameworks $(ARGS)

# Where no network namespace can be made, the tests skip and say so.
test-ray: $(VENV)/has-test-ray-$(TORCH)
	$$(benchmarks/loopback-only true && echo benchmarks/loopback-only) $(BIN)/pytest --ray -m "ray or anywhere" $(ARGS)

# Needs chromium on the path, or named by CHROMIUM.
test-browser: $(VENV)/has-browser-$(TORCH)
	$(BIN)/pytest -m browser $(ARGS)

# Installs several GB, in an environment of its own. It needs a C compiler, but no GPU.
test-cuda-build:
	$(MAKE) test VENV=.venv-cuda TORCH=$(CUDA_TORCH) ARGS="-m cuda_build $(ARGS)"

# As macOS starts ranks. Every launch imports torch, so this is slow.
test-exec: $(VENV)/has-test-$(TORCH)
	NBDDP_START_METHOD=exec TEST_CELL_TIMEOUT=900 $(BIN)/pytest --timeout 1800 $(ARGS)

# The ends and the middle of the range in pyproject.toml. Each installs a CUDA build of torch, of several GB.
test-versions: test-oldest test-middle test-newest

test-oldest:
	$(MAKE) test VENV=.venv-oldest PYTHON=python3.11 TORCH=2.6.0 PINS="--constraint tests/oldest.txt"

test-middle:
	$(MAKE) test VENV=.venv-middle PYTHON=python3.12 TORCH=2.9.1

test-newest:
	$(MAKE) test VENV=.venv-newest PYTHON=python3.13 TORCH=2.16.0

lint: $(VENV)/has-lint-$(TORCH)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-install:
	PYTHON=$(PYTHON) TORCH=$(TORCH) tests/install.sh

stress: $(VENV)/has-test-$(TORCH)
	$(BIN)/pytest -m stress $(ARGS)

# The peers get an environment of their own. It runs every benchmark, and fails if any missed a target.
BENCHMARKS ?= launch cell throughput payload ray_train
bench:
	$(MAKE) run-benchmarks VENV=.venv-bench

run-benchmarks: $(VENV)/has-bench-$(TORCH)
	status=0; for name in $(BENCHMARKS); do \
		benchmarks/loopback-only $(BIN)/python benchmarks/$$name.py $(ARGS) || status=1; \
	done; exit $$status

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stamp's name is has-EXTRA-TORCH. Stamps of another torch are no longer true.
$(VENV)/has-%-$(TORCH): pyproject.toml | $(BIN)/python
	find $(VENV) -maxdepth 1 -name 'has-*' ! -name 'has-*-$(TORCH)' -delete
	$(BIN)/pip install --quiet "torch==$(TORCH)" $(PINS) --editable ".[$*]"
	touch $@
