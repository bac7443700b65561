"""A damaged file gives a sound result, or a `gdsl.Error` that names it."""

import contextlib
import csv
import dataclasses
import json
import os
import re
import shutil
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from reading import fuzzing

import gdsl
from gdsl.io import summary, typed, weights
from gdsl.io.dataset import SPLITS
from gdsl.runtime import tuning
from gdsl.training.checkpoint import Checkpoint, fingerprint

CASES = 1500 if os.environ.get("GDSL_TEST_FULL") else 40
CHECKSUMMED = ("gzip", "zip")
MOST_KIB = 2**17  # by which a file of a few hundred bytes may raise the peak of memory


def generators(name, count=CASES):
    return [np.random.default_rng([zlib.crc32(name.encode()), case]) for case in range(count)]


def peak_kib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def restart_peak():
    """Linux can forget the process's peak, which an earlier test may have put out of reach."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return peak_kib()


@contextlib.contextmanager
def sound_or_refused(folder, files):
    before = restart_peak()
    try:
        with warnings.catch_warnings(action="error"):
            yield fuzzing.write_files(folder, files)
    except gdsl.Error as error:
        assert folder.name in str(error), files
    except BaseException as error:
        error.add_note(f"reading {files!r:.3000}")
        raise
    finally:
        shutil.rmtree(folder)
    assert before is None or peak_kib() - before < MOST_KIB, f"memory, reading {files!r:.3000}"


def test_the_memory_bound_holds_below_an_earlier_peak(tmp_path):
    if restart_peak() is None:
        pytest.skip("this system cannot restart the peak of memory, so no test here bounds it")
    np.ones(3 * MOST_KIB * 1024, np.uint8)
    with (
        pytest.raises(AssertionError, match="memory"),
        sound_or_refused(tmp_path / "damaged", {"file": b"0"}),
    ):
        np.ones(2 * MOST_KIB * 1024, np.uint8)


def check_fields(data):
    if data._is_typed:
        vertices, relations, _ = typed.parts(data)
        for part in (*vertices.values(), *relations.values()):
            check_fields(dataclasses.replace(part, format=data.format))
        return summary.as_text(json.loads(json.dumps(summary.facts(data))))
    vertices, edges = data.graph.num_src, data.graph.num_edges
    members = {"node": vertices, "edge": edges, "graph": data.num_graphs}[data.level]
    for array, rows in ((data.x, vertices), (data.edge_attr, edges)):
        if array is not None:
            values = array.data if scipy.sparse.issparse(array) else array
            assert array.shape[0] == rows and array.dtype == np.float32
            assert np.isfinite(values).all() or data.format == "converted"  # mapped, so unread
    assert data.ids is None or len(set(data.ids.tolist())) == vertices
    if data.y is not None:
        assert len(data.y) == members and not np.isinf(data.y).any()
        if data.label_type == "classes":
            assert ((data.y >= -1) & (data.y < data.num_classes)).all()
    for part in SPLITS:
        if (rows := getattr(data, part)) is not None:
            assert ((rows >= 0) & (rows < members)).all()
    json.dumps(facts := summary.facts(data))
    summary.as_text(facts)


def check_entries(data, content):
    if (expected := fuzzing.matrix_market(content)) is not None:
        src, dst, values = np.array(expected).reshape(-1, 3).T
        found = np.ones(len(src)) if data.edge_attr is None else data.edge_attr[:, 0]
        order = np.lexsort((found, data.graph.dst, data.graph.src))
        assert np.array_equal([data.graph.src[order], data.graph.dst[order]], [src, dst])
        assert data.edge_attr is None or np.array_equal(found[order], values.astype("f4"))


def check_rows(data, content):
    """Against Python's own reader, where the header is whole and the ids are plain."""
    header, _, body = content.decode("latin1").partition("\n")
    if header == "source,target,weight" and re.fullmatch(r"(([1-9]\d{0,17},){2}[\d.-]+\n)+", body):
        rows = list(csv.reader(body.splitlines()))
        ends = data.ids[[data.graph.src, data.graph.dst]].T.tolist()
        assert ends == [[int(src), int(dst)] for src, dst, _ in rows]
        if data.edge_feature_names == ("weight",):
            assert data.edge_attr[:, 0].tolist() == [np.float32(row[2]) for row in rows]


def read_damaged(kind, folder, files, intact):
    with sound_or_refused(folder, files) as path:
        data = gdsl.load_dataset(path, max_bytes=2**22, auto=kind == "types")
        check_fields(data)
        if kind.startswith("mtx"):
            check_entries(data, path.read_bytes())
        elif kind == "csv":
            check_rows(data, path.read_bytes())
        elif (
            kind in CHECKSUMMED
            and data.edge_attr is not None
            and data.feature_names == intact.feature_names
        ):
            assert data.y is None or fingerprint(data) == fingerprint(intact)
            assert np.array_equal(data.edge_attr, intact.edge_attr)


@pytest.mark.parametrize("kind", fuzzing.DATA_SETS)
def test_damaged_data_sets(kind, tmp_path):
    pytest.importorskip("pyarrow")
    files = fuzzing.DATA_SETS[kind]()
    check_fields(intact := gdsl.load_dataset(fuzzing.write_files(tmp_path / "intact", files)))
    for rng in generators(kind):
        read_damaged(kind, tmp_path / "damaged", fuzzing.damaged_files(rng, files), intact)


@pytest.mark.parametrize("kind", ["weights", "checkpoint"])
def test_damaged_weights_are_never_misread(kind, tmp_path):
    (stored,) = fuzzing.TESTS.glob(f"*/{kind}_format_1.safetensors")
    weights.save(tmp_path / "intact", intact := weights.load(stored, kind), kind)
    whole = (tmp_path / "intact").read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    # safetensors writes its metadata in another order each time.
    header = json.dumps(json.loads(whole[8:end]), sort_keys=True, separators=(",", ":"))
    whole = whole[:8] + header.encode().ljust(end - 8) + whole[end:]
    np.testing.assert_equal(weights.load(fuzzing.write_files(tmp_path, {"f": whole}), kind), intact)
    for rng in generators(kind, 4 * CASES):
        content = fuzzing.damaged(rng, "file", whole)
        with sound_or_refused(tmp_path / "damaged", {"file": content}) as path:
            np.testing.assert_equal(weights.load(path, kind), intact)
            assert kind == "weights" or Checkpoint.load(path)


def test_a_damaged_tuning_file_is_ignored_or_sound(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "path", lambda device: tmp_path / "tuning.json")
    content = (fuzzing.TESTS / "compiler" / "tuning_format_1.json").read_bytes()
    for rng in generators("tuning", 4 * CASES):
        (tmp_path / "tuning.json").write_bytes(fuzzing.damaged(rng, "tuning.json", content))
        with warnings.catch_warnings(action="ignore"):
            winners = tuning._read("cpu")
        for settings in (each for shapes in winners.values() for each in shapes.values()):
            assert all(value in tuning._ALLOWED["cpu"][name] for name, value in settings.items())
