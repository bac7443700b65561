"""Gradients across a write to a parameter or buffer: the new value is an autodiff leaf.

No gradient reaches the computation that gave it. As in PyTorch, a parameter is still the same
parameter afterwards, so `gdsl.grad` and autograd add up its uses before and after.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gdsl.ir import elementwise as ew
from gdsl.ir.core import Node, walk
from gdsl.ir.leaves import OWN_GRADIENT, STOP_GRADIENT, variable


class Version(NamedTuple):
    """One value that a parameter has during a step."""

    leaf: Node
    condition: Node | None = None  # of the branch on data that wrote it


def to_earlier_version(grad: Node, earlier: Node) -> list[Node]:
    return [grad]


def new_leaf(value: Node, earlier: Node) -> Node:
    """Equal values written to two parameters give two leaves."""
    return variable(OWN_GRADIENT(stopped(value), earlier, rule=to_earlier_version))


def stopped(x: Node) -> Node:
    if not x.is_float or x.op is STOP_GRADIENT:
        return x
    marked = STOP_GRADIENT(x)
    marked.name = marked.name or x.name
    return marked


def reached(roots: Sequence[Node]) -> set[Node]:
    """What the gradients of `roots` can reach, with the barriers at which they stop."""
    return set(walk(roots, stop=lambda node: node.op is STOP_GRADIENT))


def candidates(versions: Sequence[Version]) -> Sequence[Version]:
    """Those that may be the present one: the last that was surely written, and all after it."""
    return versions[max(i for i, version in enumerate(versions) if version.condition is None) :]


def of_present(versions: Sequence[Version], grads: dict[Node, Node]) -> Node:
    """The gradient of whichever of these candidates is the present one."""
    grad = grads[versions[0].leaf]
    for leaf, condition in versions[1:]:
        grad = ew.where(condition, grads[leaf], grad)
    return grad
