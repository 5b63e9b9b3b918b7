PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
PINS ?= constraints.txt
BIN := $(VENV)/bin

.PHONY: test test-versions soak lint demo bench docs

$(VENV)/.installed: pyproject.toml $(PINS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c $(PINS) -e ".[$(EXTRAS)]"
	touch $@

test: $(VENV)/.installed
	$(BIN)/pytest -n 2 --dist loadfile

# The suite on the oldest torch that pyproject.toml allows, the pinned one, and the newest.
OLDEST := $(shell sed -n 's/^torch = ."torch>=\(.*\)".$$/\1/p' pyproject.toml)
test-versions: test
	mkdir -p build
	grep -v '^torch==' constraints.txt > build/newest.txt
	$(MAKE) test VENV=.venv-newest PINS=build/newest.txt
	(cat build/newest.txt; echo torch==$(OLDEST)) > build/oldest.txt
	grep -qx torch==$(OLDEST) constraints.txt || $(MAKE) test VENV=.venv-oldest PINS=build/oldest.txt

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
	.venv-bench/bin/python -m benchmarks $(foreach glob,$(ONLY),'$(glob)')

docs: $(VENV)/.installed
	$(BIN)/mkdocs build --strict
