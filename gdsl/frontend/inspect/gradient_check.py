"""`check_grad`: gradients against finite differences."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError, GradientError
from gdsl.frontend.api import tracing
from gdsl.frontend.api.functions import Jit
from gdsl.frontend.api.gradients import Gradient
from gdsl.frontend.arrays.state import State
from gdsl.frontend.program import inputs, trees
from gdsl.frontend.program.randomness import randomness
from gdsl.graph.untraced import is_tensor
from gdsl.ir.core import FLOAT32, walk

_DIRECTIONS = 3
# The steps to try, and the tolerance relative to the gradient's length.
_PRECISE, _ROUGH = ((1e-6, 1e-8), 1e-5), ((3e-3, 3e-4), 2e-2)


def check_grad(f: Callable[..., Any], graph: Any, *args: Any, **keywords: Any) -> None:
    """Raise if a gradient of `f(graph, *args)` disagrees with finite differences, and say whose.

    Every float array among `args` is checked, and the parameters of a module. The work is done on
    float64 copies, unless `f` closes over float32 parameters.
    """
    try:
        _check(f, graph, args, keywords, np.dtype(np.float64))
    except DataTypeError:
        _check(f, graph, args, keywords, np.dtype(np.float32))


def _converted(value: Any, dtype: np.dtype) -> Any:
    if hasattr(value, "named_parameters"):
        return copy.deepcopy(value).astype(dtype)
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, _converted(value.__self__, dtype))
    if is_tensor(value):
        value = np.asarray(inputs.array_from(value.detach(), "x"))
    if inputs.is_sparse(value):
        return value.astype(dtype)
    if isinstance(value, np.ndarray | State) or inputs.is_list_of_numbers(value):
        array = np.array(value)
        return array.astype(dtype) if array.dtype.kind == "f" else array
    if isinstance(value, tuple | list | dict):
        return trees.like(value, [_converted(part, dtype) for part in trees.parts(value)])
    return value


def _float_arrays(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if hasattr(value, "named_parameters"):
        yield from ((f"{name}.{key}".lstrip("."), p) for key, p in value.named_parameters().items())
    elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
        yield name, value
    elif isinstance(value, tuple | list | dict):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _float_arrays(part, f"{name}[{key!r}]")


def _filled(template: Any, arrays: Any) -> Any:
    if isinstance(template, tuple | list):
        return tuple(_filled(part, arrays) for part in template)
    if isinstance(template, dict):
        return {key: _filled(part, arrays) for key, part in template.items()}
    return arrays[template.name] if isinstance(template, _Hole) else template


def _floats_in(result: Any) -> list[Any]:
    if isinstance(result, tuple | list | dict):
        parts = result.values() if isinstance(result, dict) else result
        return [array for part in parts for array in _floats_in(part)]
    return [result] if result.dtype.kind == "f" else []


class _Hole:
    """Where an array that is varied goes among the arguments."""

    def __init__(self, name: str) -> None:
        self.name = name


def _check(f: Any, graph: Any, args: Any, keywords: Any, dtype: np.dtype) -> None:
    f, args, keywords = _converted((f, args, keywords), dtype)
    names = Jit(f).argument_names((graph, *args))[1:]
    given = [(getattr(f, "__self__", f), ""), *zip(args, names), *zip(keywords.values(), keywords)]
    varied = dict(pair for value, name in given for pair in _float_arrays(value, name))
    if not varied:
        raise DataError("`check_grad` found no float array or parameter among the arguments.")
    holes = {
        id(array): _Hole(name) for name, array in varied.items() if isinstance(array, np.ndarray)
    }
    template = trees.mapped(lambda x: holes.get(id(x), x), (args, keywords))

    def results(arrays: Any) -> Any:
        positional, named = _filled(template, arrays)
        return _floats_in(f(graph, *positional, **named))

    def projection(arrays: Any, weights: Any) -> Any:
        pairs = zip(results(arrays), weights)
        return sum(np.where(np.isfinite(x), x * weight, 0).sum() for x, weight in pairs)

    def same_dropout(function: Any, *arguments: Any) -> Any:
        with randomness.rewound():
            return function(*arguments)

    random, forward = np.random.default_rng(0), Jit(results)
    centre = same_dropout(forward, varied)
    weights = tuple(np.asarray(random.normal(size=np.shape(x)), dtype) for x in centre)
    grads = same_dropout(Gradient(projection), varied, weights)

    def slope(array: np.ndarray, direction: np.ndarray, step: float) -> float:
        original = array.copy()
        array += step * direction
        moved = same_dropout(forward, varied)
        array[...] = original
        with np.errstate(all="ignore"):
            changes = [(after - before) * w for after, before, w in zip(moved, centre, weights)]
        return sum(np.sum(x, where=np.isfinite(x), dtype=np.float64) for x in changes) / step

    # A cast to float32 rounds in a float64 call too, and would swallow a small step.
    work = walk(tracing.find(forward, forward.key, (varied,), {}).compiled.results)
    rounds = any(node.dtype == FLOAT32 and not node.fixed for node in work)
    coarsest = FLOAT32 if rounds else dtype
    steps, tolerance = _PRECISE if coarsest == np.float64 else _ROUGH
    noise = np.finfo(coarsest).eps * np.sqrt(
        sum(np.sum(np.square(x), where=np.isfinite(x)) for x in centre)
    )
    wrong = []
    for name, value in varied.items():
        array, misses = value.value if isinstance(value, State) else value, []
        for _ in range(_DIRECTIONS):
            direction = np.asarray(random.normal(size=array.shape), dtype)
            derived = np.sum(grads[name] * direction, dtype=np.float64)
            seen = []
            for step in steps:
                ahead, behind = slope(array, direction, step), slope(array, direction, -step)
                # At a kink the two sides differ, and any slope between them is right.
                allowed = (
                    tolerance * np.linalg.norm(grads[name]) + 8 * noise / step + abs(ahead - behind)
                )
                if abs(derived - (ahead + behind) / 2) <= allowed:
                    break
                seen.append((derived, (ahead + behind) / 2))
            else:
                misses.append(seen[0])
        if 2 * len(misses) > _DIRECTIONS:
            wrong.append(
                f"The gradient for `{name}` is wrong: along a random direction it is "
                f"{misses[0][0]:.6g}, but finite differences give {misses[0][1]:.6g}."
            )
    if wrong:
        raise GradientError("\n".join(wrong))
