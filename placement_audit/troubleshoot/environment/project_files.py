"""Read a pyproject.toml, a setup.py or setup.cfg, a Pipfile, a requirements file or conda's environment.yml."""

from __future__ import annotations

import configparser
import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import NormalizedName, canonicalize_name

from placement_audit.errors import AuditError
from placement_audit.support.iterables import reachable
from placement_audit.targets.wheels import TENSORFLOWS, Range
from placement_audit.troubleshoot.environment import setup_py
from placement_audit.troubleshoot.environment.installed import PACKAGES
from placement_audit.troubleshoot.environment.resolution import Declared, Kind, Purpose, Wanted, in_option
from placement_audit.troubleshoot.sources import Source

_COMMENT = re.compile(r"(?:^|\s)#.*")
_OPTIONS = re.compile(r"\s--?[a-zA-Z].*")  # such as --hash, after a requirement
_INCLUDE = re.compile(r"(?:-r|--requirement|(?P<constraints>-c|--constraint))[ =]*(?P<file>\S+)")
_OTHER_WHEELS = re.compile(r"(?:-f|--find-links|--extra-index-url)(?!.*(?:torch|nvidia|jax))")
_OPTION = re.compile(r"-[a-z](?:\s|[^\s=]*$|git\+)|--[a-z][a-z-]+(?:[ =]|$)")
_LOCATION = re.compile(r"(?:[a-z+]{3,20}://|\.{0,2}/|\.$|\.\[)\S*|\S+\.whl")
_NAMED_IN_LOCATION = re.compile(r"#egg=([\w.-]+)|(\w+)-\d[^/]*\.whl")
MAX_LINES = 20_000
_MAX_INCLUDED_FILES = 20
_MAX_INCLUDED_BYTES = 4 << 20


def read_requirements(text: str, path: Path | None = None) -> Declared:
    """Raises `ValueError` at the first line that pip would refuse. With `path`, included files are read too."""
    # With hashes, pip installs nothing that the file does not list.
    declared = Declared(kind="lock" if "--hash=" in _COMMENT.sub("", text) else "project")
    _add_file(declared, text, path, None, set())
    return declared


def _add_file(declared: Declared, text: str, path: Path | None, role: Purpose | None, seen: set[object]) -> None:
    lines = "\n".join(_COMMENT.sub("", line).rstrip() for line in text.splitlines()).replace("\\\n", " ")
    for included in add_lines(declared, lines.split("\n"), role=role):
        file = (path.parent / included["file"]).resolve() if path else None
        its_role = "constraint" if included["constraints"] else role
        if file and (file, its_role) in seen:
            continue
        seen.add((file, its_role))
        if file and len(seen) <= _MAX_INCLUDED_FILES and (content := _included_text(file)) is not None:
            _add_file(declared, content, file, its_role, seen)
        else:
            declared.unread.append(included["file"])


def _included_text(file: Path) -> str | None:
    """Returns None unless all of it can be read."""
    with contextlib.suppress(AuditError, OSError):
        if file.is_file():
            source = Source(file)
            content = source.text(_MAX_INCLUDED_BYTES) if file.stat().st_size else ""
            return None if source.gaps else content
    return None


def read_if_plain(text: str, path: Path | None = None) -> Declared | None:
    """For a text whose name does not tell its format: what it asks for, if each line is one of a requirements file."""
    try:
        declared = read_requirements(text, path)
    except ValueError:
        return None
    # Nobody asks for this dependency of TensorFlow's, so the text is the output of `pip freeze`.
    is_frozen = any(each.name == "absl-py" and (each.version or not each.allowed) for each in declared.wanted)
    if declared.kind != "lock":
        declared.kind = "listing" if is_frozen else "lines"
    return declared if declared.wanted else None


