import subprocess
import sys

import pytest

from placement_audit import AuditError, Target
from placement_audit import targets as resolving
from placement_audit.targets import resolve


@pytest.fixture
def running(monkeypatch):
    return lambda version: monkeypatch.setattr(resolving, "running_tensorflow", lambda: version)


@pytest.mark.parametrize(
    ("written", "tensorflow", "name"),
    [
        ("metal", "2.18", "metal-1.2.0+tf2.18"),
        ("metal", "2.22", "metal-1.2.0+tf2.19"),
        ("metal", "2.14", "metal-1.2.0+tf2.19"),
        ("metal", None, "metal-1.2.0+tf2.19"),
        (" Metal ", "2.16", "metal-1.2.0+tf2.16"),
        ("metal-1.1.0", "2.14", "metal-1.1.0+tf2.14"),
        ("metal-1.1.0", "2.18", "metal-1.1.0+tf2.17"),
        ("metal-0.1.1", "2.18", "metal-0.1.1+tf2.5"),
        ("metal-1.2.0+tf2.16.2", "2.18", "metal-1.2.0+tf2.16"),
        ("metal+tf2.10", "2.18", "metal-0.6.0+tf2.10"),
        ("cuda", "2.14", "cuda+tf2.14"),
        ("cuda", "2.99", "cuda+tf2.22"),
        ("cuda+tf2.13", "2.18", "cuda+tf2.13"),
    ],
)
def test_names(running, written, tensorflow, name):
    running(tensorflow)
    target = Target.resolve(written)
    assert target.name == name
    assert resolve(name) == target
    assert resolve(target) is target


def test_a_target_says_when_another_tensorflow_runs(running):
    running("2.22")
    other = resolve("metal")
    running("2.19")
    same = resolve("metal")
    assert [caveat for caveat in other.caveats if caveat not in same.caveats] == [
        "TensorFlow 2.22 runs here and the target has the kernels of 2.19, which may trace the same model to other ops."
    ]
    assert len({same, other}) == 1


def test_the_facts_that_tracing_asks_for():
    facts = ("has_gpu", "has_xla", "is_arm_mac", "is_cuda_build", "has_pluggable_device", "plugin")
    assert [getattr(resolve("metal"), fact) for fact in facts] == [True, False, True, False, True, "1.2.0"]
    assert [getattr(resolve("cuda"), fact) for fact in facts] == [True, True, False, True, False, None]
    assert "not checked on a card" in resolve("cuda").caveats[0]


@pytest.mark.parametrize(
    ("written", "problem", "choice"),
    [
        ("mps", "There is no target 'mps'", "metal-RELEASE (0.1.1, "),
        ("", "There is no target ''", "live"),
        ("a\0b", "There is no target", "live"),
        ("x" * 9999, "There is no target", "live"),
        ("metal-1.3.0", "no table for tensorflow-metal 1.3.0", "1.2.0"),
        ("metal-1.1.0+tf2.18", "1.1.0 does not work with TensorFlow 2.18", "metal-1.1.0+tf2.17"),
        ("metal+tf2.20", "No release of tensorflow-metal works with TensorFlow 2.20", "metal+tf2.19"),
        ("cuda+tf2.5", "no CUDA table for TensorFlow 2.5", "cuda+tf2.13"),
        ("missing.json", "Cannot read missing.json", "cuda"),
        (1.2, "not float", "cuda"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_target_gets_one_sentence_and_the_choices(written, problem, choice):
    with pytest.raises(AuditError) as raised:
        resolve(written)
    message = str(raised.value)
    assert problem in message
    assert choice in message.partition("; choose")[2]
    assert message.endswith(".")
    assert ". " not in message
    assert "\n" not in message


def test_a_named_target_imports_nothing_heavy():
    code = (
        "import sys; from placement_audit import Target; Target.resolve('metal'); Target.resolve('cuda');"
        "print(sorted({'tensorflow', 'keras', 'numpy', 'pandas', 'networkx'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
