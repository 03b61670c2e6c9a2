"""Rules are found by themselves, only read, and give the same findings in any order."""

import itertools
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import placement_audit
from placement_audit.predict import pipeline
from placement_audit.predict.pipeline import run_rules
from tests.graphs import Graph

NEW_RULE = """
from placement_audit.codes import Cause

CODE = "uses-tanh"


def check_tanh(context):
    if nodes := [node for node in context.optimized.nodes if node.op == "Tanh"]:
        yield context.finding(CODE, "Tanh is here", nodes, cause=Cause("tanh"))
"""
NEW_PAGE = "Why it matters.\n\n## Example\n\nOne.\n\n```python\na = 1\n```\n\n## Fix\n\nTwo.\n\n```python\na = 2\n```\n"
USING_THE_NEW_RULE = """
from placement_audit import Report
from placement_audit.cli import main
from tests.graphs import function

report = function(lambda g, x: g.op("Tanh", x)).report()
print(Report.from_json(report.to_json()).verdict, "uses-tanh" in report.to_html(), report)
main(["explain", "uses-tanh"])
"""


def troubled(*, fails):
    """A step with something for most rules."""
    graph = Graph()
    x, weights = graph.input(), graph.variable()
    with graph.inside("dense", "model.py:1"):
        x = graph.op("Relu", graph.op("BiasAdd", graph.matmul(x, graph.read(weights)), graph.constant(shape=(8,))))
    for _ in range(20):
        x = graph.matmul(x, graph.read(weights))
    x = graph.loop(20, lambda body, y: body.op("Tanh", y), graph.op("Elu", x))
    graph.returns(x, graph.op("Sin", graph.op("Sum", x, shape=())))
    if fails:
        graph.returns(graph.op("Sub", graph.op("Exp", x), graph.constant(1.0)), graph.op("XlaSort", x))
        graph.op("ResourceApplyPowerSign", weights, x, outputs=[])
    return graph.analyze()


def state(context):
    nodes = (*context.placed.nodes, *context.optimized.nodes)
    fields = [[getattr(node, name) for name in node.__slots__] for node in nodes]
    return repr((fields, context.roles, dict(context.cost.seconds), context.placed.problems))


@pytest.mark.parametrize(
    ("fails", "codes"),
    [
        (False, {"cpu-fallback", "small-workload", "host-work"}),
        (True, {"colocation-conflict", "missing-kernel", "xla-unsupported", "cpu-fallback", "host-work"}),
    ],
)
def test_any_order_gives_the_same_findings_and_changes_nothing(fails, codes, monkeypatch):
    context = troubled(fails=fails)
    before, expected = state(context), run_rules(context)
    assert {finding.code for finding in expected} - {"known-defect"} == codes
    assert all(finding.cause for finding in expected)
    rules = pipeline._functions_named("check_")
    orders = (random.Random(seed).sample(rules, len(rules)) for seed in range(10))
    for order in itertools.chain([rules[::-1]], orders):
        monkeypatch.setattr(pipeline, "_functions_named", lambda prefix, order=order: order)
        assert set(run_rules(troubled(fails=fails))) == set(expected)
    assert state(context) == before


def test_a_new_rule_is_a_module_a_record_and_a_page(tmp_path):
    package = tmp_path / "placement_audit"
    shutil.copytree(Path(placement_audit.__file__).parent, package)
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/__init__.py").touch()
    shutil.copy(Path(__file__).parents[1] / "graphs.py", tmp_path / "tests")

    (package / "predict/rules/uses_tanh.py").write_text(NEW_RULE)
    (package / "report/data/uses-tanh.md").write_text(NEW_PAGE)
    codes = (package / "codes.py").read_text(encoding="utf-8")
    codes = codes.replace('    "host-work",\n', '    "host-work",\n    "uses-tanh",\n')
    codes = codes.replace('    "host-work": ', '    "uses-tanh": _error("Tanh is used"),\n    "host-work": ')
    (package / "codes.py").write_text(codes, encoding="utf-8")

    result = subprocess.run([sys.executable, "-c", USING_THE_NEW_RULE], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.startswith("fails True"), result.stderr
    assert "error[uses-tanh]: Tanh is here" in result.stdout and "Why it matters." in result.stdout
