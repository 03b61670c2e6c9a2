"""The worker that runs the probes, what it knows of its machine, and messages that name nobody."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import getpass
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from placement_audit.compat.lazy import tf
from placement_audit.measure.worker import Failure, Worker
from placement_audit.targets import Target, live
from placement_audit.targets.defects.fixes import SWITCH
from placement_audit.targets.measurements import Agreement, Machine

# At least two names, so that a device's "/device:GPU:0" is none. A folder's name may hold single spaces.
_PATH = re.compile(r"""(?<![\w/])~?(?:/[^\s/:'"()]+(?: [^\s/:'"()]+)*)+/(?P<file>[^\s/:'"()]*)""")

MAX_DEATHS_IN_A_ROW = 5


def probe_worker(timeout: float) -> Worker:
    """Only the worker imports TensorFlow."""
    # The probes measure the plugin as it is, also for a user who has already turned off its pass.
    environment = {name: value for name, value in os.environ.items() if name != SWITCH}
    return Worker(_prepare, {**environment, "TF_CPP_MIN_LOG_LEVEL": "2"}, timeout)


def _prepare() -> None:
    """Do the slow imports now, so that they do not count against a probe's time."""
    from placement_audit.compat.tensorflow import tf

    tf.config.experimental.enable_tensor_float_32_execution(False)  # on CUDA, it rounds as float16 does
    tf.config.list_logical_devices()
    with contextlib.suppress(ImportError, AttributeError):  # the probes that need Keras will say that it is missing
        tf.keras.layers  # noqa: B018 (Keras is loaded on first use)


@functools.cache
def this_machine() -> Target:
    """In the child, whose devices and kernels do not change."""
    return live.read()


def gpu_device() -> str:
    """In the child."""
    return f"/device:{this_machine().device_type}:0"


@contextlib.contextmanager
def grappler_options(options: Mapping[str, bool]) -> Iterator[None]:
    """In the child, which goes on to other probes."""
    before = tf.config.optimizer.get_experimental_options()
    tf.config.optimizer.set_experimental_options(dict(options))
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({name: before.get(name) for name in options})


def describe() -> tuple[Target, Machine]:
    """In the child: its devices and kernels, and its chip and versions."""
    target = this_machine()
    keras = "tf-keras" if os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true") else "keras"
    return target, dataclasses.replace(
        live.machine(),
        gpu=_gpu_name(target.device_type),
        python=platform.python_version(),
        keras=live.installed_version(keras) or live.installed_version("keras") or "",
    )


def _gpu_name(device_type: str) -> str:
    for device in tf.config.get_visible_devices(device_type):
        with contextlib.suppress(tf.errors.OpError):  # TensorFlow 2.22 raises for a plugin's device
            return str(tf.config.experimental.get_device_details(device).get("device_name", ""))
    return ""


def anonymous(said: str | Failure) -> str:
    """An error's message, with each path cut to its last name, and without the names of the user and the computer."""
    message = _PATH.sub(r"\g<file>", str(said))
    names = {platform.node(), platform.node().partition(".")[0]}
    with contextlib.suppress(KeyError, OSError, RuntimeError):  # a user with no entry in the password file
        names |= {getpass.getuser(), Path.home().name}
    for name in sorted(filter(None, names), key=len, reverse=True):
        message = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "…", message)
    return message


@dataclasses.dataclass
class Series:
    """Comparisons of one kind. It gives up after several deaths in a row, since each costs a new process."""

    worker: Worker
    deaths: int = 0

    def compare(self, probe: Callable[..., tuple[Agreement, str]], *arguments: object) -> tuple[Agreement, str]:
        """What the probe returns in the child, or else how it ended."""
        if self.deaths >= MAX_DEATHS_IN_A_ROW:
            return "untried", f"left out after {MAX_DEATHS_IN_A_ROW} in a row had aborted or hung"
        try:
            outcome, detail = self.worker.run(probe, *arguments)
        except Failure as failure:
            outcome, detail = "hangs" if failure.timed_out else "aborts" if failure.died else "untried", str(failure)
        self.deaths = self.deaths + 1 if outcome in ("hangs", "aborts") else 0
        return outcome, anonymous(detail)
