"""Graphs that are too large or too deep."""

import pytest

from placement_audit import AuditError, Target
from placement_audit.graph.trace import Argument, BodyNode, Function, OpSpec, TensorType, Trace
from placement_audit.predict import lowering, pipeline
from tests.graphs import Graph

FLOATS = (TensorType("float32", (None, 8)),)


def calling(*names):
    nodes = [BodyNode("x", OpSpec("_Arg", {"T": "float32"}), outputs=FLOATS)]
    for i, name in enumerate(names):
        nodes.append(BodyNode(f"call_{i}", OpSpec("PartitionedCall", callees=(name,)), ((i, 0),), outputs=FLOATS))
    return Function(None, tuple(nodes), 1, (("y", len(names), 0),))


def report_on(**functions):
    trace = Trace("calls", "call", "main", functions, (Argument("x", "data", "float32", (None, 8), device="GPU"),))
    return pipeline.predict(trace, Target.resolve("metal"))


def test_a_chain_longer_than_pythons_stack():
    graph = Graph()
    x = graph.input()
    for op in ["Tanh", "Identity", "Elu"] * 1500:
        x = graph.op(op, x)
    assert len(graph.returns(x).report().fallbacks[0].ops) == 1500


def test_recursion_is_refused():
    with pytest.raises(AuditError, match="recursive"):
        report_on(main=calling("main"))


def test_a_graph_that_inlining_would_blow_up_is_refused_before_it_is_built():
    functions = {f"f{level}": calling(*[f"f{level + 1}"] * 10) for level in range(12)}
    with pytest.raises(AuditError, match=f"more than {lowering.MAX_OPS:,} ops"):
        report_on(main=calling("f0"), f12=calling(), **functions)
