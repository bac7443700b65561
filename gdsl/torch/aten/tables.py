"""Tensors of shape (N, k, ...) that come from a table of k neighbours for each of N vertices.

Each of the N × k entries is an edge, so work on them fuses as it does with an `edge_index`. An op
that treats all entries alike runs by its ordinary rule, on a tensor of shape (N × k, 1, ...).
"""

from __future__ import annotations

from typing import Any

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import Node
from gdsl.ir.relations import gather, reduce
from gdsl.torch.aten.indexed import scattered_extreme, softmax_along
from gdsl.torch.aten.pointwise import POINTWISE
from gdsl.torch.aten.values import RULES, Entries, Shape, Site, Value, require, reshaped

_RESHAPES = frozenset("view _unsafe_view reshape unsqueeze squeeze".split())
_ON_EACH_ENTRY = POINTWISE | {"clone", "alias", "expand"}
# For each op that works along some axes: their place among its arguments, and their default.
_AXES: dict[str, tuple[int, Any]] = {
    **dict.fromkeys("sum mean amax amin max min logsumexp".split(), (1, None)),
    **dict.fromkeys("softmax _softmax log_softmax _log_softmax".split(), (1, None)),
    **dict.fromkeys("cat stack slice select unbind".split(), (1, 0)),
    **dict.fromkeys("split split_with_sizes".split(), (2, 0)),
    **dict.fromkeys("linalg_vector_norm norm".split(), (2, None)),
    "linalg_cross": (2, -1),
}
_EXTREMES = {"max": reducers.MAX, "min": reducers.MIN}
_MIXES = "it mixes the columns of a table of neighbours"


class Table(Value):
    """Its node has a row for each entry, whose first axis has length 1."""

    @property
    def entries(self) -> Entries:
        assert isinstance(self.node.space, Entries)
        return self.node.space

    @property
    def shape(self) -> Shape:
        return self.entries.vertices, self.entries.columns, *self.node.shape[1:]

    def like(self, node: Node) -> Table:
        return Table(node, 0)


def apply_rule(name: str, site: Site, args: Any, kwargs: dict[str, Any]) -> Any:
    """`RULES[name]`, for arguments that may be tables too."""
    given = [x for arg in (*args, *kwargs.values()) for x in _as_list(arg)]
    table = next((x for x in given if isinstance(x, Table)), None)
    if name in _RESHAPES and (found := _reshaped(site, args[0])):
        return found
    if table is None:
        return RULES[name](site, *args, **kwargs)
    if name == "slice" and site.shape == table.shape and args[4:] in ((), (1,)):
        return table
    if name == "einsum":
        return _einsum(site, table, *args[:2])
    leading = {0, 1}.intersection(_axes(name, site, table, args, kwargs))
    if leading == {1} and args[0] is table:
        return _over_columns(name, site, table, args, kwargs)
    require(len(leading) != 1, _MIXES)
    entries = table.entries
    if not leading:
        require(all(shape[:2] == table.shape[:2] for shape in site.shapes), _MIXES)
        site = site._replace(shapes=[(entries, 1, *shape[2:]) for shape in site.shapes])

    def flat(x: Any) -> Any:
        if isinstance(x, list | tuple) and not isinstance(x, Value):
            return list(map(flat, x))
        is_source = name in ("index", "embedding") and x is args[0]
        return _for_entries(site, x, table) if isinstance(x, Value) and not is_source else x

    found = RULES[name](site, *map(flat, args), **{key: flat(x) for key, x in kwargs.items()})
    if leading:
        return found
    results = _as_list(found)
    require(all(x is None or x.shape == s for x, s in zip(results, site.shapes)), _MIXES)
    return [x and table.like(x.node) for x in results]


def _as_list(x: Any) -> list[Any]:
    return list(x) if isinstance(x, list | tuple) and not isinstance(x, Value) else [x]


def _reshaped(site: Site, x: Value) -> Value | None:
    entries = x.node.space
    if not isinstance(entries, Entries) or x.axis != 0 or site.overload == "dtype":
        return None
    if site.shape[:2] == (entries.vertices, entries.columns):
        return Table(reshaped(Value(*x), (entries, 1, *site.shape[2:])).node, 0)
    return reshaped(Value(*x), site.shape)


