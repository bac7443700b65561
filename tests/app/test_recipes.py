from dataclasses import replace

import numpy as np
import pytest
from app.tables import read
from cases import with_thorough

import gdsl
from gdsl.graph.generators import community_graph
from gdsl.io.synthetic import community_dataset
from gdsl.training.classifiers import GCNII
from gdsl.training.recipes import NEWER, RECIPES, Sizes, recipe_for, sized, train


@pytest.mark.parametrize("name", with_thorough(RECIPES, {"pna", "edgeconv", "gcnii", "ggnn"}))
def test_every_classifier_learns_from_the_neighbours(name):
    data = community_dataset(800, classes=3, features=8)
    recipe = replace(RECIPES[name], epochs=60)
    if name == "gcnii":
        recipe = replace(recipe, build=sized(GCNII, depth=4))
    model, _, _, result = train(recipe, data, progress=False)
    assert result.test_accuracy > 0.7
    # The same weights do worse with strangers for neighbours.
    rewired = replace(data, graph=community_graph(800, 3, seed=1)[0])
    assert gdsl.fit(model, rewired, 1, lr=0.0, progress=False).val_loss > result.val_loss


def test_the_decay_is_chosen_on_validation(small):
    def run(*decays):
        return train(replace(RECIPES["sgc"], weight_decays=decays), small, progress=False)

    crushed, free, both = run(1e3), run(1e-5), run(1e3, 1e-5, 1e4)
    assert free.result.val_loss < crushed.result.val_loss
    assert (both.weight_decay, both.result.history) == (1e-5, free.result.history)


def test_gcnii_decays_its_graph_layers_more(small):
    recipe = replace(RECIPES["gcnii"], build=sized(GCNII, depth=4), epochs=1)
    model, optimizer, _, _ = train(recipe, small, progress=False)
    groups = [(len(group["params"]), group["weight_decay"]) for group in optimizer.param_groups]
    assert groups == [(4, 5e-4), (4, 0.01)] and len(model.parameters()) == 8


def test_gat_has_its_own_settings_for_pubmed(small):
    cora, pubmed = recipe_for("gat", "cora"), recipe_for("gat", "pubmed")
    assert [(r.lr, r.weight_decays, r.build(small).second.heads) for r in (cora, pubmed)] == [
        (0.005, (5e-4,), 1),
        (0.01, (1e-3,), 8),
    ]


def test_gcn_reaches_its_published_accuracy_on_cora(published):
    data = published("cora")
    runs = [train(RECIPES["gcn"], data, seed, progress=False) for seed in range(3)]
    assert sum(run.result.test_accuracy for run in runs) / 3 > 0.815 - 0.015


@pytest.mark.parametrize("name", [*RECIPES, *NEWER])
def test_every_model_takes_a_width_a_depth_and_a_dropout(name, small):
    def built(**shape):
        recipe = recipe_for(name, task="link")
        return recipe.build(Sizes(small.graph, 8, 3, 4), **shape)

    def size(**shape):
        return sum(parameter.value.size for parameter in built(**shape).parameters())

    if name in ("sgc", "appnp", "diffusion", "lightgcn"):  # their hops have no weights
        assert repr(built(depth=1)) != repr(built(depth=3))
    else:
        assert size(depth=1) < size(depth=2) < size(depth=3)
    if name != "sgc":
        assert size(hidden=8) < size(hidden=16) and built(dropout=0.25).dropout.p == 0.25


@pytest.mark.parametrize("layers", [1, 3])
def test_a_run_predicts_with_the_shape_that_it_was_given(ok, tmp_path, layers):
    shape = "--hidden", 24, "--layers", layers, "--dropout", 0.1
    ok("train", *shape, "--epochs", 2, "--out", tmp_path / "run")
    ok("predict", tmp_path / "run", "--embeddings", tmp_path / "e.csv")
    assert len(read(tmp_path / "e.csv")[0]) == 1 + (24 if layers > 1 else 6)


def test_the_type_and_the_direction_of_an_edge_are_used():
    """A vertex's class is the type of its one out-edge, and nothing else tells it."""
    rng, ids = np.random.default_rng(0), np.arange(300)
    y, graph = rng.integers(3, size=300), gdsl.Graph(ids, rng.integers(300, size=300))
    data = gdsl.Dataset(
        graph, np.ones((300, 1), "f4"), y, None, ids[:150], ids[150:200], ids[200:],
        edge_type=y, relation_names=tuple("abc"),
    )  # fmt: skip
    recipe = replace(recipe_for("edge-aware"), epochs=60, lr=0.02, shape={"hidden": 16, "depth": 1})
    assert train(recipe, data, progress=False).result.test_accuracy > 0.95
