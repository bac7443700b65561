"""Kahan's sum, whose error does not grow with the number of its terms."""

from __future__ import annotations

import math

import numpy as np

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers
from gdsl.ir.core import Node
from gdsl.ir.reducers import Field, Groups, Item, Nodes, Reducer


class CompensatedSum(Reducer):
    """Its state is what rounding has left out of the total so far, and the total."""

    name = "sum"

    def meaning(self, groups: Groups, *operands: np.ndarray) -> np.ndarray:
        return reducers.SUM.meaning(groups, *operands)

    def start(self, item: Item, extras: Nodes) -> list[Field]:
        (total,) = reducers.SUM.start(item, extras)
        return [Field((self, name, total.key), name, total.start) for name in ("lost", "total")]

    def step(self, state: Nodes, item: Item, extras: Nodes) -> Nodes:
        return _added(state[1], ew.add(reducers.SUM.offered(item), state[0]))

    def merge(self, first: Nodes, second: Nodes, extras: Nodes) -> Nodes:
        return _added(first[1], ew.add(second[1], ew.add(first[0], second[0])))


def _added(total: Node, term: Node) -> Nodes:
    new = ew.add(total, term)
    lost = ew.subtract(term, ew.subtract(new, total))
    # An infinite total would leave NaN here, and the next step would pass it on.
    return [ew.where(ew.less(ew.absolute(lost), math.inf), lost, 0), new]


COMPENSATED_SUM = CompensatedSum()
