PYTHON ?= python3
EXTRAS ?= $(if $(filter oldest,$(TORCH)),test,dev)

# `TORCH=oldest` makes a command, such as `make test` or `make demo`, use that version of torch.
VERSIONS := oldest 2.9 pinned newest
TORCH := pinned
ifeq ($(filter $(TORCH),$(VERSIONS)),)
$(error TORCH is "$(TORCH)", and must be one of: $(VERSIONS))
endif

VENV ?= .venv$(if $(filter-out pinned,$(TORCH)),-$(TORCH))
BIN := $(VENV)/bin
PINS_oldest := constraints-oldest.txt
PINS_2.9 := constraints-2.9.txt
PINS_pinned := constraints.txt
PINS_newest := build/constraints-newest.txt
PINS ?= $(PINS_$(TORCH))

# The old versions come from conda-forge, whose CPU builds spare gigabytes of CUDA.
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
pin = $(shell sed -n 's/^$(1)==//p' $(2))
conda_create = $(or $(CONDA),$(error Old versions of torch need micromamba, mamba or conda)) \
	create --yes --quiet --prefix $(abspath $(1)) --override-channels --channel conda-forge \
	python=3.11 pip "pytorch=$(call pin,torch,$(2))=cpu_generic*" numpy=$(call pin,numpy,$(2))
ifeq ($(filter $(TORCH),oldest 2.9),)
CREATE = $(PYTHON) -m venv $(VENV)
else
CREATE = $(call conda_create,$(VENV),$(PINS))
endif

.PHONY: test test-integrations test-torchtitan test-versions test-install soak lint demo bench docs

$(VENV)/.installed: pyproject.toml $(PINS)
	test -x $(BIN)/python || $(CREATE)
	$(BIN)/pip install --quiet -c $(PINS) -e ".[$(EXTRAS)]"
	touch $@

build/constraints-newest.txt: constraints.txt
	mkdir -p build
	grep -v '^torch==' $< > $@

test: $(VENV)/.installed
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-integrations: $(VENV)/.installed
	$(BIN)/pytest -m integration $(ARGS)

# torchtitan needs a newer torch than the suite's, and an older huggingface_hub.
TITAN := .venv-torchtitan
$(TITAN)/.installed: pyproject.toml constraints-torchtitan.txt
	test -x $(TITAN)/bin/python || $(or $(CONDA),$(error This needs micromamba, mamba or conda)) \
		create --yes --quiet --prefix $(abspath $(TITAN)) --override-channels --channel conda-forge \
		python=3.13 pip "pytorch=$(call pin,torch,constraints-torchtitan.txt)=cpu_*"
	$(TITAN)/bin/pip install --quiet -c constraints-torchtitan.txt -e ".[torchtitan]" \
		boto3 cloudpickle hypothesis pytest pytest-timeout
	touch $@

test-torchtitan: $(TITAN)/.installed
	$(TITAN)/bin/pytest -m "" tests/bridges/trainers/test_torchtitan.py $(ARGS)

# A failure on one version does not keep the others from running.
test-versions:
	@failed=; \
	$(MAKE) test-install || failed=" install"; \
	for torch in $(VERSIONS); do $(MAKE) test TORCH=$$torch || failed="$$failed $$torch"; done; \
	test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

# A plain install beside the oldest torch and NumPy must change nothing that was there, and work.
BESIDE := $(abspath .venv-beside)
test-install:
	rm -rf "$(BESIDE)" build/lib
	$(call conda_create,$(BESIDE),$(PINS_oldest))
	cd "$(BESIDE)" && bin/pip list --format freeze > before.txt
	"$(BESIDE)/bin/pip" install --quiet ".[torch]"
	cd "$(BESIDE)" && bin/pip list --format freeze > after.txt
	@cd "$(BESIDE)" && if grep -vxFf after.txt before.txt; then \
		echo "Installing statetree replaced the packages above."; exit 1; fi
	cd "$(BESIDE)" && bin/python "$(CURDIR)/examples/quickstart.py"
	rm -rf "$(BESIDE)"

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

include gpu.mk
