"""Count what a training step launches and copies on the stand-in GPU, and model its time on a Mac.

    python -m benchmarks.training [MODEL ...] [--columns plain line cpu keras2] [--ops N]

The plugin's faults are on. Nothing here is a Mac's measured time: see docs/limits.md for the formula. Columns that
do not use the line are cached beside the stand-in. It exits with 1 if a bound is missed.
"""

from __future__ import annotations

import argparse
import ast
import itertools
import json
import math
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tests.standin import StandIn, ThisMachine, building

HERE = Path(__file__).parent
COLUMNS = {"plain": "Plain", "line": "With the line", "cpu": "CPU alone", "keras2": "Keras 2"}
Step = dict[str, Any]  # as `training_step.py` prints it
Row = dict[str, Step]  # by column


def milliseconds(step: Step) -> float:
    """The modelled time. A Mac's GPU is taken to compute 15 times as fast as one core here, and its CPU 3 times."""
    waits = launches(step) * 60e-6 + step["copies"] * 190e-6 + step["copied_bytes"] / 10e9
    return 1e3 * (waits + sum(step["kernel_seconds"].values()) / 15 + step["other_seconds"] / 3)


def launches(step: Step) -> int:
    return sum(step["launches"].values())


def share_of_first_step(step: Step, part: str) -> float:
    return step["line_seconds"][part] / (step["first_seconds"] - step["line_seconds"]["rewriting"])


def loss_error(step: Step, on_cpu: Step) -> float:
    """The largest relative difference over the steps."""
    errors = [abs(ours / theirs - 1) for ours, theirs in zip(step["losses"], on_cpu["losses"], strict=True)]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


class Models:
    """Read from their source, since importing them would start TensorFlow."""

    def __init__(self) -> None:
        statements = ast.parse((HERE / "training_models.py").read_text()).body
        self._functions = {each.name: each for each in statements if getattr(each, "decorator_list", None)}
        self._shared = [ast.dump(each) for each in statements if each not in self._functions.values()]
        self.names = list(self._functions)

    def loops(self, name: str) -> bool:
        return ast.unparse(self._functions[name].decorator_list[0]).startswith("looping")

    def cache_file(self, name: str, column: str) -> Path:
        parts = building.tensorflow_identity(), HERE / "training_step.py", ast.dump(self._functions[name])
        return building.cache_folder() / f"training-{name}-{column}-{building.digest(*parts, *self._shared)}.json"


def train(names: Sequence[str], column: str) -> Iterator[Step]:
    """One process trains them all, and another takes over if a model kills it."""
    machine = ThisMachine() if column == "cpu" else StandIn(plugin_faults=True)
    environment = machine.environment(TF_USE_LEGACY_KERAS=str(int(column == "keras2")), TF_ENABLE_ONEDNN_OPTS="0")
    pending = list(names)
    while pending:
        command = [sys.executable, "-m", "benchmarks.training_step", column, *pending]
        with tempfile.TemporaryFile("w+") as log:
            with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as child:
                for line in child.stdout:
                    if line.startswith("{"):
                        del pending[0]
                        yield json.loads(line)
            if pending:
                del pending[0]
                log.seek(0)
                yield {"error": f"The process ended with {child.returncode}: {log.read()[-1500:]}"}


def measure(models: Models, names: Sequence[str], column: str, fresh: bool) -> dict[str, Step]:
    files = {} if column == "line" else {name: models.cache_file(name, column) for name in names}
    steps = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists() and not fresh}
    missing = [name for name in names if name not in steps]
    # Loops spend their time on the CPU, where one took up to twice as long in a process that had trained large models.
    groups = [list(group) for _, group in itertools.groupby(missing, models.loops)]
    for name, step in zip(missing, (step for group in groups for step in train(group, column)), strict=True):
        steps[name] = step
        print(f"{column}: {name}: {step.get('error') or cell(step)}", file=sys.stderr, flush=True)
        if name in files and "error" not in step:
            files[name].write_text(json.dumps(step))
    return steps


def cell(step: Step) -> str:
    if "error" in step:
        return "fails"
    counts = f" ({launches(step):,}; {step['copies']:,}; {step['copied_bytes'] / 1e6:.1f})" if launches(step) else ""
    return f"{milliseconds(step):,.1f}{counts}"


def has(row: Row, *columns: str) -> bool:
    return all(column in row and "error" not in row[column] for column in columns)


