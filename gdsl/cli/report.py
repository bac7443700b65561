"""The final report of `gdsl train`, as text and as JSON."""

from __future__ import annotations

import shlex
from typing import Any

import gdsl
from gdsl.training.loop import Baseline, Result
from gdsl.training.metrics import shown
from gdsl.training.plan import Plan
from gdsl.training.run import Run, as_json
from gdsl.training.settings import Settings
from gdsl.training.task import train_step


class Report:
    def __init__(self, plan: Plan, result: Result) -> None:
        self._plan, (facts, text) = plan, plan.findings()
        self.facts = _facts(plan.settings, plan.meaning.data_name, result) | facts
        # The temporal task's own scores have EdgeBank's beside them.
        for name in (name for name in facts if name.startswith("test_")):
            self.facts["baseline"][name] = facts.get(f"edgebank_{name}")
        summary = _summary(plan.settings, plan.meaning.data_name, result)
        self.lines = [*_comparison(plan.settings), *summary, *text.splitlines(), *result.warnings]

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
    def scores(of: Result | Baseline) -> dict[str, float | None]:
        names = "loss", result.metric, *result.val, *result.test
        return {f"{s}_{name}": getattr(of, s).get(name) for s in ("val", "test") for name in names}

    chosen = {name: getattr(settings, name) for name in ("top", "candidates")}
    return {
        "model": settings.model,
        "task": settings.task,
        "data": data_name,
        "synthetic": settings.data is None,
        "seed": settings.seed,
        "epochs": len(result.history),
        "weight_decay": settings.weight_decay,
        **{name: getattr(result, name) for name in ("best_epoch", "metric")},
        **scores(result),
        "baseline": {"name": result.baseline.name, **scores(result.baseline)},
        "warnings": result.warnings,
        **{name: value for name, value in chosen.items() if value},
        **{name: getattr(result, name) for name in ("epoch_ms", "compile_s", "device")},
    }


def _comparison(settings: Settings) -> list[str]:
    lines = []
    for tried in settings.candidates or ():
        scores = [shown(k[4:], v, settings.top) for k, v in tried.items() if k.startswith("val_")]
        chosen = "  <- chosen" * (tried["model"] == settings.model)
        lines.append(
            f"  {tried['model']:<11} {', '.join(scores[::-1])} ({tried['epochs']} epochs){chosen}"
        )
    by = f", by {settings.select}" if settings.select else ""
    return [f"Models compared on validation{by}:", *lines] if lines else []


def _summary(settings: Settings, data_name: str, result: Result) -> list[str]:
    metric, top = result.metric, settings.top

    def headline(of: Result | Baseline) -> str:
        splits = {"test": of.test, "validation": of.val}
        return ", ".join(f"{k} {shown(metric, v[metric], top)}" for k, v in splits.items() if v)

    def others(of: Result | Baseline) -> list[str]:
        found = [
            shown(name, of.test[name], top) for name in result.test if name not in ("loss", metric)
        ]
        return [f"  also on test: {', '.join(found)}"] if found else []

    lines = [
        f"{settings.model} on {data_name} data: {headline(result) or 'nothing to score'} "
        f"(epoch {result.best_epoch} of {len(result.history)})",
        *others(result),
    ]
    if found := headline(result.baseline):
        lines += [f"baseline, {result.baseline.name}: {found}", *others(result.baseline)]
    if result.epoch_ms is not None:
        lines.append(
            f"{result.epoch_ms:.2f} ms an epoch on {result.device}, "
            f"after {result.compile_s:.1f} s of compiling"
        )
    return lines
