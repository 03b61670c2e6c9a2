"""Grappler's `ArithmeticOptimizer`: the rewrites that bring in an op of a new type, whether or not it has a kernel.

Each is named for its stage in TensorFlow's `arithmetic_optimizer.cc`. Left out are those that ask for a kernel first
(`ReorderCastLikeAndValuePreserving`), those for the CPU alone (`UnaryOpsComposition`), and those that only regroup
the ops that are there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from placement_audit.graph.node import Endpoint, Node, Provenance, new_constant, new_node, rewrite, shape_of, spec_like
from placement_audit.graph.op_facts import ADDS, DIVISIONS
from placement_audit.graph.sizes import elements, is_static
from placement_audit.graph.trace import OpSpec, TensorType
from placement_audit.predict.grappler import constant_folding
from placement_audit.predict.grappler.constant_folding import keeps_shape, number

PASS = "arithmetic_optimization"

# A stage returns None if it does not apply, and otherwise the nodes that it added.
Added = Sequence[Node] | None
Stage = Callable[[Node], Added]

_SUMS = ADDS | {"Sub"}
_DECREASING = ("Neg", "Rsqrt", "Erfc", "Acos")
_NEGATIONS = {"Equal": "NotEqual", "Less": "GreaterEqual", "Greater": "LessEqual"}
_NEGATIONS |= {new: old for old, new in _NEGATIONS.items()}
_OPPOSITE_EXTREMES = {"Max": "Min", "Min": "Max", "ArgMax": "ArgMin", "ArgMin": "ArgMax"}
_POWERS = {2: "Square", 0.5: "Sqrt", -0.5: "Rsqrt", -1: "Reciprocal"}
_MAX_TERMS = 64  # of one sum, so that a long one costs no more than its length


def rewrite_arithmetic(nodes: list[Node], enables: Callable[[str], bool]) -> list[Node]:
    """Readers come before producers, as in TensorFlow. The nodes must be linked, and are left to be pruned."""
    stages: dict[str, list[Stage]] = defaultdict(list)
    for option, ops, stage in _STAGES:
        for op in ops if enables(option) else ():
            stages[op].append(stage)
    result = []
    for node in reversed(nodes):
        result.append(node)
        for stage in stages[node.op] if node.consumers else ():
            if (added := stage(node)) is not None:
                result += reversed(added)
                break
    result.reverse()
    for node in result if enables(PASS) else ():
        if node.op == "Log":  # Grappler's second round finds the sums that the first has regrouped
            _convert_log1p(node)
    return result


def _become(
    node: Node, op: str, inputs: Sequence[Endpoint], pattern: str, *absorbed: Node, option: str = PASS
) -> Added:
    rewrite(node, spec_like(node.kind, op), inputs, option, pattern, absorbed)
    for other in absorbed:
        if len(other.consumers) == 1:
            other.consumers.clear()  # so that no stage looks at it again
    return ()


def _sole_operand(node: Node, position: int, ops: Collection[str]) -> Node | None:
    """The producer of an operand, if it is one of `ops` and nothing else reads it."""
    producer = node.inputs[position][0]
    return producer if producer.op in ops and len(producer.consumers) == 1 else None


def _constant_push_down(node: Node) -> Added:
    """`(x - 1) + 3` is `x + 2`. It belongs to constant folding, but needs to know the readers."""
    outer = _variable_term(node)
    inner = None if outer is None else _sole_operand(node, outer, _SUMS)
    if outer is None or inner is None or inner.device != node.device or (position := _variable_term(inner)) is None:
        return None
    if node.outputs[0].dtype in ("float16", "bfloat16", "string"):
        return None
    constants = node.inputs[1 - outer][0], inner.inputs[1 - position][0]
    total = new_constant(node, "sum", max((c.outputs[0] for c in constants), key=lambda t: elements(t, None)))
    total.controls = list(dict.fromkeys((*constants[0].controls, *constants[1].controls)))
    operands = [inner.inputs[position], (total, 0)]
    is_negated = (node.op == "Sub" and outer == 1) != (inner.op == "Sub" and position == 1)
    op, operands = ("Sub", operands[::-1]) if is_negated else (node.op, operands)
    _become(node, op, operands, "x + constant + constant", inner, option=constant_folding.PASS)
    return [total]


def _variable_term(node: Node) -> int | None:
    """The position of the operand that is not constant, if the other is."""
    left, right = node.inputs[0][0].op == "Const", node.inputs[1][0].op == "Const"
    return None if left == right else int(left)


def _convert_expm1(node: Node) -> Added:
    power, one = node.inputs
    if power[0].op == "Exp" and number(one) == 1 and keeps_shape(node, power):
        return _become(node, "Expm1", power[0].inputs, "exp(x) - 1", power[0])
    return None


def _convert_log1p(node: Node) -> Added:
    total = node.inputs[0][0]
    for other, one in (total.inputs, total.inputs[::-1]) if total.op in ADDS else ():
        if number(one) == 1 and keeps_shape(total, other):
            return _become(node, "Log1p", [other], "log(1 + x)", total)
    return None


def _log_softmax(node: Node) -> Added:
    softmax = _sole_operand(node, 0, ("Softmax",))
    return _become(node, "LogSoftmax", softmax.inputs, "log(softmax(x))", softmax) if softmax else None


def _convert_pow(node: Node) -> Added:
    exponent = number(node.inputs[1])
    if exponent not in _POWERS or exponent is None:
        return None
    _become(node, _POWERS[exponent], node.inputs[:1], f"x ** {exponent:g}")
    return (_fuse_squared_difference(node) if node.op == "Square" else None) or ()


def _fuse_squared_difference(node: Node) -> Added:
    difference = _sole_operand(node, 0, ("Sub",))
    if difference is None or node.outputs[0].dtype.startswith("complex"):
        return None
    return _absorb(node, difference, "SquaredDifference", "square(x - y)")


def _absorb(node: Node, operand: Node, op: str, pattern: str) -> Added:
    """The new op takes the operand's place, and so its device and dtypes."""
    node.kind, node.device, node.on_host = operand.kind, operand.device, operand.on_host
    return _become(node, op, operand.inputs, pattern, operand)


