"""What is published of TensorFlow and the packages tied to it, and which releases an installer picks on a Mac.

`tools.wheel_table` writes the table from the packages' own metadata.
"""

from __future__ import annotations

import csv
import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import VERSION_PATTERN, Version

from placement_audit.targets.releases import WHEEL_PYTHONS, WHEEL_TABLE, minor, order

VERSION = r"\d{1,4}(?:\.\d{1,4}){1,3}(?:\.?(?:a|b|rc|dev|post)\d{1,12})?"
_VERSION = re.compile(VERSION_PATTERN, re.VERBOSE | re.IGNORECASE)
_POETRY_CLAUSE = re.compile(r"(\^|~=?|[<>]=?|!=|={1,3}|) *v?([\d*][^\s,]*)")
PLUGIN = "tensorflow-metal"
# The packages that each put TensorFlow's files in place, the likeliest to be the one that counts first.
TENSORFLOWS = (
    "tensorflow",
    "tensorflow-macos",
    "tensorflow-cpu",
    "tensorflow-gpu",
    "tensorflow-intel",
    "tf-nightly",
    "tf-nightly-macos",
)
TENSORFLOWS_AND_PLUGIN = (*TENSORFLOWS, PLUGIN)


@dataclass(frozen=True)
class Range:
    """The versions that at least one of the alternatives allows."""

    alternatives: tuple[SpecifierSet, ...] = (SpecifierSet(),)

    @classmethod
    def of(cls, *alternatives: str) -> Range:
        """Raises `InvalidSpecifier` for one that is not of PEP 440."""
        return cls(tuple(map(SpecifierSet, alternatives)))

    @classmethod
    def of_poetry(cls, constraint: str) -> Range:
        """Read a constraint such as "^2.18", "~2.18.1", "2.18.*" or ">=2.16 <2.20 || 2.14.1"."""
        if _POETRY_CLAUSE.sub("", constraint).strip(" ,|"):
            raise ValueError(f'"{constraint[:80]}" is no version constraint')
        alternatives = (_POETRY_CLAUSE.findall(part) for part in re.split(r"\|\|?", constraint))
        return cls.of(*(",".join(filter(None, (_pep_440(*each) for each in clauses))) for clauses in alternatives))

    @classmethod
    def at(cls, version: str) -> Range:
        """One release or, for "2.18", its line."""
        return cls.of(f"=={version}.*" if re.fullmatch(r"\d+(\.\d+)?", version) else f"=={version}")

    def __contains__(self, version: str) -> bool:
        return any(each.contains(_parsed(version), prereleases=True) for each in self.alternatives)

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:  # the search looks ranges up all the time, and packaging's own hash is slow
        return hash(self.alternatives)

    def __str__(self) -> str:
        return " or ".join(str(each) or "any" for each in self.alternatives)

    @property
    def pin(self) -> str | None:
        """The one version, or the one line of patches such as "2.18", that it allows."""
        pinned = re.fullmatch(rf"===?({VERSION})(?:(\.\*)|\+[\w.]+)?", str(self))
        if pinned and not pinned[2] and re.fullmatch(r"\d+\.\d+", pinned[1]):
            return f"{pinned[1]}.0"
        return pinned[1] if pinned else None

    @property
    def is_exact(self) -> bool:
        return self.pin is not None and "*" not in str(self)

    def patches(self, minor: str) -> list[str]:
        """The patch releases of "major.minor" that it allows."""
        return [version for patch in range(30) if (version := f"{minor}.{patch}") in self]


def _pep_440(operator: str, version: str) -> str:
    numbers = order(version)
    if version == "*":
        return ""
    if operator not in ("^", "~") or not numbers:
        return f"{'==' if operator in ('', '=') else operator}{version}"
    first_nonzero = next((at for at, number in enumerate(numbers) if number), len(numbers) - 1)
    raised = first_nonzero if operator == "^" else min(1, len(numbers) - 1)
    upper = ".".join(map(str, (*numbers[:raised], numbers[raised] + 1)))
    return f">={version.removesuffix('.*')},<{upper}"


_parsed = functools.lru_cache(maxsize=4096)(Version)


class Need(NamedTuple):
    name: str  # normalised
    allowed: Range = Range()

    @classmethod
    def parse(cls, line: str) -> Need:
        found = _requirement(line)
        return cls(canonicalize_name(found.name), Range((found.specifier,)))

    def __str__(self) -> str:
        return self.name if self.allowed == Range() else f"{self.name}{self.allowed}"


_requirement = functools.lru_cache(maxsize=4096)(Requirement)


def mac_markers(python: str) -> dict[str, str]:
    """The values of environment markers on an Apple silicon Mac."""
    full = python if python.count(".") > 1 else f"{python}.0"
    return {
        **{"sys_platform": "darwin", "platform_system": "Darwin", "platform_machine": "arm64", "os_name": "posix"},
        **{"implementation_name": "cpython", "platform_python_implementation": "CPython", "platform_release": "24.0.0"},
        **{"python_version": minor(python), "python_full_version": full, "implementation_version": full, "extra": ""},
    }


