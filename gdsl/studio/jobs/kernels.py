"""The jobs on one layer: checking it, and showing the kernels that it becomes."""

from __future__ import annotations

import ast
import functools
import importlib.util
import os
import textwrap
import tokenize
from collections.abc import Callable
from typing import Any

import numpy as np

import gdsl

PASSES = ("forward", "backward")
_TRIAL_VERTICES = 24
_NO_COMPILER = """\
// PTX needs the extra `gdsl[cuda-compiler]`, but no GPU.
// In a clone, run `pip install '.[cuda-compiler]'` and start the studio again."""


def _layer(script: Any, data: Any, inputs: int) -> Any:
    gdsl.seed(0)
    return script.build_model(inputs, data.num_classes)[0]


def _weights(custom: Any) -> list[np.ndarray]:
    return [weight.value for weight in custom.weights.values()]


def check(script: Any, data: Any, inputs: int, outputs: int, gradients: bool) -> dict[str, Any]:
    """What is wrong with a custom layer's `shape` or `gradients`, if it compiles at all."""
    layer, rng, count = _layer(script, data, inputs), np.random.default_rng(0), _TRIAL_VERTICES
    # Directed, so that taking in-edges for out-edges shows.
    src, dst = rng.integers(count, size=(2, 3 * count))
    graph = gdsl.Graph(src, dst, count)
    x = rng.standard_normal((count, inputs), np.float32)
    result = layer(graph, x)
    if not isinstance(result, np.ndarray) or result.ndim != 2 or result.dtype.kind != "f":
        return {"shape": f"The function must give one row of {outputs} floats for each vertex."}
    if result.shape[1] != outputs:
        return {
            "shape": f"The function gives {result.shape[1]} numbers for each vertex, but the "
            f"layer's width is {outputs}. Change one of them."
        }
    try:
        if gradients:
            gdsl.check_grad(layer.function, graph, x, *_weights(layer))
    except AssertionError as error:
        if not isinstance(error, gdsl.Error):
            raise
        return {"gradients": str(error)}
    return {}


def require_finite(script: Any, data: Any) -> dict[str, Any]:
    """Raises if the untrained layers give NaN or infinity on the data, at the line that does."""
    model = script.prepare(data)[0].eval()
    if not np.isfinite(model(data.graph, data.x)).all():
        with gdsl.debug():
            model(data.graph, data.x)
    return {}


def _explained(layer: Any, data: Any, inputs: int, outputs: int, part: str, device: str) -> Any:
    x, grad = (np.zeros((data.graph.num_nodes, width), np.float32) for width in (inputs, outputs))
    if part == "forward" and hasattr(layer, "function"):  # the kernel then has the user's names
        return gdsl.explain(layer.function, data.graph, x, *_weights(layer), device=device)
    if part == "forward":
        return gdsl.explain(layer, data.graph, x, device=device)

    def backward(layer: Any, graph: Any, x: Any, grad: Any) -> Any:
        return (layer(graph, x) * grad).sum()

    return gdsl.explain(gdsl.grad(backward, (0, 2)), layer, data.graph, x, grad, device=device)


def kernels(script: Any, data: Any, inputs: int, outputs: int, own: list[int]) -> dict[str, Any]:
    """By "forward cpu" and so on. Of the script's lines, only the user's `own` are shown."""
    layer, found = _layer(script, data, inputs), {}

    def is_shown(line: Any) -> bool:
        return line.number in own if line.file == script.__file__ else line.file != __file__

    for part in PASSES:
        for device in ("cpu", "cuda"):
            explanation = _explained(layer, data, inputs, outputs, part, device)
            found[f"{part} {device}"] = {
                "notes": list(dict.fromkeys(f"{x.action}: {x.text}" for x in explanation.notes)),
                "kernels": [_described(kernel, is_shown) for kernel in explanation.kernels],
            }
    return found


def ptx(
    script: Any, data: Any, inputs: int, outputs: int, part: str, position: int
) -> dict[str, Any]:
    layer = _layer(script, data, inputs)
    kernel = _explained(layer, data, inputs, outputs, part, "cuda").kernels[position]
    if not importlib.util.find_spec("numba_cuda"):
        return {"text": _NO_COMPILER}
    return {"text": kernel.assembly or "// This product is a call of cuBLAS, and has no PTX."}


def _described(kernel: Any, is_shown: Callable[[Any], bool]) -> dict[str, Any]:
    excerpts: dict[tuple[str, int, str], list[int]] = {}
    for line in filter(is_shown, kernel.lines):
        excerpts.setdefault((line.file, *_function_around(line)), []).append(line.number)
    return {
        "name": kernel.name,
        "kind": kernel.kind,
        "once": kernel.once,
        "source": kernel.source,
        "excerpts": [
            {"file": os.path.basename(file), "first": first, "code": text, "marked": marked}
            for (file, first, text), marked in excerpts.items()
        ],
        "loads": {
            name: {"busiest": int(load.max()), "mean": float(load.mean()), "workers": len(load)}
            for name, load in kernel.loads.items()
        },
    }


def _function_around(line: Any) -> tuple[int, str]:
    """The first line's number, and the text."""
    text, spans = _functions(line.file)
    around = [span for span in spans if line.number in span]
    span = min(around, key=len, default=range(line.number, line.number + 1))
    return span.start, textwrap.dedent("\n".join(text[span.start - 1 : span.stop - 1]))


@functools.lru_cache(32)
def _functions(file: str) -> tuple[list[str], list[range]]:
    with tokenize.open(file) as stream:
        text = stream.read()
    spans = [
        range(node.lineno - len(node.decorator_list), (node.end_lineno or 0) + 1)
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.FunctionDef)
    ]
    return text.split("\n"), spans
