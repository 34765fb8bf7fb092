PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
PYTEST := -m pytest --quiet --numprocesses 2 --dist worksteal
# Where these two variables are set they hold OpenBLAS to slow kernels, so all contestants run without them.
TIMED := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python

.PHONY: install demo test long-test lint site generated peers bench gpu-bench studies paper

install: $(INSTALLED)

$(INSTALLED): pyproject.toml .python-version
	$(if $(shell $(PYTHON) -c 'print(1)' 2>/dev/null),,$(error $(PYTHON) was not found. Install it with `uv python install $(PYTHON_VERSION)`, or from https://www.python.org/downloads))
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/bochner generate runs/demo/generated.csv --rows 500000 --overwrite
	$(BIN)/bochner run configs/demo.yaml --workers 2 --overwrite

test: $(INSTALLED)
	$(BIN)/python -m compileall -q src
	$(BIN)/python $(PYTEST)

# Repeated runs of the fault tests, Covertype, and the requeuing of the Slurm recipe if Slurm is installed.
long-test: $(INSTALLED)
	BOCHNER_LONG=1 $(BIN)/pytest --quiet tests/jobs/test_faults.py tests/cluster/test_deployments.py tests/cluster/test_slurm_recipe.py tests/store tests/ingestion/test_resume.py tests/models/test_public_data.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A broken link or anchor fails the build.
site: $(INSTALLED)
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site
	@echo "Open build/site/docs/index.html"

generated: $(INSTALLED)
	$(BIN)/bochner schema > configs/job.schema.json
	$(BIN)/python docs/make_reference.py
	$(BIN)/python docs/make_scoreboard.py
	$(BIN)/python docs/make_pictures.py

# make paper DATA=DIRECTORY [OPTIONS='--susy SUSY.csv.gz']
paper: $(INSTALLED)
	$(TIMED) benchmarks/paper.py $(DATA) $(OPTIONS)

peers: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable '.[peers]'

bench: peers
	$(BIN)/python -m compileall -q src
	$(TIMED) benchmarks/scoreboard.py $(OPTIONS)
	$(BIN)/python docs/make_scoreboard.py

gpu-bench: $(INSTALLED)
	$(BIN)/python $(PYTEST) tests/backends
	$(TIMED) benchmarks/gpu.py

studies: peers
	for script in startup ingestion lssvm_speed lssvm_accuracy network_speed network_accuracy tables deployment clusters scale tuning unsupervised real_classes family seasonal_series; do \
	    $(TIMED) benchmarks/$$script.py || exit; \
	done
