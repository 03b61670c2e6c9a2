"""The running process as a target. The only module of the package that imports TensorFlow.

Physical devices and the registry can be listed without starting TensorFlow's runtime, so the user can still hide a GPU
or set memory growth afterwards.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import platform
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from placement_audit.errors import AuditError
from placement_audit.targets import builtin, releases, table
from placement_audit.targets.chips import apple_chip
from placement_audit.targets.kernels import to_kernel
from placement_audit.targets.measurements import Machine, Measurements, kept_costs
from placement_audit.targets.table import KernelTable
from placement_audit.targets.target import Target


def has_gpu() -> bool:
    """Whether an accelerator is visible to this process."""
    return _accelerator(_tensorflow()) is not None


def read(*, with_cpu: bool = True) -> Target:
    """This process's devices and kernels, as they are now. The CPU's kernels take nine tenths of the time."""
    tf = _tensorflow()
    from placement_audit.compat import devices

    tensorflow = releases.minor(tf.__version__)
    accelerator = _accelerator(tf)
    device_type = accelerator or "GPU"
    plugged_in = devices.pluggable_device_types()
    # A device's name would not do: other plugins call theirs METAL too. An installed plugin is always loaded.
    plugin = installed_version("tensorflow-metal") if "GPU" in plugged_in else None
    has_xla = accelerator == "GPU" and accelerator not in plugged_in

    lines = _registry_lines(devices.registered_kernels(), device_type, with_cpu)
    caveats = []
    if has_xla:
        # XLA registers its kernels only when it first compiles, which would start the runtime.
        xla_release = tensorflow if tensorflow in releases.CUDA_TENSORFLOWS else releases.CUDA_TENSORFLOWS[-1]
        lines += tuple(line for line in builtin.lines("cuda", xla_release) if line.split(" ")[1] == "XLA_GPU_JIT")
        caveats.append(f"The ops that XLA can compile are taken from the Linux wheel of TensorFlow {xla_release}.")
    if device_type != "GPU":
        caveats.append(f"GPU stands for this machine's {device_type} device, which is taken to have no XLA compiler.")
    here = machine()
    costs = kept_costs(here, plugin)
    return Target(
        name=f"live-metal-{plugin}+tf{tensorflow}" if plugin else f"live+tf{tensorflow}",
        description=f"tensorflow-metal {plugin}" if plugin else f"this machine's TensorFlow {tensorflow}",
        kind="live",
        kernels=KernelTable(lines),
        tensorflow=tensorflow,
        plugin=plugin,
        device_type=device_type,
        has_gpu=accelerator is not None,
        has_xla=has_xla,
        is_arm_mac=platform.system() == "Darwin" and platform.processor() == "arm",  # as Keras asks
        is_cuda_build=bool(tf.sysconfig.get_build_info().get("is_cuda_build")),
        has_pluggable_device=bool(plugged_in),
        chip=apple_chip(here.chip),
        caveats=tuple(caveats),
        measurements=Measurements(machine=here, costs=costs) if costs else Measurements(),
    )


def machine() -> Machine:
    """The chip and the releases on which measured costs depend."""
    macos = platform.mac_ver()[0]
    return Machine(
        chip=_chip(), system=f"macOS {macos}" if macos else sys.platform, tensorflow=_tensorflow().__version__
    )


@functools.cache
def _chip() -> str:
    if sys.platform == "darwin":  # asked of the C library, since a program under `check` may start no process
        name, length = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
        ctypes.CDLL(None).sysctlbyname(b"machdep.cpu.brand_string", name, ctypes.byref(length), None, ctypes.c_size_t())
        return name.value.decode() or platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.machine()


def installed_version(distribution: str) -> str | None:
    from importlib import metadata  # slow to import, and needless for most targets

    try:
        return metadata.version(distribution)
    except (metadata.PackageNotFoundError, KeyError, ValueError):  # the last two for damaged metadata
        return None


def _tensorflow() -> Any:
    try:
        import tensorflow as tf
    except Exception as error:  # a plugin that does not load raises TensorFlow's own NotFoundError
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise AuditError(
            f"TensorFlow does not import here ({reason}); `placement-audit doctor` explains broken installs."
        ) from error
    return tf


def _accelerator(tf: ModuleType) -> str | None:
    """The type of the visible accelerator; "GPU" if there are several types."""
    types = {device.device_type for device in tf.config.get_visible_devices()}
    types = {name for name in types if name != "CPU" and not name.startswith(("XLA_", "TPU"))}
    return "GPU" if "GPU" in types else min(types, default=None)


@functools.lru_cache(maxsize=2)
def _registry_lines(registry: bytes, device_type: str, with_cpu: bool) -> tuple[str, ...]:
    """Cached by the registry's content, since loading a library adds to it."""
    from placement_audit.compat.devices import kernels_by_op

    devices = {"DEFAULT": "DEFAULT", device_type: "GPU"} | ({"CPU": "CPU"} if with_cpu else {})
    kernels = (
        to_kernel(kernel_def)._replace(device=devices[kernel_def.device_type])
        for kernel_def in itertools.chain.from_iterable(kernels_by_op(registry).values())
        if kernel_def.device_type in devices and not kernel_def.label
    )
    return tuple(table.format_kernels(kernels))
