"""Read from a traced function what the Keras layer around a fused LSTM or GRU would give on the CPU.

On a GPU, Keras hands the fused op only a length for each sequence, and drops the layer's `zero_output_for_mask`.
Keras 2 keeps its loop in the other branch of a conditional, which shows that argument. Keras 3 leaves no trace of it,
so `enable_rewrites` puts it in the op's name; for a function that was traced earlier, the layer itself is asked.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from placement_audit.compat.layers import live_recurrent_layers
from placement_audit.compat.lazy import tf
from placement_audit.compat.types import Proto
from placement_audit.graph.op_facts import LOOPS
from placement_audit.transforms.op import Refusal

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body

FORWARD = "CudnnRNNV3"
CONDITIONALS = ("If", "StatelessIf")
SCOPES = {False: "padding_gives_zero", True: "padding_repeats"}  # by `MaskedLayer.repeats`
COPIES = ("Identity", "Cast")
# From Keras 3's assertion that the padding is on the right back to the mask, along each node's first input.
_ASSERTION = ("Assert", "LogicalAnd", "LogicalNot", "Any", "All", "LogicalNot")


class MaskedLayer(NamedTuple):
    mask: str
    lengths: Proto  # the node that sums the mask
    backwards: bool
    repeats: bool  # a padded step gives the output before it, and not zero
    # The function takes the final state for the last output, which is another number if padding makes that zero.
    confuses_state: bool


def masked_layer(body: Body, fused: Proto) -> MaskedLayer | None:
    """None for an op that is not Keras's, or whose lengths do not come from a mask."""
    lengths = body.producer(fused.input[4])
    if lengths is None or lengths.op != "Sum":
        return None
    mask = body.origin(lengths.input[0], COPIES)
    backwards = any(reader.op == "ReverseSequence" for reader in body.readers(lengths))
    if mask in assertions(body).values():
        for repeats, scope in SCOPES.items():
            if re.search(rf"(^|/){scope}(_\d+)?/", fused.name):
                return MaskedLayer(mask, lengths, backwards, repeats, False)
        gives_last = _gives_last_output(body, fused)
        repeats = _repeats_by_name(fused.name, not gives_last)
        is_state = repeats and _starts_from_zero(body, fused)
        return MaskedLayer(mask, lengths, backwards, repeats, gives_last and not is_state)
    loop = _branch_beside(body)
    # Keras 2 sends an empty sequence to its loop, so only a layer that gives zeros can be confused.
    if loop is not None:
        repeats = _repeats_in_loop(loop)
        return MaskedLayer(mask, lengths, backwards, repeats, not repeats and _gives_last_output(body, fused))
    return None


def assertions(body: Body) -> dict[str, str]:
    """The mask that each of Keras 3's assertions tests, by the assertion's name."""
    found = {}
    for assertion in body.of_type("Assert"):
        node, source = assertion, ""
        for op_type in _ASSERTION:
            if node is None or node.op != op_type:
                break
            source = node.input[0]
            node = body.producer(source)
        else:
            found[assertion.name] = body.origin(source, COPIES)
    return found


def conditions(body: Body) -> Iterator[tuple[Proto, MaskedLayer]]:
    """Keras 2's tests for the fused op: each is true if the padding is on the right, and no sequence is empty."""
    for node in body.of_type(*CONDITIONALS) if "api_implements" in body.definition.attr else ():
        test = body.producer(body.origin(node.input[0], ("Identity", "Squeeze")))
        branch = body.callee(node.attr["then_branch"].func.name)
        for fused in branch.of_type(FORWARD) if test is not None and test.op == "LogicalAnd" else ():
            if layer := masked_layer(branch, fused):
                yield test, layer


def _repeats_by_name(op_name: str, gives_sequences: bool) -> bool:
    """By the live layers that the op may be named after, or else by how Bidirectional names those that give zeros."""
    scope = op_name.rpartition("/")[0].rpartition("/")[2]
    named = (layer for layer in live_recurrent_layers() if layer.name in (scope, re.sub(r"_\d+$", "", scope)))
    answers = {not layer.zero_output_for_mask for layer in named if layer.return_sequences == gives_sequences}
    if len(answers) > 1:
        raise Refusal(f"layers named like {scope!r} differ in zero_output_for_mask; enable the rewrites earlier")
    return answers.pop() if answers else not (gives_sequences and scope.startswith(("forward_", "backward_")))


def _starts_from_zero(body: Body, fused: Proto) -> bool:
    state = body.producer(body.origin(fused.input[1], (*COPIES, "ExpandDims")))
    if state is not None and state.op == "Fill":
        state = body.producer(body.origin(state.input[1], COPIES))
    return state is not None and state.op == "Const" and not tf.make_ndarray(state.attr["value"].tensor).any()


def _gives_last_output(body: Body, fused: Proto) -> bool:
    """Without `return_sequences`, Keras makes a sequence of one step out of the final state."""
    states = (node for node in body.readers(fused) if node.op == "Squeeze" and ":output_h:" in node.input[0])
    scope = fused.name.rpartition("/")[0]
    readers = (reader for state in states for reader in body.readers(state))
    return any(reader.op == "ExpandDims" and reader.name.rpartition("/")[0] == scope for reader in readers)


def _branch_beside(body: Body) -> Body | None:
    """If this function is the fused branch of a Keras 2 layer, the branch with the loop."""
    attrs = (each.definition.attr for each in body.program())
    for interface in {attr["api_implements"].s.decode() for attr in attrs if "api_implements" in attr}:
        for function in body.library.implementations(interface):
            for node in body.callee(function).of_type(*CONDITIONALS):
                if node.attr["then_branch"].func.name == body.call.function:
                    return body.callee(node.attr["else_branch"].func.name)
    return None


def _repeats_in_loop(branch: Body) -> bool:
    """At a padded step the loop selects one of its arguments: zeros, handed on unchanged, or the last output."""
    for loop in branch.of_type(*sorted(LOOPS)):
        turn = branch.callee(loop.attr["body"].func.name)
        for write in turn.of_type("TensorListSetItem"):
            select = turn.producer(write.input[2])
            if select is not None and select.op == "SelectV2" and (given := select.input[2]) in turn.arguments:
                handed_on = turn.definition.signature.output_arg[turn.arguments[given]].name
                return bool(turn.origin(turn.definition.ret[handed_on]) != given)
    raise Refusal("the loop of this release of Keras does not show what a padded step gives")
