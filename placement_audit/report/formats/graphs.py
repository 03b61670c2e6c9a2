"""The placed graph: for networkx, as GraphML, and as DOT."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from html import escape
from typing import TYPE_CHECKING, Any

from placement_audit.report import summary
from placement_audit.report.records import Edge, PlacedOp, ReportRecord, portable
from placement_audit.support import phrases
from placement_audit.support.iterables import grouped

if TYPE_CHECKING:
    import networkx


_GRAPHML_TYPES = {
    "group": "long",
    "bytes": "long",
    "repeats": "long",
    "on_host": "boolean",
    **dict.fromkeys(("seconds", "seconds_on_cpu", "seconds_with_rewrites"), "double"),
    "wrong_numbers": "long",
}
_DOT_ROLES = {
    "conflict": 'fillcolor="#ffd7d5", shape=octagon, penwidth=2',
    "fallback": 'fillcolor="#ffe2a8", penwidth=2',
    "unknown": 'fillcolor="#e9dcff", style="filled,dashed"',
}
_DOT_EDGES = {"control": "dotted", "resource": "bold", "colocation": "dashed"}


def to_networkx(report: ReportRecord) -> networkx.MultiDiGraph[str]:
    import networkx

    graph: networkx.MultiDiGraph[str] = networkx.MultiDiGraph(**_about(report))
    graph.add_nodes_from((op.name, _op_data(op)) for op in report.op_records)
    for edge in report.edge_records:
        graph.add_edge(edge.tail, edge.head, **_edge_data(edge))
    return graph


def to_graphml(report: ReportRecord) -> str:
    return "\n".join(_graphml_lines(portable(report)))


def to_dot(report: ReportRecord) -> str:
    return "\n".join(_dot_lines(portable(report)))


def _about(report: ReportRecord) -> dict[str, Any]:
    about = {"subject": report.subject, "target": report.target, "verdict": report.verdict}
    return {**about, "wrong_numbers": len(summary.wrong_numbers(report)), **summary.times(report)}


def _op_data(op: PlacedOp) -> dict[str, Any]:
    return dict(zip(PlacedOp._fields[1:], op[1:], strict=True))


def _edge_data(edge: Edge) -> dict[str, Any]:
    return dict(zip(Edge._fields[2:], edge[2:], strict=True))


def _shape(shape: tuple[int | None, ...]) -> str:
    return f"[{','.join('?' if length is None else str(length) for length in shape)}]"


def _xml(text: str) -> str:
    return escape(phrases.printable(text))


def _graphml_lines(report: ReportRecord) -> Iterator[str]:
    """Written directly: networkx's writer takes neither tuples nor None, and is several times slower."""

    @functools.cache
    def datum(owner: str, key: str, value: object) -> str:
        if isinstance(value, tuple):
            value = _shape(value) if key == "shape" else ",".join(value)
        return f'<data key="{owner}_{key}">{str(value).lower() if isinstance(value, bool) else _xml(str(value))}</data>'

    def data(owner: str, values: Mapping[str, Any]) -> str:
        return "".join([datum(owner, key, value) for key, value in values.items() if value is not None])

    yield '<?xml version="1.0" encoding="UTF-8"?>'
    yield '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">'
    for owner, keys in (("graph", tuple(_about(report))), ("node", PlacedOp._fields[1:]), ("edge", Edge._fields[2:])):
        for key in keys:
            kind = _GRAPHML_TYPES.get(key, "string")
            yield f'<key id="{owner}_{key}" for="{owner}" attr.name="{key}" attr.type="{kind}"/>'
    yield f'<graph edgedefault="directed">{data("graph", _about(report))}'
    node_id = functools.cache(_xml)
    for op in report.op_records:
        yield f'<node id="{node_id(op.name)}">{data("node", _op_data(op))}</node>'
    for edge in report.edge_records:
        ends = f'source="{node_id(edge.tail)}" target="{node_id(edge.head)}"'
        yield f"<edge {ends}>{data('edge', _edge_data(edge))}</edge>"
    yield "</graph>\n</graphml>"


def _dot_string(*lines: str) -> str:
    # Graphviz reads entities, and backslash codes such as \N, even inside quotes.
    escaped = (
        phrases.printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'


def _dot_lines(report: ReportRecord) -> Iterator[str]:
    quoted = functools.cache(_dot_string)
    yield "digraph placement {"
    label = quoted(f"{report.verdict}: {summary.title(report)}", *filter(None, [summary.estimate(report)]))
    yield f"  graph [label={label}, labelloc=t, fontname=Helvetica];"
    yield '  node [shape=box, style=filled, fillcolor="#dcecff", fontname=Helvetica, fontsize=10];'
    yield "  edge [fontname=Helvetica, fontsize=9];"
    for number, ops in enumerate(grouped(report.op_records, lambda op: op.layer)):
        layer = ops[0].layer
        yield "  {" if layer is None else f"  subgraph cluster_{number} {{\n    label={quoted(layer)};"
        for op in ops:
            where = f"{op.device}, {op.role}" if op.role not in ("compute", "plumbing") else op.device
            look = _DOT_ROLES.get(op.role) or ('fillcolor="#e8e8e8"' if summary.runs_on_host(op) else "")
            name = quoted(op.name)
            yield f"    {name} [label={quoted(op.op, where)}, tooltip={name}{', ' if look else ''}{look}];"
        yield "  }"
    on_host = {op.name for op in report.op_records if summary.runs_on_host(op)}
    for edge in report.edge_records:
        if edge.kind != "data":
            look = f" [style={_DOT_EDGES[edge.kind]}]"
        elif edge.bytes and (edge.tail in on_host) != (edge.head in on_host):
            look = f' [label="{phrases.size(edge.bytes)}", color="#b35900"]'
        else:
            look = ""
        yield f"  {quoted(edge.tail)} -> {quoted(edge.head)}{look};"
    yield "}"
