"""Why pip, uv, Poetry or conda could not install TensorFlow, or the plugin did not load, from what they printed."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from packaging.utils import canonicalize_name

from placement_audit.codes import kind_of
from placement_audit.report import advice
from placement_audit.report.model import Finding, Suggestion
from placement_audit.support import phrases
from placement_audit.targets import releases, wheels
from placement_audit.targets.wheels import PLUGIN, TENSORFLOWS, TENSORFLOWS_AND_PLUGIN, Need, Range, Request
from placement_audit.troubleshoot import installing
from placement_audit.troubleshoot.installing import MacSetup, incompatible, working_install
from placement_audit.troubleshoot.logs.normalize import WhitespaceFreeText, literals, unwrap
from placement_audit.troubleshoot.logs.platform import IF_A_MAC, Platform

# What an installer says of a requirement that it finds nothing for. A space stands for any whitespace, or none.
_NOT_FOUND = (
    r"satisfies the requirement {need}",  # pip
    r"No matching distribution found for {need}",
    r"Distribution `?{need} @",  # uv
    r"there (?:is|are) no versions? of {need}",
    r"{need} ha(?:s|ve) no (?:usable )?wheels",
    r"only [^ ]+ is available and [\w -]{{1,60}} (?:require|depends on) {need}",
    r"Unable to find installation candidates for {need}",  # Poetry
    r"{need} which doesn't match any versions",
    r"Could not find a matching version of package {need}",
    r"Unable to find candidates for {need}",  # PDM
)
_NOT_IN_CONDA = (
    r"not available from current channels: {listed}{need}",
    r"ResolvePackageNotFound: {listed}{need}",
    r"nothing provides (?:requested )?{channel}{need}",
    r"{need}[ *=]* does not exist \(perhaps",
    r"(?:UnsatisfiableError|Could not solve for environment specs)[\s\S]{{0,1500}}?(?:- |─ |package ){need}",
)
_CONFLICT = "ResolutionImpossible|conflicting dependencies|No solution found when resolving|version solving failed"
_NO_SUCH_WHEEL = r"(?P<name>\w+)-\d[\w.]*-(?P<tags>[\w.-]+)\.whl is not a supported wheel"
_PYTHON_RANGE = r"is not compatible with some of the required packages Python requirement"
FAILURE_PHRASES = (
    *("satisfies the requirement", "No matching distribution", "have a source distribution or wheel", "no wheels with"),
    *("installation candidates", "matching version of package", "Unable to find candidates", "current channels:"),
    *("ResolvePackageNotFound", "nothing provides", "UnsatisfiableError", "solve for environment specs"),
    *("is not a supported wheel", *literals(_CONFLICT)),
)
"""Every failure of an installer's that is read here has one of these."""
PHRASES = (*FAILURE_PHRASES, "dlopen(")

_APPLES = (PLUGIN, "tensorflow-macos", "tensorflow-deps")
_CLAUSE = r"(?:[=<>!~]=|[<>^~=])? ?\d{1,4}(?:\.\d{1,3}){0,3}(?:\.?\*|\.?(?:a|b|rc|dev|post)\d{1,9})?"
_LISTED = re.compile(r"\(from\s*versions:([^)]{0,4000})\)")


def findings(text: WhitespaceFreeText, platform: Platform) -> Iterator[Finding]:
    """The first failure of an installer, if it concerns TensorFlow or a package tied to it; and that of the loader."""
    if text.mentions(FAILURE_PHRASES):
        plain = re.sub("[│╰×▶]", " ", text.cleaned)
        # The second is for a console that broke its lines inside words.
        if finding := _finding(plain, platform) or _finding(unwrap(plain), platform):
            yield finding
    if finding := _load_failure(text.text, platform):
        yield finding


def _finding(text: str, platform: Platform) -> Finding | None:
    if wheel := _compiled(_NO_SUCH_WHEEL).search(text) if ".whl" in text else None:
        return _foreign_wheel(wheel, platform) if wheel["name"].startswith("tensorflow") else None
    if need := _first_need(_NOT_FOUND, text):
        is_related = "tensorflow" in text or wheels.is_companion(need.name)  # NumPy may fail for any program
        return _not_found(need, text, platform) if is_related else None
    if (need := _first_need(_NOT_IN_CONDA, text)) and need.name.startswith("tensorflow"):
        return _not_in_conda(need, platform)
    if _compiled(_CONFLICT).search(text) and (needs := _conflicting(text)):
        return _conflict(needs, text, platform)
    return None


