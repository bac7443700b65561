import gpus
import numpy as np
import pytest

import gdsl
from gdsl.codegen.cuda import toolchain
from gdsl.temporal import DynamicGraph, position_counts

needs_cuda = pytest.mark.skipif(not toolchain.is_installed(), reason="needs the cuda extra")


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda-emulated", marks=needs_cuda), gpus.GPU]
)
@pytest.mark.parametrize(
    ("shape", "ids"), [((140, 4, 3), 9), ((3, 11, 2), 2**31 - 4), ((0, 4, 3), 9), ((2, 0, 3), 9)]
)
def test_counts_are_those_of_each_query_alone(device, shape, ids, rng):
    walks = rng.integers(-1, ids, size=(shape[0], 2, *shape[1:]))
    with gdsl.device(device):
        found = position_counts(walks[:, 0], walks[:, 1])
    np.testing.assert_array_equal(found.vertices[found.index], walks)
    for query, nodes in enumerate(walks):
        same = (nodes[..., None, None, None] == nodes) & (nodes >= 0)
        np.testing.assert_array_equal(found.counts[found.index[query]], same.sum(axis=-2))
        own = found.vertices[found.start[query] : found.start[query + 1]]
        assert sorted(own) == sorted(set(nodes.ravel()) - {-1})


def test_walks_are_counted_as_they_come():
    graph = DynamicGraph()
    graph.insert(0, 1, 5)
    found = position_counts(graph.walks(0, 9, count=4), graph.walks(1, 9, count=4))
    assert found.vertices.tolist() == [-1, 0, 1]
    assert found.counts[1:].tolist() == [[[4, 0, 0], [0, 4, 0]], [[0, 4, 0], [4, 0, 0]]]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [([[[0.5]]], "integer"), ([[1]], "shape"), ([[[1, 2]]], "one shape"), ([[[2**40]]], "below")],
)
def test_bad_walks_are_refused(nodes, message):
    with pytest.raises(gdsl.Error, match=message):
        position_counts(nodes, [[[0]]])
