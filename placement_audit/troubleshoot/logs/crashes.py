"""The lines that show that a process died or that the GPU failed, and the finding for them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from placement_audit import targets
from placement_audit.codes import Cause
from placement_audit.report import advice
from placement_audit.report.model import Finding, Suggestion
from placement_audit.support import phrases
from placement_audit.support.iterables import unique
from placement_audit.troubleshoot.logs.normalize import WhitespaceFreeText, literals


class CrashKind(NamedTuple):
    name: str
    headline: str
    pattern: str  # it is matched without its spaces; with them, its `literals` locate it in a long log
    line: str = ""  # for words that are too common to count unless they start a line
    statuses: tuple[int, ...] = ()  # the exit statuses that stand for it; a signal's number counts as negative
    note: str = ""


class CrashLine(NamedTuple):
    kind: CrashKind
    start: int  # in the text without whitespace


# Whether a line with one of these is a crash depends on its number.
NUMBERED_PHRASES = (
    *("xit code", "xit Code", "xitCode", "xitcode", "xit status", "xited with ", "return code", "returncode"),
    *("eceived signal", "aught signal", "by signal", "with signal", "atal signal", "Termination Signal"),
)
# This one needs the whitespace, which tells where the number ends.
_NUMBERED = re.compile(
    r"(?:[Ee]xit(?:ed with)? ?(?:[Cc]ode|status)|return ?code)[:=(]? {0,9}(?P<status>-?\d{1,10})\b"
    r"|(?:eceived|aught|by|with|atal|Termination) [Ss]ignal:? {1,9}(?P<signal>\d{1,2})\b"
)
_SOURCE_LINE = r"\.(?:cc|cpp|c|h|mm|m):\d{1,6}"
_HEAP_FAULT = "(?:invalid|double|corrupt|unaligned|memory|unsorted|mismatch|smallbin)"
_ON_WINDOWS = (0xC0000005, 0xC0000374, 0xC00000FD, 0xC0000409)  # a bad access, heap or stack; an abort


def _signal(name: str, headline: str, signal: str, numbers: Sequence[int], words: str) -> CrashKind:
    """A signal, as a shell, a parent process or a handler reports it. `numbers` are those on Linux and macOS."""
    statuses = tuple(status for number in numbers for status in (128 + number, -number))
    return CrashKind(name, headline, rf"{signal}(?<!signal\.{signal})(?!handler)|{words}", statuses=statuses)


def _by_shell(words: str) -> str:
    """The pattern for a shell's bare report: "zsh: abort", "[1] 123 abort", or "line 3: 123 Aborted"."""
    return rf"zsh: {words}|\[\d{{1,3}}\]\+?\d{{2,8}} {words}|line \d{{1,6}}:\d{{1,8}} {words.capitalize()}"


