# Each target sets up what it needs. `make test TORCH=2.14.1` picks another torch, PYTHON another Python.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
# Tests wait for processes much of the time, so two cores take three.
JOBS ?= 3

BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses $(JOBS)
WITH_CLUSTER := tests/support/servers/with-cluster
SHARED_TESTS := on_clusters or anywhere
# Kernels are started as `python`, so the environment comes first on the path.
export PATH := $(abspath $(BIN)):$(PATH)
unexport PYTHONDONTWRITEBYTECODE

# Each of these is a CUDA build of torch, of several GB, most of which is never imported.
OLDEST := VENV=.venv-oldest PYTHON=python3.11 TORCH=2.6.0 PIP="--no-compile --constraint tests/oldest.txt"
MIDDLE := VENV=.venv-middle PYTHON=python3.12 TORCH=2.9.1 PIP=--no-compile
NEWEST := VENV=.venv-newest PYTHON=python3.14 TORCH=2.16.0 PIP=--no-compile

.PHONY: setup demo lab lint docs stress stress-long bench run-benchmarks test test-gpu test-slow test-frameworks test-ray test-install
.PHONY: test-clusters test-slurm test-ssh test-browser test-cuda-build test-vision test-exec test-versions test-oldest test-middle test-newest

# All that the targets need in this environment, so that several can run at once.
setup: $(VENV)/has-dev-$(TORCH)
	touch $(foreach extra,test frameworks test-ray browser docs,$(VENV)/has-$(extra)-$(TORCH))

demo: $(VENV)/has-demo-$(TORCH)
	$(BIN)/python notebooks/run.py notebooks/quickstart.ipynb

lab: $(VENV)/has-lab-$(TORCH)
	$(BIN)/jupyter lab notebooks

test: $(VENV)/has-test-$(TORCH)
	$(PYTEST) $(ARGS)

# On the real accelerator if there is one, where the budgets need it to themselves: pass JOBS=0.
test-gpu: $(VENV)/has-test-$(TORCH)
	$(PYTEST) -m "gpu and not frameworks" $(ARGS)

test-slow: $(VENV)/has-test-$(TORCH)
	$(PYTEST) -m "slow and not (frameworks or gpu)" $(ARGS)

# Downloads distilgpt2.
test-frameworks: $(VENV)/has-frameworks-$(TORCH)
	$(PYTEST) -m frameworks $(ARGS)

# Where no network namespace can be made, the tests skip and say so.
test-ray: $(VENV)/has-test-ray-$(TORCH)
	$$(benchmarks/loopback-only true && echo benchmarks/loopback-only) $(BIN)/pytest --cluster ray -m "ray or $(SHARED_TESTS)" $(ARGS)

# Real servers, unpacked from Debian's packages, in namespaces that have only loopback. They need root.
test-clusters: test-slurm test-ssh

test-slurm: $(VENV)/has-frameworks-$(TORCH)
	$(WITH_CLUSTER) slurm $(abspath $(BIN))/python -m pytest --cluster slurm --basetemp /run/tests -m "slurm or $(SHARED_TESTS)" $(ARGS)

test-ssh: $(VENV)/has-test-$(TORCH)
	$(WITH_CLUSTER) ssh $(abspath $(BIN))/python -m pytest --cluster ssh -m "ssh or $(SHARED_TESTS)" $(ARGS)

# Needs chromium on the path, or named by CHROMIUM.
test-browser: $(VENV)/has-browser-$(TORCH)
	$(BIN)/pytest -m browser $(ARGS)

# It needs a C compiler, but no GPU.
test-cuda-build:
	$(MAKE) test-vision $(NEWEST)

test-vision: $(VENV)/has-vision-$(TORCH)
	$(PYTEST) -m "cuda_build or vision" $(ARGS)

# As macOS starts ranks. Every launch imports torch, so this is slow.
test-exec: $(VENV)/has-test-$(TORCH)
	NBDDP_START_METHOD=exec TEST_CELL_TIMEOUT=900 $(PYTEST) --timeout 1800 $(ARGS)

test-versions: test-oldest test-middle test-newest

test-oldest:
	$(MAKE) test $(OLDEST)

test-middle:
	$(MAKE) test $(MIDDLE)

test-newest:
	$(MAKE) test $(NEWEST)

lint: $(VENV)/has-lint-$(TORCH)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A broken link or anchor fails it.
docs: $(VENV)/has-docs-$(TORCH)
	$(BIN)/mkdocs build --strict

test-install:
	PYTHON=$(PYTHON) TORCH=$(TORCH) tests/install.sh

stress: $(VENV)/has-test-$(TORCH)
	$(PYTEST) -m stress -rP $(ARGS)

FAULTS ?= 1000
SEED ?= 1
stress-long: $(VENV)/has-test-$(TORCH)
	TEST_FAULTS=$(FAULTS) TEST_FAULT_SEED=$(SEED) $(BIN)/pytest -m stress -s tests/soak/test_random_faults.py $(ARGS)

# The peers get an environment of their own. It runs every benchmark, and fails if any missed a target.
BENCHMARKS ?= launch cell throughput payload sizes step_cost auto detached experiments export ray_train clusters large_models
bench:
	$(MAKE) run-benchmarks VENV=.venv-bench

# The servers' packages are downloaded first, while there is a network.
run-benchmarks: $(VENV)/has-bench-$(TORCH)
	$(if $(filter clusters,$(BENCHMARKS)),for kind in slurm ssh; do $(WITH_CLUSTER) $$kind $(abspath $(BIN))/python -c pass; done)
	status=0; for name in $(BENCHMARKS); do \
		benchmarks/loopback-only $(BIN)/python benchmarks/$$name.py $(ARGS) || status=1; \
	done; exit $$status

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stamp's name is has-EXTRA-TORCH. Stamps of another torch are no longer true.
# A __pycache__ that appeared in site-packages during a test would look like an installation, and replace the fork server.
$(VENV)/has-%-$(TORCH): pyproject.toml | $(BIN)/python
	find $(VENV) -maxdepth 1 -name 'has-*' ! -name 'has-*-$(TORCH)' -delete
	$(BIN)/pip install --quiet "torch==$(TORCH)" $(PIP) --editable ".[$*]"
	mkdir -p $$(echo $(VENV)/lib/*/site-packages)/__pycache__
	touch $@
