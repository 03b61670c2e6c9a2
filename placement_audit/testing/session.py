"""What a pytest session learns about wrong numbers, its baseline and `allow`, in one process or across xdist's.

Workers only gather. The controller merges what they send, and is the only one to write the file.
"""

from __future__ import annotations

import itertools
import os
import pickle
import re
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

from placement_audit.errors import AuditError
from placement_audit.report import baseline
from placement_audit.report.baseline import Key
from placement_audit.report.model import Report
from placement_audit.support import phrases

MARKER = "placement_target"
PARAMETER = "_placement_target"


def ini_directory(config: pytest.Config) -> Path:
    return config.inipath.parent if config.inipath else config.rootpath


def targets_of(node: pytest.Item) -> dict[str, Any]:
    """By their ids: the closest marker's, else the command line's, else the ini file's."""
    config = node.config
    if marker := node.get_closest_marker(MARKER):
        if not marker.args or marker.kwargs:
            pytest.fail(f'{node.name}: the marker takes targets, as in {MARKER}("metal", "cuda").', pytrace=False)
        given, directory = marker.args, node.path.parent
    elif given := config.getoption("placement_target"):
        directory = config.invocation_params.dir
    else:
        given, directory = config.getini("placement_target"), ini_directory(config)
    return {_id(target): _anchored(target, directory) for target in given}


def parameter_of(item: pytest.Item | pytest.Collector) -> tuple[str, Any] | None:
    """The id and the target of one of the copies that several targets make of a test."""
    callspec = getattr(item, "callspec", None)
    return callspec.params.get(PARAMETER) if callspec else None


def _id(target: Any) -> str:
    name = os.fspath(target) if isinstance(target, str | os.PathLike) else getattr(target, "name", target)
    # pytest would escape these in an id, and `name_of` has to find the id again.
    return re.sub(r"[^ -~]|\\", lambda match: f"%{ord(match[0]):x}", str(name))


def _anchored(target: Any, directory: Path) -> Any:
    """A snapshot's path counts from where it was written, whichever directory the test runs in."""
    # Unlike Path.is_file, this does not raise for a name that is too long.
    is_snapshot = isinstance(target, str | os.PathLike) and os.path.isfile(directory / target)  # noqa: PTH113
    return str(directory / target) if is_snapshot else target


_CHANNEL = "placement_audit"


