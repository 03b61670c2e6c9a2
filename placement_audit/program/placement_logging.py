"""The child's side of `run`: turn TensorFlow's placement log on, describe the machine, and watch the steps."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from placement_audit import errors
from placement_audit.codes import Cause
from placement_audit.compat import devices, eager_ops, graphs, tf_functions
from placement_audit.compat.frames import user_line
from placement_audit.compat.graphs import op_def, shape_of
from placement_audit.compat.tensorflow import tf
from placement_audit.predict import pipeline
from placement_audit.program.jobs import EventFile, Milestone, Stopped
from placement_audit.report import advice
from placement_audit.report.model import Finding
from placement_audit.support import phrases, process
from placement_audit.targets import live, resolve
from placement_audit.targets.defects import DEFECTS, Defect, OpCall, defects_of
from placement_audit.targets.defects.fixes import REWRITE
from placement_audit.tracing import trace
from placement_audit.transforms import gate
from placement_audit.transforms.selection import Selection, is_metal

MAX_FUNCTIONS = 200  # read for defects; a script that keeps retracing makes new ones without end


class RunWatcher:
    def __init__(self, channel: EventFile, steps: int | None) -> None:
        self._channel = channel
        self._wanted = steps or 0
        self._calls = self._gradients = self._functions = 0
        self._process = os.getpid()
        self._read: weakref.WeakSet[object] = weakref.WeakSet()
        faulty = (each for each in DEFECTS if each.consequence == "wrong-numbers" and not each.in_pass)
        self._watched_ops = {op for each in faulty for op in each.ops}  # each until it has been reported

    def install(self) -> None:
        tf.debugging.set_log_device_placement(True)  # it has no effect once any op has run
        tf.debugging.set_log_device_placement = lambda enabled: None
        devices.once_started(self._describe_machine)
        tf_functions.before_each_concrete_call(self._look_for_defects)
        eager_ops.intercept(self._watched_ops.__contains__, self._run_eagerly)
        if self._wanted:
            tf_functions.after_each_function_call(self._count_call)
            eager_ops.before_each_eager_gradient(self._count_gradient)

    def _describe_machine(self) -> None:
        # The log has been read by now, and a process that the script starts should get the level that it chose.
        os.putenv("TF_CPP_MIN_LOG_LEVEL", os.environ.get("TF_CPP_MIN_LOG_LEVEL", "0"))
        with errors.reported("Describing the machine", []):  # the log tells most of this too
            self._channel.send(live.read())

    def _look_for_defects(self, function: object) -> None:
        if function in self._read:
            return
        self._read.add(function)
        self._functions += 1
        if self._functions > MAX_FUNCTIONS:
            self._channel.note(f"Only the first {MAX_FUNCTIONS} functions that ran were read for the plugin's defects.")
            return
        with self._channel.noting_faults("Reading a function for the plugin's defects"):
            for event in (*_wrong_numbers(function), Milestone.GRAPH_READ):
                self._channel.send(event)

    def _run_eagerly(self, op_type: str, arguments: dict[str, Any], run: Callable[[dict[str, Any]], Any]) -> Any:
        results = run(arguments)
        with self._channel.noting_faults("Reading an eager op for the plugin's defects"):
            for finding in _wrong_eagerly(op_type, arguments, results):
                self._watched_ops.discard(op_type)
                self._channel.send(finding)
        return results

    def _count_call(self, function: str) -> None:
        if function.startswith("__inference_") and _trains(function):
            self._calls += 1
            if self._calls >= self._wanted:
                self._stop()

    def _count_gradient(self) -> None:
        """An eager step has no end to wait for, but the start of the next."""
        if self._gradients >= self._wanted:
            self._stop()
        self._gradients += 1

    def _stop(self) -> None:
        """At once, so that no handler of the script's saves a barely trained model over a good one."""
        if os.getpid() == self._process:
            process.flush_output()
            self._channel.send(Stopped(f"was stopped after {phrases.count(self._wanted, 'training step')}"))
            os._exit(0)


def _has_whole_line() -> bool:
    """With it, what runs is right, or raises."""
    handle = gate.enabled()
    return handle is not None and handle.selection == Selection()


def _wrong_numbers(function: object) -> tuple[Finding, ...]:
    """The placement log is written before the plugin fuses anything, so this is predicted from the graph."""
    target = resolve("live")
    if not is_metal(target) or _has_whole_line():
        return ()
    return pipeline.predict(gate.as_rewritten(trace(function, target=target), target), target).wrong_numbers


def _wrong_eagerly(op_type: str, arguments: dict[str, Any], results: object) -> tuple[Finding, ...]:
    """The defects that an op which has just run has met."""
    outputs = [each for each in tf.nest.flatten(results) if tf.is_tensor(each)]
    handles = [each for each in arguments.values() if getattr(each, "dtype", None) == tf.resource]
    if _has_whole_line() or not any(":GPU:" in each.device for each in (*outputs, *handles)):
        return ()
    inputs = [tf.convert_to_tensor(arguments[each.name]) for each in op_def(op_type).input_arg]
    numbers = [set(x.numpy().ravel().tolist()) if x.dtype.is_integer and x.shape.rank < 2 else set() for x in inputs]
    call = OpCall(
        op_type,
        {name: value.decode() if isinstance(value, bytes) else value for name, value in arguments.items()},
        tuple(map(shape_of, inputs)),
        values=tuple(min(each, default=None) for each in numbers),
        outputs=tuple(map(shape_of, outputs)),
    )
    return tuple(
        Finding(
            "known-defect",
            defect.title,
            op_types=(op_type,),
            source=user_line(),
            notes=(defect.effect,),
            suggestions=(advice.for_fix(REWRITE),),
            consequence="wrong-numbers",
            cause=Cause("defect", (defect.name,)),
            certain=True,
        )
        for defect in _defects_here()
        if defect.applies(call)
    )


@functools.cache
def _defects_here() -> list[Defect]:
    return [each for each in defects_of(live.read(with_cpu=False)) if each.consequence == "wrong-numbers"]


@functools.lru_cache(maxsize=4096)
def _trains(function: str) -> bool:
    """Whether a traced function computes gradients, itself or in one that it calls."""
    definition = graphs.definition_of(function)
    nodes = definition.node_def if definition is not None else ()
    if any("gradient_tape/" in node.name or "gradients/" in node.name for node in nodes):
        return True
    return any(_trains(callee.name) for node in nodes for callee in graphs.named_functions(node))
