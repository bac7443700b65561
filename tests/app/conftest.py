import collections
import hashlib
import http.server
import pickle
import socket
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse

from gdsl.cli import main
from gdsl.io import datasets, downloads
from gdsl.io.synthetic import community_dataset


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """A download that a test did not arrange meets a port of ours that is not listening."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(downloads, "HOME", f"http://127.0.0.1:{closed.getsockname()[1]}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("GDSL_DEVICE", "cpu")
        yield


@pytest.fixture
def published():
    """Load a published data set, where GDSL_DATA has it."""

    def load(name):
        if datasets.local_folder(name) is None:
            pytest.skip(f"GDSL_DATA does not hold {name}")
        return datasets.load_dataset(name)

    return load


@pytest.fixture
def small():
    return community_dataset(400, classes=3, features=8)


@pytest.fixture
def write_planetoid():
    """Seven vertices with the published sets' quirks.

    Test ids are unsorted and skip vertex 5. Vertex 0 lists a neighbour twice, vertex 1 lists
    itself, vertex 3 has no features, and the edge from 5 to 6 is listed one way only.
    """

    def write(folder, name="tiny", **replaced):
        allx = np.array([[1, 1, 0], [0, 2, 0], [1, 0, 3], [0, 0, 0]], "f4")
        ally = np.eye(2, dtype="i4")[[0, 1, 0, 1]]
        lists = {0: [1, 1, 2], 1: [0, 1], 2: [0, 4], 3: [], 4: [2], 5: [6], 6: []}
        parts = {
            "y": ally[:2],
            "allx": scipy.sparse.csr_matrix(allx),
            "ally": ally,
            "tx": scipy.sparse.csr_matrix(np.array([[0, 0, 5], [4, 0, 0]], "f4")),
            "ty": np.eye(2, dtype="i4")[[1, 0]],
            "graph": collections.defaultdict(list, lists),
            "index": b"6\n4\n",
        } | replaced
        parts["test.index"] = parts.pop("index")
        folder.mkdir(parents=True, exist_ok=True)
        for part, value in parts.items():
            content = value if isinstance(value, bytes) else pickle.dumps(value, protocol=2)
            (folder / f"ind.{name}.{part}").write_bytes(content)
        return folder

    return write


@pytest.fixture
def server(tmp_path, monkeypatch, offline, write_planetoid):
    """Serves the tiny set on loopback under the name "cora", to an empty cache."""
    folder, asked = write_planetoid(tmp_path / "served", "cora"), []
    digests = {
        path.name.removeprefix("ind.cora."): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.iterdir()
    }

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=folder)

        def log_message(self, *args):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        thread = threading.Thread(target=running.serve_forever, args=(0.01,))
        thread.start()
        monkeypatch.setattr(downloads, "HOME", f"http://127.0.0.1:{running.server_port}/")
        monkeypatch.setitem(downloads.CHECKSUMS, "cora", digests)
        monkeypatch.setenv("GDSL_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("GDSL_DATA", raising=False)
        yield SimpleNamespace(
            folder=folder, asked=asked, cache=tmp_path / "cache" / "datasets" / "planetoid"
        )
        running.shutdown()
        thread.join()


@pytest.fixture
def cli(capsys):
    """Run the command in this process. Any exception but its exit fails the test."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run


@pytest.fixture
def ok(cli):
    def run(*arguments):
        done = cli(*arguments)
        assert done.code == 0, done.err
        return done

    return run
