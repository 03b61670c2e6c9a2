"""What Grappler's passes leave of a placed graph."""

import pytest

from placement_audit.graph.op_facts import PLUMBING
from placement_audit.predict import grappler
from placement_audit.predict.step_graph import place_step
from placement_audit.targets import resolve
from tests.graphs import Graph, function


def optimized(graph, **options):
    return grappler.optimize(place_step(graph.trace(grappler=options), resolve("metal")))


def work(graph, **options):
    return [node.op for node in optimized(graph, **options).nodes if node.op not in PLUMBING]


def named(graph, op):
    (node,) = [node for node in optimized(graph).nodes if node.op == op]
    return node


def exp_minus_one(g, x):
    return g.op("Sub", g.op("Exp", x), g.constant(1.0))


def test_the_placed_graph_is_left_as_it_was():
    placed = place_step(function(lambda g, x: g.loop(3, exp_minus_one, g.op("Identity", x))).trace(), resolve("metal"))

    def state():
        return [
            (n.op, n.kind, n.device, [*n.inputs], [*n.controls], [*n.consumers], [*n.waiters]) for n in placed.nodes
        ]

    before = state()
    assert "Expm1" in [node.op for node in grappler.optimize(placed).nodes]
    assert state() == before


def test_the_result_is_sorted_and_linked():
    nodes = optimized(function(lambda g, x: g.loop(3, exp_minus_one, g.call(function(exp_minus_one), x)))).nodes
    order = {node: index for index, node in enumerate(nodes)}
    for node in nodes:
        assert all(order[p] < order[node] or p.op == "NextIteration" for p, _ in node.inputs)
        assert node.consumers == [reader for reader in nodes for producer, _ in reader.inputs if producer is node]
        assert list(node.waiters) == [other for other in nodes if node in other.controls]


def test_the_plugins_fusion_leaves_the_graph_pruned_and_linked():
    graph = Graph()
    x, weights, bias = graph.input(), graph.input((8, 8)), graph.input((8,))
    for _ in range(2):
        x = graph.op("Relu", graph.op("BiasAdd", graph.matmul(x, weights), bias))
    graph.returns(x)
    nodes = graph.analyze().optimized.nodes
    assert [node.op for node in nodes if node.op not in PLUMBING] == ["_FusedMatMul", "_FusedMatMul"]
    for node in nodes:
        assert node.consumers == [reader for reader in nodes for producer, _ in reader.inputs if producer is node]


def test_what_nothing_needs_is_pruned_but_a_side_effect_is_kept():
    graph = Graph()
    x, variable = graph.input(), graph.variable()
    graph.op("Sin", graph.read(variable))
    graph.op("AssignAddVariableOp", variable, graph.op("Cos", x), outputs=[])
    assert work(graph) == ["Cos", "AssignAddVariableOp"]


def test_the_body_of_an_unused_call_goes_with_it():
    graph = Graph()
    x = graph.input()
    graph.call(function(exp_minus_one, _noinline=True), x)
    assert len(optimized(graph.returns(graph.op("Tanh", x))).bodies) == 1


@pytest.mark.parametrize(
    ("between", "remains"),
    [
        (lambda g, x: g.op("Identity", x), []),
        (lambda g, x: g.op("StopGradient", x), []),
        (lambda g, x: g.op("Cast", x), []),
        (lambda g, x: g.op("Mul", g.constant(1.0), x), []),
        (lambda g, x: g.op("Sub", x, g.constant(0.0)), []),
        (lambda g, x: g.op("Reshape", x, g.constant(shape=(2,), dtype="int32")), []),
        (lambda g, x: g.op("Reshape", x, g.constant(shape=(1,), dtype="int32"), shape=(None,)), ["Reshape"]),
        (lambda g, x: g.op("Cast", x, dtype="float16"), ["Cast"]),
        (lambda g, x: g.op("Mul", x, g.constant(2.0)), ["Mul"]),
    ],
)
def test_an_op_that_changes_nothing_goes(between, remains):
    graph = function(lambda g, x: g.op("Relu", between(g, g.op("Tanh", x))), ((None, 8),))
    assert work(graph) == ["Tanh", *remains, "Relu"]


def test_a_reshape_of_two_unknown_dimensions_may_change_something():
    graph = function(lambda g, x, to: g.op("Reshape", g.op("Tanh", x), to), ((None, None),), ((2,), "int32"))
    assert work(graph) == ["Tanh", "Reshape"]


def test_constants_are_folded_and_their_value_is_followed():
    def build(g, x):
        one = g.op("Cast", g.op("AddV2", *[g.constant(0.75)] * 2), dtype="int32")
        return g.op("Sub", g.op("Exp", x), g.op("Cast", one, dtype="float32"))

    assert work(function(build)) == ["Expm1"]


@pytest.mark.parametrize(
    ("op", "side", "remains"), [("Fill", 4096, False), ("Tile", 1024, False), ("Tile", 4096, True)]
)
def test_a_constant_that_grows_is_folded_up_to_a_limit(op, side, remains):
    def build(g, x):
        return g.op("Mul", x, g.op("Elu", g.op(op, g.constant(), g.constant(2.0), shape=(side, side))))

    assert ("Elu" in work(function(build))) == remains