@functools.cache
def _compiled(template: str) -> re.Pattern[str]:
    names = sorted([*wheels.table(), *installing.NEVER_ON_A_MAC, *_APPLES], key=len, reverse=True)
    name = "|".join(each.replace("-", "[-_]") for each in names)
    need = (
        rf"(?<![_/.-])(?P<name>(?i:{name}))(?![a-z_]|-[a-z])(?:\[[\w,-]{{1,60}}\])?(?:\{{[^}}]{{1,200}}\}})?"
        rf"(?:(?: \(|(?= [=<>!~])| (?=\d+\.\d)) (?P<range>{_CLAUSE}(?: , {_CLAUSE}){{0,12}})\)?| \(\*\))?"
    )
    channel = r"(?:[\w/-]{1,40}::)?"
    listed = rf"(?:- \S{{1,100}}\s+){{0,200}}?- {channel}"
    pattern = template.format(need=need, channel=channel, listed=listed)
    # Not inside a class of characters.
    return re.compile(re.sub(r"(\[(?:\\.|[^\]\\])*\])|( \??)", lambda found: found[1] or r"\s{0,40}", pattern))


def _need(found: re.Match[str]) -> Need:
    written = "".join((found["range"] or "*").split())
    try:
        return Need(canonicalize_name(found["name"]), Range.of_poetry(written))
    except ValueError:
        return Need(canonicalize_name(found["name"]))


def _first_need(templates: Sequence[str], text: str) -> Need | None:
    return next((_need(found) for each in templates if (found := _compiled(each).search(text))), None)


def _not_found(need: Need, text: str, platform: Platform) -> Finding:
    if platform.is_no_mac:
        return _off_a_mac(need)
    if need.name not in wheels.table():
        return installing.never_on_a_mac(need.name, *working_install(platform.machine))
    listed = re.findall(wheels.VERSION, found[1]) if (found := _LISTED.search(text)) else []
    mac, pythons = _as_listed(need.name, listed, platform)
    if mac.python_is_x86 and any(each.arm64 and each.is_listed for each in wheels.matching(need)):
        message = f"This Python is built for x86, for which {need} has no wheel"
        note = "on Apple silicon an x86 Python runs under Rosetta; for an Intel Mac, TensorFlow ends at 2.16"
        return incompatible("wrong-processor", message, [note], *working_install(mac))
    held = {need.name: need.allowed} | {each.name: each.allowed for each in _asked_for(text)}
    if finding := installing.unavailable(need, mac):
        fixes = _other_releases(need, held, mac._replace(python=mac.python or next(iter(pythons), None)))
        finding = replace(finding, suggestions=tuple(fixes))
    else:
        finding = _unfitting(need, held, mac, lists_others=bool(pythons))
    is_certain = platform.is_mac or kind_of(finding.cause) == "no-such-release" or need.name in _APPLES
    return finding if is_certain else replace(finding, notes=(*finding.notes, IF_A_MAC))


def _other_releases(need: Need, held: dict[str, Range], mac: MacSetup) -> list[Suggestion]:
    if mac.python_is_x86:
        return working_install(mac)
    is_free = len(held) == 1 and need.name not in TENSORFLOWS_AND_PLUGIN and not wheels.is_companion(need.name)
    if is_free and (solved := mac.solve(Request((Need(need.name),)))):
        command = releases.pip_install(f"{need.name}=={solved[1][need.name].version}")
        detail = "In a project, ask for it with `poetry add` or `uv add`, so that the lock changes too."
        return [Suggestion("use a release that has a wheel", command, detail=detail, id="other-release")]
    return [installing.working_set(mac, {}, held, need.allowed.pin if need.name in TENSORFLOWS else None)]


