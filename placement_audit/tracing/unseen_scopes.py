"""Find the device scopes of variables that were made before the hooks started, or say that they are not known.

With no GPU such variables are all on the CPU whatever their scope, so a layer whose code mentions a device is built
once more, with nothing allocated.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from placement_audit.compat.devices import machine_has_gpu
from placement_audit.compat.frames import mentions, user_frames
from placement_audit.compat.layers import LayerIndex
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Layer, Variable, is_framework_class
from placement_audit.compat.variables import handle_of, is_pinned, own_variables, remember_scope, scope_is_known
from placement_audit.graph.trace import Argument
from placement_audit.tracing.isolation import restoring_state
from placement_audit.tracing.lazy_variables import VariableMaker


def discover_pins(layers: Iterable[Layer]) -> Iterator[str]:
    """Record the scopes of these layers' variables, and yield a note where that fails. Call under `as_target`."""
    for layer in layers:
        variables = _variables(layer) if _mentions_device(type(layer)) and not machine_has_gpu() else []
        if all(scope_is_known(handle_of(variable)) for variable in variables):
            continue
        rebuilt = _variables_when_rebuilt(layer)
        if [each.shape for each in rebuilt] != [variable.shape for variable in variables]:
            yield (
                f'Layer "{layer.name}" mentions a device and could not be built again from its config, so whether it '
                "pins its variables is not known: they are taken to be on the GPU."
            )
            continue
        for variable, again in zip(variables, rebuilt, strict=True):
            if not scope_is_known(handle_of(variable)):
                remember_scope(variable, "CPU" if is_pinned(again) else None)


def unknown_scopes(arguments: Iterable[Argument]) -> Iterator[str]:
    """A note if a variable's scope is still unknown, and the code that called the audit opens one anywhere."""
    variables = [each.value for each in arguments if each.kind == "variable" and each.value is not None]
    if all(scope_is_known(handle_of(variable)) for variable in variables) or machine_has_gpu():
        return
    if any(mentions(frame.f_code.co_filename, ".device(") for frame in user_frames()):
        yield (
            'With no GPU here, a variable made under tf.device("CPU") before placement_audit was imported looks like '
            "any other, and is taken to be on the GPU: import placement_audit before the model is built."
        )


def _mentions_device(cls: type) -> bool:
    own = [base for base in cls.__mro__ if not is_framework_class(base)]
    methods: list[Any] = [vars(base).get(name) for base in own for name in ("__init__", "build")]
    return any("device" in method.__code__.co_names for method in methods if hasattr(method, "__code__"))


def _variables(layer: Layer) -> list[Variable]:
    return [
        each for part in LayerIndex([layer]).everything for each in own_variables(part) if handle_of(each) is not None
    ]


def _variables_when_rebuilt(layer: Layer) -> list[Variable]:
    maker = VariableMaker()
    # The layer's own code runs here, on a config that it may not support. The caller reports a failure as unchecked.
    with contextlib.suppress(Exception), restoring_state(layer), tf.variable_creator_scope(maker), maker.making_slots():
        rebuilt = type(layer).from_config(layer.get_config())
        if build_config := layer.get_build_config():
            rebuilt.build_from_config(build_config)
        return _variables(rebuilt)
    return []
