"""Replace an op that the target lacks by ops that it has.

Before: `Dense(8, activation="elu")`, with Elu and EluGrad on the CPU. After: the same layer, with where, tanh and exp.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from placement_audit.compat import objects
from placement_audit.compat.frames import is_users
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.layers import calls, descendants, nodes_in_order
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Layer, Model, is_a, is_stock
from placement_audit.report.model import Finding
from placement_audit.rewrites import proposal, saved
from placement_audit.rewrites.editor import ModelEditor, WeightMapping, find_layers, replace_layer
from placement_audit.rewrites.equivalents import EQUIVALENTS, check_names, replacing
from placement_audit.rewrites.proposal import Proposal, Situation
from placement_audit.support.iterables import grouped, unique
from placement_audit.targets.defects.graph_pass import FUSED_CONV_GROUPS, LOST_RELU, MIXED_PRECISION_CACHE

_UNFUSED = "unfused"


def replace_ops(model: Model, names: Sequence[str], *, layers: Iterable[str] | None = None, stock: bool = True) -> Any:
    """A copy of the model in which `layers` (by default, all of it) build the named ops out of others.

    With `stock`, a layer is rewritten with Keras's own layers where they can express the change.
    """
    names = [names] if isinstance(names, str) else names
    check_names(names)
    editor = ModelEditor(model)
    for layer in [editor.model] if layers is None else find_layers(editor.model, layers):
        if not (stock and len(names) == 1 and _express(editor, layer, names[0])):
            # The bias before a layer's ReLU may be another layer's.
            saved.use_equivalents(editor.model, editor.model if _UNFUSED in names else layer, names)
    return editor.finished()


def propose(case: Situation) -> Iterator[Proposal]:
    """One rewrite for each set of ops, however many findings and layers have them."""
    yield from _against_fusions(case)
    findings = case.findings("cpu-fallback", "missing-kernel", "colocation-conflict")
    labels = {finding: _layers_to_rewrite(finding, case) for finding in findings if replacing(finding.op_types)}
    for alike in grouped(filter(labels.get, labels), lambda finding: replacing(finding.op_types)):
        layers = [label for finding in alike for label in labels[finding]]
        yield replacing_ops(case.model, replacing(alike[0].op_types), layers, alike)


def _layers_to_rewrite(finding: Finding, case: Situation) -> list[str]:
    """Empty if no equivalent helps. The model itself stands for its loss and its optimizer."""
    ops = [op for op in case.culprits(finding) if replacing([op.op])]
    if not ops:  # Grappler brings the op in
        return list(finding.layers or [case.model.name])
    labels = [op.layer if op.layer and op.phase not in ("loss", "optimizer") else case.model.name for op in ops]
    return labels if any(op.dtype != "float64" for op in ops) else []


def _against_fusions(case: Situation) -> Iterator[Proposal]:
    """For the defects of the plugin's fused kernels. Keras's own layers can keep a ReLU out of them, and no more."""
    snippet = functools.partial(proposal.rewrite_call, "replace_ops", case.model, [_UNFUSED])
    if lost := case.caused_by(LOST_RELU.name):
        code = snippet(layers=unique(op.layer or case.model.name for op in case.culprits(*lost)))
        yield Proposal("compute the ReLU in a way that the plugin does not fuse, also once saved", code, lost)
    if findings := case.caused_by(LOST_RELU.name, FUSED_CONV_GROUPS.name, MIXED_PRECISION_CACHE.name):
        yield Proposal(EQUIVALENTS[_UNFUSED].title, snippet(stock=False), findings, last_resort=findings == lost)


def replacing_ops(
    model: Model, names: Sequence[str], labels: Iterable[str], findings: Sequence[Finding], **settings: Any
) -> Proposal:
    """Its second snippet does without stock layers, in case this Keras's own have the same fault."""
    snippet = functools.partial(proposal.rewrite_call, "replace_ops", model, names, layers=unique(labels))
    has_stock_form = adapter_for(model).major == 3 and any(name in _FORMS for name in names)
    return Proposal(
        title="; ".join(EQUIVALENTS[name].title for name in names),
        snippet=snippet(),
        second_snippet=snippet(stock=False) if has_stock_form else "",
        findings=findings,
        only_ops=frozenset().union(*(EQUIVALENTS[name].op_types for name in names)),
        equivalents=names,
        keeps_update=all(EQUIVALENTS[name].keeps_update for name in names),
        **settings,
    )


# Rewrites spelt with Keras's own layers, so that the saved model loads without this package.
#
# Keras 2 imports the package on loading, so there only the ReLU has such a form. A form is used only where the layer
# stays one layer with one variable for each of the old ones: anything else loses per-variable clipping, the dtype
# policy, the input's rank or saving as .h5.

_CONV_ARGUMENTS = (
    *("name", "kernel_size", "strides", "padding", "dilation_rate", "activation", "use_bias", "trainable"),
    *("bias_regularizer", "bias_constraint", "activity_regularizer"),
)