def _unfitting(need: Need, held: dict[str, Range], mac: MacSetup, *, lists_others: bool) -> Finding:
    """For an installer that found nothing, although a wheel for Apple silicon exists."""
    found = wheels.matching(need)
    macos = min(each.macos for each in found if each.arm64 or each.source) or 11
    suspects = [] if mac.python else ["this Python is another release"]
    suspects += ["the index did not have it then"] if lists_others else ["the Python is built for x86"]
    notes = [
        f"{installing.note_on_pythons(found)}, on macOS {macos} or later",
        f"so {', or '.join(suspects)}, or pip or macOS is too old",
    ]
    message = f"{need} has no wheel for this Python or this machine"
    fix = installing.new_environment(mac._replace(python_is_x86=True, apple_silicon=True), held)  # the worst case
    return incompatible("unfit-machine", message, notes, fix, advice.DOCTOR)


def _asked_for(text: str) -> list[Need]:
    """The companion of TensorFlow whose requirement failed, where the installer names it."""
    named = (found for each in (r"\(from {need}", "{need} depends on") if (found := _compiled(each).search(text)))
    return [Need(name) for found in named if wheels.is_companion(name := _need(found).name)]


def _as_listed(name: str, listed: Sequence[str], platform: Platform) -> tuple[MacSetup, list[str]]:
    """The machine, and the Pythons that it may have: pip lists the releases that would install there."""
    mac, seen = platform.machine, [each for each in wheels.table()[name] if each.version in listed]
    if not seen or any(each.source for each in seen):
        return mac, []
    if not all(each.arm64 for each in seen):
        is_x86 = all(each.x86_64 for each in seen if releases.order(each.version) >= (2, 5))
        return mac._replace(python_is_x86=mac.python_is_x86 or (is_x86 and platform.is_mac)), []
    span = [each for each in wheels.table()[name] if releases.order(each.version) <= releases.order(seen[0].version)]
    pythons = [
        python
        for python in releases.WHEEL_PYTHONS
        if seen == [each for each in span if python in each.arm64 and (each in seen or not each.is_yanked)]
    ]
    return mac._replace(python=mac.python or (pythons[0] if len(pythons) == 1 else None)), pythons


def _off_a_mac(need: Need) -> Finding:
    if need.name in _APPLES:
        marked = f"{need}; sys_platform == 'darwin' and platform_machine == 'arm64'"
        fix = Suggestion("ask for it on Apple silicon alone", releases.pip_install(marked), id="mac-marker")
        return incompatible("no-wheel", f"{need.name} exists only for macOS", ["this text is from another system"], fix)
    note = "this text is not from a Mac, and other systems' wheels are not known here"
    return incompatible("no-wheel", f"The installer found no {need} for this Python and this machine", [note])


def _foreign_wheel(wheel: re.Match[str], platform: Platform) -> Finding:
    message = f"This wheel of {canonicalize_name(wheel['name'])} is for another Python, processor or system"
    note = f"it is built for {wheel['tags']}; given a name and no file, pip picks the wheel that fits"
    return incompatible("no-wheel", message, [note], *([] if platform.is_no_mac else working_install(platform.machine)))


def _not_in_conda(need: Need, platform: Platform) -> Finding:
    if platform.is_no_mac:
        return _off_a_mac(need)
    fixes = working_install(platform.machine)
    if platform.machine.python_is_x86:
        message = f"This conda is built for x86 (osx-64), and finds no {need}"
        note = "on Apple silicon it makes x86 environments, which run under Rosetta; Miniforge has an arm64 installer"
        return incompatible("wrong-processor", message, [note], *fixes)
    note = "Apple's plugin and the TensorFlow for it come from pip, which works inside a conda environment too"
    if need.name == "tensorflow-deps":
        note = "it is only in Apple's channel, for an arm64 conda and an old Python; TensorFlow no longer needs it"
    return incompatible("no-wheel", f"conda has no {need} for this environment", [note], *fixes, advice.DOCTOR)


def _conflicting(text: str) -> list[Need]:
    """What the user and the packages outside the table ask for, as the first mention of each package has it."""
    asked: dict[str, Need] = {}
    holders: dict[str, Need] = {}
    mentions = _compiled(r"(?P<lead>requested|requires?|depends? on(?: both)?|and) {need}").finditer(text)
    for found in islice(mentions, installing.MAX_NEEDS):
        if _compiled(r"conclude that (?:you|your project) \Z").search(text, max(found.start() - 80, 0), found.start()):
            continue  # uv repeats a package's requirement as the user's
        holder = _compiled(r"{need} \Z").search(text, max(found.start() - 200, 0), found.start())
        if holder and found["lead"] != "and":
            holders.setdefault(_need(holder).name, _need(holder))
        else:
            asked.setdefault(_need(found).name, _need(found))
    needs = [need for need in (holders | asked).values() if need.name in wheels.table()]
    return needs if any(need.name.startswith(("tensorflow", "tf-")) for need in needs) else []


