"""A crash is found wherever it is, and the plugin's defects are known by their messages."""

import json
import random
import re
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from placement_audit import diagnose
from placement_audit.targets.defects import DEFECTS
from placement_audit.troubleshoot.logs import crashes
from placement_audit.troubleshoot.logs import reader as excerpt
from placement_audit.troubleshoot.logs.normalize import literals
from tests.troubleshoot.logs import texts

CRASHES = [
    ("command-buffer", "Error: command buffer exited with error status."),
    ("command-buffer", "Caused GPU Timeout Error (00000002:kIOGPUCommandBufferCallbackErrorTimeout)"),
    ("assertion", "/Sources/MPSGraphExecutable.mm:12: failed assertion `Error: MLIR pass manager failed'"),
    ("assertion", "-[IOGPUMetalCommandBuffer commit]:210: failed assertion `commit an already committed buffer'"),
    ("assertion", "Assertion failed: (rank > 0), function shape, file Tensor.cpp, line 9."),
    ("assertion", "python: tensor.h:40: int size(): Assertion `rank > 0' failed."),
    ("objective-c", "*** Terminating app due to uncaught exception 'NSRangeException', reason: 'index 3'"),
    ("llvm", "LLVM ERROR: out of memory"),
    ("check", "F0000 00:00:1.2 3 tensor.cc:8] Check failed: 1 == NumElements() (1 vs. 4)"),
    ("check", "Check failed: IsAligned() ptr = 0x1"),
    ("check", "2024-03-05 10:11:12.131415: F tensorflow/core/framework/tensor.cc:9] Unexpected type"),
    ("malloc", "python(71,0x2) malloc: Heap corruption detected, free list is damaged at 0x60"),
    ("malloc", "free(): invalid pointer"),
    ("uncaught-exception", "libc++abi: terminating due to uncaught exception of type std::length_error"),
    ("segmentation-fault", "[1]    4242 segmentation fault  python train.py"),
    ("segmentation-fault", "Process finished with exit code 139"),
    ("segmentation-fault", "*** Received signal 11 ***"),
    ("segmentation-fault", "Command '['python']' died with <Signals.SIGSEGV: 11>."),
    ("bus-error", "Bus error: 10"),
    ("arithmetic", "zsh: floating point exception  python train.py"),
    ("trap", "zsh: trace trap  python train.py"),
    ("abort", "zsh: abort      python train.py"),
    ("abort", "[1]    4242 abort      python train.py"),
    ("abort", "run.sh: line 3:  4242 Aborted                 python train.py"),
    ("abort", "Fatal Python error: Aborted"),
    ("abort", "worker exited with code -6"),
    ("killed", "Killed: 9"),
    ("killed", "Killed"),
    ("crash-report", "Exception Type:        EXC_CRASH"),
    ("crash-report", "Process finished with exit code -1073741819"),
    ("dead-kernel", "The kernel for tagger.ipynb appears to have died. It will restart automatically."),
    ("dead-kernel", "nbclient.exceptions.DeadKernelError: Kernel died"),
]
# Each has words or digits of a crash.
ORDINARY = """\
Process finished with exit code 0
Process finished with exit code 1391
Received signal 15
Killed by the reviewers: this film
Aborted downloads: 0
the abort flag is unset, and nothing was killed
Health Check failed: retrying.
    signal.signal(signal.SIGSEGV, handler)
    signal.signal(signal.SIGILL, handler)
python(71) MallocStackLogging: can't turn off malloc stack logging because it was not enabled.
python(71,0x2) malloc: nano zone abandoned due to inability to reserve vm space.
tcmalloc: large alloc 1073741824 bytes == 0x55
objc[71]: Class Capture is implemented in both a.dylib and b.dylib.
"OOMKilled": false,
Mean Absolute Error: 0.4
"""
PROGRESS = "".join(f"{at}/9999 - 1s 3ms/step - loss: 0.{at}\n" for at in range(5000))


