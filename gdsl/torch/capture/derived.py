"""What is computed from integer tensors alone, kept for as long as they hold the same integers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gdsl.graph.gpu_arrays import cupy_view, gpu_copy
from gdsl.graph.gpu_grouping import degrees_of, grouping_of
from gdsl.graph.grouping import Grouping
from gdsl.graph.host_views import host_view
from gdsl.native.identity import IdentityCache
from gdsl.runtime.binding import same_contents

_MOST_RESULTS = 64  # of one tensor
_serials = itertools.count()


class Index:
    """Ids that are all in range, and their groupings."""

    def __init__(self, ids: Any, size: int) -> None:
        """`ids` are int32, on the host or on a GPU, and nobody else will change them."""
        self.ids, self._size, self._serial = ids, size, next(_serials)
        self._groupings: dict[int | None, Grouping] = {}

    @functools.cached_property
    def degree(self) -> Any:
        return degrees_of(self.ids, self._size)

    def grouping(self, opposite: Index | None, size: int) -> Grouping:
        key, others = (opposite._serial, opposite.ids) if opposite else (None, None)
        if (found := self._groupings.get(key)) is None:
            if len(self._groupings) > 3:  # the other end may be new in each call
                self._groupings.clear()
            found = self._groupings[key] = grouping_of(self.ids, size, others)
        return found


class Derived:
    """A tensor that does not change, and the forms in which kernels read it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self._arrays: dict[int | None, Any] = {}
        self._indices: dict[tuple[int, bool], Index | None] = {}

    def array(self, axis: int | None) -> Any:
        """With the axis of its rows first."""
        if axis not in self._arrays:
            tensor = self.tensor.movedim(axis, 0) if axis else self.tensor
            self._arrays[axis] = _for_kernels(tensor.contiguous())
        return self._arrays[axis]

    def index(self, size: int, wraps: bool) -> Index | None:
        """None if an id is out of range."""
        if (size, wraps) not in self._indices:
            ids: Any = self.tensor if self.tensor.is_cuda else host_view(self.tensor, "an index")
            ids, found = ids.reshape(-1), None
            least, most = (int(ids.min()), int(ids.max())) if len(ids) else (0, -1)
            if -size * wraps <= least and most < size:
                ids = ids if least >= 0 else ids % size
                is_tensor = torch.is_tensor(ids)
                found = Index(_for_kernels(ids.int()) if is_tensor else ids.astype(np.int32), size)
            if len(self._indices) > 3:
                self._indices.clear()
            self._indices[size, wraps] = found
            return found
        return self._indices.get((size, wraps))


def _for_kernels(tensor: torch.Tensor) -> Any:
    """A contiguous tensor's values, which stay on the GPU if they are there."""
    view = cupy_view(tensor)
    return host_view(tensor, "a tensor") if view is None else gpu_copy(view)


class Snapshot:
    """A copy of an integer input. Results are computed from the copy, and freed with it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with torch.inference_mode(False):
            self.tensor = tensor.clone()  # in the same order, on which a `view` may rely
        self.serial = next(_serials)
        self.results: dict[Any, Any] = {}

    def matches(self, tensor: torch.Tensor) -> bool:
        """By contents, since a tensor's version misses edits through `.data` and `.numpy()`."""
        own = self.tensor
        if own.shape != tensor.shape or own.dtype != tensor.dtype or own.device != tensor.device:
            return False
        if tensor.is_cpu:
            return same_contents(host_view(own, "ids"), host_view(tensor, "ids"))
        return own.equal(tensor)


_snapshots = IdentityCache[Snapshot]()


class Watched:
    """One integer input of a graph. It may be a new tensor that holds what the last one did."""

    def __init__(self) -> None:
        self._last: Snapshot | None = None

    def __call__(self, tensor: torch.Tensor) -> Snapshot:
        own = _snapshots.get(id(tensor))
        found = own or self._last
        if found is None or not found.matches(tensor):
            found = Snapshot(tensor)
        if found is not own:
            _snapshots.keep(tensor, found)
        self._last = found
        return found


_signatures: dict[Any, int] = {}


class Remembered:
    """A function of snapshots and then sizes. Layers that spell it alike share its results."""

    def __init__(
        self, function: Callable[..., Sequence[Any]], signature: Any, tensors: int
    ) -> None:
        self._function, self._tensors = function, tensors
        self._key = _signatures.setdefault(signature, next(_serials))
        self._of_sizes: dict[Any, Any] = {}

    def __call__(self, *args: Any) -> Sequence[Any]:
        snapshots, sizes = args[: self._tensors], args[self._tensors :]
        key = self._key, *[x.serial for x in snapshots], *sizes
        # With the newest, which is likely to be the first to go.
        known = max(snapshots, key=_serial_of).results if snapshots else self._of_sizes
        if (found := known.get(key)) is None:
            with torch.inference_mode(False):
                values = self._function(*[x.tensor for x in snapshots], *sizes)
            if len(known) >= (_MOST_RESULTS if snapshots else 1):
                known.clear()
            found = known[key] = [Derived(x) if torch.is_tensor(x) else x for x in values]
        return found


def _serial_of(snapshot: Snapshot) -> int:
    return snapshot.serial
