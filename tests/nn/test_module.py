"""What a module holds, and the file of its weights."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import gdsl
from gdsl import nn

FORMAT_1 = Path(__file__).with_name("weights_format_1.safetensors")


class Holder(nn.Module):
    def __init__(self):
        self.lin = nn.Linear(2, 3)
        self.again = self.lin
        self.parts = {"scales": [nn.Parameter([1.0, 2.0])]}
        self.seen = nn.Buffer(0)


def test_the_reference_has_every_public_name():
    page = (Path(__file__).parents[2] / "docs" / "nn.md").read_text(encoding="utf-8")
    assert [name for name in nn.__all__ if not re.search(rf"`{name}\b", page)] == []


def test_parameters_are_found_in_containers_and_listed_once():
    assert list(Holder().named_parameters()) == ["lin.weight", "lin.bias", "parts.scales.0"]
    assert list(Holder().state_dict())[-1] == "seen"


def test_a_state_dict_is_a_copy_both_ways():
    model, other = Holder(), Holder()
    state = model.state_dict()
    other.load_state_dict(state)
    state["lin.weight"][:] = 7
    np.testing.assert_array_equal(other.lin.weight, model.lin.weight)
    assert (model.lin.weight != 7).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("seen"), "`seen` is missing"),
        (lambda state: state.update(extra=np.zeros(1)), "`extra` is not in the module"),
        (lambda state: state.update(seen=np.zeros(2)), r"`seen` is float64 \(2,\)"),
        (lambda state: state.update(seen=np.array("many")), "`seen`"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(change, message):
    model, state = Holder(), Holder().state_dict()
    before = model.lin.weight.copy()
    change(state)
    with pytest.raises(gdsl.Error, match=message):
        model.load_state_dict(state)
    np.testing.assert_array_equal(model.lin.weight, before)


def test_a_compiled_function_sees_loaded_weights(tmp_path, graph, x):
    saved, model = nn.GCNConv(4, 3), nn.GCNConv(4, 3)
    assert not np.allclose(model(graph, x), saved(graph, x))
    saved.save(tmp_path / "weights")
    np.testing.assert_array_equal(model.load(tmp_path / "weights")(graph, x), saved(graph, x))


def test_format_1_is_read_and_written(tmp_path):
    model = Holder().load(FORMAT_1)
    np.testing.assert_array_equal(model.lin([[1.0, 10.0]]), [[30.5, 41.5, 52.5]])
    assert model.seen == 7 and list(model.parts["scales"][0]) == [-1, -2]
    model.save(tmp_path / "again")
    written = (tmp_path / "again").read_bytes()
    assert b'"gdsl_version":"1"' in written
    assert written[-52:] == FORMAT_1.read_bytes()[-52:]  # the arrays follow the header


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-5]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"shape", b"\xff\xffape")),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x01"),
        lambda path: path.write_text("some other kind of file"),
        lambda path: path.unlink(),
        lambda path: (path.unlink(), path.mkdir()),
        lambda path: save_file(Holder().state_dict(), path, {"gdsl_version": "2"}),
    ],
    ids=["empty", "cut short", "bad header", "bad data", "text", "missing", "folder", "newer"],
)
def test_a_file_that_cannot_be_read_is_named(damage, tmp_path):
    path = Path(shutil.copy(FORMAT_1, tmp_path / "some_model"))
    damage(path)
    with pytest.raises(gdsl.Error, match="some_model"):
        Holder().load(path)


def test_a_file_from_elsewhere_is_read(tmp_path):
    state = Holder().state_dict()
    save_file(state, tmp_path / "plain")
    np.testing.assert_array_equal(Holder().load(tmp_path / "plain").lin.bias, state["lin.bias"])


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(gdsl.Error, match=r"Cannot write.*weights"):
        Holder().save(tmp_path / "file" / "weights")


def test_a_seed_repeats_the_initial_weights():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    gdsl.seed(0)
    np.testing.assert_array_equal(nn.Linear(3, 3).weight, first.weight)
    assert (first.weight.value != second.weight.value).all()


def test_sequential_passes_the_graph_to_the_layers_that_take_it(graph, x):
    lin, conv, norm = nn.Linear(4, 4), nn.SAGEConv(4, 3), nn.LayerNorm(3)
    model = nn.Sequential(lin, nn.GraphSum(), nn.relu, nn.Sequential(conv, norm), np.tanh)
    expected = np.tanh(norm(conv(graph, nn.relu(nn.GraphSum()(graph, lin(x))))))
    np.testing.assert_allclose(model(graph, x), expected, atol=1e-5)
    np.testing.assert_allclose(gdsl.jit(model)(graph, x), expected, atol=1e-5)
