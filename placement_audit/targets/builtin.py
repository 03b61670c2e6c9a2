"""The targets whose tables come with the package.

A Mac's registry is the sum of three tables under `data/`:

    cpu/TENSORFLOW.txt     the Linux `tensorflow-cpu` wheel: CPU kernels, and the GPU and DEFAULT ones that need no CUDA
    macos/TENSORFLOW.txt   what the macOS arm64 build adds to that, and what it lacks
    plugin/RELEASE.txt     what tensorflow-metal registers

`cuda/TENSORFLOW.txt` is a whole registry.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Literal

from placement_audit.targets import releases
from placement_audit.targets.table import KernelTable
from placement_audit.targets.target import Target

DATA = Path(__file__).with_name("data")
FORMAT = "1"
NEEDS_MACOS = "needs macOS "

Part = Literal["cpu", "macos", "plugin", "cuda"]


def lines(part: Part, version: str) -> list[str]:
    """One table's lines of kernels, without its header."""
    return [line for line in _read(part, version) if not line.startswith("#")]


def header(part: Part, version: str) -> dict[str, str]:
    """A table's `# NAME: VALUE` lines: the wheel that it was read from, its SHA-256, and so on."""
    fields = (line.removeprefix("# ").partition(": ") for line in _read(part, version) if line.startswith("#"))
    return {name: value for name, _, value in fields if value}


def macos_needed(plugin: str) -> dict[str, str]:
    """The ops that the plugin registers only on a newer macOS than the oldest it installs on, each with that macOS."""
    oldest = next(releases.order(release.macos) for release in releases.PLUGINS if release.version == plugin)
    fields = header("plugin", plugin)
    by_macos = {name.removeprefix(NEEDS_MACOS): fields[name] for name in fields if name.startswith(NEEDS_MACOS)}
    return {op: macos for macos, ops in by_macos.items() if releases.order(macos) > oldest for op in ops.split()}


@functools.cache
def metal(plugin: str, tensorflow: str) -> Target:
    caveats = ["The kernels were read from the macOS arm64 wheels, and not confirmed on a Mac."]
    if needed := macos_needed(plugin):
        bfloat16 = f" bfloat16 needs macOS {releases.FIRST_MACOS_WITH_BFLOAT16}."
        caveats.append(
            f"macOS {max(needed.values(), key=releases.order)} or later is assumed; on an older one, {len(needed)} ops "
            f"such as {max(needed)} have no GPU kernel.{bfloat16 if releases.order(plugin) >= (1, 0) else ''}"
        )
    return Target(
        name=f"metal-{plugin}+tf{tensorflow}",
        description=f"tensorflow-metal {plugin}",
        kind="metal",
        kernels=KernelTable(lines("cpu", tensorflow) + lines("macos", tensorflow) + lines("plugin", plugin)),
        tensorflow=tensorflow,
        plugin=plugin,
        is_arm_mac=True,
        has_pluggable_device=True,
        caveats=tuple(caveats),
    )


@functools.cache
def cuda(tensorflow: str) -> Target:
    return Target(
        name=f"cuda+tf{tensorflow}",
        description=f"TensorFlow {tensorflow} with CUDA",
        kind="cuda",
        kernels=KernelTable(lines("cuda", tensorflow)),
        tensorflow=tensorflow,
        has_xla=True,
        is_cuda_build=True,
        caveats=("The kernels were read from the Linux wheel of TensorFlow; this target was not checked on a card.",),
    )


def _read(part: Part, version: str) -> list[str]:
    return (DATA / part / f"{version}.txt").read_text(encoding="utf-8").splitlines()


def metal_targets(after: Target | None = None) -> list[Target]:
    """Every Metal target, oldest first; or the upgrades from `after`, which has none without Apple's plugin."""
    return [metal(*pair) for pair in releases.PAIRS if after is None or _is_upgrade(after, *pair)]


def _is_upgrade(old: Target, plugin: str, tensorflow: str) -> bool:
    if old.plugin is None or (old.plugin, old.tensorflow) == (plugin, tensorflow):
        return False
    order = releases.order
    return order(plugin) >= order(old.plugin) and order(tensorflow) >= order(old.tensorflow)