class Ledger:
    """Registered as a plugin of its own, so that its hooks share the session's state."""

    def __init__(self, path: Path | None, update: bool) -> None:
        self.path = path
        self.update = update
        self.sections = baseline.read(path) if path else {}
        self.fresh: baseline.Sections = {}  # what each audit of this session would record
        self.stale: baseline.Sections = {}
        self.passed: set[str] = set()
        self.children: dict[str, list[str]] = {}  # of each module and class that was collected
        self.complaints: dict[tuple[str, str], str | None] = {}  # by test and `allow` entry; None once it has matched
        self.wrong_numbers: set[str] = set()  # a line for each passing audit that has some
        self.outcome = ""

    def name_of(self, node: pytest.Item | pytest.Collector) -> str:
        """The test's id, without its target: the same wherever and however pytest was started."""
        try:
            path = Path(os.path.relpath(node.path, self.path.parent if self.path else node.config.rootpath))
        except ValueError:  # on another drive
            path = node.path
        inside_file = itertools.takewhile(lambda link: not isinstance(link, pytest.File), reversed(node.listchain()))
        names = [link.name for link in inside_file][::-1]
        name = "::".join([path.as_posix(), *names])
        if parameter := parameter_of(node):
            for suffix, ending in ((f"[{parameter[0]}]", ""), (f"-{parameter[0]}]", "]")):
                if name.endswith(suffix):
                    return name.removesuffix(suffix) + ending
        return name

    def review(self, report: Report, key: Key) -> Report:
        if self.path is None:
            return report
        self.fresh[key] = baseline.entries_of(report) if report.judged else self.sections.get(key, ())
        report, stale = baseline.accept(report, self.fresh if self.update else self.sections, key)
        if stale and report.judged:
            self.stale[key] = stale
        return report

    def note_complaints(self, test: str, complaints: Mapping[str, str | None]) -> None:
        """An entry that matched on one target is needed, whatever the others say."""
        for entry, complaint in complaints.items():
            self.complaints[test, entry] = self.complaints.get((test, entry), complaint) and complaint

    # Innermost, so as to see a module's tests before --last-failed drops some.
    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        outcome = yield
        if self.path and type(collector).__name__ != "DoctestModule" and not outcome.excinfo:
            report = outcome.get_result()
            if report.passed and isinstance(collector, pytest.Module | pytest.Class):
                self.children[self.name_of(collector)] = [self.name_of(child) for child in report.result]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        outcome = yield
        if self.path and not outcome.excinfo:
            report = outcome.get_result()
            if report.when == "call" and report.passed:
                self.passed.add(self.name_of(item))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if sent := getattr(node, "workeroutput", {}).get(_CHANNEL):
            worker: Ledger = pickle.loads(sent)
            self.fresh |= worker.fresh
            self.stale |= worker.stale
            self.passed |= worker.passed
            self.children |= worker.children
            self.wrong_numbers |= worker.wrong_numbers
            for (test, entry), complaint in worker.complaints.items():
                self.note_complaints(test, {entry: complaint})

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput[_CHANNEL] = pickle.dumps(self)
        elif self.path and self.update:
            ran = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
            if not ran or session.config.option.collectonly:
                self.outcome = f"Left {self._shown_path} as it was: the tests did not run to the end."
                return
            try:
                self.outcome = self._write(self.path)
            except AuditError as error:
                self.outcome = str(error)
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = sorted(self.wrong_numbers)
        lines += ["These audits passed, since their wrong numbers were accepted."] * bool(lines)
        lines += [f"{test}: {complaint}" for (test, _), complaint in sorted(self.complaints.items()) if complaint]
        lines += [self.outcome] if self.update else self._stale_lines()
        if any(lines):
            terminalreporter.section("placement-audit")
            for line in lines:
                terminalreporter.line(phrases.inert(line))

    @property
    def _shown_path(self) -> str:
        return phrases.relative(str(self.path)) or str(self.path)

    def _write(self, path: Path) -> str:
        obsolete = self._obsolete()
        baseline.update(path, self.fresh, obsolete.__contains__)
        entries = phrases.count(sum(map(len, self.fresh.values())), "entry", "entries")
        dropped = f", and dropped {phrases.count(len(obsolete), 'audit')} that no test makes" if obsolete else ""
        return f"Wrote {entries} for {phrases.count(len(self.fresh), 'audit')} to {self._shown_path}{dropped}."

    def _stale_lines(self) -> Iterator[str]:
        stale = self.stale | {key: self.sections[key] for key in self._obsolete() if self.sections[key]}
        for key in sorted(stale):
            for entry in stale[key]:
                yield f"{key.name} on {key.target}: stale baseline entry: {entry}"
        if stale:
            yield f"--placement-update-baseline removes stale entries from {self._shown_path}."

    def _obsolete(self) -> set[Key]:
        """Sections that no test will ask for again. A test that was deselected, skipped or failed keeps its own."""
        audited = {(key.name, key.target) for key in self.fresh}
        auditing = {name for name, _ in audited}

        def moved_on(key: Key) -> bool:
            return key.name in self.passed and ((key.name, key.target) in audited or key.name not in auditing)

        ours = (key for key in self.sections if key.tool == "pytest" and key not in self.fresh)
        return {key for key in ours if moved_on(key) or self._is_gone(key.name)}

    def _is_gone(self, name: str) -> bool:
        parts = name.split("::")
        if self.path and not (self.path.parent / parts[0]).exists():
            return True
        parents = ("::".join(parts[:depth]) for depth in range(1, len(parts)))
        return any(
            not any(name == child or name.startswith(f"{child}::") for child in self.children[parent])
            for parent in parents
            if parent in self.children
        )