class Published(NamedTuple):
    """One release. `arm64`, `x86_64` and `source` hold the Pythons that have a Mac wheel, or that its sdist accepts."""

    name: str
    version: str
    arm64: tuple[str, ...] = WHEEL_PYTHONS
    x86_64: tuple[str, ...] = WHEEL_PYTHONS
    source: tuple[str, ...] = ()
    macos: int = 0  # the oldest that an arm64 wheel installs on
    is_empty: bool = False  # its arm64 wheel holds no code
    is_yanked: bool = False
    requires: tuple[str, ...] = ()  # of the table's packages
    is_listed: bool = True  # False where it is taken on trust, being outside the table

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    def installs_on(self, python: str, macos: str | None = None) -> bool:
        has_wheel = minor(python) in self.arm64 and (macos is None or order(macos)[0] >= self.macos)
        return has_wheel or minor(python) in self.source

    def needs(self, python: str) -> list[Need]:
        return [need for line in self.requires if (need := _need_on(line, minor(python)))]


@functools.cache
def _need_on(line: str, python: str) -> Need | None:
    marker = _requirement(line).marker
    return Need.parse(line) if marker is None or marker.evaluate(mac_markers(python)) else None


@functools.cache
def table() -> Mapping[str, tuple[Published, ...]]:
    """Each package's final releases, newest first. A package comes before those that it requires."""
    found: dict[str, list[Published]] = {}
    _, *rows = csv.reader(WHEEL_TABLE.read_text(encoding="utf-8").splitlines(), delimiter="|")
    for name, version, arm64, x86_64, source, macos, marks, requires in rows:
        buildable = "" if name.startswith("tensorflow") else source  # these need Bazel, which no installer brings
        pythons = _pythons(arm64), _pythons(x86_64), _pythons(buildable)
        needed = tuple(filter(None, requires.split(" & ")))
        release = Published(name, version, *pythons, int(macos), "empty" in marks, "yanked" in marks, needed)
        found.setdefault(name, []).append(release)
    return {name: tuple(reversed(each)) for name, each in found.items()}


def _pythons(listed: str) -> tuple[str, ...]:
    first, is_span, last = listed.partition("-")
    return WHEEL_PYTHONS[WHEEL_PYTHONS.index(first) : WHEEL_PYTHONS.index(last) + 1] if is_span else (*listed.split(),)


@functools.cache
def tensorflow_pythons(line: str) -> tuple[str, ...]:
    """The Pythons for which a line of TensorFlow, such as "2.18", has an arm64 wheel. All, for an unknown line."""
    found = [each for name in TENSORFLOWS[:2] for each in table()[name] if minor(each.version) == line]
    return tuple(python for python in WHEEL_PYTHONS if any(python in each.arm64 for each in found)) or WHEEL_PYTHONS


def is_companion(name: str) -> bool:
    """Whether the package's releases go with TensorFlow's, and installing TensorFlow does not bring them."""
    return name in table() and list(table()).index(name) < list(table()).index("tensorflow-macos")


@functools.lru_cache(maxsize=4096)
def matching(need: Need) -> tuple[Published, ...]:
    """The releases that meet a need, newest first, whatever they install on."""
    found = (each for each in table()[need.name] if each.version in need.allowed)
    return tuple(each for each in found if need.allowed.is_exact or not each.is_yanked) or _unlisted(need)


def _unlisted(need: Need) -> tuple[Published, ...]:
    """A release that may exist although the table lacks it: a pre-release, or one that is too new or too old."""
    listed = table()[need.name]
    named = [clause.version.removesuffix(".*") for each in need.allowed.alternatives for clause in each]
    open_lines = list(dict.fromkeys(minor(each.version) for each in listed))[:3]  # these may still get patches
    for version in filter(
        _VERSION.fullmatch, [*named, "0.0.1", *(f"{order(each)[0]}.999" for each in named if order(each))]
    ):
        if version not in need.allowed:
            continue
        if final := next((each for each in listed if each.version == _parsed(version).base_version), None):
            return () if final.version == version else (final._replace(version=version),)
        sibling = next((each for each in listed if minor(each.version) == minor(version)), None)
        if sibling and minor(version) in open_lines and order(version) > order(sibling.version):
            return (sibling._replace(version=version, is_listed=False),)
        if order(version) > order(listed[0].version):
            return (Published(need.name, version, is_listed=False),)
        if order(version) < order(listed[-1].version):
            arm64 = () if need.name.startswith("tensorflow") else WHEEL_PYTHONS
            return (Published(need.name, version, arm64, is_listed=False),)
    return ()


