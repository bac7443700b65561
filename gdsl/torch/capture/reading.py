"""Reads Dynamo's graph into a list of operations, and rewrites some so that they can be fused."""

from __future__ import annotations

import inspect
import operator
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from gdsl.errors import SourceLine
from gdsl.torch.capture.lowering import lower
from gdsl.torch.capture.operations import LeftToPyTorch, Method, Operation, mapped, name_of

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
# The place of an argument that lends only its shape, its type and its device.
_LENDERS = {
    **dict.fromkeys("zeros_like ones_like full_like empty_like rand_like randn_like".split(), 0),
    **dict.fromkeys("new_zeros new_ones new_full new_empty size numel".split(), 0),
    **dict.fromkeys("expand_as view_as reshape_as type_as to".split(), 1),
}
# They change what a tensor is, and Dynamo's examples show only what it became.
_REDEFINING = frozenset(
    "t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ resize_ resize_as_ set_ as_strided_ "
    "detach_ requires_grad_ as_subclass retain_grad register_hook backward grad".split()
)
_STATEMENTS = frozenset(
    "setitem _assert_scalar _assert_async _assert _check _check_is_size".split()
)
_MOST_POSITIONS = 32
_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)\n(?: {4}(.*))?')
_LIBRARY = re.compile(
    re.escape(os.path.dirname(torch.__file__) + os.sep)
    + r"|torch_geometric.(utils|nn.(aggr|dense|norm|pool.glob|conv.message_passing)|experimental)"
    + r"|_(propagate|edge_updater)_\w+\.py$"
)


