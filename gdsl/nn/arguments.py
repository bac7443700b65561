"""Checks of what layers are built from and called with."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError, ShapeError
from gdsl.frontend.api.primitives import floats
from gdsl.graph.graph import Graph

Channels = int | tuple[int, int]


def checked_size(name: str, size: Any, least: int = 1) -> int:
    if isinstance(size, bool) or not isinstance(size, int | np.integer):
        raise DataTypeError(f"`{name}` must be a whole number, but it is {size!r}.")
    if size < least:
        hint = " Sizes are not inferred from the first call." if size == -1 else ""
        raise DataError(f"`{name}` is {size}, but it must be at least {least}.{hint}")
    return int(size)


def checked_pair(in_channels: Channels) -> tuple[int, int]:
    """The widths of sources and destinations."""
    pair = in_channels if isinstance(in_channels, tuple | list) else (in_channels, in_channels)
    if len(pair) != 2:
        raise DataError(f"`in_channels` is {in_channels}, not a width or (sources, targets).")
    return checked_size("in_channels", pair[0]), checked_size("in_channels", pair[1])


def checked_choice(name: str, choice: Any, choices: Collection[Any]) -> Any:
    if choice not in list(choices):
        raise DataError(f"`{name}` is {choice!r}. Use one of {', '.join(map(repr, choices))}.")
    return choice


def checked_probability(name: str, p: float) -> float:
    if not 0 <= p <= 1:
        raise DataError(f"The probability `{name}` is {p}, but it must be from 0 to 1.")
    return p


def checked_function(name: str, function: Any) -> Any:
    is_torch = any(kind.__module__.startswith("torch.") for kind in type(function).__mro__)
    if not callable(function) or is_torch:
        raise DataTypeError(f"`{name}` must be a gdsl module or a function, not {type(function)}.")
    return function


def require_graph(graph: Any) -> None:
    if not isinstance(graph, Graph):
        raise DataTypeError(
            "A layer's first argument must be a `gdsl.Graph`: call it as `layer(graph, x)`. "
            "Make one with `gdsl.Graph.from_edge_index(edge_index, num_nodes)`."
        )


def require_one_kind(graph: Any, what: str) -> None:
    require_graph(graph)
    if isinstance(graph.num_nodes, tuple):
        raise DataError(f"{what} has no meaning on a bipartite graph. Use `SAGEConv` or `GATConv`.")


def _is_pair(x: Any) -> bool:
    # A list of rows has become an array by now, except on the "python" device.
    return isinstance(x, tuple) or (isinstance(x, list) and len(x) == 2 and hasattr(x[0], "shape"))


def features(graph: Any, x: Any, name: str = "x") -> Any:
    """For a layer that takes one matrix of features."""
    require_graph(graph)
    if _is_pair(x):
        raise DataTypeError(f"This layer takes one array as `{name}`, not (x_src, x_dst).")
    x = floats(x)
    if x.ndim != 2:
        raise ShapeError(f"`{name}` must be a matrix of rows, but it has shape {x.shape}.")
    return x


def both_ends(graph: Any, x: Any, needs_dst: bool = False) -> tuple[Any, Any]:
    """The features of the sources, and those of the destinations if there are any."""
    if not _is_pair(x):
        x = features(graph, x)
        if isinstance(graph.num_nodes, tuple):
            raise DataTypeError("On a bipartite graph, pass `(x_src, x_dst)` as `x`.")
        return x, x
    if len(x) != 2 or (needs_dst and x[1] is None):
        raise DataTypeError("This layer needs both arrays of `(x_src, x_dst)`.")
    return features(graph, x[0], "x_src"), None if x[1] is None else features(graph, x[1], "x_dst")


def _require_edge_rows(graph: Any, name: str, array: Any) -> None:
    if len(array) != graph.num_edges:
        raise DataError(
            f"`{name}` has {len(array)} rows, but the graph has {graph.num_edges} edges."
        )


def edge_weights(graph: Any, edge_weight: Any) -> Any:
    if edge_weight is None:
        return None
    w = floats(edge_weight)
    if w.ndim not in (1, 2) or w.shape[1:] not in ((), (1,)):
        raise ShapeError(f"`edge_weight` needs one number for each edge, but has shape {w.shape}.")
    _require_edge_rows(graph, "edge_weight", w)
    return w if w.ndim == 1 else w[:, 0]


def edge_features(graph: Any, edge_attr: Any, width: int | None, optional: bool = False) -> Any:
    """`edge_attr` as a matrix. `width` is None for a layer that was built to take none."""
    if edge_attr is None:
        if width is None or optional:
            return None
        raise DataTypeError(f"This layer needs `edge_attr`, of width {width}.")
    if width is None:
        raise DataTypeError("To pass `edge_attr`, build the layer with `edge_dim=` its width.")
    attr = floats(edge_attr)
    attr = attr[:, None] if attr.ndim == 1 else attr
    if attr.shape[1:] != (width,):
        raise ShapeError(f"`edge_attr` has shape {attr.shape}, but the layer takes width {width}.")
    _require_edge_rows(graph, "edge_attr", attr)
    return attr
