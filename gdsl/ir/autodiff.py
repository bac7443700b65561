"""Reverse-mode differentiation. It builds IR, so every pass applies to a gradient, this one too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import Node, at_line, walk
from gdsl.ir.leaves import OWN_GRADIENT, STOP_GRADIENT
from gdsl.ir.relations import TOTAL


def varying_with(variables: Iterable[Node], order: Iterable[Node]) -> set[Node]:
    """The `variables`, and those of `order` from which a gradient can reach one."""
    varying = set(variables)
    for node in order:
        if node.is_float and node.op is not STOP_GRADIENT and not varying.isdisjoint(node.args):
            varying.add(node)
    return varying


def backpropagate(output: Node, seed: Node, variables: Sequence[Node]) -> dict[Node, Node]:
    """The gradients of those `variables` that `output` depends on, given its own, `seed`."""
    ends = set(variables)
    order = walk([output], stop=ends.__contains__)
    varying = varying_with(ends, order)
    grads = {output: rows.broadcast(seed, output.shape, output.space)} if output in varying else {}
    for node in reversed(order):
        if node in ends or node not in grads:
            continue
        with at_line(node.line):
            for arg, grad in _contributions(node, grads.pop(node), variables):
                if grad is not None and arg in varying:
                    grad = _fitted(grad, arg, node)
                    grads[arg] = ew.add(grads[arg], grad) if arg in grads else grad
                    if arg.name and grads[arg].args and not grads[arg].name:
                        grads[arg].name = f"d_{arg.name}"
    return grads


def _contributions(
    node: Node, grad: Node, variables: Sequence[Node]
) -> Iterable[tuple[Node, Node | None]]:
    if node.op is OWN_GRADIENT:
        result, *arguments = node.args
        written = zip(arguments, node.attrs["rule"](grad, *arguments))
        derived = backpropagate(result, grad, [*arguments, *variables])
        return (derived | {arg: own for arg, own in written if own is not None}).items()
    assert node.op.gradient is not None, f"{node.op} has no gradient"
    return zip(node.args, node.op.gradient(grad, node))


def _fitted(grad: Node, arg: Node, user: Node) -> Node:
    """Sum a gradient over whatever its argument was repeated along."""
    if isinstance(user.op, ew.Elementwise) or user.op is rows.BROADCAST:
        grad = rows.sum_to(rows.broadcast(grad, user.shape, user.space), arg.shape)
    if arg.space is None and grad.space is not None:
        return TOTAL(grad, reducer=reducers.SUM)
    return rows.broadcast(grad, arg.shape, arg.space)
