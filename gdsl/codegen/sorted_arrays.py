"""The edge arrays that a pass reads from a copy in its own order, and not through `order`."""

from __future__ import annotations

from gdsl.codegen.loops import EffectNest, LoopNest
from gdsl.ir.core import Node
from gdsl.ir.leaves import INPUT
from gdsl.ir.relations import is_graph_end
from gdsl.passes.memory import row_bytes

_WIDEST = 32  # bytes. A wider row wastes little of the cache lines that it is read in


def sorted_arrays(nest: LoopNest) -> list[Node]:
    """Narrow constant arrays of a graph's edges, for which sorting once serves every call."""
    index = nest.kernel.index
    if index is None or isinstance(nest, EffectNest) or not is_graph_end(index):
        return []
    inputs = (x for x in nest.edges if x.op is INPUT and x.attrs["port"].kind == "fixed")
    own = (x for x in inputs if x.space is index.space and not is_graph_end(x))
    return [x for x in own if 0 < row_bytes(x) <= _WIDEST]
