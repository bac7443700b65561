"""Which float32 values of a trace NumPy would hold in float64, and their float64 form.

A float32 call rounds Python numbers, integers and captured float64 arrays, which NumPy does not. A
value that is made of those alone can be built again in float64, when it meets a value that is.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import FLOAT32, FLOAT64, INT64, Node, at_line, walk
from gdsl.ir.leaves import CONSTANT, constant
from gdsl.ir.relations import GATHER, REDUCE, TOTAL, VIEW

_ASKED_FOR = np.dtype(np.float64, metadata={"gdsl": "wide"})  # copies and views keep it


class Origin(enum.IntEnum):
    """Of a float32 value. A result has the greatest of its operands'."""

    WEAK = 0  # only Python numbers, counts and float64 constants
    EXACT = 1  # also integer data or `float(x)`, whose digits matter: it is computed in float64
    ROUNDED = 2  # also float32 data


class WideScalar(np.float64):
    """What `np.float64(1e6)` gives, unlike `np.sqrt(2)`, which asks for no type."""


class Precision:
    """Numeric facts about a trace's values that their dtypes do not record."""

    def __init__(self) -> None:
        self.unrounded: dict[Node, Callable[[], Node]] = {}  # makes an input's float64 twin
        self.integer_types: dict[Node, np.dtype] = {}  # as NumPy has them
        self.whole_numbers: set[Node] = set()  # floats where NumPy has integers
        self.literal_run_differs = False  # then the "python" device evaluates the trace
        self._origins: dict[Node, Origin] = {}
        self._wide: dict[Node, Node] = {}

    def origin(self, node: Node) -> Origin:
        origins = self._origins
        if node in origins:
            return origins[node]
        for part in walk([node], origins.__contains__, _float_operands):
            if part not in origins:
                operands = [origins[x] for x in _float_operands(part)]
                origins[part] = max(operands) if operands else self._origin_of_leaf(part)
        return origins[node]

    def _origin_of_leaf(self, node: Node) -> Origin:
        if node.op is ew.ADOPT:
            return Origin.WEAK if node.args[0].op is CONSTANT else Origin.EXACT
        is_count = node.op is ew.CAST and not node.args[0].is_float and "declared" not in node.attrs
        is_weak = is_count or node.op is CONSTANT or node in self.unrounded
        return Origin.WEAK if is_weak else Origin.ROUNDED

    def is_exact(self, node: Node) -> bool:
        return node.dtype == FLOAT32 and self.origin(node) is Origin.EXACT

    def widened(self, node: Node) -> Node:
        """`node` in float64, with the digits that NumPy would have."""
        if node.dtype != FLOAT32 or self.origin(node) is Origin.ROUNDED:
            return ew.cast(node, FLOAT64)
        wide = self._wide
        for part in walk([node], wide.__contains__, _float_operands):
            if part in wide:
                continue
            with at_line(part.line):
                if part in self.unrounded:
                    wide[part] = self.unrounded[part]()
                elif _float_operands(part):
                    wide[part] = part.with_args(*(wide.get(x, x) for x in part.args))
                else:
                    wide[part] = ew.cast(part.args[0] if part.args else part, FLOAT64)
        return wide[node]

    def finest(self, node: Node) -> Node:
        """The form to compare, or to make an integer of."""
        return self.widened(node) if self.is_exact(node) else node


def _float_operands(node: Node) -> Sequence[Node]:
    """The operands that decide its type, if it can be built again on others."""
    is_plain = node.op.rowwise or node.op in (GATHER, REDUCE, TOTAL, VIEW)
    is_custom = isinstance(node.attrs.get("reducer"), reducers.Custom)
    if not is_plain or is_custom or node.op in (ew.CAST, ew.ADOPT):
        return ()
    return [arg for arg in node.args if arg.is_float]


def fixed(value: Any, dtype: np.dtype) -> Node:
    """A constant of `dtype`, which remembers the digits that float32 drops."""
    array = np.asarray(value)
    dtype = FLOAT64 if dtype.kind == "f" and is_wide_constant(value) else dtype
    uniform = array.size > 1 and array.tobytes() == array.flat[0].tobytes() * array.size
    numbers = array.flat[0] if uniform else array
    node = constant(numbers, dtype)
    if dtype == FLOAT32:
        wide = constant(numbers, FLOAT64)
        if np.frombuffer(node.attrs["data"], dtype).astype(FLOAT64).tobytes() != wide.attrs["data"]:
            node = ew.ADOPT(wide, dtype=dtype)
    elif dtype == INT64 and array.ndim and array.dtype.kind in "iu" and array.dtype != INT64:
        node = ew.CAST(node, dtype=dtype, declared=array.dtype)
    return rows.broadcast(node, array.shape)


def is_wide_constant(value: Any) -> bool:
    is_marked = isinstance(value, np.ndarray) and value.dtype.metadata == _ASKED_FOR.metadata
    return is_marked or isinstance(value, WideScalar)


def as_asked(result: Any, *spelled: Any) -> Any:
    """A library's `result`, marked if its call `spelled` float64, as `np.zeros(3, np.float64)`."""
    if not any(map(_asks_for_float64, spelled)):
        return result
    if type(result) is np.ndarray and result.dtype == FLOAT64:
        return result.view(_ASKED_FOR)
    return WideScalar(result) if type(result) is np.float64 else result


def _asks_for_float64(x: Any) -> bool:
    return x is np.float64 or (type(x) is str and x in ("float64", "f8")) or is_wide_constant(x)
