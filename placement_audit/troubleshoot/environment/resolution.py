"""Work out what an installer would make of a project's requirements on an Apple silicon Mac."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from placement_audit.support.iterables import unique
from placement_audit.targets import releases, wheels
from placement_audit.targets.wheels import PLUGIN, TENSORFLOWS, TENSORFLOWS_AND_PLUGIN, VERSION, Need, Range, Request
from placement_audit.troubleshoot.environment.installed import PACKAGES, Setup

# An extra or a group, as the markers of requirements and of pylock.toml name it.
_OPTION = re.compile(
    r"""extra *(?P<operator>[=!]=) *["'](?P<extra>[\w.-]+)["']"""
    r"""|["'](?P<member>[\w.-]+)["'] *(?P<negated>not +)?in +(?:extras|dependency_groups)"""
)
Purpose = Literal["need", "constraint", "override", "preference"]


def in_option(name: str) -> str:
    """The marker for what only this extra or group installs."""
    return f"extra == '{canonicalize_name(name)}'"


def all_of(markers: Iterable[str]) -> str:
    return " and ".join(f"({marker})" for marker in markers if marker)


class Wanted(NamedTuple):
    """One mention of a package."""

    name: str  # normalised
    version: str | None = None  # installed, or pinned
    allowed: Range | None = None  # None where it is installed or locked, or comes from a URL or a folder
    marker: str = ""
    python: Range | None = None  # Poetry's way to write a marker on the Python
    role: Purpose = "need"

    @classmethod
    def within(cls, name: str, allowed: Range, marker: str = "") -> Wanted:
        return cls(canonicalize_name(name), allowed.pin, allowed, marker)

    @classmethod
    def at(cls, name: str, url: str, marker: str = "") -> Wanted:
        wheel = re.search(rf"-({VERSION})[^/]{{0,100}}\.whl", url)
        return cls(canonicalize_name(name), wheel[1] if wheel else None, None, marker, role="override")

    def under(self, *markers: str) -> Wanted:
        return self._replace(marker=all_of([self.marker, *markers]))

    @property
    def need(self) -> Need:
        return Need(self.name, self.allowed or (Range.at(self.version) if self.version else Range()))

    @property
    def options(self) -> list[str]:
        """The extras and groups that its marker names."""
        return [canonicalize_name(found["extra"] or found["member"]) for found in _OPTION.finditer(self.marker)]

    def applies(self, python: str, options: Set[str]) -> bool | None:
        """Whether it is installed on an Apple silicon Mac. Returns None if its marker is invalid."""

        def decided(found: re.Match[str]) -> str:
            is_chosen = canonicalize_name(found["extra"] or found["member"]) in options
            is_negated = found["operator"] == "!=" or bool(found["negated"])
            return f"os_name {'!=' if is_chosen == is_negated else '=='} 'posix'"

        if self.python is not None and python not in self.python:
            return False
        try:
            return not self.marker or Marker(_OPTION.sub(decided, self.marker)).evaluate(wheels.mac_markers(python))
        except (KeyError, ValueError, RecursionError):
            return None


Kind = Literal[
    "project",  # all that an installer is asked for
    "lines",  # requirements, which may be only a few lines of a longer list
    "lock",  # all that gets installed
    "listing",  # what is installed, or prose
]


@dataclass
class Declared:
    wanted: list[Wanted] = field(default_factory=list)
    kind: Kind = "listing"
    python: str | None = None  # one release
    pythons: list[Range] = field(default_factory=list)  # or the ranges that it must lie in
    macos: str | None = None
    clues: str = ""  # text that may show a Mac or its processor, beside the packages' names
    options: frozenset[str] = frozenset()  # the extras and groups that are installed
    excuse: str = ""  # why a package that has no wheel in the table may be no obstacle
    unread: list[str] = field(default_factory=list)  # included files, which may narrow its ranges
    is_locked_later: bool = False  # its installer reads one wheel's requirements for every system
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # each rules out "clean"


_MAC_SIGNS = re.compile(
    r"tensorflow[-_](?:macos|metal|deps)|appnope|macOS|macosx_|osx-(?:arm)?64|(?<!:)/Users/|== *[\"'](?i:darwin)"
)
_INTEL_SIGNS = re.compile(r"macosx_\d\d_\d{1,2}_x86_64|osx-64")
_PYTHONS = [f"3.{number}" for number in range(6, 21)]
_FOR_OTHER_SYSTEMS = ("tensorflow-cpu", "tensorflow-gpu", "tensorflow-intel")
_MAX_INSTALLS = 8


