"""`explain` and `profile`: what a function was compiled to, and where its time goes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError, SourceLine
from gdsl.frontend.api import tracing
from gdsl.frontend.api.functions import Function, Jit
from gdsl.frontend.inspect import text_reports
from gdsl.frontend.program import adapters
from gdsl.ir.core import Node
from gdsl.ir.effects import READ, UPDATE
from gdsl.ir.leaves import CONSTANT, INPUT
from gdsl.ir.printer import Names, format_program, format_type
from gdsl.ir.products import multiply_adds
from gdsl.ir.relations import GATHER, is_graph_end, view
from gdsl.native.host import thread_count
from gdsl.passes.kernels import buffer_of
from gdsl.passes.memory import row_bytes
from gdsl.passes.notes import Note
from gdsl.runtime.binding import Binding
from gdsl.runtime.blas import gemm_rate
from gdsl.runtime.devices import BALANCES, checked_device, current_options

_PROFILE_RUNS = 5


@dataclasses.dataclass(frozen=True)
class Array:
    """A buffer. Its `type` is as in `V[64]`, a row of 64 for each vertex."""

    name: str
    type: str
    bytes: int

    def __str__(self) -> str:
        return f"{self.name}: {self.type}"


class KernelReport:
    """One kernel. `kind` is "advance", "scan", "functor", "edges", "rows", "dense" or "global"."""

    def __init__(
        self, step: Any, once: bool, binding: Binding, describe: Callable[[Node], Array]
    ) -> None:
        step = step.under(binding.options)
        self._step, self._binding, kernel, nest = step, binding, step.kernel, step.nest
        self.name: str = step.sources[0].name
        self.kind: str = kernel.kind
        self.once = once  # it runs only for a new graph or new constants
        self.source = "\n\n".join(source.text for source in step.sources)
        work = [*nest.prologue, *nest.edges, *nest.epilogue, *kernel.members]
        lines = (
            node.line for node in work if node.line and node.args and (node not in kernel.reads)
        )
        self.lines: list[SourceLine] = sorted(set(lines))
        read = [x for x in kernel.reads if x.op is not CONSTANT and (x.space or x.size > 1)]
        self.reads, self.writes = list(map(describe, read)), list(map(describe, kernel.writes))
        gathers = [
            x for x in (*nest.edges, *nest.epilogue) if x.op is GATHER and x not in kernel.reads
        ]
        self.is_graph_work = bool(kernel.index and is_graph_end(kernel.index)) or kernel.kind in (
            "edges",
            "functor",
        )
        # A gathered row is counted for each edge that reads it, and any other buffer once.
        tables = {buffer_of(x.args[0]) for x in gathers}
        moved = [*gathers, *(x for x in read if x not in tables), *kernel.writes]
        self.bytes = sum(_bytes_of(node, binding) for node in moved)
        if kernel.kind == "functor":  # at most, since an update may be in a branch not taken
            touched = (x for x in kernel.work if x.space and x.op in (INPUT, GATHER, READ, UPDATE))
            self.bytes = binding.sizes[kernel.task_space] * sum(map(row_bytes, touched))
        products = [kernel.product] if kernel.product else nest.tiled_products
        counts = ((x, binding.sizes[x.args[0].space] if x.args[0].space else 1) for x in products)
        self.flops = sum(2 * multiply_adds(x) * rows for x, rows in counts)  # of its products
        self.seconds = 0.0  # set by `profile`
        self.repeats: int | None = None  # the position of an earlier kernel with this very code

    @functools.cached_property
    def assembly(self) -> str:
        return self._step.assembly()

    @functools.cached_property
    def details(self) -> dict[str, Any]:
        """What the device has to add, such as a CUDA kernel's registers."""
        return self._step.details(self._binding)

    @functools.cached_property
    def loads(self) -> dict[str, np.ndarray]:
        """For a CUDA pass over edges: under each mapping, the edges that each worker takes."""
        loads = getattr(self._step, "worker_loads", None)
        if not (loads and self._step.kernel.index and self._binding.arrays):
            return {}
        return {name: loads(self._binding, name, "edges")[0].astype(int) for name in BALANCES}

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


def _bytes_of(node: Node, binding: Binding) -> int:
    return row_bytes(node) * (binding.sizes[node.space] if node.space else 1)


class Inspected:
    """A call of one program that is planned but not run. No state changes."""

    def __init__(self, program: Any, binding: Binding, notes: Iterable[Note]) -> None:
        self.program, self.binding, self.notes = program, binding, notes
        streamer = getattr(self.program, "streamer", None)
        self.session = streamer and streamer.session(self.binding)
        if not self.session:
            program.prepare(binding)
            self.program, self.binding, more = program.as_run(binding)
            self.notes = [*notes, *more]
        self._names = Names()

    def describe(self, node: Node, binding: Binding) -> Array:
        whole = node
        if node.space and node.space.fixed and node.space.name.endswith(".rows"):  # a weight
            whole = view(node, None, (node.space.fixed, *node.shape))
        return Array(self._names.of(node), format_type(whole), _bytes_of(node, binding))

    def parts(self) -> Iterable[tuple[Any, bool, Binding]]:
        """Each program of a first call, whether it runs only then, and its binding."""
        if self.session:
            from gdsl.streaming import report

            return report.programs(self.session)
        return ((p, p is not self.program and p.once, self.binding) for p in self.program.parts())

    def kernels(self, part: Any, once: bool, binding: Binding) -> list[KernelReport]:
        describe = functools.partial(self.describe, binding=binding)
        return [KernelReport(step, once, binding, describe) for step in part.executable.steps]


