"""Audit one step, tell whether it is new, and send its report to the parent."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from placement_audit.api import AuditRequest
from placement_audit.codes import Cause
from placement_audit.compat import devices, eager_ops, tf_functions
from placement_audit.compat.frames import as_audit_error, callers, is_ours, owner_of, user_line, user_place
from placement_audit.compat.patch import LOCK
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Nest
from placement_audit.errors import AuditError
from placement_audit.fixes.eager_edits import EagerCode
from placement_audit.graph.trace import Step, Trace
from placement_audit.predict import pipeline
from placement_audit.predict.pipeline import with_source_line
from placement_audit.predict.rules.context import RuleContext
from placement_audit.predict.rules.defects import across_steps
from placement_audit.program.guards.tensorflow_files import WRITING_OPS
from placement_audit.program.jobs import Check, FoundAcrossSteps, ProgressEvent, StepAudited
from placement_audit.program.loop_watcher import Novelty
from placement_audit.program.session import Session
from placement_audit.report.model import Finding, Report, Suggestion
from placement_audit.rewrites.proposal import literal
from placement_audit.support import phrases
from placement_audit.support.garbage_collection import collector_paused
from placement_audit.support.iterables import unique
from placement_audit.targets import Target, resolve
from placement_audit.tracing import op_provenance, trace_as_loaded
from placement_audit.tracing.eager_step import as_eager
from placement_audit.tracing.emulation import as_this_machine, emulate_in_all_threads
from placement_audit.tracing.session import functions_traced
from placement_audit.transforms import gate
from placement_audit.transforms.gate import as_rewritten, counterpart

# What Keras and TensorFlow run from these modules is no step of the program.
_HOUSEKEEPING = re.compile(
    r"keras\.src\.(saving|export|metrics|initializers|callbacks|optimizers|utils\.summary_utils)|\.data_adapter"
    r"|tensorflow\.(lite|python\.(checkpoint|data\.|saved_model\.save|ops\.summary_ops|ops\.init_ops))"
)
_OWN_HOOKS = ("placement_audit.program.", "placement_audit.compat.")


class _State(threading.local):
    is_auditing = False
    is_running = False
    met_unbuilt_layer = False  # during the latest audit


state = _State()


def is_program_code() -> bool:
    """Whether a call made now may be a step: it is eager, and neither part of a trace nor of another step."""
    return not (state.is_auditing or state.is_running) and bool(tf.executing_eagerly())


def is_housekeeping(*, direct_only: bool = False) -> bool:
    """Whether the framework makes this call for its own ends. With `direct_only`, any call of the framework's is."""
    for frame in callers():
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        if is_ours(file):
            if not module.startswith(_OWN_HOOKS):
                return True  # the program has called `audit` or `fix` itself
        elif owner_of(file) != "framework":
            return False
        elif direct_only or _HOUSEKEEPING.search(module):
            return True
    return False


@contextlib.contextmanager
def _auditing() -> Iterator[None]:
    outer, state.is_auditing = state.is_auditing, True
    try:
        yield
    finally:
        state.is_auditing = outer


@contextlib.contextmanager
def running() -> Iterator[None]:
    """For code that really runs, and so must be traced for this machine."""
    outer, state.is_running = state.is_running, True
    try:
        with as_this_machine():
            yield
    finally:
        state.is_running = outer


_SOFT_PLACEMENT = Suggestion(
    "leave soft placement on, or open the GPU scope around the computation alone",
    "import tensorflow as tf\ntf.config.set_soft_device_placement(True)",
    id="soft-placement",
)


class StrictScope:
    """Finds the eager ops that would raise because they run under a GPU scope with soft placement off.

    The ops inside a function are not held by the caller's scope. Those that build a model or feed `fit` are.
    """

    def __init__(self, target: Target, is_strict: Callable[[], bool]) -> None:
        """`is_strict` tells whether soft placement is off while the target's GPU is visible."""
        self._target = target
        self._is_strict = is_strict
        self._refused: dict[str, str | None] = {}  # the first line, by op
        eager_ops.intercept(lambda op: self._applies(), self._check)

    def about_to_iterate(self) -> None:
        """Call where Keras would build its input pipeline, whose ops have no GPU kernels."""
        if self._applies() and self._target.kernels.find("RangeDataset", "GPU", {}) is None:
            self._refused.setdefault("RangeDataset", user_line())

    def finding(self) -> Finding | None:
        if not self._refused:
            return None
        ops = tuple(sorted(self._refused))
        return Finding(
            "missing-kernel",
            f"{phrases.join_truncated(ops, 3)} must run on the GPU and cannot, so the program will raise",
            op_types=ops,
            source=next(iter(self._refused.values())),
            notes=(
                f"{self._target.description} has no GPU kernel for {'it' if len(ops) == 1 else 'these'}",
                'under tf.device("GPU") with soft placement off, an eager op may not move to the CPU',
            ),
            suggestions=(_SOFT_PLACEMENT,),
            cause=Cause("held-to-device", ("GPU", "eager")),
        )

    def _applies(self) -> bool:
        return self._is_strict() and not state.is_auditing and devices.scope_device_type() == "GPU"

    def _check(self, op: str, arguments: dict[str, Any], run: Callable[[dict[str, Any]], Any]) -> Any:
        result = run(arguments)
        if op not in self._refused and self._target.kernels.find(op, "GPU", eager_ops.dtypes_of(op, arguments)) is None:
            self._refused[op] = user_line()
        return result


