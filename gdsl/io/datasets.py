"""`load_dataset`: from a name, a path or another library's graph to a `Dataset`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from gdsl.errors import DataError, DeviceError
from gdsl.io import converted, downloads, sources, splits
from gdsl.io.dataset import Dataset
from gdsl.io.formats import folders, objects, planetoid
from gdsl.io.joining import Join
from gdsl.io.options import SCHEMA_VERSION, Options
from gdsl.io.reshaping import make_undirected


def load_dataset(name_or_path: Any, **options: Any) -> Dataset:
    """Load a file, folder or archive, a named set such as "cora", or a NetworkX or PyG graph.

    `features=` and `labels=` name tables, which are joined to the graph by id. The other options
    are those of `gdsl info`, as keywords; see docs/data.md. `.notes` says how the files were read.

    A name is looked for under `GDSL_DATA`, and otherwise downloaded once into the cache.
    """
    checked = Options.from_keywords(options)
    guesses: list[str] = []
    token = sources.warn.set(guesses.append)
    try:
        data = _read(name_or_path, checked)
    except OSError as error:
        raise DataError(f"Cannot read {name_or_path}: {error}.") from None
    except MemoryError:
        raise DeviceError(f"Out of memory while reading {name_or_path}.") from None
    finally:
        sources.warn.reset(token)
    data.notes += [f"Warning: {guess}" for guess in dict.fromkeys(guesses)]
    checked.refuse_unfound()
    if checked.undirected:
        make_undirected(data)
    _settle_split(data, checked)
    data.schema["version"] = SCHEMA_VERSION
    return data


def local_folder(name: str) -> Path | None:
    """Where under `GDSL_DATA` the set of that name lies, if it does."""
    if not (setting := os.environ.get("GDSL_DATA")):
        return None
    root = Path(os.path.expanduser(setting))
    # `Cora/raw` is where PyG keeps the same files.
    inner = [path for path in root.glob("*") if path.name.lower() in ("planetoid", name)]
    folders = [root, *sorted(inner), *(path / "raw" for path in sorted(inner))]
    return next((folder for folder in folders if name in planetoid.names_in(folder)), None)


def _read(given: Any, options: Options) -> Dataset:
    if not isinstance(given, str | os.PathLike) or given == "":
        data = objects.read(given, options)
    elif isinstance(given, str) and (name := given.lower()) in downloads.CHECKSUMS:
        data = planetoid.read(local_folder(name) or downloads.fetch(name), name)
    elif ((path := Path(os.path.expanduser(given))) / converted.MANIFEST).is_file():
        data = converted.read(path)
        _refuse_other_schema(data, options)
    elif found := _planetoid_at(path):
        data = planetoid.read(*found)
    elif path.exists():
        return folders.read_path(path, options)
    else:
        raise DataError(
            f"There is no data set, file or folder {str(path)!r}. "
            f"The named sets are {', '.join(downloads.CHECKSUMS)}."
        )
    return folders.join_tables(Join(data, options))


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
    for part, replaced in (("features", options.features), ("labels", options.labels)):
        own, wanted = data.schema.get(part), options.schema.get(part)
        if own and wanted and own != wanted and replaced is None:
            raise DataError(
                f"{data.name} was converted with other {part} than the first data set had. "
                "Read it from its own files instead."
            )


def _settle_split(data: Dataset, options: Options) -> None:
    if data.y is None:
        return
    if data.train is None or options.split is not None:
        shares = options.split or splits.SHARES
        data.train, data.val, data.test = splits.stratified_split(data, shares, options.split_seed)
        data.notes.append(
            f"The labelled rows are split {', '.join(f'{share:.0%}' for share in shares)}, "
            f"stratified, with seed {options.split_seed}."
        )
