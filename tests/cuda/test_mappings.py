"""How the mappings share out edges, counted rather than run."""

import layers
import numpy as np
import pytest

import gdsl
from gdsl.codegen.cuda.mappings import MAPPINGS
from gdsl.frontend.api import tracing
from gdsl.graph.generators import skewed_graph
from gdsl.runtime.devices import BALANCES


def star(leaves):
    return gdsl.Graph(np.arange(1, leaves + 1), np.zeros(leaves, int))


def advance(graph, width):
    args = graph, np.zeros((graph.num_nodes, width), "f4"), np.zeros(graph.num_edges, "f4")
    call = tracing.find(layers.weighted_sum, layers.weighted_sum.key, args, {})
    (step,) = call.compiled.program("cuda").executable.steps
    return step, call.binding


@pytest.mark.parametrize("width", [1, 64, 600])
@pytest.mark.parametrize("kind", ["star", "power law"])
def test_no_worker_under_auto_gets_more_than_a_small_share(kind, width):
    graph = star(1_000_000) if kind == "star" else skewed_graph(50_000, 400_000, skew=0.9)
    step, binding = advance(graph, width)
    shares, *joins = step.worker_loads(binding, "auto")
    assert joins and max(loads.max() for loads in (shares, *joins)) <= shares.sum() / 1500
    (unbalanced,) = step.worker_loads(binding, "warp")
    assert unbalanced.max() > shares.sum() / 60


def test_the_groups_of_a_warp_have_about_as_many_edges_under_auto():
    step, binding = advance(skewed_graph(50_000, 400_000, skew=0.9), 16)
    by_warp = step.worker_loads(binding, "auto", "edges")[0].reshape(-1, 32 // step.main().lanes)
    assert by_warp.max(axis=1).mean() < 1.05 * by_warp.mean()


@pytest.mark.parametrize("cut", [None, 1, 2, 5])
@pytest.mark.parametrize("balance", BALANCES)
def test_every_edge_has_one_worker(balance, cut, rng):
    for _ in range(30):
        degrees = rng.choice([0, 1, 3, 40, 700], rng.integers(0, 12))
        schedule = MAPPINGS[balance].plan(np.r_[0, degrees.cumsum()], 8, cut)
        assert sum(launch.edges.sum() for launch in schedule.launches) == degrees.sum()


def test_auto_cuts_nothing_when_degrees_are_even(rng):
    start = np.r_[0, rng.integers(20, 40, 5000).cumsum()]
    assert len(MAPPINGS["auto"].plan(start, 16, None).launches) == 1
    assert len(MAPPINGS["merge_path"].plan(start, 16, None).launches) > 1


def test_the_choices_are_the_mappings():
    assert tuple(MAPPINGS) == BALANCES


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("cuda", "wrap"), "the choices are auto, thread"),
        (("cuda", "auto", 0), "1 or more"),
        (("cpu", "warp"), "for the CUDA devices"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(gdsl.Error, match=message):
        gdsl.device(*options)
