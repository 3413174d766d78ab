PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-unsloth gpu lab export docs bench

demo: $(VENV)/.base
	$(BIN)/sqlrl-lab demo

test: $(VENV)/.dev $(VENV)/ipywidgets7
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/nbdev_test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
	PYTHONPATH=$(VENV)/ipywidgets7 EXPECTED_IPYWIDGETS=7.7.1 $(BIN)/pytest tests/test_dashboard.py

# Unsloth holds trl and transformers back, so it gets an environment of its own.
test-unsloth: $(VENV)/unsloth/.installed
	$(VENV)/unsloth/bin/pytest -p unsloth tests/test_unsloth.py tests/test_trl.py tests/test_grpo.py
	$(VENV)/unsloth/bin/pytest tests/test_gpu.py -k "not benchmark"

# The GPU tests and benchmark. Once installed, it needs no network.
gpu: $(VENV)/.dev
	HF_HUB_OFFLINE=1 $(BIN)/pytest tests/test_gpu.py; tests=$$?; \
	HF_HUB_OFFLINE=1 $(BIN)/python tests/bench/gpu_step.py && exit $$tests

lab: $(VENV)/.notebooks
	$(BIN)/jupyter lab nbs/index.ipynb

# Write the package from the notebooks, and Colab's install cell into those that begin with it.
export: $(VENV)/.notebooks
	$(BIN)/nbdev-export
	$(BIN)/python scripts/colab_cell.py

# The site, in _docs/. Needs Quarto, and says where to get it.
docs: $(VENV)/.notebooks
	$(BIN)/python scripts/docs.py

# Rewrites the figures of nbs/guides/benchmarks.ipynb: all, or those of SCRIPTS. Needs SQLRL_LAB_DATA and a quiet machine.
bench: $(VENV)/.dev $(if $(filter ppo_step,$(or $(SCRIPTS),ppo_step)),$(VENV)/ppo-peer/.installed)
	PPO_PEER=$(VENV)/ppo-peer/bin/python $(BIN)/python tests/bench/run.py $(SCRIPTS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Colab's ipywidgets, beside the current one.
$(VENV)/ipywidgets7: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ ipywidgets==7.7.1 ipython-genutils==0.2.0

$(VENV)/unsloth/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.[unsloth]' pytest
	touch $@

$(VENV)/ppo-peer/.installed: tests/bench/ppo_peer.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.notebooks $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@
