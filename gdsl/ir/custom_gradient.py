"""The gradient of `gdsl.reduce`: the chain rule through its fold, from the last edge to the first.

Other association orders give the same value, but at a tie they send the gradient to other edges. So
all the edges' gradients must come from the same order.
"""

from __future__ import annotations

from collections.abc import Sequence

from gdsl.ir import elementwise as ew
from gdsl.ir import rows, ties
from gdsl.ir.autodiff import backpropagate
from gdsl.ir.core import Node
from gdsl.ir.leaves import ROW_ID, placeholder, variable
from gdsl.ir.reducers import Custom, Recurrence
from gdsl.ir.relations import SCAN, gather


def gradients(grad: Node, node: Node) -> list[Node | None]:
    """For the value on the edges, the initial value, and what `combine` closes over."""
    (index, _, value, initial, *captured), reducer = node.args, node.attrs["reducer"]
    if not (nudged := ties.nudged(reducer)):
        return _through_fold(grad, node, reducer, value, [initial, *captured])
    zeros = rows.filled(0, initial.type._replace(space=None))
    order = ew.cast(ew.add(ROW_ID(space=index.space), 1), value.dtype)
    nudge = rows.broadcast(ew.multiply(order, nudged.direction), value.shape)
    of_pair, *rest = _through_fold(
        ties.paired(grad, zeros),
        node,
        nudged.reducer,
        ties.paired(value, nudge),
        [ties.paired(initial, zeros), *captured],
    )
    return [of_pair and ties.halves(of_pair)[0], *rest]


def _through_fold(
    grad: Node, node: Node, reducer: Custom, value: Node, extras: Sequence[Node]
) -> list[Node | None]:
    (index, active), space, captured = node.args[:2], node.attrs["space"], extras[1:]

    def scan(how: Custom, *operands: Node, backwards: bool) -> Node:
        return SCAN(index, active, *operands, reducer=how, space=space, backwards=backwards)

    # For each edge: the state before it, and the gradient of the state after it.
    before = scan(reducer, value, *extras, backwards=False)
    after = scan(_backward_step(reducer), before, value, grad, *captured, backwards=True)
    inputs = [variable(x) for x in (value, *captured)]
    stepped = reducer.combine(before, inputs[0], [gather(x, index) for x in inputs])
    found = backpropagate(stepped, ew.where(active, after, 0), inputs)
    return [found.get(inputs[0]), None, *map(found.get, inputs[1:])]


def _backward_step(reducer: Custom) -> Recurrence:
    """From the gradient of `combine(state, value)` to that of `state`."""
    state = reducer.parameters[0]
    grad = placeholder(state.type)
    earlier = backpropagate(reducer.body, grad, [state]).get(state) or rows.filled(0, state.type)
    return Recurrence((grad, *reducer.parameters), earlier)