def installs(declared: Declared) -> list[Declared]:
    """The project as a Mac would install it: once for each extra or group that names the plugin, if it takes one."""
    elsewhere = {option for each in declared.wanted if each.name in _FOR_OTHER_SYSTEMS for option in each.options}
    base = declared.options - {option for option in elsewhere if _brings(declared, _FOR_OTHER_SYSTEMS, {option})}
    found = []
    for with_plugin in _completed(declared, base, (PLUGIN,)) or [base]:
        for options in _completed(declared, with_plugin, TENSORFLOWS[:2])[:1] or [with_plugin]:
            added = " and ".join(f'"{option}"' for option in sorted(options - declared.options))
            note = [f"Judged with the extra or group {added}, which a Mac needs."] if added else []
            found.append(replace(declared, options=options, notes=[*note, *declared.notes]))
    return found[:_MAX_INSTALLS]


def _completed(declared: Declared, options: frozenset[str], names: Sequence[str]) -> list[frozenset[str]]:
    """Each way to have one of these packages: the options as they are, or else with one more."""
    if _brings(declared, names, options):
        return [options]
    naming = unique(option for each in declared.wanted if each.name in names for option in each.options)
    return [options | {one} for one in naming[: 4 * _MAX_INSTALLS] if _brings(declared, names, options | {one})]


def _brings(declared: Declared, names: Sequence[str], options: Set[str]) -> bool:
    mentions = {each for each in declared.wanted if each.name in names and each.role != "constraint"}
    return any(each.applies(python, options) for each in mentions for python in releases.WHEEL_PYTHONS)


def setups(declared: Declared) -> list[Setup]:
    """One set-up for each Python that the text allows, oldest first; a single one where it names one, or none."""
    if declared.python or not declared.pythons:
        return [_setup(declared, declared.python)]
    first, *others = declared.pythons
    patches = ([patch for patch in first.patches(line) if all(patch in each for each in others)] for line in _PYTHONS)
    if allowed := [found[0] for found in patches if found]:
        return [_setup(declared, python) for python in allowed]
    problem = f"No Python that this library knows satisfies {' and '.join(map(str, declared.pythons))}."
    return [_setup(replace(declared, problems=[*declared.problems, problem]), None)]


def _setup(declared: Declared, python: str | None) -> Setup:
    relevant = (each for each in dict.fromkeys(declared.wanted) if each.name in PACKAGES or _MAC_SIGNS.match(each.name))
    applies = {each: each.applies(python or releases.PLUGINS[-1].pythons[-1], declared.options) for each in relevant}
    wanted, notes = [each for each in declared.wanted if applies.get(each)], list(declared.notes)
    markers = [each.marker for each in wanted if declared.kind != "lock"]
    clues = " ".join([declared.clues, *markers, *(each.name for each in wanted if each.role != "constraint")])
    wanted = [each for each in wanted if each.name in PACKAGES]
    if declared.kind in ("lines", "listing"):
        wanted = _last_pins(wanted, notes)
    doubts = [*(f"{name} is included, and was not read." for name in declared.unread), *declared.problems]
    for name in sorted({each.name for each in applies if applies[each] is None}):
        doubts.append(f"A marker on {name} is invalid, so that entry was left out.")
    pins_last = sorted(wanted, key=lambda each: bool(each.version))
    is_written = declared.kind in ("project", "lines")
    setup = Setup(
        {each.name: _by_itself(each) for each in pins_last if each.role != "constraint"},
        python=python,
        system="Darwin" if _MAC_SIGNS.search(clues) else None,
        machine="x86_64" if _INTEL_SIGNS.search(clues) and "arm64" not in clues else None,
        macos=declared.macos,
        asked={each.name: each.need.allowed for each in wanted if each.role == "need"} if is_written else None,
        is_complete=declared.kind == "lock",
        excuse=declared.excuse,
        assumptions=notes,
        doubts=doubts,
    )
    if declared.kind == "listing" and all(each.version or not each.allowed for each in wanted):
        _judge_numpy(setup, declared, None)
    elif declared.unread and not all(each.version for each in wanted if each.name in TENSORFLOWS_AND_PLUGIN):
        setup.packages = {each.name: each.version for each in wanted}
    else:
        setup = _resolved(setup, declared, wanted)
    return setup


def _last_pins(wanted: list[Wanted], notes: list[str]) -> list[Wanted]:
    """A paste may hold several lists, of which the last is the likeliest to be true now."""
    last = {each.name: each for each in wanted if each.version}
    for name in last:
        versions = unique(each.version for each in wanted if each.name == name)
        if len(versions) > 1:
            notes.append(f"The text has {name} {' and '.join(versions[-5:])}; the last was taken.")
    return [each for each in dict.fromkeys(wanted) if last.get(each.name, each) == each]


