"""Paste each zoo model's first suggestion into a script that trains, evaluates, unfreezes, trains, saves and loads.

`python -m tests.rewrites.pasted_help original|pasted NAME...` prints one JSON line for each model that has a finding.
"""

import contextlib
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from placement_audit import AuditError, audit
from placement_audit.fixes.cpu_run import load_back
from placement_audit.rewrites.proposal import remains
from placement_audit.transforms import gate
from tests.standin import Case
from tests.standin.zoo.parts import CASES

MARK = "@result "
LINE_EDIT = re.compile(r"# in place of (.+):(\d+)\n(.+)")


def first_help(report):
    findings = [finding for finding in report.findings if finding.severity != "note" and finding.suggestions]
    return (findings[0], findings[0].suggestions[0]) if findings else (None, None)


def script(model, inputs):
    """The losses that a user's script would print, and the loaded model's outputs."""
    data = dict(zip(("x", "y", "sample_weight"), inputs, strict=False))
    numbers = [*model.fit(**data, epochs=2, shuffle=False, verbose=0).history["loss"]]
    numbers.append(model.evaluate(**data, verbose=0, return_dict=True)["loss"])
    model.trainable = True
    numbers += model.fit(**data, shuffle=False, verbose=0).history["loss"]
    with tempfile.TemporaryDirectory() as folder:
        model.save(str(Path(folder, "model.keras")))
        outputs = load_back(model, Path(folder, "model.keras")).predict(inputs[0], verbose=0)
    return [*map(float, numbers), float(np.abs(np.asarray(outputs, "float64")).mean())]


@contextlib.contextmanager
def as_a_mac_with_no_gpu():
    """Keras 2 takes "adam" for another class there."""
    with mock.patch("platform.system", lambda: "Darwin"), mock.patch("platform.processor", lambda: "arm"):
        yield


@contextlib.contextmanager
def with_edited_lines(snippet):
    """The zoo as it would be if the snippet's lines stood in place of those that it names."""
    edits = LINE_EDIT.findall(snippet)
    (path,) = {path for path, _, _ in edits}
    lines = Path(path).read_text().splitlines()
    for _, number, edited in edits:
        old = lines[int(number) - 1]
        lines[int(number) - 1] = old.replace(old.strip(), edited)
    with mock.patch.dict(CASES, clear=True):
        exec(compile("\n".join(lines), path, "exec"), {"__name__": "edited_zoo"})
        yield


def outcome(model, inputs):
    try:
        return {"numbers": script(model, inputs)}
    except Exception as error:
        return {"raised": f"{type(error).__name__}: {error}"[:300]}


def original(case):
    with as_a_mac_with_no_gpu(), case.built() as (model, inputs):
        return outcome(model, inputs)


def pasted(case):
    with contextlib.ExitStack() as stack:
        model, inputs = stack.enter_context(case.built())
        finding, suggestion = first_help(audit(model, *inputs)) if hasattr(model, "fit") else (None, None)
        if finding is None:
            return None
        result = {"finding": finding.message, "help": suggestion.title, "effect": suggestion.effect}
        if LINE_EDIT.match(suggestion.snippet):
            stack.enter_context(with_edited_lines(suggestion.snippet))
            model, inputs = stack.enter_context(case.built())
        elif not suggestion.snippet.startswith("#") and re.search("model|enable_rewrites|environ", suggestion.snippet):
            names = {"model": model}
            exec(suggestion.snippet, names)
            model = names["model"]
        else:  # advice with no code, or with an example
            return {**result, "pasted": False}
        return {**result, "pasted": True, "remains": remains(finding, audit(model, *inputs)), **outcome(model, inputs)}


def main(form, *names):
    for name in names:
        environment = dict(os.environ)
        try:
            result = {"original": original, "pasted": pasted}[form](Case(f"tests.standin.zoo:{name}"))
        except AuditError:  # Keras itself refuses the model on a Mac
            result = None
        if handle := gate.enabled():
            handle.disable()
        os.environ.clear()
        os.environ.update(environment)
        if result is not None:
            print(MARK + json.dumps({"name": name, **result}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
