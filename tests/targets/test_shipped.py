"""Facts about the shipped tables. A regenerated table that changes one of them needs an explanation."""

import configparser
import re
from collections import Counter
from pathlib import Path

import pytest

from placement_audit.report.upgrades import first_release_with
from placement_audit.targets import KernelTable, builtin, releases, resolve

FILES = sorted(builtin.DATA.glob("*/*.txt"))
MAC_TENSORFLOWS = [f"2.{minor}" for minor in range(5, 20)]
FLOAT = {"T": "float32"}


def test_there_is_a_table_for_every_release_and_no_other():
    expected = {f"plugin/{release.version}" for release in releases.PLUGINS}
    expected |= {f"{part}/{tensorflow}" for part in ("cpu", "macos") for tensorflow in MAC_TENSORFLOWS}
    expected |= {f"cuda/2.{minor}" for minor in range(13, 23)}
    assert {f"{path.parent.name}/{path.stem}" for path in FILES} == expected
    assert {tensorflow for _, tensorflow in releases.PAIRS} == set(MAC_TENSORFLOWS)


def test_every_table_is_packaged():
    config = configparser.ConfigParser()
    config.read(Path(__file__).parents[2] / "setup.cfg")
    patterns = config["options.package_data"]["*"].replace(",", " ").split()
    assert set(FILES) <= {path for pattern in patterns for path in builtin.DATA.parent.glob(pattern)}


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_table_names_the_wheel_of_its_own_release(path):
    header = builtin.header(path.parent.name, path.stem)
    processor = "arm64" if path.parent.name in ("plugin", "macos") else "x86_64"
    assert re.fullmatch(rf"tensorflow\w*-{re.escape(path.stem)}[.-].*{processor}\.whl", header["wheel"])
    assert re.fullmatch("[0-9a-f]{64}", header["sha256"])
    assert header["format"] == builtin.FORMAT
    assert ("complete" in header) == (processor == "arm64")


@pytest.mark.parametrize("release", releases.PLUGINS, ids=lambda release: release.version)
def test_the_oldest_macos_is_the_wheels(release):
    assert f"macosx_{release.macos.replace('.', '_')}_" in builtin.header("plugin", release.version)["wheel"]


@pytest.mark.parametrize(
    ("plugin", "kernels", "ops"), [("0.1.1", 228, 133), ("0.3.0", 275, 164), ("1.0.1", 544, 184), ("1.2.0", 560, 184)]
)
def test_the_size_of_the_plugins(plugin, kernels, ops):
    table = KernelTable(builtin.lines("plugin", plugin))
    assert (len(set(table)), len(table.ops())) == (kernels, ops)
    assert [kernel.op for kernel, times in Counter(table).items() if times > 1] == ["InTopK"]


@pytest.mark.parametrize("tensorflow", MAC_TENSORFLOWS)
def test_the_macos_build_lacks_only_kernels_that_linux_has(tensorflow):
    linux = KernelTable(builtin.lines("cpu", tensorflow))
    lacked = KernelTable(line[1:] for line in builtin.lines("macos", tensorflow) if line.startswith("-"))
    assert all(kernel in linux.kernels_for(kernel.op) for kernel in lacked)


def test_einsum_needs_cuda():
    assert resolve("metal").kernels.find("Einsum", "GPU", FLOAT) is None
    assert resolve("metal").kernels.find("Einsum", "CPU", FLOAT)
    assert resolve("cuda").kernels.find("Einsum", "GPU", FLOAT)


def test_tensorflows_own_kernels_follow_its_release():
    attrs = {"T": "int32", "out_idx": "int32"}
    assert resolve("metal+tf2.5").kernels.find("Unique", "GPU", attrs) is None
    assert resolve("metal+tf2.18").kernels.find("Unique", "GPU", attrs)


def test_the_macos_build_both_adds_and_lacks():
    mac, linux = resolve("metal+tf2.18").kernels, KernelTable(builtin.lines("cpu", "2.18"))
    assert mac.find("Pack", "GPU", FLOAT).host_memory == ("output", "values")
    assert linux.find("Pack", "GPU", FLOAT) is None
    assert mac.find("TensorListGetItem", "GPU", {"element_dtype": "float32"}) is None
    assert linux.find("TensorListGetItem", "GPU", {"element_dtype": "float32"})


@pytest.mark.parametrize("tensorflow", releases.CUDA_TENSORFLOWS)
def test_cuda_has_xlas_kernels_and_those_compiled_on_first_use(tensorflow):
    kernels = resolve(f"cuda+tf{tensorflow}").kernels
    assert kernels.find("MatMul", "XLA_GPU_JIT", FLOAT)
    assert kernels.find("CudnnRNNV3", "XLA_GPU_JIT", FLOAT) is None
    assert kernels.find("Abs", "GPU", {"T": "int8"})


def test_the_plugin_needs_macos_13_for_stateless_random_numbers():
    assert builtin.macos_needed("1.2.0")["StatelessRandomUniformV2"] == "13.0"
    assert "ArgMax" not in builtin.macos_needed("1.1.0")  # it needs macOS 12, as the wheel does
    assert any("macOS 13.0 or later" in caveat for caveat in resolve("metal").caveats)
    assert builtin.macos_needed("0.3.0") == {}


def test_first_release_with():
    assert first_release_with("RngReadAndSkip", {}) == "metal-0.5.1+tf2.9"
    assert first_release_with("RngReadAndSkip", {}, after=resolve("metal-0.3.0")) == "metal-0.5.1+tf2.9"
    assert first_release_with("CudnnRNN", {"T": "float16"}) == "metal-1.1.0+tf2.13"
    assert first_release_with("Einsum", {}) is None


def test_only_an_upgrade_counts_as_a_later_release():
    assert first_release_with("MatMul", FLOAT, after=resolve("metal-1.1.0+tf2.17")) == "metal-1.2.0+tf2.17"
    assert first_release_with("MatMul", FLOAT, after=resolve("metal-1.2.0+tf2.19")) is None
    assert first_release_with("MatMul", FLOAT, after=resolve("cuda")) is None