MAX_STEPS = 200


@dataclass(frozen=True)
class StepCall:
    """A step that the program is about to run."""

    name: str
    subject: Any
    inputs: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] | None = None
    step: Step | None = None  # for a model
    batch_size: int | None = None
    source: str | None = None  # by default, the line that is running
    recorded: EagerCode | None = None  # for a step that ran eagerly, and is traced from its record
    is_derived: bool = False


@dataclass
class Audited:
    """What is needed to stand in for a step."""

    outputs: Nest = None  # specs; None if it could not be traced
    trains: bool = False
    can_run: bool = True  # on this machine, without harm
    sample: Any = None  # what `predict` returned for one batch


class StepAuditor:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.target = resolve(session.job.target)
        self._machine = emulate_in_all_threads(self.target)
        self._soft_placement = tf_functions.SoftPlacement()
        self.strict_scope = StrictScope(
            self.target, lambda: not self._soft_placement.is_on and self._machine.gpu_visible
        )
        self._identities: set[Hashable] = set()
        self._saved: weakref.WeakSet[Any] = weakref.WeakSet()  # a checkpoint is written again and again
        self._saved_wrong: list[Finding] = []
        self._contexts: dict[str, RuleContext] = {}  # by identity, in the order in which the steps first ran

    def audit_across_steps(self) -> None:
        """Report what no step shows alone: defects that need two steps in one process, and ops between steps."""
        identities = list(self._contexts)
        if identities and (finding := self.strict_scope.finding()):
            strict = (identity for identity, context in self._contexts.items() if not context.trace.soft_placement)
            self.session.channel.send(FoundAcrossSteps(with_source_line(finding), next(strict, identities[0])))
        for finding in map(with_source_line, self._saved_wrong):
            if identities:
                self.session.channel.send(FoundAcrossSteps(finding, identities[0]))
            else:  # the program only converts a model
                report = Report(self.target.name, (finding,), subject="saved model")
                self.session.channel.send(StepAudited("saved model", report, "predict", finding.source, finding.source))
        for index, finding in across_steps(list(self._contexts.values())):
            self.session.channel.send(FoundAcrossSteps(with_source_line(finding), identities[index]))

    def audit_saved(self, subject: Any, inputs: tuple[Any, ...], path: str) -> None:
        """Say so if the file's model is wrong without the line. The program's own numbers may well be right."""
        if not is_program_code() or not isinstance(self.session.job, Check) or subject in self._saved:
            return
        self._saved.add(subject)
        try:
            with self.tracing(f"saved model {path}"):
                report = pipeline.predict(trace_as_loaded(subject, inputs, None, "predict", self.target), self.target)
        except AuditError as error:
            self.session.channel.note(f"The model that is saved at {user_place()} was not audited: {error}", False)
            return
        if report.wrong_numbers:
            self._saved_wrong.append(_saved_wrongly(report, path))

    def circumstances(self) -> str:
        """All that a step's report depends on, apart from its model and its data."""
        handle = gate.enabled()
        placement = self._soft_placement.is_on, devices.scope_device_name(), self._machine.gpu_visible
        passes = devices.grappler_options(), os.getenv("TURN_OFF_REMAPPER"), handle and (id(handle), handle.selection)
        return repr((placement, passes, tf.config.functions_run_eagerly(), tf.config.optimizer.get_jit()))

    def audit(self, call: StepCall) -> Audited:
        """A step that cannot be traced is noted as unchecked."""
        try:
            return self.audit_or_raise(call)
        except AuditError as error:
            self.note_failure(call, error)
            return Audited()

    def note_failure(self, call: StepCall, error: AuditError) -> None:
        source = call.source or user_line()
        self.session.channel.note(
            f"The {call.name}{f' at {phrases.place(source)}' if source else ''} was not audited. {error}"
        )

    def audit_or_raise(self, call: StepCall) -> Audited:
        self.session.begin_step()
        job, source = self.session.job, call.source or user_line()
        observe, verify = (job.observe, job.verify) if isinstance(job, Check) else (False, False)
        flags = job.rewrite, observe, verify
        request = AuditRequest(call.inputs, call.kwargs, call.batch_size, self.target, call.step, *flags)
        # Any other exception would reach the program, which might swallow it and go on.
        with as_audit_error("audit it"), self.tracing(call.name, as_graph=False):
            state.met_unbuilt_layer = False
            with collector_paused(), tf_functions.recording_outputs() as outputs:
                original = request.trace(call.subject)
                traced = as_rewritten(as_eager(original) if call.recorded else original, self.target, job.rewrite)
                context = pipeline.analyze(traced, self.target, counterpart=counterpart(original, traced, self.target))
                report = pipeline.report_of(context)
            identity = _identity(traced, report, counts_ops=not call.recorded)
            is_concrete = isinstance(call.subject, tf_functions.ConcreteFunction)
            audited = Audited(
                outputs=tf_functions.output_specs(call.subject) if is_concrete else outputs.get(original.entry),
                trains=call.step == "train" or (call.step is None and _trains(report)),
                can_run=_can_run(report),
            )
            if (identity, call.is_derived) in self._identities:
                return audited
            self._identities.add((identity, call.is_derived))
            if not call.is_derived:
                self._contexts[identity] = context
            kind = call.step or ("train" if audited.trains else "predict")
            if isinstance(job, Check) and job.step in (None, kind) and job.program.kind != "function":
                report = request.complete(call.subject, traced, report, call.recorded)
                report = report if call.step else dataclasses.replace(report, subject=call.name)
                is_fit = call.step == "train"
                self.session.channel.send(
                    StepAudited(call.name, report, kind, source, identity, is_fit, call.is_derived)
                )
        self.session.loops.saw_step(Novelty.NEW)
        if len(self._identities) > MAX_STEPS:
            self.session.stop(f"has shown more than {MAX_STEPS} distinct steps")
        return audited

    @contextlib.contextmanager
    def tracing(self, name: str, *, as_graph: bool = True) -> Iterator[None]:
        """For this package's own work on a model: nothing in it is a step, and the program's settings apply."""
        send = self.session.channel.send
        with LOCK, _auditing(), self._soft_placement.as_chosen(), contextlib.ExitStack() as stack:
            stack.enter_context(functions_traced() if as_graph else contextlib.nullcontext())
            stack.enter_context(
                op_provenance.reported_to(lambda ops: send(ProgressEvent(f"{name}, {ops:,} ops traced")))
            )
            stack.callback(send, ProgressEvent("running the program"))
            send(ProgressEvent(name))
            yield


