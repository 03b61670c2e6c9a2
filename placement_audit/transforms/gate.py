"""`enable_rewrites` and its handle. Importing this loads no TensorFlow."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Iterable, MutableSet, Sequence

from placement_audit import errors
from placement_audit.compat.patch import ImportWatcher
from placement_audit.graph.op_facts import LOOPS
from placement_audit.graph.trace import Trace
from placement_audit.support.phrases import count, duration, join_truncated
from placement_audit.targets import Target, live, resolve
from placement_audit.transforms import registry
from placement_audit.transforms.selection import MOVE, Change, Estimate, Selection, deciding_target, is_metal, merged

_MAX_OPS_TO_REWRITE_UNASKED = 4000
# See `engine.eager_calls`.
_CORRECTED_EAGERLY = frozenset({"ignored-mask", "optimizers", "Log1p", "Pad", "PadV2", "MirrorPad", "MirrorPadGrad"})

_lock = threading.RLock()
_handles: list[Rewrites] = []
_installed = contextlib.ExitStack()


class Rewrites:
    """What `enable_rewrites` returns. As a context manager, it disables the rewrites on the way out.

    Attributes:
        applied: What was rewritten so far in the functions that ran: for each rewrite and op type, how many nodes.
        moved: The same for the ops that run on the CPU because that is estimated to be faster. A loop counts as one.
        refused: The same for the nodes that were left as they are, each with its `reason`.
    """

    def __init__(self, target: Target | None, selection: Selection) -> None:
        self.target = target
        self.selection = selection
        self.applied: tuple[Change, ...] = ()
        self.moved: tuple[Change, ...] = ()
        self.refused: tuple[Change, ...] = ()

    def disable(self) -> None:
        """Run the original functions again, unless another handle is still enabled. A second call does nothing."""
        with _lock:
            if self in _handles:
                _handles.remove(self)
                _reinstall()

    def __enter__(self) -> Rewrites:
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()

    def __repr__(self) -> str:
        state = "enabled" if self in _handles else "disabled"
        lists = (f"{name} {list(map(str, getattr(self, name)))}" for name in ("applied", "moved", "refused"))
        return f"<Rewrites {state}: {', '.join(lists)}>"


def enable_rewrites(
    target: str | os.PathLike[str] | Target | None = None,
    *,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] = (),
) -> Rewrites:
    """From here on, make what runs on Apple's GPU plugin give the CPU's numbers, in as little time as can be planned.

    Each function is rewritten when TensorFlow first calls it, in any thread. Models are untouched, so what they save
    is plain. With no Metal GPU in the process, nothing that runs is changed, but audits judge the rewritten step.
    While several handles are enabled, the newest one's arguments hold.

    Args:
        target: The default for audits, as for `audit`. If it has this machine's plugin, its measurements decide too.
        only: Apply only these: names of rewrites, of their families, or of op types.
        skip: Leave these out.

    Raises:
        AuditError: If the target or a name is unknown.
    """
    handle = Rewrites(None if target is None else resolve(target), Selection.of(only, skip))
    with _lock:
        _handles.append(handle)
        _reinstall()
    return handle


def enabled() -> Rewrites | None:
    """The handle whose arguments are in force."""
    return next(reversed(_handles[:]), None)


def handles() -> tuple[Rewrites, ...]:
    """All that are enabled, the oldest first."""
    return tuple(_handles)


def _reinstall() -> None:
    """Put the newest handle in force. Its patches go in before the old ones come out, so no call slips between."""
    with _lock, _installed.pop_all():
        handle = enabled()
        if handle is None or live.installed_version("tensorflow-metal") is None:
            return
        if "tensorflow" not in sys.modules:  # importing it now would be too early for a script that sets its variables
            frameworks = "tensorflow", "keras", "tf_keras"
            _installed.enter_context(ImportWatcher(frameworks, _reinstall, after_own_imports=True))
            return
        from placement_audit.transforms.engine.running import install

        _installed.enter_context(install(handle.target, handle.selection, _record))


def _record(changes: Sequence[Change], told: MutableSet[object], estimate: Estimate | None = None) -> None:
    """Tell every enabled handle what one function needed, and the user what is new."""
    applied = [change for change in changes if change.reason is None and change.rewrite != MOVE]
    moved = [change for change in changes if change.reason is None and change.rewrite == MOVE]
    with _lock:
        known = {change.rewrite for handle in _handles for change in (*handle.applied, *handle.moved)}
        for handle in (handle for handle in _handles if handle not in told):
            told.add(handle)
            handle.applied, handle.moved = merged((*handle.applied, *applied)), merged((*handle.moved, *moved))
            handle.refused = merged((*handle.refused, *(change for change in changes if change.reason is not None)))
    if any(change.rewrite not in known for change in (*applied, *moved)):
        print(f"placement-audit: {_summary(applied, moved, estimate)}", file=sys.stderr)


def _summary(applied: Sequence[Change], moved: Sequence[Change], estimate: Estimate | None) -> str:
    done = []
    if applied:
        names = join_truncated(list(dict.fromkeys(change.rewrite for change in applied)), 5)
        done.append(f"rewrote {count(sum(change.nodes for change in applied), 'op')} for the GPU ({names})")
    if moved:
        loops = sum(change.nodes for change in moved if change.op in LOOPS)
        amounts = (loops, "loop"), (sum(change.nodes for change in moved) - loops, "small op")
        done.append(f"moved {' and '.join(count(number, noun) for number, noun in amounts if number)} to the CPU")
    if estimate and estimate.after < estimate.before:
        done.append(f"estimated {duration(estimate.after)} a call, down from {duration(estimate.before)}")
    return "; ".join(done)


def as_rewritten(trace: Trace, target: Target, rewrite: bool = False) -> Trace:
    """The trace as it would run: rewritten if `rewrite` or if rewrites are enabled, and the target is a Metal GPU."""
    handle = enabled()
    if not (rewrite or handle) or not is_metal(target) or not trace.has_gpu or trace.rewrites is not None:
        return trace
    from placement_audit.transforms.engine.rewriter import rewritten  # it imports TensorFlow

    selection = handle.selection if handle else Selection()
    if trace.eager:
        # Its own `tf.function`s are still rewritten, and only they meet the plugin's pass.
        names = _CORRECTED_EAGERLY | (set() if trace.grappler.get("disable_meta_optimizer") else {"plugin_fusions"})
        corrected = (r for r in registry.rewrites().values() if not names.isdisjoint((r.name, r.family)))
        selection = Selection(frozenset(record.name for record in corrected if selection(record)))
    faults: list[str] = []
    with errors.reported("Rewriting the step", faults):
        return rewritten(trace, deciding_target(handle.target if handle else None, target), selection)
    return dataclasses.replace(trace, rewrites=(), unchecked=(*trace.unchecked, *faults))


def counterpart(plain: Trace, judged: Trace, target: Target) -> Trace | None:
    """The step's other form, from which a report has its other times. A large step is not rewritten just for that."""
    if judged.eager:
        return None
    if judged.rewrites is not None:
        return plain
    is_small = sum(len(function.nodes) for function in plain.functions.values()) <= _MAX_OPS_TO_REWRITE_UNASKED
    rewritten = as_rewritten(plain, target, rewrite=True) if is_small and plain.device_scope != "CPU" else plain
    return rewritten if rewritten.rewrites is not None and rewritten.unchecked == plain.unchecked else None
