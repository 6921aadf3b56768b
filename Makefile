PYTHON ?= python3
VENV ?= .venv
BENCHMARKS ?= windows frames small large fetch slow resume
BIN := $(VENV)/bin

export AWS_EC2_METADATA_DISABLED := true

.PHONY: demo test lint bench

demo: $(VENV)/has-examples
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-benchmarks
	for name in $(BENCHMARKS); do $(BIN)/python examples/benchmarks/$$name.py || exit; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra. torch goes first, so that nothing else chooses its build.
$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
