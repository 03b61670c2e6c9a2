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
from placement_audit.compat.tf_functions import Function
from placement_audit.compat.types import TfFunction
from placement_audit.errors import AuditError
from placement_audit.graph.trace import Trace
from placement_audit.support.phrases import place
from placement_audit.tracing.op_provenance import written_at
from placement_audit.tracing.specs import made_up

_KERAS_STEPS = ("one_step_on_data", "multi_step_on")
MAX_READS = 10_000  # of tensors' values in one step: with made-up ones, a loop may never end


class EagerStep:
    def __init__(self) -> None:
        self._reads: list[str | None] = []
        self._functions: set[str] = set()  # the user's own `tf.function`s, which stay graphs

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with (
            LOCK,
            eager_ops.values_supplied(self._value),
            interception.suspended(),
            patched(Function, "__call__", self._call),
            patched(builtins, "open", self._open),
            patched(io, "open", self._open),
            patched(Path, "open", self._open),  # Python 3.10's keeps its own reference to `io.open`
        ):
            yield

    def described(self, trace: Trace, *, functions_run_eagerly: bool) -> Trace:
        """No Grappler runs, unless one of the user's functions has a bias, which the plugin's pass may fuse."""
        names = () if functions_run_eagerly else tuple(f"__inference_{name}_" for name in self._functions)
        nodes = (node for name, each in trace.functions.items() if name.startswith(names) for node in each.nodes)
        eager = dataclasses.replace(as_eager(trace), value_read_at=next(iter(self._reads), None))
        if any(node.kind.op == "BiasAdd" for node in nodes):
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

    def _call(self, original: Callable[..., Any], function: TfFunction, /, *args: Any, **kwargs: Any) -> Any:
        name = getattr(function.python_function, "__name__", "")
        if not name.startswith(_KERAS_STEPS):
            self._functions.add(name)
        return original(function, *args, **kwargs)


def as_eager(trace: Trace) -> Trace:
    return dataclasses.replace(trace, eager=True, grappler={"disable_meta_optimizer": True})
