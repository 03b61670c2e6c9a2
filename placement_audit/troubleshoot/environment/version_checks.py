"""Whether the releases in a set-up go together, from their numbers alone.

Each check yields findings, and a sentence for whatever keeps it from calling the set-up sound.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from placement_audit.codes import Cause, kind_of
from placement_audit.report import advice
from placement_audit.report.model import Finding, Suggestion
from placement_audit.targets import releases, wheels
from placement_audit.targets.releases import PluginRelease, minor, order
from placement_audit.targets.target import XLA_ON_EVERY_GPU
from placement_audit.targets.wheels import PLUGIN, TENSORFLOWS, Need, Range
from placement_audit.troubleshoot import installing
from placement_audit.troubleshoot.environment.installed import COMMUNITY_PLUGIN, Setup
from placement_audit.troubleshoot.installing import incompatible
from placement_audit.troubleshoot.logs import causes


def working_set(setup: Setup, *, keep_tensorflow: bool = True) -> Suggestion:
    """The smallest change that gives a pair that works, with the packages that must move with it."""
    known = {name: Range.at(version) for name, version in setup.packages.items() if version}
    # In an environment, pip itself moves the packages that TensorFlow requires.
    held = setup.asked or {name: known.get(name, Range()) for name in setup.packages if wheels.is_companion(name)}
    return installing.working_set(setup.mac, setup.packages, held, setup.tensorflow if keep_tensorflow else None)


Outcome = Finding | str

_FIRST_WITH_KERAS_3 = (2, 16)
_FIRST_WITH_NUMPY_2 = (2, 18)
_CLASHES_WITH_PYARROW = ("2.20", 21)
_ANY_PYTHON = "3.11"  # for requirements that do not depend on it
_NO_MAC = "The text has no tensorflow-metal and no sign of a Mac; other GPUs' drivers are not checked here."


def run(setup: Setup) -> Iterator[Outcome]:
    if setup.under_rosetta:
        message = "This Python is built for x86, and runs under Rosetta on Apple silicon"
        note = "TensorFlow's x86 wheels are reported to die there with an illegal instruction"
        yield incompatible("rosetta", message, [note], installing.new_environment(setup.mac, {}))
    elif setup.is_mac and setup.machine == "x86_64":
        yield (
            "This is an Intel Mac. The tables of releases and kernels are for Apple silicon, so its packages were not "
            'checked; audit with target="live", which reads this machine\'s own kernels.'
        )
        if not setup.is_live:
            yield "If the Mac has Apple silicon, these x86 packages run under Rosetta: install an arm64 Python instead."
    elif setup.is_mac and (foreign := [name for name in installing.NEVER_ON_A_MAC if name in (setup.asked or ())]):
        yield installing.never_on_a_mac(foreign[0], working_set(setup))
    elif setup.refused is not None:
        yield from _refusal(setup, setup.refused)
    elif not setup.tensorflow:
        yield from _no_tensorflow(setup)
    else:
        yield from _one_tensorflow(setup)
        yield from _plugin(setup, setup.tensorflow)
        yield from _keras(setup, setup.tensorflow)
        yield from _numpy(setup, setup.tensorflow)
        yield from _pyarrow(setup, setup.tensorflow)
        yield from _companions(setup, setup.tensorflow)


def has_wheels(setup: Setup) -> bool:
    """Whether it has a TensorFlow and a plugin, and both install on its Python."""
    release = _release(setup.plugin) if setup.plugin and not setup.refused else None
    return release is not None and setup.tensorflow is not None and not _for_other_python(setup, release)


def _refusal(setup: Setup, request: wheels.Request) -> Iterator[Outcome]:
    finding = installing.refusal(request, setup.mac, working_set(setup))
    if not setup.is_mac:
        yield _NO_MAC
        yield f"On Apple silicon it would not install: {finding.message}."
    elif setup.excuse and kind_of(finding.cause) != "conflict":
        yield f"{finding.message}, but {setup.excuse}."
    else:
        yield finding


def _no_tensorflow(setup: Setup) -> Iterator[Outcome]:
    if setup.has_tensorflow:
        yield "The text does not give TensorFlow's version; `pip list` does."
    elif not setup.is_live:
        yield "The text names no TensorFlow. Give it the output of `pip freeze` or `pip list`, or a requirements file."
    elif setup.plugin:
        note = "the plugin does not depend on it, so pip does not bring it along"
        message = "tensorflow-metal is installed without TensorFlow"
        yield incompatible("no-tensorflow", message, [note], working_set(setup))
    else:
        command = one_line(working_set(setup)) if setup.is_mac else releases.pip_install("tensorflow")
        yield f"TensorFlow is not installed for this Python. To install it: {command}"


def _one_tensorflow(setup: Setup) -> Iterator[Outcome]:
    present = {name: version for name in TENSORFLOWS if (version := setup.packages.get(name))}
    listed = " and ".join(map(" ".join, present.items()))
    if setup.is_mac and all(_is_hollow(name, version, setup.is_complete) for name, version in present.items()):
        fill = Suggestion(
            "add tensorflow-macos, which has the code, to the project and lock it again",
            releases.pip_install(f"tensorflow-macos=={setup.tensorflow}"),
            detail="In the project, give it the marker sys_platform == 'darwin' and platform_machine == 'arm64'.",
            id="tensorflow-macos",
        )
        fix = fill if "tensorflow" in present else working_set(setup)
        yield causes.EMPTY_WHEEL.finding(setup.mac, f"{listed} holds no TensorFlow on Apple silicon", fix)
    if len(set(map(minor, present.values()))) > 1:
        again = releases.pip_install(f"tensorflow=={minor(setup.tensorflow or '')}.*")
        command = f"python -m pip uninstall -y {' '.join(present)}\n{again}"
        fix = working_set(setup) if setup.is_mac else Suggestion("keep one of them", command, id="one-tensorflow")
        note = "they install into the same directory, so what is imported may be a mix of releases"
        yield incompatible("two-tensorflows", f"{listed} overwrite each other", [note], fix)


def _is_hollow(name: str, version: str, is_complete: bool) -> bool:
    """Whether the wheel is empty, and the package that has its code cannot have come with it."""
    empty = (release for release in _published(name, version) if release.is_empty)
    return any(is_complete or all(need.name == name for need in release.needs(_ANY_PYTHON)) for release in empty)


def _published(name: str, version: str) -> Sequence[wheels.Published]:
    """The release, if the table has it."""
    return wheels.matching(Need(name, Range.at(version)))[:1] if name in wheels.table() else ()


def _plugin(setup: Setup, tensorflow: str) -> Iterator[Outcome]:
    if COMMUNITY_PLUGIN in setup.packages:
        yield f'{COMMUNITY_PLUGIN} is not Apple\'s plugin, and is not checked here; audit with target="live".'
    elif PLUGIN not in setup.packages:
        if setup.is_mac:
            message = "tensorflow-metal is not installed, so TensorFlow uses only the CPU of this Mac"
            yield Finding("no-gpu", message, suggestions=(working_set(setup),), cause=Cause("absent"))
        elif not setup.is_live:
            yield _NO_MAC
    elif not setup.plugin:
        yield "The text does not give the version of tensorflow-metal; `pip list` does."
    elif release := _release(setup.plugin):
        yield from _wheels(setup, release)
        yield from _pairing(setup, release, tensorflow)
    else:
        yield f"tensorflow-metal {setup.plugin} is unknown to this release of placement-audit."


def _release(version: str) -> PluginRelease | None:
    """The release itself or, for an unlisted patch such as 0.1.0, the first of its line."""
    siblings = (release for release in releases.PLUGINS if minor(release.version) == minor(version))
    is_newer = order(version) > order(releases.PLUGINS[-1].version)
    return None if is_newer else releases.plugin(version) or next(siblings, None)


def _for_other_python(setup: Setup, release: PluginRelease) -> tuple[str, Sequence[str]] | None:
    """The plugin or else TensorFlow, with its own Pythons, if it has no wheel for this one."""
    pythons = {
        f"tensorflow-metal {setup.plugin}": release.pythons,
        f"TensorFlow {setup.tensorflow}": wheels.tensorflow_pythons(minor(setup.tensorflow or "")),
    }
    return next(((name, own) for name, own in pythons.items() if not setup.mac.has_python(own)), None)


def _wheels(setup: Setup, release: PluginRelease) -> Iterator[Finding]:
    if unfit := _for_other_python(setup, release):
        name, pythons = unfit
        message = f"{name} does not exist for Python {minor(setup.python or '')}"
        note = f"on Apple silicon it has wheels for Python {pythons[0]} to {pythons[-1]}"
        yield incompatible("no-wheel", message, [note], working_set(setup))
    if not setup.mac.has_macos(release.macos):
        message = f"tensorflow-metal {setup.plugin} does not run on macOS {setup.macos}"
        yield incompatible("old-macos", message, [f"it needs {release.macos} or later"], working_set(setup))


def _pairing(setup: Setup, release: PluginRelease, tensorflow: str) -> Iterator[Outcome]:
    """Tell a pair that cannot be imported from one that merely is not supported."""
    if not releases.lacks_symbols(release.version, tensorflow):
        if minor(tensorflow) not in release.tensorflows:
            yield (
                f"tensorflow-metal {setup.plugin} is not known to work with TensorFlow {tensorflow}: the pair is "
                "unsupported, though no missing symbol is known to stop its import. For a supported one: "
                + one_line(working_set(setup))
            )
        yield from _faulty_tensorflow(setup, tensorflow)
        return
    last = releases.PLUGINS[-1].tensorflows[-1]
    if order(minor(tensorflow)) > order(last):
        why = f"no release of the plugin loads after TensorFlow {last}: the import fails with 'Library not loaded'"
    else:
        why = f"the plugin is made for TensorFlow {release.tensorflows[-1]}: the import fails with 'Symbol not found'"
    message = f"tensorflow-metal {setup.plugin} does not work with TensorFlow {tensorflow}"
    notes = [why, "the plugin declares no bound on TensorFlow, so pip installs such a pair without a warning"]
    yield incompatible("cannot-import", message, notes, working_set(setup))


def _faulty_tensorflow(setup: Setup, tensorflow: str) -> Iterator[Finding]:
    """The releases that load the plugin, and then fail on some programs."""
    if minor(tensorflow) == releases.FAULTY_COPIES:
        yield Finding(
            "known-defect",
            f"TensorFlow {tensorflow} loads the plugin, and then fails on some models",
            notes=(releases.FAULTY_COPIES_NOTE,),
            suggestions=(working_set(setup),),
            consequence="crash",
            cause=Cause("faulty-copies"),
        )
    elif minor(tensorflow) == XLA_ON_EVERY_GPU:
        yield Finding(
            "known-defect",
            f"The optimizers of TensorFlow {tensorflow} compile with XLA, which a Mac's GPU does not have",
            notes=(
                'training with one raises "could not find registered platform with id"; the legacy ones work',
                "reported in public: https://github.com/tensorflow/tensorflow/issues/58988",
            ),
            suggestions=(working_set(setup, keep_tensorflow=False), advice.LEGACY_OPTIMIZER),
            consequence="crash",
            cause=Cause("compiled-optimizer"),
        )


def _keras(setup: Setup, tensorflow: str) -> Iterator[Outcome]:
    line, keras, tf_keras = minor(tensorflow), setup.packages.get("keras"), setup.packages.get("tf-keras")
    brings_keras_3 = order(line) >= _FIRST_WITH_KERAS_3
    # Before 2.6, TensorFlow holds its own Keras.
    if keras and order(line) >= (2, 6) and (order(keras) < (3,) if brings_keras_3 else minor(keras) != line):
        wanted = "keras>=3" if brings_keras_3 else f"keras=={line}.*"
        fix = Suggestion("install the Keras of this TensorFlow", releases.pip_install(wanted), id="matching-keras")
        if line == "2.15" and order(keras) >= (3,):
            yield f"TensorFlow 2.15 asks for Keras 2.15, and only early releases of Keras 3 run on it: {fix.snippet}"
        else:
            message = f"Keras {keras} does not go with TensorFlow {tensorflow}"
            yield incompatible("other-keras", message, [f"it needs {wanted}"], fix)
    if not brings_keras_3 or (tf_keras and minor(tf_keras) == line):
        return
    # Left to its dependencies, tf-keras would bring the `tensorflow` package over whichever one is installed.
    command = releases.pip_install(f"tf-keras=={line}.*") + " --no-deps"
    fix = Suggestion("install the matching tf-keras", command, id="matching-keras")
    if setup.wants_keras_2:
        found = f"tf-keras {tf_keras} does not go with TensorFlow {tensorflow}" if tf_keras else "tf-keras is missing"
        yield incompatible("other-keras", found, ["TF_USE_LEGACY_KERAS is set, so tf.keras is that package"], fix)
    elif tf_keras:
        yield f"tf-keras {tf_keras} is made for another TensorFlow, which matters if you use Keras 2: {fix.snippet}"


def _companions(setup: Setup, tensorflow: str) -> Iterator[str]:
    """pip only warns where an upgrade of TensorFlow leaves behind a package that is built for the last one."""
    for name, version in setup.packages.items():
        if version and wheels.is_companion(name) and name != "tf-keras":  # that one has its own check
            for release in _published(name, version):
                needs = (need for need in release.needs(_ANY_PYTHON) if need.name in TENSORFLOWS)
                if unmet := next((need for need in needs if tensorflow not in need.allowed), None):
                    yield f"{release} requires {unmet}, so it may not import: {one_line(working_set(setup))}"


def _numpy(setup: Setup, tensorflow: str) -> Iterator[Outcome]:
    numpy = setup.packages.get("numpy")
    if numpy and order(numpy) >= (2,) and order(tensorflow) < _FIRST_WITH_NUMPY_2:
        yield causes.NUMPY_2.finding(setup.mac, f"NumPy {numpy} does not go with TensorFlow {tensorflow}")
    elif numpy and order(numpy) >= (2, 6) and (2, 22) <= order(tensorflow) <= (2, 22, 1):
        yield causes.NUMPY_2_6.finding(setup.mac, f"NumPy {numpy} does not go with TensorFlow {tensorflow}")


def _pyarrow(setup: Setup, tensorflow: str) -> Iterator[Outcome]:
    pyarrow = setup.packages.get("pyarrow")
    line, major = _CLASHES_WITH_PYARROW
    if not (setup.is_mac and pyarrow) or order(minor(tensorflow)) < order(line):
        return
    if (minor(tensorflow), order(pyarrow)[0]) == (line, major):
        message = f"On a Mac, importing both TensorFlow {tensorflow} and pyarrow {pyarrow} aborts or hangs"
        yield causes.PYARROW.finding(setup.mac, message, working_set(setup, keep_tensorflow=False))
    else:
        yield (
            f"On a Mac, importing both TensorFlow {line} and pyarrow {major} aborts or hangs. Whether TensorFlow "
            f"{tensorflow} and pyarrow {pyarrow} do is not known."
        )


def one_line(suggestion: Suggestion) -> str:
    return suggestion.snippet.replace("\n", " && ")