def _axes(name: str, site: Site, table: Table, args: Any, kwargs: dict[str, Any]) -> list[int]:
    """Those along which the op moves or combines elements."""
    if name in _ON_EACH_ENTRY or (name in _EXTREMES and site.overload == "other"):
        return []
    if name in ("index", "embedding"):
        require(not isinstance(args[0], Table) and _as_list(args[1])[0] is table, _MIXES)
        return []
    if name in ("linear", "matmul", "layer_norm", "rms_norm"):
        is_norm = name.endswith("norm")
        has_weight = is_norm or (args[1].node.space is None and args[1].ndim <= 2)
        count = len(args[1]) if is_norm else 1
        require(args[0] is table and has_weight and count <= table.ndim - 2, _MIXES)
        return []
    require(name in _AXES, _MIXES)
    place, default = _AXES[name]
    dims = args[place] if place < len(args) else kwargs.get("dim", default)
    ndim = len(site.shape) if name == "stack" else table.ndim
    return [dim % ndim for dim in _as_list(dims) if dim is not None] or list(range(ndim))


def _for_entries(site: Site, x: Value, table: Table) -> Value:
    """An operand, with a row for each entry if it has one for each vertex."""
    entries, node = table.entries, x.node
    if isinstance(x, Table):
        require(x.entries is entries and x.ndim == table.ndim, _MIXES)
        return Value(node, 0)
    if node.space is None:
        return x
    require(node.space is entries.vertices and x.axis == 0 and x.ndim == table.ndim, _MIXES)
    if node.op is rows.BROADCAST:  # as after `x[:, None].expand(-1, k, -1)`
        node = node.args[0]
    require(len(node.shape) < len(x.node.shape) or node.shape[0] == 1, _MIXES)
    node = gather(node, site.builder.owner(entries).index)
    return Value(rows.broadcast(node, (1, *x.node.shape[1:]), entries), 0)


def _einsum(site: Site, table: Table, equation: str, factors: list[Value]) -> Value:
    """Such as "nd,nkd->nk" and "nk,nkd->nd", which are attention over the neighbours."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    require(arrow and "." not in equation, _MIXES)
    terms, entries, flat = left.split(","), table.entries, []
    n, k = next((term[0], term[1]) for term, x in zip(terms, factors) if x is table)
    for term, x in zip(terms, factors):
        if isinstance(x, Table):
            require(x.entries is entries and term[:2] == n + k, _MIXES)
            flat.append(Value(*x))
        elif x.node.space is entries.vertices:
            require(x.axis == 0 and term[0] == n and k not in term, _MIXES)
            flat.append(Value(gather(x.node, site.builder.owner(entries).index), 0))
        else:
            require(n not in term and k not in term, _MIXES)
            flat.append(x)
    kept = n + k if k in result else n
    require(result.startswith(kept), _MIXES)
    inner = site._replace(shapes=[(entries, 1, *site.shape[len(kept) :])])
    product = RULES["einsum"](inner, f"{left}->{n}{k}{result[len(kept) :]}", flat)
    require(product.shape == inner.shape, _MIXES)
    each = table.like(product.node)
    return each if k in result else _over_columns("sum", site, each, (each, 1), {})


def _over_columns(name: str, site: Site, x: Table, args: Any, kwargs: dict[str, Any]) -> Any:
    """Along the neighbours of each vertex."""
    require(len(_axes(name, site, x, args, kwargs)) == 1 and site.dtype.kind == "f", _MIXES)
    builder = site.builder
    end, node = builder.owner(x.entries), ew.cast(x.node, site.dtype)
    builder.reduced.add(end)
    if name in ("softmax", "_softmax"):
        return x.like(softmax_along(end, node))
    if name in ("amax", "amin"):
        nothing = rows.filled(float("nan"), node.type._replace(space=end.target))
        node = scattered_extreme(builder, name, nothing, node, end, include_self=False)
    else:
        require(name in ("sum", "mean", *_EXTREMES), _MIXES)
        node = reduce(_EXTREMES.get(name, reducers.SUM), node, end.index, end.target)
        node = ew.divide(node, x.entries.columns) if name == "mean" else node
    result = reshaped(Value(node, 0), site.shape)
    return [result, None] if name in _EXTREMES else result
