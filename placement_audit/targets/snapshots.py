"""A target saved as JSON: record it on one machine, and check against it on another."""

from __future__ import annotations

import dataclasses
import json
import re
from itertools import accumulate
from pathlib import Path

from placement_audit.errors import AuditError
from placement_audit.support import versioned_json
from placement_audit.targets import releases, table
from placement_audit.targets.chips import apple_chip
from placement_audit.targets.measurements import Measurements, check_costs
from placement_audit.targets.target import Target
from placement_audit.version import __version__

FORMAT = "placement-audit-snapshot"
VERSION = 1  # "chip" and "measurements" are optional, and a release that does not know them passes over them

# A CUDA build, the largest registry there is, takes under 0.4 MB for under 20,000 kernels.
MAX_BYTES = 8_000_000
MAX_KERNELS = 200_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Stored:
    """The fields of `Target` that a snapshot holds."""

    tensorflow: str
    plugin: str | None
    device_type: str
    has_gpu: bool
    has_xla: bool
    is_arm_mac: bool
    is_cuda_build: bool
    has_pluggable_device: bool
    chip: str | None = None
    caveats: tuple[str, ...]
    measurements: Measurements | None = None
    kernels: tuple[str, ...]

    def __post_init__(self) -> None:
        if len(releases.order(self.tensorflow)) < 2:
            raise ValueError("tensorflow should be a version")
        if self.plugin is not None and not re.fullmatch(r"\d[\w.+!-]{0,60}", self.plugin, re.ASCII):
            raise ValueError("plugin should be a version")
        check_costs(self.measurements.costs if self.measurements else None)
        if not self.kernels:
            raise ValueError("it lists no kernels")
        # Parse every line now: a table that failed halfway through an audit would be harder to explain.
        if any(count > MAX_KERNELS for count in accumulate(len(table.parse_line(line)) for line in self.kernels)):
            raise ValueError(f"it lists more than {MAX_KERNELS:,} kernels")


def dumps(target: Target) -> str:
    """The snapshot's text. It has no date, path, or name of a user or computer."""
    document = {"format": FORMAT, "version": VERSION, "written_by": __version__}
    for field in dataclasses.fields(_Stored):
        if getattr(target, field.name) or field.default is dataclasses.MISSING:
            document[field.name] = getattr(target, field.name)
    document["kernels"] = table.format_kernels(target.kernels)
    return json.dumps(document, indent=1, default=dataclasses.asdict)


def load(path: Path) -> Target:
    """Read a snapshot. Raises AuditError, with one sentence, for a file that cannot be used."""
    try:
        source = path.expanduser()
        document, name = versioned_json.read_document(source, kind="snapshot", version=VERSION, max_bytes=MAX_BYTES)
    except (ValueError, RuntimeError) as error:  # a null byte in the path; an unknown user after "~"
        raise AuditError(f"Cannot read {path}: {error}") from error
    stored = versioned_json.convert(_Stored, document, key="", problem=f"{name} is not a valid snapshot")
    tensorflow, plugin = releases.minor(stored.tensorflow), stored.plugin
    measurements = stored.measurements or Measurements()
    completed = {
        "name": f"{path.name}:metal-{plugin}+tf{tensorflow}" if plugin else f"{path.name}+tf{tensorflow}",
        "description": f"tensorflow-metal {plugin}" if plugin else f"the snapshot {path.name}",
        "kernels": table.KernelTable(stored.kernels),
        "tensorflow": tensorflow,
        "chip": stored.chip or apple_chip(measurements.machine.chip),
        "measurements": measurements,
    }
    return Target(kind="snapshot", **vars(stored) | completed)
