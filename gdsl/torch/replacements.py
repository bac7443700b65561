"""What the patch puts in the place of a layer's `forward`, and of `spmm`.

A layer runs as our own version if there is one that fits the call. If not, it is captured.
"""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from gdsl.errors import DeviceError, Error
from gdsl.runtime.devices import set_device
from gdsl.torch import convs, eligibility, forms, reporting
from gdsl.torch.compiling import Capturing
from gdsl.torch.eligibility import LeftToPyG
from gdsl.torch.matrices import matmul


@torch.compiler.assume_constant_result
def note(subject: Any, outcome: str) -> None:
    reporting.log.add(subject, outcome)


@torch.compiler.assume_constant_result
def _is_being_captured() -> bool:
    return reporting.is_capturing()


def _first_line(error: Exception) -> str:
    return error.args[0].partition("\n")[0]


def _attempt(subject: Any, ours: Callable[..., Any], args: Any, keywords: Any) -> Any:
    """A function that gives the result, or None. PyG has its own errors for bad input."""
    try:
        return ours(*args, **keywords)
    except DeviceError as error:
        if set_device():
            raise
        warnings.warn(f"gdsl cannot run here, so PyG's own code does. {error}", stacklevel=2)
        note(subject, "left to PyG: " + _first_line(error))
    except (LeftToPyG, Error) as reason:
        note(subject, "left to PyG: " + _first_line(reason))
    return None


# Where `torch.compile` has given up on the caller, it would still try each function of ours.
_attempt_untraced = torch.compiler.disable(_attempt)


def _in_place_of(theirs: Any, ours: Any, is_method: bool, is_on: Callable[[], bool]) -> Any:
    is_read, joins_graphs = torch.compiler.is_dynamo_compiling, forms.JOINS_GRAPHS
    is_exporting, is_captured, noted = torch.compiler.is_exporting, _is_being_captured, note
    attempt, attempt_untraced, tensor = _attempt, _attempt_untraced, torch.Tensor

    def either(*args: Any, **keywords: Any) -> Any:
        subject, result = args[0] if is_method else theirs, None
        if is_exporting():
            noted(subject, "left to PyG: it is being exported")
        elif is_method and is_captured():
            pass
        elif is_read() and joins_graphs:
            result = attempt(subject, ours, args, keywords)
        elif is_on():
            result = attempt_untraced(subject, ours, args, keywords)
        if result is None:
            return theirs(*args, **keywords)
        return result if isinstance(result, tensor) else result()

    # TorchScript compiles the wrapped source, and looks its names up in these globals. Dynamo
    # counts its compilations for each code object.
    copy = types.FunctionType(
        either.__code__.replace(), theirs.__globals__, closure=either.__closure__
    )
    vars(copy)["is_gdsls"] = True
    return functools.wraps(theirs)(copy)


@functools.cache
def _capturing(forward: Callable[..., Any]) -> Capturing:
    return Capturing(forward)


def of_forward(kind: Any, is_on: Callable[[], bool]) -> Any:
    theirs, written = kind.forward, convs.FORWARDS.get(kind)
    is_known = issubclass(kind, tuple(convs.FORWARDS))

    def captured(why: Exception | None, layer: Any, args: Any, keywords: Any) -> Any:
        """`why` says what our own version lacks."""
        if torch.compiler.is_dynamo_compiling():
            raise LeftToPyG("`torch.compile` is compiling it" if why is None else why.args[0])
        try:
            eligibility.require_capturable(layer, [args, keywords])
        except LeftToPyG as reason:
            first = _first_line(why) if why else "it has its own `forward`" * is_known
            raise LeftToPyG(
                ", and ".join(dict.fromkeys(filter(None, [_first_line(reason), first])))
            ) from None
        call = reporting.Call(layer, by_module=False)
        return functools.partial(_capturing(theirs), call, (layer, *args), keywords)

    def forward(layer: Any, *args: Any, **keywords: Any) -> Any:
        if written is None:
            return captured(None, layer, args, keywords)
        if not torch.compiler.is_dynamo_compiling():
            eligibility.require_worthwhile(kind, layer, *args, **keywords)
        try:
            eligibility.require_unchanged(layer, kind)
            result = written(layer, *args, **keywords)
        except LeftToPyG as why:
            return captured(why, layer, args, keywords)
        note(layer, reporting.ACCELERATED)
        return result

    return _in_place_of(theirs, forward, True, is_on)


def of_spmm(theirs: Any, is_on: Callable[[], bool]) -> Any:
    def product(src: Any, other: Any, reduce: str = "sum") -> Any:
        is_matrix = type(other) in convs.DENSE and other.ndim == 2
        eligibility.require(is_matrix, "the features are not a plain dense matrix")
        eligibility.require_plain_mode(other)
        result = matmul(src, other, reduce)
        note(theirs, reporting.ACCELERATED)
        return result

    return _in_place_of(theirs, product, False, is_on)
