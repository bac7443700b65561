"""`gdsl doctor`, `gdsl cache clear`, and the cache's limit."""

import json
import os

import numpy as np
import pytest

import gdsl
from gdsl.native import cache
from gdsl.runtime import tuning


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GDSL_CACHE", str(tmp_path))
    return tmp_path


def store(number):
    return cache.fetch(cache.key(str(number)), "o", lambda: bytes(1000))


def is_stored(folder, number):
    return (folder / "kernels" / f"{cache.key(str(number))}.o").exists()


def test_the_cache_keeps_to_its_limit_and_keeps_what_is_in_use(folder, monkeypatch):
    monkeypatch.setenv("GDSL_CACHE_LIMIT", "40kB")
    for number in range(100):
        store(number)
        for path in (folder / "kernels").iterdir():  # the clock is too coarse to order these
            os.utime(path, ns=(0, path.stat().st_mtime_ns - 10**9))
        store(0)
        assert sum(path.stat().st_size for path in (folder / "kernels").iterdir()) <= 40_000
    assert all(is_stored(folder, number) for number in [0, *range(70, 100)])
    assert not is_stored(folder, 1)


def test_a_bad_limit_is_named(folder, monkeypatch):
    monkeypatch.setenv("GDSL_CACHE_LIMIT", "plenty")
    with pytest.raises(gdsl.Error, match="GDSL_CACHE_LIMIT is 'plenty'"):
        store(0)


def test_clear_deletes_what_gdsl_wrote_and_nothing_else(folder, cli):
    store(0)
    ours = [tuning.path("cpu"), folder / "models" / cache.key("a")]
    ours += [folder / "datasets/planetoid/ind.cora.test.index"]
    ours += [folder / "kernels" / f".{cache.key('b')}.o.0123456789ab.tmp"]
    theirs = {folder / x for x in ("notes.txt", "models/mine.pt", "kernels/mine.o", "datasets/a")}
    for path in [*ours, *theirs]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x")
    assert "Deleted 5 files" in cli("cache", "clear").out
    assert {path for path in folder.rglob("*") if path.is_file()} == theirs


def test_clearing_a_cache_that_does_not_exist(folder, cli, monkeypatch):
    monkeypatch.setenv("GDSL_CACHE", str(folder / "none"))
    run = cli("cache", "clear")
    assert run.code == 0 and "Deleted 0 files" in run.out


def test_doctor_reports_the_machine(cli, monkeypatch):
    monkeypatch.setenv("GDSL_NUM_THREADS", "3")
    run = cli("doctor", "--json")
    report = json.loads(run.out)
    assert run.code == 0 and report["check"] == {"kernel_runs": True}
    assert report["versions"]["numpy"] == np.__version__
    assert report["processor"]["threads"] == 3
    assert report["processor"]["vector_bits"] in (128, 256, 512)
    assert report["cache"]["folder"] == os.environ["GDSL_CACHE"]
    assert report["gpu"]["usable"] or report["gpu"]["reason"]


def test_doctor_goes_on_after_a_bad_setting_and_fails(cli, monkeypatch):
    monkeypatch.setenv("GDSL_NUM_THREADS", "many")
    run = cli("doctor")
    assert run.code == 1 and "GDSL_NUM_THREADS is 'many'" in run.out and "limit bytes" in run.out