def _by_itself(wanted: Wanted) -> str | None:
    """A package's pin or, for TensorFlow and the plugin, the newest release in its range."""
    if wanted.version or not wanted.allowed or wanted.name not in wheels.table().keys() & TENSORFLOWS_AND_PLUGIN:
        return wanted.version
    return next((each.version for each in wheels.matching(wanted.need) if each.is_listed), None)


def _resolved(setup: Setup, declared: Declared, wanted: Sequence[Wanted]) -> Setup:
    overridden = {each.name for each in wanted if each.role == "override"}
    needs = [each for each in wanted if each.role == "need" and each.name not in overridden]
    needs += [each for each in wanted if each.role == "override" and each.allowed]
    request = Request(
        unique(each.need for each in needs if each.name in wheels.table()),
        tuple(each.need for each in wanted if each.role == "constraint"),
        frozenset(wheels.table() if declared.kind == "lock" else overridden),
        {each.name: each.need.allowed for each in wanted if each.role == "preference"},
    )
    if not (solved := setup.mac.solve(request)):
        # What is installed may have come from conda, or by force.
        return setup if declared.kind == "listing" else replace(setup, refused=request)
    python, by_pip = solved
    by_uv = wheels.solve(request, python, setup.macos, in_order=True) or by_pip
    setup.is_complete = declared.kind != "listing" and not overridden
    first, other = (_installed(setup, declared, wanted, solution) for solution in (by_pip, by_uv))
    return replace(first, by_uv=other if other.packages != first.packages else None)


def _installed(setup: Setup, declared: Declared, wanted: Sequence[Wanted], solution: wheels.Solution) -> Setup:
    exact = {each.name for each in wanted if each.version and each.need.allowed.is_exact}
    picked = {name: each.version for name, each in solution.items() if name in setup.packages or name in TENSORFLOWS}
    chosen = [f"{name} {picked[name]}" for name in TENSORFLOWS_AND_PLUGIN if name in picked and name not in exact]
    notes = [f"Where the text has not pinned a release, an installer picks {', '.join(chosen)}."] if chosen else []
    untested = [each for name, each in solution.items() if not each.is_listed and wheels.is_companion(name)]
    doubts = [f"{each} is unknown to this release of placement-audit." for each in untested]
    tensorflow = solution.get("tensorflow")
    is_brought = "tensorflow-macos" in solution and "tensorflow-macos" not in setup.packages
    if tensorflow and tensorflow.is_empty and is_brought and declared.kind == "project":
        (doubts if declared.is_locked_later else notes).append(
            f"The Mac wheel of {tensorflow} is empty, and asks for tensorflow-macos. pip follows that; Poetry and "
            f"`uv lock` may read another system's wheel and omit it, so add tensorflow-macos=={tensorflow.version}."
        )
    setup = replace(
        setup, packages=setup.packages | picked, assumptions=setup.assumptions + notes, doubts=setup.doubts + doubts
    )
    _judge_numpy(setup, declared, solution["numpy"].version if "numpy" in solution else None)
    return setup


def _judge_numpy(setup: Setup, declared: Declared, picked: str | None) -> None:
    """Add the NumPy that an installer picks, where TensorFlow's Mac wheel fails to hold it back."""
    is_open = setup.is_mac and releases.leaves_numpy_open(setup.tensorflow or "")
    is_pinned = any(each.name == "numpy" and each.version for each in declared.wanted)
    if not is_open or is_pinned or (picked and releases.order(picked) < (2,)):
        return
    wheel = f"The Mac wheel of TensorFlow {setup.tensorflow}"
    fact = f"{wheel} sets no upper bound on NumPy, and does not import with NumPy 2"
    capped = (each.need for each in declared.wanted if each.name not in PACKAGES and "99999" not in each.need.allowed)
    may_be_partial = declared.unread or not (declared.kind == "project" or "numpy" in setup.packages)
    setup.packages["numpy"] = None
    if not picked or may_be_partial:
        setup.assumptions.append(f'{fact}: install "numpy<2" with it.')
    elif held := next(capped, None):
        setup.doubts.append(f'{fact}, which pip installs unless a package such as {held} holds it back. Add "numpy<2".')
    else:
        setup.packages["numpy"] = picked
        setup.assumptions.append(f"{fact}, which pip installs unless another package holds it back.")
