"""Trace code that was written to run eagerly. Where it reads a tensor's value, it gets a made-up one."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from placement_audit.compat import eager_ops, interception
from placement_audit.compat.frames import callers
from placement_audit.compat.patch import LOCK, patched
from placement_audit.compat.tensorflow import tf
from placement_audit.errors import AuditError
from placement_audit.graph.trace import Trace, is_users_function
from placement_audit.support.iterables import reachable
from placement_audit.support.phrases import place
from placement_audit.tracing.op_provenance import written_at
from placement_audit.tracing.specs import made_up

MAX_READS = 10_000  # of tensors' values in one step: with made-up ones, a loop may never end


class EagerStep:
    def __init__(self) -> None:
        self._reads: list[str | None] = []

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with (
            LOCK,
            eager_ops.values_supplied(self._value),
            interception.suspended(),
            patched(builtins, "open", self._open),
            patched(io, "open", self._open),
            patched(Path, "open", self._open),  # Python 3.10's keeps its own reference to `io.open`
        ):
            yield

    def described(self, trace: Trace) -> Trace:
        """No Grappler runs, unless one of the user's functions has a bias, which the plugin's pass may fuse."""
        eager = dataclasses.replace(as_eager(trace), value_read_at=next(iter(self._reads), None))
        if not tf.config.functions_run_eagerly() and _has_bias_in_a_graph(trace):
            eager = dataclasses.replace(eager, grappler=trace.grappler)
        if not self._reads:
            return eager
        where = f" at {place(self._reads[0])}" if self._reads[0] else ""
        note = (
            f"The step reads a tensor's value{where}, and got a made-up one: branches that it rules out were not seen."
        )
        return dataclasses.replace(eager, unchecked=(*eager.unchecked, note))

    def _value(self, tensor: Any) -> Any:
        lines = (written_at(frame) for frame in callers() if "__array_function__" not in frame.f_code.co_filename)
        self._reads.append(next((line for owner, line in lines if owner != "framework"), None))
        if len(self._reads) > MAX_READS:
            raise AuditError(f"The step reads more than {MAX_READS:,} tensors' values: pass one turn of its loop.")
        known = tf.get_static_value(tensor)
        if known is not None:
            return np.asarray(known)
        # Stored, so that its ops count as the step's work although no output needs them.
        tf.raw_ops.AssignVariableOp(resource=tf.raw_ops.VarHandleOp(dtype=tensor.dtype, shape=None), value=tensor)
        return made_up(tensor, rows=1, other=1)

    def _open(self, original: Callable[..., Any], file: object, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """What is made up must not reach the user's files. AutoGraph writes files of its own."""
        writes = bool(self._reads) and not set(mode).isdisjoint("wax+") and not isinstance(file, int)
        if writes and not any("/autograph/pyct/" in frame.f_code.co_filename.replace("\\", "/") for frame in callers()):
            file, mode = Path(os.devnull), mode.replace("x", "w")
        return original(file, mode, *args, **kwargs)


def _has_bias_in_a_graph(trace: Trace) -> bool:
    """The user's own `tf.function`s stay graphs. Keras 2 has one for an RNN only when it is traced."""

    def callees(name: str) -> list[str]:
        return [callee for node in trace.functions[name].nodes for callee in node.kind.callees]

    named = (name for name in trace.functions if name != trace.entry and is_users_function(name))
    graphs = reachable((name for name in named if "api_implements" not in trace.functions[name].attrs), callees)
    return any(node.kind.op == "BiasAdd" for name in graphs for node in trace.functions[name].nodes)


def as_eager(trace: Trace) -> Trace:
    return dataclasses.replace(trace, eager=True, grappler={"disable_meta_optimizer": True})
