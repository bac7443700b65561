"""Graphs and features that stay in their files."""

import re
import tracemalloc
import types
import zlib
from pathlib import Path

import layers
import numpy as np
import pytest
from compiler import oracle

import gdsl
from gdsl.frontend.arrays.context import setting
from gdsl.graph import mapped
from gdsl.graph.stored import StoredGraph
from gdsl.io import converted
from gdsl.io.dataset import Dataset
from gdsl.runtime.ranks import current_ranks
from gdsl.streaming import shares
from gdsl.training.encoding import Encoding
from scale.chunking import limit_for, lumpy_graph

STATUS = Path("/proc/self/status")


@pytest.fixture
def in_file(tmp_path):
    def saved(array, mode="r"):
        np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", array)
        return np.load(path, mmap_mode=mode)

    return saved


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(mapped, "_SLAB_BYTES", 100)


@gdsl.vertex
def degrees(v):
    return v.in_degree, v.out_degree


def test_self_loops_leave_a_stored_graph_in_files(rng, in_file, monkeypatch):
    monkeypatch.setattr(mapped, "_SLAB_BYTES", 1 << 16)
    ends = rng.integers(40, size=(2, 1_000_000), dtype=np.int32)
    stored = StoredGraph(*map(in_file, ends), 50)
    tracemalloc.start()
    looped = stored.with_self_loops()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert looped.num_edges == 1_000_010 and held < ends.nbytes / 4


@pytest.mark.usefixtures("small_slabs")
def test_a_stored_graph_is_the_graph_in_memory(rng, in_file):
    graph = lumpy_graph(rng)
    stored = StoredGraph(in_file(np.int32(graph.src)), in_file(np.int32(graph.dst)), 40)
    ours, theirs = stored.with_self_loops(), graph.with_self_loops()
    np.testing.assert_array_equal(degrees(ours), degrees(theirs))
    for end in ("src", "dst"):
        np.testing.assert_array_equal(getattr(ours, end), getattr(theirs, end))
    w = rng.normal(size=graph.num_edges)
    np.testing.assert_array_equal(ours.edge_values(w), theirs.edge_values(w))
    with pytest.raises(gdsl.Error, match=r"`dst\[159\]` is 40"):
        StoredGraph(in_file(np.int32(graph.src)), in_file(np.int32([*graph.dst[:-1], 40])), 40)


@pytest.mark.usefixtures("small_slabs")
def test_mapped_arguments_are_streamed_and_rescaled_in_their_files(rng, tmp_path):
    graph, x, w = lumpy_graph(rng), np.float32(5 + rng.normal(size=(40, 41))), rng.random(160, "f4")
    converted.write(Dataset(graph, x, edge_attr=w[:, None]), tmp_path / "data")
    data = gdsl.load_dataset(tmp_path / "data")
    scaled = Encoding.of(data, standardize=True).applied(data).x
    np.testing.assert_allclose(scaled, (x - x.mean(0)) / x.std(0), atol=1e-4)
    args = data.graph, scaled, gdsl.constant(data.edge_attr[:, 0])
    assert all(map(mapped.is_read_only_file, args[1:]))
    with gdsl.device("cpu", memory_limit=limit_for(4, "cpu", layers.weighted_sum, *args)):
        results = [layers.weighted_sum(*args) for _ in range(2)]
    for result in results:
        oracle.assert_close(result, oracle.evaluated(layers.weighted_sum, graph, scaled, w)[0])


@pytest.fixture
def opened_on_a_ring(tmp_path):
    def opened():
        with setting(current_ranks, types.SimpleNamespace(size=2)):
            return gdsl.load_dataset(tmp_path).graph

    return opened


def test_a_graph_opened_on_a_ring_is_whole_elsewhere(rng, tmp_path, opened_on_a_ring):
    graph, x = lumpy_graph(rng), rng.normal(size=(40, 3))
    converted.write(Dataset(graph), tmp_path)
    ours, theirs = opened_on_a_ring().with_self_loops(), graph.with_self_loops()
    w = rng.normal(size=theirs.num_edges)
    expected = oracle.evaluated(layers.weighted_sum, theirs, x, w)[0]
    limit = limit_for(3, "cpu", layers.weighted_sum, theirs, x, w)
    for device, most in [("cpu", limit), ("cpu", None), ("python", None)]:
        with gdsl.device(device, memory_limit=most):
            oracle.assert_close(layers.weighted_sum(ours, x, w), expected)
    np.testing.assert_array_equal(degrees(ours), degrees(theirs))
    for end in ("src", "dst"):
        np.testing.assert_array_equal(getattr(ours.with_self_loops(), end), getattr(theirs, end))


@pytest.mark.parametrize("name", ["in_offsets", "out_dst", "in_edge", "looped", "src"])
def test_on_a_ring_damage_is_found_where_it_is_read(name, rng, tmp_path, opened_on_a_ring):
    converted.write(Dataset(lumpy_graph(rng)), tmp_path)
    np.load(tmp_path / f"{name}.npy", mmap_mode="r+")[1] = 999
    args = np.ones((40, 3)), np.ones(160)
    limit = limit_for(3, "cpu", layers.weighted_sum, lumpy_graph(rng), *args)
    with pytest.raises(gdsl.Error, match="is damaged"), gdsl.device("cpu", memory_limit=limit):
        layers.weighted_sum(graph := opened_on_a_ring(), *args)
        graph.reversed()


@pytest.mark.usefixtures("small_slabs")
def test_a_checksum_by_slabs_is_that_of_the_whole(rng):
    for shape in [(0,), (1,), (333,), (50, 7)]:
        array = rng.integers(0, 256, shape, np.uint8)
        assert shares.checksum(array, 12345) == zlib.crc32(array.tobytes(), 12345)


@pytest.mark.parametrize("mode", ["c", "r+"])
def test_changes_to_a_map_are_not_lost(mode, in_file):
    array = in_file(np.zeros(5000), mode)
    array[:] = 1
    assert [mapped.rows_of(array, slice(None)).sum() for _ in range(2)] == [5000, 5000]


@pytest.mark.skipif(not STATUS.exists(), reason="resident memory is read from /proc")
def test_a_streamed_file_does_not_stay_resident(rng, in_file):
    def resident():
        return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", STATUS.read_text())[0])

    total = gdsl.jit(lambda graph, x, w: layers.weighted_sum(graph, x, w).sum())

    def growth(vertices):
        x = in_file(np.ones((vertices, 256), "f4"))
        graph = gdsl.Graph(*rng.integers(0, vertices, (2, vertices)), vertices)
        before = resident()
        with gdsl.device("cpu", memory_limit="24MB"):
            assert total(graph, x, np.ones(vertices, "f4")) == 256 * vertices
        return resident() - before

    growth(20_000)  # compiles
    assert growth(100_000) < 24e6  # of a file of 102 MB
