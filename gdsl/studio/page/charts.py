"""ECharts options. Charts are drawn on a canvas, tooltips included, so no text becomes HTML."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gdsl.studio.runs import Run

_COLOURS = "#4f46e5 #e8820c #0d9f8a #dc3d6b #2b93d9 #84a817 #9b51d0 #8a5a3c #d4b106 #64748b".split()
_MOST_POINTS = 300
_TEXT = {"color": "#667085", "fontSize": 11, "hideOverlap": True}


def colour(position: int) -> str:
    return _COLOURS[position % len(_COLOURS)]


def curve(run: Run, of: str) -> dict[str, Any]:
    """`of` is "losses" or "accuracies". The first and the latest epoch are always there."""
    values, count = getattr(run, of), len(run.losses)
    epochs = [*range(1, count, count // _MOST_POINTS + 1), count] if count else []
    scale, digits = (100, 1) if of == "accuracies" else (1, 4)
    points = [[epoch, round(values[epoch - 1] * scale, digits)] for epoch in epochs]
    return {"type": "line", "name": f"run {run.number}", "data": points, "showSymbol": count == 1}


def curves(runs: Sequence[Run], chosen: Run, of: str) -> dict[str, Any]:
    is_share = of == "accuracies"

    def series(run: Run) -> dict[str, Any]:
        width, opacity = (2, 1) if run is chosen else (1.3, 0.55)
        return curve(run, of) | {
            "color": colour(run.number - 1),
            "z": 2 + (run is chosen),
            "lineStyle": {"width": width, "opacity": opacity},
        }

    axis = {"type": "value", "axisLine": {"show": False}, "axisTick": {"show": False}}
    return {
        "animation": False,
        "grid": {"left": 38, "right": 16, "top": 10, "bottom": 22},
        "tooltip": {"trigger": "axis", "renderMode": "richText", "confine": True},
        "xAxis": axis
        | {"axisLabel": _TEXT, "splitLine": {"show": False}, "splitNumber": 3, "minInterval": 1},
        "yAxis": axis
        | {
            "axisLabel": _TEXT | {"formatter": "{value}%" if is_share else "{value}"},
            "splitLine": {"lineStyle": {"color": "#eceef3"}},
            "splitNumber": 4,
            **({"min": 0, "max": 100, "interval": 25} if is_share else {}),
        },
        "series": list(map(series, runs)),
    }


def scatter(points: list[list[Any]], classes: list[str]) -> dict[str, Any]:
    by_class: dict[int, list[list[float]]] = {}
    for x, y, label in points:
        by_class.setdefault(label, []).append([x, y])
    axis = {"show": False, "min": "dataMin", "max": "dataMax"}
    return {
        "animation": False,
        "grid": dict.fromkeys(("left", "right", "top", "bottom"), 8),
        "tooltip": {"renderMode": "richText", "formatter": "class {a}", "confine": True},
        "xAxis": axis,
        "yAxis": axis,
        "series": [
            {
                "type": "scatter",
                "name": classes[label],
                "data": members,
                "symbolSize": 4,
                "itemStyle": {"color": colour(label), "opacity": 0.7},
            }
            for label, members in by_class.items()
        ],
    }