def _express(editor: ModelEditor, layer: Layer, name: str) -> bool:
    """Make the equivalent op `name` a part of the layer's own config. False if that cannot be done."""
    if name == _UNFUSED:
        return _relus_by_comparison(editor, layer)
    if adapter_for(layer).major == 2 or not is_stock(type(layer)) or name not in _FORMS or not calls(layer):
        return False
    return not saved.is_rebuilt_by_code(editor.model, layer) and _FORMS[name](editor, layer)


def multiplies_matrices_for_scores(layer: Any) -> bool:
    """Whether this is an attention layer that uses no Einsum once it is asked for its scores."""
    if not is_a(layer, "MultiHeadAttention", "GroupedQueryAttention") or not is_stock(type(layer)):
        return False
    keras = adapter_for(layer)
    if keras.major == 2 or not hasattr(keras.api.ops, "dot_product_attention"):
        return False
    shapes = [tensor.shape for node in calls(layer) for tensor in node.input_tensors[:2]]
    has_known_lengths = bool(shapes) and all(len(shape) == 3 and shape[1] is not None for shape in shapes)
    return has_known_lengths and not objects.uses_flash_attention(layer)


def _attention_with_scores(editor: ModelEditor, layer: Layer) -> bool:
    """The scores themselves go unused."""
    if not multiplies_matrices_for_scores(layer):
        return False
    for node in calls(layer):
        node.arguments.kwargs["return_attention_scores"] = True
        objects.reread_arguments(node)
    return True


def _depthwise(editor: ModelEditor, layer: Any) -> bool:
    """A convolution with one group for each channel is a depthwise one, with the same values in its kernel."""
    if not is_a(layer, "Conv1D", "Conv2D") or layer.data_format != "channels_last" or layer.padding == "causal":
        return False
    # A constraint acts along axes, and LoRA along the last two, so both would mean something else on the new kernel.
    if layer.kernel_constraint is not None or getattr(layer, "lora_enabled", False):
        return False
    if layer.kernel.shape[-2] != 1 or len(set(layer.strides)) > 1:
        return False
    layers = adapter_for(layer).api.layers
    new = (layers.DepthwiseConv1D if layer.rank == 1 else layers.DepthwiseConv2D)(
        depth_multiplier=layer.filters // layer.groups,
        depthwise_regularizer=layer.kernel_regularizer,
        dtype=layer.dtype_policy,
        **{name: getattr(layer, name) for name in _CONV_ARGUMENTS},
    )
    new.build((None, *[None] * layer.rank, layer.groups))
    shape = tuple(new.kernel.shape)
    mappings = [WeightMapping(new.kernel, layer.kernel, lambda value: value.reshape(shape))]
    mappings += [WeightMapping(new.bias, layer.bias)] if layer.use_bias else []
    editor.inherit(replace_layer(layer, new, mappings))
    return True


# Float32's smallest normal number. With a threshold, Keras computes a ReLU by a comparison, which nothing fuses.
_THRESHOLD = 2.0**-126
_RELU_LIMITS = {"relu": None, "relu6": 6.0}


def _relus_by_comparison(editor: ModelEditor, layer: Layer) -> bool:
    """Both Keras can save this. False if code of the user's may hold a ReLU too."""
    parts: list[Any] = descendants(layer)
    if any(not is_stock(type(p)) or is_a(p, "Lambda") or saved.is_rebuilt_by_code(editor.model, p) for p in parts):
        return False
    changed = [_relu_by_comparison(part) for part in parts]
    called = (adapter_for(part).node_layer(node) for part in parts for node in nodes_in_order(part))
    return any([*changed, *(_relu_by_comparison(each) for each in called if not is_a(each, "Layer"))])


def _relu_by_comparison(part: Any) -> bool:
    """`part` is a layer, or a function that a Functional model calls on its tensors. False if it has no ReLU."""
    keras = adapter_for(part).api

    def relu(function: str, name: str, dtype: object) -> Any:
        return keras.layers.ReLU(_RELU_LIMITS[function], threshold=_THRESHOLD, name=name, dtype=dtype)

    activation = vars(part).get("activation")
    if is_a(part, "Layer") and is_a(part, "ReLU"):
        part.threshold = part.threshold or (0.0 if part.negative_slope else _THRESHOLD)
    elif (function := objects.function_called_by(part)) in _RELU_LIMITS:
        objects.replace_in_place(part, relu(function, part.name, tf.as_dtype(part.output.dtype).name))
        objects.drop_keywords(part)
    elif (function := getattr(activation, "__name__", "")) in _RELU_LIMITS and not is_users(activation):
        objects.set_untracked(part, "activation", relu(function, f"{part.name}_{function}", part.dtype_policy))
    else:
        return is_a(activation, "ReLU") and _relu_by_comparison(activation)
    return True


_FORMS: dict[str, Callable[[ModelEditor, Any], bool]] = {"einsum": _attention_with_scores, "grouped": _depthwise}
