"""Defects of the plugin's pass where it fuses the updates of Keras 2's optimizers, as they are from TensorFlow 2.11."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from placement_audit.defects.fixes import OPTIONS_OFF, REWRITE, SWITCH_OFF
from placement_audit.defects.fusions import WITH_PASS
from placement_audit.defects.probing import Results, as_graph, keras_of, sample
from placement_audit.defects.record import EMULATED, Defect, Evidence, Fix, Probe, ProbeFunction

_MISSING_NODE = r"Mutation::Apply error: fanout '[^']{0,300}' exist for missing node '(?:[^']{0,300}/)?"


def _train(tf: ModuleType, name: str, sizes: Sequence[int], legacy: bool = False, **arguments: float) -> Results:
    """Weights after two steps, as graphs on the default device and eagerly on the CPU. Each size gives one graph."""
    optimizers = keras_of(tf, 2).optimizers

    def trained(size: int, eager: bool) -> list[Any]:
        options = arguments if legacy else {**arguments, "jit_compile": False}
        optimizer = getattr(optimizers.legacy if legacy else optimizers, name)(learning_rate=0.03, **options)
        # The pass matches no RMSprop update of a variable with one element, such as the bias of a last layer.
        bias, kernels = tf.Variable([0.5]), [tf.Variable(sample(tf, 3, 3)) for _ in range(size)]

        def step(x: Any) -> None:
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(functools.reduce(tf.matmul, kernels, x) + bias))
            optimizer.apply_gradients(zip(tape.gradient(loss, [*kernels, bias]), [*kernels, bias], strict=True))

        run = step if eager else as_graph(tf, step)
        for _ in range(2):
            run(sample(tf, 2, 3))
        return kernels

    def all_weights(eager: bool) -> Any:
        return tf.concat([kernel for size in sizes for kernel in trained(size, eager)], 0).numpy()

    with tf.device("CPU"):
        expected = all_weights(eager=True)
    return all_weights(eager=False), expected


def _fixes(name: str, probe: ProbeFunction) -> tuple[Fix, ...]:
    legacy = Fix(
        "legacy-optimizer",
        f"use the legacy {name}, which the pass leaves alone",
        f"optimizer = keras.optimizers.legacy.{name}(...)  # with the same arguments",
        "It has no weight_decay or use_ema. On an Embedding, audit again: its sparse update may have no GPU kernel.",
        keras=2,
        run=functools.partial(probe, legacy=True),  # type: ignore[call-arg]
    )
    return SWITCH_OFF, legacy, REWRITE, OPTIONS_OFF


_two_graphs = functools.partial(_train, name="Adam", sizes=(2, 5))

SECOND_ADAM_GRAPH = Defect(
    name="second-adam-graph",
    title="This process trains a second graph with Keras 2's Adam, which can abort it",
    possible_title="A second graph with this Adam can abort the process",
    plugins=WITH_PASS,
    consequence="crash",
    ops=("ResourceApplyAdam", "ResourceApplyAdamWithAmsgrad"),
    in_pass=True,
    across_nodes=True,
    effect=(
        "the first training graph in a process is right; a different one after it (another model, or this one "
        'recompiled with other layers frozen) aborts with "Mutation::Apply error", raises, or trains wrongly'
    ),
    evidence=Evidence(
        code="its graph pass looks for the learning rate and the beta powers where the first graph had them",
        read_in=EMULATED,
    ),
    fixes=_fixes("Adam", _two_graphs),
    log_pattern=_MISSING_NODE + "Adam|beta[12]_power is not a scalar",
    probe=Probe(_two_graphs, own_process=True),
)

_momentum = functools.partial(_train, name="RMSprop", sizes=(2,), momentum=0.9)

RMSPROP_MOMENTUM = Defect(
    name="rmsprop-momentum",
    title="Keras 2's RMSprop with momentum can abort the process",
    plugins=WITH_PASS,
    consequence="crash",
    ops=("ResourceApplyRMSProp",),
    in_pass=True,
    across_nodes=True,
    effect=(
        'the first step aborts with "Mutation::Apply error" if the plugin fuses only some of the updates, as it does '
        "when one variable has a single element or is an Embedding's table"
    ),
    evidence=Evidence(
        code="its graph pass deletes a constant that the updates which it did not fuse still read", read_in=EMULATED
    ),
    fixes=_fixes("RMSprop", _momentum),
    log_pattern=_MISSING_NODE + "RMSprop",
    probe=Probe(_momentum, own_process=True),
)
