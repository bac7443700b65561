"""The project that the page edits: the data, the layers and the training settings."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, NamedTuple

NAMED = {"cora": "Cora", "citeseer": "Citeseer", "pubmed": "Pubmed"}
ROLES = ("edges", "features", "labels")


class Upload(NamedTuple):
    name: str  # as the browser gave it: only ever shown
    file: str  # what the script calls it
    stored: str  # where it lies


@dataclasses.dataclass(frozen=True)
class Data:
    source: str = "generated"  # or "named", or "files"
    vertices: float | None = 3000
    classes: float | None = 6
    features: float | None = 32
    hubs: bool = True
    name: str = "cora"
    files: tuple[Upload | None, ...] = (None,) * len(ROLES)
    undirected: bool = True
    options: str = ""  # further ones for reading, as on the command line

    @property
    def uploads(self) -> dict[str, Upload]:
        """Those in use, by role."""
        files = self.files if self.source == "files" else ()
        return {role: upload for role, upload in zip(ROLES, files) if upload}

    @property
    def title(self) -> str:
        if self.source == "named":
            return NAMED[self.name]
        return self.uploads["edges"].name if "edges" in self.uploads else "generated graph"


class Facts(NamedTuple):
    """What loading the data found."""

    vertices: int
    edges: int
    features: int
    classes: list[str]
    most_edges: int  # into one vertex
    split: list[int]
    notes: list[str]
    warnings: list[str]
    baseline: list[float]  # the validation and test accuracies of the commonest training class


class Kind(NamedTuple):
    title: str
    module: str  # in `gdsl.nn`, and by the same name in PyG or PyTorch
    settings: tuple[str, ...]
    about: str
    reads_graph: bool = False


KINDS = {
    "custom": Kind("Your function", "Custom", ("width",), "Write a layer in plain Python", True),
    "gcn": Kind("GCN", "GCNConv", ("width",), "A sum of neighbours, scaled by degree", True),
    "sgc": Kind("SGC", "SGConv", ("hops", "width"), "Several GCN hops and one weight", True),
    "sage": Kind("SAGE", "SAGEConv", ("width",), "The vertex and its neighbours' mean", True),
    "gat": Kind("GAT", "GATConv", ("heads", "width"), "Attention over neighbours", True),
    "gated": Kind("Gated GCN", "ResGatedGraphConv", ("width",), "A gate on each edge", True),
    "linear": Kind("Linear", "Linear", ("width",), "A dense product; it reads no edges"),
    "relu": Kind("ReLU", "ReLU", (), "Sets what is negative to zero"),
    "elu": Kind("ELU", "ELU", (), "A smooth ReLU"),
    "dropout": Kind("Dropout", "Dropout", ("rate",), "Zeroes numbers at random, while training"),
}

_ids = itertools.count(1)


@dataclasses.dataclass(frozen=True)
class Layer:
    """Numbers are as they were typed; `review` says which are wrong."""

    kind: str
    width: float | None = None  # None: one output for each class
    heads: float | None = 4
    hops: float | None = 2
    rate: float | None = 0.5
    forward: str = ""
    backward: str = ""
    id: int = dataclasses.field(default_factory=lambda: next(_ids), compare=False)

    @property
    def has_weights(self) -> bool:
        return "width" in KINDS[self.kind].settings


@dataclasses.dataclass(frozen=True)
class Training:
    epochs: float | None = 200
    lr: float | None = 0.01
    weight_decay: float | None = 5e-4
    seed: float | None = 0


@dataclasses.dataclass(frozen=True)
class Project:
    data: Data = Data()
    layers: tuple[Layer, ...] = ()
    training: Training = Training()

    def layer(self, id: int) -> Layer | None:
        return next((layer for layer in self.layers if layer.id == id), None)

    def up_to(self, id: int) -> Project:
        """All that decides what a layer is given, and the layer."""
        count = [layer.id for layer in self.layers].index(id) + 1
        return Project(self.data, self.layers[:count])

    def with_layers(self, *layers: Layer) -> Project:
        return dataclasses.replace(self, layers=layers)

    def with_new(self, kind: str) -> Project:
        """It goes before the layer that gives the classes. If none does, it goes last and does."""
        last = max((n for n, x in enumerate(self.layers) if x.has_weights), default=None)
        place = last if last is not None and self.layers[last].width is None else len(self.layers)
        layer = Layer(kind, 16 if place < len(self.layers) else None)
        if kind == "custom":
            code = "".join(other.forward for other in self.layers)
            names = itertools.chain(["my_layer"], (f"my_layer_{n}" for n in itertools.count(2)))
            name = next(name for name in names if f"def {name}(" not in code)
            layer = dataclasses.replace(layer, forward=FORWARD.format(name=name))
        return self.with_layers(*self.layers[:place], layer, *self.layers[place:])

    def with_changed(self, id: int, **changes: Any) -> Project:
        def changed(layer: Layer) -> Layer:
            return dataclasses.replace(layer, **changes) if layer.id == id else layer

        return self.with_layers(*map(changed, self.layers))

    def with_moved(self, id: int, by: int) -> Project:
        layers = list(self.layers)
        for position, layer in enumerate(self.layers):
            if layer.id == id:
                layers.insert(max(position + by, 0), layers.pop(position))
        return self.with_layers(*layers)

    def without(self, id: int) -> Project:
        return self.with_layers(*(layer for layer in self.layers if layer.id != id))

    @property
    def preset(self) -> str | None:
        return next((name for name in PRESETS if PRESETS[name][0] == self.layers), None)


FORWARD = """\
@gdsl.vertex
def {name}(v, x, W, b):
    total = x[v] @ W
    for e in v.in_edges:
        total = total + x[e.src] @ W
    return total / (v.in_degree + 1) + b"""

BACKWARD = """\
@{name}.backward("x")
def {name}_dx(v, grad, x, W, b):
    total = grad[v] / (v.in_degree + 1)
    for e in v.out_edges:
        total += grad[e.dst] / (e.dst.in_degree + 1)
    return W @ total"""

BLANK_BACKWARD = """\
@{name}.backward("{x}")
def {name}_d{x}({v}, {grad}, {arguments}):
    return 0 * {x}[{v}]  # replace this with the gradient of {x}[{v}]"""


def _two(first: Layer, activation: str, last: Layer) -> tuple[Layer, ...]:
    return first, Layer(activation), Layer("dropout"), last


_OWN = Layer("custom", 16, forward=FORWARD.format(name="my_layer"))
PRESETS: dict[str, tuple[tuple[Layer, ...], Training]] = {
    "Your own": (_two(_OWN, "relu", Layer("gcn")), Training()),
    "GCN": (_two(Layer("gcn", 16), "relu", Layer("gcn")), Training()),
    "SGC": ((Layer("sgc"),), Training(100, 0.2, 1e-5)),
    "SAGE": (_two(Layer("sage", 64), "relu", Layer("sage")), Training()),
    "GAT": (_two(Layer("gat", 64, heads=8), "elu", Layer("gat", heads=1)), Training(lr=0.005)),
    "Gated GCN": (_two(Layer("gated", 64), "relu", Layer("gated")), Training()),
}


def from_preset(name: str, data: Data) -> Project:
    return Project(data, *PRESETS[name])
