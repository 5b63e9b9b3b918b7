# The tests and the benchmark for a GPU. docs/gpu.md says how to use them.

PYTHON ?= python3
GPU_WHEELS ?= .gpu-wheels
# The machine with the GPU, which need not be the one that downloads.
GPU_PYTHON_VERSION ?= 3.12
GPU_PLATFORM ?= manylinux_2_28_x86_64
GPU_PINS ?= constraints.txt

.PHONY: test-gpu gpu-wheels

# On the python and torch that are installed. REHEARSE=1 runs it all on the CPU.
test-gpu:
	@$(PYTHON) -B -m tests.gpu.command --wheels '$(GPU_WHEELS)' $(if $(filter-out 0,$(REHEARSE)),--rehearse)

gpu-wheels:
	@$(PYTHON) -B -m tests.gpu.wheels '$(GPU_WHEELS)' --pins '$(GPU_PINS)' \
		--python-version '$(GPU_PYTHON_VERSION)' --platform '$(GPU_PLATFORM)'
