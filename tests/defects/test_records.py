"""The records themselves, and the page made from them."""

import ast
import dataclasses
import subprocess
import sys

import pytest

from placement_audit import diagnose
from placement_audit.report.explain import explain
from placement_audit.targets import resolve
from placement_audit.targets.defects import DEFECTS, OpCall, by_name, defects_of
from placement_audit.targets.defects.record import span
from placement_audit.targets.measurements import DefectResult, Measurements


@pytest.mark.parametrize("defect", DEFECTS, ids=lambda defect: defect.name)
def test_each_record_has_evidence_and_a_fix_and_could_occur(defect):
    assert by_name(defect.name) is defect
    assert defect.evidence.lines() and defect.probe
    assert set(defect.evidence.read_in) <= set(defect.plugins)
    assert defect.evidence.code or "reported" in defect.title
    assert len({fix.name for fix in defect.fixes}) == len(defect.fixes)
    for fix in defect.fixes:
        ast.parse(fix.snippet)
    for version in defect.plugins:
        assert any(resolve(f"metal-{version}").kernels.find(op, "GPU", {}) for op in defect.ops)
        assert defect.fixes_for(version)


def test_every_defect_that_was_read_from_the_code_has_a_check_in_the_emulator():
    from tools.plugin_probes.checks import CHECKS

    assert CHECKS.keys() == {defect.name for defect in DEFECTS if defect.evidence.code}


def test_importing_the_records_loads_nothing_heavy():
    script = "import sys, placement_audit.targets.defects\n"
    script += "print({'tensorflow', 'keras', 'numpy', 'pandas'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def lengths(producer, value=None, steps=5, op="CudnnRNNV3"):
    return OpCall(op, {}, ((steps, None, 3),), (None,) * 4 + (producer,), (None,) * 4 + (value,))


def padding(given, result, op="Pad"):
    return OpCall(op, {}, (given,), outputs=(result,))


@pytest.mark.parametrize(
    ("name", "call", "answer"),
    [
        ("ignored-mask", lengths("Sum"), True),
        ("ignored-mask", lengths("_Arg"), True),
        ("ignored-mask", lengths("Fill"), False),
        ("ignored-mask", lengths("Const", 5), False),
        ("ignored-mask", lengths("Const", 3), True),
        ("ignored-mask", lengths("Const", 3, steps=None), None),
        ("ignored-mask", lengths("OptionalGetValue", op="CudnnRNNBackpropV3"), None),
        ("ignored-mask", lengths("Sum", op="CudnnRNN"), False),
        ("lost-relu", OpCall("_FusedMatMul", {"fused_ops": ("BiasAdd",)}), False),
        ("lost-relu", OpCall("_FusedConv2D", {"fused_ops": ("BiasAdd", "Relu")}), False),
        ("fused-conv-groups", OpCall("_FusedConv2D", {}, ((None, 8, 8, 4), (3, 3, 2, 6))), True),
        ("fused-conv-groups", OpCall("_FusedConv2D", {"data_format": "NCHW"}, ((1, 2, 8, 8), (3, 3, 2, 6))), False),
        ("batchnorm-rank-5", OpCall("FusedBatchNormV3", {"data_format": "NCDHW"}), True),
        ("batchnorm-rank-5", OpCall("FusedBatchNormV3", {"data_format": "NHWC"}, (None,)), False),
        ("pooling-across-channels", OpCall("MaxPool", {"ksize": (1, 1, 2, 2), "data_format": "NCHW"}), False),
        ("pooling-across-channels", OpCall("MaxPool", {"ksize": (1, 1, 2, 2), "data_format": "NHWC"}), True),
        ("pad-rank-5", padding((None, 4, 64, 64, 16), (None, 6, 64, 64, 16)), True),
        ("pad-rank-5", padding((None, 4, 64, 63, 16), (None, 6, 64, 63, 16)), False),
        ("pad-rank-5", padding((2, 4, 62, 62, 16), (2, 6, 64, 64, 16)), True),
        ("pad-rank-5", padding((2, 6, 64, 64, 16), (2, 4, 62, 62, 16), "MirrorPadGrad"), True),
        ("pad-rank-5", padding((2, 4, 64, 64, 16), (2, 4, 66, 66, 16)), False),
        ("pad-rank-5", padding((2, 1, 1, 1, 65_535), (2, 1, 1, 1, 65_536)), True),
        ("pad-rank-5", padding((None, 4, None, None, 16), (None, 6, None, None, 16)), None),
        ("pad-rank-5", padding((None, None, 8, 8, 16), (None, None, 10, 10, 16)), False),
        ("pad-rank-5", padding((2, 4, 256, 256), (2, 6, 256, 256)), False),
        ("pad-rank-5", OpCall("Pad", {}, (None, (4, 2))), False),
        ("pad-rank-5", OpCall("Pad", {}, (None, (5, 2))), None),
        ("rnn-options", OpCall("CudnnRNN", {"rnn_mode": "gru"}, (None, (2, 8, 3))), True),
        ("rnn-options", OpCall("CudnnRNNV3", {"rnn_mode": "gru", "time_major": False}, (None, (8, 1, 3))), False),
    ],
)
def test_conditions(name, call, answer):
    assert by_name(name).applies(call) is answer


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("input must be 4-dimensional[2,3,8,8,4]\n [[{{node net/norm/FusedBatchNormV3}}]]", ["batchnorm-rank-5"]),
        ("input must be 4-dimensional[2,3,8,8,4]\n [[{{node net/conv/Conv2D}}]]", []),
        ("minval must be 0-D, got shape [2]", ["stateless-integers"]),
        ("minval must be 0-D, got shape [3,3]", []),
        ("Mutation::Apply error: fanout 'Adam/x' exist for missing node 'while/Adam/sub_1'", ["second-adam-graph"]),
        ("Mutation::Apply error: fanout 'RMSprop/x' exist for missing node 'RMSprop/mul/x'", ["rmsprop-momentum"]),
        ("Mutation::Apply error: fanout 'net/x' exist for missing node 'net/dense/Relu'", []),
    ],
)
def test_messages(text, names):
    assert [name for finding in diagnose(text).findings for name in finding.cause.details] == names


def test_the_switch_is_offered_only_where_it_exists_and_is_called_undocumented():
    new, old = (by_name("lost-relu").fixes_for(version) for version in ("1.0.0", "0.8.0"))
    assert "TURN_OFF_REMAPPER" in new[1].snippet and "undocumented" in new[1].detail
    assert old == (new[0], *new[2:])


def test_measurements_overrule_the_releases():
    results = DefectResult("lost-relu", "absent"), DefectResult("short-sort", "present")
    plain = resolve("metal-1.2.0")
    measured = dataclasses.replace(plain, measurements=Measurements(defects=results))
    assert set(defects_of(plain)) ^ set(defects_of(measured)) == {by_name("lost-relu"), by_name("short-sort")}
    assert not defects_of(resolve("cuda"))


def test_releases_with_a_gap_are_not_written_as_a_range():
    assert span(("1.0.0", "1.0.1", "1.1.0")) == "1.0.0 to 1.1.0"
    assert span(("0.8.0", "1.0.1", "1.1.0")) == "0.8.0, 1.0.1, 1.1.0"


def test_explain_lists_the_defects_with_their_sources():
    for defect in DEFECTS:
        if defect.consequence != "rounding":
            assert all(part in explain(defect.code).text for part in (defect.title, *defect.evidence.sources))
