"""Writing to a full disk, a pipe, a link and a folder."""

import contextlib
import errno
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gdsl
from gdsl.io import converted, weights
from gdsl.io.csv_writer import write_csv
from gdsl.io.dataset import Dataset
from gdsl.native import cache, drafts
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


# A writer that stops before its nth call of a function of `os`, until it reads a line.
PAUSED = """
import itertools, os, sys
from pathlib import Path
import numpy as np
kind, path, name, nth = sys.argv[1:]
from test_writing import WRITERS
real, calls = getattr(os, name), itertools.count(1)
def pausing(*args, **keywords):
    if next(calls) == int(nth):
        print(flush=True), input()
    return real(*args, **keywords)
setattr(os, name, pausing)
WRITERS[kind](Path(path), np.zeros(7))
"""


@contextlib.contextmanager
def paused_writer(kind, path, call, nth=1):
    command = [sys.executable, "-c", PAUSED, kind, path, call, str(nth)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parent, **pipes) as child:
        try:
            assert child.stdout.readline()
            yield child
        finally:
            child.kill()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("kind", WRITERS)
def test_a_killed_writers_draft_is_cleared_and_a_live_ones_is_not(tmp_path, kind):
    out = tmp_path / "out"
    with paused_writer(kind, out, "fsync") as live:
        (draft,) = names(tmp_path)
        with paused_writer(kind, out, "fsync"):
            assert len(names(tmp_path)) == 2
        WRITERS[kind](out, np.ones(3))
        assert names(tmp_path) == [draft, "out"]
        live.communicate(b"\n")
    assert live.returncode == 0 and names(tmp_path) == ["out"]


@pytest.mark.parametrize(("call", "nth", "rows"), [("rename", 2, 3), ("unlink", 1, 7)])
def test_convert_clears_up_after_a_kill_even_if_it_refuses(tmp_path, call, nth, rows):
    from typer.testing import CliRunner

    from gdsl.cli import app

    WRITERS["folder"](out := tmp_path / "out", np.ones(3))
    with paused_writer("folder", out, call, nth):
        assert out.exists() == (rows == 7)
    (edges := tmp_path / "edges.csv").write_text("0,1\n")
    assert CliRunner().invoke(app, ["convert", str(edges), str(out)]).exit_code
    assert names(tmp_path) == ["edges.csv", "out"] and len(converted.read(out).x) == rows


def test_only_drafts_of_that_name_are_cleared(tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "notes").touch()
    (tmp_path / ".out.0123456789ab.tmp").symlink_to(mine)
    for name in ".out.backup.tmp", ".other.0123456789ab.tmp":
        (tmp_path / name).touch()
    before = contents(tmp_path)
    (unlocked := tmp_path / ".out.ba9876543210.tmp").mkdir()
    (unlocked / "src.npy").touch()
    converted.refuse_to_replace(tmp_path / "out", overwrite=False)
    assert contents(tmp_path) == before


def test_without_locks_only_an_old_draft_is_cleared(tmp_path, monkeypatch):
    def unsupported(descriptor, wait):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(drafts, "_lock", unsupported)
    old, young = (tmp_path / f".out.{digit * 12}.tmp" for digit in "01")
    old.touch(), young.touch(), os.utime(old, (0, 0))
    write_atomically(tmp_path / "out", b"new")
    assert names(tmp_path) == [young.name, "out"]
