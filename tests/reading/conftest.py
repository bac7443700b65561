import os
from pathlib import Path

import pytest


@pytest.fixture
def file(tmp_path):
    """Write text or bytes under a name, and give the path."""

    def write(content, name="edges.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def edges_of():
    """A data set's edges in the user's ids."""
    return lambda data: list(zip(*(data.ids[e].tolist() for e in (data.graph.src, data.graph.dst))))


@pytest.fixture
def real():
    def path(name):
        if not (found := Path(os.environ.get("GDSL_DATA", "absent"), name)).exists():
            pytest.skip(f"GDSL_DATA does not hold {name}")
        return found

    return path
