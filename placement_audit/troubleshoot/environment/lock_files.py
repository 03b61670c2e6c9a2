"""Read the lock files of Poetry, uv and PDM, a pylock.toml, and lists of installed packages as JSON."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from packaging.utils import canonicalize_name

from placement_audit.targets import wheels
from placement_audit.targets.wheels import TENSORFLOWS, VERSION, Range
from placement_audit.troubleshoot.environment.project_files import in_poetry_extras, items, mapping, text, texts
from placement_audit.troubleshoot.environment.resolution import Declared, Wanted, all_of, in_option

Package = dict[str, Any]

_FOR_APPLE_SILICON = re.compile(r"macosx_\w+(?:arm64|universal2)|-any\.whl|\.tar\.gz")
_UV_OPTION = re.compile(r"'(?:extra|group)-(\d{1,3})-([\w.-]+)'")
_MAX_PATHS = 32  # ways to reach one package; past that, it counts as always installed


def read_toml(document: dict[str, Any]) -> Declared | None:
    listed = document.get("package", document.get("packages"))
    if not isinstance(listed, list):
        return None
    packages = [package for package in map(mapping, listed) if text(package.get("name"))]
    declared = Declared(kind="lock")
    declared.options = frozenset(map(canonicalize_name, texts(document.get("default-groups", "dev"))))
    declared.pythons += map(Range.of, texts(document.get("requires-python")))
    declared.pythons += map(Range.of_poetry, texts(mapping(document, "metadata").get("python-versions")))
    markers = _path_markers(packages)
    has_own = any(_name(package) in TENSORFLOWS and _may_install(package) for package in packages)
    # Poetry's older locks have no markers, and hold every system's packages.
    if has_own and not any(markers.values()) and not any(map(_own_marker, packages)):
        declared.excuse = "this lock does not say which systems each package is for"
    for at, package in enumerate(packages):
        if at not in markers or (has_own and _name(package) in TENSORFLOWS and not _may_install(package)):
            continue
        wanted = Wanted(_name(package), _version(package)).under(_own_marker(package), markers[at])
        if package.get("optional") is True and "extra" not in wanted.marker:
            wanted = wanted.under(in_poetry_extras(wanted.name, mapping(document, "extras")))
        is_located = mapping(package, "source").keys() & {"url", "path", "git"}
        is_own_build = is_located or (_has_wheel(package) and not _in_table(package))
        declared.wanted.append(wanted._replace(role="override") if is_own_build else wanted)
    return declared


def read_installed(document: list[Any]) -> Declared:
    packages = [package for package in map(mapping, document) if text(package.get("name"))]
    return Declared(
        [Wanted(_name(package), _version(package)) for package in packages],
        python=next((_version(package) for package in packages if _name(package) == "python"), None),
        clues=" ".join({text(package.get("platform")) for package in packages}),
    )


def _name(package: Package) -> str:
    return canonicalize_name(text(package.get("name")))


def _version(package: Package) -> str | None:
    version = re.match(VERSION, text(package.get("version")))
    return version[0] if version else None


def _may_install(package: Package) -> bool:
    return _has_wheel(package) or _in_table(package)


def _has_wheel(package: Package) -> bool:
    """Whether the lock itself lists a file for Apple silicon."""
    files = (mapping(file) for key in ("files", "wheels") for file in items(package.get(key)))
    return any(_FOR_APPLE_SILICON.search(text(file.get(key))) for file in files for key in ("file", "url", "name"))


def _in_table(package: Package) -> bool:
    """Whether the table of wheels has this release for Apple silicon."""
    listed = wheels.table().get(_name(package), ())
    return any(each.version == _version(package) and (each.arm64 or each.source) for each in listed)


def _own_marker(package: Package) -> str:
    """Where the lock says that this entry holds: in any of its forks, or of Poetry's groups."""
    given = package.get("resolution-markers") or package.get("markers") or package.get("marker")
    if isinstance(given, dict):
        given = [mapping(given).get(text(group).lower(), "") for group in items(package.get("groups")) or given]
    return _any_of([text(marker) for marker in items(given)])


def _any_of(markers: list[str]) -> str:
    return " or ".join(f"({marker})" for marker in markers) if all(markers) else ""


def _path_markers(packages: list[Package]) -> dict[int, str]:
    """For each package that is reached, the marker under which it is.

    uv puts markers on the edges between packages. Other locks have no such edges, so all their packages are roots.
    """
    by_name: dict[str, list[int]] = defaultdict(list)
    for at, package in enumerate(packages):
        by_name[_name(package)].append(at)

    def ends(edge: Package) -> list[int]:
        return [at for at in by_name.get(_name(edge), ()) if _version(edge) in (None, _version(packages[at]))]

    pointed_at = {at for package in packages for edge in _edges(package, None) for at in ends(edge)}
    pending: list[tuple[int, tuple[str, ...], frozenset[str]]] = [
        (at, (), frozenset()) for at, package in enumerate(packages) if at not in pointed_at or _is_project(package)
    ]
    paths: dict[tuple[int, tuple[str, ...]], list[frozenset[str]]] = defaultdict(list)
    while pending:
        at, extras, conditions = pending.pop()
        known = paths[at, extras]
        if any(earlier <= conditions for earlier in known):
            continue
        conditions = conditions if len(known) < _MAX_PATHS else frozenset()
        known.append(conditions)
        for edge in _edges(packages[at], extras):
            further = (conditions | {_UV_OPTION.sub(_plain_option, text(edge.get("marker")))}) - {""}
            pending += [(end, tuple(texts(edge.get("extra"))), further) for end in ends(edge)]
    reached: dict[int, list[str]] = defaultdict(list)
    for (at, _), known in paths.items():
        reached[at] += [all_of(sorted(conditions)) for conditions in known]
    return {at: _any_of(markers) for at, markers in reached.items()}


def _is_project(package: Package) -> bool:
    return bool(mapping(package, "source").keys() & {"editable", "virtual"})


def _plain_option(found: re.Match[str]) -> str:
    """uv spells a conflicting extra as "extra-7-example-mac", with the length of the project's name."""
    return f"'{found[2][int(found[1]) + 1 :]}'"


def _edges(package: Package, extras: tuple[str, ...] | None) -> list[Package]:
    """Its dependencies with those of these extras, where None stands for all; and a project's own extras and groups."""
    optional = mapping(package, "optional-dependencies")
    lists = [("", package.get("dependencies"))]
    lists += [("", edges) for extra, edges in optional.items() if extras is None or extra in extras]
    if _is_project(package):
        lists += [(in_option(name), edges) for name, edges in (optional | mapping(package, "dev-dependencies")).items()]
    return [
        mapping(edge) | {"marker": all_of([text(mapping(edge).get("marker")), marker])}
        for marker, edges in lists
        if isinstance(edges, list)
        for edge in edges
    ]