class Planned(NamedTuple):
    """A decorated function is one program, and a compiled PyTorch model any number."""

    name: str
    device: str
    calls: list[Inspected]


def planned(f: Any, args: Sequence[Any], keywords: dict[str, Any], device: str | None) -> Planned:
    options = current_options(args)
    options = options if device is None else options._replace(device=checked_device(device))
    if options.device == "python":
        raise DataError("The 'python' device has no kernels. Choose another, such as 'cpu'.")
    if compiled := getattr(f, "gdsl_compiled", None):
        found = adapters.tensors.programs_of(compiled, args, keywords)
        calls = [
            Inspected(x.runnable(options.device), binding._replace(options=options), x.notes)
            for x, binding in found
        ]
        return Planned(getattr(f, "__name__", type(f).__name__), options.device, calls)
    if isinstance(getattr(f, "__func__", None), Function):
        f, args = f.__func__, (f.__self__, *args)
    function = f if isinstance(f, Function) else Jit(f)
    call = tracing.find(function, function.key, args, keywords, options)
    call.compiled.draw_keys(call.binding, advance=False)
    call.compiled.check_arguments(call.binding)
    only = Inspected(call.compiled.program(options.device), call.binding, call.compiled.notes)
    return Planned(function.__name__, options.device, [only])


class Explanation:
    """Print it, or show it in a notebook. `peak_bytes` leaves out the arguments and the graph."""

    def __init__(self, plan: Planned) -> None:
        self.name, self.device, calls = plan
        self.ir = "\n\n".join(format_program(call.program.outputs) for call in calls)
        self.kernels = [x for call in calls for part in call.parts() for x in call.kernels(*part)]
        first: dict[Any, int] = {}
        for position, kernel in enumerate(self.kernels):
            code = (*(source.structure for source in kernel._step.sources), *kernel.lines)
            if first.setdefault(code, position) != position:
                kernel.repeats, kernel.source = first[code], self.kernels[first[code]].source
        self.notes: list[Note] = list(dict.fromkeys(x for call in calls for x in call.notes))
        self.streaming, self.peak_bytes = None, 0
        for call in calls:
            if call.session:
                from gdsl.streaming import report

                self.streaming = report.streaming(call.session, call.binding)
                peak = self.streaming.peak_bytes
            else:
                peak = call.program.executable.peak_bytes(call.binding)
                peak += call.program.kept_bytes(call.binding)
            self.peak_bytes = max(self.peak_bytes, peak)

    def html(self) -> str:
        """A whole page: the user's lines, the dataflow, and each kernel."""
        from gdsl.frontend.inspect import html_reports

        return html_reports.page(self)

    def _repr_html_(self) -> str:
        from gdsl.frontend.inspect import html_reports

        return html_reports.fragment(self)

    def __repr__(self) -> str:
        return text_reports.explanation_text(self)


class Profile:
    """The best of a few runs of each kernel of a steady call."""

    def __init__(self, plan: Planned) -> None:
        self.name, self.device, calls = plan
        if any(call.session for call in calls):
            raise DataError(
                "`profile` times a call that runs whole, but this one runs in chunks. Profile it "
                "on a graph that fits, with no memory limit and on one rank."
            )
        self.kernels: list[KernelReport] = []
        for call in calls:
            kernels = call.kernels(call.program, False, call.binding)
            runs = [call.program.executable.time_steps(call.binding) for _ in range(_PROFILE_RUNS)]
            for kernel, seconds in zip(kernels, np.min(runs, axis=0).tolist()):
                kernel.seconds = seconds
            self.kernels += kernels
        self.graph_seconds = sum(k.seconds for k in self.kernels if k.is_graph_work)
        self.dense_seconds = sum(k.seconds for k in self.kernels if not k.is_graph_work)
        self.seconds = self.graph_seconds + self.dense_seconds
        self.flops = sum(kernel.flops for kernel in self.kernels)
        is_measured = self.flops and self.device == "cpu"
        self.gemm_rate = gemm_rate(thread_count()) if is_measured else None

    def __repr__(self) -> str:
        return text_reports.profile_text(self)


def explain(
    f: Callable[..., Any], *args: Any, device: str | None = None, **keywords: Any
) -> Explanation:
    """What `f(*args)` compiles to, and why: its IR, kernels and planned memory. It is not run."""
    return Explanation(planned(f, args, keywords, device))


def profile(f: Callable[..., Any], *args: Any, **keywords: Any) -> Profile:
    """Time each kernel of `f(*args)`. Parameters and other state stay as they are."""
    return Profile(planned(f, args, keywords, None))
