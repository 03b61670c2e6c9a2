"""The baseline file: the findings that a project has accepted, so that only new ones fail.

An entry names a code, an op type and a layer, and no line or node: those change with every edit.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from placement_audit.codes import kind_of
from placement_audit.errors import AuditError
from placement_audit.report.records import AnyReport, FindingRecord, ReportRecord
from placement_audit.report.summary import Names
from placement_audit.support import files, phrases, versioned_json

VERSION = 1
MAX_BYTES = 50 * 10**6

_NUMBER = re.compile(r"(?<=.)_\d+$")
_QUOTED = re.compile(r'"([^"]*)"')


class AcceptedFinding(NamedTuple):
    code: str
    op: str | None = None
    layer: str | None = None
    times: int = 1  # `dense` and `dense_1` share an entry; a third such layer is new

    def __str__(self) -> str:
        words = [self.code, self.op, self.layer and f'in layer "{self.layer}"', self.times > 1 and f"×{self.times}"]
        return phrases.printable(" ".join(word for word in words if isinstance(word, str)))


class Key(NamedTuple):
    """Which audit a section belongs to."""

    tool: Literal["check", "pytest"]
    name: str  # the test's id, or what `check` was given
    subject: str
    target: str
    call: int = 1  # tells apart the audits of one test that are otherwise alike

    @classmethod
    def of(cls, report: ReportRecord, tool: Literal["check", "pytest"], name: str) -> Key:
        subject = _QUOTED.sub(lambda match: f'"{_without_automatic_number(match[1], None)}"', report.subject)
        # Without TensorFlow's release, which differs from one teammate's machine to the next.
        return cls(tool, name, subject, re.sub(r"\+tf[\d.]+", "", report.target)).shared

    @property
    def shared(self) -> Key:
        """The same for a Mac and for a prediction of its plugin, which is what CI on Linux writes."""
        return self._replace(target=re.sub(r"^live-(?=metal-)", "", self.target))


Sections = dict[Key, tuple[AcceptedFinding, ...]]


def entries_of(report: ReportRecord) -> tuple[AcceptedFinding, ...]:
    """What a baseline must hold for `report` to pass."""
    names = Names(report)
    return _counted(Counter(entry for finding in report.findings for entry, _ in _needs(finding, names)))


def accept(report: AnyReport, sections: Sections, key: Key) -> tuple[AnyReport, tuple[AcceptedFinding, ...]]:
    """`report` with the findings that the baseline covers marked as accepted, and the entries that are stale."""
    own = key in sections
    left = _uses(sections[key] if own else _borrowed(sections, key))
    names = Names(report)
    findings = []
    for finding in report.findings:
        needs = _needs(finding, names)
        new = []
        for entry, layer in needs:
            left[entry] -= 1
            if left[entry] < 0:
                new.append(str(entry._replace(layer=layer)))
        if needs and not new:
            finding = dataclasses.replace(finding, accepted="baseline")
        elif len(new) < len(needs):
            note = f"the baseline covers part of this; new: {phrases.join_truncated(new, 3)}"
            finding = dataclasses.replace(finding, notes=(*finding.notes, note))
        findings.append(finding)
    return dataclasses.replace(report, findings=tuple(findings)), _counted(+left) if own else ()


def _borrowed(sections: Sections, key: Key) -> tuple[AcceptedFinding, ...]:
    """What the other tool recorded for the same subject and target, unless its audits of that name disagree."""
    alike = {
        entries
        for other, entries in sections.items()
        if other.tool != key.tool and (other.subject, other.target) == (key.subject, key.target)
    }
    return alike.pop() if len(alike) == 1 else ()


def _needs(finding: FindingRecord, names: Names) -> list[tuple[AcceptedFinding, str | None]]:
    """Each entry that `finding` uses up, with the layer's real name."""
    # To accept "no GPU" would be to accept an audit that looked at nothing.
    if not finding.blocking or finding.code == "no-gpu":
        return []
    pairs = [(layer, op) for layer in finding.layers or (None,) for op in finding.op_types or (None,)]
    if kind_of(finding.cause) == "rnn-loop":  # its layers need not have the same ops
        present = {(names.ops[name].layer, names.ops[name].op) for name in finding.ops if name in names.ops}
        pairs = [pair for pair in pairs if pair in present] or pairs
    return [(AcceptedFinding(finding.code, op, stable_name(layer, names)), layer) for layer, op in pairs]


def _uses(entries: Iterable[AcceptedFinding]) -> Counter[AcceptedFinding]:
    uses: Counter[AcceptedFinding] = Counter()
    for entry in entries:
        uses[entry._replace(times=1)] += entry.times
    return uses


def _counted(counts: Counter[AcceptedFinding]) -> tuple[AcceptedFinding, ...]:
    ordered = sorted(counts, key=lambda entry: (entry.code, entry.layer or "", entry.op or ""))
    return tuple(entry._replace(times=counts[entry]) for entry in ordered)


