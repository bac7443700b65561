"""What needs neither a browser nor the extra: reviewing a project, its script, and the child."""

import ast
import asyncio
import dataclasses
import io
import os
import select
import subprocess
import symtable
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest

import gdsl
from gdsl import nn
from gdsl.cli import main
from gdsl.studio import editors, review, script
from gdsl.studio.jobs import kernels, training, versus
from gdsl.studio.project import (
    KINDS,
    PRESETS,
    Data,
    Facts,
    Layer,
    Project,
    Training,
    Upload,
    from_preset,
)
from gdsl.studio.workspace import Workspace

TINY = Data(vertices=60, classes=3, features=8)
RULE = '@copy.backward("x")\ndef dx(v, grad, x): return grad[v]\n'
FACTS = Facts(60, 400, 8, ["a", "b", "c"], 20, [6, 12, 42], [], [], [0.3, 0.3])
COPY = "@gdsl.vertex\ndef copy(v, x):\n    return x[v]"


def module_of(project, folder):
    (path := folder / "model.py").write_text(script.written(project).text)
    module = types.ModuleType("model")
    module.__file__ = str(path)
    exec(compile(path.read_text(), str(path), "exec"), vars(module))
    return module


def problems_of(*layers, **fields):
    return list(review.problems(Project(TINY, layers, **fields), FACTS))


@pytest.mark.parametrize("name", PRESETS)
def test_the_widths_shown_are_those_of_the_script(name, tmp_path):
    project = from_preset(name, TINY).with_new("linear").with_new("sgc")
    assert not list(review.problems(project, FACTS))
    module = module_of(project, tmp_path)
    data = module.load_data()
    x, found = data.x, [8]
    with gdsl.device("python"):
        for layer in module.prepare(data)[0]:
            x = nn.Sequential(layer).eval()(data.graph, x)
            found.append(x.shape[1])
    assert found == review.widths(project, FACTS)


def test_editing_the_stack():
    project = from_preset("SGC", TINY).with_new("relu").with_new("custom").with_new("custom")
    assert project.preset is None and not list(review.problems(project, FACTS))
    relu, first, second, sgc = project.layers
    assert project.with_moved(first.id, -1).layers == (first, relu, second, sgc)
    assert project.with_moved(relu.id, -1).layers == project.layers
    assert project.without(relu.id).without(first.id).without(second.id).preset == "SGC"


@pytest.mark.parametrize(
    ("layer", "words", "line"),
    [
        (Layer("gcn", 5), "ends with 5 numbers for each vertex, but the data has 3", None),
        (Layer("gcn", 2.5), "width to a whole number", None),
        (Layer("gcn", float("nan")), "width to a whole number", None),
        (Layer("sgc", hops=None), "hops to a whole number", None),
        (Layer("gat", 3, heads=2), "does not divide among 2 heads", None),
        (Layer("custom", forward="x = 1"), "`@gdsl.vertex` on the line above", 1),
        (Layer("custom", forward=COPY + " +"), "SyntaxError", 3),
        (Layer("custom", forward="(" * 10_000), "Error", 1),
        (Layer("custom", forward=COPY + "\nstep = 0.1"), "script already uses the name `step`", 4),
        (Layer("custom", forward=COPY + "\ndef dx(v, grad, x): pass"), "`dx` is unused", 4),
        (Layer("custom", forward=COPY, backward=RULE + RULE.replace("dx", "again")), "`dx` is", 2),
        (
            Layer("custom", forward=COPY + "\n" + COPY.replace("copy", "b"), backward=RULE),
            "unused",
            2,
        ),
    ],
)
def test_a_wrong_layer_is_named(layer, words, line):
    (problem,) = problems_of(layer)
    assert words in problem.message and (problem.layer, problem.line) == (layer.id, line)


def test_a_wrong_model_is_named():
    assert "no weights" in problems_of(Layer("relu"))[0].message
    assert "epochs" in problems_of(Layer("gcn"), training=Training(epochs=0))[0].message
    twins = Layer("custom", 8, forward=COPY), Layer("custom", forward=COPY)
    (problem,) = problems_of(*twins)
    assert "earlier layer already uses the name `copy`" in problem.message
    assert problem.layer == twins[1].id


def test_every_name_of_the_script_is_reserved():
    data = Data("files", files=(Upload("a", "edges.csv", ""), None, None))
    text = script.written(Project(data, (Layer("custom", forward=COPY),))).text
    symbols = symtable.symtable(text, "script.py", "exec").get_symbols()
    names = {symbol.get_name() for symbol in symbols if symbol.is_assigned()}
    assert names == editors.RESERVED | {"copy"}


def test_reading_options():
    text = "--header edges=no --skip-rows=2 --ignore a --ignore 'b c' --text-ids"
    assert review.reading_options(text) == {
        "header": {"edges": "no"},
        "skip_rows": 2,
        "ignore": ["a", "b c"],
        "text_ids": True,
    }
    for wrong in ("header", "--header", "--labels other.csv", "--a(b) 1", "--skip-rows x", "'"):
        with pytest.raises(ValueError):
            review.reading_options(wrong)


