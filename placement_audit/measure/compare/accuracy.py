"""Run a model's outputs and gradients on both sides, and find where they part."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from placement_audit.compat.keras import keras_of
from placement_audit.compat.layers import descendants, named_layers, training_option
from placement_audit.compat.patch import patched, unconverted
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Layer, Model, is_a
from placement_audit.errors import AuditError
from placement_audit.measure import graph_jobs
from placement_audit.measure.compare.differences import LOSS, LayerProbe, ToleranceCheck, Values
from placement_audit.measure.compare.result import Comparison, DefectMatch, Divergence
from placement_audit.measure.packing import keeping_outputs, pack, without_randomness
from placement_audit.measure.worker import Failure, Worker
from placement_audit.predict import pipeline
from placement_audit.support.numerics import has_signal
from placement_audit.support.progress import Progress
from placement_audit.targets import Target
from placement_audit.targets.defects import Defect, Fix, by_name
from placement_audit.tracing import Trace, trace
from placement_audit.tracing.inputs import Sample
from placement_audit.tracing.isolation import restoring_state
from placement_audit.transforms.gate import as_rewritten

COMPARED_ROWS = 8


class Side(NamedTuple):
    target: Target  # what the model is traced for
    worker: Worker
    rewrite: bool = False

    def trace(self, subject: object, inputs: Sequence[Any], **options: Any) -> Trace:
        """With this side's rewrites, if it has any."""
        traced = trace(subject, inputs, target=self.target, **options)
        return as_rewritten(traced, self.target, rewrite=True) if self.rewrite else traced


