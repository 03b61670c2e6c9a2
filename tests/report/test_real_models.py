"""Reports of real models, in a real kernel and a real browser."""

import os

import pytest

from placement_audit import Report, audit, enable_rewrites, fix
from placement_audit.targets import resolve

pytestmark = [pytest.mark.tensorflow, pytest.mark.once, pytest.mark.keras3]


@pytest.mark.parametrize(
    ("name", "verdict", "drawn"),
    [
        ("clean", "clean", ".pa-on-gpu"),
        ("conflict", "fails", ".pa-chain .pa-culprit"),
        ("rnn", "falls-back", ".pa-size"),
        ("resnet50", "clean", ".pa-stack"),
    ],
)
def test_the_view_is_small_and_legible(browser, tmp_path, name, verdict, drawn):
    """`pytest --basetemp DIR` keeps the screenshots in DIR."""
    from tests.report import models

    report = audit(getattr(models, name)(), target="metal")
    assert Report.from_json(report.to_json()) == report
    page = report.to_html()
    assert len(page.encode()) < 300_000
    for theme in ("light", "dark"):
        browser.show(page, theme)
        assert browser.driver.save_screenshot(tmp_path / f"{name}-{theme}.png")
        assert browser.texts(".pa-badge")[0].endswith(verdict)
        assert browser.texts(drawn)
        assert browser.collisions() == []
        assert browser.worst_contrast()[0] >= 4.5
        assert browser.evaluate("document.documentElement.scrollHeight") < 2200


def test_a_real_function_with_markup_for_a_name_stays_text(browser):
    import tensorflow as tf

    def function(x):
        return tf.nn.elu(x)

    function.__name__ = "<img src=x>[red]"
    browser.show(audit(function, tf.TensorSpec((32, 128)), target="metal").to_html())
    assert function.__name__ in browser.texts(".pa-title")[0]
    assert browser.texts("img") == []


def test_the_example_notebook_runs_and_draws(browser, pytestconfig, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(pytestconfig.rootpath / "examples" / "notebook.ipynb", as_version=4)
    # The kernel of this very Python, whatever kernels the user has installed.
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    client = nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}})
    client.km = client.create_kernel_manager()
    client.km.kernel_spec_manager.kernel_dirs = []
    client.execute(env=environment)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    report, finding, table, fixed = (output.data for output in outputs if output.output_type == "execute_result")

    browser.show('<meta charset="utf-8">' + report["text/html"])
    assert browser.texts(".pa-badge") == ["▲ falls-back"]
    assert browser.texts(".pa-box.pa-falls-back .pa-name") == ["branch"]
    assert "cell [1], line 9" in browser.visible_text()
    assert "warning[cpu-fallback]" in report["text/plain"]
    assert "pa-finding" in finding["text/html"]
    assert "EluGrad" in table["text/html"]
    assert "✓ clean</b>" in fixed["text/html"]


def test_fix_takes_the_target_of_the_enabled_rewrites_as_audit_does():
    from tests.report import models

    model = models.clean()
    with enable_rewrites("metal-1.1.0"):
        reports = fix(model, step="predict").report, audit(model, step="predict")
    assert {report.target for report in reports} == {resolve("metal-1.1.0").name}