def stable_name(layer: str | None, names: Names) -> str | None:
    if not layer:
        return layer
    *parents, leaf = layer.split("/")
    stems = (_without_automatic_number(parent, None) for parent in parents)
    return "/".join([*stems, _without_automatic_number(leaf, names.kinds.get(layer))])


def _without_automatic_number(name: str, kind: str | None) -> str:
    """Keras numbers a name that it made from the class. A chosen name, such as `block_2`, keeps its number."""
    stem = _NUMBER.sub("", name)
    letters = re.sub(r"[\W_]", "", stem).lower()
    if not kind or kind in ("Functional", "InputLayer") or kind.endswith("OpLambda"):
        return stem  # the class is unknown, or Keras does not name these after it
    return stem if letters.endswith(re.sub(r"[\W_]", "", kind).lower()) else name


def read(path: Path) -> Sections:
    """An older file may hold one audit twice, for a Mac and for its prediction. What either accepts stays accepted."""
    sections: Sections = {}
    for key, entries in _read(path)[0].items():
        sections[key.shared] = _counted(_uses(entries) | _uses(sections.get(key.shared, ())))
    return sections


def _read(path: Path) -> tuple[Sections, dict[str, Any]]:
    """The sections, and the document as it stands in the file."""
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):  # it may be made with `touch`
        return {}, {}
    document, name = versioned_json.read_document(path, kind="baseline", version=VERSION, max_bytes=MAX_BYTES)
    problem = f"{name} is not a valid baseline"
    sections: Sections = {}
    keys = versioned_json.convert_rows(Key, document.get("audits"), key="audits", problem=problem)
    for index, key in enumerate(keys):
        accepted, place = document["audits"][index].get("accepted"), f"audits[{index}].accepted"
        entries = versioned_json.convert_rows(AcceptedFinding, accepted, key=place, problem=problem)
        if key in sections:
            raise AuditError(f"{problem}: it lists {key.name!r} twice for {key.target}.")
        if any(entry.times < 1 for entry in entries):
            raise AuditError(f'{problem}: "times" should be 1 or more, in {key.name!r}.')
        sections[key] = entries
    return sections, document


def update(path: Path, fresh: Sections, is_obsolete: Callable[[Key], bool] = lambda key: False) -> None:
    """Put in the `fresh` sections and drop the obsolete ones. Sections of audits that did not run stay as they are.

    So do keys that the user added, such as a reason, for as long as their entry or section does.
    """
    with _locked(path):
        sections, document = _read(path)
        stored = dict(zip(sections, document.get("audits", ()), strict=True))
        kept = [key for key in stored if key.shared not in fresh and not is_obsolete(key.shared)]
        audits = {key: {**key._asdict(), **stored[key]} for key in kept}
        by_shared_key = {key.shared: stored[key] for key in sorted(stored)}
        for key, entries in fresh.items():
            old = by_shared_key.get(key, {})
            accepted = [_with_added_keys(entry, old.get("accepted", ())) for entry in entries]
            audits[key] = {**key._asdict(), **old, "target": key.target, "accepted": accepted}
        header = {"format": "placement-audit-baseline", **document, "version": VERSION}
        files.write_text(path, _dumps(header, [audits[key] for key in sorted(audits)]))


def _with_added_keys(entry: AcceptedFinding, stored: Iterable[dict[str, Any]]) -> dict[str, Any]:
    alike = (each for each in stored if (each["code"], each.get("op"), each.get("layer")) == entry[:3])
    return entry._asdict() | {key: value for each in alike for key, value in each.items() if key not in entry._fields}


def _dumps(header: dict[str, Any], audits: list[dict[str, Any]]) -> str:
    """With one entry to a line, so that a review shows exactly what was accepted."""

    def record(fields: dict[str, Any], last: str, items: Iterable[str], indent: str) -> str:
        facts = "".join(f"{indent}  {json.dumps(k)}: {json.dumps(v)},\n" for k, v in fields.items() if k != last)
        body = f",\n{indent}    ".join(items)
        listed = f"[\n{indent}    {body}\n{indent}  ]" if body else "[]"
        return f'{{\n{facts}{indent}  "{last}": {listed}\n{indent}}}'

    sections = (record(audit, "accepted", map(json.dumps, audit["accepted"]), " " * 4) for audit in audits)
    return record(header, "audits", sections, "") + "\n"


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keep other processes from updating meanwhile. The lock is on the directory, since the file gets replaced."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):  # some network drives cannot lock; the write is atomic all the same
                directory = os.open(path.resolve().parent, os.O_RDONLY)
                stack.callback(os.close, directory)
                fcntl.flock(directory, fcntl.LOCK_EX)
        yield
