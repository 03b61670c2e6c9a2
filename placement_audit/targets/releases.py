"""Which releases of Apple's plugin go with which TensorFlow, Python and macOS.

Pythons and macOS repeat the table of wheels, and a test compares the two. The plugin declares no bound on TensorFlow:
up to 1.0 the pairs are those of the table in its own description, and after that those that users report to load.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple


class PluginRelease(NamedTuple):
    """A release of tensorflow-metal. The tuples hold "major.minor", oldest first."""

    version: str
    tensorflows: tuple[str, ...]
    pythons: tuple[str, ...]
    macos: str  # the oldest that its wheel installs on


def _span(major: int, first: int, last: int) -> tuple[str, ...]:
    return tuple(f"{major}.{minor}" for minor in range(first, last + 1))


PLUGINS = (
    PluginRelease("0.1.1", ("2.5",), _span(3, 8, 9), "11.0"),
    PluginRelease("0.1.2", ("2.5",), _span(3, 8, 9), "11.0"),
    PluginRelease("0.2.0", ("2.6",), _span(3, 8, 9), "11.0"),
    PluginRelease("0.3.0", ("2.7",), _span(3, 8, 9), "11.0"),
    PluginRelease("0.4.0", ("2.8",), _span(3, 8, 9), "11.0"),
    PluginRelease("0.5.0", ("2.9",), _span(3, 8, 10), "11.0"),
    PluginRelease("0.5.1", ("2.9",), _span(3, 8, 10), "12.0"),
    PluginRelease("0.6.0", ("2.10",), _span(3, 8, 10), "12.0"),
    PluginRelease("0.7.0", ("2.11",), _span(3, 8, 10), "12.0"),
    PluginRelease("0.7.1", ("2.11",), _span(3, 8, 10), "12.0"),
    PluginRelease("0.8.0", ("2.12",), _span(3, 8, 11), "12.0"),
    PluginRelease("1.0.0", ("2.13",), _span(3, 8, 11), "12.0"),
    PluginRelease("1.0.1", ("2.13",), _span(3, 8, 11), "12.0"),
    PluginRelease("1.1.0", _span(2, 13, 17), _span(3, 9, 11), "12.0"),
    PluginRelease("1.2.0", _span(2, 16, 19), _span(3, 9, 12), "12.0"),
)
"""Oldest first."""

Pair = tuple[str, str]  # a plugin, and a TensorFlow that it supports
PAIRS = [(release.version, tensorflow) for release in PLUGINS for tensorflow in release.tensorflows]

WHEEL_TABLE = Path(__file__).with_name("data") / "wheels.csv"
WHEEL_PYTHONS = _span(3, 8, 15)
"""The Pythons that the table of wheels covers. None before 3.8 runs on Apple silicon."""

CUDA_TENSORFLOWS = _span(2, 13, 22)
"""The TensorFlow releases that have a `cuda` table."""

FAULTY_COPIES = "2.17"
"""The TensorFlow that cannot make one kind of copy on a plugin's GPU. Which graphs need that copy is not modelled."""

SOUND_PAIRS = [(plugin, tensorflow) for plugin, tensorflow in PAIRS if tensorflow != FAULTY_COPIES]

FAULTY_COPIES_NOTE = (
    f'With any GPU plugin, TensorFlow {FAULTY_COPIES} raises "stream cannot wait for itself" in some loops and '
    "branches that use both devices; 2.16 and 2.18 do not."
)

FIRST_MACOS_WITH_BFLOAT16 = "14"
"""Metal's graph library has had the type since then. The plugin registers its bfloat16 kernels on any macOS."""

LAST_X86_TENSORFLOW = (2, 12)
"""The last `tensorflow-macos` with a wheel for Intel Macs. Up to it, each pair has such wheels."""

# From this plugin on: the first and last TensorFlow that export every symbol that it needs.
_LINKS_WITH = {"1.2": ("2.12", "2.19"), "0.8": ("2.12", "2.17"), "0.7": ("2.11", "2.17"), "0": ("2.5", "2.10")}

FIRST_ARM_TENSORFLOW = (2, 13)
"""Before it, the package for Apple silicon is `tensorflow-macos`."""


def plugin(version: str) -> PluginRelease | None:
    """The release with exactly this version."""
    return next((release for release in PLUGINS if release.version == version), None)


def plugins_for(tensorflow: str) -> tuple[PluginRelease, ...]:
    """The releases that work with a TensorFlow ("2.18" or "2.18.1"), oldest first."""
    return tuple(release for release in PLUGINS if minor(tensorflow) in release.tensorflows)


def leaves_numpy_open(tensorflow: str) -> bool:
    """Whether a TensorFlow needs NumPy 1, and its Mac wheel does not say so. "2.14" stands for its last patch."""
    return minor(tensorflow) in _span(2, 7, 11) or order(tensorflow) == (2, 14, 0)


def requirements(plugin_version: str, tensorflow: str) -> tuple[str, ...]:
    """What pip needs for a pair. The TensorFlow is given in full, or as "2.18" for its last patch."""
    package = "tensorflow" if order(tensorflow) >= FIRST_ARM_TENSORFLOW else "tensorflow-macos"
    is_release = tensorflow.count(".") == 2 and tensorflow.replace(".", "").isdigit()
    version = tensorflow if is_release else f"{minor(tensorflow)}.*"
    numpy = ("numpy<2",) if leaves_numpy_open(tensorflow) else ()
    return f"{package}=={version}", f"tensorflow-metal=={plugin_version}", *numpy


def pip_install(*wanted: str) -> str:
    return "python -m pip install " + " ".join(f'"{requirement}"' for requirement in wanted)


def lacks_symbols(plugin_version: str, tensorflow: str) -> bool:
    """Whether the plugin needs a symbol that this TensorFlow does not export, so that the import fails.

    Up to TensorFlow 2.15 this comes from the symbol tables of the arm64 wheels; after that, from public reports.
    """
    first, last = next(span for since, span in _LINKS_WITH.items() if order(plugin_version) >= order(since))
    return not order(first) <= order(minor(tensorflow)) <= order(last)


def minor(version: str) -> str:
    """Cut a version down to "major.minor"."""
    return ".".join(map(str, order(version)[:2]))


def order(version: str) -> tuple[int, ...]:
    """A version's leading numbers, to sort by."""
    found = re.match(r"\d{1,9}(?:\.\d{1,9})*", version)
    return tuple(map(int, found[0].split("."))) if found else ()