def add_lines(
    declared: Declared, lines: Iterable[str], marker: str = "", role: Purpose | None = None
) -> list[re.Match[str]]:
    """Add requirements, each under `marker` too. Returns the lines that include other files."""
    includes = []
    for number, line in enumerate(filter(None, map(str.strip, lines))):
        if number >= MAX_LINES:
            raise ValueError(f"it has over {MAX_LINES:,} requirements")
        if included := _INCLUDE.fullmatch(line):
            includes.append(included)
        elif _OTHER_WHEELS.match(line):
            declared.excuse = "the file names another source of wheels, which was not looked into"
        elif not _OPTION.match(line):
            wanted = _requirement(line)
            if wanted.allowed is None:  # a wheel's name may show a Mac
                declared.clues += f"\n{line}"
            if wanted.name == "python" and wanted.allowed:  # pip would refuse it, but people write it
                declared.pythons.append(wanted.allowed)
            elif wanted.name:
                declared.wanted.append(wanted.under(marker)._replace(role=role or wanted.role))
    return includes


def _requirement(line: str) -> Wanted:
    """Its name is empty for a folder or an address that shows none."""
    if location := _LOCATION.match(line):
        named = _NAMED_IN_LOCATION.search(location[0][-500:])
        return Wanted.at((named[1] or named[2]) if named else "", location[0], line.partition(";")[2])
    try:
        found = Requirement(_OPTIONS.sub("", line))
    except (InvalidRequirement, RecursionError) as error:
        raise ValueError(f'"{line[:80]}" is no requirement') from error
    marker = str(found.marker or "")
    if found.url:
        return Wanted.at(found.name, found.url, marker)
    return Wanted.within(found.name, Range((found.specifier,)), marker)


