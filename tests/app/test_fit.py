from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

import gdsl
from gdsl import nn
from gdsl.runtime.cpu import CpuExecutable
from gdsl.training import loop
from gdsl.training.classifiers import TwoLayers


def gcn():
    gdsl.seed(0)
    return TwoLayers(nn.GCNConv, 8, 3, hidden=16)


def fit(model, data, epochs=5, **options):
    return gdsl.fit(model, data, epochs, progress=False, **options)


def accuracy(model, data, ids):
    return np.mean(model(data.graph, data.x).argmax(1)[ids] == data.y[ids])


def test_it_learns_and_reports_on_stderr(small, capsys):
    model = gcn()
    result = gdsl.fit(model, small, epochs=60)
    assert [epoch.number for epoch in result.history] == list(range(1, 61))
    assert result.history[-1].loss < result.history[0].loss / 2
    assert result.test_accuracy == accuracy(model, small, small.test) > 0.85
    assert result.epoch_ms > 0 and result.compile_s > 0 and result.device == "cpu"
    out, err = capsys.readouterr()
    assert out == "" and "60/60" in err


@pytest.mark.parametrize("select", ["accuracy", "loss"])
def test_it_stops_early_and_restores_the_best_weights(small, select):
    model = gcn()
    result = fit(model, small, 500, lr=0.2, patience=7, select=select)
    losses = [epoch.val_loss for epoch in result.history]
    accuracies = [epoch.val_accuracy for epoch in result.history]
    assert len(losses) == max(np.argmin(losses), np.argmax(accuracies)) + 1 + 7
    if select == "loss":
        assert result.best_epoch == np.argmin(losses) + 1
    else:
        assert accuracies[result.best_epoch - 1] == max(accuracies)
    loss = nn.cross_entropy(model(small.graph, small.x)[small.val], small.y[small.val])
    assert loss == pytest.approx(result.val_loss, rel=1e-4)
    assert loss != pytest.approx(losses[-1], rel=1e-3)


def test_an_interruption_restores_the_best_weights(small, monkeypatch):
    seen, status = [], loop._status

    def interrupt(epoch, metric):
        seen.append(epoch.val_loss)
        if len(seen) > np.argmin(seen) + 3:
            raise KeyboardInterrupt
        return status(epoch, metric)

    monkeypatch.setattr(loop, "_status", interrupt)
    model = gcn()
    with pytest.raises(KeyboardInterrupt):
        fit(model, small, 500, lr=0.2, select="loss")
    loss = nn.cross_entropy(model(small.graph, small.x)[small.val], small.y[small.val])
    assert loss == pytest.approx(min(seen), rel=1e-4)


def test_test_labels_do_not_steer_training(small):
    y = small.y.copy()
    y[small.test] = (y[small.test] + 1) % 3
    first, second = fit(gcn(), small, 30), fit(gcn(), replace(small, y=y), 30)
    assert (first.history, first.best_epoch) == (second.history, second.best_epoch)
    assert first.test_accuracy > 0.5 > second.test_accuracy


def test_masks_lists_and_unlabelled_vertices(small):
    y = small.y.astype(float)
    y[small.test] = np.nan
    other = replace(
        small,
        x=small.x.tolist(),
        y=y[:, None],
        train=np.isin(np.arange(400), small.train),
        val=small.val.tolist(),
        test=None,
    )
    result = fit(gcn(), other)
    assert result.history == fit(gcn(), small).history
    assert result.test_accuracy is None


def test_without_validation_the_last_epoch_is_kept(small):
    result = fit(gcn(), replace(small, val=None))
    assert (result.best_epoch, result.val_accuracy, result.history[0].val_loss) == (5, None, None)


@pytest.mark.parametrize("sparse", [False, True])
def test_the_users_arrays_stay_theirs(small, sparse):
    data = replace(small, x=scipy.sparse.csr_matrix(small.x)) if sparse else small
    first = fit(gcn(), data)
    values = [data.x.data, data.x.indices, data.x.indptr] if sparse else [data.x]
    assert all(a.flags.writeable for a in (*values, data.y, data.train, data.val, data.test))
    values[0] *= 2
    assert fit(gcn(), data).history[0].loss != first.history[0].loss


