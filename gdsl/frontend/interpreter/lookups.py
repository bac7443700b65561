"""Tracing `in` and dict lookups. A data-dependent key is compared with each entry in turn."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays import casts, indexing, text
from gdsl.frontend.arrays.numbers import is_number
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, is_numeric
from gdsl.frontend.interpreter import catching
from gdsl.frontend.interpreter.frames import Choice
from gdsl.frontend.language.branches import Unusable, select
from gdsl.frontend.language.edge_reductions import mapped, total
from gdsl.frontend.language.handles import Handle, as_id
from gdsl.frontend.language.sequences import varies

if TYPE_CHECKING:
    from gdsl.frontend.interpreter.calls import Interpreter

_MOST_ENTRIES = 128
_ABSENT = object()
_HASHED: tuple[type, ...] = (dict, set, frozenset, type({}.keys()))


def is_data(key: Any) -> bool:
    if isinstance(key, tuple):
        return any(map(is_data, key))
    return isinstance(key, Tracer | Handle)


def _matches(item: Any, entry: Any, hashed: bool = False) -> Any:
    """A bool, or a traced one."""
    item, entry = as_id(item), as_id(entry)
    if item is entry:
        return True
    if isinstance(item, tuple) or isinstance(entry, tuple):
        if not (isinstance(item, tuple) and isinstance(entry, tuple)) or len(item) != len(entry):
            return False
        parts = (_matches(a, b, hashed) for a, b in zip(item, entry))
        return functools.reduce(operator.and_, parts, True)
    if isinstance(item, Tracer):
        if hashed and item.ndim:
            hash(item)  # which raises
        if entry is None or isinstance(entry, str | bytes):
            return False
        # A float32 that `==` takes for 0.1 has another hash, but `k / 10` is a float64 in NumPy.
        if hashed and item.dtype.kind == "f" and is_number(entry):
            item = casts.widened(item)
    found = item == entry
    return found if isinstance(found, Tracer) else bool(found)


def contains(run: Interpreter, container: Any, item: Any) -> Any:
    text.require_known(item)
    if method := run.special(container, "__contains__"):
        return run.truth(run.call_with(method, item))
    container, item = run.plain(container), as_id(item)
    if isinstance(container, Tracer):
        return np.any(container == item)
    entries = container[:] if isinstance(container, list | tuple) else ()
    if not is_data(item) and not varies(container) and not any(map(is_data, entries)):
        return run.compared(item) in run.compared(container)
    text.require_known(entries)
    hashed = isinstance(container, _HASHED)
    hits = mapped(lambda entry: _matches(item, entry, hashed), run.items(container))
    return total(hits) > 0


def in_dict(run: Interpreter, mapping: dict[Any, Any], key: Any, default: Any = _ABSENT) -> Any:
    """`mapping[key]`, or with a default `mapping.get(key, default)`."""
    if default is _ABSENT and type(mapping) is collections.Counter:
        default = 0
    if default is _ABSENT and hasattr(mapping, "__missing__"):
        raise CompileError(
            f"A {type(mapping).__name__} is indexed by data, and makes up the items that it lacks.",
            "Write `table.get(key, default)`.",
        )
    if len(entries := run.plain(mapping)) > _MOST_ENTRIES:
        raise CompileError(
            f"A dict of over {_MOST_ENTRIES} entries is indexed by data.",
            "Put its values in an array, and index that.",
        )
    hits = [_matches(key, entry, hashed=True) for entry in entries]
    values = list(entries.values())
    if default is _ABSENT:
        catching.may_raise("This lookup", "Write `table.get(key, default)`.", KeyError)
        _require_found(key, hits, "the dict has no such key")
        default = values[-1]
    if all(map(callable, [*values, default])):
        return Choice([*values, default], as_tracer(_position(hits)))
    return _first(hits, values, default)


def _index(run: Interpreter, items: Any, item: Any) -> Any:
    hits = [_matches(item, entry) for entry in run.fixed_items(items, "`index`")]
    catching.may_raise("`index`", "Test with `in` first.", ValueError)
    _require_found(item, hits, "that is not in the list")
    return _position(hits)


def _count(run: Interpreter, items: Any, item: Any) -> Any:
    return total(mapped(functools.partial(_matches, item), run.items(items)))


def method_for(owner: Any, name: str, args: Any) -> Callable[..., Any] | None:
    """Our version of a container's method, if the call looks for a value from the data."""
    if not args or not is_data(args[0]):
        return None
    if isinstance(owner, dict) and name == "get":
        return lambda run, mapping, key, default=None: in_dict(run, mapping, key, default)
    if isinstance(owner, list | tuple) and len(args) == 1:
        return _index if name == "index" else _count if name == "count" else None
    return None


def _position(hits: list[Any]) -> Any:
    return _first(hits, list(range(len(hits))), len(hits))


def _first(hits: list[Any], values: list[Any], result: Any) -> Any:
    for hit, value in zip(hits[::-1], values[::-1]):
        result = select(hit, value, result) if isinstance(hit, Tracer) else [result, value][hit]
        if isinstance(result, Unusable):
            raise CompileError(
                "A lookup by data gives a value for each vertex, edge or call, so the values and "
                "the default must all be numbers, or arrays of one shape.",
                "Give a default of their kind, as in `table.get(key, 0.0)`.",
            )
    return result


def _require_found(key: Any, hits: list[Any], fault: str) -> None:
    found = functools.reduce(operator.or_, hits, False)
    if found is False:
        raise CompileError(f"Whatever the data holds, {fault}.", "Check the type of the keys.")
    if found is not True:
        shown = is_numeric(key) and as_tracer(key).dtype.kind != "f"
        indexing.require(~found, as_tracer(key) if shown else None, fault)
