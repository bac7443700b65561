"""A project as a standalone script. The studio trains by running it."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from gdsl.studio import editors, review
from gdsl.studio.project import KINDS, Data, Layer, Project

NAME = "model.py"

_CUSTOM = '''\
class Custom(nn.Module):
    """A vertex function with its weights: a matrix for a capital name, and else a vector."""

    def __init__(self, function, inputs, outputs, weights):
        def weight(name):
            dense = nn.Linear(inputs, outputs)
            return dense.weight if name[0].isupper() else dense.bias

        self.function = function
        self.weights = {name: weight(name) for name in weights}

    def forward(self, graph, x):
        return self.function(graph, x, *self.weights.values())
'''

_HUBS = """\
    # A few vertices get a great many neighbours, as in most real graphs.
    rng, graph, count = np.random.default_rng(0), data.graph, data.graph.num_nodes
    fans, hubs = rng.integers(count, size=count // 2), rng.zipf(1.5, count // 2) % count
    data.graph = gdsl.Graph(np.r_[graph.src, fans], np.r_[graph.dst, hubs], count).undirected()
"""

_OWN_FEATURES = """\
    if data.x is None:  # learn a vector for each vertex
        data.x = scipy.sparse.eye_array(data.graph.num_dst, dtype=np.float32, format="csr")
    elif not scipy.sparse.issparse(data.x):  # standardise the columns that pass -1 or 1
        wide, spread = np.abs(data.x).max(0) > 1, data.x.std(0)
        data.x = np.where(wide, (data.x - data.x.mean(0)) / np.where(spread, spread, 1), data.x)
"""

_TRAINING = '''\
def prepare(data):
    gdsl.seed({seed})
    model = build_model(data.num_features, data.num_classes)
    return model, nn.Adam(model.parameters(), lr={lr!r}, weight_decay={weight_decay!r})


@gdsl.jit
def step(model, optimizer, graph, x, rows, labels):
    loss = nn.cross_entropy(model(graph, x)[rows], labels)
    optimizer.minimize(loss)
    return loss


def accuracies(model, data):
    """On the validation and the test vertices."""
    right = model.eval()(data.graph, data.x).argmax(1) == data.y
    return float(right[data.val].mean()), float(right[data.test].mean())


def train(model, optimizer, data):
    """Yields each epoch's loss and validation accuracy, and ends with the best epoch's weights."""
    rows, labels = gdsl.constant(data.train), gdsl.constant(data.y[data.train])
    best, weights = -1, None
    for epoch in range(1, EPOCHS + 1):
        loss = float(step(model.train(), optimizer, data.graph, data.x, rows, labels))
        if not np.isfinite(loss):
            raise gdsl.Error(f"The loss is {{loss}} in epoch {{epoch}}.")
        accuracy, _ = accuracies(model, data)
        if accuracy > best:
            best, weights = accuracy, model.state_dict()
        yield loss, accuracy
    model.load_state_dict(weights)


def main():
    data = load_data()
    model, optimizer = prepare(data)
    for epoch, (loss, accuracy) in enumerate(train(model, optimizer, data), 1):
        if epoch % 20 == 0 or epoch == EPOCHS:
            print(f"epoch {{epoch}}: loss {{loss:.6f}}, validation accuracy {{accuracy:.1%}}")
    print("best epoch: validation {{:.1%}}, test {{:.1%}}".format(*accuracies(model, data)))


if __name__ == "__main__":
    main()
'''


class Span(NamedTuple):
    """Where an editor's text lies in the script."""

    layer: int
    editor: str
    lines: range


class Script(NamedTuple):
    text: str
    spans: list[Span]

    @property
    def own_lines(self) -> list[int]:
        return [line for span in self.spans for line in span.lines]

    def in_editors(self, excerpt: dict[str, Any]) -> dict[str, Any]:
        """An excerpt of the script, named and numbered as its editor shows it."""
        for span in self.spans if excerpt["file"] == NAME else ():
            if excerpt["first"] in span.lines:
                numbers = (excerpt["first"], *excerpt["marked"])
                first, *marked = (number - span.lines.start + 1 for number in numbers)
                return excerpt | {"file": f"your {span.editor}", "first": first, "marked": marked}
        return excerpt

    def problem(self, message: str, line: int | None) -> editors.Problem:
        """At the editor's line that became `line`, if one did."""
        for span in self.spans:
            if line and line in span.lines:
                return editors.Problem(message, span.layer, span.editor, span.lines.index(line) + 1)
        return editors.Problem(message)


def written(project: Project) -> Script:
    """The project must have passed `review`, except that it need not end in the classes."""
    settings: dict[str, Any] = vars(project.training)
    text = '"""Trains a model that was made in gdsl studio. Run it with `python model.py`."""\n\n'
    text += _preamble(project.data, int(settings["epochs"]))
    spans = []
    for layer in project.layers:
        for editor in editors.EDITORS:
            # Python ends a line at a lone carriage return too.
            code = getattr(layer, editor).replace("\r\n", "\n").replace("\r", "\n").rstrip()
            if code:
                first = text.count("\n") + 3
                spans.append(Span(layer.id, editor, range(first, first + code.count("\n") + 1)))
                text += f"\n\n{code}\n"
    layers = "".join(f"        {call},\n" for call in constructors(project.layers))
    parts = [
        *([_CUSTOM] if spans else []),
        _load_data(project.data),
        f"def build_model(features, classes):\n    return nn.Sequential(\n{layers}    )\n",
        _TRAINING.format(**settings | {"seed": int(settings["seed"])}),
    ]
    return Script("\n\n".join([text, *parts]), spans)


def exported(project: Project) -> tuple[str, bytes]:
    """A file's name and content. Uploaded data goes with the script, in an archive."""
    text = written(project).text.encode()
    if not project.data.uploads:
        return NAME, text
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(NAME, text)
        for upload in project.data.uploads.values():
            archive.write(upload.stored, upload.file)
    return "model.zip", buffer.getvalue()


def arguments(layer: Layer) -> dict[str, Any]:
    """A library layer's options, and its `outputs` if it has weights. PyG takes the same."""
    found: dict[str, Any] = {}
    if layer.has_weights:
        found["outputs"] = "classes" if layer.width is None else int(layer.width)
    if layer.kind == "sgc":
        found["K"] = int(layer.hops or 1)
    elif layer.kind == "dropout":
        found["p"] = layer.rate
    elif layer.kind == "gat":
        found["heads"] = int(layer.heads or 1)
        if layer.width is None:
            found["concat"] = False
        else:
            found["outputs"] //= found["heads"]
    return found


def constructors(layers: tuple[Layer, ...]) -> Iterator[str]:
    inputs: int | str = "features"
    for layer in layers:
        options = arguments(layer)
        given = [inputs, options.pop("outputs")] if layer.has_weights else []
        given += [f"{name}={value!r}" for name, value in options.items()]
        listed = ", ".join(map(str, given))
        if layer.kind == "custom":
            function = editors.function_of(layer)
            weights = json.dumps(editors.weight_names(function), ensure_ascii=False)
            yield f"Custom({function.name}, {listed}, weights={weights})"
        else:
            yield f"nn.{KINDS[layer.kind].module}({listed})"
        if layer.has_weights:
            inputs = "classes" if layer.width is None else int(layer.width)


def _preamble(data: Data, epochs: int) -> str:
    own = data.source == "files"
    return (
        "import math  # for your layers\n"
        + "from pathlib import Path\n" * own
        + "\nimport numpy as np\n"
        + "import scipy.sparse\n" * own
        + "\nimport gdsl\nfrom gdsl import nn\n\n"
        + "HERE = Path(__file__).parent\n" * own
        + f"EPOCHS = {epochs}\n"
    )


def _load_data(data: Data) -> str:
    if data.source == "generated":
        count, classes, width = (int(x or 0) for x in (data.vertices, data.classes, data.features))
        body = f"    data = gdsl.community_dataset({count}, classes={classes}, features={width})\n"
        body += _HUBS * data.hubs
    elif data.source == "named":
        body = f"    data = gdsl.load_dataset({json.dumps(data.name)})\n"
    else:
        paths = {role: f"HERE / {json.dumps(each.file)}" for role, each in data.uploads.items()}
        options = {"undirected": data.undirected, **review.reading_options(data.options)}
        given = [paths.pop("edges"), *(f"{role}={path}" for role, path in paths.items())]
        given += [f"{name}={value!r}" for name, value in options.items()]
        listed = "".join(f"        {argument},\n" for argument in given)
        body = f"    data = gdsl.load_dataset(\n{listed}    )\n{_OWN_FEATURES}"
    return f"def load_data():\n{body}    data.x = gdsl.constant(data.x)\n    return data\n"
