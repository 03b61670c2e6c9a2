"""Put together the report on a set-up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from placement_audit.codes import VERDICTS, Cause
from placement_audit.report import advice
from placement_audit.report.model import Finding, Report, Suggestion
from placement_audit.support import phrases
from placement_audit.targets import builtin, releases, wheels
from placement_audit.targets.wheels import PLUGIN, TENSORFLOWS_AND_PLUGIN
from placement_audit.troubleshoot.environment import formats, installed, resolution, version_checks
from placement_audit.troubleshoot.environment.installed import Setup
from placement_audit.troubleshoot.environment.version_checks import Outcome, one_line
from placement_audit.troubleshoot.installing import incompatible
from placement_audit.troubleshoot.logs import diagnose, installers
from placement_audit.troubleshoot.logs.normalize import WhitespaceFreeText
from placement_audit.troubleshoot.sources import Source

MAX_BYTES = 16 << 20
_LAST_WITH_WINDOWS_GPU = (2, 10)


def examine_listing(source: Source) -> Report:
    """The report on a project file or a pasted list of packages."""
    text = source.text(MAX_BYTES)
    declared = formats.read(text, source.path)
    declared.problems += source.gaps
    may_be_an_error = declared.kind == "listing" and WhitespaceFreeText(text).mentions(installers.FAILURE_PHRASES)
    if may_be_an_error and (told := diagnose(text)).verdict == "fails":
        return replace(told, subject=source.name)  # an installer's error, whose versions are not installed
    return replace(min(map(_over_pythons, resolution.installs(declared)), key=_soundness), subject=source.name)


def _soundness(report: Report) -> int:
    return VERDICTS.index(report.verdict)


def _over_pythons(declared: resolution.Declared) -> Report:
    """A range of Pythons is as good as the worst one that the packages install on."""
    setups = resolution.setups(declared)
    if len(setups) == 1:
        return _over_installers(setups[0])
    usable = [setup for setup in setups if version_checks.has_wheels(setup)]
    judged = usable or [min(setups, key=_obstacles)]
    reports = {releases.minor(setup.python or ""): _over_installers(setup) for setup in judged}
    python = min(reversed(reports), key=lambda python: _soundness(reports[python]))
    note = f"The file allows Python {' and '.join(map(str, declared.pythons))}; this report is for {python}."
    if 0 < len(usable) < len(setups):
        note += f" Its TensorFlow and plugin install only on {', '.join(reports)}."
    return replace(reports[python], unchecked=(*reports[python].unchecked, note))


def _obstacles(setup: Setup) -> tuple[bool, bool, int]:
    python, request = releases.minor(setup.python or ""), setup.refused
    alone = [replace(request, needs=(need,)) for need in request.needs] if request else []
    unavailable = sum(wheels.solve(each, python) is None for each in alone)
    return python not in releases.WHEEL_PYTHONS, request is not None, unavailable


def _over_installers(setup: Setup) -> Report:
    """Where pip and uv pick releases that get different verdicts, neither verdict is the project's."""
    report = _listing_report(setup)
    if setup.by_uv is None or (other := _listing_report(setup.by_uv)).verdict == report.verdict:
        return report
    picks = f"pip picks {_picks(setup, setup.by_uv, report)}; uv picks {_picks(setup.by_uv, setup, other)}"
    fix = version_checks.working_set(setup if _soundness(report) > _soundness(other) else setup.by_uv)
    return _report(setup, [f"It depends on the installer: {picks}. To pin a set that works: {one_line(fix)}"], [])


def _picks(setup: Setup, rival: Setup, report: Report) -> str:
    own = [f"{name} {at}" for name, at in setup.packages.items() if at and at != rival.packages.get(name)]
    return f"{', '.join(own)} ({report.findings[0].message if report.findings else report.verdict})"


def _listing_report(setup: Setup) -> Report:
    facts = {"Python": setup.python, "macOS": setup.macos, "processor": setup.machine}
    unsaid = [fact for fact, known in facts.items() if not known]
    limits = [f"Not in the text, so not checked: {', '.join(unsaid)}."] if unsaid and setup.plugin else []
    if setup.tensorflow:
        limits.append("Nothing was imported: run `placement-audit doctor` on the machine itself for that.")
    return _report(setup, [*setup.doubts, *version_checks.run(setup)], limits)


def examine_running(setup: Setup, time_limit: float = installed.TIME_LIMIT) -> Report:
    outcomes, limits = list(version_checks.run(setup)), []
    if setup.has_tensorflow:
        probe = installed.probe(time_limit)
        if probe.failed_while and probe.ending:
            outcomes = _after_failure(setup, outcomes, probe)
        elif probe.failed_while:
            outcomes.append(f"A child process was still {probe.failed_while} after {time_limit:g} s, and was stopped.")
        elif probe.gpus:
            outcomes = list(_with_working_gpu(outcomes))
            limits = ["TensorFlow loads, finds the GPU and runs one op; `placement-audit compare` tests a model."]
        elif not any(isinstance(each, Finding) and each.verdict != "clean" for each in outcomes):
            outcomes.append(_no_gpu(setup))
    return replace(_report(setup, outcomes, limits), subject=f"Python {setup.python}")