@dataclass(frozen=True)
class Request:
    """What an installer is asked for. Packages outside the table are passed over."""

    needs: tuple[Need, ...]
    constraints: tuple[Need, ...] = ()  # these hold only for a package that something else asks for
    overridden: frozenset[str] = frozenset()  # what packages require of these does not count
    preferred: Mapping[str, Range] = field(default_factory=dict)  # tried first, as what is installed already is


Solution = dict[str, Published]
_Choices = dict[str, tuple[Published, ...]]
_PATIENCE = 5  # uv puts a package last once the release that it chose has ruled out this many of other packages


def solve(request: Request, python: str, macos: str | None = None, *, in_order: bool = False) -> Solution | None:
    """The releases that get installed on Apple silicon. Returns None if no set of them meets the request.

    Where there is a choice, pip takes the newest of a package and fits those that it requires to it. uv takes the
    newest of each package in the order in which they are written, which `in_order` follows.
    """
    search = _Solver(request, python, macos)
    choices = search.narrowed({}, request.needs)
    solution = None if choices is None else search.dependents_first(choices, {})
    return search.in_order(choices) if choices is not None and solution is not None and in_order else solution


class _Solver:
    """Backtracking, in which each choice at once narrows the releases that are left for the other packages."""

    def __init__(self, request: Request, python: str, macos: str | None) -> None:
        self._request, self._python, self._macos = request, python, macos

    def narrowed(self, choices: _Choices, needs: Iterable[Need]) -> _Choices | None:
        choices = dict(choices)
        for need in (need for need in needs if need.name in table()):
            left = choices.get(need.name) or self._first_choices(need)
            listed, allowed = _versions(Need(need.name)), _versions(need)
            choices[need.name] = tuple(
                each for each in left if each.version in (allowed if each.version in listed else need.allowed)
            )
            if not choices[need.name]:
                return None
        return choices

    def _first_choices(self, need: Need) -> tuple[Published, ...]:
        limits = (each for each in (need, *self._request.needs, *self._request.constraints) if each.name == need.name)
        return _installable(tuple(limits), self._request.preferred.get(need.name), self._python, self._macos)

    def _taking(self, release: Published, choices: _Choices) -> _Choices | None:
        needs = (need for need in release.needs(self._python) if need.name not in self._request.overridden)
        return self.narrowed({**choices, release.name: (release,)}, needs)

    def dependents_first(self, choices: _Choices, chosen: Solution) -> Solution | None:
        undecided = [name for name in table() if name in choices and name not in chosen]
        if not undecided:
            return chosen
        name = min(undecided, key=lambda name: len(choices[name]) > 1)
        failed = set()
        for release in choices[name]:
            # Nothing that is left can require a companion, so its releases fail alike if they require alike.
            if release.requires not in failed and (rest := self._taking(release, choices)) is not None:
                if (solution := self.dependents_first(rest, {**chosen, name: release})) is not None:
                    return solution
                failed |= {release.requires} if is_companion(name) else set()
        return None

    def in_order(self, start: _Choices, postponed: tuple[str, ...] = ()) -> Solution:
        """Give each package in turn its newest release with which the rest can be solved, as there must be one."""
        choices, chosen, clashes = start, Solution(), Counter[str]()
        while undecided := [name for name in choices if name not in chosen]:
            name = min(undecided, key=lambda name: (len(choices[name]) > 1, name in postponed))
            for release in choices[name]:
                rest = self._taking(release, choices)
                if rest is not None and self.dependents_first(rest, {**chosen, name: release}) is not None:
                    choices, chosen[name] = rest, release
                    break
                needs = (need for need in release.needs(self._python) if need.name in chosen)
                clashes.update(need.name for need in needs if chosen[need.name].version not in need.allowed)
                for culprit, count in clashes.items():
                    if count >= _PATIENCE and culprit not in postponed and self._can_be_postponed(culprit):
                        return self.in_order(start, (*postponed, culprit))
        return chosen

    def _can_be_postponed(self, name: str) -> bool:
        """uv has one chance to, which it spends in vain on newer releases that need a later Python."""
        asked = next((need for need in self._request.needs if need.name == name), Need(name))
        return len(list(takewhile(lambda each: not each.installs_on(self._python), matching(asked)))) < _PATIENCE


@functools.lru_cache(maxsize=4096)
def _versions(need: Need) -> frozenset[str]:
    return frozenset(each.version for each in table()[need.name] if each.version in need.allowed)


@functools.lru_cache(maxsize=4096)
def _installable(
    limits: tuple[Need, ...], preferred: Range | None, python: str, macos: str | None
) -> tuple[Published, ...]:
    """One package's releases within all these limits, in the order in which to try them."""
    found = (each for each in min(map(matching, limits), key=len) if each.installs_on(python, macos))
    allowed = [each for each in found if all(each.version in limit.allowed for limit in limits)]
    return tuple(sorted(allowed, key=lambda each: each.version not in preferred) if preferred else allowed)
