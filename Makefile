# Lower-case assignments on the command line are Hydra overrides: make sweep data=mnist sweep.trials=30
# PYTHON= names the interpreter and VENV= the environment. Without them, make finds a Python and uses .venv.
RUN := best
ARGS :=

quote = '$(subst ','\'',$1)'
KEYS := $(foreach name,$(filter $(addsuffix %,+ a b c d e f g h i j k l m n o p q r s t u v w x y z),$(.VARIABLES)),\
          $(if $(findstring command line,$(origin $(name))),$(name)))
OVERRIDES := $(foreach key,$(sort $(KEYS)),$(call quote,$(key)=$(value $(key))))
# Make would expand a `$` in an override as it exported it.
unexport RUN ARGS $(KEYS)
MAKEOVERRIDES :=

BIN := $(call quote,$(or $(VENV),.venv)/bin)
PY := $(BIN)/python
DENSESWEEP := $(PY) -m pipeline
TARGET := $(call quote,$(value RUN))
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu)
install_with = scripts/install.sh $1 $(call quote,$(VENV)) $(call quote,$(PYTHON))

.PHONY: help install install-dev sweep train list ui rerun confirm report plot inspect check-gpu cancel refit trials test lint bench lock

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-9s %s\n", $$1, $$2 }' Makefile
	@echo "Overrides follow as key=value, flags as ARGS='--json'. conf/config.yaml lists the keys."

install: ## Create .venv with the pinned libraries
	@$(call install_with,$(or $(GPU),base))

install-dev:
	@$(call install_with,dev)

sweep: ## Search for the best network; the same command again resumes
train: ## Train one network
list: ## List the store's sweeps and runs
ui: ## Open MLflow on the latest sweep
inspect: ## Show how a data set is read, without training
check-gpu: ## Check the GPU, and print a report to paste
sweep train list ui inspect check-gpu: install
	@exec $(DENSESWEEP) $@ $(OVERRIDES) $(ARGS)

rerun: ## Train RUN=... again from its logged config, and compare
confirm: ## Retrain the finalists of the sweep RUN=... on fresh seeds and splits
report: ## Write the HTML report of the sweep RUN=...
plot: ## Draw all plots of RUN=...
cancel: ## Stop the running sweep RUN=...
refit: ## Train RUN=... again on all rows, the test rows too
trials: ## Print the trials of the sweep RUN=... as CSV
rerun confirm report plot cancel refit trials: install
	@exec $(DENSESWEEP) $@ $(TARGET) $(OVERRIDES) $(ARGS)

test: install-dev ## Run the tests
	@$(PY) -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: install-dev ## Check style, types and the direction of imports
	@$(PY) -m ruff check .
	@$(PY) -m ruff format --check .
	@$(PY) -m mypy
	@$(BIN)/lint-imports

bench: install-dev ## Time densesweep against the scripts it replaces
	@$(PY) benchmarks/versus_peers.py $(ARGS)

lock: install-dev ## Pin each library to the latest release that pyproject.toml allows
	@$(PY) -m uv pip compile -q pyproject.toml --all-extras --universal --upgrade --python $(PY) \
	  --no-header --no-annotate -o requirements.lock