def print_table(rows: dict[str, Row], columns: Sequence[str]) -> None:
    print("Modelled ms (launches; copies; MB copied), and the largest difference from the CPU's loss.\n")
    table = [["Model", *(COLUMNS[column] for column in columns), "Line / plain", "Loss, plain", "Loss, line"]]
    table.append(["---"] * len(table[0]))
    for name, row in rows.items():
        ratio = f"{milliseconds(row['line']) / milliseconds(row['plain']):.2f}" if has(row, "line", "plain") else ""
        errors = [
            f"{loss_error(row[each], row['cpu']):.3%}" if has(row, each, "cpu") else "" for each in ("plain", "line")
        ]
        table.append([name, *(cell(row[column]) for column in columns), ratio, *errors])
    print("\n".join(f"| {' | '.join(cells)} |" for cells in table))


def print_ops(rows: dict[str, Row], count: int) -> None:
    for name, row in rows.items():
        for column, step in row.items():
            if step.get("launches"):
                ms = {op: n * 0.06 + step["kernel_seconds"][op] / 0.015 for op, n in step["launches"].items()}
                top = (f"{step['launches'][op]} {op} {ms[op]:.1f}" for op in sorted(ms, key=ms.get)[::-1][:count])
                print(f"\n{name}, {column}, in ms: CPU {step['other_seconds'] / 0.003:.1f}, {', '.join(top)}")


def bounds(rows: dict[str, Row], models: Models) -> Iterator[tuple[str, dict[str, float], float]]:
    """What is bounded, its value for each model that was measured, and its limit."""

    def having(*columns: str, loops: bool | None = None) -> list[tuple[Any, ...]]:
        chosen = [name for name in rows if has(rows[name], *columns) and loops in (None, models.loops(name))]
        return [(name, *(rows[name][column] for column in columns)) for name in chosen]

    ratios = {name: milliseconds(a) / milliseconds(b) for name, a, b in having("line", "plain", loops=False)}
    mean = {f"{len(ratios)} models": statistics.geometric_mean(ratios.values())} if ratios else {}
    yield "Without loops, geometric mean of line / plain", mean, 0.45
    yield "Without loops, line / plain", ratios, 1.1
    slack = {name: milliseconds(a) / (1.5 * milliseconds(b) + 10) for name, a, b in having("line", "cpu", loops=True)}
    yield "With loops, line / (1.5 × CPU + 10 ms)", slack, 1
    kernels = {name: launches(a) / launches(b) for name, a, b in having("line", "keras2") if name == "resnet50"}
    yield "Launches with the line / Keras 2's", kernels, 1.5
    for part, limit in ("planning", 0.2), ("rewriting", 0.25):  # the second has the fusions and the mends too
        shares = {name: share_of_first_step(step, part) for name, step in having("line")}
        yield f"{part.capitalize()} / a first step without it", shares, limit
    for sixteen_bits, limit in (False, 0.1), (True, 2):
        errors = {
            name: 100 * loss_error(a, b) for name, a, b in having("line", "cpu") if b["sixteen_bits"] == sixteen_bits
        }
        yield f"Percent off the CPU's loss, in {16 if sixteen_bits else 32} bits", errors, limit


def print_bounds(rows: dict[str, Row], models: Models) -> bool:
    """Returns whether all that were measured hold."""
    failed = [
        f"{name} ({each})" for name, row in rows.items() for each in ("line", "cpu") if "error" in row.get(each, ())
    ]
    print(f"\nMISSED: these fail: {', '.join(failed)}" if failed else "")
    for title, values, limit in bounds(rows, models):
        over = [name for name, value in values.items() if value > limit]
        failed += over
        shown = ", ".join(f"{values[name]:.3g} ({name})" for name in over or sorted(values, key=values.get)[-1:])
        print(f"{'MISSED' if over else 'holds' if values else 'not measured'}: {title}, at most {limit}: {shown}")
    return not failed


def main() -> None:
    models = Models()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of: {', '.join(models.names)}")
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--ops", type=int, default=0, metavar="N", help="list each step's N costliest kinds of kernel")
    parser.add_argument(
        "--fresh", action="store_true", help="measure cached columns again, as after editing the stand-in"
    )
    options = parser.parse_args()
    if unknown := set(options.models) - set(models.names):
        parser.error(f"There is no model called {min(unknown)}.")
    names = options.models or models.names
    columns = {column: measure(models, names, column, options.fresh) for column in options.columns}
    rows = {name: {column: steps[name] for column, steps in columns.items()} for name in names}
    print_table(rows, options.columns)
    if options.ops:
        print_ops(rows, options.ops)
    sys.exit(not print_bounds(rows, models))


if __name__ == "__main__":
    main()
