PYTHON ?= python3
# The version that the tests run on. On a cluster, install on top of the site's torch instead.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint gpu-check

demo: $(VENV)/.installed
	$(BIN)/batchgen run --input jobs/prompts.parquet --max-tokens 128

# Three processes fill two cores, since the Slurm tests mostly wait.
test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# This installs nothing: it uses the GPU build of torch that $(PYTHON) already has.
gpu-check:
	HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 PYTHONPATH="$(CURDIR):$(CURDIR)/kernels:$$PYTHONPATH" \
		$(PYTHON) benchmarks/gpu_check.py

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIP_FLAGS) '$(TORCH)' --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet $(PIP_FLAGS) '$(TORCH)' --editable '.[dev,triton]'
	$(BIN)/pip install --quiet $(PIP_FLAGS) --no-deps speculators==0.9.0 hs-connectors==0.9.0
	touch $@
