"""Record what the program computes eagerly, cut it into steps, and audit each distinct one.

A step begins with a gradient tape, a call of a model, or a product with a variable. It takes in the ops that go on
from its results, and ends when the next begins. It really runs, but for the optimizer's update.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from placement_audit.compat import eager_ops, hooks, layers
from placement_audit.compat.devices import is_eager_tensor
from placement_audit.compat.frames import user_line
from placement_audit.compat.keras import Keras, adapter_for
from placement_audit.compat.patch import patch
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Layer, Nest, Optimizer, is_a
from placement_audit.compat.variables import is_variable
from placement_audit.errors import AuditError
from placement_audit.fixes.eager_edits import places_now
from placement_audit.program.loop_watcher import MAX_SHORT_LOOP, Novelty
from placement_audit.program.steps import eager_log
from placement_audit.program.steps.auditor import StepAuditor, is_housekeeping, is_program_code, running, state
from placement_audit.program.steps.eager_log import EagerLog, Entry, encoded, tensors_in
from placement_audit.support import phrases
from placement_audit.tracing.emulation import as_this_machine

MAX_ENTRIES = 20_000  # of one step
MAX_LOOSE_OPS = 2000  # outside any step; they are audited if the program has no step and no layer

_PRODUCTS = {"MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Conv2D", "Conv3D", "DepthwiseConv2dNative"}
_NOT_COMPUTATION = {"VarHandleOp", "DestroyResourceOp", "DisableCopyOnRead", "PrintV2", "ReadFile"}
_GRADIENT_METHODS = ("gradient", "jacobian", "batch_jacobian")


@dataclass
class _Thread:
    log: EagerLog | None = None
    layers: list[Entry] = field(default_factory=list)  # the calls under way, outermost first


_scopes: ContextVar[tuple[str | None, ...]] = ContextVar("scopes", default=())  # the program's own, outermost first


@dataclass
class _DeviceScope:
    """Like the scope of `tf.device` that it holds, it can be entered again, and need never be left."""

    scope: Any
    device: Any

    def __enter__(self) -> None:
        self.scope.__enter__()
        _scopes.set((*_scopes.get(), getattr(self.device, "name", self.device)))

    def __exit__(self, *exception: object) -> None:
        _scopes.set(_scopes.get()[:-1])
        self.scope.__exit__(*exception)


def _entry(kind: Any, owner: Any, method: str, args: Any, kwargs: Any) -> Entry:
    return Entry(kind, owner, method, args, kwargs, user_line(), next(reversed(_scopes.get()), None), [], [])


class EagerRecorder:
    def __init__(self, auditor: StepAuditor) -> None:
        self._auditor = auditor
        self._session = auditor.session
        self._threads: dict[threading.Thread, _Thread] = defaultdict(_Thread)  # one may end with a step still open
        self._callers: set[Hashable] = set()
        self._audited: set[Hashable] = set()
        self._loose = EagerLog()
        self._loose_ops = 0  # seen, of which only the program's own are recorded
        eager_ops.intercept(self._wants_op, self._op)
        patch(tf, "device", lambda original, device_name: _DeviceScope(original(device_name), device_name))
        for method in ("__enter__", "__exit__", "watch", *_GRADIENT_METHODS):
            patch(tf.GradientTape, method, functools.partial(self._tape, method))

    def attach(self, keras: Keras) -> None:
        patch(keras.Layer, "__call__", self._layer)
        for cls, method in keras.optimizer_entry_points():
            patch(cls, method, functools.partial(self._update, method))

    def is_within_a_step(self) -> bool:
        thread = self._thread
        return bool(thread.layers or (thread.log and thread.log.open_tapes))

    def record_function(self, function: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        if is_housekeeping():
            return run()
        return self._recorded(_entry("function", function, "__call__", *encoded((args, kwargs))), run)

    def close(self) -> None:
        """End this thread's step, unless a tape is still to be used."""
        log = self._thread.log
        if log is not None and not self.is_within_a_step() and not log.unused_tapes:
            self._end_step(self._thread)

    def close_all(self) -> None:
        if state.is_auditing:
            return
        for thread in list(self._threads.values()):
            self._end_step(thread)
        is_plain_tensorflow = not hooks.lines and self._session.has_completed
        if is_plain_tensorflow and not self._session.has_stepped():
            if self._loose_ops >= MAX_LOOSE_OPS:
                self._session.channel.note(f"Only the program's first {MAX_LOOSE_OPS:,} eager ops were audited.")
            self._end_step(_Thread(self._loose))

    @property
    def _thread(self) -> _Thread:
        return self._threads[threading.current_thread()]

    def _belongs(self, arguments: Nest) -> bool:
        """Whether a call with these arguments is a part of this thread's open step."""
        log = self._thread.log
        return log is not None and (self.is_within_a_step() or log.consumes(arguments))

    def _wants_op(self, op: str) -> bool:
        if state.is_auditing or state.is_running or op in _NOT_COMPUTATION or "Dataset" in op or "Iterator" in op:
            return False
        return self._thread.log is not None or op in _PRODUCTS or self._loose_ops < MAX_LOOSE_OPS

    def _op(self, op: str, arguments: dict[str, Any], run: Callable[[dict[str, Any]], Any]) -> Any:
        weight = next(filter(is_variable, arguments.values()), None) if op in _PRODUCTS else None
        is_loose = weight is None and not self._belongs(arguments)
        self._loose_ops += is_loose
        if (is_loose and self._session.has_stepped()) or is_housekeeping():
            return run(arguments)
        if weight is not None and not self._thread.layers:
            self._begin_or_continue(id(weight), arguments)
        result = run(arguments)  # first, since the fast path may refuse, and then the op comes again
        entry = _entry("op", None, op, (), encoded(arguments))
        return self._recorded(entry, lambda: result, self._loose if is_loose else None)

    def _layer(self, original: Callable[..., object], layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, layer, *args, **kwargs)
        if state.is_auditing and not layer.built:
            state.met_unbuilt_layer = True
        leaves = tf.nest.flatten((args, kwargs), expand_composites=True) if is_program_code() else ()
        if not any(is_eager_tensor(leaf) or hasattr(leaf, "strides") or hasattr(leaf, "iloc") for leaf in leaves):
            return run()
        thread = self._thread
        is_model = isinstance(layer, adapter_for(layer).Model) or layer.trainable_weights or not layer.built
        if is_housekeeping() or not (self._belongs(leaves) or (is_model and not _prepares_data(layer))):
            with running():
                return run()
        if not thread.layers:
            self._begin_or_continue(weakref.ref(layer), leaves)
        entry = _entry("layer", layer, "__call__", *encoded((args, kwargs), layer))

        def run_inside() -> Any:
            thread.layers.append(entry)
            try:
                with as_this_machine():
                    return run()
            finally:
                thread.layers.pop()

        return self._recorded(entry, run_inside)

    def _tape(self, method: str, original: Callable[..., object], tape: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread
        if not is_program_code() or (thread.log is None and method != "__enter__"):
            return original(tape, *args, **kwargs)
        is_reopened = thread.log is not None and tape in thread.log.tapes  # as Keras 2's `minimize` does
        if method == "__enter__" and not thread.layers and not is_reopened:
            if not self.is_within_a_step() and thread.log and thread.log.calls[None, user_line()]:
                thread.log.unused_tapes.clear()  # the loop has come round, so they never will be
            self._begin_or_continue(None, (), joins=bool(thread.log and thread.log.unused_tapes))
        assert thread.log is not None
        if method == "__enter__":
            thread.log.tapes.add(tape)
            thread.log.open_tapes.add(id(tape))
            thread.log.unused_tapes.add(id(tape))
        elif method == "__exit__":
            thread.log.open_tapes.discard(id(tape))
        elif method in _GRADIENT_METHODS:
            thread.log.unused_tapes.discard(id(tape))

        @running()
        def run() -> Any:
            return original(tape, *args, **kwargs)

        given: Any = ((), {}) if method == "__exit__" else encoded((args, kwargs))
        return self._recorded(_entry("tape", id(tape), method, *given), run)

    def _update(
        self, method: str, original: Callable[..., object], optimizer: Optimizer, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not is_program_code():
            return original(optimizer, *args, **kwargs)
        args, kwargs = tf.nest.map_structure(lambda x: list(x) if isinstance(x, Iterator) else x, (args, kwargs))
        if self._thread.log is None:
            self._begin_or_continue(weakref.ref(optimizer), ())
        self._recorded(_entry("update", optimizer, method, *encoded((args, kwargs))), lambda: None)
        with running():
            optimizer.iterations.assign_add(1)  # loops and schedules count by it
        return None

    def _begin_or_continue(self, owner: Hashable, arguments: Any, *, joins: bool = False) -> None:
        """At a call that may begin a step. It goes on with the open one if it is a new part of that."""
        thread, caller = self._thread, (owner, user_line())
        log = thread.log
        if log is not None and (joins or log.open_tapes or (log.consumes(arguments) and not log.calls[caller])):
            log.calls[caller] += 1
            if log.calls[caller] > MAX_SHORT_LOOP:  # such as an endless episode under one tape
                self._session.loops.saw_step(Novelty.REPEATED)
            return
        if log is None or not log.unused_tapes or log.calls[caller]:
            self._end_step(thread)
        self._session.begin_step()
        thread.log = thread.log or EagerLog(places=places_now())
        thread.log.calls[caller] += 1
        self._session.loops.saw_step(Novelty.REPEATED if caller in self._callers else Novelty.REBUILT)
        self._callers.add(caller)

    def _recorded(self, entry: Entry, run: Callable[[], Any], log: EagerLog | None = None) -> Any:
        thread = self._thread
        log = log or thread.log
        assert log is not None
        if len(log.entries) >= MAX_ENTRIES:
            place = phrases.place(log.entries[0].source or "")
            self._session.channel.note(f"The eager step at {place} was audited up to its first {MAX_ENTRIES:,} calls.")
            return run()
        (thread.layers[-1].inner if thread.layers else log.entries).append(entry)
        result = run()
        entry.outputs.extend(encoded(tensors_in(None if entry.method == "__enter__" else result)))
        log.produced.update(output.id for output in entry.outputs)
        return result

    def _end_step(self, thread: _Thread) -> None:
        log, thread.log = thread.log, None
        if log is None or not log.entries or (key := (log.key(), self._auditor.circumstances())) in self._audited:
            return
        self._audited.add(key)
        call = eager_log.step_call(log.entries, log.code())
        with tf.device(None):
            try:
                self._auditor.audit_or_raise(call)
            except AuditError:
                opened = eager_log.with_own_layers_opened(log.entries) or log.entries
                retry = eager_log.step_call(opened, log.code()._replace(models=()))
                self._auditor.audit(dataclasses.replace(retry, name=call.name, source=call.source))


def _prepares_data(layer: Layer) -> bool:
    """Whether it is a preprocessing layer, or a model of nothing else. Calling one on the data is no step."""
    parts = [part for part in layers.descendants(layer) if not is_a(part, "Model", "InputLayer")]
    return bool(parts) and all(".preprocessing." in type(part).__module__ for part in parts)