def test_an_optimizer_of_ones_own_is_used(small):
    model = gcn()
    result = fit(model, small, optimizer=nn.Adam(model.parameters(), lr=0.0))
    assert len({epoch.val_loss for epoch in result.history}) == 1


def test_edge_features_reach_a_model_that_takes_them(small):
    class Weighted(nn.Module):
        def __init__(self):
            gdsl.seed(0)
            self.layer = nn.GCNConv(8, 3)

        def forward(self, graph, x, weights):
            return self.layer(graph, x, weights)

    ones = np.ones(small.graph.num_edges, "f4")
    linked, cut = (fit(Weighted(), replace(small, edge_attr=w), 40) for w in (ones, 0 * ones))
    assert linked.test_accuracy > cut.test_accuracy + 0.05


def test_a_loss_that_is_not_finite_stops_training(small):
    with pytest.raises(gdsl.Error, match=r"loss became (nan|inf) in epoch 1\b"):
        fit(gcn(), small, lr=1e30)


def _changed(array, position, value):
    array = array.astype(np.result_type(array, value))
    array[position] = value
    return array


@pytest.fixture
def no_kernels(monkeypatch):
    run = CpuExecutable.run

    def refuse(self, binding):
        assert not self.steps, "a kernel ran"
        return run(self, binding)

    monkeypatch.setattr(CpuExecutable, "run", refuse)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: {"y": _changed(d.y, d.test[3], 3)}, r"is 3, .* `data.test`.* 3 classes"),
        (lambda d: {"y": _changed(d.y, d.train[3], -1)}, r"is -1, .* `data.train`"),
        (lambda d: {"y": _changed(d.y, d.val[3], 0.5)}, r"is 0.5, .* `data.val`"),
        (lambda d: {"y": d.y[1:]}, r"`data.y` has shape \(399,\)"),
        (lambda d: {"y": d.y.astype(str)}, "`data.y` must hold integer classes"),
        (lambda d: {"y": None}, "`data.y` is missing"),
        (lambda d: {"x": d.x[1:]}, r"`data.x` has shape \(399, 8\), but the graph has 400"),
        (lambda d: {"x": d.x[:, 1:]}, r"\b7\b"),
        (lambda d: {"x": _changed(d.x, (17, 2), np.nan)}, "Row 17 of `data.x` holds nan"),
        (
            lambda d: {"x": scipy.sparse.csr_matrix(_changed(d.x, (17, 0), np.inf))},
            "Row 17 of `data.x` holds inf",
        ),
        (lambda d: {"train": []}, "`data.train` holds no vertices"),
        (lambda d: {"test": [400]}, r"`data.test\[0\]` is 400"),
        (lambda d: {"val": [-1]}, r"`data.val\[0\]` is -1"),
        (lambda d: {"val": np.ones(7, bool)}, r"mask `data.val` has shape \(7,\)"),
        (lambda d: {"train": np.arange(400) % 2}, "more than once"),
        (lambda d: {"test": d.train[:1]}, "in both `data.train` and `data.test`"),
        (lambda d: {"graph": None}, "no `gdsl.Graph`"),
    ],
)
def test_bad_data_is_reported_before_any_kernel(small, no_kernels, change, message):
    with pytest.raises(gdsl.Error, match=message):
        fit(gcn(), replace(small, **change(small)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "`epochs` is 0"),
        ({"epochs": 2.5}, "`epochs` must be a whole number"),
        ({"patience": 0}, "`patience` is 0"),
        ({"patience": 3}, "`patience` needs validation"),
        ({"select": "f1"}, "`select` is 'f1'"),
        ({"lr": -1.0}, "`lr` is -1"),
        ({"optimizer": "adam"}, "`optimizer` is 'adam'"),
        ({"optimizer": nn.SGD([nn.Parameter([0.0])]), "lr": 0.1}, "give `lr`"),
    ],
)
def test_bad_options_are_named(small, no_kernels, options, message):
    with pytest.raises(gdsl.Error, match=message):
        fit(gcn(), replace(small, val=None), **options)


def test_a_model_must_give_a_row_for_each_vertex(small):
    class Pooled(nn.Linear):
        def forward(self, graph, x):
            return (x @ self.weight).sum(0)

    with pytest.raises(gdsl.Error, match=r"`Pooled` must return .* \(vertices, classes\)"):
        fit(Pooled(8, 3), small)
