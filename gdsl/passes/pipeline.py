"""The order of the passes."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.autodiff import backpropagate
from gdsl.ir.core import Node, Rule, rewrite, walk
from gdsl.ir.leaves import VARIABLE, constant, drop_markers
from gdsl.passes import differences, hoist, reassociate, simplify, sparse, typed_weights
from gdsl.passes.contractions import as_linear, expand_small
from gdsl.passes.long_sums import sum_in_blocks

# Rules look at a node and its arguments, never at its users. So a value gets the same form here
# whether it is on the way to a gradient or is returned, and the two share their work.
BEFORE_GRADIENTS: dict[str, tuple[Rule, ...]] = {
    "hoist": (*sparse.RULES, as_linear, *hoist.RULES),
    "reassociate": (*sparse.RULES, *hoist.RULES, *typed_weights.RULES, *reassociate.RULES),
    "sink": (sparse.densify, hoist.sink),
}
AFTER_GRADIENTS: dict[str, tuple[Rule, ...]] = {
    "unmark": (drop_markers, *hoist.RULES),
    "save passes": (reassociate.one_pass_softmax, reassociate.pull_gradient),
    "expand": (differences.narrow_gradient, expand_small, hoist.sink),
    "long sums": (sum_in_blocks,),
}


def run_pass(roots: Sequence[Node], *passes: Sequence[Rule]) -> list[Node]:
    """Each pass in turn. Most nodes outlive a pass, and are simplified only once."""
    simple: set[int] = set()

    def simplified(node: Node) -> Node | None:
        if node.serial not in simple:
            for rule in simplify.RULES:
                if (new := rule(node) or node) is not node:
                    return new
            simple.add(node.serial)
        return None

    for rules in passes:
        roots = rewrite(roots, simplified, *rules)
    return list(roots)


def gradients(output: Node, variables: Sequence[Node]) -> list[Node]:
    """The gradients of a scalar. It is optimised first, since its gradient keeps its form."""
    output, *variables = run_pass([output, *variables], *BEFORE_GRADIENTS.values())
    # An inner gradient has optimised its own copy of a variable, perhaps into another form.
    forms = {_identity(variable): {variable: None} for variable in variables}
    for node in walk([output]):
        forms.get(_identity(node), {})[node] = None
    ends = [node for same in forms.values() for node in same]
    found = backpropagate(output, constant(1, output.dtype), ends)

    def total(variable: Node) -> Node:
        parts = [found[node] for node in forms[_identity(variable)] if node in found]
        return functools.reduce(ew.add, parts) if parts else rows.filled(0, variable.type)

    return list(map(total, variables))


def _identity(node: Node) -> Hashable:
    return node.attrs["token"] if node.op is VARIABLE else node


def optimise(outputs: Sequence[Node]) -> list[Node]:
    return run_pass(outputs, *BEFORE_GRADIENTS.values(), *AFTER_GRADIENTS.values())
