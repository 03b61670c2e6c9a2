"""What a model is judged against: kernel tables, releases and defects. `resolve` gives the target that a user names."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from pathlib import Path

from placement_audit.errors import AuditError
from placement_audit.support.iterables import unique
from placement_audit.targets import builtin, live, releases, snapshots
from placement_audit.targets.kernels import Kernel
from placement_audit.targets.table import KernelTable
from placement_audit.targets.target import Target

__all__ = ["Kernel", "KernelTable", "Target", "resolve", "running_tensorflow"]

_NAME = re.compile(r"(?:(?P<cuda>cuda)|metal(?:-(?P<plugin>[\d.]+))?)(?:\+tf(?P<tensorflow>\d+\.\d+)(?:\.\d+)?)?")
_DISTRIBUTIONS = ("tensorflow", "tensorflow-cpu", "tensorflow-macos", "tensorflow-intel", "tf-nightly")
_CHOICES = (
    f"choose metal, metal-RELEASE ({', '.join(release.version for release in releases.PLUGINS)}) or cuda, each with an "
    "optional TensorFlow as in metal+tf2.18, or live, or a file saved by `placement-audit snapshot`"
)


def resolve(target: str | os.PathLike[str] | Target | None = None) -> Target:
    """The target with this name, or the one in the snapshot at this path. A name wins over a file of that name.

    `None` is "live" if this process has a GPU, else "metal". Only those two import TensorFlow.
    """
    if isinstance(target, Target):
        return target
    if target is None:
        return live.read() if running_tensorflow() and live.has_gpu() else resolve("metal")
    if isinstance(target, os.PathLike):
        return _from_snapshot(Path(target))
    if not isinstance(target, str):
        raise AuditError(f"A target is a name, a path or a Target, not {type(target).__name__}; {_CHOICES}.")
    name = target.strip().lower()
    if name == "live":
        return live.read()
    if found := _NAME.fullmatch(name):
        return _cuda(found["tensorflow"]) if found["cuda"] else _metal(found["plugin"], found["tensorflow"])
    if name.endswith(".json") or os.sep in target or os.path.isfile(target):  # noqa: PTH113 (Path raises on long names)
        return _from_snapshot(Path(target))
    raise AuditError(f"There is no target {target[:80]!r}; {_CHOICES}.")


Target.resolve = staticmethod(resolve)


def running_tensorflow() -> str | None:
    """The "major.minor" of the TensorFlow that is imported, or else installed."""
    if version := getattr(sys.modules.get("tensorflow"), "__version__", None):
        return releases.minor(version)
    installed = filter(None, map(live.installed_version, _DISTRIBUTIONS))
    return next(map(releases.minor, installed), None)


def _metal(plugin: str | None, tensorflow: str | None) -> Target:
    if plugin is None:
        candidates = releases.plugins_for(tensorflow) if tensorflow else releases.PLUGINS
        if not candidates:
            raise AuditError(
                f"No release of tensorflow-metal works with TensorFlow {tensorflow}; "
                f"choose from metal+tf{releases.PAIRS[0][1]} to metal+tf{releases.PAIRS[-1][1]}."
            )
        plugin = candidates[-1].version
    release = releases.plugin(plugin)
    if release is None:
        raise AuditError(f"There is no table for tensorflow-metal {plugin[:80]}; {_CHOICES}.")
    if tensorflow and tensorflow not in release.tensorflows:
        names = ", ".join(f"metal-{plugin}+tf{version}" for version in release.tensorflows)
        raise AuditError(f"tensorflow-metal {plugin} does not work with TensorFlow {tensorflow}; choose from {names}.")
    return _noting_other_release(builtin.metal(plugin, tensorflow or _closest(release.tensorflows)))


def _cuda(tensorflow: str | None) -> Target:
    known = releases.CUDA_TENSORFLOWS
    if tensorflow and tensorflow not in known:
        raise AuditError(
            f"There is no CUDA table for TensorFlow {tensorflow}; choose from cuda+tf{known[0]} to cuda+tf{known[-1]}."
        )
    return _noting_other_release(builtin.cuda(tensorflow or _closest(known)))


def _closest(tensorflows: tuple[str, ...]) -> str:
    """The one that runs here, or else the newest."""
    running = running_tensorflow()
    return running if running in tensorflows else tensorflows[-1]


def _from_snapshot(path: Path) -> Target:
    try:
        return _noting_other_release(snapshots.load(path))
    except AuditError as error:
        raise AuditError(f"{str(error).rstrip('.')}; {_CHOICES}.") from error


def _noting_other_release(target: Target) -> Target:
    running = running_tensorflow()
    if running in (None, target.tensorflow):
        return target
    caveat = (
        f"TensorFlow {running} runs here and the target has the kernels of {target.tensorflow}, "
        "which may trace the same model to other ops."
    )
    return dataclasses.replace(target, caveats=unique([*target.caveats, caveat]))
