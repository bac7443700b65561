"""Every call and command line that the release accepted is still accepted, with its meaning."""

import importlib
import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import typer.main

import gdsl
from gdsl import nn
from gdsl.cli import app

HERE = Path(__file__).parent
SIGNATURES = json.loads((HERE / "signatures.json").read_text())
COMMANDS = json.loads((HERE / "commands.json").read_text())
REQUIRED = "<required>"
# An attribute may live on the class or on each object.
OBJECTS = {
    "Graph": lambda kind: kind([0], [1]),
    "Dataset": lambda kind: gdsl.community_dataset(60),
    "Matrix": lambda kind: kind(scipy.sparse.csr_array(np.eye(2))),
    "Semiring": lambda kind: kind(np.add, np.minimum, np.inf),
    **dict.fromkeys(["Module", "DynamicGraph"], lambda kind: kind()),
    **dict.fromkeys(["Parameter", "Buffer"], lambda kind: kind(1.0)),
    **dict.fromkeys(["SGD", "Adam", "AdamW"], lambda kind: kind([nn.Parameter(1.0)])),
}


def parameters(function):
    """The name, kind and default of each."""

    def default(value):
        if value is inspect.Parameter.empty:
            return REQUIRED
        return value.__name__ if inspect.isfunction(value) else repr(value)

    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, default(p.default)] for p in found if p.name != "self"]


def breaks(old, new):
    """What a call that fitted the `old` parameters could meet in the `new` ones."""
    faults, left = [], list(new)
    for place, (name, kind, default) in enumerate(old):
        if kind in ("KEYWORD_ONLY", "VAR_KEYWORD"):
            same = (p for p in new if (p[1] == kind if kind == "VAR_KEYWORD" else p[0] == name))
            match = next(same, None)
        else:
            match = new[place] if place < len(new) else None
        kinds = [kind] if kind.startswith("VAR") else [kind, "POSITIONAL_OR_KEYWORD"]
        named = kind in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
        if match is None or match[1] not in kinds or (named and match[0] != name):
            faults.append(f"`{name}` is gone, moved or renamed")
            continue
        left.remove(match)
        if default not in (REQUIRED, match[2]):
            faults.append(f"the default of `{name}` was {default}, and is {match[2]}")
    needed = (name for name, kind, default in left if default == REQUIRED and kind[:3] != "VAR")
    return faults + [f"`{name}` is new and has no default" for name in needed]


@pytest.mark.parametrize("package", SIGNATURES)
def test_signatures(package):
    if package == "gdsl.torch":
        pytest.importorskip("torch", reason="needs the torch extra")
    module, faults = importlib.import_module(package), []
    for path, old in SIGNATURES[package].items():
        name, _, member = path.partition(".")
        assert name in module.__all__
        thing = getattr(module, name)
        if old is not None:
            new = parameters(getattr(thing, member) if member else thing)
            faults += [f"{path}: {fault}" for fault in breaks(old, new)]
        elif member and not hasattr(thing, member) and not hasattr(OBJECTS[name](thing), member):
            faults.append(f"{path} is gone")
    assert faults == []


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=0, *, e=0, c=2: 0, True),
        (lambda a=0, b=1, c=2, **more: 0, True),
        (lambda a, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda z, b=1, *, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=3: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_only_additions_fit(new, fits):
    assert (not breaks(parameters(lambda a, b=1, *, c=2: 0), parameters(new))) == fits


@pytest.mark.parametrize(
    ("kind", "function", "name", "default", "other"),
    [
        ("LeakyReLU", "leaky_relu", "negative_slope", 0.01, 0.3),
        ("ELU", "elu", "alpha", 1.0, 2.0),
        ("Softmax", "softmax", "axis", -1, 0),
    ],
)
def test_options_of_the_activation_modules(kind, function, name, default, other):
    kind, function, x = getattr(nn, kind), getattr(nn, function), np.array([[-1.0, 2], [0, -3]])
    for module, value in ((kind(), default), (kind(other), other), (kind(**{name: other}), other)):
        np.testing.assert_allclose(module(x), function(x, value))


def test_errors_keep_their_bases():
    assert issubclass(gdsl.CompileError, gdsl.Error) and issubclass(gdsl.Error, Exception)


def command_line(command):
    """The arguments in their order, and the options by each of their spellings."""

    def facts(p):
        flag = bool(getattr(p, "is_flag", False))
        return {"required": p.required, "default": repr(p.default), "flag": flag} | {
            "many": bool(p.multiple or p.nargs != 1)
        }

    shown = [p for p in command.params if not getattr(p, "hidden", False)]
    options = [p for p in shown if p.opts[0].startswith("-")]
    return {
        "arguments": [facts(p) for p in shown if p not in options],
        "options": {name: facts(p) for p in options for name in (*p.opts, *p.secondary_opts)},
    }


@pytest.mark.parametrize("name", COMMANDS)
def test_command_line(name):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    old, new = (
        dict(enumerate(line["arguments"])) | line["options"]
        for line in (COMMANDS[name], command_line(command))
    )
    assert [key for key in old if key not in new] == []
    for key, now in new.items():
        then = old.get(key)
        assert not now["required"] or (then and then["required"]), key
        if then:
            assert now["flag"] == then["flag"] and now["many"] >= then["many"], key
            assert then["required"] or now["default"] == then["default"], key
