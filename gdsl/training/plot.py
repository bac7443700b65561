"""The chart of a run's losses and validation metric."""

from __future__ import annotations

import io
from collections.abc import Sequence

from gdsl.errors import import_extra
from gdsl.training.loop import Epoch


def chart(history: Sequence[Epoch], metric: str, best_epoch: int) -> bytes:
    """A PNG image."""
    figure = import_extra("matplotlib.figure", "plot", "The plot").Figure(layout="constrained")
    panels = {"loss": {"training": [epoch.loss for epoch in history]}}
    if history[0].val:
        panels["loss"]["validation"] = [epoch.val["loss"] for epoch in history]
        panels[metric] = {"validation": [epoch.val[metric] for epoch in history]}
    figure.set_size_inches(5 * len(panels), 3.6)
    numbers, marker = [epoch.number for epoch in history], "." if len(history) < 30 else None
    for axes, (name, lines) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items()
    ):
        for label, values in lines.items():
            color = "C0" if label == "training" else "C1"
            axes.plot(numbers, values, label=label, color=color, marker=marker)
        axes.axvline(best_epoch, color="grey", linestyle=":", label="epoch kept")
        axes.set(xlabel="epoch", ylabel=name)
        axes.locator_params(axis="x", integer=True)
        axes.legend(frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
