"""What one call gives a program: an array for each input, and a size for each space."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from gdsl.graph.gpu_arrays import GpuArray
from gdsl.graph.grouping import Grouping
from gdsl.ir.core import Node, Space, walk
from gdsl.ir.evaluate import Evaluator
from gdsl.ir.leaves import INPUT, SIZE, Port
from gdsl.runtime.devices import RunOptions
from gdsl.runtime.foreign import ForeignArray
from gdsl.runtime.ranks import ALONE
from gdsl.runtime.residency import on_host

T = TypeVar("T")

ON_GPU = frozenset([ForeignArray, GpuArray])


class Binding(NamedTuple):
    arrays: dict[Port, np.ndarray]
    sizes: dict[Space, int]
    # For each index that is reduced along: its grouping, given the number of groups.
    groupings: dict[Port, Callable[[int], Grouping]]
    options: RunOptions = RunOptions()


def stays_on_gpu(binding: Binding) -> bool:
    """Whether the call runs on a real GPU. One that may be cut into blocks is cut on the host."""
    options = binding.options
    return options.device == "cuda" and options.memory_limit is None and options.ranks is ALONE


class Formulas:
    """Values that NumPy computes from a binding."""

    def __init__(self, roots: Sequence[Node]) -> None:
        order = walk(roots)
        self._roots = roots
        self._inputs = [node for node in order if node.op is INPUT]
        self.ports: list[Port] = [node.attrs["port"] for node in self._inputs]
        spaces = (node.attrs["space"].root if node.op is SIZE else node.space for node in order)
        self.spaces = [space for space in dict.fromkeys(spaces) if space]
        self.integers_only = not any(node.is_float for node in self._inputs)

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._roots, set(self._inputs))

    def reads_the_gpu(self, binding: Binding) -> bool:
        """Whether NumPy would have to fetch an input that kernels could read where it lies."""
        kinds = map(type, map(binding.arrays.__getitem__, self.ports))
        return not ON_GPU.isdisjoint(kinds) and stays_on_gpu(binding)

    def __call__(self, binding: Binding, watch: Any = None) -> list[np.ndarray]:
        given = {x: on_host(binding.arrays[port]) for x, port in zip(self._inputs, self.ports)}
        return self._evaluator(given, binding.sizes, watch)


class Memo(Generic[T]):
    """Remembers a result for as long as the inputs that it came from are the same.

    A fixed array is known by its identity, and the entry goes when the array does. Any other array
    is compared with a copy, so that changing it in place never gives a stale result.
    """

    def __init__(self, formulas: Formulas) -> None:
        self._fixed = [port for port in formulas.ports if port.kind == "fixed"]
        self._compared = [port for port in formulas.ports if port.kind != "fixed"]
        self._spaces = formulas.spaces
        self._entries: dict[tuple[int, ...], tuple[Any, list[int], list[Any], T]] = {}

    def get(self, binding: Binding, compute: Callable[[Binding], T]) -> T:
        fixed = [binding.arrays[port] for port in self._fixed]
        compared = [_comparable(binding.arrays[port], binding) for port in self._compared]
        key, sizes = tuple(map(id, fixed)), [binding.sizes[space] for space in self._spaces]
        entry = self._entries.get(key)
        if entry and entry[1] == sizes and all(map(_is_same, entry[2], compared)):
            return entry[3]
        copies = [a if type(a) is GpuArray else a.copy() for a in compared]
        result, entries = compute(binding), self._entries
        watchers = [weakref.ref(array, lambda _: entries.pop(key, None)) for array in fixed]
        entries[key] = watchers, sizes, copies, result
        return result


def _comparable(array: Any, binding: Binding) -> Any:
    """Integers on the GPU are compared there. gdsl's own never change, and need no comparison."""
    if type(array) is GpuArray:
        return array
    if type(array) is ForeignArray and array.dtype.kind != "f" and stays_on_gpu(binding):
        return array
    return on_host(array)


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is GpuArray or type(b) is GpuArray:
        return a is b
    if type(a) is ForeignArray or type(b) is ForeignArray:
        return type(a) is type(b) and a.equals(b)
    return same_contents(a, b)


def same_contents(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.nbytes <= 1 << 16:
        return a.tobytes() == b.tobytes()
    bits = f"u{a.itemsize}"  # so that NaN equals itself
    return bool((a.view(bits) == b.view(bits)).all())
