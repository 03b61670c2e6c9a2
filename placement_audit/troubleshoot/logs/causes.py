"""The table of known causes: what a program prints for each, what it means, and what cures it.

`diagnose` finds them by their lines, and `doctor` by the versions that lead to them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from placement_audit.codes import Cause, Code, Consequence
from placement_audit.compat.errors import LEGACY_OPTIMIZER_LOADING, NO_LEGACY_COUNTERPART
from placement_audit.report import advice
from placement_audit.report.model import Finding, Suggestion
from placement_audit.targets import releases
from placement_audit.targets.defects import DEFECTS, Defect
from placement_audit.troubleshoot.installing import MacSetup, installed_again, new_environment, working_install
from placement_audit.troubleshoot.logs import messages
from placement_audit.troubleshoot.logs.normalize import WhitespaceFreeText, literals
from placement_audit.troubleshoot.logs.platform import IF_A_MAC, Platform, no_gpu

_ISSUES = "reported in public: https://github.com/tensorflow/tensorflow/issues"
# TensorFlow's own remapper can fail in the plugin's words. It logs that, skips the pass and goes on.
_SKIPPED_REMAPPER = "remapperfailed:"


@dataclass(frozen=True)
class KnownCause:
    kind: str  # that of the finding's `Cause`
    pattern: str  # for its line. It is matched without its spaces, and a group `node` names the op at fault
    message: str
    notes: tuple[str, ...]
    fixes: tuple[Suggestion | Callable[[MacSetup], Iterable[Suggestion]], ...] = ()
    code: Code = "incompatible-versions"
    also: str = ""  # a pattern that must occur too, anywhere in the text
    consequence: Consequence | None = None
    needs_metal: bool = False  # other GPUs print the line for other reasons

    def finding(self, machine: MacSetup, message: str = "", *instead: Suggestion) -> Finding:
        """A caller that knows the versions gives a more exact message, and a more exact fix."""
        fixes = (each for fix in self.fixes for each in ([fix] if isinstance(fix, Suggestion) else fix(machine)))
        return Finding(
            self.code,
            message or self.message,
            notes=self.notes,
            suggestions=instead or tuple(fixes),
            consequence=self.consequence,
            cause=Cause(self.kind),
        )


def _notice(pattern: str, message: str, note: str) -> KnownCause:
    return KnownCause("notice", pattern, message, (note,), code="harmless-message")


def _own_environment(machine: MacSetup) -> Iterator[Suggestion]:
    title = "use a virtual environment, which has one site-packages"
    yield replace(new_environment(machine, {}), title=title)


_LAST_WITH_KERAS_2 = Suggestion(
    "upgrade to TensorFlow 2.15, which still has Keras 2",
    f"python -m pip uninstall -y tensorflow-macos\n{releases.pip_install(*releases.requirements('1.1.0', '2.15'))}",
    detail="Off a Mac, leave out tensorflow-metal.",
    id="upgrade",
)
NUMPY_2 = KnownCause(
    "numpy-2",
    r"compiled using NumPy 1\.x cannot be run in|ARRAY_?API not found",
    "A package that is built against NumPy 1 was imported with NumPy 2",
    ("TensorFlow is built against NumPy 1 up to 2.17",),
    (advice.NUMPY_1,),
    also="tensorflow",
)
NUMPY_2_6 = KnownCause(
    "numpy-2.6",
    "'builtin_function_or_method' object has no attribute '_tf_api_names",
    "This TensorFlow cannot be imported with NumPy 2.6",
    ("TensorFlow 2.22 sets an attribute on a function of NumPy's that takes none from 2.6, and declares no bound",),
    (Suggestion("install an earlier NumPy", releases.pip_install("numpy<2.6"), id="other-numpy"),),
)
PYARROW = KnownCause(
    "pyarrow-clash",
    r"mutex lock failed: Invalid argument|RAW: Lock blocking",
    "Two libraries clash as they are imported, most often TensorFlow 2.20 and pyarrow 21",
    (
        "on a Mac the second import aborts, or hangs if pyarrow came first; pandas and others import pyarrow",
        "TensorFlow 2.19 is reported to cure it, and later releases are not known; other libraries print this too",
        f"{_ISSUES}/98563",
    ),
    (working_install,),
    needs_metal=True,
)
EMPTY_WHEEL = KnownCause(
    "empty-wheel",
    "No module named 'tensorflow'",
    "The wheel of TensorFlow that was installed is probably an empty one",
    (
        "the arm64 wheels of tensorflow 2.13.0 to 2.15.0 only ask for tensorflow-macos, which lock files may leave out",
        "from 2.15.1 it is the other way round",
    ),
    (working_install, advice.DOCTOR),
    also=r"(?:Installing|\+|installed[\w.-]{0,2000}?)tensorflow[(=-]{1,2}2\.1[345]\.0",
    needs_metal=True,
)
KNOWN = (
    NUMPY_2,
    NUMPY_2_6,
    PYARROW,
    EMPTY_WHEEL,
    KnownCause(
        "empty-wheel",
        "'tensorflow-macos' is listed as a dependency of itself",
        "tensorflow-macos 2.15.1 holds no TensorFlow, and requires only itself",
        ("from that release on, the package for Apple silicon is tensorflow: ask for that in its place",),
        (working_install,),
    ),
    KnownCause(
        "old-numpy",
        r"compiled against API version 0x[\da-f]{1,2} but this version of numpy is",
        "NumPy is older than the one that a package was built against",
        ("conda's tensorflow-deps brings a NumPy that is too old for later releases of tensorflow-macos",),
        (Suggestion("install a later NumPy 1", releases.pip_install("numpy>=1.23,<2"), id="other-numpy"),),
        also="tensorflow",
    ),
    KnownCause(
        "new-protobuf",
        "Descriptors cannot (?:not )?be created directly",
        "protobuf is too new for code that an old TensorFlow, or a package beside it, was built with",
        ("protobuf 4 refuses code that was generated before 3.19",),
        (
            Suggestion("install protobuf 3", releases.pip_install("protobuf<3.21"), id="protobuf-3"),
            working_install,
        ),
        also="tensorflow",
    ),
    KnownCause(
        "wrong-processor",
        r"_pywrap_?tensorflow\w{0,20}\.so[':(]{0,2} mach-o(?: file)?, but (?:is an incompatible|wrong) architecture",
        "TensorFlow was built for another processor than this Python",
        ("an x86 and an arm64 Python have shared one site-packages, or the Python now runs under Rosetta",),
        (installed_again,),
    ),
    KnownCause(
        "no-wheel",
        r"Failed building wheel for (?:grpcio|h5py|numpy)|Building wheel for (?:grpcio|h5py) \([\w.]+\) \.{3} error",
        "A package that an old TensorFlow requires has no wheel for this Mac, and does not compile",
        ("later releases of TensorFlow require only packages that have wheels",),
        (working_install,),
        also="tensorflow[-_]macos",
    ),
    KnownCause(
        "mlcompute",
        r"No module named '?[\w.]{0,60}mlcompute|cannot import name '?mlcompute",
        "The mlcompute module no longer exists",
        ("it belonged to Apple's fork of TensorFlow 2.4; tensorflow-metal uses the GPU without any import",),
        (
            Suggestion("delete the import and the call to mlcompute.set_mlc_device()", id="no-mlcompute"),
            advice.HIDE_GPU,
        ),
    ),
    KnownCause(
        "loaded-twice",
        "platform is already registered with name",
        "The GPU plugin is loaded twice",
        (
            "TensorFlow loads the tensorflow-plugins folder of every site-packages, the user's own too; and Homebrew's "
            "Python can reach one copy through two paths",
        ),
        (
            _own_environment,
            Suggestion(
                "uninstall the plugin until no copy is left, then install it once",
                "python -m pip uninstall tensorflow-metal",
                id="one-plugin",
            ),
        ),
    ),
    KnownCause(
        "faulty-copies",
        "stream cannot wait for itself",
        "This TensorFlow cannot copy a tensor on a plugin's GPU",
        (releases.FAULTY_COPIES_NOTE,),
        (working_install,),
    ),
    KnownCause(
        "illegal-instruction",
        r"illegal hardware instruction|Illegal instruction|compiled to use AVX\w{0,4} instructions, but"
        r"|SIGILL(?<!signal\.SIGILL)",
        "TensorFlow uses instructions that this processor lacks",
        ("on Apple silicon this is an x86 Python under Rosetta; elsewhere, a processor without AVX",),
        (
            Suggestion(
                "on a Mac, install an arm64 Python and make a new environment with it",
                'python -c "import platform; print(platform.machine())"  # must print arm64',
                id="arm-python",
            ),
        ),
    ),
    KnownCause(
        "old-macos",
        r"\[MPS\w{1,40}[\w:]{1,600}\]: unrecognized selector",
        "The Metal plugin calls a function that this macOS or this GPU's driver lacks",
        ("reported with Adam's update in github.com/tensorflow/tensorflow/issues/50196",),
        (advice.UPDATE_MACOS, advice.HIDE_GPU),
    ),
    KnownCause(
        "legacy-optimizer-loading",
        "'(?:Ada(?:m|max|grad|delta)|Nadam|SGD|RMSprop|Ftrl)' object has no attribute 'build'",
        "The saved model's optimizer cannot be loaded",
        (LEGACY_OPTIMIZER_LOADING, f"{_ISSUES}/61915"),
        (
            Suggestion(
                "load the model without its optimizer, and compile it again",
                "model = keras.models.load_model(path, compile=False)\nmodel.compile(optimizer=optimizer, loss=loss)",
                detail="The optimizer starts again without its state.",
                id="load-uncompiled",
            ),
            _LAST_WITH_KERAS_2,
        ),
    ),
    KnownCause(
        "no-legacy-counterpart",
        "'str' object has no attribute 'minimize'",
        "Keras swapped the optimizer for a legacy class that does not exist",
        (
            NO_LEGACY_COUNTERPART.format("AdamW, Adafactor or Lion"),
            "reported in public: https://github.com/keras-team/keras/issues/18224",
        ),
        (_LAST_WITH_KERAS_2,),
        needs_metal=True,
    ),
    KnownCause(
        "legacy-optimizer-in-keras-3",
        r"optimizers\.legacy ?is not supported in Keras 3",
        "Keras 3 has no legacy optimizers",
        ("from TensorFlow 2.16, tf.keras is Keras 3; the advice to use a legacy optimizer on a Mac was for Keras 2",),
        (
            Suggestion(
                "use the optimizer of the same name",
                "optimizer = keras.optimizers.Adam()  # or your own class",
                id="keras-3-optimizer",
            ),
        ),
    ),
    KnownCause(
        "missing-output",
        r"Missing \d{1,2}-th output from (?:\{\{)?node (?P<node>[\w./-]{1,500}?)(?:\}\}|\(defined|\[\[)",
        "The GPU's kernel for {op} gave no output",
        (
            "a likely cause is an input with no elements, such as an empty batch, which the CPU's kernel accepts",
            "reported in public, for ResizeBilinear: https://github.com/talmolab/sleap/issues/1647",
        ),
        (
            Suggestion(
                "skip the call where the batch is empty", "if len(batch):\n    y = model(batch)", id="skip-empty-batch"
            ),
            advice.HIDE_GPU,
        ),
        code="kernel-refusal",
        needs_metal=True,
    ),
    KnownCause(
        "compiler-error",
        r"error: '(?:anec|mps|mpsx)\.\w{1,60}' op (?:result|operand|requires|failed)",
        "Apple's graph compiler printed an error, and its effect is not known",
        ("users of PyTorch see it too, so it comes from macOS and not from the plugin; the program may go on",),
        (Suggestion("see whether the GPU's numbers are the CPU's", "placement-audit compare train.py", id="compare"),),
        code="known-defect",
        also="mpsFileLoc|MetalPerformanceShaders|anec",
    ),
    KnownCause(
        "slow-augmentation",
        "Using a while_?loop for converting (?:RngReadAndSkip|StatelessRandom|ImageProjectiveTransform|AdjustContrast)",
        "The augmentation layers of Keras 2.9 and 2.10 handle one image at a time, which is slow on any GPU",
        (
            "they use tf.vectorized_map, which falls back to a loop over the batch for random ops; so may your own "
            "code, or KerasCV",
            f"{_ISSUES}/58108",
        ),
        (
            advice.AUGMENT_IN_PIPELINE,
            Suggestion(
                "use a TensorFlow other than 2.9 and 2.10",
                detail="On a Mac, `placement-audit doctor` then names the plugin that goes with it.",
                id="upgrade",
            ),
        ),
        code="known-defect",
        consequence="slow",
    ),
    _notice(
        r"with 0 MB memory[\w:]{0,30}\) - physical Pluggable|device:GPU:\d with 0 MB memory\)(?! - physical GPU)",
        '"0 MB memory" is harmless',
        "the plugin reports no figure; the same line says that the GPU was found",
    ),
    _notice(
        "Could not identify NUMA node|successful NUMA node read from SysFS|could not open file to read NUMA node",
        "The line about the NUMA node is harmless",
        "NUMA concerns servers with several banks of memory; TensorFlow assumes one, and goes on",
    ),
    _notice(
        "Failed to get CPU frequency",
        '"Failed to get CPU frequency" is harmless',
        "only TensorFlow's profiling asks for that figure",
    ),
    _notice(
        "None of the MLIR [Oo]ptimization [Pp]asses are enabled",
        '"None of the MLIR Optimization Passes are enabled" is harmless',
        "those passes are off by default",
    ),
    _notice(
        "Plugin optimizer for device_?type GPU is enabled",
        '"Plugin optimizer for device_type GPU is enabled" is harmless',
        "it is printed whenever a graph is prepared, and does not say which ops run on the GPU",
    ),
    _notice(
        "GPU implementation does not produce the same series",
        'The note that the GPU "does not produce the same series" is harmless',
        "a seed gives other random numbers on the GPU than on the CPU",
    ),
    _notice(
        _SKIPPED_REMAPPER,
        '"remapper failed" is harmless',
        "this is TensorFlow's own pass, not the plugin's: TensorFlow skips it for that graph, and goes on",
    ),
    _notice(
        "Unable to register cu(?:FFT|DNN|BLAS) factory",
        '"Unable to register cuDNN factory" and its like are harmless',
        "the Linux wheel registers these twice, and keeps the first",
    ),
)
_NO_GPU = {
    r"GPUs Available:? 0(?![.,]\d)": "the script counts 0 GPUs",
    "Skipping registering GPU devices": "TensorFlow could not load its GPU libraries",
    "failed call to cuInit|no CUDA-capable device": "the CUDA driver found no usable GPU",
    "Device mapping: no known devices": "the session has no device but the CPU",
}
_NO_METAL_DEVICE = KnownCause(
    "absent",
    "No supported GPU was found",
    "TensorFlow probably sees no GPU",
    (
        'tensorflow-metal prints "No supported GPU was found" when Metal offers it no device that it can use',
        "other software prints the same words, so the line may not be TensorFlow's",
    ),
    (advice.DOCTOR,),
    code="no-gpu",
)
_DEFECTS = [defect for defect in DEFECTS if defect.log_pattern]
_PATTERNS = [each.pattern for each in (*KNOWN, _NO_METAL_DEVICE) if each.code != "harmless-message"]
PHRASES = literals("|".join([*_PATTERNS, *_NO_GPU, *(defect.log_pattern for defect in _DEFECTS)]))
_MANGLED_NAMESPACE = re.compile(r"ZN12metal_plugin(?=\d\d)\d\d")
_ROOM = 2000  # after a defect's message, for its node


def findings(text: WhitespaceFreeText, platform: Platform) -> Iterator[Finding]:
    """A finding for each cause, and each of the plugin's defects, whose line is in the text."""
    for cause in KNOWN:
        line = text.search(cause.pattern)
        if line and re.search(cause.also, text.text) and (platform.may_be_a_mac or not cause.needs_metal):
            finding = cause.finding(platform.machine)
            if node := line.groupdict().get("node"):
                op, layers = messages.op_of(node), messages.layers_of([node])
                finding = replace(
                    finding, message=cause.message.format(op=op), op_types=(op,), ops=(node,), layers=layers
                )
            yield finding
    # A stack may have its names mangled. The replacement is as long as what it replaces, so positions hold.
    searched = _MANGLED_NAMESPACE.sub("____metal_plugin::", text.text)
    for defect in _DEFECTS if platform.may_be_metal else ():
        starts = (match.start() for match in re.finditer(defect.log_pattern.replace(" ", ""), searched))
        start = next((at for at in starts if _SKIPPED_REMAPPER not in searched[max(at - 60, 0) : at]), None)
        if start is not None:
            yield _for_defect(defect, messages.Message(defect.log_pattern, text, start, start + _ROOM), platform)


def _for_defect(defect: Defect, message: messages.Message, platform: Platform) -> Finding:
    plugin = platform.plugin
    fixes = (
        advice.for_fix(fix, f"It needs tensorflow-metal {fix.since} or later." if fix.since and not plugin else "")
        for fix in defect.fixes_for(plugin)
    )
    finding = Finding(
        defect.code,
        defect.title,
        op_types=tuple(sorted([op for op in defect.ops if op in message.text][:1] or defect.ops)),
        notes=(defect.effect, *defect.evidence.lines(plugin), *([] if platform.is_metal else [IF_A_MAC])),
        suggestions=tuple(fixes),
        consequence="crash",  # whatever else it can do, here it has printed an error
        cause=Cause("defect", (defect.name,)),
    )
    return message.about(finding, node=message.node)


def missing_gpu(text: WhitespaceFreeText) -> Finding | None:
    """The finding for a line that says that there is no GPU."""
    if evidence := next((evidence for pattern, evidence in _NO_GPU.items() if text.search(pattern)), None):
        return no_gpu(evidence)
    return _NO_METAL_DEVICE.finding(MacSetup()) if text.search(_NO_METAL_DEVICE.pattern) else None