# The kinds that say most come first: a signal usually follows one of them.
KINDS = (
    CrashKind(
        "command-buffer",
        "The GPU failed to run a Metal command buffer",
        "command buffer (?:exited with error|was aborted)|CommandBufferCallbackError|MTLCommandBufferErrorDomain"
        "|encoded on it may not have completed",
        note="the process may go on, but whatever that buffer was to compute is not to be trusted",
    ),
    CrashKind(
        "assertion",
        "An assertion failed in native code, and aborted the process",
        r"failed assertion(?:(?<=\d: failed assertion)|(?=-?\[|[^.]{0,300}?(?:MPS|MTL|MLIR|Metal|AGX)|[^']{0,200}'))"
        rf"|Assertion failed: \(.{{1,400}}?\), function|{_SOURCE_LINE}:.{{1,400}}?: Assertion .{{1,400}}?' failed"
        r"|Assertion failure in [-+]\[",
    ),
    CrashKind(
        "objective-c",
        "An Objective-C error ended the process",
        "Terminating app due to|unrecognized selector sent|NSInvalidArgumentException|Crashing instead",
    ),
    CrashKind("llvm", "A compiler inside TensorFlow or Metal gave up, and aborted the process", "LLVM ERROR:"),
    CrashKind(
        "check",
        "A check failed in native code, and aborted the process",
        r"\] Check failed:|\] CHECK failed:|Check failed:(?=[^.]{0,200}?(?:==|!=|<|\())|Non-OK-status:"
        rf"|(?:F\d{{6}}:\d\d:[\w./:-]{{1,240}}{_SOURCE_LINE}\].{{0,400}}?)?Check failure stack trace"
        r"|\d: F tensorflow/|\d: F \./tensorflow/|\d: F external/|\d: F metal_plugin/",
        line="Check failed: ",
    ),
    CrashKind(
        "malloc",
        "The memory allocator found its heap corrupted, and aborted the process",
        "malloc: (?:error for object|(?i:heap corruption|incorrect checksum|corruption|double free)|set a breakpoint)"
        rf"|free\(\): {_HEAP_FAULT}|malloc\(\): {_HEAP_FAULT}|munmap_chunk\(\): {_HEAP_FAULT}|stack smashing det"
        "|pointer being freed was not allocated|double free or corruption|corrupted double-linked|corrupted size vs",
    ),
    CrashKind(
        "uncaught-exception",
        "An uncaught C++ exception ended the process",
        r"terminate called (?:after|without|recursively)|libc\+\+abi(?:\.dylib)?: (?:terminat|Pure virtual)",
    ),
    _signal(
        "segmentation-fault",
        "The process died of a segmentation fault",
        "SIGSEGV",
        [11],
        "[Ss]egmentation fault|Segmentation Fault|segfault at|EXC_BAD_ACCESS|exception: access violation",
    ),
    _signal("bus-error", "The process died of a bus error", "SIGBUS", [7, 10], "Bus error|bus error"),
    _signal(
        "illegal-instruction",
        "The process died of an illegal instruction",
        "SIGILL",
        [4],
        "Illegal instruction|illegal hardware instruction|EXC_BAD_INSTRUCTION",
    ),
    _signal(
        "arithmetic",
        "The process died of an arithmetic fault",
        "SIGFPE",
        [8],
        f"Floating point exception|EXC_ARITHMETIC|{_by_shell('floating point exception')}",
    ),
    _signal("trap", "The process died at a trap", "SIGTRAP", [5], "Trace/BPT trap|Trace/breakpoint|trace trap"),
    _signal(
        "abort",
        "The process was aborted",
        "SIGABRT",
        [6],
        rf"Abort trap|Aborted\s*\(core dumped\)|IOT instruction|Fatal Python error:|{_by_shell('abort')}",
    )._replace(line="Aborted *$"),
    _signal(
        "killed",
        "The process was killed",
        "SIGKILL",
        [9],
        rf'Killed: 9|OOMKilled(?!:?"?:?false)|Out of memory: Killed process|{_by_shell("killed")}',
    )._replace(
        line="Killed *$",
        note="the system kills a process that takes too much memory; on a Mac, the GPU's memory is part of that",
    ),
    CrashKind(
        "crash-report",
        "The process crashed",
        r'Exception Type:\s*EXC_|"EXC_BAD|"EXC_BREAKPOINT|"EXC_CRASH|Thread \d{1,4} Crashed|Crashed Thread:'
        "|quit unexpectedly|stop reason = EXC_|Windows fatal exception|BEGIN MANGLED STACK TRACE",
        statuses=(*_ON_WINDOWS, *(code - (1 << 32) for code in _ON_WINDOWS)),
    ),
    CrashKind(
        "dead-kernel",
        "The notebook's kernel died",
        "[Kk]ernel crashed|[Kk]ernel died|[Kk]ernel has died|[Kk]ernel process died|appears to have died"
        "|DeadKernelError|Your session crashed|KernelRestarter: restart|Canceled future for execute_?request",
        note="a notebook hides the reason: it is in the Jupyter server's log, or shows when the code is a script",
    ),
)
PHRASES = (
    *NUMBERED_PHRASES,
    *(each for kind in KINDS for each in (*literals(kind.pattern), *literals(kind.line)) if each),
)


def find(text: WhitespaceFreeText) -> Iterator[CrashLine]:
    """The first line of each kind, in the order of `KINDS`."""
    numbered: dict[int, int] = {}
    for found in _NUMBERED.finditer(text.cleaned):
        numbered.setdefault(int(found["status"] or f"-{found['signal']}"), found.start())
    for kind in KINDS:
        if match := text.search(kind.pattern):
            yield CrashLine(kind, match.start())
        elif kind.line and (match := re.search(rf"(?m)^[ \t>`]{{0,8}}({kind.line})", text.cleaned)):
            yield CrashLine(kind, text.position_of(match.start(1)))
        elif places := [numbered[status] for status in kind.statuses if status in numbered]:
            yield CrashLine(kind, text.position_of(min(places)))


_MAX_QUOTATIONS = 4
_IN_METAL = re.compile("MPS|Metal|MTL|AGX")
_METAL_ON_STACK = re.compile(r"metal_?plugin(?:::|\d\d|\.dylib\+?0x)|metalgpustream|MPS(?:Graph|NDArray)")
_OUT_OF_MEMORY = re.compile(r"InsufficientMemory|OutOfMemory|totalbytesofNDArray|[Bb]ufferisnotlargeenough|bad_alloc")


