PYTHON ?= python3
# The version that the tests run on. On a cluster, install on top of the site's torch instead.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --dist loadfile --no-loadscope-reorder

# The tests that `test-all` adds.
SLOW ?= slow

# The oldest Triton that clusters have. It is installed beside the environment's own.
OLD_TRITON := $(VENV)/triton-3.6
# So are the oldest versions that pyproject.toml allows of all but torch.
OLDEST := $(VENV)/oldest

.PHONY: demo test test-all test-oldest lint gpu-check amd-check amd-counts

demo: $(VENV)/.installed
	$(BIN)/batchgen run --input jobs/prompts.parquet --max-tokens 128

test: $(VENV)/.installed-dev
	$(PYTEST) --numprocesses 2 -m 'not slow'

# Three processes fill two cores, since the Slurm tests mostly wait.
test-all: test $(OLD_TRITON)/.installed $(OLDEST)/.installed
	$(PYTEST) --numprocesses 3 -m '$(SLOW)'

test-oldest: $(VENV)/.installed-dev $(OLDEST)/.installed
	$(PYTEST) tests/test_oldest_versions.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

amd-check: $(VENV)/.installed-triton
	$(BIN)/python benchmarks/amd_check.py

amd-counts: $(VENV)/.installed-triton $(OLD_TRITON)/.installed
	PYTHONPATH=$(OLD_TRITON) $(BIN)/python benchmarks/amd_counts.py $(TARGETS)
	$(BIN)/python benchmarks/amd_counts.py $(TARGETS)

# This installs nothing: it uses the GPU build of torch that $(PYTHON) already has.
gpu-check:
	HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 PYTHONPATH="$(CURDIR):$(CURDIR)/kernels:$$PYTHONPATH" \
		$(PYTHON) benchmarks/gpu_check.py

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIP_FLAGS) '$(TORCH)' --editable .
	touch $@

$(VENV)/.installed-triton: $(VENV)/.installed
	$(BIN)/pip install --quiet $(PIP_FLAGS) '$(TORCH)' --editable '.[triton]'
	touch $@

$(OLD_TRITON)/.installed: | $(VENV)/.installed
	$(BIN)/pip install --quiet $(PIP_FLAGS) --no-deps --upgrade --target $(OLD_TRITON) 'triton==3.6.*'
	touch $@

$(OLDEST)/.installed: pyproject.toml .ci/oldest_versions.py | $(VENV)/.installed
	rm -rf $(OLDEST)
	$(BIN)/pip install --quiet $(PIP_FLAGS) --only-binary :all: --no-warn-conflicts \
		--target $(OLDEST) $$($(BIN)/python .ci/oldest_versions.py)
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet $(PIP_FLAGS) '$(TORCH)' --editable '.[dev,triton]'
	$(BIN)/pip install --quiet $(PIP_FLAGS) --no-deps speculators==0.9.0 hs-connectors==0.9.0
	touch $@
