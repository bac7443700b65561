"""GraphML, GEXF, GML, Pajek and adjacency lists, which NetworkX parses."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Callable
from typing import Any
from xml.parsers import expat

from gdsl.errors import DataError, Error, import_extra
from gdsl.io.dataset import Dataset
from gdsl.io.formats import objects
from gdsl.io.ids import as_ids
from gdsl.io.options import Options
from gdsl.io.sources import Source

_BY_SUFFIX = {
    "graphml": "GraphML", "graphmlz": "GraphML", "gexf": "GEXF", "gml": "GML", "paj": "Pajek",
    "adjlist": "adjacency lists",
}  # fmt: skip
_BY_START = {
    "GraphML": rb"(?s)\s*(<[?!].*)?<graphml\b",
    "GEXF": rb"(?s)\s*(<[?!].*)?<gexf\b",
    "GML": rb"(\s*(#|Creator|Version).*\n)*\s*graph\s*\[",
    "Pajek": rb"(?i)(\s*(%|\*network).*\n)*\s*\*vertices\b",
}
# How a graph was drawn says nothing about it.
_DRAWING = ("id", "viz", "graphics", "shape", "shape_type", "pid")
_GEPHI_DRAWING = {"x", "y", "size", "r", "g", "b"}


def format_of(source: Source) -> str | None:
    head = source.content[:2048].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    found = (name for name, start in _BY_START.items() if re.match(start, head))
    return next(found, _BY_SUFFIX.get(source.name.lower().rpartition(".")[2]))


def read(source: Source, form: str, options: Options) -> Dataset:
    graph = _parsed(source, form, lambda nx: _PARSERS[form](nx, source, options))
    if not len(graph):
        raise DataError(f"{source.label} holds no vertices.")
    nodes, edges = [v for _, v in graph.nodes(data=True)], [e[2] for e in graph.edges(data=True)]
    for rows, role in ((nodes, "node"), (edges, "edge")):
        defaults = graph.graph.get(f"{role}_default")
        for row in rows:
            for key, value in defaults.items() if isinstance(defaults, dict) else ():
                row.setdefault(key, value)
            is_drawn = form == "Pajek" or row.keys() >= _GEPHI_DRAWING
            for key in (*_DRAWING, *(_GEPHI_DRAWING if is_drawn else ())):
                if key not in options.label_column:
                    row.pop(key, None)
    try:
        data = objects.from_networkx(graph, options)
    except DataError as error:
        raise DataError(f"{source.label}: {error}") from None
    data.ids = as_ids(data.ids.tolist(), options.text_ids)
    data.name, data.format = source.stem, form
    if not graph.is_directed():
        data.notes.append(f"{source.label} is undirected, so each edge runs both ways.")
    if form == "adjacency lists":
        data.notes.append("For edges that run only as they are listed, pass --adjacency-list.")
    return data


def listed_pairs(source: Source, options: Options) -> list[list[str]]:
    """The sources and the targets of adjacency lists, as written, and the sources with none."""
    graph = _parsed(source, "adjacency lists", lambda nx: _lists(nx, source, options, nx.DiGraph))
    heads = [line.split()[0] for line in _list_lines(source, options)]
    alone = [head for head in heads if not graph.out_degree(head)]
    return [*([edge[end] for edge in graph.edges] for end in (0, 1)), alone]


def _parsed(source: Source, form: str, parse: Callable[[Any], Any]) -> Any:
    nx = import_extra("networkx", "tables", f"Reading {form}")
    try:
        with warnings.catch_warnings(action="ignore"):  # of what it skips, such as ports
            return parse(nx)
    except (Error, MemoryError):
        raise
    except Exception as error:  # a damaged file can raise anything
        reason = str(error)[:200] or type(error).__name__
        raise DataError(f"Cannot read {source.label} as {form}: {reason}.") from None


def _xml(source: Source) -> io.BytesIO:
    """Entities are refused as they are declared, so none is ever expanded or fetched."""
    parser = expat.ParserCreate()
    graphs = 0

    def refuse(name: str, *_: Any) -> None:
        raise DataError(
            f"{source.label}, line {parser.CurrentLineNumber} declares the XML entity {name!r}. "
            "Entities are not expanded: save the file without them."
        )

    def count(tag: str, _: Any) -> None:
        nonlocal graphs
        if (graphs := graphs + (tag == "graph")) > 1:
            raise DataError(
                f"{source.label}, line {parser.CurrentLineNumber} starts a second graph. "
                "Save each in a file of its own."
            )

    parser.EntityDeclHandler, parser.StartElementHandler = refuse, count
    parser.Parse(source.content, True)
    return io.BytesIO(source.content)


def _lines(source: Source, options: Options) -> list[str]:
    text = source.as_utf8(options.text("edges").encoding)[0].decode()
    return [line.strip() for line in text.split("\n")]


def _gml(nx: Any, source: Source, options: Options) -> Any:
    graph = nx.parse_gml(_lines(source, options), label=None)
    names = {node: str(name) for node, name in graph.nodes(data="label") if name is not None}
    if len(set(names.values())) < len(graph) or "label" in options.label_column:
        return graph
    for _, row in graph.nodes(data=True):
        del row["label"]
    return nx.relabel_nodes(graph, names)


def _pajek(nx: Any, source: Source, options: Options) -> Any:
    """NetworkX takes all that follows `*Arcs` or `*Edges` for one section, so each goes alone."""
    lines = [line for line in _lines(source, options) if line and not line.startswith("%")]
    starts = [k for k, line in enumerate(lines) if re.match(r"(?i)\*(?!network)", line)]
    head, *sections = (lines[a:b] for a, b in zip(starts, [*starts[1:], None]))
    count = int(head[0].split()[1])
    source.limit.check_vertices(64 * count, f"{source.label} claims {count:,} vertices,")
    named = {line.split()[0]: line for line in head[1:]}  # a vertex needs no line of its own
    numbers = list(map(str, range(1, count + 1)))
    head = [f"*Vertices {count}", *(named.pop(k, k) for k in numbers)]
    head[1:] = [line if len(line.split()) > 1 else f"{line} {line}" for line in head[1:]]
    graph = nx.MultiDiGraph(nx.parse_pajek(head))
    if named or len(graph) != count:
        raise ValueError(f"its {count:,} vertices need different names, and numbers from 1")
    for section in sections:
        if section[0].split()[0].lower() not in ("*arcs", "*edges"):
            raise ValueError(f"it has {section[0][:40]}, and only *Arcs and *Edges are read")
        for line in (line for line in section[1:] if len(line.split()) < 2):
            raise ValueError(f"{line[:40]!r} is not an edge")
        for src, dst, row in nx.parse_pajek(head + section).to_directed().edges(data=True):
            if src not in graph or dst not in graph:
                raise ValueError(f"the edge from {src} to {dst} names no vertex from 1 to {count}")
            graph.add_edge(src, dst, **row)
    if any("weight" in row for _, _, row in graph.edges(data=True)):
        graph.graph["edge_default"] = {"weight": 1.0}
    return graph


def _lists(nx: Any, source: Source, options: Options, kind: Any = None) -> Any:
    return nx.parse_adjlist(_list_lines(source, options), create_using=kind)


def _list_lines(source: Source, options: Options) -> list[str]:
    separator = options.text("edges").separator or " "
    lines = [line.replace(separator, " ") for line in _lines(source, options)]
    for k, line in enumerate(lines):
        if re.match(r"[^#]*(\d[,;:]|[,;:]\s|[{\[])|[^#\s]*[,;]", line):
            raise DataError(
                f"{source.label}, line {k + 1}: {line[:60]!r} is not a vertex and its neighbours "
                "with spaces between them. Name any other mark with --separator."
            )
    return [bare for line in lines if (bare := line.partition("#")[0].strip())]


_PARSERS: dict[str, Callable[[Any, Source, Options], Any]] = {
    "GraphML": lambda nx, source, _: nx.read_graphml(_xml(source)),
    "GEXF": lambda nx, source, _: nx.read_gexf(_xml(source)),
    "GML": _gml,
    "Pajek": _pajek,
    "adjacency lists": _lists,
}
