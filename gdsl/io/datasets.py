"""`load_dataset`: from a name, a path or another library's graph to a `Dataset`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gdsl.contexts import setting
from gdsl.errors import DataError, DeviceError
from gdsl.io import converted, downloads, sources, splits
from gdsl.io.dataset import Dataset
from gdsl.io.formats import folders, objects, planetoid
from gdsl.io.joining import Join
from gdsl.io.options import SCHEMA_VERSION, Options, flag
from gdsl.io.reshaping import make_undirected


def load_dataset(name_or_path: Any, **options: Any) -> Dataset:
    """Load a file, folder or archive, a named set such as "cora", or a NetworkX or PyG graph.

    `features=` and `labels=` name tables, which are joined to the graph by id. The other options
    are those of `gdsl info`, as keywords; see docs/data.md. `.notes` says how the files were read.

    For several relations, give a dict of files by their names. For several types of vertex, give
    `features=` or `labels=` a dict by type, or pass `src_type=`, `dst_type=` or `auto=True`.

    A name is looked for under `GDSL_DATA`, and otherwise downloaded once into the cache.
    """
    checked = Options.from_keywords(options)
    guesses: list[str] = []
    try:
        with setting(sources.warn, guesses.append):
            data = _read(name_or_path, checked)
    except OSError as error:
        raise DataError(f"Cannot read {name_or_path}: {error}.") from None
    except MemoryError:
        raise DeviceError(f"Out of memory while reading {name_or_path}.") from None
    data.notes += [f"Warning: {guess}" for guess in dict.fromkeys(guesses)]
    checked.refuse_unfound()
    _refuse_unmet(data, checked)
    if not data._is_typed:  # whose parts are settled as they are read
        if checked.undirected:
            make_undirected(data)
        splits.settle(data, checked)
    if data.y is None and splits.names_files(checked.split):
        raise DataError("The files of --split list labelled rows, but there are no labels.")
    if checked.auto and data.format != "converted":
        data.schema["auto"] = True
    data.schema.setdefault("version", 1 if checked.has_old_schema else SCHEMA_VERSION)
    return data


def _refuse_unmet(data: Dataset, options: Options) -> None:
    """An option that the format has no use for must not pass in silence."""
    if not data._is_typed and (options.names_types or "types" in options.schema):
        raise DataError(f"{data.name} is in the {data.format} format, which has no vertex types.")
    is_timed = bool(data.edge_time) if data._is_typed else data.edge_time is not None
    if options.time_column is not None and not is_timed:
        raise DataError(f"{data.name} has no column {options.time_column!r} for --time-column.")


def local_folder(name: str) -> Path | None:
    """Where under `GDSL_DATA` the set of that name lies, if it does."""
    if not (given := os.environ.get("GDSL_DATA")):
        return None
    root = Path(os.path.expanduser(given))
    # `Cora/raw` is where PyG keeps the same files.
    inner = [path for path in root.glob("*") if path.name.lower() in ("planetoid", name)]
    folders = [root, *sorted(inner), *(path / "raw" for path in sorted(inner))]
    return next((folder for folder in folders if name in planetoid.names_in(folder)), None)


def _read(given: Any, options: Options) -> Dataset:
    if _are_relations(given):
        return folders.read_relations(given if isinstance(given, Mapping) else list(given), options)
    if not isinstance(given, str | os.PathLike) or given == "":
        data = objects.read(given, options)
    elif isinstance(given, str) and (name := given.lower()) in downloads.CHECKSUMS:
        data = planetoid.read(local_folder(name) or downloads.fetch(name), name)
    elif ((path := Path(os.path.expanduser(given))) / converted.MANIFEST).is_file():
        data = converted.read(path)
        _refuse_other_schema(data, options)
        if data._is_typed:
            return data
    elif found := _planetoid_at(path):
        data = planetoid.read(*found)
    elif path.exists() or sources.archive_above(path):
        return folders.read_path(path, options)
    else:
        raise DataError(
            f"There is no data set, file or folder {str(path)!r}. "
            f"The named sets are {', '.join(downloads.CHECKSUMS)}."
        )
    return Join(data, options).with_tables()


def _are_relations(given: Any) -> bool:
    if not isinstance(given, Mapping | list | tuple) or not given:
        return False
    paths = given.values() if isinstance(given, Mapping) else given
    are_named = not isinstance(given, Mapping) or all(isinstance(k, str) and k for k in given)
    return are_named and all(isinstance(path, str | os.PathLike) for path in paths)


def _planetoid_at(path: Path) -> tuple[Path, str] | None:
    """Where a folder holds several sets, the path adds the name: `folder/cora`."""
    if path.is_dir():
        folder = path if planetoid.names_in(path) else path / "raw"
        names = planetoid.names_in(folder)
        if len(names) > 1:
            raise DataError(f"{folder} holds {', '.join(names)}. Pick one: {folder / names[0]}")
        return (folder, names[0]) if names else None
    name = planetoid.name_of(path) or path.name.removeprefix("ind.")
    return (path.parent, name) if name in planetoid.names_in(path.parent) else None


def _refuse_other_schema(data: Dataset, options: Options) -> None:
    """A converted folder is already encoded, so it can only be checked against a schema."""
    if data._is_typed:
        for name in ("features", "labels", "split", "undirected", "src_type", "dst_type"):
            if getattr(options, name):
                raise DataError(f"{data.name} was converted with types, so {flag(name)} is fixed.")
    if options.schema and _encoding_of_types(data.schema) != _encoding_of_types(options.schema):
        raise DataError(
            f"{data.name} was converted with other types or features than the first data set had. "
            "Read it from its own files instead."
        )
    for part, replaced in (("features", options.features), ("labels", options.labels)):
        own, wanted = data.schema.get(part), options.schema.get(part)
        if own and wanted and own != wanted and replaced is None:
            raise DataError(
                f"{data.name} was converted with other {part} than the first data set had. "
                "Read it from its own files instead."
            )


def _encoding_of_types(schema: Mapping[str, Any]) -> Any:
    edges = {name: each.get("features") for name, each in schema.get("edges", {}).items()}
    return schema.get("types") and (schema["types"], edges)
