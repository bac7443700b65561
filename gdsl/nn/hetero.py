"""`HeteroConv`: one layer for each relation of a heterogeneous graph."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.frontend.api.functions import jit
from gdsl.io.dataset import Relation
from gdsl.nn.arguments import checked_choice, checked_function
from gdsl.nn.module import Module


class HeteroConv(Module):
    """Runs `convs[relation]` on each relation's graph, and joins the results by target type."""

    def __init__(self, convs: Mapping[Relation, Any], aggr: str | None = "sum") -> None:
        if not isinstance(convs, Mapping):
            raise DataTypeError(f"`convs` is a {type(convs).__name__}, not a dict by relation.")
        for relation, conv in convs.items():
            if not isinstance(relation, tuple) or len(relation) != 3:
                raise DataError(f"{relation!r} is no relation: (source type, name, target type).")
            checked_function(f"convs[{relation!r}]", conv)
            if relation[0] != relation[2] and getattr(conv, "add_self_loops", False):
                raise DataError(
                    f"{relation!r} joins two types, so its layer needs `add_self_loops=False`."
                )
        if unreached := {relation[0] for relation in convs} - {relation[2] for relation in convs}:
            warnings.warn(
                f"No relation leads to {', '.join(sorted(map(repr, unreached)))}, so the result "
                "has no rows for it.",
                stacklevel=2,
            )
        self.convs = dict(convs)
        self.aggr = checked_choice("aggr", aggr, ("sum", "mean", "min", "max", "cat", None))

    @jit
    def forward(self, graphs: Any, x: Any, *more: Any, **named: Any) -> dict[str, Any]:
        """Every argument is a dict, by relation or by type. `NAME_dict` reaches a layer as NAME."""
        if not all(isinstance(given, dict) for given in (graphs, x, *more, *named.values())):
            raise DataTypeError("Call a `HeteroConv` with dicts, as `layer(graphs, x)`.")
        if not all(isinstance(relation, tuple) for relation in graphs):
            raise DataTypeError("The graphs come first, by relation: `layer(graphs, x)`.")
        for name in named:
            if not name.endswith("_dict"):
                raise DataTypeError(f"`HeteroConv` takes `{name}` as `{name}_dict`.")
        results: dict[str, list[Any]] = {}
        for relation, conv in self.convs.items():
            if relation not in graphs:
                continue
            if _part(x, relation) is None:
                raise DataError(f"`x` has no rows for either type of {relation!r}.")
            args = [_part(given, relation) for given in (x, *more)]
            parts = {name[: -len("_dict")]: _part(given, relation) for name, given in named.items()}
            rows = conv(
                graphs[relation],
                *[part for part in args if part is not None],
                **{name: part for name, part in parts.items() if part is not None},
            )
            results[relation[2]] = [*results.get(relation[2], []), rows]
        return {target: _joined(rows, self.aggr) for target, rows in results.items()}


def _part(given: dict[Any, Any], relation: Relation) -> Any:
    source, _, target = relation
    if relation in given:
        return given[relation]
    if source == target:
        return given.get(source)
    return (given.get(source), given.get(target)) if source in given or target in given else None


def _joined(rows: list[Any], aggr: str | None) -> Any:
    if aggr is None:
        return np.stack(rows, 1)
    if aggr == "cat":
        return np.concatenate(rows, -1)
    total = rows[0]
    for other in rows[1:]:
        if other.shape[1:] != total.shape[1:]:
            raise DataError(
                f"Two relations give one type rows of shapes {total.shape[1:]} and "
                f"{other.shape[1:]}. Make them alike, or pass `aggr='cat'`."
            )
        if aggr in ("sum", "mean"):
            total = total + other
        else:  # at a tie the first relation gets the gradient, as in PyG
            beyond = other > total if aggr == "max" else other < total
            total = np.where(beyond | (other != other), other, total)
    return total / len(rows) if aggr == "mean" else total
