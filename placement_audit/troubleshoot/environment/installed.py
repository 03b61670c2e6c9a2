"""A Python environment, as far as it is known, and how to read the running one without importing anything from it."""

from __future__ import annotations

import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from placement_audit.support import process
from placement_audit.support.iterables import unique
from placement_audit.targets import live, wheels
from placement_audit.targets.wheels import PLUGIN, TENSORFLOWS, TENSORFLOWS_AND_PLUGIN, Range, Request
from placement_audit.troubleshoot.installing import MacSetup

COMMUNITY_PLUGIN = "tensorflow-metal-plugin"
PACKAGES = unique([*TENSORFLOWS_AND_PLUGIN, COMMUNITY_PLUGIN, *wheels.table()])


@dataclass
class Setup:
    """The packages of one Python, and its machine. None stands for what is not known."""

    packages: dict[str, str | None]  # versions, by normalised name
    python: str | None = None
    system: str | None = None  # as `platform.system()` spells it
    machine: str | None = None  # what Python was built for: "arm64" or "x86_64" on a Mac
    macos: str | None = None
    under_rosetta: bool = False
    wants_keras_2: bool = False
    is_live: bool = False
    is_complete: bool = False  # no package is missing from `packages`, and each is the index's own wheel
    asked: Mapping[str, Range] | None = None  # what a project file allows; None for what is installed
    refused: Request | None = None  # the project's requirements, if they cannot be installed
    excuse: str = ""  # why they may install even so
    by_uv: Setup | None = None  # where uv picks other releases than pip
    assumptions: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # each rules out "clean"

    @property
    def tensorflow(self) -> str | None:
        return next(filter(None, map(self.packages.get, TENSORFLOWS)), None)

    @property
    def has_tensorflow(self) -> bool:
        return any(name in self.packages for name in TENSORFLOWS)

    @property
    def plugin(self) -> str | None:
        return self.packages.get(PLUGIN)

    @property
    def is_mac(self) -> bool:
        return self.system == "Darwin"

    @property
    def mac(self) -> MacSetup:
        return MacSetup(self.python, self.macos, self.under_rosetta, apple_silicon=True)


def running() -> Setup:
    is_mac = platform.system() == "Darwin"
    macos = platform.mac_ver()[0] if is_mac else ""
    return Setup(
        {name: version for name in PACKAGES if (version := live.installed_version(name))},
        python=platform.python_version(),
        system=platform.system(),
        machine=platform.machine(),
        # macOS 11 and later answer "10.16" to a Python that was built before them.
        macos=None if macos in ("", "10.16") else macos,
        under_rosetta=is_mac and platform.machine() == "x86_64" and _is_translated(),
        wants_keras_2=os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"),
        is_live=True,
        is_complete=is_mac and importlib.util.find_spec("tensorflow") is None,  # conda fills the empty releases
    )


def _is_translated() -> bool:
    """Whether this process runs under Rosetta. Its child, which is asked, is then translated too."""
    if "ARM64" in platform.version():  # the kernel's own build
        return True
    try:
        answer = subprocess.run(["/usr/sbin/sysctl", "-n", "sysctl.proc_translated"], capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return answer.stdout.strip() == b"1"


TIME_LIMIT = 120  # seconds; macOS checks every library on the first import after an install
_KEPT_OUTPUT = 1 << 18

# It records each stage before it starts, so that a crash leaves the name of the one that failed.
_CHILD = """
import json, sys
record, sys.path[:] = sys.argv[1], json.loads(sys.argv[2])
def reach(stage, gpus=0):
    with open(record, "w") as file:
        json.dump([stage, gpus], file)
reach("importing TensorFlow")
import tensorflow as tf
reach("listing the devices")
gpus = [device for device in tf.config.list_physical_devices() if device.device_type.split("_")[-1] != "CPU"]
reach("loading Keras", len(gpus))
tf.keras.layers.Dense
reach("multiplying two matrices", len(gpus))
tf.matmul(tf.ones((2, 2)), tf.ones((2, 2))).numpy()
reach("", len(gpus))
"""


class ImportOutcome(NamedTuple):
    failed_while: str  # empty if all went well
    gpus: int
    output: str
    ending: str  # such as "was killed by SIGILL"; empty if it ran out of time


def probe(time_limit: float) -> ImportOutcome:
    with tempfile.TemporaryDirectory() as directory, Path(directory, "output").open("w+b") as output:
        record = Path(directory, "record")
        paths = json.dumps([str(Path(entry).absolute()) for entry in sys.path])
        try:
            child = subprocess.run(
                [sys.executable, "-c", _CHILD, str(record), paths],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=directory,  # so that the child's own imports cannot find a file of the user's
                env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "0", "TF_FORCE_GPU_ALLOW_GROWTH": "true"},
                timeout=time_limit,
            )
            ending = process.ending(child.returncode)
        except subprocess.TimeoutExpired:
            ending = ""
        output.seek(max(output.seek(0, os.SEEK_END) - _KEPT_OUTPUT, 0))
        try:
            stage, gpus = json.loads(record.read_text())
        except (OSError, ValueError):
            stage, gpus = "starting Python", 0
        return ImportOutcome(stage, gpus, output.read().decode(errors="replace"), ending)