def native_crash(text: WhitespaceFreeText, explanations: Sequence[Finding]) -> Finding | None:
    """One finding for all the signs of a crash. `explanations` are the other findings that may be its cause."""
    lines = list(find(text))
    # A check that refuses an installation is that finding's own message, and no further event.
    refuses_install = any(finding.code == "incompatible-versions" for finding in explanations)
    if not lines or (refuses_install and [line.kind.name for line in lines] == ["check"]):
        return None
    kind, start = lines[0]
    nearby = text.text[max(start - 400, 0) : start + 600]
    headline = kind.headline
    if kind.name in ("assertion", "objective-c") and _IN_METAL.search(nearby):
        headline = "The process was aborted inside Apple's Metal libraries"
    quotations = unique(f"the log says: {text.line_at(line.start)}" for line in lines)
    kernel, op_types = _kernel_ops(text.text)
    notes = [*quotations[:_MAX_QUOTATIONS], *filter(None, [kind.note]), *_kernel_notes(kernel, op_types)]
    if explanations:
        notes.append(f"the likely cause: {explanations[0].message}")
        suggestions = explanations[0].suggestions[:1]
    else:
        in_metal = bool(kernel or _IN_METAL.search(nearby) or _METAL_ON_STACK.search(text.text))
        suggestions = tuple(_suggestions(kind.name, op_types, nearby, in_metal=in_metal))
    cause = Cause(kind.name, (kernel,) if kernel else ())
    return Finding("native-crash", headline, op_types, notes=tuple(notes), suggestions=suggestions, cause=cause)


def _kernel_notes(kernel: str, op_types: tuple[str, ...]) -> Iterator[str]:
    if op_types:
        named = f" ({kernel})" if kernel else ""
        yield f"it happened in the plugin's kernel for {' or '.join(op_types)}{named}"
    elif kernel:
        yield f"it happened in the plugin's kernel {kernel}, which is not that of a single op type"
    found = (next((users for start, users in _USERS.items() if re.match(start, op)), None) for op in op_types)
    if users := "; ".join(unique(found)):
        yield f"that op is used by {users}"


def _suggestions(kind: str, op_types: tuple[str, ...], nearby: str, *, in_metal: bool) -> Iterator[Suggestion]:
    if kind == "killed" or _OUT_OF_MEMORY.search(nearby):
        yield advice.SMALLER_BATCH
    if op_types:
        yield advice.avoid_kernel(phrases.join_truncated(op_types, 4))
    if kind == "dead-kernel":
        yield advice.RUN_AS_SCRIPT
    if in_metal:
        yield from (advice.HIDE_GPU, advice.DOCTOR)
    elif kind != "killed":
        yield from (advice.DOCTOR, advice.TRY_WITHOUT_GPU)


_KERNEL = re.compile(r"metal_plugin::(?P<name>\w{1,80})|ZN12metal_plugin(?P<length>\d\d)(?P<mangled>\w{1,99})")
# A crash report has a stack for every thread, in text or in JSON.
_CRASHED_THREAD = re.compile(r'Thread\d{1,4}Crashed|"triggered":true')
_NEXT_THREAD = re.compile(r'Thread\d{1,4}(?::|crashedwith)|BinaryImages:|\]\},\{"|"usedImages"')
_OPS_BY_SELECTOR = {
    "adamUpdate": "ResourceApplyAdam",
    "applyStochasticGradientDescent": "ResourceApplyGradientDescent",
    "(?:topK|sort|argSort)With": "TopKV2",
}
_AFFIXES = re.compile(r"^(?:MPS|Metal)|(?<=[a-zA-Z\d])Op(?:Base)?(?=V\d$|$)|Base")

# The kernel classes that are not named after their op, without their affixes.
_IRREGULAR = {
    "Arg": ("ArgMax", "ArgMin"),
    "AssignUpdateVariable": ("AssignAddVariableOp", "AssignSubVariableOp"),
    "AssignVariable": ("AssignVariableOp",),
    "AvgPoolingGrad": ("AvgPoolGrad",),
    "BatchMatMul": ("BatchMatMulV2", "MatMul"),
    "Bias": ("BiasAdd",),
    "BiasGrad": ("BiasAddGrad",),
    "Concat": ("ConcatV2",),
    "CudnnRNNBackward": ("CudnnRNNBackprop",),
    "CudnnRNNBackwardV2": ("CudnnRNNBackpropV2",),
    "CudnnRNNBackwardV3": ("CudnnRNNBackpropV3",),
    "CudnnRNNForward": ("CudnnRNN",),
    "CudnnRNNForwardV2": ("CudnnRNNV2",),
    "CudnnRNNForwardV3": ("CudnnRNNV3",),
    "FusedBatchNorm": ("FusedBatchNormV3",),
    "FusedBatchNormGrad": ("FusedBatchNormGradV3",),
    "Gather": ("GatherV2",),
    "Pooling": ("AvgPool", "MaxPool"),
    "PoolingGrad": ("AvgPoolGrad", "MaxPoolGrad"),
    "MaxPoolingGrad": ("MaxPoolGrad",),
    "RandomNormal": ("RandomStandardNormal",),
    "RandomTruncatedNormal": ("TruncatedNormal",),
    "Reduction": ("Max", "Mean", "Min", "Prod", "Sum"),
    "ResourceApplyAdamWithAMSGrad": ("ResourceApplyAdamWithAmsgrad",),
    "SoftmaxXentWithLogits": ("SoftmaxCrossEntropyWithLogits",),
    "SparseSoftmaxXentWithLogits": ("SparseSoftmaxCrossEntropyWithLogits",),
    "StatelessRandom": ("StatelessRandomNormalV2", "StatelessRandomUniformV2"),
    "TensorScatter": ("TensorScatterAdd", "TensorScatterUpdate"),
    "TopK": ("TopKV2",),
    "UnsortedSegmentReduction": ("UnsortedSegmentSum",),
}
_KERNEL_CLASS = re.compile(r"(?!OpKernel|ComputeOpKernel|CreateOpKernel)\w+(?:Op(?:Base)?(?:V\d)?|TopK)")

