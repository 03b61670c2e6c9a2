"""The machine that a model is judged against."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from placement_audit.graph.cost import ASSUMED_FOR_A_CARD, Costs
from placement_audit.targets import chips, releases
from placement_audit.targets.measurements import Measurements
from placement_audit.targets.table import KernelTable


@dataclass(frozen=True, kw_only=True, repr=False)
class Target:
    """A set of kernels, and the facts about the machine that change what TensorFlow and Keras trace.

    Get one from `Target.resolve("metal-1.1.0")`, which takes whatever `audit(target=...)` takes.

    Attributes:
        name: In full, such as "metal-1.2.0+tf2.18".
        description: For messages, such as "tensorflow-metal 1.2.0".
        kind: Where the kernels come from.
        kernels: Every kernel, the CPU's too. The accelerator's are under "GPU", whatever its `device_type`.
        tensorflow: The release whose kernels these are, such as "2.18".
        plugin: The release of Apple's tensorflow-metal, if that is what drives the GPU.
        device_type: What TensorFlow calls the accelerator: "GPU", or a plugin's own type such as "XPU".
        has_gpu: Whether there is an accelerator, and it is visible.
        has_xla: Whether it has an XLA compiler.
        is_arm_mac: Whether the machine is an Apple silicon Mac, where Keras chooses other optimizers and no XLA.
        is_cuda_build: Whether TensorFlow was built with CUDA.
        has_pluggable_device: Whether a plugin has added a device, visible or not.
        chip: Such as "Apple M3 Pro", where it is an Apple chip and is known. Estimates otherwise assume a base M2.
        caveats: What a verdict on this target takes on trust, a sentence each.
        measurements: What `placement-audit selftest` measured on the machine: all of it in a snapshot that it
            wrote, and the costs on the machine itself.
    """

    name: str
    description: str
    kind: Literal["metal", "cuda", "live", "snapshot"]
    kernels: KernelTable = field(compare=False)
    tensorflow: str
    plugin: str | None = None
    device_type: str = "GPU"
    has_gpu: bool = True
    has_xla: bool = False
    is_arm_mac: bool = False
    is_cuda_build: bool = False
    has_pluggable_device: bool = False
    chip: str | None = None
    caveats: tuple[str, ...] = field(default=(), compare=False)
    measurements: Measurements = field(default_factory=Measurements, hash=False)
    _fingerprint: int = field(init=False)

    resolve: ClassVar[Callable[..., Target]]  # set by the package, which is built on this class

    def __post_init__(self) -> None:
        # Two snapshots may share a name and every flag, and differ in their kernels.
        object.__setattr__(self, "_fingerprint", self.kernels.fingerprint)

    @property
    def costs(self) -> Costs:
        """The constants for estimates of time: measured if possible, else fitted for a Mac and assumed for a card."""
        return self.measurements.costs or (ASSUMED_FOR_A_CARD if self.has_xla else chips.costs_of(self.chip or ""))

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Target {self.name}>"


# Its Keras made the non-legacy optimizers the default, also for a name such as "adam", and compiles their updates
# with XLA wherever it sees a GPU. The next release began to leave out Apple silicon.
XLA_ON_EVERY_GPU = "2.11"


def has_working_non_legacy_optimizers(target: Target) -> bool:
    """Before that release they were experimental, and in it they need XLA."""
    return releases.order(target.tensorflow) > releases.order(XLA_ON_EVERY_GPU)
