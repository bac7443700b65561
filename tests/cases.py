import pytest


def thorough(*values):
    """A parametrised case that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def with_thorough(names, slow):
    return [thorough(name) if name in slow else name for name in names]