def mapping(value: object, *path: str) -> dict[str, Any]:
    """The table at this path, with its keys in lower case; an empty one if there is none."""
    table = {str(key).lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
    return mapping(table.get(path[0]), *path[1:]) if path else table


def items(value: object) -> list[Any]:
    """A list as it is, and a single value as a list of one."""
    return value if isinstance(value, list) else [] if value is None else [value]


def text(value: object) -> str:
    """A string or a number as text; nothing for any other value."""
    return str(value).strip() if isinstance(value, str | int | float) else ""


def texts(value: object) -> list[str]:
    """The strings in a list, or a single one as a list of one."""
    return list(filter(None, map(text, items(value))))


_MARKER_KEYS = ("sys_platform", "platform_system", "platform_machine", "os_name", "python_version")
_PIPFILE_SETTINGS = ("source", "requires", "scripts", "pipenv", "_meta")
_MAX_OPTIONS = 200


def read_pyproject(document: dict[str, Any]) -> Declared | None:
    project, poetry = mapping(document, "project"), mapping(document, "tool", "poetry")
    if not (project or poetry or "dependency-groups" in document):
        return None
    uv = mapping(document, "tool", "uv")
    declared = Declared(kind="project", is_locked_later=bool(poetry))
    declared.options = frozenset(map(canonicalize_name, texts(uv.get("default-groups", "dev"))))
    declared.pythons += map(Range.of, texts(project.get("requires-python")))
    declared.unread += texts(mapping(document, "tool", "setuptools", "dynamic", "dependencies").get("file"))
    add_lines(declared, texts(project.get("dependencies")) + texts(uv.get("dev-dependencies")))
    for path in (("project", "optional-dependencies"), ("dependency-groups",), ("tool", "pdm", "dev-dependencies")):
        _add_options(declared, mapping(document, *path), text(project.get("name")))
    add_lines(declared, texts(uv.get("constraint-dependencies")), role="constraint")
    add_lines(declared, texts(uv.get("override-dependencies")), role="override")
    elsewhere = set(map(canonicalize_name, mapping(uv, "sources")))
    declared.wanted = [
        each._replace(role="override", allowed=None) if each.name in elsewhere else each for each in declared.wanted
    ]
    _add_poetry(declared, poetry)
    return declared


def _add_options(declared: Declared, options: dict[str, Any], project: str) -> None:
    """Add extras or groups. One may take in others: `project[other]`, or `{include-group = "other"}`."""
    lists = {canonicalize_name(name): items(lines) for name, lines in options.items()}
    if len(lists) > _MAX_OPTIONS:
        raise ValueError(f"it has over {_MAX_OPTIONS} extras or groups")
    for option in lists:
        reached = reachable([option], lambda name: _taken_in(lists.get(name, []), project))
        add_lines(declared, (text(line) for name in reached for line in lists.get(name, ())), in_option(option))


def _taken_in(lines: list[Any], project: str) -> Iterator[NormalizedName]:
    for line in lines:
        named = re.match(r"([\w.-]+) *\[([^\]]*)\]", text(line))
        is_own = named and canonicalize_name(named[1]) == canonicalize_name(project)
        names = named[2] if named and is_own else text(mapping(line).get("include-group"))
        yield from (canonicalize_name(name.strip()) for name in names.split(",") if name)


def _add_poetry(declared: Declared, poetry: dict[str, Any]) -> None:
    tables = [("", mapping(poetry, "dependencies")), ("", mapping(poetry, "dev-dependencies"))]
    for group, table in mapping(poetry, "group").items():
        tables.append((in_option(group), mapping(table, "dependencies")))
        declared.options |= {canonicalize_name(group)} if mapping(table).get("optional") is not True else set()
    for marker, table in tables:
        for name, entry in ((name, entry) for name, entries in table.items() for entry in items(entries)):
            if name == "python":
                declared.pythons.append(Range.of_poetry(text(entry)))
                continue
            extra = in_poetry_extras(name, mapping(poetry, "extras")) if mapping(entry).get("optional") is True else ""
            declared.wanted.append(_poetry_entry(name, entry).under(marker, extra))


def in_poetry_extras(package: str, extras: dict[str, Any]) -> str:
    """The marker for an optional package. One that no extra lists comes with another, and so with any extra."""
    name = canonicalize_name(package)
    listing = [extra for extra, names in extras.items() if name in map(canonicalize_name, texts(names))]
    return " or ".join(map(in_option, listing or extras)) or in_option("optional")


def read_setup_py(source: str) -> Declared:
    try:
        given = setup_py.arguments(source, ("install_requires", "extras_require", "python_requires"))
    except ValueError as error:
        # Searching it for versions would mix the branches for several systems.
        return Declared(problems=[f"What this setup.py asks for on a Mac could not be worked out: {error}."])
    extras = given.get("extras_require")
    return _setuptools(given, {text(key): lines for key, lines in extras.items()} if isinstance(extras, dict) else {})


def read_setup_cfg(source: str) -> Declared | None:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes="#")
    try:
        parser.read_string(source)
    except configparser.Error as error:
        raise ValueError(error.message) from error
    sections = {name: dict(section) for name, section in parser.items()}
    given = mapping(sections, "metadata") | mapping(sections, "options")
    return _setuptools(given, mapping(sections, "options.extras_require")) if "options" in sections else None


def _setuptools(given: dict[str, Any], extras: dict[str, Any]) -> Declared:
    def lines(value: object) -> list[str]:
        return [_COMMENT.sub("", line) for each in texts(value) for line in each.splitlines()]

    declared = Declared(kind="project", pythons=list(map(Range.of, texts(given.get("python_requires")))))
    add_lines(declared, lines(given.get("install_requires")))
    for condition in (key for key in extras if key.startswith(":")):  # the old way to write a marker
        add_lines(declared, lines(extras[condition]), condition[1:])
    _add_options(declared, {key: lines(extras[key]) for key in extras if ":" not in key}, text(given.get("name")))
    return declared


def _poetry_entry(name: str, entry: Any) -> Wanted:
    table = mapping(entry) or {"version": entry}
    location = next(filter(None, (text(table.get(key)) for key in ("url", "path", "file", "git"))), "")
    wanted = Wanted.at(name, location) if location else Wanted.within(name, Range.of_poetry(text(table.get("version"))))
    systems = [f"sys_platform == '{platform}'" for platform in texts(table.get("platform"))]
    wanted = wanted.under(text(table.get("markers")), *systems)
    if table.get("source", "pypi") not in ("pypi", "PyPI"):  # another index may have other wheels
        wanted = wanted._replace(role="override", allowed=None)
    return wanted._replace(python=Range.of_poetry(text(table["python"]))) if "python" in table else wanted