def _has_one_operand_throughout(node: Node) -> bool:
    return len(node.inputs) > 1 and node.inputs[0] == node.inputs[1] and len(set(node.inputs)) == 1


def _replace_mul_with_square(node: Node) -> Added:
    if _has_one_operand_throughout(node) and (node.device == "CPU" or "complex" not in node.outputs[0].dtype):
        return _become(node, "Square", node.inputs[:1], "x * x")
    return None


def _simplify_aggregation(node: Node) -> Added:
    dtype = node.outputs[0].dtype
    if not _has_one_operand_throughout(node) or dtype == "variant":
        return None
    factor = new_constant(node, "factor", TensorType(dtype, ()), len(node.inputs))
    _become(node, "Mul", [(factor, 0), node.inputs[0]], "x + x")
    return [factor]


def _replace_pack_with_tile(node: Node) -> Added:
    shape = shape_of(node.inputs[0])
    if not (_has_one_operand_throughout(node) and is_static(shape) and 0 <= node.kind.attrs["axis"] < len(shape or ())):
        return None
    multiples = new_constant(node, "multiples", TensorType("int32", (len(shape or ()),)))
    _become(node, "Tile", [node.inputs[0], (multiples, 0)], "stack([x, x])")
    return [multiples]


def _add_ops_rewrite(node: Node) -> Added:
    """A sum of sums becomes one AddN for each shape that its terms have. Those are added up, smallest first."""
    terms, inner = _terms(node)
    shapes = [shape_of(term) for term in terms if term[0].op != "Const"]
    if not inner or None in shapes or len(set(shapes)) == len(shapes) or node.outputs[0].dtype == "string":
        return None
    groups: dict[TensorType, list[Endpoint]] = defaultdict(list)
    for producer, port in terms:
        groups[producer.outputs[port]].append((producer, port))
    if len(groups) == 1:
        return _become(node, "AddN", terms, "x + y + z", *inner)
    added: list[Node] = []

    def add(kind: OpSpec, operands: list[Endpoint], output: TensorType) -> Endpoint:
        added.append(new_node(node, f"sum_{len(added)}", kind, operands, output))
        added[-1].rewrite = Provenance(PASS, "x + y + z", (node.placed,))
        return added[-1], 0

    by_size = sorted(groups, key=lambda tensor: elements(tensor, None))
    sums = [groups[t][0] if len(groups[t]) == 1 else add(spec_like(node.kind, "AddN"), groups[t], t) for t in by_size]
    total = sums[0]
    for part, tensor in zip(sums[1:-1], by_size[1:-1], strict=True):
        total = add(node.kind, [total, part], tensor)
    _become(node, node.op, [total, sums[-1]], "x + y + z", *inner)
    return added


