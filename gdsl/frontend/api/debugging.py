"""Debug mode: compare each new trace with a plain Python run, and find the origin of a NaN."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.errors import DebugError
from gdsl.frontend.api import tracing
from gdsl.frontend.arrays.context import setting
from gdsl.frontend.arrays.numbers import example_of
from gdsl.frontend.arrays.trace import Trace
from gdsl.frontend.arrays.tracer import Tracer
from gdsl.frontend.program import compiled, trees
from gdsl.graph.graph import Graph
from gdsl.ir import elementwise as ew
from gdsl.ir.core import Node, Space
from gdsl.ir.leaves import CONSTANT, INPUT
from gdsl.ir.printer import label
from gdsl.ir.relations import GATHER, REDUCE
from gdsl.native import host
from gdsl.runtime.binding import Binding, Formulas
from gdsl.runtime.devices import RunOptions
from gdsl.runtime.devices import device as on_device

_TINY_VERTICES, _TINY_EDGES = 7, 16

_on: contextvars.ContextVar[bool | None] = contextvars.ContextVar("debug", default=None)


def debug(on: bool = True) -> contextlib.AbstractContextManager[None]:
    """In the block, compiled functions check themselves, at the cost of much time and memory.

    Each new trace of a layer is compared with the literal run on a tiny graph, and a result that is
    NaN or infinite raises, with the line where it began. `GDSL_DEBUG=1` does the same everywhere.
    """
    return setting(_on, on)


def is_on() -> bool:
    chosen = _on.get()
    return host.setting("GDSL_DEBUG") not in (None, "", "0") if chosen is None else chosen


def run(function: Any, args: Sequence[Any], keywords: dict[str, Any], options: RunOptions) -> Any:
    with debug(False):
        key = "debug", function.key
        call = tracing.find(function, key, args, keywords, options, inspect=_compare_layers)
        call.compiled.draw_keys(call.binding, advance=False)
        call.compiled.check_arguments(call.binding)
        _require_finite(call.compiled.outputs, call.binding)
        return call.run()


def _compare_layers(trace: Trace, call: compiled.Call) -> None:
    arrays = {port: trace.recorder.value(source) for port, source in trace.sources.items()}
    binding = Binding(arrays, dict(call.binding.sizes), {})
    call.compiled.draw_keys(binding, advance=False)
    call.compiled.check_arguments(binding)
    for layer, traced in trace.layer_calls:
        _compare_layer(layer, traced, binding)


def _compare_layer(layer: Any, traced: Any, binding: Binding) -> None:
    """On the first rows of the real arrays, joined by random edges."""
    graph, random = traced.graph, np.random.default_rng(0)
    limits: dict[Space, int] = {space.root: _TINY_VERTICES for space in graph.vertices.values()}
    limits[graph.edges.root] = _TINY_EDGES
    counts = {
        space: binding.sizes[space] if space.fixed is not None else min(limit, binding.sizes[space])
        for space, limit in limits.items()
    }
    ends = [counts[graph.vertices[end].root] for end in ("src", "dst")]
    edges = counts[graph.edges.root]
    if edges > 100 * _TINY_EDGES or max(ends) > 1000 * _TINY_VERTICES or 0 in ends:
        return  # the layer depends on the graph's size, which is too great for plain Python
    ids = [random.integers(0, count, edges) for count in ends]
    tiny = Graph(ids[0], ids[1], (ends[0], ends[1]) if graph.bipartite else ends[0])

    def concrete(value: Any) -> Any:
        if not isinstance(value, Tracer):
            return example_of(value)
        (array,) = Formulas([value.node])(binding)
        return array[: counts[value.rows]] if value.rows in counts else array

    args, keywords = trees.mapped(concrete, (tuple(traced.args), traced.keywords))
    ours = layer(*traced.before, tiny, *args, **keywords)
    with on_device("python"):
        literal = layer(*traced.before, tiny, *args, **keywords)
    for a, b in zip(trees.leaves(ours), trees.leaves(literal)):
        scale = np.abs(b[np.isfinite(b)].astype(float)).max(initial=0)
        if not (close := np.isclose(a, b, rtol=1e-3, atol=1e-4 * scale, equal_nan=True)).all():
            row = int(np.argwhere(~close)[0][0])
            raise DebugError(
                f"`{layer.__name__}` differs from the literal run on a tiny graph. For "
                f"{layer.kind} {row} it gives {a[row]}, and plain Python gives {b[row]}.\n"
                f"The edges run from {ids[0].tolist()} to {ids[1].tolist()}."
            )


def _require_finite(outputs: Sequence[Node], binding: Binding) -> None:
    values: dict[Node, np.ndarray] = {}

    def keep(node: Node, value: np.ndarray, arguments: list[np.ndarray]) -> None:
        values.update(zip((node, *node.args), (value, *arguments)))

    for node, result in zip(outputs, Formulas(outputs)(binding, keep)):
        if node.is_float and not np.isfinite(result).all():
            values.setdefault(node, result if node.space else result[None])
            raise _first_cause(node, values)


def _bad_rows(value: np.ndarray) -> np.ndarray:
    return ~np.isfinite(value).reshape(len(value), -1).all(axis=1)


def _first_cause(node: Node, values: dict[Node, np.ndarray]) -> DebugError:
    """Follow one bad row back. What a branch or a filter left out is not to blame."""
    row, line = int(_bad_rows(values[node]).argmax()), node.line
    while cause := _bad_argument(node, row, values):
        line = node.line or line
        node, row = cause
    bad = values[node][row]
    kind = "NaN" if np.isnan(bad).any() else "an infinity"
    place = f", in row {row}" if node.space else ""
    if node.op is INPUT:
        return DebugError(f"`{node.name}` holds {kind}{place}. It is first used here:\n{line}")
    source = "a constant" if node.op is CONSTANT else f"`{node.op.name}`"
    named = f" for `{label(node)}`" if node.name else ""
    where = line if node.op is CONSTANT else node.line or line
    return DebugError(
        f"The first value that is not finite: {source} gives {kind}{named}{place}.\n{where}"
    )


def _bad_argument(node: Node, row: int, values: dict[Node, np.ndarray]) -> tuple[Node, int] | None:
    def at(arg: Node) -> np.ndarray:
        return values[arg][row if arg.space else 0]

    for position, arg in enumerate(node.args):
        if not arg.is_float:
            continue
        if node.op is GATHER:
            rows = at(node.args[1])[None]
        elif node.op is REDUCE and arg.space:
            rows = np.flatnonzero((values[node.args[0]] == row) & values[node.args[1]])
            rows = rows if position < 2 + node.attrs["reducer"].arity else np.array([row])
        elif node.op.rowwise or arg.space is node.space:
            rows = np.array([row if arg.space else 0])
        else:
            rows = np.arange(len(values[arg]))
        bad = ~np.isfinite(values[arg][rows])
        if isinstance(node.op, ew.Elementwise):
            bad = bad & ~np.isfinite(at(node))
            bad = bad & (at(node.args[0]) == (position == 1)) if node.op is ew.where else bad
        hits = rows[bad.reshape(len(rows), bad.size // max(len(rows), 1)).any(axis=1)]
        if len(hits):
            return arg, int(hits[0])
    return None
