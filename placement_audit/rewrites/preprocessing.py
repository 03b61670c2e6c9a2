"""Move text and augmentation layers out of the model and into `tf.data`, where they overlap with the GPU's work.

This is advice only: it changes what the model takes, so `fix` cannot return it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from placement_audit.compat import objects
from placement_audit.compat.keras import adapter_for
from placement_audit.compat.layers import descendants, nodes_in_order
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Layer, Model, is_a, is_stock
from placement_audit.errors import AuditError
from placement_audit.report.advice import INTO_THE_PIPELINE
from placement_audit.report.model import Finding, Suggestion
from placement_audit.rewrites import proposal
from placement_audit.rewrites.editor import ModelEditor, find_layers
from placement_audit.rewrites.proposal import Situation

_MAP = """

def prepared(dataset, training=True):
    dataset = dataset.map(lambda x, *rest: (prepare(x, training=training), *rest), tf.data.AUTOTUNE)
    return dataset.prefetch(tf.data.AUTOTUNE)


"""
_WHOLE = """\
def whole():  # takes raw inputs, as the model did, and shares its weights
    return keras.Model(prepare.input, model(prepare.output))


"""
_TAKE_OUT = """\
# Then take these layers out of the model's call. Validation, evaluate and predict need
# prepared(batches, training=False), and so does whoever loads the saved model."""
_USE = """\
# Where each dataset yields batches of (x, y):
# model.fit(prepared(batches), validation_data=prepared(validation_batches, training=False))
# model.evaluate(prepared(test_batches, training=False))
# whole().predict(x)
# whole().save("model.keras")"""
_ARITHMETIC = ("Normalization", "Rescaling")  # these run well on a GPU
_LOOKUPS = ("TextVectorization", "StringLookup", "IntegerLookup", "Hashing", "HashedCrossing")


def split_off(model: Model, *, layers: Iterable[str]) -> tuple[Any, Any]:
    """Cut a copy of a Sequential or Functional model after `layers`: the part before, and the compiled rest."""
    whole, keras = ModelEditor(model).model, adapter_for(model).api
    nodes = nodes_in_order(whole)
    front = _front(nodes, find_layers(whole, layers))
    if front is None:
        raise AuditError(f'These layers cannot be cut off "{model.name}": they must come before all trainable ones.')
    made = [*whole.inputs, *(tensor for node in front for tensor in tf.nest.flatten(node.outputs))]
    rest = [node for node in nodes if node not in front]
    needed = {id(tensor) for node in rest for tensor in adapter_for(node).node_inputs(node)}
    crossing = [tensor for tensor in made if id(tensor) in needed]
    cut = crossing[0] if len(crossing) == 1 else tuple(crossing)  # tf.data would stack a list
    inputs, outputs = adapter_for(whole).inputs_and_outputs(whole)
    trained = keras.Model(cut, outputs, name=whole.name)
    if adapter_for(whole).is_compiled(whole):
        trained.compile(**{"optimizer": whole.optimizer, "loss": whole.loss, **objects.compile_arguments(whole)})
    return keras.Model(inputs, cut, name="prepare"), trained


def advise(finding: Finding, case: Situation) -> Suggestion | None:
    if finding.code not in ("host-work", "cpu-fallback") or not finding.layers:
        return None
    model, layers = case.model, case.layers
    labels = [label for label in finding.layers if _is_preprocessing(layers.get(label))]
    if not labels or (finding.code == "cpu-fallback" and len(labels) < len(finding.layers)):
        return None
    title = "move the preprocessing into the tf.data pipeline"
    detail = "It still runs on the CPU, but while the GPU works on the batch before."
    # All of them at once, so that the snippets of several findings are one.
    nodes = nodes_in_order(model)
    leading = [label for label, layer in layers.items() if _is_preprocessing(layer) and _front(nodes, [layer])]
    if set(labels) <= set(leading):
        front = _front(nodes, [layers[label] for label in leading]) or []
        called = (adapter_for(node).node_layer(node) for node in front)
        moved = dict.fromkeys(layer.name for layer in called if not is_a(layer, "InputLayer"))
        names = ", ".join(map(proposal.literal, moved))
        cut = proposal.call("prepare, model = rewrites.split_off", "model", layers=proposal.literal(leading))
        warning = f"These layers leave the model: {names}. It then takes prepared inputs only, in every call."
        imports = f"{proposal.import_keras(model)}\nimport tensorflow as tf"
        code = f"{imports}\n{proposal.on_a_copy(model, cut)}\n{proposal.comment(warning)}\n{_MAP}{_WHOLE}{_USE}"
        return Suggestion(title, code, detail=f"{warning} {detail}", id=INTO_THE_PIPELINE.id)
    in_graph = {id(adapter_for(node).node_layer(node)) for node in nodes}
    if any(id(layers[label]) in in_graph for label in labels if label not in leading):
        return None  # it comes after a layer that trains
    if sum(is_a(layers[label], *_LOOKUPS) for label in labels) > 1:  # each has a feature of its own, so no chain
        return Suggestion(title, detail=detail, id=INTO_THE_PIPELINE.id)
    chain = proposal.call("steps = rewrites.find_layers", "model", proposal.literal(labels))
    arguments = "x" if is_a(layers[labels[0]], *_LOOKUPS) else "x, training=training"
    prepare = f"def prepare(x, training):\n    for step in steps:\n        x = step({arguments})\n    return x\n"
    code = f"import tensorflow as tf\nfrom placement_audit import rewrites\n{chain}\n\n\n{prepare}{_MAP}{_TAKE_OUT}"
    return Suggestion(title, code, detail=detail, id=INTO_THE_PIPELINE.id)


def _is_preprocessing(layer: Layer | None) -> bool:
    modules = (cls.__module__ for cls in type(layer).__mro__ if is_stock(cls))
    return any(".preprocessing." in module for module in modules) and not is_a(layer, *_ARITHMETIC)


def _front(nodes: list[Any], moved: list[Any]) -> list[Any] | None:
    """The calls of these layers and all that feed them. None if any of them trains, or if nothing would be left."""
    front: list[Any] = []
    needed: set[int] = set()
    inside: set[int] = set()
    for node in reversed(nodes):
        layer = adapter_for(node).node_layer(node)
        held = set(map(id, descendants(layer))) if is_a(layer, "Layer") else set()
        if held & set(map(id, moved)) or any(id(tensor) in needed for tensor in tf.nest.flatten(node.outputs)):
            if getattr(layer, "trainable_weights", None):
                return None
            front.insert(0, node)
            inside |= held
            needed |= set(map(id, adapter_for(node).node_inputs(node)))
    return front if inside >= set(map(id, moved)) and len(front) < len(nodes) else None