def _with_working_gpu(outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
    """The machine outranks the tables, and a GPU that is there needs no installing, whatever drives it."""
    for each in outcomes:
        if isinstance(each, Finding) and each.severity == "error":
            command = one_line(each.suggestions[0])
            yield f"By its version, {each.message}; yet it loads here. If it misbehaves: {command}"
        elif isinstance(each, str) or each.code != "no-gpu":
            yield each


def _no_gpu(setup: Setup) -> Finding:
    note, fixes = "there is no GPU, or no driver for it", []
    if setup.plugin:
        note = "tensorflow-metal is installed, but added no device"
        command = releases.pip_install(f"{PLUGIN}=={setup.plugin}") + " --force-reinstall --no-deps"
        fixes = [Suggestion("install the plugin again", command, id="reinstall")]
    elif setup.system == "Windows" and releases.order(setup.tensorflow or "")[:2] > _LAST_WITH_WINDOWS_GPU:
        note = "on native Windows, TensorFlow has had no GPU support since 2.11, whatever the driver"
        command = f"wsl --install\n{releases.pip_install('tensorflow[and-cuda]')}"
        fixes = [Suggestion("with an NVIDIA card, install WSL2, and then TensorFlow inside it", command, id="wsl")]
    elif "tensorflow-cpu" in setup.packages:
        note = "tensorflow-cpu has no CUDA support"
    elif setup.system == "Linux":
        command = releases.pip_install(f"tensorflow[and-cuda]=={setup.tensorflow}")
        fixes = [Suggestion("with an NVIDIA card, install the CUDA libraries", command, id="cuda")]
    message, notes = "TensorFlow loads, but sees no GPU", (note, "auditing a model for a Mac or for CUDA needs no GPU")
    return Finding("no-gpu", message, notes=notes, suggestions=tuple(fixes), cause=Cause("absent"))


def _after_failure(setup: Setup, outcomes: list[Outcome], probe: installed.ImportOutcome) -> list[Outcome]:
    last_line = next((line.strip() for line in reversed(probe.output.splitlines()) if line.strip()), "no output")
    seen = f"a child process {probe.ending} while {probe.failed_while}: {last_line[:300]}"
    for at, outcome in enumerate(outcomes):
        if isinstance(outcome, Finding) and outcome.severity == "error":
            return [*outcomes[:at], replace(outcome, notes=(*outcome.notes, seen)), *outcomes[at + 1 :]]
    # Whatever kills a bare import is a fault of the installation, so the crash itself is only a note here.
    findings = diagnose(f"{probe.output}\n{probe.ending}").findings
    diagnosed = (each for each in findings if each.severity == "error" and each.code != "native-crash")
    finding = next(diagnosed, incompatible("load-failure", "TensorFlow does not work in this Python", []))
    fixes = tuple(each for each in finding.suggestions if each != advice.DOCTOR) or (_again(setup),)
    return [*outcomes, replace(finding, notes=(*finding.notes, seen), suggestions=fixes, source=None)]


def _again(setup: Setup) -> Suggestion:
    pins = [f"{name}=={setup.packages[name]}" for name in TENSORFLOWS_AND_PLUGIN if name in setup.packages]
    if releases.leaves_numpy_open(setup.tensorflow or ""):
        pins.append("numpy<2")
    command = releases.pip_install(*pins) + " --force-reinstall"
    return Suggestion("install TensorFlow again, with the dependencies that it asks for", command, id="reinstall")


def _report(setup: Setup, outcomes: Sequence[Outcome], limits: Sequence[str]) -> Report:
    doubts = [outcome for outcome in outcomes if isinstance(outcome, str)]
    return Report(
        _described(setup),
        tuple(outcome for outcome in outcomes if isinstance(outcome, Finding)),
        (*doubts, *setup.assumptions, *limits, *_kernels_of_a_later_macos(setup)),
        basis="environment",
        judged=not doubts,
    )


def _kernels_of_a_later_macos(setup: Setup) -> Iterator[str]:
    if setup.macos and setup.plugin and releases.plugin(setup.plugin):
        needed = builtin.macos_needed(setup.plugin)
        if lacking := sorted(op for op in needed if not setup.mac.has_macos(needed[op])):
            yield f"On macOS {setup.macos} the plugin leaves out the kernels of {phrases.join_truncated(lacking, 3)}."
        if not setup.mac.has_macos(releases.FIRST_MACOS_WITH_BFLOAT16):
            yield f"bfloat16 on the GPU needs macOS {releases.FIRST_MACOS_WITH_BFLOAT16} or later."


def _described(setup: Setup) -> str:
    machine = f"macOS {setup.macos or ''}" if setup.is_mac else setup.system or ""
    versions = {"TensorFlow": setup.tensorflow, PLUGIN: setup.plugin, "Keras": setup.packages.get("keras")}
    parts = [" ".join(f"{machine} {setup.machine or ''}".split())]
    parts += [f"{name} {version}" for name, version in versions.items() if version]
    return ", ".join(filter(None, parts)) or "an unnamed machine"
