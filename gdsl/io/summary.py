"""The statistics of a data set that `gdsl info` prints."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from gdsl.graph.subsets import distinct
from gdsl.io import typed
from gdsl.io.dataset import SPLITS, Dataset

_SHOWN = 12


def facts(data: Dataset) -> dict[str, Any]:
    if data._is_typed:
        return _typed_facts(data)
    graph = data.graph
    degrees = {"in_degree": graph._degree("dst"), "out_degree": graph._degree("src")}
    found: dict[str, Any] = {"name": data.name, "format": data.format}
    found |= {"num_nodes": graph.num_nodes, "num_edges": graph.num_edges}
    found |= {"num_graphs": data.num_graphs} | _structure(data)
    found |= {name: _spread(degree) for name, degree in degrees.items()}
    found |= {
        "ids": "text" if data.ids is not None and data.ids.dtype == object else "integers",
        "num_features": data.num_features,
        "sparse_features": scipy.sparse.issparse(data.x),
        "feature_names": list(data.feature_names),
        "num_edge_features": 0
        if data.edge_attr is None
        else int(np.prod(data.edge_attr.shape[1:])),
        "edge_feature_names": list(data.edge_feature_names),
        "num_relations": len(data.relation_names),
        "level": data.level,
    }
    return found | _labels(data) | {"split": _split(data), "notes": data.notes}


def _split(data: Dataset) -> dict[str, int] | None:
    return {name: len(part) for name in SPLITS if (part := getattr(data, name)) is not None} or None


def _typed_facts(data: Dataset) -> dict[str, Any]:
    """The counts leave out the reverses."""
    vertices, relations, _ = typed.parts(data)
    found: dict[str, Any] = {"name": data.name, "format": data.format}
    found["num_nodes"] = sum(len(part.ids) for part in vertices.values())
    found["num_edges"] = sum(part.graph.num_edges for part in relations.values())
    found["types"] = {
        name: {"num_nodes": len(part.ids), "num_features": part.num_features}
        | {"feature_names": list(part.feature_names)}
        for name, part in vertices.items()
    }
    found["relations"] = [
        {"source": source, "name": name, "target": target, "num_edges": part.graph.num_edges}
        | {"edge_feature_names": list(part.edge_feature_names), "timed": part.edge_time is not None}
        for (source, name, target), part in relations.items()
    ]
    found |= {"target_type": data.target_type, "level": data.level}
    return found | _labels(data) | {"split": _split(data), "notes": data.notes}


def _structure(data: Dataset) -> dict[str, Any]:
    graph = data.graph
    src, dst = graph.src, graph.dst
    pairs = distinct(src * graph.num_dst + dst)
    found: dict[str, Any] = {"duplicate_edges": len(src) - len(pairs)}
    if isinstance(graph.num_nodes, tuple):
        return found | dict.fromkeys(
            ("self_loops", "undirected_pairs", "symmetric", "isolated_nodes")
        )
    low, high = np.minimum(src, dst)[src != dst], np.maximum(src, dst)[src != dst]
    unordered = len(distinct(low * graph.num_dst + high))
    loops = np.count_nonzero(pairs % (graph.num_dst + 1) == 0)
    return found | {
        "self_loops": len(src) - len(low),
        "undirected_pairs": unordered,
        "symmetric": bool(len(pairs) - loops == 2 * unordered),
        "isolated_nodes": int(np.count_nonzero(graph._degree("src") + graph._degree("dst") == 0)),
    }


def _spread(degree: np.ndarray) -> dict[str, float]:
    degree = degree if len(degree) else np.zeros(1, int)
    middle = {"median": float(np.median(degree)), "mean": float(degree.mean())}
    return {"min": int(degree.min())} | middle | {"max": int(degree.max())}


def _labels(data: Dataset) -> dict[str, Any]:
    if data.y is None:
        return {
            "label_type": None,
            "num_classes": 0,
            "num_labelled": 0,
            "classes": {},
            "targets": [],
        }
    names = list(data.class_names or map(str, range(data.num_classes)))
    counts: Any = ()
    if data.label_type == "classes":
        counts = np.bincount(data.y[data.labelled].ravel(), minlength=len(names))
    elif data.label_type == "multilabel":
        counts = (data.y == 1).sum(0)
    return {
        "label_type": data.label_type,
        "num_classes": len(counts),
        "num_labelled": int(data.labelled.sum()),
        "classes": dict(zip(names, map(int, counts))),
        "targets": names if data.label_type == "regression" else [],
    }


def _some(items: Any) -> str:
    items = list(items)
    return f": {', '.join(items[:_SHOWN])}{', ...' * (len(items) > _SHOWN)}" if items else ""


def _typed_rows(found: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [("format", found["format"])]
    for name, each in found["types"].items():
        sizes = "{num_nodes:,} vertices, {num_features:,} features".format(**each)
        rows.append(("type", f"{name}, {sizes}{_some(each['feature_names'])}"))
    for each in found["relations"]:
        names = each["edge_feature_names"]
        edges = "{source} -{name}-> {target}, {num_edges:,} edges".format(**each)
        edges += f"{' with times' * each['timed']}, {len(names):,} features{_some(names)}"
        rows.append(("relation", edges))
    return rows


def _graph_rows(found: dict[str, Any]) -> list[tuple[str, str]]:
    rows = {"format": found["format"]}
    if found["num_graphs"] != 1:
        rows["graphs"] = f"{found['num_graphs']:,}"
    rows["edges"] = f"{found['num_edges']:,} ({found['duplicate_edges']:,} duplicates"
    if found["symmetric"] is None:
        vertices = "{:,} sources and {:,} targets".format(*found["num_nodes"])
        rows["edges"] += ")"
    else:
        vertices = f"{found['num_nodes']:,} ({found['isolated_nodes']:,} isolated)"
        rows["edges"] += f", {found['self_loops']:,} self-loops), " + (
            "each in both directions" if found["symmetric"] else "directed"
        )
    rows = {"format": rows.pop("format"), "vertices": f"{vertices}, ids are {found['ids']}"} | rows
    for end in ("in", "out"):
        spread = "{min:,} to {max:,}, median {median:g}, mean {mean:.2f}"
        rows[f"{end}-degree"] = spread.format(**found[f"{end}_degree"])
    rows["features"] = f"{found['num_features']:,}{' (sparse)' * found['sparse_features']}"
    rows["features"] += _some(found["feature_names"])
    if found["num_edge_features"]:
        rows["edge features"] = (
            f"{found['num_edge_features']:,}{_some(found['edge_feature_names'])}"
        )
    if found["num_relations"]:
        rows["relations"] = f"{found['num_relations']:,}"
    return list(rows.items())


def as_text(found: dict[str, Any]) -> str:
    top, rows = (_typed_rows if "types" in found else _graph_rows)(found), {}
    if found["label_type"]:
        members = "graphs" if found["level"] == "graph" else "vertices"
        members += f" of type {found['target_type']}" if "types" in found else ""
        rows["labels"] = f"{found['label_type']}, on {found['num_labelled']:,} {members}"
        rows["labels"] += _some(found["targets"])
    if classes := found["classes"]:
        rows["classes"] = f"{len(classes):,}" + _some(f"{k} ({n:,})" for k, n in classes.items())
    if found["split"]:
        rows["split"] = ", ".join(f"{size:,} {name}" for name, size in found["split"].items())
    lines = [found["name"], *(f"  {name:<14}{value}" for name, value in (*top, *rows.items()))]
    if found["notes"]:
        lines += ["How it was read", *(f"  {note}" for note in found["notes"])]
    return "\n".join(lines)
