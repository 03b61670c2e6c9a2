"""The devices, kernels and settings of TensorFlow's runtime: the real ones, and its answers about simulated ones."""

from __future__ import annotations

import functools
import operator
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard

from placement_audit.compat.errors import private_imports
from placement_audit.compat.patch import Replacement, patch
from placement_audit.compat.tensorflow import context, ops, tf
from placement_audit.compat.types import Tensor
from placement_audit.support.iterables import grouped

with private_imports():
    from tensorflow.core.framework.kernel_def_pb2 import KernelList
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.client import pywrap_tf_session

EagerTensor = ops.EagerTensor


def soft_placement_is_on() -> bool:
    """Whether the user has left soft placement on. The public getter is False outside eager mode."""
    return context.context()._soft_device_placement is not False


def scope_device_type() -> str | None:
    """The device type of the enclosing eager `tf.device` scope."""
    device_type: str | None = context.context().device_spec.device_type
    return device_type


def grappler_options() -> dict[str, Any]:
    """The options that the user has set. The public getter adds defaults."""
    return dict(context.context()._optimizer_experimental_options)


def scope_device_name() -> str:
    return str(context.context().device_name)


def seed_generator() -> random.Random | None:
    """The generator from which ops draw their seeds after `tf.random.set_seed`."""
    return getattr(context.context(), "_rng", None)


def is_eager_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, EagerTensor)


def machine_has_gpu() -> bool:
    """Whether this machine really has a GPU, ignoring the simulated target."""
    context.ensure_initialized()
    return any(device.device_type == "GPU" for device in context.context()._logical_devices)


def once_started(listener: Callable[[], None]) -> None:
    """Call `listener` when the runtime has started, after which its devices cannot change."""

    def start_and_tell(original: Callable[[object], None], self: object) -> None:
        original(self)
        if waiting:
            waiting.pop().undo()
            listener()

    waiting = [patch(context.Context, "ensure_initialized", start_and_tell)]


_registry: list[bytes] = []  # as last read


def registered_kernels() -> bytes:
    """A serialized KernelList."""
    buffer = pywrap_tf_session.TF_GetAllRegisteredKernels()
    try:
        _registry[:] = [bytes(pywrap_tf_session.TF_GetBuffer(buffer))]
    finally:
        pywrap_tf_session.TF_DeleteBuffer(buffer)  # TensorFlow's own wrapper never frees it
    return _registry[0]


def kernels_for_op(op_type: str) -> Sequence[Any]:
    """The op's KernelDefs on any device, when all were last read: TensorFlow searches them all for each op."""
    return kernels_by_op(_registry[0] if _registry else registered_kernels()).get(op_type, ())


@functools.lru_cache(maxsize=1)
def kernels_by_op(registry: bytes) -> dict[str, list[Any]]:
    kernels = grouped(KernelList.FromString(registry).kernel, operator.attrgetter("op"))
    return {alike[0].op: alike for alike in kernels}


def pluggable_device_types() -> set[str]:
    # The names read "/physical_device:TYPE:INDEX".
    return {name.decode().split(":")[1] for name in pywrap_tfe.TF_ListPluggablePhysicalDevices()}


_PHYSICAL_GPU = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
_LOGICAL_GPU = tf.config.LogicalDevice("/device:GPU:0", "GPU")
_KERAS_NN_MODULES = ("keras.src.backend.tensorflow.nn", "keras.src.backend.tensorflow.ops.nn")

LIST_PLUGGABLE_DEVICES = (pywrap_tfe, "TF_ListPluggablePhysicalDevices")
COMPUTE_GPU_OPTIONS = (context.Context, "_compute_gpu_options")


class SimulatedDevices:
    """What TensorFlow would say of its devices, with one GPU or none. A script can hide the GPU, as a real one."""

    def __init__(self, has_gpu: bool, description: str) -> None:
        self._has_gpu = self.gpu_visible = has_gpu
        self._description = description
        self.memory_growth = False

    def answers(self) -> Iterator[Replacement]:
        yield context.Context, "list_physical_devices", _listing(_PHYSICAL_GPU, lambda: self._has_gpu)
        yield context.Context, "get_visible_devices", _listing(_PHYSICAL_GPU, lambda: self.gpu_visible)
        yield context.Context, "list_logical_devices", _listing(_LOGICAL_GPU, lambda: self.gpu_visible)
        yield context.Context, "num_gpus", lambda original, runtime: int(self.gpu_visible)
        yield context.Context, "set_visible_devices", self._set_visible
        yield context.Context, "set_memory_growth", _for_gpu(functools.partial(setattr, self, "memory_growth"))
        yield context.Context, "get_memory_growth", _for_gpu(lambda: self.memory_growth)
        yield context.Context, "set_logical_device_configuration", _for_gpu(lambda configuration: None)
        yield context.Context, "get_logical_device_configuration", _for_gpu(lambda: None)
        yield context.Context, "get_device_details", _for_gpu(lambda: {"device_name": self._description})
        yield tf.test, "is_gpu_available", lambda original, *args, **kwargs: self.gpu_visible
        yield tf.test, "gpu_device_name", lambda original: _LOGICAL_GPU.name if self.gpu_visible else ""
        for module in _with_cached_answer():
            yield module, "_cpu_only", lambda original: not self.gpu_visible

    def following_real(self, device_type: str) -> Replacement:
        """In place of `answers`, where the GPU is real: only see whether a script hides it."""

        def set_visible(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            self.gpu_visible = bool(tf.config.get_visible_devices(device_type))

        return context.Context, "set_visible_devices", set_visible

    def _set_visible(self, original: object, runtime: object, devices: object, device_type: str | None = None) -> None:
        if device_type in (None, "GPU"):
            self.gpu_visible = _PHYSICAL_GPU in (devices if isinstance(devices, list) else [devices])


def _listing(gpu: Any, is_listed: Callable[[], bool]) -> Callable[..., list[Any]]:
    def devices(original: Callable[..., Any], runtime: object, device_type: str | None = None) -> list[Any]:
        found = [*original(runtime, "CPU"), *([gpu] if is_listed() else [])]
        return [device for device in found if device_type in (None, device.device_type)]

    return devices


def _for_gpu(answer: Callable[..., object]) -> Callable[..., object]:
    def configure(original: Callable[..., object], runtime: object, device: object, *args: Any) -> object:
        return answer(*args) if device == _PHYSICAL_GPU else original(runtime, device, *args)

    return configure


def _with_cached_answer() -> list[Any]:
    """The modules in which a loaded Keras 3 asks once, and then remembers, whether there is only a CPU."""
    modules = map(sys.modules.get, _KERAS_NN_MODULES)
    return [module for module in modules if hasattr(getattr(module, "_cpu_only", None), "__wrapped__")]


def forget_cached_answers() -> None:
    for module in _with_cached_answer():
        getattr(module._cpu_only, "cache_clear", lambda: None)()
