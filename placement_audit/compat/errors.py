"""What to tell the user of a TensorFlow that is absent, lacks a private name, or has a known fault."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Iterator

from placement_audit.compat.types import is_a
from placement_audit.errors import AuditError

LEGACY_OPTIMIZER_LOADING = (
    'Keras 2.13 and 2.14 cannot load a legacy optimizer from a .keras file, and on Apple silicon "adam" is one: '
    "use load_model(path, compile=False) and compile again, or upgrade to TensorFlow 2.15."
)
NO_LEGACY_COUNTERPART = (
    "Keras 2.13 swaps {} for a legacy optimizer on Apple silicon, and finds none that fits. "
    "Use TensorFlow 2.14 or later, or a legacy optimizer."
)


def is_legacy_loading_fault(error: BaseException) -> bool:
    return isinstance(error, AttributeError) and error.name == "build" and is_a(error.obj, "OptimizerV2")


def tensorflow_is_missing() -> AuditError:
    extra = "metal" if (platform.system(), platform.machine()) == ("Darwin", "arm64") else "tensorflow"
    return AuditError(f'This needs TensorFlow: in a clone of placement-audit, run `pip install ".[{extra}]"`.')


def name_has_moved(name: str) -> AuditError:
    return AuditError(
        f"This TensorFlow or Keras has no {name}, which tracing relies on: upgrade placement-audit. "
        "Commands that need no model still work."
    )


@contextlib.contextmanager
def private_imports() -> Iterator[None]:
    """Turn the failure to import a private module or name into an `AuditError` that names it."""
    try:
        yield
    except ImportError as error:
        imported = str(error).partition("cannot import name '")[2].partition("'")[0]
        raise name_has_moved(".".join(filter(None, (error.name, imported)))) from error
