"""Checks that a patched layer's call can run on kernels with the same result, and would gain."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch_geometric.nn import GCNConv, GINConv, GraphConv, MessagePassing, SAGEConv, aggr
from torch_geometric.nn.dense.linear import Linear

from gdsl.frontend.program import trees
from gdsl.torch.autograd import unsupported_mode
from gdsl.torch.compiling import MESSAGE_HOOKS, Survey


class LeftToPyG(Exception):
    """With the reason why."""


_STEPS = "message aggregate update message_and_aggregate edge_update".split()
_DRIVERS = "propagate edge_updater".split()
_METHODS = frozenset(_STEPS + _DRIVERS)
_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}

# Below this many values on the edges, PyG gathers and adds them in less time than it takes us to
# check, group and lay out a new graph. Attention and repeated steps cost it more than that.
_LEAST_VALUES = 400_000
# On a GPU, PyG takes hardly longer for this many than for none, in any layer.
_LEAST_CUDA_VALUES = 50_000_000
# Below this many, Dynamo's guards and our own checks take as long as all of PyG's ops.
_LEAST_CAPTURED_VALUES = 25_000
_LEAST_EDGES = 16  # with fewer, no number of calls is likely to repay the seconds of compiling
_TOO_SMALL = "the call is too small to gain"
_ONE_PASS = (GCNConv, SAGEConv, GINConv, GraphConv)
_PATIENCE = 20  # small graphs in a row, none of them used twice
_streaks: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
_surveys: weakref.WeakKeyDictionary[Any, Survey] = weakref.WeakKeyDictionary()


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise LeftToPyG(reason)


def require_worthwhile(
    base: type, layer: Any, x: Any = None, edge_index: Any = None, *_: Any, **__: Any
) -> None:
    """That the graph is no toy, nor one of a stream too small to repay their preparation."""
    if not isinstance(edge_index, torch.Tensor) or edge_index.ndim != 2 or torch._C._is_tracing():
        return
    edges = edge_index.shape[1] if edge_index.layout is torch.strided else edge_index._nnz()
    require(edges >= _LEAST_EDGES, _TOO_SMALL)
    x = x[0] if type(x) is tuple and x else x
    if isinstance(x, torch.Tensor) and x.ndim == 2 and (x.is_cuda or base in _ONE_PASS):
        width = layer.out_channels if base is GCNConv else x.shape[1]
        _require_repaid(layer, edge_index, edges * width)


def _require_repaid(layer: Any, edge_index: torch.Tensor, values: int) -> None:
    if values >= (_LEAST_CUDA_VALUES if edge_index.is_cuda else _LEAST_VALUES):
        return
    streak = _streaks.get(layer) or _streaks.setdefault(layer, [lambda: None, 0])
    streak[:] = weakref.ref(edge_index), 0 if streak[0]() is edge_index else streak[1] + 1
    require(streak[1] <= _PATIENCE, "each call brings a new graph, too small to gain")


def require_capturable(layer: Any, arguments: Any) -> None:
    """That capturing this call would gain, by the values that PyG would hold on its edges."""
    tensors = [x for x in trees.leaves(arguments) if isinstance(x, torch.Tensor)]
    floats = [x for x in tensors if x.is_floating_point()]
    ids = [x for x in tensors if not x.is_floating_point() and x.ndim == 2 and len(x) == 2]
    require(all(x.layout is torch.strided for x in tensors), "it is given a sparse tensor")
    for x in floats:
        require_plain_mode(x)
    require_no_hooks(layer)
    require(ids, "it is given no `edge_index`")
    widths = [x.numel() // x.shape[-2] for x in floats if x.ndim > 1 and x.shape[-2]]
    outputs = getattr(layer, "out_channels", 1)
    values = sum(x.shape[1] for x in ids) * max([outputs if type(outputs) is int else 1, *widths])
    require(values >= _LEAST_CAPTURED_VALUES, _TOO_SMALL)
    _require_repaid(layer, ids[0], values)
    survey = _surveys.get(layer) or _surveys.setdefault(layer, Survey())
    if obstacle := survey.obstacle([layer]):
        raise LeftToPyG(obstacle)


def require_plain_mode(x: torch.Tensor) -> None:
    if not torch.compiler.is_dynamo_compiling() and (mode := unsupported_mode()):
        raise LeftToPyG(f"it runs under {mode}")
    require(not torch.is_autocast_enabled(x.device.type), "it runs under autocast")
    if x.dtype is not torch.float32 and x.dtype is not torch.float64:
        raise LeftToPyG(f"the features are {x.dtype}")


def require_no_hooks(layer: MessagePassing) -> None:
    require(not layer._explain, "it is being explained")
    require(layer._decomposed_layers == 1, "it has `decomposed_layers`")
    for hooks in MESSAGE_HOOKS:
        if getattr(layer, hooks):
            raise LeftToPyG("it has a hook on its message passing")
    require(
        not (modules._global_forward_hooks or modules._global_forward_pre_hooks)
        and not (modules._global_backward_hooks or modules._global_backward_pre_hooks),
        "there is a hook on all modules",
    )


def require_unchanged(layer: MessagePassing, base: type) -> None:
    """That `layer` passes its messages as PyG's class `base` does."""
    require_no_hooks(layer)
    require(layer.node_dim in (0, -2), "it has its own `node_dim`")
    if name := _own_method(layer, base):
        raise LeftToPyG(f"it has its own `{name}`")


