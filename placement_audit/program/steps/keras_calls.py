"""Stand in for `fit`, `evaluate`, `predict` and their forms for one batch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import traceback
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from placement_audit.api import audit, fix
from placement_audit.compat import layers
from placement_audit.compat.frames import as_audit_error
from placement_audit.compat.keras import Keras, adapter_for
from placement_audit.compat.patch import patch
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Model
from placement_audit.errors import AuditError
from placement_audit.fixes.cpu_run import loads_uncompiled
from placement_audit.fixes.shipping import save_fixed
from placement_audit.graph.trace import Step
from placement_audit.program.jobs import FIXED_MODEL, Check, Compare, FixedModel, FixJob, Milestone
from placement_audit.program.loop_watcher import Novelty
from placement_audit.program.steps import placeholders
from placement_audit.program.steps.auditor import (
    Audited,
    StepAuditor,
    StepCall,
    is_housekeeping,
    is_program_code,
    running,
)
from placement_audit.program.steps.eager_recorder import EagerRecorder
from placement_audit.program.steps.placeholders import Data
from placement_audit.program.steps.structure import structure_of
from placement_audit.tracing import specs
from placement_audit.tracing.emulation import as_this_machine
from placement_audit.tracing.inputs import build_if_unbuilt, inferred_batch
from placement_audit.transforms.gate import enable_rewrites


def take_model(auditor: StepAuditor, subject: object, inputs: tuple[Any, ...], batch_size: int | None) -> NoReturn:
    """Do the job on this one subject, send the result to the parent, and end the program."""
    session, send = auditor.session, auditor.session.channel.send
    session.is_timed = False
    session.before_end.clear()
    send(Milestone.MODEL_FOUND)
    session.begin_step()
    try:
        with auditor.tracing(f'"{getattr(subject, "name", None) or session.job.program.name}"'):
            send(_result(auditor, subject, inputs, session.job.batch_size or batch_size))
    except AuditError as error:
        send(AuditError(str(error)))
    except Exception:  # it must not reach the program, which might swallow it and go on
        send(RuntimeError(f"The child process failed:\n{traceback.format_exc()}"))
    session.end()


def _result(auditor: StepAuditor, subject: Any, inputs: tuple[Any, ...], batch_size: int | None) -> object:
    session, job = auditor.session, auditor.session.job
    options: dict[str, Any] = {"batch_size": batch_size, "target": auditor.target, "step": job.step}
    if isinstance(job, Check):
        return audit(subject, *inputs, observe=job.observe, verify=job.verify, rewrite=job.rewrite, **options)
    if isinstance(job, Compare):
        from placement_audit.measure.compare import compare

        with as_this_machine(), contextlib.redirect_stderr(session.terminal):
            return compare(subject, *inputs, batch_sizes=job.batch_sizes, rewrite=job.rewrite)
    assert isinstance(job, FixJob)
    rewrites = enable_rewrites(auditor.target) if job.rewrite else contextlib.nullcontext()
    with rewrites, contextlib.redirect_stderr(session.terminal):
        fixed = fix(subject, *inputs, allow_changes=job.allow_changes, **options)
        save_fixed(fixed, session.scratch / FIXED_MODEL)
    return FixedModel(str(fixed), fixed.report, loads_uncompiled(fixed.model))


_Given = Mapping[str, Any]  # a call's arguments, by name


@dataclass
class _Compilation:
    """What is known of a model since its latest `compile`. Keras keeps its traced steps for just as long."""

    arguments: object = None
    steps: dict[Hashable, Audited] = field(default_factory=dict)
    metric_names: list[str] = field(default_factory=list)


class KerasCalls:
    def __init__(self, auditor: StepAuditor, recorder: EagerRecorder) -> None:
        self._auditor = auditor
        self._session = auditor.session
        self._recorder = recorder
        self._models: weakref.WeakKeyDictionary[Any, _Compilation] = weakref.WeakKeyDictionary()
        self._by_structure: dict[Hashable, Audited] = {}
        self._has_fitted = False

    def attach(self, keras: Keras) -> None:
        handlers: dict[str, Callable[..., Any]] = {
            "fit": self._fit,
            "evaluate": self._evaluate,
            "predict": self._predict,
            "train_on_batch": functools.partial(self._on_batch, "train"),
            "test_on_batch": functools.partial(self._on_batch, "test"),
            "predict_on_batch": self._predict_on_batch,
        }
        for name, handler in handlers.items():
            patch(keras.Model, name, functools.partial(self._dispatch, handler))
        # Keras 3 loads a model uncompiled if its `compile` is not that of the base class which defines it.
        patch(next(cls for cls in keras.Model.__mro__ if "compile" in vars(cls)), "compile", self._compile)
        if keras.major == 2:  # which learns these names from the first step that it traces
            patch(keras.Model, "metrics_names", lambda original, model: self._of(model).metric_names or original(model))

    def _dispatch(
        self, handler: Callable[..., Any], original: Callable[..., object], model: Model, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not is_program_code() or is_housekeeping():
            return original(model, *args, **kwargs)
        given = inspect.signature(original).bind(model, *args, **kwargs).arguments
        if not original.__name__.startswith("predict") and not adapter_for(model).is_compiled(model):
            return original(model, *args, **kwargs)  # it raises
        if not original.__name__.endswith("_on_batch"):
            self._auditor.strict_scope.about_to_iterate()
        return handler(original, model, given)

    def _compile(self, original: Callable[..., object], model: Model, /, *args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        if is_program_code():
            trainable = [layer.trainable for layer in layers.descendants(model)]
            self._models[model] = _Compilation((args, kwargs, trainable))
        return result

    def _fit(self, original: Callable[..., object], model: Model, given: _Given) -> Any:
        data = placeholders.data_of(given)
        trained = self._train(model, data)
        validation = placeholders.validation_data_of(given, data)
        validated = None if validation is None else self._step(model, "test", validation, " (validation)")
        steps = given.get("steps_per_epoch") or placeholders.steps_of(data)
        return placeholders.pretend_to_fit(model, given, trained, validated, steps, self._session.loops)

    def _evaluate(self, original: Callable[..., object], model: Model, given: _Given) -> Any:
        logs = placeholders.made_up_logs(self._step(model, "test", placeholders.data_of(given)).outputs, 1.0)
        placeholders.call_evaluation(placeholders.callback_list(model, given, epochs=1, steps=1), logs)
        return _as_returned(logs, given)

    def _on_batch(self, step: Step, original: Callable[..., object], model: Model, given: _Given) -> Any:
        data = placeholders.data_of(given, is_one_batch=True)
        audited = self._train(model, data) if step == "train" else self._step(model, step, data)
        return _as_returned(placeholders.made_up_logs(audited.outputs, 0.5), given)

    def _predict(self, original: Callable[..., object], model: Model, given: _Given) -> Any:
        """Run the first batch alone, and repeat its outputs."""
        x = given["x"]
        with running():
            first, rows = placeholders.first_batch_and_rows(x, given.get("batch_size"), given.get("steps"))
        size = placeholders.rows_of(first)
        data = Data((first,), size) if placeholders.is_generator(x) else Data((x,), given.get("batch_size"))
        outputs = self._predicted(model, data, size, lambda: original(model, first, batch_size=size, verbose=0))
        with running():
            return placeholders.repeated(outputs, size, rows)

    def _predict_on_batch(self, original: Callable[..., object], model: Model, given: _Given) -> Any:
        x, rows = given["x"], placeholders.rows_of(given["x"])
        return self._predicted(model, Data((x,), rows), rows, lambda: original(model, x))

    def _predicted(self, model: Model, data: Data, rows: int, run: Callable[[], Any]) -> Any:
        audited = self._step(model, "predict", data)
        is_untrained = bool(self._of(model).metric_names)
        other, its_rows, its_outputs = audited.sample or (weakref.ref(model), 0, None)
        if is_untrained and its_rows == rows and other() is not model:
            return placeholders.repeated(its_outputs, rows, rows)  # the other was no better, so this spares a trace

        def made_up() -> Any:
            return tf.nest.map_structure(_as_array, placeholders.tensors(audited.outputs, rows))

        outputs = placeholders.run_if_possible(audited, run, made_up)
        audited.sample = weakref.ref(model), rows, placeholders.repeated(outputs, rows, rows)
        return outputs

    def _train(self, model: Model, data: Data) -> Audited:
        job = self._session.job
        if not isinstance(job, Check) and job.program.kind != "function":
            take_model(self._auditor, model, data.inputs, data.batch_size)
        if not self._has_fitted and job.step in ("test", "predict"):
            self._auditor.audit(dataclasses.replace(self._call(model, job.step, data, ""), is_derived=True))
        self._has_fitted = True
        return self._step(model, "train", data)

    def _step(self, model: Model, step: Step, data: Data, remark: str = "") -> Audited:
        self._recorder.close()
        call, known = self._call(model, step, data, remark), self._of(model)
        novelty = Novelty.REPEATED if known.steps else Novelty.REBUILT
        try:
            with as_audit_error(f"read the data of the {call.name}"), running():
                batch = inferred_batch(adapter_for(model), model, call.inputs, call.batch_size, step)
            key = step, repr(batch), self._auditor.circumstances()
            if key not in known.steps:
                known.steps[key] = Audited()  # so that a step which cannot be traced is tried once
                known.steps[key] = self._first_time(model, call, batch, key)
            audited = known.steps[key]
        except AuditError as error:
            self._auditor.note_failure(call, error)
            audited = Audited()
        if step != "predict":
            known.metric_names = list(placeholders.made_up_logs(audited.outputs, 0))
        self._session.loops.saw_step(novelty)
        return audited

    def _first_time(self, model: Model, call: StepCall, batch: specs.Batch, key: Hashable) -> Audited:
        if model.run_eagerly or tf.config.functions_run_eagerly():
            try:
                return self._auditor.audit_or_raise(call)
            except AuditError:  # made-up values do not get through its code
                return self._recorded(model, call, batch)
        with as_audit_error(f"trace the {call.name}"), self._auditor.tracing(call.name):
            build_if_unbuilt(adapter_for(model), model, batch.x, training=call.step == "train")
            structure = structure_of(model, self._of(model).arguments)
        if structure is None or (key, structure) not in self._by_structure:
            self._by_structure[key, structure] = self._auditor.audit_or_raise(call)
        return self._by_structure[key, structure]

    def _recorded(self, model: Model, call: StepCall, batch: specs.Batch) -> Audited:
        """Really run one step, for the recorder to audit."""
        with running():
            values = specs.pack(*specs.first_values(batch, call.inputs))
            tensors = specs.map_leaves(lambda leaf: leaf if tf.is_tensor(leaf) else tf.constant(leaf), values)
        outputs = getattr(model, f"{call.step}_step")(tensors)
        self._recorder.close()
        return Audited(tf.nest.map_structure(tf.type_spec_from_value, outputs))

    def _call(self, model: Model, step: Step, data: Data, remark: str) -> StepCall:
        size = self._session.job.batch_size or data.batch_size
        return StepCall(f'{step} step of "{model.name}"{remark}', model, data.inputs, step=step, batch_size=size)

    def _of(self, model: Model) -> _Compilation:
        return self._models.setdefault(model, _Compilation())


def _as_array(output: Any) -> Any:
    return output.numpy() if isinstance(output, tf.Tensor) else output


def _as_returned(logs: dict[str, Any], given: _Given) -> Any:
    values = list(logs.values())
    return logs if given.get("return_dict") else values[0] if len(values) == 1 else values
