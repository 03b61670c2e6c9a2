"""Import TensorFlow, or say what to install. Outside this package, import only `tf` from here."""

from __future__ import annotations

from placement_audit.compat.errors import private_imports, tensorflow_is_missing
from placement_audit.errors import AuditError
from placement_audit.version import OLDEST_TENSORFLOW

__all__ = ["TENSORFLOW_RELEASE", "context", "distribute_lib", "func_graph", "ops", "resource_variable_ops", "tf"]

try:
    import tensorflow as tf
except Exception as error:
    if isinstance(error, ModuleNotFoundError) and error.name == "tensorflow":
        raise tensorflow_is_missing() from None
    raise AuditError(
        f"TensorFlow fails to import ({type(error).__name__}: {str(error).strip()[:200]}); "
        "`placement-audit doctor` says why."
    ) from error

TENSORFLOW_RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))
if tuple(map(int, OLDEST_TENSORFLOW.split("."))) > TENSORFLOW_RELEASE:
    raise AuditError(f"Tracing needs TensorFlow {OLDEST_TENSORFLOW} or later, and this is {tf.__version__}.")

with private_imports():
    from tensorflow.python.distribute import distribute_lib
    from tensorflow.python.eager import context
    from tensorflow.python.framework import func_graph, ops
    from tensorflow.python.ops import resource_variable_ops


def legacy_optimizers_fail_to_load() -> bool:
    """Keras 2.13 and 2.14 call `build`, which a legacy optimizer lacks, on the optimizer of a .keras file."""
    return TENSORFLOW_RELEASE in ((2, 13), (2, 14))
