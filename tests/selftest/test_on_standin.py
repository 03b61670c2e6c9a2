"""`selftest` on the stand-in GPU: healthy, with the plugin's faults, and with kernels broken on purpose."""

import dataclasses
import getpass
import json
import os
import platform
import re
import subprocess
import sys
from unittest import mock

import pytest
from click.testing import CliRunner

from placement_audit import Target, audit
from placement_audit.cli import main
from placement_audit.measure import selftest
from placement_audit.measure.selftest import beliefs, defect_probes, kernels
from placement_audit.measure.selftest.session import describe, probe_worker
from placement_audit.support.progress import progress
from placement_audit.targets import KernelTable, releases
from placement_audit.targets.defects import by_name
from placement_audit.targets.measurements import Measurements
from tests.program.confinement import can_confine
from tests.requirements import keras_major
from tests.standin import StandIn
from tests.standin.zoo.parts import ROWS, layers, regressor

pytestmark = [pytest.mark.tensorflow, pytest.mark.standin]

PATIENCE = 600  # seconds: no probe is meant to reach it
WRONG_NUMBERS = [by_name("lost-relu"), by_name("ignored-mask")]


def on(machine):
    """The processes that `selftest` starts are then on this stand-in."""
    return mock.patch.dict(os.environ, machine.environment())


def outcomes(results, key="name"):
    return {getattr(result, key): result.outcome for result in results}


def problems(target, activation):
    report = audit(*regressor(ROWS, [layers.Dense(8, activation=activation)], "sgd"), target=target)
    return [finding for finding in report.findings if finding.severity != "note"]


def test_a_healthy_gpu_passes():
    with on(StandIn()), probe_worker(PATIENCE) as worker, progress("") as show:
        target, _ = worker.run(describe)
        shipped = beliefs.shipped_target(target)
        placed, tried = list(beliefs.measure(worker, shipped, show)), list(kernels.measure(worker, target, show))
    # A TensorFlow that no plugin supports is compared with the last table. The stand-in keeps its list kernels there.
    differing = {difference.op for difference in beliefs.differences(shipped, target)}
    assert bool(differing) == (not releases.plugins_for(target.tensorflow))
    assert outcomes(placed) == {op: "refuted" if op in differing else "confirmed" for op in beliefs.USAGES}
    # The oldest releases have no CPU kernel that the stand-in could compute these with.
    lacking = {("FusedBatchNormV3", "bfloat16"), ("FusedBatchNormGradV3", "bfloat16")}
    computed = [r for r in tried if not ((r.op, r.dtype) in lacking and "STANDIN: placed" in r.detail)]
    assert [result for result in computed if result.outcome != "same"] == []
    assert len(computed) > 250


@pytest.mark.once
def test_without_the_faults_the_defects_are_absent_and_audits_drop_them():
    mac = Target.resolve("metal")
    with on(StandIn()), probe_worker(PATIENCE) as worker, progress("") as show:
        results = defect_probes.measure(worker, WRONG_NUMBERS, mac.plugin, Measurements(), show)
    assert outcomes(results) == {"lost-relu": "absent", "ignored-mask": "absent"}
    measured = dataclasses.replace(mac, measurements=Measurements(defects=tuple(results)))
    assert [finding.consequence for finding in problems(mac, "relu")] == ["wrong-numbers"]
    assert problems(measured, "relu") == []


@pytest.fixture(scope="module", params=["a few probes", pytest.param("every probe", marks=pytest.mark.slow)])
def faulty(request, tmp_path_factory):
    """One run of the command, on a machine with something for each part to find."""
    path = tmp_path_factory.mktemp("selftest") / "mac.json"
    changes = {"without": ("Erf",), "added": ("Selu GPU T=float32", "SeluGrad GPU T=float32"), "wrong": ("LeakyRelu",)}
    with on(StandIn(plugin_faults=True, **changes)), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TURN_OFF_REMAPPER", "1")  # its user is still told what the plugin does without it
        if request.param == "a few probes":
            patch.setattr(selftest, "DEFECTS", [*WRONG_NUMBERS, by_name("gather-batch-dims"), by_name("short-sort")])
            patch.setattr(selftest, "rewrites", lambda: ["Elu", "lost-relu"])
        done = CliRunner().invoke(main, ["selftest", "-o", str(path), "--timeout", str(PATIENCE)])
    assert path.exists(), done.output
    return done, path


