"""Programs that are built with no interpreter, as another frontend builds them."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

from gdsl.errors import DataError
from gdsl.frontend.program.builder import ProgramBuilder
from gdsl.frontend.program.compiled import Compiled
from gdsl.frontend.program.graphs import GraphInput
from gdsl.ir import elementwise as ew
from gdsl.ir.core import GRAPHS, Space, Type, walk
from gdsl.ir.leaves import Relation, placeholder
from gdsl.ir.products import linear
from gdsl.ir.reducers import SUM
from gdsl.ir.relations import gather, reduce
from gdsl.passes.pipeline import optimise
from gdsl.runtime.devices import RunOptions


def arguments(vertices, edges):
    random = np.random.default_rng(edges)
    return *random.integers(0, vertices, (2, edges)), random.random((vertices, 8)), np.eye(8, 5)


def test_a_program_is_built_and_called_without_the_interpreter():
    builder = ProgramBuilder(**dict(zip(["src", "dst", "x", "w"], arguments(6, 20))))
    x, w = builder.array("x", "x"), builder.whole(builder.array("w", "w"))
    graph = GraphInput.of_ids(builder, "edges", src=("src", x.space), dst=("dst", x.space))
    messages = linear(gather(x, graph.ends["src"]), w)
    compiled = Compiled(builder, reduce(SUM, messages, graph.ends["dst"], x.space))

    src, dst, x, w = arguments(40, 300)  # other sizes than it was built from
    adjacency = scipy.sparse.coo_array((np.ones(300), (dst, src)), (40, 40))
    for device in ("cpu", "python"):
        found = compiled.fit(RunOptions(device), src, dst, x, w).run()
        np.testing.assert_allclose(found, adjacency @ x @ w)
    assert compiled.fit(RunOptions(), src, dst, x[:, :4], w) == "x"
    src[0] = 40
    assert DataError.__name__ in compiled.fit(RunOptions(), src, dst, x, w)


def test_building_a_program_loads_no_other_part_of_the_frontend():
    script = """import sys
import gdsl.frontend.program.compiled, gdsl.frontend.program.graphs
print(*(name for name in sys.modules if name.count(".") == 3 and ".frontend." in name))"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name.split(".")[2] for name in loaded} == {"program"}


@pytest.mark.parametrize("fine", ["vertices", "edges", "pairs"])
def test_work_moves_to_the_coarsest_space_that_it_reads(fine):
    graphs, vertices, edges, pairs = Space("G", fineness=GRAPHS), *map(Space, "VET")
    steps = {
        "vertices": Relation(vertices, {"graph": graphs}),
        "edges": Relation(edges, {"dst": vertices, "src": vertices}),
        "pairs": Relation(pairs, {"first": edges, "second": edges}),
    }
    x = placeholder(Type(graphs, (4,), np.dtype("f4")))
    for name, relation in steps.items():
        x = gather(x, relation.indices[0])
        if name == fine:
            break
    assert [node.space for node in walk(optimise([ew.exp(x)])) if node.op is ew.exp] == [graphs]
