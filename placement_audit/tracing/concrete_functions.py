"""Functions that were traced before the audit: concrete functions, and those of a SavedModel."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from placement_audit.errors import AuditError
from placement_audit.ir.trace import Trace, device_name


def signature_of(subject: object, has_inputs: bool) -> Any:
    """The function to audit of a loaded SavedModel. Any other subject is returned as it is."""
    signatures = getattr(subject, "signatures", None)
    if not isinstance(signatures, Mapping) or (has_inputs and callable(subject)):
        return subject
    if "serving_default" in signatures or len(signatures) == 1:
        function = signatures.get("serving_default") or next(iter(signatures.values()))
        function.loaded_object = subject  # its variables live as long as the loaded object does
        return function
    choice = f"signatures[{next(iter(signatures))!r}]" if signatures else "some_function, *inputs"
    raise AuditError(
        f"This SavedModel has no default signature: pass one of its functions, as in "
        f"audit(tf.saved_model.load(path).{choice})."
    )


def retargeted(trace: Trace) -> Trace:
    """Undo what `colocate_with` wrote on a machine with no GPU: the full name of the CPU, beside a `_class`."""
    if any(argument.pinned for argument in trace.arguments) or all(a.device == "CPU" for a in trace.arguments):
        return trace
    cpu = device_name("CPU")
    functions = {
        name: dataclasses.replace(
            function,
            nodes=tuple(
                node._replace(device="") if node.colocate and node.device == cpu else node for node in function.nodes
            ),
        )
        for name, function in trace.functions.items()
    }
    return dataclasses.replace(trace, functions=functions)
