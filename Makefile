PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test soak lint demo bench

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

test: $(VENV)/.installed
	$(BIN)/pytest

soak: $(VENV)/.installed
	$(BIN)/pytest -m soak --timeout 0 -s

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict statetree bridges

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks
