"""Run Python as a Mac with tensorflow-metal would."""

import dataclasses
import os
import subprocess
import sys

from tests.standin import building, faults, tables

ROOT = building.HERE.parents[1]
AS_APPLE_SILICON = {"PYTHONPATH": os.pathsep.join(map(str, (building.HERE / "site", ROOT)))}  # with no plugin


class ThisMachine:
    """This machine with whatever GPU it has. The oracle takes it in place of a `StandIn`."""

    def environment(self, **more):
        paths = filter(None, (str(ROOT), os.environ.get("PYTHONPATH")))
        return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **more}

    def python(self, *arguments, env=None, timeout=600, **options):
        """Run `python ARGUMENTS`, and return the `CompletedProcess` with its output as text."""
        command = [sys.executable, *map(str, arguments)]
        environment = self.environment(**(env or {}))
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout, **options)

    def identity(self):
        """None, so that nothing is cached: a real GPU's answers depend on more than can be listed."""
        return


@dataclasses.dataclass(frozen=True)
class StandIn(ThisMachine):
    """A machine that is made of environment variables alone, so every process that a child starts is on it too."""

    plugin: str = dataclasses.field(default_factory=tables.newest_plugin)  # a release of tensorflow-metal
    faulty_relu: bool = False  # Relu passes negatives
    faulty_relu_gradient: bool = False  # ReluGrad passes everything
    faulty_fusion: bool = False  # the lost ReLU alone, on any release, and with no switch to turn it off
    delay_us: int = 0  # added to each of the plugin's kernels
    without: tuple[str, ...] = ()  # ops whose plugin kernels are left out
    plugin_faults: bool = False  # the faults that were read from this release's code: see `faults.py`
    faults: tuple[str, ...] = ()  # single ones, by their names there
    added: tuple[str, ...] = ()  # kernels that the plugin lacks, as lines of its table: "Elu GPU T=float32"
    wrong: tuple[str, ...] = ()  # ops whose kernels give other floats, or update nothing
    aborting: tuple[str, ...] = ()  # ops whose kernels kill the process
    hanging: tuple[str, ...] = ()  # ops whose kernels never return

    def table(self):
        """The file that lists the kernels."""
        text = tables.kernel_lines(self.plugin, self.without, self.added)
        return building.cached(f"kernels-{building.digest(text)}.txt", lambda path: path.write_text(text))

    def _installed_plugin(self):
        """A folder of package metadata, which says that the plugin is installed."""

        def write(folder):
            distribution = folder / f"tensorflow_metal-{self.plugin}.dist-info"
            distribution.mkdir(parents=True, exist_ok=True)
            metadata = f"Metadata-Version: 2.1\nName: tensorflow-metal\nVersion: {self.plugin}\n"
            (distribution / "METADATA").write_text(metadata)

        return building.cached(f"plugin-{self.plugin}", write)

    def _faults(self):
        named = {*self.faults, *["lost-relu"] * self.faulty_fusion}
        if unknown := named - faults.FIRST_RELEASE.keys():
            raise ValueError(f"The stand-in has no fault called {min(unknown)}.")
        return sorted(named.union(faults.of_release(self.plugin) if self.plugin_faults else ()))

    def environment(self, **more):
        paths = [building.HERE / "site", self._installed_plugin(), ROOT, os.environ.get("PYTHONPATH")]
        return {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": str(building.library()),
            "TF_ENABLE_ONEDNN_OPTS": "0",  # as on a Mac
            "STANDIN_KERNELS": str(self.table()),
            "STANDIN_FAULTY_RELU": str(int(self.faulty_relu)),
            "STANDIN_FAULTY_RELU_GRADIENT": str(int(self.faulty_relu_gradient)),
            "STANDIN_FAULTS": ",".join(self._faults()),
            "STANDIN_REMAPPER_SWITCH": str(int(faults.has_remapper_switch(self.plugin) and not self.faulty_fusion)),
            "STANDIN_WRONG": ",".join(self.wrong),
            "STANDIN_ABORTING": ",".join(self.aborting),
            "STANDIN_HANGING": ",".join(self.hanging),
            "STANDIN_DELAY_US": str(self.delay_us),
            **more,
        }

    def run(self, code, **options):
        """Run some code that must succeed, and return what it printed."""
        result = self.python("-c", code, **options)
        assert result.returncode == 0, f"{result.stdout[-2000:]}\n{result.stderr[-6000:]}"
        return result.stdout

    def snapshot(self):
        """The path of a snapshot of this machine: exactly the kernels in force, as a target for `audit`."""

        def take(path):
            result = self.python("-m", "placement_audit", "snapshot", path)
            assert path.exists(), result.stderr[-6000:]

        readers = sorted((ROOT / "placement_audit/targets").glob("*.py"))
        return building.cached(f"snapshot-{building.digest(self.identity(), *readers)}.json", take)

    def identity(self):
        """Changes with anything that could change what TensorFlow does here."""
        return f"{self} {building.library().name} {self.table().name}"