def _conflict(needs: Sequence[Need], text: str, platform: Platform) -> Finding:
    if _compiled(_PYTHON_RANGE).search(text):
        pythons = releases.PLUGINS[-1].pythons
        setting = f'python = ">={pythons[1]},<3.{releases.order(pythons[-1])[1] + 1}"'
        fix = Suggestion("narrow the project's Pythons in pyproject.toml", setting, id="narrow-pythons")
        note = "Poetry wants one set of releases for every Python that the project allows"
        return incompatible("conflict", "The project allows Pythons that TensorFlow's packages do not", [note], fix)
    mac, held = platform.machine._replace(apple_silicon=True), {need.name: need.allowed for need in needs}
    kept = next((need.allowed.pin for need in needs if need.name in TENSORFLOWS), None)
    fixes = [] if platform.is_no_mac else [installing.working_set(mac, {}, held, kept)]
    request = Request(tuple(needs))
    if fixes and not mac.solve(request):
        return installing.refusal(request, mac, *fixes)
    names = phrases.join_truncated(list(map(str, needs)), installing.MAX_NOTES)
    note = "on a Mac these go together, so the clash is with another package, or on another system or Python"
    return incompatible("conflict", f"The installer found no set of releases with {names}", [note], *fixes)


_PLUGIN = re.compile(r"libmetal_?plugin\.dylib|tensorflow-plugins/?[\w.-]{1,80}\.(?:so|dll|dylib)")
_LOAD_FAILURES = (  # the cause, the loader's words near the plugin's name, and what they mean
    (
        "wrong-processor",
        "incompatiblearchitecture|wrongarchitecture",
        "it was built for another processor than this Python",
    ),
    (
        "tensorflow-too-new",
        "Librarynotloaded:'?@rpath/_?pywrap|_?pywrap_?tensorflow_?internal(?=.{0,600}Reason)",
        "it needs a library that it cannot find; TensorFlow 2.20 and later have none that Apple's plugin can use",
    ),
    (
        "missing-symbol",
        "Symbolnotfound:_{0,2}ZN3tsl8internal10LogMessage",
        "it needs a symbol that this TensorFlow lacks, as tensorflow-metal 1.1.0 does on TensorFlow 2.18 and later",
    ),
    ("old-macos", "[Ss]ymbolnotfound[^:]{0,20}:?'?_OBJC_|builtformacOS", "it needs a newer macOS"),
    (
        "missing-symbol",
        "[Ss]ymbolnotfound|undefinedsymbol",
        "it needs a symbol that this TensorFlow lacks: the two releases do not match",
    ),
    ("missing-library", "Librarynotloaded|cannotopensharedobject|notfound", "a library that it needs is missing"),
    ("load-failure", "", "the reason is cut off; most often the two releases do not match"),
)
_MAX_MENTIONS = 200


def _load_failure(text: str, platform: Platform) -> Finding | None:
    for plugin in islice(_PLUGIN.finditer(text), _MAX_MENTIONS):
        nearby = text[max(plugin.start() - 300, 0) : plugin.end() + 3000]
        # A crash's stack names the plugin too.
        if re.search(r"dlopen\(|NotFoundError|Referencedfrom", nearby):
            break
    else:
        return None
    kind, reason = next((kind, reason) for kind, pattern, reason in _LOAD_FAILURES if re.search(pattern, nearby))
    if "metal" not in plugin[0]:
        return incompatible(kind, "A plugin does not load into this TensorFlow", [reason], advice.DOCTOR)
    installs = (installing.installed_again if kind == "wrong-processor" else working_install)(platform.machine)
    first = [advice.UPDATE_MACOS] if kind == "old-macos" else []
    message = "tensorflow-metal does not load into this TensorFlow"
    return incompatible(kind, message, [reason], *first, *installs, advice.DOCTOR)
