"""Tell a text's format from its content or its file's name, and read it. One of no format is searched for versions."""

from __future__ import annotations

import json
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier

from placement_audit.targets.wheels import TENSORFLOWS_AND_PLUGIN, VERSION, Range
from placement_audit.troubleshoot.environment import lock_files, project_files
from placement_audit.troubleshoot.environment.installed import PACKAGES
from placement_audit.troubleshoot.environment.project_files import mapping
from placement_audit.troubleshoot.environment.resolution import Declared, Wanted
from placement_audit.troubleshoot.logs.normalize import clean

_CLAUSE = r"(?:===?|[<>]=?|~=|!=) {0,3}\d{1,4}(?:\.\d{1,4}){0,3}(?:\.\*|\.?(?:a|b|rc|dev|post)\d{1,12})?"
_OPERAND = r"""(?:[a-z_]{2,30}|["'][^"'\n]{0,40}["'])"""
_CONDITION = rf"\(? {{0,3}}{_OPERAND} {{0,3}}(?:[=!<>~]=|[<>]|in|not in) {{0,3}}{_OPERAND} {{0,3}}\)?"
_NAME = "|".join(name.replace("-", "[-_]") for name in sorted(PACKAGES, key=len, reverse=True))
_MENTION = (  # compiled on first use, since that is slow
    rf"(?i)(?<![a-z_/.-])(?P<name>{_NAME})(?![a-z_]|-[a-z])(?:\[[\w, -]{{1,60}}\])?(?:"
    rf" {{0,3}}\(?(?P<range>{_CLAUSE}(?: {{0,3}}, {{0,3}}{_CLAUSE}){{0,8}})(?:\+[\w.]{{1,40}})?\)?"
    rf"| {{1,3}}@ {{1,3}}(?P<url>\S{{1,1000}})"
    # pip list, conda, pip's own messages, a table; then pip show, JSON and the TOML of lock files.
    rf"""|(?:[ \t|:,;]{{1,200}}v?|[=-]| \(|[\s"',]{{1,20}}version[\s"':=]{{1,8}})(?P<version>{VERSION})"""
    rf"|)(?: {{0,3}};(?P<marker> {{0,3}}{_CONDITION}(?: {{0,3}}(?:and|or) {{1,3}}{_CONDITION}){{0,8}}))?"
)
_COMMENT = re.compile(r"(?:^|(?<=\s))#[^\n]*")
# conda writes these two comments itself, about the machine.
_CONDA_HEADER = re.compile(r"^# (?:packages in environment at|platform:) .*", re.MULTILINE)
# Those of a TOML file that does not parse.
_EXTRAS = re.compile(r"^\[(?:package\.[a-z.-]+|project\.optional-dependencies)\]\n(?:(?!\[).*\n?)*", re.MULTILINE)
_PYTHON = re.compile(
    r"(?<![\w/.-])python(?: version)?(?:[ \t:|]{1,200}|={1,2})(3\.\d{1,2}(?:\.\d{1,2})?)|lib/python(3\.\d{1,2})/",
    re.IGNORECASE,
)
_MACOS = re.compile(r"(?:\bmacOS(?: [A-Z][a-z]{2,12}){0,2}[ :-]{1,3}|ProductVersion:\s{1,20})(\d\d(?:\.\d{1,2})?)")
_MAX_MENTIONS = 5_000


def read_pasted(text: str) -> Declared:
    text = clean(text).replace("`", " ")
    headers = _CONDA_HEADER.findall(text)
    if "\n" in text.strip():  # on a single line, a comment has no end
        text = _EXTRAS.sub("", _COMMENT.sub("", text))
    python = next((match[1] or match[2] for match in _PYTHON.finditer(text)), None)
    macos = _MACOS.search(text)
    wanted = list(dict.fromkeys(reversed(list(_mentions(text)))))[:_MAX_MENTIONS][::-1]
    clues = "\n".join([*headers, text])
    return Declared(wanted, python=python, macos=macos[1] if macos else None, clues=clues)


def _mentions(text: str) -> Iterator[Wanted]:
    for match in re.finditer(_MENTION, text):
        name, marker = match["name"].lower().replace("_", "-"), match["marker"] or ""
        if match["version"]:
            yield Wanted(name, match["version"], marker=marker)
        elif match["range"]:
            try:
                yield Wanted.within(name, Range.of(match["range"]), marker)
            except InvalidSpecifier:
                yield Wanted(name, marker=marker)
        elif match["url"]:
            yield Wanted.at(name, match["url"], marker)
        elif marker or _stands_alone(text, match):
            yield Wanted.within(name, Range(), marker)


def _stands_alone(text: str, match: re.Match[str]) -> bool:
    """Whether a bare name is a requirement, and no word in a sentence."""
    before = text[max(match.start() - 200, 0) : match.start()].rpartition("\n")[2]
    after = text[match.end() : match.end() + 200].partition("\n")[0]
    return "pip install" in before or not (before + after).strip(" \t->\"',")


