"""Make TensorFlow and Keras answer as the target machine would.

Keras asks about the machine before it picks the fused RNN op, XLA, a data layout, or the class behind "adam".
"""

from __future__ import annotations

import contextlib
import functools
import platform
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from placement_audit.compat import devices, hooks
from placement_audit.compat.frames import callers, owner_of
from placement_audit.compat.keras import major_of
from placement_audit.compat.keras_steps import optimizer_on_target
from placement_audit.compat.patch import LOCK, Replacement, all_patched, patch
from placement_audit.compat.tensorflow import TENSORFLOW_RELEASE, tf
from placement_audit.compat.types import KERAS_PACKAGES, DType, Model, Optimizer, Tensor
from placement_audit.compat.variables import device_patches, pinned_to_cpu
from placement_audit.graph.trace import device_name
from placement_audit.targets import Target
from placement_audit.targets.target import XLA_ON_EVERY_GPU, has_working_non_legacy_optimizers
from placement_audit.tracing.isolation import restoring_state

_APPLE_SILICON = {"system": "Darwin", "processor": "arm", "machine": "arm64"}
_LINUX = {"system": "Linux", "processor": "x86_64", "machine": "x86_64"}


class SimulatedMachine(devices.SimulatedDevices):
    def __init__(self, target: Target) -> None:
        super().__init__(target.has_gpu, target.description)
        self.target = target
        self.kernels_asked: dict[tuple[str, str, str], str] = {}

    def device_for(self, op: str, attr: str, dtype: str) -> str:
        if (op, attr, dtype) not in self.kernels_asked:
            self.kernels_asked[op, attr, dtype] = "GPU" if self.target.kernels.find(op, "GPU", {attr: dtype}) else "CPU"
        return self.kernels_asked[op, attr, dtype] if self.gpu_visible else "CPU"

    def answers_like(self, other: SimulatedMachine) -> bool:
        """Whether all that the traces for `other` have asked of its target has the same answer here."""
        same_kernels = all(self.device_for(*asked) == other.device_for(*asked) for asked in other.kernels_asked)
        return same_kernels and _traits(self.target) == _traits(other.target)

    def variable_device(self, handle: Tensor, dtype: DType) -> str:
        return "CPU" if pinned_to_cpu(handle, dtype) else self.device_for("VarHandleOp", "dtype", dtype.name)

    def tensor_device(self, tensor: object, dtype: DType) -> str:
        """Where an eager tensor is, once passed to a function. `tensor` may be only a spec."""
        if not self.gpu_visible or dtype in (tf.int32, tf.string, tf.resource, tf.variant):
            return "CPU"
        if devices.is_eager_tensor(tensor) and devices.machine_has_gpu() and not self.target.is_cuda_build:
            return "CPU" if ":CPU:" in tensor.device else "GPU"
        return self.device_for("_EagerConst", "T", dtype.name)

    def replacements(self) -> Iterator[Replacement]:
        yield from device_patches(self.variable_device, self.tensor_device)
        is_real = self.target.kind == "live" and self.target.has_gpu
        for owner, name, answer in [self.following_real(self.target.device_type)] if is_real else self.answers():
            yield owner, name, functools.partial(self._while_simulated, answer)

    def answers(self) -> Iterator[Replacement]:
        yield from super().answers()
        build = {"is_cuda_build": self.target.is_cuda_build, "is_rocm_build": False}
        yield tf.sysconfig, "get_build_info", lambda original: {**original(), **build}
        yield tf.test, "is_built_with_cuda", lambda original: self.target.is_cuda_build
        yield *devices.COMPUTE_GPU_OPTIONS, _on_this_machine  # it configures the real runtime
        yield *devices.LIST_PLUGGABLE_DEVICES, self._pluggable_devices
        for question in _APPLE_SILICON:
            yield platform, question, functools.partial(self._platform, question)

    def _while_simulated(
        self, answer: Callable[..., object], original: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> object:
        return answer(original, *args, **kwargs) if _state.machine is self else original(*args, **kwargs)

    def _pluggable_devices(self, original: object) -> list[bytes]:
        is_listed = self.target.has_pluggable_device and not self._keras_would_not_ask(_asker()[0])
        return [device_name("GPU").encode()] if is_listed else []

    def _platform(self, question: str, original: Callable[[], str]) -> str:
        package, file = _asker()
        # Other libraries ask in order to load native code, so they get the real answer.
        if package not in KERAS_PACKAGES and owner_of(file) != "user":
            return original()
        if self.target.is_arm_mac and not self._keras_would_not_ask(package):
            return _APPLE_SILICON[question]
        return _LINUX[question] if original() == _APPLE_SILICON[question] else original()

    def _keras_would_not_ask(self, package: str) -> bool:
        """Whether a Keras 2 asks about the machine, where the target's own Keras would go ahead as on Linux."""
        is_keras_2 = package in KERAS_PACKAGES and major_of(sys.modules[package]) == 2
        return is_keras_2 and self.target.tensorflow == XLA_ON_EVERY_GPU


def _traits(target: Target) -> tuple[bool, ...]:
    has_xla = target.tensorflow == XLA_ON_EVERY_GPU
    return target.kind == "live", target.is_arm_mac, target.is_cuda_build, target.has_pluggable_device, has_xla


def _asker() -> tuple[str, str]:
    """The package and the file of the code that called a patched function."""
    frame = next(each for each in callers() if each.f_globals.get("__name__") not in (__name__, patch.__module__))
    return frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_filename


def _on_this_machine(original: Callable[..., object], *args: Any) -> object:
    with as_this_machine():
        return original(*args)


class _Emulation(threading.local):
    """The machine that answers in this thread: None for the real one. The class attribute is each thread's default."""

    machine: SimulatedMachine | None = None


_state = _Emulation()


@contextlib.contextmanager
def as_target(target: Target) -> Iterator[SimulatedMachine]:
    """Simulate the target in this thread. Other threads that trace wait until the block ends."""
    with LOCK:
        if _state.machine is not None and _state.machine.target == target:
            yield _state.machine
            return
        machine = SimulatedMachine(target)
        with hooks.running(), _simulating(machine), all_patched(machine.replacements()):
            yield machine


def emulate_in_all_threads(target: Target) -> SimulatedMachine:
    """Simulate the target for the rest of the process. `as_target` and `as_this_machine` still work inside."""
    machine = _Emulation.machine = SimulatedMachine(target)
    hooks.start()
    devices.forget_cached_answers()
    for replacement in machine.replacements():
        patch(*replacement)
    return machine


def as_this_machine() -> contextlib.AbstractContextManager[None]:
    """Answer for the real machine again in this thread, for code that has to run here."""
    return _simulating(None)


@contextlib.contextmanager
def _simulating(machine: SimulatedMachine | None) -> Iterator[None]:
    outer = dict(vars(_state))
    _state.machine = machine
    devices.forget_cached_answers()  # a Keras that was imported after the patches went in still uses its cache
    try:
        yield
    finally:
        del _state.machine
        vars(_state).update(outer)
        devices.forget_cached_answers()


def optimizer_on(model: Model, target: Target) -> Optimizer | None:
    """The model's optimizer, or a new one where the name given to `compile` means another class on `target`."""
    with as_target(target), restoring_state():
        return optimizer_on_target(model)


def keeps_non_legacy_optimizers(target: Target) -> bool:
    """Whether `compile` leaves a non-legacy optimizer as it is, and it works, on `target`."""
    is_swapped = target.is_arm_mac and TENSORFLOW_RELEASE == (2, 13)  # for its legacy counterpart
    return has_working_non_legacy_optimizers(target) and not is_swapped