def test_uploads_keep_no_part_of_their_path_and_go_with_the_export(tmp_path):
    pytest.importorskip("pyarrow")
    (folder := tmp_path / "a" / "studio").mkdir(parents=True)
    workspace = Workspace(folder)
    workspace.load = lambda: None
    workspace.set_data(source="files", options="--label-type classes")
    edges = "from,to\n" + "".join(f"v{n},v{(n + 2) % 40}\n" for n in range(40))
    labels = "id,label\n" + "".join(f"v{n},{n % 2}\n" for n in range(40))
    workspace.keep_upload("edges", "../../up.CSV", edges.encode())
    workspace.keep_upload("labels", 'x.csv/../"\\', labels.encode())
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {folder}
    name, content = script.exported(workspace.project)
    archive = zipfile.ZipFile(io.BytesIO(content))
    assert name == "model.zip" and archive.namelist() == ["model.py", "edges.csv", "labels"]
    archive.extractall(tmp_path)
    data = module_of(workspace.project, tmp_path).load_data()
    facts = Facts(**training.describe(None, data))
    assert facts[:4] == (40, 80, 40, ["0", "1"])
    with pytest.raises(gdsl.Error, match="`gdsl train` can"):
        training.describe(None, dataclasses.replace(data, label_type="regression"))


def test_the_picture_keeps_the_direction_that_varies_most(rng):
    labels = np.arange(300) % 3 - 1
    rows = rng.normal(size=(300, 5)) + 20 * labels[:, None] * rng.normal(size=5)
    x, _, label = np.array(training.picture(rows, labels)).T
    assert len(x) == 200 and abs(np.corrcoef(x, label)[0, 1]) > 0.99
    assert np.shape(training.picture(np.zeros((4, 1)), np.zeros(4, int))) == (4, 3)


def test_errors_in_the_child_come_back_at_their_line(tmp_path):
    cases = [
        (COPY.replace("x[v]", "v.in_edges[0]"), "order", 3),
        (COPY.replace("x[v]", "x[v] + missing"), "missing", 3),
        ("print('hello')\n1 / 0\n" + COPY, "ZeroDivisionError", 2),
        ("import os\nos.abort()\n" + COPY, "process that runs your code ended", None),
        (COPY + "\nreturn 1", "SyntaxError", 4),
        (COPY.replace("x[v]", "x[v][:5]"), "gives 5 numbers for each vertex", 3),
    ]

    async def check_each():
        workspace = Workspace(tmp_path)
        try:
            for code, words, line in cases:
                layer = Layer("custom", 8, forward=code)
                workspace.edit(Project(TINY, (layer,)))
                workspace.inspect(layer)
                await asyncio.gather(*workspace.tasks)
                problem = workspace.verdict(layer).problem
                assert words in problem.message and problem.line == line, problem
                assert str(tmp_path) not in problem.message
        finally:
            await workspace.close()

    asyncio.run(check_each())


def test_a_stuck_child_does_not_outlive_a_killed_server(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    stuck = f"import itertools\nheld = open({str(pipe)!r}, 'w')\nsum(itertools.repeat(0))"
    (tmp_path / "model.py").write_text(stuck)
    job = {"script": str(tmp_path / "model.py"), "data": ""}
    code = "import asyncio\nfrom gdsl.studio.worker import Worker\n"
    code += f"asyncio.run(Worker({str(tmp_path)!r}).run({job}, print))"
    with subprocess.Popen([sys.executable, "-c", code]) as server, pipe.open() as held:
        server.kill()
        assert select.select([held], [], [], 120)[0], "the child still holds the pipe"


def test_without_the_cuda_compiler_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    module = module_of(Project(TINY, (Layer("custom", 8, forward=COPY),)), tmp_path)
    found = kernels.ptx(module, module.load_data(), 8, 8, "forward", 0)
    assert "gdsl[cuda-compiler]" in found["text"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", list(PRESETS)[1:])
def test_pyg_gets_the_same_model(name, tmp_path):
    pytest.importorskip("torch_geometric")
    project = from_preset(name, TINY)
    module = module_of(project, tmp_path)
    data = module.load_data()
    layers = [(KINDS[x.kind].module, script.arguments(x)) for x in project.layers]
    ours = sorted(each.value.size for each in module.prepare(data)[0].parameters())
    for csr in (False, True):
        modules, step = versus.pyg_step(data, layers, csr, sparse_x=False)
        assert sorted(each.numel() for each in modules.parameters()) == ours
        assert np.isfinite(step())


def test_the_studio_and_its_scripts_use_only_the_public_api():
    texts = [path.read_text() for path in Path(script.__file__).parent.rglob("*.py")]
    every_layer = from_preset("Your own", TINY)
    for kind in KINDS:
        every_layer = every_layer.with_new(kind)
    for node in ast.walk(ast.parse("\n".join([*texts, script.written(every_layer).text]))):
        if isinstance(node, ast.Import):
            assert not any(each.name.startswith("gdsl.") for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module == "gdsl":
            assert {each.name for each in node.names} <= set(gdsl.__all__)
        elif isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("gdsl.") or node.module.startswith("gdsl.studio")
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            assert owner == "self" or not node.attr.startswith("_") or node.attr.endswith("__")
            if owner in ("gdsl", "nn"):
                assert node.attr in {"gdsl": gdsl, "nn": nn}[owner].__all__


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "nicegui", None)
    with pytest.raises(SystemExit):
        main(["studio"])
    assert "gdsl[studio]" in capsys.readouterr().err


def test_the_command_line_does_not_import_the_studio():
    code = (
        "import sys, gdsl.cli; sys.exit('nicegui' in sys.modules or 'gdsl.studio' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
