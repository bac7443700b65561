"""The reference lists exactly what is public, so that no name becomes a promise by accident."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import typer.main

import gdsl
from gdsl.cli import app

ROOT = Path(__file__).parent.parent
REFERENCE = (ROOT / "docs" / "reference.md").read_text()
SECTIONS = dict(
    re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", REFERENCE, re.DOTALL | re.MULTILINE)
)
MANUAL = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])


def entry(name, thing):
    """A name as the reference spells it: with its parameters, if users call it."""
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return name
    if inspect.isclass(thing) and hasattr(thing, "_function"):  # an activation's module
        thing, hidden = thing._function, {"x"}
    else:
        hidden = {"self"}
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(thing).parameters.values()
        if p.name not in hidden
    ]
    text = f"{name}{inspect.Signature(parameters)}".replace("'", '"')
    return re.sub(r"<function (\w+).*?>", r"\1", text).replace("<factory>", "...")


def public(module):
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            continue
        yield entry(name, thing)
        if inspect.isclass(thing):
            bases = [x for x in thing.__mro__ if x.__module__.startswith("gdsl")]
            own = {key for base in bases for key in vars(base) if not key.startswith("_")}
            inherited = vars(gdsl.nn.Module) if gdsl.nn.Module in thing.__mro__[1:] else ()
            fields = getattr(thing, "_fields", getattr(thing, "__dataclass_fields__", ()))
            yield from (entry(f".{x}", getattr(thing, x)) for x in own - {*inherited, *fields})


def test_every_package_has_a_section():
    assert set(SECTIONS) == {"gdsl", *(f"gdsl.{name}" for name in gdsl._SUBPACKAGES)}


@pytest.mark.parametrize("package", SECTIONS)
def test_the_names_and_signatures_are_the_true_ones(package):
    if package == "gdsl.torch":
        pytest.importorskip("torch", reason="needs the torch extra")
    cells = re.findall(r"^\| (`.*?`) \|", SECTIONS[package], re.MULTILINE)
    listed = {name for cell in cells for name in re.findall("`(.*?)`", cell)}
    assert listed == set(public(importlib.import_module(package)))


def test_the_manual_and_the_examples_name_no_inner_module():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]
    text = "".join(page.read_text() for page in pages if page.name != "architecture.md")
    named = set(re.findall(r"(?<![\w/])gdsl\.(\w+)", text)) - {"json"}  # a file's name
    assert named <= {*gdsl.__all__, *gdsl._SUBPACKAGES, "gpu_check"}  # which is a command


def test_every_command_and_option_is_documented():
    for name, command in typer.main.get_command(app).commands.items():
        assert f"`gdsl {name}" in REFERENCE
        flags = [p.opts[0] for p in command.params if not getattr(p, "hidden", False)]
        assert [
            x for x in flags if x[0] == "-" and not re.search(rf"--(no-)?{x[2:]}\b", MANUAL)
        ] == [], name
