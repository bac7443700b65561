"""Writing to a full disk, a pipe, a link and a folder."""

import contextlib
import os
import stat

import numpy as np
import pytest

import gdsl
from gdsl.io import converted, weights
from gdsl.io.csv_writer import write_csv
from gdsl.io.dataset import Dataset
from gdsl.native import cache
from gdsl.native.files import write_atomically

resource = pytest.importorskip("resource")

WRITERS = {
    "predictions": lambda path, values: write_csv(path, {"score": values}),
    "checkpoint": lambda path, values: weights.save(path, {"w": values}, "checkpoint"),
    "folder": lambda path, values: converted.write(
        Dataset(gdsl.Graph([0], [1], len(values)), values[:, None]), path, overwrite=True
    ),
}


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_full_disk_is_named_and_loses_nothing(tmp_path, rng, kind):
    WRITERS[kind](tmp_path / "out", rng.random(10))
    before = contents(tmp_path)
    with pytest.raises(gdsl.Error, match="out: File too large"), files_of_at_most(4096):
        WRITERS[kind](tmp_path / "out", rng.random(10_000))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("kind", WRITERS)
def test_a_disk_that_says_late_that_it_is_full(tmp_path, rng, kind, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(gdsl.Error, match="No space left"):
        WRITERS[kind](tmp_path / "out", rng.random(10))
    assert not contents(tmp_path)


def test_a_full_cache_only_costs_time(tmp_path, monkeypatch):
    monkeypatch.setenv("GDSL_CACHE", str(tmp_path))
    with files_of_at_most(100):
        built = cache.fetch("key", "o", lambda: bytes(1000))
    assert built == bytes(1000) and not any(contents(tmp_path).values())


@pytest.mark.parametrize("path", [".", "", "absent/out.csv"])
def test_a_place_that_cannot_hold_a_file(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gdsl.Error, match="Cannot write"):
        write_csv(path, {"a": np.ones(1)})


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_csv(pipe, {"a": [1]})
        assert reader.read() == b"a\n1\n" and pipe.is_fifo()


def test_a_link_a_long_name_and_permissions_are_kept(tmp_path):
    (file := tmp_path / ("n" * 250)).touch(0o600)
    (link := tmp_path / "link").symlink_to(file)
    write_atomically(link, b"new")
    assert link.is_symlink() and file.read_bytes() == b"new"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
