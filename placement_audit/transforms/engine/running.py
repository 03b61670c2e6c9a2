"""Run the rewritten function wherever this process calls an original, and free the one with the other."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, MutableSet, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from placement_audit import errors
from placement_audit.compat import devices, runtime_functions
from placement_audit.compat.runtime_functions import RuntimeLibrary
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Graph
from placement_audit.errors import AuditError
from placement_audit.support.garbage_collection import collector_paused
from placement_audit.support.phrases import HOW_TO_SHIP
from placement_audit.targets import Target, live
from placement_audit.tracing import trace_as_loaded
from placement_audit.tracing.saved_model import watching_saves
from placement_audit.transforms import registry
from placement_audit.transforms.engine import eager_calls, sessions
from placement_audit.transforms.engine.body import Call
from placement_audit.transforms.engine.pricing import Extent
from placement_audit.transforms.engine.replacer import LOCK
from placement_audit.transforms.engine.rewriter import SUFFIX, rewrite, rewritten
from placement_audit.transforms.selection import (
    Change,
    Estimate,
    Recorder,
    Selection,
    deciding_target,
    is_metal,
    would_be_wrong,
)


@dataclass(frozen=True)
class _Registered:
    entry: bytes
    changes: tuple[Change, ...] = ()
    estimate: Estimate | None = None
    error: str | None = None  # why it must not run
    functions: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closing it frees them
    told: MutableSet[object] = field(default_factory=weakref.WeakSet)  # the handles that have counted the changes


# By original function. They outlast the handle that made them, since another thread may be about to call one.
_registered: dict[bytes, dict[tuple[Target, Selection, bool], _Registered]] = {}
_runners: list[Runner] = []


class Runner:
    """Chooses the function to run for each call. `target()` is None if the process has no Metal GPU."""

    def __init__(self, target: Callable[[], Target | None], selection: Selection, record: Recorder) -> None:
        self.target = target
        self.selection = selection
        self.record = record
        self.chosen: dict[tuple[bytes, bool], bytes] = {}

    def choose(self, name: bytes, on_cpu: bool, arguments: Sequence[Any]) -> bytes:
        return self.chosen.get((name, on_cpu)) or self._first_call(name, on_cpu, arguments)

    def _first_call(self, name: bytes, on_cpu: bool, arguments: Sequence[Any]) -> bytes:
        with LOCK:
            if (name, on_cpu) in self.chosen:
                return self.chosen[name, on_cpu]
            target, found = self.target(), _Registered(name)
            if target is not None and not SUFFIX.search(name.decode()):
                versions, key = _registered.setdefault(name, {}), (target, self.selection, on_cpu)
                found = versions.get(key) or versions.setdefault(key, self._register(name, on_cpu, arguments, target))
            if found.error is None:
                self.chosen[name, on_cpu] = found.entry
        self.record(found.changes, found.told, found.estimate)
        if found.error is not None:
            raise AuditError(found.error)
        return found.entry

    def _register(self, name: bytes, on_cpu: bool, arguments: Sequence[Any], target: Target) -> _Registered:
        faults: list[str] = []
        with errors.reported(f"Rewriting {name.decode()}", faults):
            graph = runtime_functions.graph_being_called(name)
            held = frozenset(i for i, x in enumerate(arguments) if ":CPU:" in x.device)
            resources = frozenset(i for i in held if arguments[i].dtype == tf.resource)
            call = Call(name.decode(), on_cpu, resources, cpu_tensors=held - resources)
            with collector_paused():
                library = RuntimeLibrary(call.function, graph)
                result = rewrite(call, library, target, self.selection, _extent(graph, arguments))
            error = next((would_be_wrong(change.op, change.reason or "") for change in result.unsafe), None)
            return _Registered(result.entry.encode(), result.changes, result.estimate, error, result.register())
        refusal = Change("", "A function", 1, faults[0])
        return _Registered(name, changes=(refusal,), error=None if on_cpu else would_be_wrong(refusal.op, faults[0]))


def _extent(graph: Graph | None, arguments: Sequence[Any]) -> Extent:
    """What this call has for the dimensions that the trace left unknown."""
    batches, lengths = [runtime_functions.batch_size_being_fed() or 0], [0]
    for declared, given in zip(graph.inputs if graph else (), arguments, strict=False):
        if given.dtype not in (tf.resource, tf.variant):
            for axis, size in enumerate(given.shape):
                if declared.shape.rank is None or declared.shape[axis] is None:
                    (lengths if axis else batches).append(size)
    return Extent.of(max(batches), max(lengths))


@functools.cache
def _watch_removals() -> None:
    runtime_functions.after_each_removal(_free)


def _free(name: bytes) -> None:
    """The garbage collector calls this at any moment, so it takes no lock."""
    for runner in _runners[:]:
        runner.chosen.pop((name, False), None)
        runner.chosen.pop((name, True), None)
    for version in _registered.pop(name, {}).values():
        version.functions.close()


def redirecting(runner: Runner) -> contextlib.ExitStack:
    """Have `runner` choose the function for every call, until the result is closed."""
    _watch_removals()
    with contextlib.ExitStack() as stack:
        _runners.append(runner)
        stack.callback(_runners.remove, runner)
        stack.enter_context(runtime_functions.redirect_calls(runner.choose, SUFFIX))
        return stack.pop_all()


def _warn_of_plain_file(
    machine: Callable[[], Target | None], judged: MutableSet[object], subject: Any, inputs: tuple[Any, ...], path: str
) -> None:
    """Once for each model, since a checkpoint is saved again and again."""
    target = machine()
    if target is None or subject in judged:
        return
    judged.add(subject)
    needed = {name for name, record in registry.rewrites().items() if record.fixes == "wrong-numbers"}
    with errors.reported(f"Judging {path}", []):  # the file is written, and the program must go on
        traced = rewritten(
            trace_as_loaded(subject, inputs, None, "predict", target), target, Selection(frozenset(needed))
        )
        if names := sorted(needed.intersection(change.rewrite for change in traced.rewrites or ())):
            print(
                f"placement-audit: {path} holds the plain model, which this GPU computes wrongly ({', '.join(names)}) "
                f"unless enable_rewrites() is on. {HOW_TO_SHIP}",
                file=sys.stderr,
            )


def install(target: Target | None, selection: Selection, record: Recorder) -> contextlib.ExitStack:
    """Rewrite what the process runs, until the result is closed, if the process turns out to have a Metal GPU."""
    machine = replace(live.read(with_cpu=False), has_gpu=True)
    chosen = deciding_target(target, machine)

    @functools.cache
    def resolved() -> Target | None:
        """A script may hide the GPU until its first op."""
        return chosen if is_metal(machine) and devices.machine_has_gpu() else None

    with redirecting(Runner(resolved, selection, record)) as stack:
        for patch in (*eager_calls.patches(resolved, selection, record), *sessions.patches(resolved)):
            stack.enter_context(patch)
        stack.enter_context(watching_saves(functools.partial(_warn_of_plain_file, resolved, weakref.WeakSet())))
        return stack.pop_all()
