"""Turn the record of an eager step into a `tf.function`, so that it can be traced like any other step."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from placement_audit.compat import eager_ops, layers, variables
from placement_audit.compat.classes import is_stock
from placement_audit.compat.eager import is_eager_tensor
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Layer
from placement_audit.program.steps.auditor import StepCall
from placement_audit.program.steps.eager_log import Entry, Ref, tensors_in


def step_call(entries: list[Entry]) -> StepCall:
    """The step's inputs are the tensors that it used and did not make."""
    produced = {output.id for entry in entries for output in entry.outputs}
    used = {ref.id: ref for entry in entries for ref in entry.refs()}
    inputs = [ref for ref in used.values() if ref.id not in produced and ref.constant is None]

    def eager_step(*tensors: Any) -> list[Any]:
        replay = _Replay(entries, {ref.id: tensor for ref, tensor in zip(inputs, tensors, strict=True)})
        replay.run()
        return [value for key, value in replay.values.items() if key not in used and value.dtype != tf.resource]

    function = tf.function(eager_step, autograph=False)
    specs = tuple(ref.spec for ref in inputs)
    return StepCall(_name(entries), function, specs, source=entries[0].source, is_eager=True)


def with_own_layers_opened(entries: list[Entry]) -> list[Entry]:
    """Put what they ran in place of the layers that hold code of the user's, which may only work eagerly."""
    opened: list[Entry] = []
    for entry in entries:
        is_own = entry.kind == "layer" and not all(map(_is_traceable, layers.descendants(entry.owner)))
        opened += with_own_layers_opened(entry.inner) if is_own else [entry]
    return opened


def _is_traceable(layer: Layer) -> bool:
    return is_stock(type(layer)) and type(layer).__name__ != "Lambda"


def _name(entries: list[Entry]) -> str:
    called = [entry.owner for entry in entries if entry.kind == "layer"]
    models = [layer for layer in called if isinstance(layer, adapter_for(layer).Model)] or called
    what = "eager gradient step" if any(entry.kind == "tape" for entry in entries) else "eager call"
    return f'{what} of "{models[0].name}"' if models else what.replace("call", "computation")


class _Replay:
    def __init__(self, entries: list[Entry], inputs: dict[int, Any]) -> None:
        self.values = inputs
        self._entries = entries
        self._tapes: dict[int, Any] = {}
        self._open: dict[int, contextlib.ExitStack] = {}

    def run(self) -> None:
        with contextlib.ExitStack() as self._all_tapes:
            for entry in self._entries:
                if entry.kind == "tape" and entry.method in ("__enter__", "__exit__"):
                    self._switch(entry.owner, is_on=entry.method == "__enter__")
                    continue
                with tf.device(entry.device) if entry.device else contextlib.nullcontext():
                    results = _called_from(entry.source)(functools.partial(self._play, entry))
                self._bind(entry.outputs, results)

    def _switch(self, number: int, *, is_on: bool) -> None:
        if not is_on:
            self._open.pop(number, contextlib.ExitStack()).close()
            return
        tape = self._tapes.setdefault(number, tf.GradientTape(persistent=True))
        self._open[number] = self._all_tapes.enter_context(contextlib.ExitStack())
        self._open[number].enter_context(tape)
        for variable in self._differentiated_variables(number):  # they may have been frozen since
            tape.watch(variable)

    def _differentiated_variables(self, tape: int) -> Iterator[Any]:
        for entry in self._entries:
            if entry.kind == "tape" and entry.owner == tape:
                leaves = tf.nest.flatten((entry.args, entry.kwargs))
                yield from (variables.storage(leaf) for leaf in leaves if hasattr(leaf, "assign"))

    def _play(self, entry: Entry) -> Any:
        args, kwargs = tf.nest.map_structure(self._value, (entry.args, entry.kwargs))
        if entry.kind == "op":
            return eager_ops.add_to_graph(entry.method, kwargs)
        owner = self._tapes.get(entry.owner) if entry.kind == "tape" else entry.owner
        return None if owner is None else getattr(owner, entry.method)(*args, **kwargs)

    def _value(self, leaf: object) -> Any:
        if isinstance(leaf, Ref):
            return self.values.get(leaf.id, leaf.constant)
        if not hasattr(leaf, "assign") and not tf.nest.is_nested(leaf) and tensors_in(leaf):  # ragged or sparse
            return tf.nest.map_structure(self._part, leaf, expand_composites=True)
        return leaf

    def _part(self, part: Any) -> Any:
        return self.values.get(eager_ops.tensor_id(part), part) if is_eager_tensor(part) else part

    def _bind(self, refs: list[Ref], results: Any) -> None:
        tensors = [leaf for leaf in tf.nest.flatten(results, expand_composites=True) if isinstance(leaf, tf.Tensor)]
        for ref, tensor in zip(refs, tensors, strict=False):
            if tensor.shape.is_compatible_with(ref.spec.shape):
                tensor.set_shape(ref.spec.shape)
            self.values[ref.id] = tensor


def _call(function: Callable[[], Any]) -> Any: return function()  # fmt: skip


def _called_from(source: str | None) -> Callable[[Callable[[], Any]], Any]:
    """A caller whose frame is at the user's line, since tracing reads each op's source from the stack."""
    path, _, line = (source or "").rpartition(":")
    if not source:
        return _call
    return types.FunctionType(_call.__code__.replace(co_filename=path, co_firstlineno=int(line)), {})
