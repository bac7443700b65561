"""A data set as a folder of `.npy` files that open by memory map, listed in `gdsl.json`.

The edges are stored three times: in their own order (`src`, `dst`), by destination (`in_offsets`,
`in_src`, `in_edge`) and by source (`out_offsets`, `out_dst`, `out_edge`). So a process can read one
interval of vertices with its edges, and nothing else. `looped` lists the vertices that have a
self-loop. Folders without it are read whole.

A typed data set has such a folder for each type and each relation within its own.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from numpy.lib import format as npy

from gdsl.errors import DataError, Error, reporting_os_errors
from gdsl.graph.graph import End, Graph, other_end
from gdsl.graph.indexed import Adjacency, Damaged, EdgeFiles, IndexedGraph
from gdsl.graph.mapped import slabs
from gdsl.graph.stored import StoredGraph
from gdsl.graph.validation import MOST_IDS
from gdsl.io import typed
from gdsl.io.dataset import LABEL_TYPES, SPLITS, UNLABELLED, Dataset
from gdsl.io.formats.arrays import npy_header
from gdsl.io.sparse_parts import matrix_from
from gdsl.native.files import clear_drafts, replacing_folder
from gdsl.runtime.ranks import current_ranks

MANIFEST = "gdsl.json"
_FORMAT, _VERSION = "gdsl-dataset", 2
_TEXTS = ("name", "level", "label_type")
_NAMES = ("class_names", "feature_names", "edge_feature_names", "relation_names")
_IDS = ("ids", "graph_names")  # in NAME.json where they are text
_SIDES: dict[str, End] = {"in": "dst", "out": "src"}
_OTHERS = ("edge_attr", "edge_time", "is_target")
_INTEGERS = (*SPLITS, "edge_type", "node_offsets", "edge_offsets")


def write(data: Dataset, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
    """The folder appears whole or not at all."""
    folder = Path(os.path.expanduser(folder)).resolve()
    refuse_to_replace(folder, overwrite)
    with reporting_os_errors(f"write {folder}"), replacing_folder(folder) as draft:
        (_write_typed if data._is_typed else _write_files)(data, draft)


def refuse_to_replace(folder: Path, overwrite: bool) -> None:
    """It first clears up after a run that was killed, which may have moved the folder aside."""
    clear_drafts(Path(os.path.expanduser(folder)).resolve())
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not (folder / MANIFEST).is_file():
        raise DataError(f"{folder} exists, and is not a converted data set. Name a new folder.")
    if not overwrite:
        raise DataError(f"{folder} already holds a data set. To replace it, pass --overwrite.")
    own = {MANIFEST, *(f"{name}.json" for name in _IDS)}
    own |= {f"{name}.npy" for name in manifest(folder)["arrays"]}
    for file in folder.iterdir():
        if re.fullmatch(r"(type|relation)_\d+", file.name) and (file / MANIFEST).is_file():
            refuse_to_replace(file, overwrite)
        elif file.name not in own and not file.name.startswith("."):
            raise DataError(f"Replacing {folder} would lose {file.name}. Move that away first.")


def _write_typed(data: Dataset, folder: Path) -> None:
    vertices, relations, to_reverse = typed.parts(data)
    for kind, parts in (("type", vertices.values()), ("relation", relations.values())):
        for k, part in enumerate(parts):
            (folder / f"{kind}_{k}").mkdir()
            _write_files(part, folder / f"{kind}_{k}")
    facts = {"format": _FORMAT, "version": _VERSION, "types": list(vertices)}
    facts |= {"relations": list(relations), "reversed": [key in to_reverse for key in relations]}
    facts |= {"name": data.name, "schema": data.schema, "notes": data.notes, "arrays": {}}
    (folder / MANIFEST).write_text(json.dumps(facts, indent=1) + "\n")


def _write_files(data: Dataset, folder: Path) -> None:
    listed = {}
    for name, array in _arrays(data):
        if array.dtype == object:
            (folder / f"{name}.json").write_text(json.dumps(array.tolist()))
            continue
        array = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        with (folder / f"{name}.npy").open("wb") as file:  # `np.save` hides why a write failed
            npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
            offset = file.tell()
            file.write(array.data)
        listed[name] = {"dtype": array.dtype.str, "shape": array.shape, "offset": offset}
    facts = {"format": _FORMAT, "version": _VERSION}
    facts |= {name: getattr(data.graph, name) for name in ("num_nodes", "num_edges")}
    fields = ("num_features", "num_classes", *_TEXTS, *_NAMES, "schema", "notes")
    facts |= {name: getattr(data, name) for name in fields}
    facts["text"] = [name for name in _IDS if (folder / f"{name}.json").exists()]
    (folder / MANIFEST).write_text(json.dumps(facts | {"arrays": listed}, indent=1) + "\n")


def _arrays(data: Dataset) -> Iterator[tuple[str, np.ndarray]]:
    graph = data.graph
    for side, end in _SIDES.items():
        grouping = graph._grouping(end)
        yield end, graph._ids[end]
        yield f"{side}_offsets", grouping.start
        yield f"{side}_{other_end(end)}", grouping.neighbours[: graph.num_edges]
        yield f"{side}_edge", grouping.order[: graph.num_edges]
    src, dst = graph._ids["src"], graph._ids["dst"]
    yield "looped", src[:0] if graph._bipartite else np.unique(src[src == dst])
    if scipy.sparse.issparse(data.x):
        x = data.x.tocsr()
        yield "x_indptr", x.indptr.astype(np.int64)
        yield "x_indices", x.indices.astype(np.int32)
        yield "x_data", x.data
    elif data.x is not None:
        yield "x", np.asarray(data.x)
    for name in ("y", *_OTHERS, *_IDS, *_INTEGERS):
        if (values := getattr(data, name)) is not None:
            array = np.asarray(values)
            if name in SPLITS:
                array = np.flatnonzero(array) if array.dtype == bool else np.sort(array)
            yield name, array.astype(np.int64) if name in _INTEGERS else array


def manifest(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """What `gdsl.json` says, once every array that it lists is seen to have its size."""
    path = Path(folder, MANIFEST)
    try:
        facts = json.loads(path.read_bytes())
        if facts["format"] != _FORMAT:
            raise DataError(f"{path} does not describe a converted data set.")
        if facts["version"] not in (1, _VERSION):
            raise DataError(f"{path} has version {facts['version']}, which needs a newer gdsl.")
        for name, entry in facts["arrays"].items():
            if not name.isidentifier() or not re.fullmatch(r"[<|][fiub]\d+", entry["dtype"]):
                raise ValueError(f"it lists {name!r} as {entry['dtype']}")
            dtype = np.dtype(entry["dtype"])
            size = entry["offset"] + dtype.itemsize * int(np.prod(entry["shape"], dtype=object))
            if (found := (file := path.with_name(f"{name}.npy")).stat().st_size) != size:
                raise DataError(f"{file} is damaged: it has {found:,} bytes, not {size:,}.")
    except DataError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(folder, error) from None
    return facts


def read(folder: str | os.PathLike[str]) -> Dataset:
    facts = manifest(folder)
    try:
        return (_opened_typed if "types" in facts else _opened)(Path(folder), facts)
    except (Error, OSError, ValueError, KeyError, TypeError, IndexError, RecursionError) as error:
        raise _damaged(folder, error) from None


def _damaged(folder: Any, error: Exception) -> DataError:
    if isinstance(error, Damaged):
        return error
    reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
    return DataError(f"{folder} is damaged ({reason}). Convert the data set again.")


def _opened_typed(folder: Path, facts: dict[str, Any]) -> Dataset:
    def part(name: str) -> Dataset:
        return _opened(folder / name, manifest(folder / name))

    keys: list[Any] = [tuple(_texts("a relation", key)) for key in facts["relations"]]
    vertices = {name: part(f"type_{k}") for k, name in enumerate(_texts("types", facts["types"]))}
    relations = {key: part(f"relation_{k}") for k, key in enumerate(keys)}
    if not keys or {kind for key in keys for kind in key[::2]} != vertices.keys():
        raise ValueError("its relations do not join its types")
    to_reverse = [key for key, has in zip(keys, facts["reversed"], strict=True) if has]
    data = typed.joined(vertices, relations, to_reverse)
    (data.name,), data.format = _texts("name", [facts["name"]]), "converted"
    data.schema, data.notes = {**facts["schema"]}, _texts("notes", facts["notes"])
    return data


def _opened(folder: Path, facts: dict[str, Any]) -> Dataset:
    arrays: dict[str, Any] = {}
    for name, entry in facts["arrays"].items():
        with (path := folder / f"{name}.npy").open("rb") as file:
            shape, order, dtype = npy_header(file, path.name)
            found = {"dtype": dtype.str, "shape": list(shape), "offset": file.tell()}
        if order != "C" or any(entry[key] != value for key, value in found.items()):
            raise ValueError(f"{path.name} is not the array that {MANIFEST} lists")
        arrays[name] = np.memmap(path, dtype, "r", entry["offset"], shape)
    for name in set(facts["text"]) & set(_IDS):
        texts = json.loads((folder / f"{name}.json").read_bytes())
        arrays[name] = np.array(_texts(f"{name}.json", texts), object)
    graph = _graph(folder, arrays, facts["num_nodes"])
    fields: dict[str, Any] = {
        name: arrays.get(name) for name in ("x", "y", *_OTHERS, *_IDS, *_INTEGERS)
    }
    fields |= {name: _texts(name, [facts[name]])[0] for name in _TEXTS}
    fields |= {name: tuple(_texts(name, facts[name])) for name in _NAMES}
    fields |= {"schema": {**facts["schema"]}, "notes": _texts("notes", facts["notes"])}
    data = Dataset(graph, format="converted", **fields)
    if "x_indptr" in arrays:
        parts = arrays["x_data"], arrays["x_indices"], arrays["x_indptr"]
        data.x = matrix_from("csr", (graph.num_src, facts["num_features"]), *parts)
    _check(data, arrays)
    for name in ("num_edges", "num_features", "num_classes"):
        if getattr(graph if name == "num_edges" else data, name) != facts[name]:
            raise ValueError(f"its arrays do not have the {name} that {MANIFEST} gives")
    return data


def _graph(folder: Path, arrays: dict[str, Any], num_nodes: Any) -> Graph:
    """On a ring, an edge is checked by the ranks that read it."""
    if current_ranks.get().size == 1 or "looped" not in arrays:
        return StoredGraph(arrays["src"], arrays["dst"], num_nodes)
    ids = {end: np.asarray(arrays[end]) for end in _SIDES.values()}
    by = {
        end: Adjacency(*(arrays[f"{side}_{part}"] for part in ("offsets", other_end(end), "edge")))
        for side, end in _SIDES.items()
    }
    return IndexedGraph(EdgeFiles(str(folder), ids, by, num_nodes), arrays["looped"])


def _texts(name: str, values: Any) -> list[str]:
    if type(values) is not list or not set(map(type, values)) <= {str}:
        raise ValueError(f"{name} is not text")
    return values


def _check(data: Dataset, arrays: dict[str, Any]) -> None:
    vertices, edges = data.graph.num_src, data.graph.num_edges
    members = {"node": vertices, "edge": edges, "graph": data.num_graphs}[data.level]
    lengths = {"x": vertices, "ids": vertices, "y": members, "graph_names": data.num_graphs}
    lengths |= {"edge_attr": edges, "edge_type": edges, "edge_offsets": data.num_graphs + 1}
    lengths |= {"edge_time": edges, "is_target": vertices}
    lengths |= {"out_offsets": vertices + 1, "in_offsets": data.graph.num_dst + 1}
    for name, length in lengths.items():
        if name in arrays and len(arrays[name]) != length:
            raise ValueError(f"{name} has {len(arrays[name])} rows, not {length}")
    for name in SPLITS:
        if name in arrays:
            _check_range(name, arrays[name], 0, members)
    for name, total in (("node_offsets", vertices), ("edge_offsets", edges)):
        offsets = arrays.get(name, np.array([0, total]))
        if offsets[0] != 0 or offsets[-1] != total or (np.diff(offsets) < 0).any():
            raise ValueError(f"{name} does not rise from 0 to {total}")
    if data.label_type not in LABEL_TYPES:
        raise ValueError(f"its labels are {data.label_type!r}")
    if data.y is not None and data.label_type == "classes":
        _check_range("y", data.y, UNLABELLED, len(data.class_names) or MOST_IDS)
    if data.edge_type is not None:
        _check_range("edge_type", data.edge_type, 0, len(data.relation_names) or MOST_IDS)


def _check_range(name: str, array: np.ndarray, low: int, bound: int) -> None:
    for _, slab in slabs(array):
        if slab.size and not low <= slab.min() <= slab.max() < bound:
            raise ValueError(f"{name} holds a number that is not from {low} to {bound - 1}")
