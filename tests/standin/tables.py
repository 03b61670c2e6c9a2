"""The package's kernel tables, in the form that `native/kernels.cc` reads."""

import itertools

from placement_audit.targets import builtin, releases, running_tensorflow, table
from placement_audit.targets.kernels import DTYPE_NAMES

_ENUMS = {name: number for number, name in DTYPE_NAMES.items()}


def newest_plugin():
    """For the installed TensorFlow, or else the newest of all."""
    return (releases.plugins_for(running_tensorflow()) or releases.PLUGINS)[-1].version


def kernel_lines(plugin, without=(), added=()):
    """The plugin's kernels, and how the macOS build of this TensorFlow (or the last with a table) differs."""
    last = releases.PLUGINS[-1].tensorflows[-1]
    tensorflow = min(running_tensorflow(), last, key=releases.order)
    offered = [line for line in builtin.lines("plugin", plugin) if line.split()[0] not in without]
    return "".join(text for line in [*offered, *added, *builtin.lines("macos", tensorflow)] for text in _expand(line))


def _expand(line):
    """TensorFlow's C interface takes one dtype for each attr of a kernel."""
    sign = table.REMOVED if line.startswith(table.REMOVED) else ""
    for kernel in table.parse_line(line.removeprefix(sign)):
        if kernel.device not in ("GPU", "DEFAULT"):
            continue
        for dtypes in itertools.product(*kernel.constraints.values()):
            types = [f"{attr}={_ENUMS[dtype]}" for attr, dtype in zip(kernel.constraints, dtypes, strict=True)]
            host_memory = [f"@{argument}" for argument in kernel.host_memory]
            yield " ".join([sign + kernel.op, kernel.device, *types, *host_memory]) + "\n"
