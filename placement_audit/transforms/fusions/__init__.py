"""Fewer launches for the same arithmetic: on a Mac they are most of a step's time, and Keras 3 makes very many.

A fusion finds a formula in the traced function. Keras is not touched, so what it saves and exports is plain, and a
release or a subclass that computes something else is not matched.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from placement_audit.compat.types import Proto
from placement_audit.transforms.fusions import assignments, normalization, optimizers, shortcuts
from placement_audit.transforms.fusions.dataflow import LAUNCHES_SAVED, Dataflow
from placement_audit.transforms.fusions.matching import ADD, SET, SUBTRACT
from placement_audit.transforms.registry import function_rewrite

if TYPE_CHECKING:
    from placement_audit.transforms.engine.body import Body


def launches_saved(definition: Proto) -> int:
    """About how many launches the fusions took out of one call of this FunctionDef, without those that it calls."""
    return int(definition.attr[LAUNCHES_SAVED].i) if LAUNCHES_SAVED in definition.attr else 0


def _register(name: str, fuse: Callable[[Dataflow], None], **fields: Any) -> None:
    def edit(body: Body) -> None:
        if body.call.on_cpu:
            return
        # A family's rewrites run one after the other, so only one that was rolled back outdates the terms.
        if body.dataflow is None or body.dataflow.definition is not body.definition:
            body.dataflow = Dataflow(body)
        fuse(body.dataflow)
        if body.notes or body.dataflow.added:
            body.dataflow.write()

    function_rewrite(name, **fields)(edit)


_register(
    "shared-scalars",
    assignments.share_scalars,
    triggers=(SET, ADD, SUBTRACT),
    title="compute once a step the scalars that an optimizer computes for each weight, such as a schedule's rate",
    example=assignments.repeated_scalars,
)
_register(
    "fused-optimizers",
    optimizers.fuse_updates,
    triggers=(ADD, SUBTRACT),
    title="update a weight with the plugin's kernel: Adam, AdamW, SGD, RMSprop, Adagrad, Adadelta, Nadam and Lamb",
    bound="float32 weights, and decay rates up to 0.9999",
    differs=(
        "a decay rate is rounded to float32 before it is taken from 1, which for 0.999 moves an average by 0.0013%; "
        "once a squared gradient overflows, a weight that would never move again can become NaN"
    ),
    example=optimizers.example,
)
_register(
    "needless-sums",
    shortcuts.drop_needless_sums,
    triggers=("BroadcastGradientArgs",),
    title="drop the sums that a gradient has only because it allows for broadcasting",
    example=shortcuts.residual_sum,
)
_register(
    "fused-normalization",
    normalization.fuse_normalizations,
    triggers=("Rsqrt",),
    title="compute batch, layer and group normalization and their gradients with FusedBatchNormV3",
    differs="for an empty batch, the gradients of gamma and beta are 0, not NaN",
    example=normalization.example,
    tolerance=5,
)
_register(
    "short-activations",
    shortcuts.shorten_activations,
    triggers=("Sigmoid", "Erf"),
    title="compute the derivatives of swish and GELU with fewer ops",
    example=shortcuts.activations,
)
_register(
    "bundled-reductions",
    shortcuts.bundle_reductions,
    triggers=("Square", "IsFinite", "Select"),
    title="take the norms for clipping and L2 regularization, and loss scaling's test, of many tensors at once",
    example=shortcuts.reductions,
)
_register(
    "signed-zeros",
    shortcuts.skip_sign_bits,
    triggers=("Bitcast",),
    title="find the -0 that Keras's argmax ranks below 0 without copying the predictions to the CPU",
    example=shortcuts.signed_zeros,
)
_register(
    "short-assignments",
    assignments.shorten_assignments,
    triggers=(SET, ADD, SUBTRACT),
    title="apply weight decay, moving averages, totals and the steps of other optimizers in place",
    example=assignments.long_assignments,
)