def stand_in(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty((), dtype=dtype, device=device).expand(shape)


def _positions(mask: torch.Tensor) -> torch.Tensor:
    return mask.nonzero().squeeze(1)


def _picked(x: torch.Tensor, dim: int, positions: list[int]) -> torch.Tensor:
    return torch.stack([x.select(dim, position) for position in positions], dim).contiguous()


def _bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> torch.Tensor:
    """PyTorch's own op cannot be traced with sizes that vary."""
    halfway = torch.einsum("...i,oij->...oj", input1, weight)
    product = (halfway * input2.unsqueeze(-2)).sum(-1).contiguous()
    return product if bias is None else product + bias


def batch_norm(x: torch.Tensor, weight: Any, bias: Any, eps: float) -> tuple[torch.Tensor, ...]:
    """The result, and the batch's own mean and variance."""
    mean, variance = x.new_zeros(x.shape[1]), x.new_zeros(x.shape[1])
    return functional.batch_norm(x, mean, variance, weight, bias, True, 1.0, eps), mean, variance


def _track(rows: int, momentum: float, *tensors: torch.Tensor) -> None:
    if rows:
        tensors[0].lerp_(tensors[2], momentum)
        tensors[1].lerp_(tensors[3], momentum)


class Reader:
    """Build it under the graph's fake mode, while PyTorch still takes guards."""

    def __init__(self, module: torch.fx.GraphModule, path_of: Callable[[str], str]) -> None:
        self.inputs: list[Operation] = []
        self.operations: list[Operation] = []
        self.results: tuple[Any, ...] = ()
        self.tracks_gradients: bool = torch.is_grad_enabled()  # at the end of the graph
        self._path_of = path_of
        self._origin: dict[str, Any] = {}
        # For each symbolic size, the first operation that gives it, or a tensor and an axis.
        self._sizes: dict[Any, Operation | tuple[Operation, int]] = {}
        found: dict[torch.fx.Node, Any] = {}
        for node in module.graph.nodes:
            args, kwargs = mapped(found.__getitem__, (node.args, node.kwargs), torch.fx.Node)
            if node.op == "output":
                self.results = tuple(args[0])
            elif node.target is torch._C._set_grad_enabled:
                (self.tracks_gradients,) = args
            elif node.target is not torch._C._log_api_usage_once:
                found[node] = self._read(module, node, args, kwargs)

    def _read(self, module: Any, node: torch.fx.Node, args: Any, kwargs: Any) -> Any:
        example, target = node.meta.get("example_value"), node.target
        self._origin = {"name": node.name, "line": _line_of(node), "module": self._module_of(node)}
        if node.op == "placeholder":
            self.inputs.append(Operation(None, (), {}, example, node.name))
            return self._noted(self.inputs[-1])
        if node.op == "get_attr":
            return self._held(operator.attrgetter(target)(module), example)
        if node.op == "call_module":
            raise LeftToPyTorch(f"Dynamo did not look inside `{target}`")
        function = Method(target) if node.op == "call_method" else target
        name, makes_sizes = name_of(function).partition(".")[0], "unbacked_bindings" in node.meta
        if "autocast" in name:
            raise LeftToPyTorch("it runs under autocast")
        if name in _REDEFINING or not (_is_value(example) or name in _STATEMENTS):
            raise LeftToPyTorch(f"it calls `{name}`")
        if isinstance(example, torch.Size):
            return tuple(map(self._length, example))
        is_size = isinstance(example, torch.SymInt) and not makes_sizes
        if is_size and example.node._expr in self._sizes:
            return self._length(example)
        if function is functional.batch_norm and (
            result := self._batch_norm(args, kwargs, example)
        ):
            return result
        if function is functional.bilinear:
            function = _bilinear
        if function is operator.getitem and _is_masked(*args):
            ids = example.new_empty(example.shape[:1], dtype=torch.int64)
            ids = self._add(_positions, (args[1],), {}, ids, True)
            return self._add(Method("index_select"), (args[0], 0, ids), {}, example)
        if function is operator.getitem and (pick := _listed_positions(args[1], example)):
            return self._add(_picked, (args[0], *pick), {}, example)
        if (place := _LENDERS.get(name, len(args))) < len(args):
            args = (*args[:place], self._stand_in(args[place], name), *args[place + 1 :])
        return self._add(function, args, kwargs, example, makes_sizes and name != "setitem")

    def _module_of(self, node: torch.fx.Node) -> str:
        """The innermost module that is more than one of PyTorch's or PyG's building blocks."""
        stack = list(node.meta.get("nn_module_stack", {}).values())
        blocks = "torch.nn.", "torch_geometric.nn.aggr", "torch_geometric.nn.dense.linear"
        layers = [path for path, kind in stack if not kind.__module__.startswith(blocks)]
        return self._path_of(layers[-1] if layers else "")

    def _held(self, value: Any, example: Any) -> Operation:
        if torch.is_tensor(value) and example is None:
            raise LeftToPyTorch("it holds a tensor that Dynamo did not trace")
        operation = Operation(lambda: value, (), {}, example, **self._origin)
        self.operations.append(operation)
        return operation

    def _add(
        self, function: Any, args: Any, kwargs: Any, example: Any, makes_sizes: bool = False
    ) -> Operation:
        operation = Operation(function, args, kwargs, example, **self._origin)
        operation.tracks_gradients = self.tracks_gradients
        operation.lowered = lower(operation, makes_sizes)
        operation.has_effect = name_of(function).startswith(("_assert", "_check"))
        self.operations.append(operation)
        return self._noted(operation)

    def _noted(self, operation: Operation) -> Operation:
        example = operation.example
        if isinstance(example, torch.SymInt):
            if not isinstance(self._sizes.get(example.node._expr), Operation):
                self._sizes[example.node._expr] = operation
        elif isinstance(example, torch.Tensor):
            for axis, length in enumerate(example.shape):
                if isinstance(length, torch.SymInt):
                    self._sizes.setdefault(length.node._expr, (operation, axis))
        return operation

    def _length(self, length: Any) -> Any:
        """From where it first appears, so that asking for a size needs no later tensor."""
        if not isinstance(length, torch.SymInt):
            return length
        source = self._sizes[length.node._expr]
        if isinstance(source, Operation):
            return source
        return self._add(Method("size"), source, {}, length)

    def _stand_in(self, lender: Any, user: str) -> Any:
        x = lender.example if isinstance(lender, Operation) else None
        if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
            return lender
        if user.endswith("_like") and memory_order(x) != list(range(x.ndim)):
            return lender
        shape = () if user.startswith("new_") or user in ("type_as", "to") else x.shape
        args = tuple(map(self._length, shape)), x.dtype, x.device
        return self._add(stand_in, args, {}, stand_in(shape, x.dtype, x.device))

    def _batch_norm(self, args: Any, kwargs: Any, example: Any) -> Operation | None:
        """As a function with no effect, and an update of the running statistics."""
        given = inspect.signature(functional.batch_norm).bind(*args, **kwargs)
        given.apply_defaults()
        x, mean, variance, weight, bias, training, momentum, eps = given.args
        if training is not True or mean is None or variance is None:
            return None
        if not mean.example.dtype == variance.example.dtype == example.dtype:
            return None
        examples = example, *(example.new_empty(example.shape[1:2]) for _ in range(2))
        parts = self._add(batch_norm, (x, weight, bias, eps), {}, examples)
        result, *new = (self._add(operator.getitem, (parts, i), {}, examples[i]) for i in range(3))
        rows = self._length(example.shape[0])
        update = self._add(_track, (rows, momentum, mean, variance, *new), {}, None, True)
        assert update.lowered is not None
        update.lowered.written = [update.inputs.index(x) for x in (mean, variance)]
        return result


def memory_order(x: torch.Tensor) -> list[int]:
    """The axes from the outermost in memory. Those of length 1 stay where they are."""

    def example(n: Any) -> int:
        symbols = n.node.expr.free_symbols if isinstance(n, torch.SymInt) else ()
        return int(n.node.expr.xreplace(dict.fromkeys(symbols, 1024)) if symbols else n)

    moving = [axis for axis, n in enumerate(x.shape) if example(n) != 1]
    ordered = iter(sorted(moving, key=lambda axis: -example(x.stride(axis))))
    return [next(ordered) if axis in moving else axis for axis in range(x.ndim)]


def _is_value(example: Any) -> bool:
    """Anything else comes from a call that is there for its effect, such as entering a mode."""
    if isinstance(example, tuple | list):
        return isinstance(example, torch.Size) or any(map(_is_value, example))
    return isinstance(example, (torch.Tensor, *_SYMBOLIC))


def _is_masked(x: Any, key: Any) -> bool:
    if not all(isinstance(y, Operation) and torch.is_tensor(y.example) for y in (x, key)):
        return False
    return (
        x.example.is_floating_point() and key.example.dtype is torch.bool and key.example.ndim == 1
    )


def _listed_positions(key: Any, result: Any) -> tuple[int, list[int]] | None:
    """The axis and the list, for a subscript such as `[:, [1, 2, 0]]` or `[..., [0, 2]]`."""
    if not isinstance(key, tuple) or len(key) < 2 or not isinstance(key[-1], list):
        return None
    *before, positions = key
    is_short = 0 < len(positions) <= _MOST_POSITIONS and all(type(n) is int for n in positions)
    if not is_short or not all(x is Ellipsis or x == slice(None) for x in before):
        return None
    if not result.is_floating_point() or memory_order(result) != list(range(result.ndim)):
        return None
    return -1 if Ellipsis in before else len(before), positions


def _line_of(node: torch.fx.Node) -> SourceLine | None:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    if not frames:
        return None
    file, number, function, text = ([x for x in frames if not _LIBRARY.search(x[0])] or frames)[-1]
    return SourceLine(file, int(number), function, text.strip())
