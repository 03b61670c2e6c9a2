"""Walk the layers of a model, and give each the label that reports use."""

from __future__ import annotations

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from placement_audit.compat.keras import Keras, adapter_for, for_each_keras, keras_of, loaded_kerases
from placement_audit.compat.patch import patch
from placement_audit.compat.types import KerasNode, Layer, Model, Weight, is_a, is_framework_class
from placement_audit.support.iterables import reachable


class LayerIndex:
    """The layers under some roots, in order. The parts of a built-in layer share its label."""

    def __init__(self, roots: Iterable[Layer]) -> None:
        self.everything: list[Layer] = []
        self.parents: dict[int, Layer | None] = {}
        self._owners: dict[int, Layer] = {}
        paths: list[tuple[Layer, str]] = []
        roots = list(filter(keras_of, roots))
        pending: list[tuple[Layer, str, Layer | None, Layer | None]] = [
            (root, root.name if len(roots) > 1 else "", None, None) for root in reversed(roots)
        ]
        while pending:
            layer, path, owner, parent = pending.pop()
            if id(layer) in self._owners:
                continue
            self.everything.append(layer)
            self.parents[id(layer)] = parent
            is_model = is_a(layer, "Model")
            if owner is None or is_model:
                owner = layer
                paths.append((layer, path or layer.name))
            self._owners[id(layer)] = owner
            hides_parts = owner is not layer or (is_framework_class(type(layer)) and not is_model)
            pending.extend(
                (part, f"{path}/{part.name}".lstrip("/"), owner if hides_parts else None, layer)
                for part in reversed(children(layer))
            )
        self.named = _labelled(paths)
        self._labels = {id(layer): label for label, layer in self.named.items()}

    def label(self, layer: object) -> str | None:
        return self._labels.get(id(self._owners.get(id(layer))))


def named_layers(model: Layer) -> dict[str, Layer]:
    """By label: the plain name where that is unique, else the path. The model itself comes first."""
    return LayerIndex([model]).named


def children(layer: Layer) -> list[Layer]:
    """Without Keras 2's metrics, which are layers too."""
    return [each for each in layer._flatten_layers(include_self=False, recursive=False) if not is_a(each, "Metric")]


def descendants(layer: Layer) -> list[Layer]:
    """The layer and every layer in it."""
    return list(layer._flatten_layers())


def own_weights(layer: Layer) -> list[Weight]:
    """Without those of the layers in it."""
    if adapter_for(layer).major == 2:
        return [*layer._trainable_weights, *layer._non_trainable_weights]
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def routes(layer: Layer, wanted: Layer) -> Iterator[list[Layer]]:
    """Each chain of layers from `layer` down to `wanted`, both included. A shared layer has several."""

    def extend(route: list[Layer]) -> Iterator[list[Layer]]:
        if route[-1] is wanted:
            yield route
            return
        for child in children(route[-1]):
            if all(child is not ancestor for ancestor in route):
                yield from extend([*route, child])

    return extend([layer])


def calls(layer: Layer) -> list[KerasNode]:
    """The nodes that stand for the layer's calls in Functional and Sequential models."""
    return list(layer._inbound_nodes)


def nodes_in_order(model: Model) -> list[KerasNode]:
    """The calls that make up a Functional or Sequential model, first to last. A subclassed model has none."""
    by_depth = getattr(getattr(model, "_functional", None) or model, "_nodes_by_depth", None) or {}
    return [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth] if not node.is_input]


def training_option(model: Layer, training: bool) -> dict[str, bool]:
    """`training=` as a keyword argument, if the model's `call` takes it."""
    return {"training": training} if getattr(model, "_call_has_training_arg", True) else {}


@contextlib.contextmanager
def layer_seeds_kept(model: Model) -> Iterator[None]:
    """Put back the seeds that Keras 2 advances each time that a layer is traced."""
    generators: list[Any] = [getattr(layer, "_random_generator", None) for layer in descendants(model)]
    with contextlib.ExitStack() as stack:
        for generator in generators:
            if hasattr(generator, "_seed"):
                stack.callback(setattr, generator, "_seed", generator._seed)
        yield


def live_recurrent_layers() -> list[Any]:
    """Every LSTM and GRU in the process. Keras keeps no list of them."""
    stock = (cls for keras in loaded_kerases() for cls in _fusing_classes(keras))
    classes = list(reachable(stock, type.__subclasses__))
    return [found for found in gc.get_referrers(*classes) if type(found) in classes and getattr(found, "built", False)]


@contextlib.contextmanager
def recurrent_calls_patched(replacement: Callable[..., Any]) -> Iterator[None]:
    """Patch the `call` of LSTM and GRU, in each Keras that is loaded now or inside the block."""

    def attach(keras: Keras) -> None:
        for cls in _fusing_classes(keras):
            stack.enter_context(patch(cls, "call", replacement))

    with contextlib.ExitStack() as stack, for_each_keras(attach):
        yield


def _fusing_classes(keras: Keras) -> tuple[type, type]:
    return keras.api.layers.LSTM, keras.api.layers.GRU


def _labelled(layers: list[tuple[Layer, str]]) -> dict[str, Layer]:
    names = Counter(layer.name for layer, _ in layers)
    labelled: dict[str, Layer] = {}
    repeats: Counter[str] = Counter()
    for layer, path in layers:
        label = layer.name if names[layer.name] == 1 else path
        repeats[label] += 1
        labelled[label if repeats[label] == 1 else f"{label}#{repeats[label]}"] = layer
    return labelled