@pytest.fixture(autouse=True, scope="module")
def short_ends():
    """With less of a log's start and end always kept, a small log has a middle."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_HEAD", "_TAIL", "_BEFORE", "_AFTER"):
            patch.setattr(excerpt, name, 4000)
        yield


def codes(report):
    return [finding.code for finding in report.findings]


@pytest.fixture(scope="module")
def prose():
    """Lines that are all different, and enough of them for the hashed search."""
    letters = "".join(random.Random(0).choices(string.ascii_lowercase + "   ", k=400_000))
    return "".join(f"{prefix}{letters[at : at + 80]}\n" for prefix in "abc" for at in range(0, len(letters), 80))


@pytest.mark.parametrize(("kind", "line"), CRASHES)
def test_a_crash_comes_first_at_any_length(kind, line):
    short = diagnose(f"{texts.CONFLICT}{texts.step()}{line}\n")
    assert (codes(short)[0], short.findings[0].cause.kind, short.verdict) == ("native-crash", kind, "fails")
    assert " ".join(line.split()) in short.findings[0].notes[0]
    long = diagnose(f"{texts.CONFLICT}{texts.step()}{PROGRESS}{ORDINARY}{PROGRESS}{line}\n{PROGRESS}")
    assert (long.findings[0].cause, long.findings[0].notes) == (short.findings[0].cause, short.findings[0].notes)


def test_every_kind_has_a_case():
    assert {kind for kind, _ in CRASHES} | {"illegal-instruction"} == {kind.name for kind in crashes.KINDS}


@pytest.mark.parametrize("line", ["Killed", "Bus error: 10", "Process finished with exit code 134"])
def test_a_crash_is_found_among_lines_that_all_differ(prose, line):
    assert codes(diagnose(f"{texts.step()}{prose}{line}\n{prose[::-1]}")) == ["native-crash"]


def test_a_crash_is_found_past_the_limit_on_messages(monkeypatch):
    monkeypatch.setattr(excerpt, "MAX_BYTES", 1000)
    assert codes(diagnose(f"{PROGRESS * 2}Abort trap: 6\n{PROGRESS}")) == ["native-crash"]


@pytest.mark.parametrize("padding", ["", PROGRESS], ids=["short", "long"])
def test_words_of_a_crash_are_no_crash(padding):
    assert diagnose(texts.step() + padding + ORDINARY + padding).verdict == "clean"


@pytest.mark.parametrize("layout", texts.LAYOUTS)
def test_a_crash_in_any_layout(layout):
    text = texts.LAYOUTS[layout](f"{texts.step()}{CRASHES[2][1]}\nzsh: abort python\n")
    (finding,) = diagnose(text).findings
    assert finding.message == "The process was aborted inside Apple's Metal libraries"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("zsh: illegal hardware instruction  python", "Rosetta"),
        (
            "python[1:2] -[MPSGraph sortWithTensor:axis:name:]: unrecognized selector sent to instance 0x1",
            "update macOS",
        ),
    ],
)
def test_a_crash_that_the_installation_explains(text, words):
    report = diagnose(text)
    assert codes(report) == ["native-crash", "incompatible-versions"]
    assert words in str(report)


def frame(kernel):
    return f"5   libmetal_plugin.dylib   0x10 metal_plugin::{kernel}::Compute(metal_plugin::OpKernelContext*) + 8\n"


@pytest.mark.parametrize(
    ("stack", "op", "user"),
    [
        (frame("MPSApplyAdamOp<float>"), "ResourceApplyAdam", "Adam optimizer"),
        (frame("MPSApplyMomentumOp<float>"), "ResourceApplyMomentum", "SGD with momentum"),
        (frame("MPSCudnnRNNForwardOpV3<float>"), "CudnnRNNV3", "LSTM and GRU"),
        (frame("MPSFusedConv2DOp<float>"), "_FusedConv2D", "Conv2D"),
        (frame("MetalConcatBaseOp<float>"), "ConcatV2", "Concatenate"),
        (frame("DepthwiseConv2dNativeOp<float>"), "DepthwiseConv2dNative", "SeparableConv2D"),
        ("8 libmetal_plugin.dylib 0x10 _ZN12metal_plugin11MPSConv2DOpIfE7ComputeEv + 8", "Conv2D", "Conv1D"),
    ],
)
def test_a_stack_names_the_op_and_its_users(stack, op, user):
    (finding,) = diagnose(f"Segmentation fault: 11\n{stack}").findings
    assert finding.op_types == (op,)
    assert user in finding.notes[-1]


@pytest.mark.parametrize(("crashed", "op_types"), [("MPSTopK<float>", ("TopKV2",)), ("Idle", ())])
def test_only_the_thread_that_crashed_counts(crashed, op_types):
    other = frame("MPSConv2DOp<float>")
    report = f"Exception Type: EXC_BAD_ACCESS\nThread 1:\n{other}Thread 2 Crashed:\n{frame(crashed)}Thread 3:\n{other}"
    threads = [{"id": at, "frames": [{"symbol": other}]} for at in range(3)]
    threads[1] = {"triggered": True, "frames": [{"symbol": frame(crashed)}]}
    in_json = json.dumps({"exception": {"type": "EXC_CRASH"}, "threads": threads}, indent=1)
    assert [diagnose(text).findings[0].op_types for text in (report, in_json)] == [op_types] * 2


WITH_MESSAGE = [defect for defect in DEFECTS if defect.log_pattern]


@pytest.mark.parametrize("defect", WITH_MESSAGE, ids=lambda defect: defect.name)
@settings(max_examples=3, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_each_defect_is_known_by_its_records_pattern(defect, data):
    letters = st.sampled_from(string.ascii_letters + string.digits + " _-:,.'/()[]=")
    message = data.draw(st.from_regex(re.compile(defect.log_pattern, re.ASCII), fullmatch=True, alphabet=letters))
    report = diagnose(f"{texts.step()}{PROGRESS}{message}\n{PROGRESS}")
    (finding,) = [finding for finding in report.findings if defect.name in finding.cause.details]
    assert finding.code == defect.code
    assert {each.title for each in finding.suggestions} == {fix.title for fix in defect.fixes}
    assert report.verdict != "clean"


def test_each_defects_phrase_is_long_enough_to_mean_something():
    assert [phrase for defect in WITH_MESSAGE for phrase in literals(defect.log_pattern) if len(phrase) < 10] == []


MUTATION = "Mutation::Apply error: fanout 'Adam/AssignSubVariableOp_2' exist for missing node 'Adam/mul_9'."


def test_tensorflows_own_remapper_may_fail_harmlessly():
    assert codes(diagnose(MUTATION)) == ["known-defect"]
    report = diagnose(f"E meta_optimizer.cc:9] remapper failed: INVALID_ARGUMENT: {MUTATION}\n{texts.step()}")
    assert (codes(report), report.verdict) == (["harmless-message"], "clean")


def test_a_defect_is_not_blamed_on_another_gpu():
    assert codes(diagnose(f"NVIDIA T4, compute capability: 7.5\n{MUTATION}")) == []


def test_a_crash_points_at_the_defect_in_its_stack():
    stack = "2 libsystem_c.dylib 0x1 abort + 8\n3 libmetal_plugin.dylib 0x2 _ZN12metal_plugin19MPSResourceGatherOpIfiE7"
    report = diagnose(f"{stack}\nzsh: abort python")
    assert codes(report) == ["native-crash", "kernel-refusal"]
    assert "batch_dims" in report.findings[0].notes[-1]


def test_each_crashs_phrases_are_long_enough_for_the_hashed_search():
    assert [phrase for phrase in crashes.PHRASES if len(phrase) < 6] == []
