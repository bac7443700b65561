"""Radius graphs against ASE's, and nearest neighbours against all the distances."""

import itertools

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import gdsl

SKEWED = np.array([[4.0, 0, 0], [3.5, 1.5, 0], [-2, 3, 2.5]])
STRUCTURES = {
    "molecule": (np.zeros((3, 3)), False),
    "box": (np.diag([7.0, 8, 9]), True),
    "skewed": (SKEWED, True),
    "smaller than the cutoff": (SKEWED / 3, True),
    "slab": (SKEWED, [True, False, True]),
    "slab with no third vector": (SKEWED * [[1], [0], [1]], [True, False, True]),
    "tilted slab": (SKEWED @ SKEWED.T / 4, [True, False, True]),
    "wire": (SKEWED[::-1], [False, True, False]),
}


def listed(src, dst, shifts):
    return sorted(map(tuple, np.column_stack([src, dst, shifts]).tolist()))


def by_ase(positions, cutoff, cell, periodic, first=0):
    ase, lists = pytest.importorskip("ase"), pytest.importorskip("ase.neighborlist")
    atoms = ase.Atoms(positions=positions, cell=cell, pbc=periodic)
    dst, src, shifts = lists.neighbor_list("ijS", atoms, cutoff)
    return listed(src + first, dst + first, shifts)


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("count", [1, 14])
def test_a_radius_graph_is_ases(name, count, rng):
    cell, periodic = STRUCTURES[name]
    positions = rng.uniform(-3, 5, (count, 3))
    graph, shifts = gdsl.radius_graph(positions, 3.1, cell=cell, periodic=periodic)
    assert listed(graph.src, graph.dst, shifts) == by_ase(positions, 3.1, cell, periodic)
    vectors = positions[graph.src] - positions[graph.dst] + shifts @ cell
    assert (np.linalg.norm(vectors, axis=1) < 3.1).all() and graph.num_nodes == count


def test_each_graph_of_a_batch_has_its_own_cell(rng):
    cells = np.stack([cell for cell, _ in STRUCTURES.values()])
    periodic = np.stack([np.broadcast_to(flags, 3) for _, flags in STRUCTURES.values()])
    positions, ids = rng.uniform(0, 4, (len(cells), 5, 3)), np.repeat(np.arange(len(cells)), 5)
    order = rng.permutation(len(ids))
    graph, shifts = gdsl.radius_graph(
        positions.reshape(-1, 3)[order], 2.5, graph_ids=ids[order], cell=cells, periodic=periodic
    )
    each = (by_ase(x, 2.5, cells[i], periodic[i], 5 * i) for i, x in enumerate(positions))
    assert listed(order[graph.src], order[graph.dst], shifts) == sorted(itertools.chain(*each))


def test_points_exactly_at_the_cutoff_are_left_out_and_coincident_ones_are_joined():
    square, _ = gdsl.radius_graph([[0, 0]], 2, cell=np.eye(2))
    assert square.num_edges == 8
    graph, shifts = gdsl.radius_graph([[1.0], [1.0], [2.0]], 1)
    assert listed(graph.src, graph.dst, shifts) == [(0, 1, 0), (1, 0, 0)]
    assert gdsl.radius_graph(np.zeros((0, 3)), 1, cell=SKEWED)[1].shape == (0, 3)
    assert gdsl.knn_graph(np.zeros((0, 3)), 3).num_nodes == 0


def test_shifts_work_in_a_layer(rng):
    @gdsl.edge
    def length(e, positions, shifts, cell):
        return np.linalg.norm(positions[e.src] - positions[e.dst] + shifts[e] @ cell)

    positions, cell = np.float32(rng.normal(size=(4, 3))), np.float32(SKEWED)
    graph, shifts = gdsl.radius_graph(positions, 3, cell=cell)
    expected = np.linalg.norm(positions[graph.src] - positions[graph.dst] + shifts @ cell, axis=1)
    np.testing.assert_allclose(length(graph, positions, shifts, cell), expected, rtol=1e-5)