class _ProbedModel:
    """A model traced for one side as in inference, so that it returns every layer's outputs and gradients."""

    def __init__(self, model: Model, batch: tuple[Any, Any, Any], side: Side) -> None:
        self._model, self._worker = model, side.worker
        self._layers = named_layers(model)
        self._labels = {id(layer): label for label, layer in self._layers.items()}
        self._root = self._labels[id(model)]
        options = training_option(model, False)

        def compared(x: Any, y: Any, sample_weight: Any) -> list[Any]:
            with tf.GradientTape() as tape:
                with self._recording():
                    outputs = model(x, **options)
                loss = self._loss(outputs, x, y, sample_weight)
            return self._finish(tape, loss)

        compared.__name__ = model.name  # for the message, should tracing fail
        specs = tf.nest.map_structure(lambda array: None if array is None else _spec(array), batch)
        with restoring_state(model):
            self._program = without_randomness(pack(side.trace(compared, specs), batch))

    def values(self, only: Sequence[LayerProbe] = ()) -> Values:
        """Run it, for these probes or else for all. Raises `Failure`."""
        slots = {probe: self.slots[probe] for probe in only} or self.slots
        indices = sorted(set(slots.values()))
        arrays = self._worker.run(graph_jobs.call, keeping_outputs(self._program, indices))
        by_index = dict(zip(indices, arrays, strict=True))
        return {probe: by_index[index] for probe, index in slots.items()}

    @unconverted
    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """Starts afresh, since a function may be traced twice."""
        # The program's output for each probe: outputs as they are computed, then gradients likewise.
        self.slots: dict[LayerProbe, int] = {}
        self.unchecked: tuple[str, ...] = ()
        self._tensors: dict[Any, int] = {}
        self._counts: Counter[str] = Counter()
        self._calling = [self._root]
        self._started: list[tuple[str, dict[str, Any]]] = []  # each call's label, and its inputs by name
        self._graph = tf.compat.v1.get_default_graph()
        keras = keras_of(self._model)
        assert keras is not None
        with patched(keras.api.layers.Layer, "__call__", self._call):
            yield

    def _call(self, original: Callable[..., Any], layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        label = self._labels.get(id(layer), self._root)
        # What a loop's body or a nested function computes cannot be returned from here.
        if label == self._root or tf.compat.v1.get_default_graph() is not self._graph:
            return original(layer, *args, **kwargs)
        self._counts[label] += 1
        call = f"call {self._counts[label]}"
        inputs = self._named((args, kwargs), f"{call} input")
        for name, tensor in inputs.items():
            if tensor.ref() not in self._tensors:  # no layer made it, so the enclosing one's own code did
                self._add(LayerProbe(self._calling[-1], "output", f"{label} {name}"), tensor)
        self._started.append((label, inputs))
        self._calling.append(label)
        try:
            outputs = original(layer, *args, **kwargs)
        finally:
            self._calling.pop()
        for name, tensor in self._named(outputs, f"{call} output").items():
            self._add(LayerProbe(label, "output", name), tensor)
        return outputs

    def _named(self, structure: Any, prefix: str) -> dict[str, Any]:
        leaves = tf.nest.flatten(structure, expand_composites=False)
        values = (leaf.values if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor) else leaf for leaf in leaves)
        return {
            f"{prefix} {position}": value
            for position, value in enumerate(values)
            if isinstance(value, tf.Tensor)
            and tf.is_symbolic_tensor(value)
            and value.graph is self._graph
            and value.dtype.is_numpy_compatible
        }

    def _add(self, probe: LayerProbe, tensor: Any) -> None:
        self.slots[probe] = self._tensors.setdefault(tensor.ref(), len(self._tensors))

    @unconverted
    def _loss(self, outputs: Any, x: Any, y: Any, sample_weight: Any) -> Any:
        """The model's own loss, or else a number that depends on every output."""
        results = self._named(outputs, "result")
        self.results = tuple(LayerProbe(self._root, "output", name) for name in results)  # the model's own outputs
        for each, tensor in zip(self.results, results.values(), strict=True):
            self._add(each, tensor)
        self._started.append((LOSS, results))
        if y is not None and getattr(self._model, "loss", None):
            # With a training step of its own, a model may mean something else by `y`.
            with contextlib.suppress(ValueError, TypeError, KeyError):
                loss = tf.convert_to_tensor(self._model.compute_loss(x, y, outputs, sample_weight))
                self._add(LayerProbe(LOSS, "output", "value"), loss)
                return loss
        return sum((_projected(tensor) for tensor in results.values() if tensor.dtype.is_floating), tf.zeros([]))

    @unconverted
    def _finish(self, tape: Any, loss: Any) -> list[Any]:
        sources = self._gradient_sources()
        try:
            gradients = tape.gradient(loss, list(sources.values())) if sources else []
        except (LookupError, NotImplementedError) as error:
            self.unchecked = (f"Gradients were not compared: {str(error).splitlines()[0][:200].rstrip('.')}.",)
        else:
            for each, gradient in zip(sources, gradients, strict=True):
                if gradient is not None:
                    self._add(each, tf.convert_to_tensor(gradient))
        return [reference.deref() for reference in self._tensors]

    def _gradient_sources(self) -> dict[LayerProbe, Any]:
        """Each layer's inputs and weights, in the order of backpropagation."""
        owners = {id(weight): label for label, layer in self._layers.items() for weight in layer.trainable_weights}
        weights: dict[str, dict[str, Any]] = {label: {} for label in (*self._layers, LOSS)}
        for position, weight in enumerate(self._model.trainable_weights):
            weights[owners[id(weight)]][f"weight {position}"] = weight
        never_seen: list[tuple[str, dict[str, Any]]] = [(label, {}) for label in reversed(self._layers)]
        return {
            LayerProbe(label, "gradient", name, is_weight=name not in inputs): source
            for label, inputs in (*reversed(self._started), *never_seen)
            for name, source in {**inputs, **weights[label]}.items()
            if tf.as_dtype(source.dtype).is_floating
        }


def _spec(array: Any) -> Any:
    return tf.TensorSpec(array.shape, tf.string if array.dtype.kind in "OSU" else array.dtype)


def _projected(tensor: Any) -> Any:
    """A plain sum would have no gradient behind a softmax or a normalisation."""
    flat = tf.reshape(tf.cast(tensor, tf.float32), [-1])
    with tf.device("CPU"):
        weights = tf.cos(tf.cast(tf.range(tf.size(flat)) % 1009, tf.float32))
    return tf.reduce_sum(flat * weights)


def fixed_batch_size(model: Model) -> int | None:
    """A stateful RNN takes no other than the one that it has states for."""
    rnns: list[Any] = [layer for layer in descendants(model) if is_a(layer, "RNN")]
    states = tf.nest.flatten([rnn.states for rnn in rnns if rnn.stateful and rnn.built])
    return int(states[0].shape[0]) if states else None


