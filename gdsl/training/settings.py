"""Everything that decides a run of `gdsl train`, as plain JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

from gdsl.errors import DataError
from gdsl.io.options import flag
from gdsl.training.recipes import NEWER, Recipe

TEMPORAL_MODEL, AUTO = "caw", "auto"
WALKING = ("walks", "walk_length", "walk_method", "alpha")
SPLITTING = ("split", "split_seed")
# On resuming, the first two only move the end. The others may name the same things in a new place.
_MAY_CHANGE = ("epochs", "patience", "data", "reading", "model")
_IN_RECIPE = ("epochs", "lr", "patience", "select", "batch_size", "fanouts", "class_weights", "top")
_STORED_IF_SET = (*WALKING, "hidden", "layers", "dropout", "top", "candidates")


@dataclasses.dataclass(frozen=True)
class Settings:
    """None leaves the choice to the data or to the model's recipe."""

    data: Any = None  # a name or a path, or a path for each relation
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)  # for `load_dataset`
    task: str | None = None
    model: str | None = None
    seed: int = 0
    epochs: int | None = None
    lr: float | None = None
    weight_decay: float | None = None
    patience: int | None = None
    select: str | None = None
    batch_size: int | None = None
    fanouts: list[int] | None = None
    class_weights: bool | None = None
    standardize: bool = True
    hidden: int | None = None
    layers: int | None = None
    dropout: float | None = None
    top: int | None = None
    candidates: list[dict[str, Any]] | None = None  # what "auto" compared, before it chose `model`
    # Only for the temporal task.
    walks: int | None = None
    walk_length: int | None = None
    walk_method: str | None = None
    alpha: float | None = None

    def stored(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in _STORED_IF_SET or v is not None}

    @property
    def shape(self) -> dict[str, Any]:
        """What a recipe's `build` is given."""
        depth = self.layers
        if depth is None and self.fanouts and self.model in NEWER:  # it can see no further
            depth = len(self.fanouts)
        given = {"hidden": self.hidden, "depth": depth, "dropout": self.dropout}
        return {name: value for name, value in given.items() if value is not None}

    def laid_over(self, recipe: Recipe) -> Recipe:
        given = {name: v for name in _IN_RECIPE if (v := getattr(self, name)) is not None}
        if self.weight_decay is not None:
            given |= {"weight_decays": (self.weight_decay,), "total_decay": None}
        given["class_weights"] = self.class_weights  # None leaves it to the data here too
        return dataclasses.replace(recipe, **given, shape=self.shape)

    def filled_from(self, recipe: Recipe, decay: float) -> Settings:
        chosen = {name: getattr(recipe, name) for name in _IN_RECIPE}
        return dataclasses.replace(self, **chosen, weight_decay=decay)

    def resumed_with(self, given: dict[str, Any]) -> Settings:
        for name, value in given.items():
            if name not in _MAY_CHANGE and value != (old := getattr(self, name)):
                raise DataError(
                    f"The run began with {flag(name)} {'unset' if old is None else old}, and "
                    f"cannot resume with {value}. Leave {flag(name)} out, or start another run."
                )
        reading = self.reading | given.get("reading", {})
        return dataclasses.replace(self, **given | {"reading": reading})


def without(options: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
