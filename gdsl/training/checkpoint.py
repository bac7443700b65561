"""A checkpoint: one safetensors file that is enough to resume a run, or to predict with it."""

from __future__ import annotations

import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.frontend.program.inputs import is_sparse
from gdsl.graph.indexed import UnreadEnd
from gdsl.io import weights
from gdsl.io.dataset import SPLITS, Dataset
from gdsl.streaming.shares import checksum
from gdsl.training.encoding import Encoding
from gdsl.training.loop import Snapshot
from gdsl.training.objectives import OBJECTIVES, Objective
from gdsl.training.settings import Settings, without

_GROUPS = ("weights", "best", "optimizer")
_ENCODING_ARRAYS = ("ids", "shift", "scale")


class Meaning(NamedTuple):
    """How to interpret the model's outputs, and how the data was read."""

    objective: str
    objective_state: dict[str, Any]
    outputs: int
    class_names: list[str]
    directed: bool
    data_name: str  # a recipe may depend on it
    schema: dict[str, Any]
    fingerprint: str
    target_type: str | None = None

    @property
    def reading(self) -> dict[str, Any]:
        """The option by which files are read as they were for training."""
        return {"schema": self.schema or {"version": 1}}  # at first, some formats had none

    @classmethod
    def of(cls, objective: Objective, **fields: Any) -> Meaning:
        name = next(name for name, kind in OBJECTIVES.items() if type(objective) is kind)
        return cls(name, objective.state(), **fields)

    def made_objective(self) -> Objective:
        return OBJECTIVES[self.objective](**self.objective_state)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    settings: Settings
    encoding: Encoding
    meaning: Meaning
    snapshot: Snapshot

    def require_same_data(self, checksum: str, settings: Settings) -> None:
        if checksum != self.meaning.fingerprint:
            raise DataError(
                f"The data in {settings.data} is not what the run began with: a file or a reading "
                "option has changed. Restore it, or start another run."
            )

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {}
        record = {
            "settings": self.settings.stored(),
            "encoding": _stored(self.encoding, "encoding", arrays),
            "meaning": self.meaning._asdict(),
            "progress": self.snapshot.progress,
        }
        # JSON goes in as bytes: the checksum then covers it, and a header's size is limited.
        arrays["record"] = _packed(record)
        for group in _GROUPS:
            arrays |= {f"{group}/{name}": a for name, a in getattr(self.snapshot, group).items()}
        weights.save(path, {k: np.asarray(a, order="C") for k, a in arrays.items()}, "checkpoint")

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        arrays = weights.load(path, "checkpoint")

        def group(name: str) -> dict[str, Any]:
            return {k.partition("/")[2]: a for k, a in arrays.items() if k.startswith(f"{name}/")}

        try:
            record = json.loads(arrays["record"].tobytes())
            return cls(
                Settings(**record["settings"]),
                _restored(record["encoding"], "encoding", arrays),
                Meaning(**record["meaning"]),
                Snapshot(group("weights"), group("best"), group("optimizer"), record["progress"]),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(f"{path} is not a whole checkpoint: {error!r}.") from None


def _stored(encoding: Encoding, path: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """What is JSON of it. The rest goes into `arrays`, under `path`."""
    for name in _ENCODING_ARRAYS:
        if (array := getattr(encoding, name)) is not None:
            is_text = array.dtype.kind not in "iuf"
            arrays[f"{path}/{name}"] = _packed(array.tolist()) if is_text else array
    types = enumerate(encoding.types.items())
    return without(vars(encoding), _ENCODING_ARRAYS) | {
        "types": {name: _stored(part, f"{path}/{i}", arrays) for i, (name, part) in types},
        "edges": encoding.edges and _stored(encoding.edges, f"{path}/edges", arrays),
    }


def _restored(record: dict[str, Any], path: str, arrays: dict[str, Any]) -> Encoding:
    fields: dict[str, Any] = {name: arrays.get(f"{path}/{name}") for name in _ENCODING_ARRAYS}
    if fields["ids"] is not None and fields["ids"].dtype == np.uint8:
        fields["ids"] = np.array(json.loads(fields["ids"].tobytes()), dtype=object)
    types = enumerate(dict(record.get("types", {})).items())
    fields["types"] = {name: _restored(part, f"{path}/{i}", arrays) for i, (name, part) in types}
    fields["edges"] = record.get("edges") and _restored(record["edges"], f"{path}/edges", arrays)
    return Encoding(**record | fields)


def fingerprint(data: Dataset) -> str:
    """A checksum of all that training reads, by which a changed file is noticed."""
    features = []
    for x in [data.x[name] for name in sorted(data.x)] if isinstance(data.x, dict) else [data.x]:
        x = x.tocsr() if is_sparse(x) else x
        features += [x.indptr, x.indices, x.data] if is_sparse(x) else [x]
    # No run that read its files by the first schema had a model that tells edge types apart.
    features += [data.edge_time, data.edge_type if data.schema.get("version", 1) > 1 else None]
    splits = (getattr(data, name) for name in SPLITS)
    bound = data.graph._bound("src"), data.graph._bound("dst")
    ends = (end.unchecked if isinstance(end, UnreadEnd) else end for end in bound)
    return fingerprint_of(*ends, *features, data.y, data.edge_attr, data.node_offsets, *splits)


def fingerprint_of(*arrays: Any) -> str:
    total = 0
    for array in arrays:
        if array is not None:
            total = zlib.crc32(repr(np.shape(array)).encode(), total)
            total = checksum(np.ascontiguousarray(array), total)
    return f"{total:08x}"


def _packed(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)
