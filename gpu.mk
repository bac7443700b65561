# `make test-full` needs no GPU. `make gpu-check` needs one, and installs nothing.
GPU_PYTHON ?= $(if $(wildcard $(PYTHON)),$(PYTHON),$(SYSTEM_PYTHON))

.PHONY: test-full gpu-check

test-full: setup $(VENV)/.installed-test+cuda-compiler
	GDSL_TEST_FULL=1 $(PYTHON) -m pytest $(PYTEST_ARGS)

gpu-check:
	$(GPU_PYTHON) -m gdsl.gpu_check