@pytest.mark.parametrize(("predicate", "expected"), [(True, ["Tanh"]), (False, ["Exp"]), (None, ["Exp", "Tanh"])])
def test_a_constant_predicate_leaves_one_branch(predicate, expected):
    graph = Graph()
    given, x = graph.input((), "bool"), graph.input()
    branches = [function(lambda g, x, op=op: g.op(op, x)) for op in ("Tanh", "Exp")]
    graph.returns(graph.cond(given if predicate is None else graph.constant(predicate, dtype="bool"), *branches, x))
    assert sorted(work(graph)) == expected


def test_a_needless_reshape_to_a_computed_shape_leaves_no_control_edge():
    graph = Graph()
    x = graph.input((None, 8))
    shape = graph.op("Shape", x, dtype="int32", shape=(2,))
    graph.returns(graph.op("Relu", graph.op("Reshape", x, shape)), shape)
    assert work(graph).count("Reshape") == 0 and not named(graph, "Relu").controls


def test_a_folded_shape_leaves_a_control_edge():
    def build(g, x):
        y = g.op("Relu", x)
        return y, g.op("RandomUniform", g.op("Shape", y, dtype="int32", shape=(2,)), dtype="float32", shape=(32, 8))

    relu = named(function(build), "Relu")
    assert [node.op for node in relu.waiters] == ["Const"] and [node.op for node in relu.consumers] == ["_Retval"]
    assert "Shape" in [node.op for node in named(function(build, ((None, 8),)), "Relu").consumers]


def test_a_control_edge_goes_only_if_another_path_implies_it():
    def build(g, x):
        first, beside = g.op("Tanh", x), g.op("Exp", x)
        return g.op("Relu", g.op("Abs", first), after=[first, beside]), beside

    assert [node.op for node in named(function(build), "Relu").controls] == ["Exp"]


def test_whoever_waits_for_an_unused_op_waits_for_its_input():
    graph = function(lambda g, x: [y := g.op("Tanh", x), g.op("Relu", x, after=[g.op("Sin", y)])])
    assert "Sin" not in work(graph) and [node.op for node in named(graph, "Relu").controls] == ["Tanh"]


def test_equal_ops_are_merged_unless_they_may_differ():
    def twice(make):
        return work(function(lambda g, x: g.op("Maximum", make(g, x), make(g, x))))[:-1]

    assert twice(lambda g, x: g.op("Mul", x, g.constant(3.0))) == ["Mul"]
    assert twice(lambda g, x: g.op("Mul", x, g.constant(shape=(8,)))) == ["Mul", "Mul"]
    assert twice(lambda g, x: g.op("RandomUniform", x)) == ["RandomUniform"] * 2


def test_merging_lets_a_rewrite_match():
    graph = function(lambda g, x: g.op("Pack", g.op("Abs", x), g.op("Abs", x), shape=(2, 32, 8), axis=0))
    assert work(graph) == ["Abs", "Tile"]


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda g, x, y: exp_minus_one(g, x), ["Expm1"]),
        (lambda g, x, y: g.op("AddV2", exp_minus_one(g, x), g.constant(3.0)), ["Exp", "AddV2"]),
        (lambda g, x, y: g.op("Square", exp_minus_one(g, x)), ["Exp", "SquaredDifference"]),
        (lambda g, x, y: g.op("Log", g.op("AddV2", g.op("AddV2", x, g.constant(1.0)), y)), ["AddN", "Log1p"]),
        (lambda g, x, y: g.op("Pow", g.op("Sub", x, y), g.constant(2.0)), ["SquaredDifference"]),
        (lambda g, x, y: g.op("RealDiv", x, g.op("Sqrt", y)), ["Rsqrt", "Mul"]),
        (lambda g, x, y: g.op("RealDiv", x, g.constant(3.0)), ["Mul"]),
        (lambda g, x, y: g.op("AddV2", g.op("Neg", x), y), ["Sub"]),
        (lambda g, x, y: g.op("LogicalNot", g.op("Less", x, y, dtype="bool")), ["GreaterEqual"]),
        (lambda g, x, y: g.op("Max", g.op("Neg", x), g.constant(1, dtype="int32"), shape=(32,)), ["Min", "Neg"]),
        (lambda g, x, y: [p := g.op("Softmax", x), g.op("Log", p)], ["Softmax", "Log"]),
    ],
)
def test_arithmetic_is_rewritten(build, expected):
    assert work(function(build, (), ())) == expected


def test_a_new_node_records_what_it_came_from():
    node = named(function(exp_minus_one), "Expm1")
    assert node.rewrite[:2] == ("arithmetic_optimization", "exp(x) - 1")
    assert [source.op for source in node.rewrite.sources] == ["Sub", "Exp"] and node.placed.op == "Sub"


@pytest.mark.parametrize(
    "options", [{"arithmetic_optimization": False}, {"disable_meta_optimizer": True}, {"min_graph_nodes": 50}]
)
def test_options_turn_a_pass_off(options):
    assert work(function(exp_minus_one), **options) == ["Exp", "Sub"]