MAX_YAML_BYTES = 256 << 10  # PyYAML's own parser takes seconds for a megabyte
_MAX_FENCES = 10
_FENCED = re.compile(r"```[a-z]*\n(.*?)```", re.DOTALL)


class _Format(NamedTuple):
    name: str
    file_names: str
    content: str
    read: Callable[[str], Declared | None]  # None for a valid document of no kind that is known; ValueError if invalid


def read(text: str, path: Path | None = None) -> Declared:
    """What the text asks for. Prose, and a file that does not parse, are searched for names and versions."""
    text = textwrap.dedent(re.sub(r"\r\n?", "\n", text).replace("\xa0", " "))
    read_requirements = partial(project_files.read_requirements, path=path)
    formats = [*_FORMATS, _Format("a requirements file", _REQUIREMENTS, r"\A(?!)", read_requirements)]
    file_name = f"/{path.parent.name}/{path.name}".lower() if path else ""
    by_name = [each for each in formats if re.fullmatch(f".*/(?:{each.file_names})", file_name)]
    problems = []
    fenced = _FENCED.findall(text)[:_MAX_FENCES]
    for candidate in [text, *fenced] if by_name else [*fenced, text]:
        by_content = [each for each in formats if re.search(each.content, candidate, re.IGNORECASE | re.MULTILINE)]
        for each in dict.fromkeys([*by_name, *by_content]):
            try:
                declared = each.read(candidate)
            except (ValueError, RecursionError) as error:
                why = "it is nested too deeply" if isinstance(error, RecursionError) else " ".join(str(error).split())
                problems.append(
                    f"It does not parse as {each.name} ({why[:200]}), so it was only searched for versions."
                )
                continue
            if declared and candidate is text:
                return declared
            if declared and declared.wanted:  # the words around a quoted file may name the Python and the macOS
                around = read_pasted(_FENCED.sub("\n", text))
                return replace(declared, python=declared.python or around.python, macos=around.macos)
    if not problems and (declared := project_files.read_if_plain(text, path)):
        return declared
    return replace(read_pasted(text), problems=problems[:1])


def _toml(text: str) -> Declared | None:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    document = mapping(tomllib.loads(text))
    if document.keys() & TENSORFLOWS_AND_PLUGIN:  # lines from Poetry's table or a Pipfile, without the heading
        document = {"tool": {"poetry": {"dependencies": document}}}
    return (
        lock_files.read_toml(document) or project_files.read_pyproject(document) or project_files.read_pipfile(document)
    )


def _json(text: str) -> Declared | None:
    document = json.loads(text)
    if isinstance(document, list):
        return lock_files.read_installed(document)
    lock = mapping(document)
    is_pipenvs = lock.keys() & {"default", "develop"}
    return project_files.pipfile_packages(lock, "lock", mapping(lock, "_meta", "requires")) if is_pipenvs else None


def _yaml(text: str) -> Declared | None:
    import yaml

    if len(text) > MAX_YAML_BYTES:
        raise ValueError(f"it is over the limit of {MAX_YAML_BYTES >> 10} kB")
    try:
        document = yaml.load(text, yaml.BaseLoader)  # every value stays text, so 3.10 is not 3.1
    except yaml.YAMLError as error:
        raise ValueError(re.sub(r'in "<unicode string>", (line \d+).*\n.*\n *\^', r"at \1", str(error))) from error
    return project_files.read_conda(mapping(document))


_TABLES = r"project|tool\.|package|dev-packages|dependency-groups|build-system|source\]|requires\]"
_FORMATS = (
    _Format("Python", r"setup\.py", r"^[ \t]*(?:setuptools\.)?setup\(", project_files.read_setup_py),
    _Format("JSON", r".*\.json|pipfile\.lock", r'\A\s*(?:\{\s*"(?:_meta|default|develop)"|\[\s*\{\s*")', _json),
    _Format(
        "TOML",
        r".*\.toml|pipfile|(?:poetry|uv|pdm)\.lock",
        rf"^[ \t]*\[\[?[ \t]*(?:{_TABLES})[^\n\]]{{0,100}}\]{{0,2}}[ \t]*(?:#.*)?$|^(?:project|tool)(?:\.[\w-]+)* *="
        r'|^tensorflow[\w-]* *= *["{]',
        _toml,
    ),
    _Format("YAML", r".*\.ya?ml", r"^[\"']?dependencies[\"']? *:[ \t]*(?:#.*|\[.*)?$", _yaml),
    _Format("a setup.cfg", r"setup\.cfg", r"^\[options(?:\.extras_require)?\]$", project_files.read_setup_cfg),
)
_REQUIREMENTS = r"[^/]*(?:requirements|constraints)[^/]*\.(?:txt|in)|requirements/[^/]*\.(?:txt|in)"
