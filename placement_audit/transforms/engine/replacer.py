"""Replace single nodes, from templates that are cached for the target."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from placement_audit import errors
from placement_audit.compat.graphs import attrs_of, op_def
from placement_audit.compat.runtime_functions import ShapeLookup
from placement_audit.compat.types import Proto
from placement_audit.targets import Target
from placement_audit.transforms import registry
from placement_audit.transforms.engine import templates
from placement_audit.transforms.engine.body import Body, Build, Call, CallTree, Note, Shapes, Spliced, check_dtypes
from placement_audit.transforms.engine.need import Needs, handles_data
from placement_audit.transforms.op import Operand, Refusal
from placement_audit.transforms.registry import OpRewrite, Transform

LOCK = threading.RLock()  # held while a function is rewritten
_MAX_TEMPLATES = 2048
_MAX_NESTING = 6

Wanted = Callable[[OpRewrite, Proto], bool]


class Built(NamedTuple):
    template: Body  # the replacement's nodes, after those that need it have been replaced in turn
    shapes: ShapeLookup  # of its nodes, in the place of the one that it replaces


@functools.lru_cache(maxsize=4)
def replacer_for(target: Target) -> Replacer:
    return Replacer(target)


class Replacer:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.needs = Needs(target)
        self._running: list[tuple[Transform, str, str]] = []  # the rewrites in progress, each with its op and dtype
        self._traced = functools.lru_cache(_MAX_TEMPLATES)(self._template_or_refusal)

    def has_kernel(self, node: Proto) -> bool:
        return self.needs.kernel(node) is not None

    @contextlib.contextmanager
    def running(self, record: Transform, op_type: str = "", dtype: str = "") -> Iterator[None]:
        if (record, op_type, dtype) in self._running or len(self._running) > _MAX_NESTING:
            raise Refusal("its replacement needs the op itself")
        self._running.append((record, op_type, dtype))
        try:
            yield
        finally:
            self._running.pop()

    def check_measurements(self, record: Transform) -> None:
        measured = self.target.measurements
        if measured.rewrite_is_wrong(record.name):
            raise Refusal("selftest found this rewrite wrong on this machine")
        if record.fixes == "slow" and not self._running and measured.rewrite_is_slower(record.name):
            raise Refusal("selftest found this rewrite slower than the CPU on this machine")

    def replace_ops(self, body: Body, is_wanted: Wanted) -> Iterator[tuple[Transform, Note]]:
        """Replace each node that needs it. Yields what was applied, and the first refusal where nothing was."""
        count = len(body.nodes)
        for op_type in sorted(body.by_op.keys() & registry.by_op().keys()):
            for node in body.by_op[op_type]:
                record, found = self.replacement(body, node, is_wanted)
                if not isinstance(found, str):
                    body.remove(node, *templates.splice(found.template, body, node, body.inputs(node), found.shapes))
                if record is not None:
                    yield record, Note(node.op, node.name, found if isinstance(found, str) else None)
        if len(body.nodes) > count:
            body.commit()

    def replacement(self, body: Body, node: Proto, is_wanted: Wanted) -> tuple[OpRewrite | None, Built | str]:
        """The first wanted rewrite that serves the node; else the first that refuses, and why. Nothing is changed."""
        refusals: list[tuple[OpRewrite | None, str]] = []
        for record in registry.by_op().get(node.op, ()):
            if isinstance(record, OpRewrite) and is_wanted(record, node) and self.needs(record, body, node):
                reasons: list[str] = []
                with errors.reported(f"Building the replacement of {node.op}", reasons):
                    try:
                        return record, self._built(record, body, node)
                    except Refusal as refusal:
                        reasons.append(str(refusal))
                refusals.append((record, reasons[0]))
        return refusals[0] if refusals else (None, "")

    def _built(self, record: OpRewrite, body: Body, node: Proto) -> Built:
        op = body.op(node)
        self.check_measurements(record)
        if record.check:
            record.check(op)

        def template(with_shapes: bool) -> Body:
            seen = templates.as_seen_by_replacement(op, with_shapes)
            operands = tuple(operand for group in seen.inputs.values() for operand in group)
            with self.running(record, op.type, op.attrs.get("T", "")):
                return self._template(templates.by_rewrite, operands, (record, seen))

        @functools.cache
        def shaped() -> Body | None:
            """Traced again with the shapes, only if someone asks for them, as an audit does."""
            with LOCK, errors.reported(f"Tracing the replacement of {op.type}", []), contextlib.suppress(Refusal):
                return template(with_shapes=True)
            return None

        def shapes(name: str) -> Shapes:
            traced = chosen if has_shapes else shaped()
            same = traced is not None and getattr(traced.nodes.get(name), "op", "") == chosen.nodes[name].op
            return traced.shapes(name) if traced and same else None

        has_shapes = record.uses_shapes or record.fixes != "slow"  # what is mended is then priced, by its shapes
        chosen = template(has_shapes)
        check_dtypes(node, map(chosen.dtype, chosen.results()), (output.dtype for output in op.outputs))
        return Built(chosen, shapes)

    def insert(self, body: Body, beside: Proto, build: Build, inputs: Sequence[str], *parameters: Hashable) -> Spliced:
        """See `Body.compute`."""
        operands = tuple(body.operand(reference)._replace(producer=None) for reference in inputs)
        template = self._template(build, operands, parameters)
        return templates.splice(template, body, beside, inputs, template.shapes)

    def _template(self, build: Build, operands: tuple[Operand, ...], parameters: tuple[Hashable, ...]) -> Body:
        found = self._traced(build, operands, parameters)
        if isinstance(found, str):
            raise Refusal(found)
        return found

    def _template_or_refusal(
        self, build: Build, operands: Sequence[Operand], parameters: Sequence[object]
    ) -> Body | str:
        try:
            name, library = templates.traced(build, operands, parameters)
        except Refusal as refusal:
            return str(refusal)
        body = Body(Call(name), CallTree(name, library, self))
        reasons = {note.node: note.reason for _, note in self.replace_ops(body, lambda record, node: True)}
        is_for_speed = self._running[-1][0].fixes == "slow"
        failed = {(kernel.op, kernel.dtype) for kernel in self.target.measurements.failed_kernels}
        for node in body.nodes.values():
            if failed and (node.op, attrs_of(node).get("T")) in failed:
                return f"its replacement needs {node.op}, which selftest found faulty on this machine"
            if not self.needs.on_gpu(node) and not body.is_pinned(node):
                holds_variable = "resource" in map(body.dtype, body.inputs(node))
                if holds_variable or (is_for_speed and op_def(node.op) and handles_data(body, node)):
                    why = reasons.get(node.name) or f"{self.target.description} has no kernel for it"
                    return f"its replacement needs {node.op}, and {why}"
        return body