@pytest.mark.parametrize("axes", [1, 3, 40])
def test_nearest_neighbours_come_from_the_same_graph_in_order(axes, rng):
    ids = rng.permutation(np.repeat([9, 0, 4, 5], [600, 30, 3, 1]))
    points = rng.normal(size=(len(ids), axes)) + 1000
    graph, distances = gdsl.knn_graph(points, 5, graph_ids=ids), cdist(points, points)
    distances[(ids[:, None] != ids) | np.eye(len(ids), dtype=bool)] = np.inf
    nearest = np.argsort(distances, 1)[:, :5]
    found = np.isfinite(np.take_along_axis(distances, nearest, 1))
    assert graph.src.tolist() == nearest[found].tolist()
    assert graph.dst.tolist() == np.nonzero(found)[0].tolist()
    alike = gdsl.knn_graph(np.ones((20, axes)), 3)
    assert (alike.src != alike.dst).all() and (np.bincount(alike.dst) == 3).all()


POINTS = np.eye(3)


@pytest.mark.parametrize(
    "positions, cutoff, options, message",
    [
        ([[0, 0, 0], [0, np.nan, 0]], 1, {}, r"`positions\[1, 1\]` is nan"),
        ([0.0, 1.0], 1, {}, "a row for each point"),
        (POINTS, 0, {}, "positive and finite"),
        (POINTS, np.inf, {}, "positive and finite"),
        (POINTS, "5", {}, "must be a number"),
        (POINTS, 1, {"cell": np.zeros((3, 3))}, "singular"),
        (
            POINTS,
            1,
            {"cell": np.float32([[1, 0, 0], [0.1, 0.7, 0.3], [1.1, 0.7, 0.3]])},
            "singular",
        ),
        (POINTS, 1, {"cell": [5, 5, 5]}, "np.diag"),
        (POINTS, 1, {"periodic": True}, "needs a `cell`"),
        (POINTS, 1, {"cell": SKEWED, "periodic": [True, False]}, "or 3 of them"),
        (POINTS, 1, {"cell": [SKEWED] * 2}, "no `graph_ids`"),
        (POINTS, 1, {"cell": [SKEWED] * 2, "graph_ids": [0, 1, 2]}, "but there are 3"),
        (POINTS, 1, {"graph_ids": [0, 1]}, "2 ids for 3 points"),
        (POINTS, 5, {"cell": np.eye(3) / 1000}, "periodic images, but the limit"),
        (np.linspace(0, 1, 100_000)[:, None], 5, {}, "9,999,900,000 edges, but the limit"),
    ],
)
def test_bad_input_is_named(positions, cutoff, options, message):
    with pytest.raises(gdsl.Error, match=message):
        gdsl.radius_graph(positions, cutoff, **options)


def test_a_graph_is_not_built_inside_a_compiled_function():
    with pytest.raises(gdsl.CompileError, match="Build it first"):
        gdsl.jit(lambda points: gdsl.knn_graph(points, 2).num_edges)(POINTS)


def test_pygs_functions_run_while_it_is_patched(rng):
    torch, pyg = pytest.importorskip("torch"), pytest.importorskip("torch_geometric")
    if pyg.typing.WITH_RADIUS:
        pytest.skip("PyG has its own")
    x, batch = torch.tensor(rng.normal(size=(30, 3))), torch.arange(30) // 15
    distances = torch.cdist(x, x).masked_fill(batch[:, None] != batch, np.inf)
    ranks = distances.argsort(1).argsort(1)

    def matrix(edge_index):
        return pyg.utils.to_dense_adj(edge_index, max_num_nodes=30)[0].T

    with gdsl.torch.patched():
        assert matrix(pyg.nn.radius_graph(x, 2, batch, loop=True)).eq(distances < 2).all()
        capped = pyg.nn.radius_graph(x, 2, batch, max_num_neighbors=3)
        assert matrix(capped).eq((distances < 2) & (ranks > 0) & (ranks <= 3)).all()
        turned = pyg.nn.knn_graph(x, 4, batch, loop=True, flow="target_to_source")
        assert matrix(turned).T.eq(ranks < 4).all()
        model = pyg.nn.SchNet(8, 8, 1, 4, cutoff=2.0)
        assert model(torch.ones(30, dtype=int), x.float().requires_grad_(), batch).shape == (2, 1)
    with pytest.raises(ImportError):
        pyg.nn.knn_graph(x, 4)
