"""What `gdsl train` prints when it is done."""

from __future__ import annotations

import shlex
from typing import Any

import gdsl
from gdsl.training.loop import Result
from gdsl.training.metrics import shown
from gdsl.training.planning import Plan
from gdsl.training.run import Run, as_json
from gdsl.training.settings import Settings
from gdsl.training.task import train_step


class Report:
    def __init__(self, plan: Plan, result: Result) -> None:
        self._plan, (facts, text) = plan, plan.findings()
        self.facts = _facts(plan.settings, plan.meaning.data_name, result) | facts
        self.lines = _summary(plan.settings, plan.meaning.data_name, result) + text.splitlines()

    @property
    def json(self) -> str:
        return as_json(self.facts)

    def save(self, run: Run) -> None:
        run.finish(self.facts)
        files = "--pairs ROWS.csv " * (self._plan.settings.task == "temporal") + "--out FILE.csv"
        self.lines.append(f"Saved. To use it: gdsl predict {shlex.quote(str(run.folder))} {files}")

    def add_profile(self) -> None:
        trainer = self._plan.trainer
        task, model = trainer.task, trainer.model.train()
        arguments = task.step_arguments(model, trainer.optimizer, task.batches(1)[0])
        profile = gdsl.profile(train_step, *arguments)
        kernels = [
            {
                "name": kernel.name,
                "seconds": kernel.seconds,
                "bytes": int(kernel.bytes),
                "lines": [f"{line.file}:{line.number}" for line in kernel.lines],
            }
            for kernel in profile.kernels
        ]
        totals = {"graph_seconds": profile.graph_seconds, "dense_seconds": profile.dense_seconds}
        self.facts["profile"] = totals | {"kernels": kernels}
        self.lines.append(f"\n{profile}")


def _facts(settings: Settings, data_name: str, result: Result) -> dict[str, Any]:
    scores = {
        f"{split}_{name}": getattr(result, split).get(name)
        for split in ("val", "test")
        for name in ("loss", result.metric, *result.val, *result.test)
    }
    return {
        "model": settings.model,
        "task": settings.task,
        "data": data_name,
        "synthetic": settings.data is None,
        "seed": settings.seed,
        "epochs": len(result.history),
        "weight_decay": settings.weight_decay,
        **{name: getattr(result, name) for name in ("best_epoch", "metric")},
        **scores,
        **{name: getattr(result, name) for name in ("epoch_ms", "compile_s", "device")},
    }


def _summary(settings: Settings, data_name: str, result: Result) -> list[str]:
    metric, splits = result.metric, {"test": result.test, "validation": result.val}
    found = [f"{name} {shown(metric, scores[metric])}" for name, scores in splits.items() if scores]
    lines = [
        f"{settings.model} on {data_name} data: {', '.join(found) or 'nothing to score'} "
        f"(epoch {result.best_epoch} of {len(result.history)})"
    ]
    if others := [shown(*pair) for pair in result.test.items() if pair[0] not in ("loss", metric)]:
        lines.append(f"also on test: {', '.join(others)}")
    if result.epoch_ms is not None:
        lines.append(
            f"{result.epoch_ms:.2f} ms an epoch on {result.device}, "
            f"after {result.compile_s:.1f} s of compiling"
        )
    return lines
