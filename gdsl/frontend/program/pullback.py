"""Splits a program into forward and backward parts, for another library's autograd.

The forward part saves the values that it materialises anyway. The backward part runs later, once
the gradients of the results are known.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import NamedTuple

from gdsl.errors import CompileError, DataTypeError, Error
from gdsl.frontend.program.builder import ProgramBuilder
from gdsl.frontend.program.lowering import from_optimised
from gdsl.frontend.program.versions import reached, to_earlier_version
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.autodiff import varying_with
from gdsl.ir.core import Node, at_line, substitute, walk
from gdsl.ir.host import HostOp
from gdsl.ir.leaves import INPUT, OWN_GRADIENT, Port, input_of, variable
from gdsl.ir.relations import REDUCE, TOTAL
from gdsl.passes import costs, pipeline, recompute
from gdsl.runtime.binding import Formulas
from gdsl.runtime.program import Runnable

_MOST_PARTS = 3  # of a backward part, each of which has kernels to compile


class Gradients(NamedTuple):
    """The gradients of some inputs, in terms of further inputs, the seeds."""

    variables: dict[Port, Node]  # every input that can have a gradient, the seeds too
    seeds: list[Port | None]  # the gradient of each result that varies
    nodes: dict[Port, Node]  # for the inputs that a result depends on
    refusal: Error | None = None  # raised only if a gradient is asked for

    @classmethod
    def of(cls, results: Sequence[Node], variables: dict[Port, Node]) -> Gradients:
        ends = set(variables.values())
        order = walk(results, stop=ends.__contains__) if ends else []
        varying = varying_with(ends, order)
        seeds = [Port("grad", x.type) if x in varying else None for x in results]
        marked = {seed: variable(input_of(seed)) for seed in seeds if seed}
        if not marked:
            return cls(variables, seeds, {})
        terms = (_total(ew.mul_no_nan(x, marked[seed])) for x, seed in zip(results, seeds) if seed)
        # One that is only detached gets no gradient, not zeros, so that no optimiser decays it.
        attached = reached(results).intersection(order)
        used = {port: node for port, node in variables.items() if node in attached}
        nodes = pipeline.gradients(functools.reduce(ew.add, terms), list(used.values()))
        return cls(variables | marked, seeds, dict(zip(used, nodes)))

    @classmethod
    def of_program(cls, builder: ProgramBuilder, results: Sequence[Node]) -> Gradients:
        variables = {port: node for port, (_, node) in builder.tensors.items() if node.is_float}
        checks = dict(builder.checks)
        try:
            attached = reached(results) if variables and builder.trained else set()
            for node in builder.trained:
                if node in attached:
                    raise DataTypeError(
                        f"A tensor needs a gradient, but `{node.name}` is a parameter of gdsl's, "
                        "which PyTorch would never train. Use `gdsl.torch.wrap(module)`, freeze "
                        "it, or call under `torch.no_grad()`."
                    )
            found = cls.of(results, variables)
            added = [check.fault for key, check in builder.checks.items() if key not in checks]
            if not set(Formulas(added).ports).isdisjoint(found.seeds):
                raise CompileError(
                    "A hand-written gradient computes an index from `grad`.",
                    "PyTorch cannot use it. Take the gradient with `gdsl.grad`.",
                )
            builder.refuse_unusable(list(found.nodes.values()))
        except Error as error:
            builder.checks = checks
            return cls({}, [], {}, error.with_traceback(None))
        return found


def _total(x: Node) -> Node:
    x = rows.reshape(rows.fold(rows.SUM, x, range(len(x.shape))), ())
    return TOTAL(x, reducer=reducers.SUM) if x.space else x


class Pullback:
    """`forward` gives the outputs that are not states, and then a value for each of `kept`.

    `backward` takes those and the seeds, and gives a gradient for each of `wanted`.
    """

    def __init__(
        self,
        outputs: Sequence[Node],
        states: Sequence[Port],
        gradients: Gradients,
        wanted: Sequence[Port],
        device: str,
    ) -> None:
        self.wanted, self.seeds, self.device = wanted, gradients.seeds, device
        self._variables, self._all_wanted = gradients.variables, wanted
        self._results = outputs[: len(self.seeds)]
        self._gradients = [gradients.nodes[port] for port in wanted]
        optimised = pipeline.optimise([*outputs, *self._gradients])
        outputs, grads = optimised[: len(outputs)], optimised[len(outputs) :]
        kept = _worth_keeping(outputs, grads, self.seeds, device)
        self.kept = [Port(node.name or node.op.name, node.type) for node in kept]
        first_state = len(outputs) - len(states)
        self.forward = from_optimised(
            [*outputs[:first_state], *kept, *outputs[first_state:]], states, device
        )
        self._from_kept = dict(
            zip(wanted, substitute(grads, dict(zip(kept, map(input_of, self.kept)))))
        )
        # All the inputs that the gradients depend on, even through what is kept.
        self.inputs = set(Formulas([*grads, *self._gradients]).ports).difference(self.seeds)
        self._again: dict[tuple[Port, ...], Pullback] = {}
        self._parts: dict[frozenset[Port], Pullback] = {}

    @functools.cached_property
    def backward(self) -> Runnable:
        with at_line(None):
            return from_optimised([self._from_kept[x] for x in self.wanted], (), self.device)

    @functools.cached_property
    def _seeds_of(self) -> dict[Port, set[Port | None]]:
        pairs = zip(self.wanted, self._gradients)
        return {port: set(self.seeds).intersection(Formulas([x]).ports) for port, x in pairs}

    def depends_only_on(self, port: Port, seeds: set[Port]) -> bool:
        """Whether its gradient comes from these seeds alone."""
        return bool(self._seeds_of[port]) and self._seeds_of[port] <= seeds

    def only(self, asked: set[Port]) -> Pullback:
        """With the same forward part, and a backward part that gives at least these gradients."""
        key = frozenset(asked)
        if (
            len(asked) < len(self.wanted)
            and key not in self._parts
            and len(self._parts) < _MOST_PARTS
        ):
            part = copy.copy(self)
            vars(part).pop("backward", None)
            pairs = [pair for pair in zip(self.wanted, self._gradients) if pair[0] in asked]
            part.wanted, part._gradients = [x for x, _ in pairs], [x for _, x in pairs]
            part._again, part._parts, self._parts[key] = {}, {}, part
        return self._parts.get(key, self)

    def again(self, wanted: tuple[Port, ...]) -> Pullback:
        """For second derivatives: its forward part gives these gradients from inputs and seeds.

        Where it can, it has further seeds for this one's results. A loss on both, as on energies
        and forces, then goes back through the network once.
        """
        if wanted not in self._again:
            rules = {x.attrs["rule"] for x in walk(self._gradients) if x.op is OWN_GRADIENT}
            if rules - {to_earlier_version}:
                raise CompileError(
                    "PyTorch cannot take a second derivative through a hand-written gradient.",
                    "Nest `gdsl.grad`, or leave out `create_graph=True`.",
                )
            # If a seed varies, the results' own gradients cannot be known in time.
            joins = set(wanted).isdisjoint(self.seeds)
            joins &= all(x.op is not OWN_GRADIENT for x in walk(self._results))
            results = [*self._gradients, *(self._results if joins else ())]
            ports = dict.fromkeys([*wanted, *(self._all_wanted if joins else ())])
            with at_line(None):
                found = Gradients.of(
                    results, {x: self._variables[x] for x in ports if x in self._variables}
                )
                used = [port for port in ports if port in found.nodes]
                self._again[wanted] = Pullback(self._gradients, (), found, used, self.device)
        return self._again[wanted]


def _worth_keeping(
    outputs: Sequence[Node], grads: Sequence[Node], seeds: Sequence[Port | None], device: str
) -> list[Node]:
    """What the gradients need of the forward part's buffers, and of reductions that fit in it."""
    late: set[Node] = set()
    for node in walk(grads):
        if not late.isdisjoint(node.args) or (node.op is INPUT and node.attrs["port"] in seeds):
            late.add(node)
    stored, both = recompute.must_store(walk(outputs), outputs, device), walk([*outputs, *grads])
    in_both = recompute.must_store(both, [*outputs, *grads], device)
    stored |= costs.kept_on_edges(both, in_both, {x for x in late if x.op is INPUT})

    def is_kept(node: Node) -> bool:
        is_dear = node.op in (REDUCE, TOTAL) or isinstance(node.op, HostOp)
        return (node in stored or is_dear) and not (node in late or node.fixed)

    return list(filter(is_kept, walk(grads, stop=is_kept)))