def _saved_wrongly(report: Report, path: str) -> Finding:
    name, source = Path(path).name, user_line()
    written = re.sub(r"\.h(df)?5$", ".keras", name if Path(path).is_absolute() else path)
    ship = Suggestion(
        "write the file with `fix`, which makes it right without this package",
        f"import placement_audit\nplacement_audit.fix(model, save_as={literal(written)})",
        detail="Or keep the file as it is, and call enable_rewrites() wherever a Mac loads it.",
        id="save-with-fix",
    )
    return Finding(
        "known-defect",
        f'The model saved as "{name}" computes wrong numbers on this GPU, wherever enable_rewrites() is not on',
        layers=unique(layer for finding in report.wrong_numbers for layer in finding.layers),
        source=source,
        notes=unique(finding.message for finding in report.wrong_numbers),
        suggestions=(ship,),
        cause=Cause("saved", (source or name,)),
    )


def _trains(report: Report) -> bool:
    """Whether a function updates variables from gradients. A saliency map has gradients and no update."""
    phases = {op.phase for op in report.op_records}
    updates = (op for op in report.op_records if op.op.startswith(("Assign", "ResourceApply", "ResourceScatter")))
    has_gradients = "backward" in phases or any("gradient_tape/" in op.name for op in report.op_records)
    return "optimizer" in phases or (has_gradients and any(op.phase not in ("metric", "forward") for op in updates))


def _can_run(report: Report) -> bool:
    if report.verdict == "fails" and devices.machine_has_gpu():
        return False
    return not any(op.op in WRITING_OPS and op.source is None for op in report.op_records)  # in a loaded function


def _identity(trace: Trace, report: Report, *, counts_ops: bool) -> str:
    """A digest that is equal for steps with the same ops, from the same lines, on the same devices.

    The names that Keras numbers and the sizes of the data are left out, unless they change a finding.
    """
    ops = Counter(repr((op.op, op.dtype, op.device, op.phase, op.source)) for op in report.op_records)
    weights = {repr((each.dtype, each.shape, each.device)) for each in trace.arguments if each.kind == "variable"}
    findings = {
        repr((each.code, each.op_types, each.source, each.cause)) for each in report.findings if each.severity != "note"
    }
    parts = trace.step, sorted(ops.items()) if counts_ops else sorted(ops), sorted(weights), sorted(findings)
    return hashlib.sha256(repr(parts).encode()).hexdigest()
