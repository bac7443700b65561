"""`--model auto`: train a few sound models, and keep the one that is best on validation."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from gdsl.errors import DataError
from gdsl.frontend.program.randomness import randomness
from gdsl.io.dataset import Dataset
from gdsl.training import holding_out
from gdsl.training.joining import Joined, has_edge_types
from gdsl.training.loop import Trainer
from gdsl.training.metrics import shown
from gdsl.training.plan import Plan
from gdsl.training.progress import say
from gdsl.training.settings import Settings

TOP = 10
# A candidate's trial is bounded in work, and not in seconds, so that the choice can be repeated.
# Work is counted in edges passed over, of which a vertex's dense layers cost as much as 20.
_WORK_IN_A_TRIAL, _WORK_OF_A_VERTEX, _FEWEST_EPOCHS = 150_000_000, 20, 3


def candidates(data: Dataset, task: str) -> list[str]:
    """The simplest first, which wins a tie."""
    if isinstance(data, Joined):
        has_features = data.target_type in data.x if task == "node" else bool(data.x)
    else:
        has_features = data.x is not None
    edges_differ = has_edge_types(data) or data.edge_attr is not None or data.edge_time is not None
    usual = {"node": "diffusion", "graph": "gin", "link": "lightgcn"}[task]
    return [*["mlp"] * has_features, usual, "res-sage", *["edge-aware"] * edges_differ]


def best_plan(settings: Settings, data: Dataset, plan_for: Callable[[Settings], Plan]) -> Plan:
    """The winner's trainer goes on from the end of its trial, as if it had run alone."""
    if settings.task == "link" and holding_out.Ends.of(data).recommends:
        settings = dataclasses.replace(settings, top=settings.top or TOP)
    if settings.task != "link" and data.label_type == "classes" and data.num_classes == 2:
        # Accuracy hardly moves between two uneven classes, and AUC ignores where they are cut.
        settings = dataclasses.replace(settings, select=settings.select or "loss")
    best, compared = None, []
    for name in candidates(data, str(settings.task)):
        plan = plan_for(dataclasses.replace(settings, model=name))
        trainer = plan.trainer
        if "val" not in trainer.task.splits:
            raise DataError("--model auto picks on validation examples, and there are none.")
        say(f"Trying {name}.")
        trainer.train(epochs=_trial_epochs(trainer, data))
        scores = trainer.history[trainer.best_epoch - 1].val
        say(f"  {name}: validation {shown(trainer.metric, scores[trainer.metric])}")
        found = {f"val_{metric}": score for metric, score in scores.items()}
        compared.append({"model": name, "epochs": len(trainer.history), **found})
        if best is None or trainer.best_rank < best[0].trainer.best_rank:
            best = plan, randomness.state()
    assert best is not None
    plan, generator = best
    randomness.restore(generator)
    say(f"Going on with {plan.settings.model}.")
    return plan._replace(settings=dataclasses.replace(plan.settings, candidates=compared))


def _trial_epochs(trainer: Trainer, data: Dataset) -> int:
    task = trainer.task
    takes_whole_graph = data.level != "graph" and task.options.fanouts is None
    passes = len(task.batches(1)) if takes_whole_graph else 1
    work = passes * (data.graph.num_edges + _WORK_OF_A_VERTEX * data.graph.num_dst)
    return max(_WORK_IN_A_TRIAL // work, _FEWEST_EPOCHS)
