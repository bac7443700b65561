"""The node, graph and link tasks, their objectives and their metrics."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats

import gdsl
from gdsl import nn
from gdsl.graph.generators import community_graph
from gdsl.io.dataset import Dataset
from gdsl.training import feeds, holding_out, links, metrics, task
from gdsl.training.classifiers import GIN, TwoLayers
from gdsl.training.objectives import Classes, Labels, Regression
from gdsl.training.recipes import Recipe, recipe_for, sized, train, trainer_for
from gdsl.training.task import Options


def fit(model, data, epochs=40, **options):
    return gdsl.fit(model, data, epochs, progress=False, **options)


def net(layer=nn.GCNConv, outputs=3):
    gdsl.seed(0)
    return TwoLayers(layer, 8, outputs, hidden=16)


def rings_and_stars():
    """Class 1 for a star. The features say nothing, and graph 5 has one vertex."""
    sizes = np.random.default_rng(0).integers(4, 12, 90)
    sizes[5], y = 1, np.arange(90) % 2
    members = [
        gdsl.Graph(np.arange(n), np.zeros(n, int) if star else np.roll(np.arange(n), 1), n)
        for n, star in zip(sizes, y)
    ]
    graph, ids = gdsl.batch(member.undirected() for member in members).graph, np.arange(90)
    x, offsets = np.ones((sizes.sum(), 8), "f4"), np.append(0, sizes.cumsum())
    splits = {"train": ids[:61], "val": ids[61:75], "test": ids[75:]}
    return Dataset(graph, x, y, level="graph", node_offsets=offsets, **splits)


def test_ranking_metrics_follow_their_definitions_under_ties():
    rng = np.random.default_rng(0)
    for _ in range(20):
        scores, truth = rng.integers(6, size=30).astype(float), rng.permutation(30) < 7
        pairs_won = scipy.stats.mannwhitneyu(scores[truth], scores[~truth]).statistic
        precisions = [truth[scores >= score].mean() for score in scores[truth]]
        assert metrics.auc(scores, truth) == pytest.approx(pairs_won / (7 * 23))
        assert metrics.average_precision(scores, truth) == pytest.approx(np.mean(precisions))
    assert np.isnan([metrics.auc(scores, truth | True), metrics.auc(scores, truth & False)]).all()


def test_scores_on_small_cases():
    def scores(objective, outputs, targets):
        return objective.scores(objective.metrics, np.array(outputs, "f4"), np.array(targets))

    # Class 0 is the rare one, and its only example is ranked second.
    found = scores(Classes([1, 5]), [[2, 0], [1, 0], [0, 1], [0, 2]], [1, 0, 1, 1])
    assert (found["accuracy"], found["average_precision"]) == (0.75, 0.5)
    assert (found["macro_f1"], found["auc"]) == pytest.approx(((2 / 3 + 4 / 5) / 2, 2 / 3))
    found = scores(Labels(), [[1, 1], [1, -1], [-1, 9]], np.float32([[1, 0], [1, 1], [0, np.nan]]))
    assert (found["micro_f1"], found["macro_f1"], found["auc"]) == pytest.approx((2 / 3, 0.5, 0.5))
    assert found["loss"] == pytest.approx(np.log1p(np.exp([-1, 1, -1, 1, -1])).mean())
    found = scores(Regression([10], [2]), [[0], [1], [7]], np.float32([[9], [15], [np.nan]]))
    assert found == pytest.approx({"loss": 1.25, "mae": 2, "rmse": 5**0.5, "r2": 1 - 5 / 9})


def test_multi_label_training_skips_unknown_labels(small):
    y = np.stack([small.y == 0, small.y < 2, small.y == 2], 1).astype("f4")
    y[::3, 1] = np.nan
    result = fit(net(), replace(small, y=y, label_type="multilabel"), 80)
    assert result.metric == "micro_f1" and result.test["micro_f1"] > 0.85


def test_regression_works_in_the_targets_own_units(small):
    y = 5e4 + 1e3 * np.stack([small.y, -small.y, small.y == 1], 1)
    y[::4, 0] = np.nan
    result = fit(net(), replace(small, y=y, label_type="regression"), 100)
    assert result.metric == "mae" and 10 < result.test["mae"] < 400 and result.test["r2"] > 0.6
    assert result.val["mae"] == min(epoch.val["mae"] for epoch in result.history)


def test_class_weights_find_the_rare_class(small):
    rare = np.flatnonzero(small.y == 2)
    members = np.setdiff1d(np.arange(300), rare[4:])
    data = replace(small, train=members, val=None, test=np.arange(300, 400))
    plain, weighted = (fit(net(), data, class_weights=on) for on in (False, True))
    assert plain.metric == weighted.metric == "average_precision"
    assert weighted.test["macro_f1"] > plain.test["macro_f1"] + 0.1
    assert Classes([90, 8], None).weights.tolist() == pytest.approx([49 / 90, 49 / 8])
    assert Classes([90, 10], None).weights is None


def test_an_epoch_shuffles_every_example_into_one_batch(small):
    batches = task.NodeTask(net(), small, Options(batch_size=16)).batches
    first, again, second = (np.concatenate([b.ids for b in batches(n)]) for n in (1, 1, 2))
    assert [len(batch.ids) for batch in batches(1)] == [16, 16, 8]
    assert sorted(first) == sorted(small.train) and list(first) == list(again) != list(second)


def test_a_sampled_model_is_scored_exactly(small):
    model = net(nn.SAGEConv)
    result = fit(model, small, 20, fanouts=[3, 3], batch_size=16)
    whole = gdsl.sample_neighbors(small.graph, small.test, [-1, -1])
    with gdsl.device("python"):
        logits = model(whole.graph, small.x[whole.node_ids])[: len(small.test)]
    assert result.test["loss"] == pytest.approx(nn.cross_entropy(logits, small.y[small.test]), 1e-4)
    assert result.test_accuracy > 0.85


def test_exact_inference_holds_a_few_layers_whatever_the_depth_and_the_edges():
    def peak(depth, degree):
        model = nn.Sequential(*(nn.SAGEConv(16, 16) for _ in range(depth)))
        inputs = community_graph(20_000, 2, degree)[0], np.zeros((20_000, 16), "f4")
        return gdsl.explain(task.rows_of, model, np.arange(20_000), *inputs).peak_bytes

    assert peak(8, 32) < 1.1 * peak(4, 4) < 6 * 20_000 * 16 * 4


SMALL_GIN = Recipe(sized(GIN, depth=1, hidden=16), 12, task="graph", batch_size=10)


@pytest.mark.parametrize("recipe", [SMALL_GIN, recipe_for("gcn", task="graph")], ids=["gin", "gcn"])
def test_graphs_are_classified_by_their_shape(recipe):
    # In fewer epochs, it is luck whether the batch norms' statistics catch up with the weights.
    recipe = replace(recipe, epochs=30)
    assert train(recipe, rings_and_stars(), progress=False).result.test_accuracy > 0.9


@pytest.mark.parametrize("kind", ["graph", "sampled", "link"])
def test_a_new_batch_compiles_nothing(small, kind, monkeypatch, capsys):
    sampled = Recipe(lambda sizes: net(nn.SAGEConv), fanouts=[3, 3], batch_size=13)
    recipe = {"graph": SMALL_GIN, "sampled": sampled}.get(
        kind, replace(sampled, task="link", batch_size=500)
    )
    trainer = trainer_for(recipe, rings_and_stars() if kind == "graph" else small, 0, 0.0)
    first, *others = (batch for epoch in (1, 2) for batch in trainer.task.batches(epoch))
    monkeypatch.setenv("GDSL_LOG", "compile")
    trainer.task.step(trainer.model.train(), trainer.optimizer, first)
    capsys.readouterr()
    losses = {trainer.task.step(trainer.model, trainer.optimizer, batch) for batch in others}
    assert capsys.readouterr().err == "" and len(losses) == len(others) > 4


def test_the_learning_rate_is_halved_on_schedule():
    recipe = replace(SMALL_GIN, epochs=5, halve_lr_every=2)
    assert train(recipe, rings_and_stars(), progress=False).optimizer.lr == 0.01 / 4


def pairs(src, dst):
    return set(zip(src.tolist(), dst.tolist()))


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("fanouts", [None, [-1, -1]])
def test_no_held_out_edge_reaches_the_model_in_either_direction(directed, fanouts):
    rng = np.random.default_rng(0)
    graph = gdsl.Graph(*rng.integers(30, size=(2, 400)))  # with loops, repeats and two-way pairs
    graph = graph if directed else graph.undirected()
    data = holding_out.with_edge_split(Dataset(graph, rng.random((30, 8), "f4")))
    made = links.LinkTask(net(outputs=4), data, Options(fanouts=fanouts))
    edges, held_out = pairs(graph.src, graph.dst), []
    for ends, is_edge in made.scored.values():
        assert pairs(*ends[:, is_edge]) <= edges and not pairs(*ends[:, ~is_edge]) & edges
        assert is_edge.mean() == 0.5 and (ends[0] != ends[1]).all()
        held_out.append(pairs(*ends[:, is_edge]) | pairs(*ends[::-1, is_edge]))
    assert all(held_out) and not held_out[0] & held_out[1] and made.directed == directed
    seen = edges - held_out[0] - held_out[1]
    assert pairs(made.feed.graph.src, made.feed.graph.dst) == seen
    for batch in made.batches(1):
        is_edge, (src, dst, _, _, x) = made.examples(batch)
        vertex = (feeds.gathered(x)[:, None] == data.x).all(2).argmax(1)
        src, dst = vertex[src], vertex[dst]
        assert pairs(src[is_edge], dst[is_edge]) <= seen
        assert not pairs(src[~is_edge], dst[~is_edge]) & seen


def test_training_is_the_same_whichever_edges_the_test_set_holds(small):
    def history(data):
        return train(replace(recipe_for("gcn", task="link"), epochs=5), data, 0, False).result

    data = holding_out.with_edge_split(small, (0.8, 0, 0.2))
    src, dst, taken = data.graph.src.copy(), data.graph.dst.copy(), pairs(*data.graph._ids.values())
    free = (p for p in itertools.combinations(range(400), 2) if p not in taken)
    others = np.array(list(itertools.islice(free, len(data.test) // 2)))
    src[data.test], dst[data.test] = np.concatenate([others, others[:, ::-1]]).T
    first, second = history(data), history(replace(data, graph=gdsl.Graph(src, dst, 400)))
    assert first.history == second.history and first.test != second.test


def test_links_are_learned_only_where_there_is_something_to_learn(small):
    recipe = replace(recipe_for("gcn", task="link"), epochs=60)
    noise = gdsl.Graph(*np.random.default_rng(0).integers(400, size=(2, 1600)), 400).undirected()
    assert train(recipe, small, progress=False).result.test["auc"] > 0.65
    assert train(recipe, replace(small, graph=noise), progress=False).result.test["auc"] < 0.58


def test_links_on_cora_reach_their_target(published):
    recipe = replace(recipe_for("gcn", task="link"), epochs=200)
    assert train(recipe, published("cora"), progress=False).result.test["auc"] > 0.89


COMPLETE = gdsl.Graph(*np.nonzero(np.ones((5, 5))))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"task": "edge"}, "no task 'edge'"),
        ({}, {"task": "graph"}, "needs many graphs"),
        ({"level": "graph"}, {"task": "node"}, "Its task is 'graph'"),
        ({"level": "graph"}, {"task": "link"}, "needs one graph"),
        ({"level": "graph"}, {"fanouts": [2]}, "takes whole graphs"),
        ({"level": "graph", "node_offsets": [0, 7]}, {}, "must rise from 0"),
        ({}, {"batch_size": 0}, "`batch_size` is 0"),
        ({}, {"fanouts": []}, "`fanouts` is empty"),
        ({"label_type": "multilabel"}, {}, "not the model's 3 outputs"),
        ({"label_type": "multilabel", "y": np.full((400, 3), 2)}, {}, "a label is 0, 1 or NaN"),
        ({"label_type": "regression", "y": np.full((400, 3), np.inf)}, {}, "a target is finite"),
        ({"label_type": "regression", "y": np.ones((400, 3))}, {"class_weights": True}, "meaning"),
        ({"graph": gdsl.Graph([0], [1], 400)}, {"task": "link"}, "too few to split"),
        ({"graph": COMPLETE, "x": np.ones((5, 8), "f4")}, {"task": "link"}, "Every pair"),
        ({"graph": gdsl.Graph(range(9), range(1, 10), 400)}, {"task": "link"}, "an even number"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(small, change, options, message):
    with pytest.raises(gdsl.Error, match=message):
        fit(net(), replace(small, **change), **options)
