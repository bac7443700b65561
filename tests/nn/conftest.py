import pytest

import gdsl


@pytest.fixture(autouse=True)
def seeded():
    gdsl.seed(0)


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="PyTorch is the reference: install `peers`")


@pytest.fixture
def graph(rng):
    return gdsl.Graph(rng.integers(0, 20, 90), rng.integers(0, 19, 90), 20)


@pytest.fixture
def x(rng):
    return rng.normal(size=(20, 4)).astype("float32")


@pytest.fixture
def compile_log(monkeypatch, capsys):
    """A function that gives what has been traced or compiled since it was last called."""
    monkeypatch.setenv("GDSL_LOG", "compile")
    return lambda: capsys.readouterr().err
