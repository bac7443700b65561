"""The maxima and minima of `torch_scatter`, in a form that Dynamo can trace.

They are C++, which it cannot follow. The package's sums and means are Python already,
and its softmax is made of both kinds. PyG is made to call the package wherever it would uncompiled.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator

from gdsl.torch import reporting

_ARGUMENTS = "(Tensor base, int dim, Tensor index, Tensor source, str how) -> Tensor"
_library = torch.library.Library("gdsl", "FRAGMENT")
_is_being_captured = torch.compiler.assume_constant_result(lambda: reporting.is_capturing())


def _winners(base: Any, dim: int, index: Any, source: Any, how: str) -> Any:
    """The position of the first value that is best and beats `base`, or else `source`'s length."""
    base, source, count = base.detach(), source.detach(), source.shape[dim]
    source = source.masked_fill(source.isnan(), -math.inf if how == "amax" else math.inf)
    best = base.scatter_reduce(dim, index, source, how)
    wins = (source == best.gather(dim, index)) & (best != base).gather(dim, index)
    shape = [-1 if axis == dim else 1 for axis in range(source.ndim)]
    positions = torch.arange(count, device=source.device).view(shape).where(wins, count)
    none = torch.full_like(base, count, dtype=torch.int64).masked_fill(base.isnan(), -1)
    found = none.scatter_reduce(dim, index, positions, "amin")
    return found.where(found >= 0, count)


def _first_extreme(base: Any, dim: int, index: Any, source: Any, how: str) -> Any:
    """Unlike in `scatter_reduce`, NaN never wins, and the first of a tie takes all the gradient."""
    winners = _winners(base, dim, index, source, how)
    padded = torch.nn.functional.pad(source, [0, 0] * (source.ndim - 1 - dim) + [0, 1])
    return padded.gather(dim, winners).where(winners < source.shape[dim], base)


_library.define("scatter_winners" + _ARGUMENTS)
_library.impl("scatter_winners", _winners, "CompositeExplicitAutograd")
_library.define("scatter_first_extreme" + _ARGUMENTS)
_library.impl("scatter_first_extreme", _first_extreme, "CompositeImplicitAutograd")


@functools.cache
def _traceable(theirs: Any, how: str) -> Any:
    def extreme(src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None) -> Any:
        is_usual = src.is_floating_point() and index.dtype is torch.int64
        is_usual = is_usual and (out is None or (out.is_contiguous() and not out.requires_grad))
        if not (_is_being_captured() and is_usual and -src.ndim <= dim < src.ndim):
            return theirs(src, index, dim, out, dim_size)
        dim = dim % src.ndim
        index = index[(None,) * dim] if index.ndim == 1 else index
        index = index[(..., *(None,) * (src.ndim - index.ndim))].expand(src.shape)
        worst = torch.finfo(src.dtype).max * (-1 if how == "amax" else 1)
        if out is None:
            if dim_size is None:
                dim_size = int(index.max()) + 1 if index.numel() > 0 else 0
            base = src.new_full((*src.shape[:dim], dim_size, *src.shape[dim + 1 :]), worst)
        else:
            base = out.clone()
        result = torch.ops.gdsl.scatter_first_extreme(base, dim, index, src, how)
        winners = torch.ops.gdsl.scatter_winners(base, dim, index, src.detach(), how)
        return result.masked_fill(result == worst, 0) if out is None else out.copy_(result), winners

    return extreme


@torch.compiler.assume_constant_result
def _caller_may_use_the_package() -> bool:
    """Of the function in which Dynamo has met `_pyg_is_compiling`."""
    caller = InstructionTranslator.current_tx().output.current_tx.parent
    is_installed = sys.modules["torch_geometric.typing"].WITH_TORCH_SCATTER
    return bool(is_installed and caller and "WITH_TORCH_SCATTER" in caller.f_code.co_names)


def _pyg_is_compiling() -> bool:
    """What PyG compiles in the package's place differs at ties, infinities and empty groups."""
    return not (_is_being_captured() and _caller_may_use_the_package())


@functools.cache
def _substitute(theirs: Any, ours: Any) -> None:
    with contextlib.suppress(ValueError):  # the program has a substitute of its own
        torch.compiler.substitute_in_graph(theirs)(ours)


@functools.cache
def _break_the_graph_at_its_ops() -> None:
    """Dynamo would run them on tensors without data, fail, and give up the caller's whole frame."""
    for space, _, name in (x.partition("::") for x in torch._C._dispatch_get_all_op_names()):
        if space == "torch_scatter":
            torch._dynamo.disallow_in_graph(getattr(torch.ops.torch_scatter, name))


def make_traceable() -> None:
    """If the program has imported the package."""
    for name, how in ("scatter_max", "amax"), ("scatter_min", "amin"):
        function = getattr(sys.modules.get("torch_scatter"), name, None)
        # A program may have put its own function or module there, with other rules.
        names = getattr(getattr(function, "__code__", None), "co_names", ())
        if names == ("torch", "ops", "torch_scatter", name):
            _break_the_graph_at_its_ops()
            _substitute(function, _traceable(getattr(torch.ops.torch_scatter, name), how))
    if getattr(sys.modules.get("torch_geometric.typing"), "WITH_TORCH_SCATTER", False):
        _substitute(sys.modules["torch_geometric"].is_compiling, _pyg_is_compiling)
