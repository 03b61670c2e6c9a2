"""Edits to the user's own line that fix a finding and keep the numbers. Such a snippet goes in place of that line."""

from __future__ import annotations

import ast
import dataclasses
import linecache
from collections.abc import Callable, Collection, Iterator, Mapping

from placement_audit.codes import kind_of
from placement_audit.report.model import Finding, Suggestion
from placement_audit.rewrites import proposal, recurrent
from placement_audit.rewrites.ops import multiplies_matrices_for_scores
from placement_audit.rewrites.proposal import Situation
from placement_audit.support import phrases
from placement_audit.support.iterables import unique
from placement_audit.targets import defects

_SCORES = "return_attention_scores"
_WRAPPERS = ("Bidirectional", "TimeDistributed")
_Edit = Callable[[str, str], str | None]  # takes a line and the layer's class; None if the line does not show the call


def propose(finding: Finding, case: Situation) -> Iterator[Suggestion]:
    if finding.op_types == ("Cast",) and _casts_stored_float64(finding, case):
        yield Suggestion(
            "a float64 variable or constant is cast here: make it float32 where it is created",
            detail='NumPy makes float64 by default. Write np.zeros(shape, "float32"), or values.astype("float32").',
            id="float32-variable",
        )
    if case.model is None or not finding.layers:
        return
    layers = map(case.layers.get, finding.layers)
    if finding.op_types == ("Einsum",) and all(map(multiplies_matrices_for_scores, layers)):
        yield Suggestion(
            "call the attention layer with return_attention_scores=True, and take the first result",
            _edited_lines(finding, case, _asking_for_scores)
            or "# where the layer is called:\n# output, _ = attention(query, value, return_attention_scores=True)",
            detail="Keras then multiplies matrices in place of Einsum. The weights stay as they are.",
            id="attention-scores",
        )
    if kind_of(finding.cause) in ("rnn-loop", "arguments"):
        first, *rest = (recurrent.harmless_arguments(label, case) for label in finding.layers)
        arguments = {name: proposal.literal(value) for name, value in first.items()}
        code = _edited_lines(finding, case, _passing(arguments, ("LSTM", "GRU")))
        if code and all(other == first for other in rest):
            written = ", ".join(f"{name}={value}" for name, value in arguments.items())
            yield Suggestion(f"pass {written}, which brings the fused kernel back", code, id="fused-rnn")


def _casts_stored_float64(finding: Finding, case: Situation) -> bool:
    """As against a batch, or the result of a layer that computes in float64."""
    casts = () if kind_of(finding.cause) == "input" else finding.ops
    narrowed = {edge.tail for edge in case.report.edge_records if edge.dtype == "float64" and edge.head in casts}
    return any(op.op in ("ReadVariableOp", "Const", "_Arg") for op in case.report.op_records if op.name in narrowed)


def on_the_users_line(finding: Finding, case: Situation, suggestion: Suggestion) -> Suggestion:
    """A defect's fix that is one argument of a layer, shown on the user's line in place of an example."""
    fixes = defects.by_name(defect).fixes if (defect := proposal.defect_of(finding)) else ()
    fix = next((fix for fix in fixes if fix.name == suggestion.id), None)
    code = fix and _edited_lines(finding, case, _passing(fix.arguments, fix.layer_classes))
    return dataclasses.replace(suggestion, snippet=code) if code else suggestion


def _edited_lines(finding: Finding, case: Situation, edit: _Edit) -> str | None:
    """The line of each of the finding's layers, edited. None unless all of them can be."""
    made = {layer.name: (layer.source or "", layer.kind) for layer in case.report.layer_records}
    lines: dict[str, str] = {}
    for source, class_name in unique(made.get(name, ("", "")) for name in finding.layers):  # a loop's line, once
        if (line := edit(lines.get(source) or line_at(source), class_name)) is None:
            return None
        lines[source] = line
    return "\n".join(f"{where('in place of', source)}\n{line}" for source, line in lines.items())


def line_at(source: str) -> str:
    """Empty if it cannot be read, or cannot be quoted."""
    path, number = phrases.split_source(source)
    line = linecache.getline(path, number or 0).strip()
    return line if can_be_quoted(line) else ""


def can_be_quoted(code: str) -> bool:
    """Every format takes the working directory out of a snippet, which would change code that names it."""
    return phrases.without_folder(code) == code


def where(relation: str, source: str, suffix: str = "") -> str:
    """The comment that says where a snippet goes, such as "# before train.py:9"."""
    return proposal.comment(f"{relation} {phrases.place(source)}{suffix}")


def _passing(arguments: Mapping[str, str], takers: Collection[str]) -> _Edit:
    return lambda line, class_name: with_arguments(line, class_name, arguments, takers)


def with_arguments(line: str, class_name: str, arguments: Mapping[str, str], takers: Collection[str]) -> str | None:
    """The line with these keyword arguments in its one call of the class or, for a wrapper, in the layers within.

    None if it has no such call or several, or if the layer's class is not among the `takers` of these arguments.
    """
    for name, value in arguments.items():
        found = [call for call in _calls(line) if _class_of(call) == class_name]
        if len(found) != 1:
            return None
        layers = _wrapped(found[0]) if class_name in _WRAPPERS else [*found]
        calls = [layer for layer in layers if isinstance(layer, ast.Call) and _class_of(layer) in takers]
        unpacks = any(keyword.arg is None for call in calls for keyword in call.keywords)  # `**` may hold it already
        if not calls or len(calls) < len(layers) or unpacks:
            return None
        for call in sorted(calls, key=lambda call: -call.col_offset):  # an edit moves what is to its right
            line = _with_keyword(line, call, name, value)
    return line if arguments else None


def _wrapped(call: ast.Call) -> list[ast.expr]:
    named = [keyword.value for keyword in call.keywords if keyword.arg in ("layer", "backward_layer")]
    return [*call.args[:1], *named]


def _asking_for_scores(line: str, class_name: str) -> str | None:
    found = [call for call in _calls(line) if isinstance(call.func, ast.Call) and _class_of(call.func) == class_name]
    if len(found) != 1 or any(keyword.arg == _SCORES for keyword in found[0].keywords):
        return None
    end = found[0].end_col_offset or 0
    return _with_keyword(_spliced(line, end, end, "[0]"), found[0], _SCORES, "True")


def _calls(line: str) -> list[ast.Call]:
    try:
        return [node for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Call)]
    except (SyntaxError, ValueError):  # a part of a longer statement
        return []


def _class_of(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", getattr(call.func, "id", None))


def _with_keyword(line: str, call: ast.Call, name: str, value: str) -> str:
    if given := next((keyword.value for keyword in call.keywords if keyword.arg == name), None):
        return _spliced(line, given.col_offset, given.end_col_offset or 0, value)
    closing = (call.end_col_offset or 0) - 1
    separator = "" if line.encode()[:closing].rstrip().endswith((b"(", b",")) else ", "
    return _spliced(line, closing, closing, f"{separator}{name}={value}")


def _spliced(line: str, start: int, end: int, text: str) -> str:
    """`ast` counts columns in bytes."""
    return (line.encode()[:start] + text.encode() + line.encode()[end:]).decode()
