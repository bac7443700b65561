# `make test-full` needs no GPU. `make gpu-check` needs one, and compute-sanitizer from CUDA.
SANITIZER ?= compute-sanitizer
GPU_TEST_JOBS ?= 8

.PHONY: test-full gpu-check

test-full: setup $(VENV)/.installed-test+cuda-compiler
	GDSL_TEST_FULL=1 $(PYTHON) -m pytest $(PYTEST_ARGS)

# Tests skip when there is no GPU, so the first line makes that a failure.
gpu-check: setup $(VENV)/.installed-test+cuda+peers
	$(PYTHON) benchmarks/gpu.py --identify
	GDSL_TEST_FULL=1 $(PYTHON) -m pytest tests/cuda -n $(GPU_TEST_JOBS) -k "not emulated and not assemble"
	for tool in memcheck racecheck synccheck; do \
		$(SANITIZER) --tool $$tool --error-exitcode 1 $(PYTHON) -m pytest -q \
			tests/cuda/test_layers.py -k "values_and_gradients and not emulated and not cpu" || exit 1; \
	done
	$(PYTHON) benchmarks/gpu.py
