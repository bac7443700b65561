"""Each pass on a small example, and the rewrites that it must not make."""

import graphs
import layers
import numpy as np
import pytest
import scipy.sparse

import gdsl
from compiler import oracle
from gdsl import nn
from gdsl.codegen.loops import LoopNest
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import FLOAT32, Space, Type, rewrite, walk
from gdsl.ir.evaluate import evaluate
from gdsl.ir.leaves import constant, placeholder, variable
from gdsl.ir.printer import format_program
from gdsl.ir.products import LINEAR
from gdsl.ir.relations import DENSIFY, GATHER, REDUCE
from gdsl.passes import pipeline, stages
from gdsl.passes.fuse import fuse
from gdsl.passes.memory import Arena, row_bytes
from gdsl.runtime.binding import Formulas


def arguments(*shapes):
    rng = np.random.default_rng(0)
    graph = graphs.plain(rng)
    return [graph, *(graphs.array(shape, graph, rng) for shape in shapes)]


def optimised(function, *args):
    """The optimised results, which must have the values of the traced ones."""
    raw, binding = oracle.traced(function, *args)
    outputs = pipeline.optimise(raw)
    for after, before in zip(Formulas(outputs)(binding), Formulas(raw)(binding), strict=True):
        oracle.assert_close(after, before)
    return outputs


def having(outputs, op):
    return [node for node in walk(outputs) if node.op is op]


def on_edges(outputs):
    """The names of the ops that work on floats for each edge."""
    return sorted(x.op.name for x in walk(outputs) if x.on_edges and x.is_float and x.args)


def test_a_product_is_hoisted_to_the_vertices():
    layer = gdsl.edge(lambda e, x, W: x[e.src] @ W)
    (result,) = optimised(layer, *arguments(("V", 16), (16, 8)))
    assert (result.op, result.args[0].op) == (GATHER, LINEAR)


def test_work_behind_a_reshape_is_hoisted():
    layer = gdsl.edge(lambda e, x, a: (x[e.src].reshape(4, 4).T * a).sum(-1))
    assert set(on_edges(optimised(layer, *arguments(("V", 16), (4, 4))))) <= {"gather", "reshape"}


def test_a_product_with_a_concatenation_is_split():
    layer = gdsl.edge(lambda e, x, W: np.concatenate([x[e.dst], x[e.src] - x[e.dst]]) @ W)
    work = on_edges(optimised(layer, *arguments(("V", 16), (32, 8))))
    assert set(work) == {"add", "subtract", "gather"}


def test_a_score_of_a_concatenation_is_split():
    layer = gdsl.edge(lambda e, x, a: (np.concatenate([x[e.dst], x[e.src]]) * a).sum())
    outputs = optimised(layer, *arguments(("V", 16), (32,)))
    assert max(x.size for x in walk(outputs) if x.on_edges) == 1


def test_dropout_stays_on_the_edges():
    layer = gdsl.edge(lambda e, x: nn.dropout(x[e.src], 0.5, True))
    outputs = optimised(layer, *arguments(("V", 16)))
    assert "where" in on_edges(outputs)


@pytest.mark.parametrize("widths", [(128, 16), (16, 128)])
@pytest.mark.parametrize(
    "layer",
    [
        gdsl.vertex(lambda v, x, W: sum(x[e.src] for e in v.in_edges) @ W),
        gdsl.vertex(lambda v, x, W: gdsl.mean(x[e.src] @ W for e in v.in_edges)),
    ],
)
def test_the_narrower_side_of_a_product_crosses_the_edges(layer, widths):
    outputs = optimised(layer, *arguments(("V", widths[0]), widths))
    assert [x.shape for x in having(outputs, REDUCE)] == [(16,)]


def test_degree_factors_leave_the_edges():
    graph, *arrays = arguments(("V", 20), (20, 7), (7,))
    outputs = optimised(layers.gcn, graph.with_self_loops(), *arrays)
    assert on_edges(outputs) == ["gather", "gather", "multiply"]
    assert max(x.size for x in having(outputs, ew.divide)) == 1


@pytest.mark.parametrize(
    "layer",
    [
        gdsl.vertex(lambda v, x: sum(x[e.src] * int(2 / v.in_degree) for e in v.in_edges)),
        gdsl.vertex(lambda v, x: sum(x[e.src] * v.out_degree for e in v.in_edges)),
        gdsl.vertex(
            lambda v, x: sum(x[e.src] * (1e-200 / v.in_degree * 1e-200) for e in v.in_edges)
        ),
        gdsl.vertex(lambda v, x: sum(x[e.src] * np.log(x[v] - x[v]) for e in v.in_edges)),
    ],
    ids=["truncated", "other degree", "underflow", "infinite"],
)
def test_a_factor_that_may_be_zero_or_infinite_stays_in_its_sum(layer):
    (result,) = optimised(layer, *arguments(("V", 3)))
    assert result.op is REDUCE


def test_softmax_and_its_sum_take_one_pass():
    outputs = optimised(layers.transformer, *arguments(*layers.CASES["transformer"]))
    assert any(isinstance(x.attrs["reducer"], reducers.SoftmaxSum) for x in having(outputs, REDUCE))
    assert [kernel.kind for kernel in fuse(outputs, "cpu").kernels] == ["advance"]


def test_independent_reductions_share_a_pass():
    plan = fuse(optimised(layers.pna, *arguments(*layers.CASES["pna"])), "cpu")
    assert [kernel.kind for kernel in plan.kernels].count("advance") == 1


