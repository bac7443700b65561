"""The backend that Dynamo hands its graphs to."""

from __future__ import annotations

import collections
import os
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator

from gdsl.errors import DeviceError
from gdsl.runtime.devices import set_device
from gdsl.torch import reporting
from gdsl.torch.autograd import unsupported_mode
from gdsl.torch.capture import effects
from gdsl.torch.capture.lengths import Lengths
from gdsl.torch.capture.operations import LeftToPyTorch, Operation, failure, tensors_in
from gdsl.torch.capture.plans import NO_GAIN, Plan
from gdsl.torch.capture.reading import Reader

_MOST_VALUES = 3  # of a width. With more it is taken for a length, which needs no new plan
_planning = threading.RLock()


class Captured:
    """One graph. It gets a plan for each set of widths, and new lengths need none."""

    def __init__(self, module: torch.fx.GraphModule, examples: Sequence[Any]) -> None:
        self._original, self._plans = module.forward, dict[tuple[Any, ...], Any]()
        self._reason, self._widths = "", dict[Any, int]()  # the place of each among the inputs
        self._seen: dict[Any, set[int]] = collections.defaultdict(set)
        self._tracks = self._tracks_after = torch.is_grad_enabled()
        self._paths = _module_paths()
        # A weight, which tells apart the modules that share this graph.
        self._anchor = next(
            (i for i, x in enumerate(examples) if isinstance(x, torch.nn.Parameter)), None
        )
        self._anchor_path = (
            "" if self._anchor is None else reporting.path_of(examples[self._anchor])
        )
        self._home, self._left = self._paths(""), dict[str, reporting.Outcomes]()
        self._break = _break_of(module)
        try:
            self._read(module, examples)
        except LeftToPyTorch as reason:
            self._reason = str(reason)
        except Exception as error:
            self._reason = failure(error)
        del self._paths  # which holds the caller's variables

    def _read(self, module: torch.fx.GraphModule, examples: Sequence[Any]) -> None:
        if torch._C._is_any_autocast_enabled():
            raise LeftToPyTorch("it runs under autocast")
        for x in tensors_in(list(examples)):
            if type(x) not in (torch.Tensor, torch.nn.Parameter):
                raise LeftToPyTorch(f"it is given a {type(x).__name__}")
        fakes = tensors_in([node.meta.get("example_value") for node in module.graph.nodes])
        if not fakes:
            raise LeftToPyTorch(NO_GAIN)
        mode = fakes[0].fake_mode
        with mode, mode.shape_env.ignore_fresh_unbacked_symbols():
            reader = Reader(module, self._paths)
        self._inputs, self._tracks_after = reader.inputs, reader.tracks_gradients
        operations = [*reader.operations, Operation(None, reader.results, {}, None)]
        self._tracks = any(x.tracks_gradients for x in reader.operations if x.lowered)
        effects.see_through_idle_dropouts(operations)
        effects.order_effects(self._inputs, operations)
        for operation in operations if not self._tracks else ():
            operation.tracks_gradients = True  # the mode sees to it
        self._operations, same = effects.share_structure(self._inputs, effects.needed(operations))
        self._lengths = Lengths([*self._inputs, *self._operations], same)
        floats = [x for x in fakes if x.is_floating_point()] or fakes
        self._device = max(floats, key=lambda x: (not x.is_cpu, x.ndim)).device
        given = {
            self._lengths.of(x.example): i
            for i, x in enumerate(self._inputs)
            if isinstance(x.example, torch.SymInt)
        }
        self._widths = {symbol: given[symbol] for symbol in self._lengths.widths if symbol in given}
        if not self._lengths.indexed:
            is_half = any(x.dtype in (torch.float16, torch.bfloat16) for x in floats)
            raise LeftToPyTorch(f"it computes in {floats[-1].dtype}" if is_half else NO_GAIN)

    def _planned(self, args: Sequence[Any]) -> tuple[Any, reporting.Outcomes]:
        with _planning:
            for symbol, place in self._widths.items():
                self._seen[symbol].add(args[place])
            self._widths = {
                x: i for x, i in self._widths.items() if len(self._seen[x]) <= _MOST_VALUES
            }
            if not self._reason:
                try:
                    known = {symbol: args[place] for symbol, place in self._widths.items()}
                    plan = Plan(self._inputs, self._operations, self._lengths, known, self._device)
                    return self._plans.setdefault(self._key(args), (plan.run, self._outcomes(plan)))
                except Exception as error:
                    self._reason = failure(error)
        return None, self._all_left(self._reason)

    def _key(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([(place, args[place]) for place in self._widths.values()])

    def _all_left(self, reason: str) -> reporting.Outcomes:
        if reason not in self._left:
            self._left[reason] = self._with_break([(self._home, f"left to PyTorch: {reason}")])
        return self._left[reason]

    def _outcomes(self, plan: Plan) -> reporting.Outcomes:
        lines = [(x.module, reporting.ACCELERATED) for x in plan.fused]
        for x in self._operations:
            is_work = not x.base and any(y.is_floating_point() for y in tensors_in(x.example))
            if is_work and (reason := plan.reasons.get(x)):
                place = f" at {os.path.basename(x.line.file)}:{x.line.number}" if x.line else ""
                is_general = reason == NO_GAIN or reason.startswith("it computes in")
                what = reason if is_general else f"`{x.title}`{place}, since {reason}"
                lines.append((x.module, f"left to PyTorch: {what}"))
        return self._with_break(lines)

    def _with_break(self, lines: list[tuple[str, str]]) -> reporting.Outcomes:
        lines += [(self._home, self._break)] if self._break else []
        return reporting.Outcomes(list(dict.fromkeys(lines)), self._anchor_path)

    def __call__(self, *args: Any) -> Any:
        run, outcomes = self._plans.get(self._key(args)) or self._planned(args)
        if run and (mode := unsupported_mode()):
            run, outcomes = None, self._all_left(f"it runs under {mode}")
        elif run and not self._device_works():
            run, outcomes = None, self._all_left("the GPU cannot be used")
        reporting.ran(outcomes, None if self._anchor is None else args[self._anchor])
        if run is None:
            return self._original(*args)
        torch._C._set_grad_enabled(self._tracks)
        try:
            return run(*args)
        finally:
            torch._C._set_grad_enabled(self._tracks_after)

    def _device_works(self) -> bool:
        if self._device.type != "cuda" or set_device():
            return True
        from gdsl.runtime.cuda.drivers import driver_for

        try:
            with torch.cuda.device(self._device):
                driver_for("cuda")
        except DeviceError as error:
            warnings.warn(f"gdsl cannot run here, so PyTorch's own ops do. {error}", stacklevel=2)
            return False
        return True


def _break_of(module: torch.fx.GraphModule) -> str:
    why = getattr(module, "compile_subgraph_reason", None)
    if not (why and why.graph_break):
        return ""
    frame = why.user_stack[-1] if why.user_stack else None
    place = f" at {os.path.basename(frame.filename)}:{frame.lineno}" if frame else ""
    return f"Dynamo breaks the graph{place}: {why.reason.strip().partition(chr(10))[0]}"


def _module_paths() -> Callable[[str], str]:
    """From Dynamo's expression for a module, or none, to that module's path in the model."""
    frame = InstructionTranslator.current_tx()
    scope = {"L": frame.f_locals, "G": frame.f_globals}

    def path_of(expression: str) -> str:
        try:
            module = (
                eval(re.sub(r"\.(\d+)", r"._modules['\1']", expression), dict(scope))
                if expression
                else frame.f_locals.get("self")
            )
        except Exception:  # such as one that the traced code itself made
            module = None
        return reporting.path_of(module)

    return path_of


def backend(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """What `torch.compile(model, backend="gdsl")` calls."""
    return Captured(module, examples)