@torch.compiler.assume_constant_result
def _own_method(layer: MessagePassing, base: type) -> str | None:
    owner = type(layer) if vars(layer).keys().isdisjoint(_METHODS) else layer
    for name in _STEPS:
        method = getattr(owner, name)
        method = getattr(method, "__func__", method)
        if method is not getattr(base, name) or not _is_pygs(method):
            return name
    for name in _DRIVERS:
        # PyG generates these for each class, in a module that it names after them.
        method = getattr(owner, name)
        if not _is_pygs(method) and not getattr(method, "__module__", "").endswith(f"_{name}"):
            return name
    return None


def _is_pygs(method: Any) -> bool:
    # By its globals, which `functools.wraps` does not copy.
    return getattr(method, "__globals__", {}).get("__name__", "").startswith("torch_geometric.")


def _is_plain(module: torch.nn.Module) -> bool:
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in vars(module)
    )


def reduction_of(layer: MessagePassing, is_matrix: bool) -> str:
    module = layer._modules.get("aggr_module")
    how = _REDUCTIONS.get(type(module))
    if how is None or not _is_plain(module):
        raise LeftToPyG(
            f"it aggregates with a {type(module).__name__}" + (", which has a hook" if how else "")
        )
    # On a matrix, PyG goes by the name instead, or else ignores the stored values.
    if is_matrix and layer.fuse and layer.aggr.replace("add", "sum") != how:
        raise LeftToPyG("its `aggr` and its `aggr_module` differ")
    # A scatter shares a tie's gradient, and a sparse product gives it to the first entry.
    return f"a{how}" if how in ("max", "min") and not is_matrix else how


def linear(layer: MessagePassing, name: str) -> tuple[Any, Any] | None:
    """The weight and the bias of one of its linear maps, if it has that one."""
    module = layer._modules.get(name)
    if module is None:
        return None
    if type(module) is not Linear and type(module) is not torch.nn.Linear:
        raise LeftToPyG(f"its `{name}` is a {type(module).__name__}")
    if not _is_plain(module):
        is_lazy = torch.nn.parameter.is_lazy(module.weight)
        raise LeftToPyG(f"its `{name}` " + ("has no size yet" if is_lazy else "has a hook"))
    return module.weight, module.bias


def plain_network(network: Any) -> tuple[Any, ...]:
    """For linear maps and ReLUs alone: each map's weight and bias, and None for each ReLU."""
    is_sequence = type(network) is torch.nn.Sequential and _is_plain(network)
    steps = list(network) if is_sequence else [network]
    kinds = Linear, torch.nn.Linear, torch.nn.ReLU
    if not all([type(step) in kinds and _is_plain(step) for step in steps]):
        return ()
    return tuple([None if type(x) is torch.nn.ReLU else (x.weight, x.bias) for x in steps])