def test_a_reduction_of_another_starts_a_new_kernel():
    @gdsl.vertex
    def deviation(v, x):
        centre = gdsl.mean(x[e.src] for e in v.in_edges)
        return sum(abs(x[e.src] - centre) for e in v.in_edges)

    plan = fuse(optimised(deviation, *arguments(("V", 3))), "cpu")
    assert [kernel.kind for kernel in plan.kernels] == ["advance", "advance"]


def test_a_row_is_never_compared_with_a_maximum_from_another_kernel(monkeypatch):
    """That kernel may have rounded the row differently, and then no element would win."""
    monkeypatch.setattr("gdsl.passes.fuse._MOST_NODES", 1)
    step = gdsl.grad(lambda a, b, c: np.sin((a * b + c).max(1)).sum())
    plan = fuse(optimised(step, *arguments(*[("V", 8)] * 3)[1:]), "cpu")
    compared = [
        arg in kernel.reads
        for kernel in plan.kernels
        for node in LoopNest(kernel).epilogue
        for arg in node.args
        if node.op is ew.equal and arg.op is rows.MAX
    ]
    assert compared == [False]


def test_sparse_features_stay_sparse_through_dropout_and_a_sum(rng):
    near = gdsl.vertex(lambda v, x: sum(x[e.src] for e in v.in_edges))
    model = gdsl.jit(lambda graph, W, x: near(graph, nn.dropout(x, 0.5, True)) @ W)
    x = scipy.sparse.csr_array(np.where(rng.random((12, 500)) < 0.1, 1.5, 0))
    outputs = optimised(model, *arguments((500, 4)), x)
    assert not having(outputs, DENSIFY)
    assert max(node.size for node in walk(outputs) if node.space) == 4


def test_work_on_constants_is_cut_out():
    graph, x, W, b = arguments(("V", 20), (20, 7), (7,))
    outputs = optimised(layers.gcn, graph.with_self_loops(), gdsl.constant(x), W, b)
    earlier, rest = stages.cut_fixed(outputs)
    assert having(earlier.values(), REDUCE) and not having(rest, REDUCE)


def test_buffers_share_memory_only_when_their_lives_do_not_overlap():
    @gdsl.jit
    def deep(graph, x, W):
        for _ in range(6):
            x = np.tanh(layers.sage(graph, x, W, W.T))
        return x.sum()

    plan = fuse(optimised(gdsl.grad(deep, 2), *arguments(("V", 9), (9, 9))), "cpu")
    arena = Arena(plan, plan.outputs)
    owners = {space: np.zeros(width, int) for space, width in arena.widths.items()}

    def bytes_of(x):
        return owners[x.space][arena.starts[x] : arena.starts[x] + row_bytes(x)]

    for kernel in plan.kernels:
        for x in arena.starts.keys() & kernel.writes:
            bytes_of(x)[:] = x.serial
        for x in arena.starts.keys() & [*kernel.reads, *kernel.writes]:
            assert (bytes_of(x) == x.serial).sum() == row_bytes(x)
    in_rows = sum(width for space, width in arena.widths.items() if space)
    assert in_rows < 0.7 * sum(row_bytes(x) for x in arena.starts if x.space)


def test_identities_and_constants_are_simplified():
    x = placeholder(Type(Space("V"), (3,), FLOAT32), "x")
    two = ew.add(constant(1, FLOAT32), 1)
    padded = rows.concat([ew.add(ew.negative(ew.negative(x)), 0), rows.filled(1, x.type)], 0)
    outputs = pipeline.optimise([ew.power(rows.slice_(padded, 0, 0, 3), two)])
    assert format_program(outputs).splitlines()[1:] == [
        "multiply: V[3] = multiply(x, x)",
        "return multiply",
    ]


def test_a_product_with_zero_is_kept_since_it_may_be_nan():
    product = ew.multiply(placeholder(Type(None, (), FLOAT32)), 0)
    assert pipeline.optimise([product]) == [product]


def test_a_rule_that_changes_nothing_does_not_hide_the_next():
    x = placeholder(Type(None, (), FLOAT32))
    rules = (lambda node: node, lambda node: x if node.op is ew.negative else None)
    assert rewrite([ew.negative(x)], *rules) == [x]


def test_a_variable_is_found_in_each_form_that_the_passes_left_it():
    x = placeholder(Type(None, (), FLOAT32))
    first = variable(x)
    second = first.with_args(ew.multiply(ew.add(x, x), 0.5))
    gradient = pipeline.gradients(ew.multiply(first, second), [first])
    assert evaluate(gradient, {x: np.array(3, FLOAT32)}, {}) == [6]


def test_a_fold_of_no_elements_is_its_identity():
    x = placeholder(Type(Space("V"), (0,), FLOAT32))
    folds = pipeline.optimise([op(x, axis=0) for op in (rows.SUM, rows.MAX, rows.MIN)])
    assert list(map(rows.uniform_value, folds)) == [0, -np.inf, np.inf]


def test_no_pass_recurses_on_the_depth_of_a_program():
    x = y = placeholder(Type(Space("V"), (2,), FLOAT32))
    for _ in range(2500):
        y = ew.tanh(ew.multiply(y, x))
    assert len(walk(pipeline.optimise([y]))) == 5001


def test_a_negative_power_keeps_its_gradient_finite():
    x = np.array([1e-10, 1e-3, 1e12], np.float32)
    np.testing.assert_allclose(
        gdsl.grad(lambda x: (x**-2).sum())(x), -2 / x.astype(float) ** 3, 1e-5
    )