def read_pipfile(document: dict[str, Any]) -> Declared | None:
    if not document.keys() & {"packages", "dev-packages"}:
        return None
    return pipfile_packages(document, "project", mapping(document, "requires"))


def pipfile_packages(document: dict[str, Any], kind: Kind, requires: dict[str, Any]) -> Declared:
    """Those of every category, in a Pipfile or its lock."""
    python = text(requires.get("python_full_version") or requires.get("python_version"))
    declared = Declared(kind=kind, python=python if re.fullmatch(r"3\.\d{1,2}(?:\.\d{1,2})?", python) else None)
    for category in (category for category in document if category not in _PIPFILE_SETTINGS):
        for name, entry in mapping(document, category).items():
            conditions = [f"{key} {text(value)}" for key, value in mapping(entry).items() if key in _MARKER_KEYS]
            declared.wanted.append(_poetry_entry(name, entry).under(*conditions))
    return declared


# [channel::]name[ ][constraint][=build or " build"]
_MATCH_SPEC = re.compile(r"(?:\S*::)?(?P<name>[\w.-]+) *(?P<constraint>(?:[=<>!~]{0,2} *[\d*][\w.*]* *[,|]? *)*)")
_CLAUSE = re.compile(r"([=<>!~]{0,2}) *([\d*][\w.*]*)")


def read_conda(document: dict[str, Any]) -> Declared | None:
    if not isinstance(document.get("dependencies"), list):
        return None
    declared = Declared(kind="project", clues=text(document.get("prefix")))
    by_conda: list[Wanted] = []
    for entry in {id(entry): entry for entry in document["dependencies"]}.values():  # an alias repeats its object
        declared.unread += [included["file"] for included in add_lines(declared, texts(mapping(entry).get("pip")))]
        if spec := _MATCH_SPEC.match(text(entry)):
            name = spec["name"].lower().replace("_", "-")
            allowed = _range(spec["constraint"]) if name in ("python", *PACKAGES) else Range()
            if name == "python" and allowed.pin:
                declared.python = allowed.pin
            elif name == "python":
                declared.pythons.append(allowed)
            else:
                by_conda.append(Wanted.within(name, allowed))
    # pip runs last, and replaces what conda installed if it asks for another release.
    pinned_by_pip = {each.name for each in declared.wanted if each.version}
    by_conda = [each for each in by_conda if each.name not in pinned_by_pip]
    if any(each.name in TENSORFLOWS for each in by_conda):  # conda has its own builds, which bound NumPy themselves
        declared.kind = "listing"
        declared.wanted += [each for each in by_conda if each.name != "numpy" or each.version]
        return declared
    if any(each.name == "tensorflow-deps" for each in by_conda):  # this brings a NumPy 1
        by_conda.append(Wanted.within("numpy", Range.of("<2")))
    declared.wanted += [each._replace(role="preference", version=None) for each in by_conda]
    return declared


def _range(constraint: str) -> Range:
    # A build may follow a clause.
    alternatives = (filter(None, map(_CLAUSE.search, part.split(","))) for part in constraint.split("|"))
    return Range.of(*(",".join(_conda_to_pep_440(*each.groups()) for each in clauses) for clauses in alternatives))


def _conda_to_pep_440(operator: str, version: str) -> str:
    bare = version.rstrip("*").rstrip(".")
    if not bare:
        return ""
    if operator in ("", "=") or (operator in ("==", "!=") and bare != version):  # "=3.11" means any 3.11
        is_prefix = bare.replace(".", "").isdigit()
        return f"{'!=' if operator == '!=' else '=='}{bare}{'.*' if is_prefix else ''}"
    return operator + bare