# Who uses an op, by the start of its type. The first match counts.
_USERS = {
    "ResourceApplyMomentum": "SGD with momentum, in the form of tf.compat.v1.train.MomentumOptimizer",
    "ResourceApplyKerasMomentum": "the SGD optimizer with momentum",
    "ResourceApplyGradientDescent": "the SGD optimizer",
    "ResourceApplyAdadelta": "the Adadelta optimizer",
    "ResourceApplyAdagrad": "the Adagrad optimizer",
    "ResourceApplyAdam": "the Adam optimizer",
    "ResourceApply(?:Centered)?RMSProp": "the RMSprop optimizer",
    "Assign": "every optimizer's update, BatchNormalization and metrics",
    "ResourceGather": "Embedding, and tf.gather on a variable",
    "ResourceScatter|UnsortedSegment": "an optimizer's update of an Embedding",
    "Gather": "Embedding and tf.gather",
    "CudnnRNN": "LSTM and GRU",
    "Conv2DBackpropInput": "Conv2DTranspose, and the gradient of Conv1D and Conv2D",
    "_?(?:Fused)?Conv2D": "Conv1D and Conv2D",
    "DepthwiseConv": "DepthwiseConv2D and SeparableConv2D",
    "_?FusedBatchNorm": "BatchNormalization and LayerNormalization",
    "_?(?:Fused)?(?:Batch)?MatMul": "Dense, attention layers and recurrent cells",
    "Bias": "Dense and convolutions with a bias",
    "(?:Avg|Max)Pool": "the pooling layers",
    "(?:Sparse)?SoftmaxCrossEntropy": "the categorical cross-entropy losses",
    "Softmax": "the softmax activation and attention layers",
    "LeakyRelu": "LeakyReLU",
    "Relu": "the relu activation",
    "Tanh": "the tanh activation",
    "(?:Stateless)?(?:Random|Truncated)|Rng": "Dropout, the noise and augmentation layers, and initializers",
    "ResizeBilinear": "Resizing, UpSampling2D and tf.image.resize",
    "Concat": "Concatenate and Bidirectional",
    "Pad|MirrorPad": "the ZeroPadding layers and tf.pad",
    "TopK|InTopK": "tf.sort, tf.argsort, tf.math.top_k and the top-k metrics",
    "ArgM": "the accuracy metrics",
    "ReverseSequence": "masked LSTM and GRU layers that run backwards",
    "Transpose": "Permute, attention layers and recurrent layers",
    "OneHot": "CategoryEncoding and tf.one_hot",
    "Max$|Mean$|Min$|Prod$|Sum$": "the losses, and the normalization and global pooling layers",
}


def _kernel_ops(text: str) -> tuple[str, tuple[str, ...]]:
    """The innermost kernel class on the stack that crashed, and its op types. `text` has no whitespace."""
    start, end = 0, len(text)
    if crashed := _CRASHED_THREAD.search(text):
        following = _NEXT_THREAD.search(text, crashed.end())
        start, end = crashed.end(), following.start() if following else end
    for match in _KERNEL.finditer(text, start, end):
        kernel = match["name"] or match["mangled"][: int(match["length"])]
        if _KERNEL_CLASS.fullmatch(kernel):
            name = _AFFIXES.sub("", kernel)
            known = filter(targets.resolve("metal").kernels.knows, (f"Resource{name}", name, f"_{name}", f"_{name}V2"))
            return kernel, _IRREGULAR.get(name, tuple(known)[:1])
    return "", tuple(op for selector, op in _OPS_BY_SELECTOR.items() if re.search(rf"\[MPSGraph{selector}", text))[:1]
