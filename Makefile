# `make demo` and `make test` set up a virtual environment the first time.
VENV ?= .venv
PYTHON ?= $(VENV)/bin/python
SYSTEM_PYTHON ?= python3
EXTRAS ?= test
# The tests of one file share kernels, servers and a browser.
PYTEST_ARGS ?= -n auto --dist loadfile

comma := ,
INSTALLED = $(VENV)/.installed-$(subst $(comma),+,$(EXTRAS))

.PHONY: demo test setup lint

demo: setup
	$(PYTHON) -m gdsl train

test: setup
	$(PYTHON) -m pytest $(PYTEST_ARGS)

setup: $(INSTALLED)

lint: $(VENV)/.installed-lint
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(VENV)/bin/lint-imports

# One stamp for each set of extras, as in `make test EXTRAS=test,cuda`.
$(VENV)/.installed-%: pyproject.toml | $(VENV)/bin/pip
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --editable ".[$(subst +,$(comma),$*)]"
	@touch $@

$(VENV)/bin/pip:
	$(SYSTEM_PYTHON) -m venv $(VENV)

-include gpu.mk
