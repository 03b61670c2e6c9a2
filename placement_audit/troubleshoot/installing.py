"""What installs on a given Mac: why a request does not, and the command for a set of releases that does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from placement_audit.codes import Cause
from placement_audit.report.model import Finding, Suggestion
from placement_audit.support.iterables import unique
from placement_audit.targets import releases, wheels
from placement_audit.targets.releases import PLUGINS, WHEEL_PYTHONS, minor, order
from placement_audit.targets.wheels import TENSORFLOWS, TENSORFLOWS_AND_PLUGIN, Need, Published, Range, Request

NEVER_ON_A_MAC = ("tensorflow-gpu", "tensorflow-intel")
MAX_NEEDS = 200
MAX_NOTES = 4


class MacSetup(NamedTuple):
    """What is known of the Mac that a command must work on. None stands for what is not."""

    python: str | None = None
    macos: str | None = None
    python_is_x86: bool = False
    apple_silicon: bool | None = None

    def working_pairs(self) -> list[releases.Pair]:
        """The plugins and TensorFlows that install into this Python and work there, oldest first."""
        fitting = {each.version for each in PLUGINS if self.has_python(each.pythons) and self.has_macos(each.macos)}
        return [
            (plugin, tensorflow)
            for plugin, tensorflow in releases.SOUND_PAIRS
            if plugin in fitting and self.has_python(wheels.tensorflow_pythons(tensorflow))
            if not self.python_is_x86 or (not self.apple_silicon and order(tensorflow) <= releases.LAST_X86_TENSORFLOW)
        ]

    def with_any_python(self) -> MacSetup:
        """This Mac, with a new Python that is built for its processor."""
        return MacSetup(macos=self.macos, python_is_x86=self.python_is_x86 and not self.apple_silicon)

    def has_python(self, pythons: Sequence[str]) -> bool:
        return self.python is None or minor(self.python) in pythons

    def has_macos(self, oldest: str) -> bool:
        return self.macos is None or order(self.macos)[0] >= order(oldest)[0]

    def solve(self, request: Request) -> tuple[str, wheels.Solution] | None:
        """A Python and the solution on it: this one or, if that is not known, the newest that has a solution."""
        for python in [self.python] if self.python else reversed(WHEEL_PYTHONS):
            if (solution := wheels.solve(request, python, self.macos)) is not None:
                return python, solution
        return None


def incompatible(kind: str, message: str, notes: Sequence[str], *fixes: Suggestion) -> Finding:
    return Finding("incompatible-versions", message, notes=tuple(notes), suggestions=fixes, cause=Cause(kind))


def never_on_a_mac(name: str, *fixes: Suggestion) -> Finding:
    note = "on a Mac, the package tensorflow and the plugin tensorflow-metal take its place"
    return incompatible("no-wheel", f"{name} has no wheel for a Mac", [note], *fixes)


def refusal(request: Request, mac: MacSetup, *fixes: Suggestion) -> Finding:
    """Why nothing meets a request on Apple silicon, told of the fewest requirements that fail."""
    needs = request.needs[:MAX_NEEDS]
    core = next(((need,) for need in needs if not mac.solve(replace(request, needs=(need,)))), request.needs)
    for need in reversed(needs):
        rest = tuple(each for each in core if each != need)
        if rest != core and not mac.solve(replace(request, needs=rest)):
            core = rest
    if len(core) == 1 and (finding := unavailable(core[0], mac)):
        return replace(finding, suggestions=fixes)
    limits = [each for each in request.constraints if len(core) == 1 and each.name in wheels.table()]
    named = [*core, *limits][:MAX_NOTES]
    message = f"No one set of releases satisfies {' and '.join(map(str, named))}"
    return incompatible("conflict", message, _clashes(named, mac), *fixes)


def _clashes(asked: Sequence[Need], mac: MacSetup) -> Sequence[str]:
    """What the releases for one requirement ask for, where that rules out those for another."""
    solutions = filter(None, (mac.solve(Request((need,))) for need in asked))
    picked = [(release, python) for python, solution in solutions for release in solution.values()]
    clashes = [
        (release, need)
        for release, python in picked
        for need in release.needs(python)
        if any(other.name == need.name and other.version not in need.allowed for other, _ in picked)
    ]
    direct = [(release, need) for release, need in clashes if any(need.name == each.name for each in asked)]
    return unique(f"{release} requires {need}" for release, need in direct or clashes)[:MAX_NOTES]


def unavailable(need: Need, mac: MacSetup) -> Finding | None:
    """Why one requirement cannot be met on Apple silicon. Returns None if it can."""
    found = [each for each in wheels.matching(need) if each.is_listed or not each.arm64]
    versions = _versions(wheels.table()[need.name])
    if not found:
        note = f"its releases for Apple silicon are {versions}, so neither the Python nor the machine is at fault"
        return incompatible("no-such-release", f"No release of {need.name} is {need.allowed}", [note])
    if not (for_arm := [each for each in found if each.arm64 or each.source]):
        notes = [f"those of its releases that have one: {versions}"]
        if need.name == "tensorflow":
            earlier = _versions([each for each in wheels.table()["tensorflow-macos"] if order(each.version) < (2, 13)])
            notes.append(f"before 2.13, Apple silicon needs the package tensorflow-macos, which has {earlier}")
        return incompatible("no-wheel", f"{need} has no wheel for Apple silicon", notes)
    pythons = [mac.python] if mac.python else WHEEL_PYTHONS
    if not (for_python := [(each, python) for each in for_arm for python in pythons if each.installs_on(python)]):
        message = f"{need} does not exist for Python {minor(mac.python or '')}"
        return incompatible("no-wheel", message, [note_on_pythons(for_arm)])
    if not (fitting := [(each, python) for each, python in for_python if each.installs_on(python, mac.macos)]):
        note = f"it needs macOS {min(each.macos for each, _ in for_python)} or later"
        return incompatible("old-macos", f"{need} does not run on macOS {mac.macos}", [note])
    return None if mac.solve(Request((need,))) else _lacking(*fitting[0], mac)


def _lacking(release: Published, python: str, mac: MacSetup) -> Finding | None:
    """The reason among what a release requires."""
    for required in release.needs(python):
        if required.name != release.name and (finding := unavailable(required, mac)):
            return replace(finding, notes=(f"{release} requires it", *finding.notes))
    return None


def note_on_pythons(found: Sequence[Published]) -> str:
    pythons = [python for python in WHEEL_PYTHONS if any(each.installs_on(python) for each in found)]
    return f"on Apple silicon it has wheels for Python {' to '.join(dict.fromkeys([pythons[0], pythons[-1]]))}"


def _versions(found: Sequence[Published]) -> str:
    versions = [each.version for each in reversed(found) if each.arm64 and not each.is_yanked]
    if len(versions) > 20:
        return f"{versions[0]} to {versions[-1]}"
    return ", ".join(versions) or "none"


class _Install(NamedTuple):
    python: str
    plugin: str
    tensorflow: str  # its line, such as "2.18"
    requirements: list[str]


def working_set(
    mac: MacSetup, installed: Mapping[str, str | None], held: Mapping[str, Range], tensorflow: str | None
) -> Suggestion:
    """The smallest change that gives a pair that works: the plugin alone, else TensorFlow, else another Python too.

    Args:
        mac: The machine.
        installed: The versions that are there now, or that would be.
        held: Other packages that must install with the pair. Each stays in its range if it can, and is named if not.
        tensorflow: The release to keep, if that works.
    """
    if not _best_install(mac.with_any_python(), held, tensorflow):
        held = {}  # a package that goes with no pair is left out, as a last resort
    if not (found := _best_install(mac, held, tensorflow)):
        return new_environment(mac, held, tensorflow)
    has_numpy_1 = order(installed.get("numpy") or "2") < (2,)
    command = releases.pip_install(*(each for each in found.requirements if each != "numpy<2" or not has_numpy_1))
    # They share one directory, so removing one afterwards would take the new files with it.
    present = [name for name in TENSORFLOWS if name in installed]
    is_stale = any(minor(installed[name] or "") != found.tensorflow for name in present)
    if is_stale and present != [Need.parse(found.requirements[0]).name]:
        command = f"python -m pip uninstall -y {' '.join(present)}\n{command}"
    title = f"install tensorflow-metal {found.plugin} with TensorFlow {found.tensorflow}"
    return Suggestion(title, command, id="working-pair")


def new_environment(mac: MacSetup, held: Mapping[str, Range], tensorflow: str | None = None) -> Suggestion:
    """A virtual environment with a pair that works: on this Python if one installs into it, else on another."""
    attempts = [(mac, held), (mac.with_any_python(), held), (mac.with_any_python(), {})]
    found = next(filter(None, (_best_install(*attempt, tensorflow) for attempt in attempts)), None)
    if not found:
        updated = new_environment(mac._replace(macos=None), held, tensorflow)
        return replace(updated, title=f"update macOS, then {updated.title}")
    title = f"make a new environment with Python {found.python}"
    if mac.python_is_x86 and mac.apple_silicon:
        title = f"install an arm64 Python {found.python}, and make a new environment with it"
    activated = f"python{found.python} -m venv .venv-metal\nsource .venv-metal/bin/activate"
    return Suggestion(title, f"{activated}\n{releases.pip_install(*found.requirements)}", id="new-environment")


def _best_install(mac: MacSetup, held: Mapping[str, Range], kept: str | None) -> _Install | None:
    """The first pair that installs beside the other packages: with TensorFlow as it is, in its line, or the newest."""
    others = {name: allowed for name, allowed in held.items() if name not in TENSORFLOWS_AND_PLUGIN}
    pairs = mac.working_pairs()[::-1]
    own = [(plugin, line) for plugin, line in pairs if kept and line == minor(kept)]
    for plugin, tensorflow in [*((plugin, kept or line) for plugin, line in own), *own, *pairs]:
        pair = releases.requirements(plugin, tensorflow)
        if solved := mac.solve(Request((*map(Need.parse, pair), *map(Need, others)), preferred=others)):
            python, solution = solved
            moved = [name for name in others if name in solution and solution[name].version not in others[name]]
            # Left open, one that holds TensorFlow would be upgraded again, and take it along.
            moved += [name for name in others if wheels.is_companion(name) and others[name] == Range()]
            pins = [f"{name}=={minor(solution[name].version)}.*" for name in moved if f"{name}<2" not in pair]
            return _Install(minor(python), plugin, minor(tensorflow), [*pair, *pins])
    return None


def working_install(mac: MacSetup) -> list[Suggestion]:
    """The newest pair that installs. For an x86 Python on an unknown processor, one command for each case."""
    if mac.python_is_x86 and mac.apple_silicon is None:
        return [
            replace(each, title=f"on {where}, {each.title}")
            for where, apple_silicon in (("Apple silicon", True), ("an Intel Mac", False))
            for each in working_install(mac._replace(apple_silicon=apple_silicon))
        ]
    return [working_set(mac, {}, {}, None)]


def installed_again(mac: MacSetup) -> list[Suggestion]:
    """For a wheel of the right release and the wrong processor, which pip would keep."""
    return [replace(each, snippet=f"{each.snippet} --force-reinstall") for each in working_install(mac)]
