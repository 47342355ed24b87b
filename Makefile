PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: test lint bench finetune

test: lint $(VENV)/.has-frameworks
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.has-dev $(VENV)/.has-bench $(VENV)/.has-finetune
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m bench $(ARGS)

finetune: $(VENV)/.has-finetune
	$(BIN)/python -m bench.finetune $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
