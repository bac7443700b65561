"""`load_dataset`: from a name or a path to the reader for its format."""

from __future__ import annotations

import os
from pathlib import Path

from gdsl.errors import DataError, DataTypeError
from gdsl.io import downloads, planetoid
from gdsl.io.dataset import Dataset


def load_dataset(name_or_path: str | os.PathLike[str]) -> Dataset:
    """Load "cora", "citeseer" or "pubmed", or a folder of Planetoid files.

    A name is looked for under `GDSL_DATA`, and otherwise downloaded once into the cache. Where a
    folder holds several sets, add the name: `folder/cora`.
    """
    if not isinstance(name_or_path, str | os.PathLike) or name_or_path == "":
        raise DataTypeError(f"A data set is given by its name or path, not {name_or_path!r}.")
    try:
        if isinstance(name_or_path, str) and (name := name_or_path.lower()) in downloads.CHECKSUMS:
            return planetoid.read(local_folder(name) or downloads.fetch(name), name)
        return planetoid.read(*_located(Path(os.path.expanduser(name_or_path))))
    except OSError as error:
        raise DataError(f"Cannot read {name_or_path}: {error}.") from None


def local_folder(name: str) -> Path | None:
    """Where under `GDSL_DATA` the set of that name lies, if it does."""
    if not (setting := os.environ.get("GDSL_DATA")):
        return None
    root = Path(os.path.expanduser(setting))
    # `Cora/raw` is where PyG keeps the same files.
    inner = [path for path in root.glob("*") if path.name.lower() in ("planetoid", name)]
    folders = [root, *sorted(inner), *(path / "raw" for path in sorted(inner))]
    return next((folder for folder in folders if name in planetoid.names_in(folder)), None)


def _located(path: Path) -> tuple[Path, str]:
    if path.is_dir():
        folder = path if planetoid.names_in(path) else path / "raw"
        names = planetoid.names_in(folder)
        if not names:
            raise DataError(f"{path} holds no Planetoid files, which are named like ind.cora.allx.")
        if len(names) > 1:
            raise DataError(f"{folder} holds {', '.join(names)}. Pick one: {folder / names[0]}")
        return folder, names[0]
    name = planetoid.name_of(path) or path.name.removeprefix("ind.")
    if name in planetoid.names_in(path.parent):
        return path.parent, name
    if path.exists():
        raise DataError(f"{path} is not a Planetoid file, which is named like ind.cora.allx.")
    raise DataError(
        f"There is no data set or folder {str(path)!r}. "
        f"The named sets are {', '.join(downloads.CHECKSUMS)}."
    )