def _terms(total: Node) -> tuple[list[Endpoint], list[Node]]:
    """The operands of a sum, with those of the sums that it alone reads; and those sums."""
    terms: list[Endpoint] = []
    sums = [total]
    for node in sums:
        for position, operand in enumerate(node.inputs):
            inner = _sole_operand(node, position, ADDS)
            if inner and inner.device == node.device and not inner.controls and len(sums) < _MAX_TERMS:
                sums.append(inner)
            else:
                terms.append(operand)
    return terms, sums[1:]


def _remove_negation(node: Node) -> Added:
    left, right = node.inputs
    if right[0].op == "Neg":
        op, pattern = ("AddV2", "x - (-y)") if node.op == "Sub" else ("Sub", "x + (-y)")
        return _become(node, op, [left, right[0].inputs[0]], pattern, right[0])
    if left[0].op == "Neg" and node.op != "Sub":
        return _become(node, "Sub", [right, left[0].inputs[0]], "x + (-y)", left[0])
    return None


def _sqrt_div_to_rsqrt_mul(node: Node) -> Added:
    if (root := _sole_operand(node, 1, ("Sqrt",))) is None:
        return None
    op, pattern = ("MulNoNan", "xdivy(x, sqrt(y))") if node.op == "Xdivy" else ("Mul", "x / sqrt(y)")
    _become(root, "Rsqrt", root.inputs, pattern)
    return _become(node, op, node.inputs, pattern)


def _fold_conjugate_into_transpose(node: Node) -> Added:
    producer = node.inputs[0][0]
    if node.op == "Conj" and producer.op == "Transpose":
        return _absorb(node, producer, "ConjugateTranspose", "conj(transpose(x))")
    if node.op == "Transpose" and producer.op == "Conj":
        return _become(node, "ConjugateTranspose", [*producer.inputs, node.inputs[1]], "transpose(conj(x))", producer)
    return None


def _remove_logical_not(node: Node) -> Added:
    test = _sole_operand(node, 0, _NEGATIONS)
    return _absorb(node, test, _NEGATIONS[test.op], f"the negation of {test.op}") if test else None


def _optimize_max_or_min_of_monotonic(node: Node) -> Added:
    """`max(-x)` is `-min(x)`, and `argmax(-x)` is `argmin(x)`."""
    if (function := _sole_operand(node, 0, _DECREASING)) is None:
        return None
    opposite, pattern = _OPPOSITE_EXTREMES[node.op], f"{node.op} of a decreasing function"
    operands = [function.inputs[0], *node.inputs[1:]]
    if node.op.startswith("Arg"):
        return _become(node, opposite, operands, pattern, function)
    extreme = new_node(node, opposite, spec_like(node.kind, opposite), operands, node.outputs[0])
    extreme.rewrite = Provenance(PASS, pattern, (node.placed,))
    node.kind, node.device, node.on_host = function.kind, function.device, function.on_host
    _become(node, function.op, [(extreme, 0)], pattern, function)
    return [extreme]


# For each stage: the option that turns it off, and the ops that it looks at. Of those that apply, the first wins.
_STAGES: tuple[tuple[str, Collection[str], Stage], ...] = (
    (constant_folding.PASS, _SUMS, _constant_push_down),
    (PASS, ADDS, _add_ops_rewrite),
    (PASS, ("Conj", "Transpose"), _fold_conjugate_into_transpose),
    (PASS, _SUMS, _remove_negation),
    (PASS, ("Mul", "MulNoNan"), _replace_mul_with_square),
    (PASS, ("Pack",), _replace_pack_with_tile),
    (PASS, ("LogicalNot",), _remove_logical_not),
    (PASS, ("AddV2", "AddN"), _simplify_aggregation),
    (PASS, (*DIVISIONS, "Xdivy"), _sqrt_div_to_rsqrt_mul),
    (PASS, ("Pow",), _convert_pow),
    (PASS, ("Log",), _convert_log1p),
    (PASS, ("Log",), _log_softmax),
    (PASS, _OPPOSITE_EXTREMES, _optimize_max_or_min_of_monotonic),
    (PASS, ("Sub",), _convert_expm1),
    (PASS, ("Square",), _fuse_squared_difference),
)
