PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin

.PHONY: test soak lint demo bench docs

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$(EXTRAS)]"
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

# The peers pin libraries that the tests use too, so they get an environment of their own.
bench:
	$(MAKE) VENV=.venv-bench EXTRAS=bench .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks $(ONLY)

docs: $(VENV)/.installed
	$(BIN)/mkdocs build --strict