@pytest.mark.once
def test_the_faults_are_present_and_their_fixes_work(faulty):
    done, path = faulty
    found = Target.resolve(path).measurements
    assert done.exit_code == 1
    assert [found.defect(name) for name in ("lost-relu", "ignored-mask", "short-sort")] == ["present"] * 2 + ["absent"]
    tried = {result.name: outcomes(result.fixes) for result in found.defects}
    assert tried["lost-relu"] == dict.fromkeys(("turn-off-remapper", "enable-rewrites", "grappler-options"), "absent")
    as_a_loop = "no-fused-kernel" if keras_major() == 3 else "from-cell"
    assert tried["ignored-mask"] == dict.fromkeys((as_a_loop, "enable-rewrites"), "absent")
    assert "placement_audit.enable_rewrites()" in done.output.partition("\nverdict: ")[2]
    assert "selftest: kernels" in done.output


@pytest.mark.once
def test_a_probe_that_aborts_is_reported_and_the_rest_still_run(faulty):
    found = Target.resolve(faulty[1]).measurements
    gather = next(result for result in found.defects if result.name == "gather-batch-dims")
    assert (gather.outcome, gather.stopped) == ("present", True)
    assert "SIGABRT" in gather.detail
    assert found.fix_works("gather-batch-dims", "gather-from-value")


@pytest.mark.once
def test_a_removed_an_added_and_a_wrong_kernel_are_named(faulty):
    done, path = faulty
    found = Target.resolve(path).measurements
    changed = {each.op: (bool(each.missing), bool(each.added)) for each in found.differences}
    assert changed == {"Erf": (True, False), "Selu": (False, True), "SeluGrad": (False, True)}
    assert outcomes(found.failed_kernels, "op") == {"LeakyRelu": "wrong"}
    assert outcomes(found.kernels, "op")["Selu"] == "same"
    assert all(op in done.output for op in ("Erf ", "Selu ", "LeakyRelu in float32"))


@pytest.mark.once
def test_the_rewrites_are_compared_and_timed(faulty):
    results = {result.name: result for result in Target.resolve(faulty[1]).measurements.rewrites}
    assert [result for result in results.values() if result.outcome not in ("same", "untried")] == []
    assert [results[name].outcome for name in ("Elu", "lost-relu")] == ["same", "same"]
    assert results["Elu"].time_ratio > 0


@pytest.mark.once
def test_the_sandbox_is_tried(faulty):
    found = outcomes(Target.resolve(faulty[1]).measurements.beliefs)
    assert found["sandbox"] == ("confirmed" if can_confine() else "refuted")


@pytest.mark.once
def test_an_audit_here_follows_the_file(faulty):
    path = faulty[1]
    assert Target.resolve(path).costs.measured
    for activation in ("relu", "leaky_relu"):
        (finding,) = problems(path, activation)
        assert finding.consequence == "wrong-numbers"
        assert "measured on this machine" in " ".join(finding.notes)
    assert problems(path, "selu") == []


@pytest.mark.once
def test_the_file_names_no_user_computer_or_path(faulty):
    document = json.loads(faulty[1].read_text())
    assert document["measurements"]["machine"]["python"] == platform.python_version()
    del document["kernels"]
    for private in (getpass.getuser(), platform.node(), sys.prefix, str(faulty[1].parent)):
        assert not re.search(rf"(?<!\w){re.escape(private)}(?!\w)", json.dumps(document))


@pytest.mark.once
@pytest.mark.slow
def test_kernels_that_abort_or_hang_are_reported_and_the_rest_still_run():
    broken = StandIn(aborting=("Erf",), hanging=("Exp",))
    float32_kernels = KernelTable([f"{op} GPU T=float32" for op in ("Erf", "Exp", "Floor")])
    machine = dataclasses.replace(Target.resolve("metal"), kernels=float32_kernels)
    with on(broken), probe_worker(timeout=10) as worker, progress("") as show:
        results = list(kernels.measure(worker, machine, show))
    assert outcomes(results, "op") == {"Erf": "aborts", "Exp": "hangs", "Floor": "same"}


@pytest.mark.once
def test_with_no_gpu_it_says_so():
    done = subprocess.run([sys.executable, "-m", "placement_audit", "selftest"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "sees no GPU" in done.stderr


@pytest.mark.slow
def test_the_whole_command_passes_a_healthy_gpu():
    done = StandIn().python("-m", "placement_audit", "selftest", "--format", "markdown", timeout=3600)
    assert done.returncode == 0, done.stdout
    assert "| lost-relu | absent |" in done.stdout


@pytest.mark.slow
def test_a_rewrite_that_uses_a_wrong_kernel_is_measured_as_wrong():
    with on(StandIn(wrong=("Exp",))), probe_worker(PATIENCE) as worker, progress("") as show:
        found = Measurements(rewrites=tuple(kernels.measure_rewrites(worker, ["Elu", "lost-relu"], show)))
    assert [found.rewrite_is_wrong(name) for name in ("Elu", "lost-relu")] == [True, False]