class NumberCheck:
    """Runs the model on the CPU once, and compares any number of runs on the GPU with that."""

    def __init__(self, model: Model, sample: Sample, cpu: Side, machine: Target, show: Progress) -> None:
        self.model, self.sample, self.cpu, self.show = model, sample, cpu, show
        rows = fixed_batch_size(model) or COMPARED_ROWS
        self._batch = sample.batch(rows)
        show("outputs and gradients on the CPU")
        if not model.built:
            trace(model, self._batch[:1], step="predict", target=machine)  # builds it, as its first call would
        probed = _ProbedModel(model, self._batch, cpu)
        try:
            reference = probed.values()
        except Failure as failure:
            raise AuditError(f'"{model.name}" does not run on the CPU in a process of its own ({failure}).') from None
        if not any(has_signal(reference[result]) for result in probed.results):
            raise AuditError(
                f'On these inputs, "{model.name}" gives only zeros or NaN, which show nothing: pass others.'
            )
        rounds_inputs = machine.is_cuda_build and tf.config.experimental.tensor_float_32_execution_enabled()
        self.tolerances = ToleranceCheck(reference, tensor_float_32=rounds_inputs)
        activations = {id(value): value for probe, value in reference.items() if not probe.is_weight}
        self.bytes_per_row = sum(np.asarray(value).nbytes for value in activations.values()) / rows

    def against(self, gpu: Side, *, locate: bool = True) -> Comparison:
        """Without `locate`, a divergence that shows only where layers are fused is not traced to its layer."""
        check, probed = self.tolerances, _ProbedModel(self.model, self._batch, gpu)
        found = Comparison(f'"{self.model.name}"', gpu.target.name, rewritten=gpu.rewrite)
        found = found.noting(*self.sample.unchecked, *probed.unchecked)
        try:
            errors = check.errors(probed.values())
        except Failure as failure:
            return replace(found, failure=str(failure))
        first = check.first_to_diverge(errors)
        if first is None or first.kind == "gradient":
            errors |= self._errors_when_fused(probed, locate)
            first = check.first_to_diverge(errors)
        classes = {label: type(layer).__name__ for label, layer in named_layers(self.model).items()}
        divergence = first and Divergence(first.layer, first.kind, errors[first])
        return replace(found, difference_records=check.by_layer(errors, classes), divergence=divergence)

    def _errors_when_fused(self, probed: _ProbedModel, locate: bool) -> dict[LayerProbe, float]:
        """The errors of the model as it is; if it diverges, also those of the first layer that does so alone.

        Returning every layer's output keeps a plugin from fusing layers, and so hides the faults of its fusions.
        """
        check = self.tolerances

        def errors_alone(probes: Sequence[LayerProbe]) -> dict[LayerProbe, float]:
            try:
                return check.errors(probed.values(probes))
            except Failure:
                return dict.fromkeys(probes, np.inf)

        whole = errors_alone(probed.results)
        if check.first_to_diverge(whole) is None:
            return {}
        if locate:
            self.show("looking for the first layer that diverges")
            for each in (each for each in check.reference if each.kind == "output" and each in probed.slots):
                if check.first_to_diverge(alone := errors_alone([each])):
                    return whole | alone
        return whole

    def matching_defect(self, gpu: Side, divergence: Divergence | None) -> DefectMatch | None:
        """A defect that an audit finds where the GPU first goes wrong; or else one elsewhere, if its fix works.

        With no `divergence`, the GPU failed. Only fixes that leave the model as it is can be tried.
        """
        suspects: list[tuple[Defect, bool]] = []  # each with whether it fits what was seen
        for finding in pipeline.predict(gpu.trace(self.model, self._batch[:1], step="predict"), gpu.target).findings:
            if finding.cause and finding.cause.kind == "defect":
                defect = by_name(finding.cause.details[0])
                fits = divergence.layer in finding.layers if divergence else defect.code == "kernel-refusal"
                suspects.append((defect, fits))
        if not suspects:
            return None
        defect, fits = max(suspects, key=lambda suspect: suspect[1])
        failed: list[str] = []
        for fix in defect.fixes_for(gpu.target.plugin):
            if fix.environment or fix.grappler or (fix.rewrite and not gpu.rewrite):
                self.show(f"trying {fix.name} against {defect.name}")
                if self._agrees_with(fix, gpu):
                    return DefectMatch(defect.name, defect.title, tuple(failed), fix.title, fix.snippet)
                failed.append(fix.title)
        return DefectMatch(defect.name, defect.title, tuple(failed)) if fits else None

    def _agrees_with(self, fix: Fix, gpu: Side) -> bool:
        if fix.environment or fix.grappler:
            with graph_jobs.graph_worker(with_gpu=True, fix=fix) as worker:
                return self.against(Side(gpu.target, worker, gpu.rewrite or fix.rewrite), locate=False).agrees
        return self.against(gpu._replace(rewrite=True), locate=False).agrees
