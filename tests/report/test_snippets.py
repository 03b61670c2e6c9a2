"""The snippets that a diagnosis prints do what they say."""

import pytest

from placement_audit import Finding, Report, Suggestion
from placement_audit.report import advice, formats

pytestmark = pytest.mark.once


def run(suggestion, **names):
    import tensorflow as tf

    names.update(tf=tf, keras=tf.keras)
    exec(suggestion.snippet, names)
    return names


def test_the_split_convolution_has_the_grouped_ones_shape_and_weights():
    import tensorflow as tf

    image = tf.keras.Input((8, 8, 6))
    output = run(advice.UNGROUPED_CONVOLUTION, x=image, groups=2, filters=4, size=3)["x"]
    split = tf.keras.Model(image, output)
    grouped = tf.keras.Model(image, tf.keras.layers.Conv2D(4, 3, groups=2)(image))
    assert (split.output_shape, split.count_params()) == (grouped.output_shape, grouped.count_params())


def test_no_format_names_the_folder_in_a_snippet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edit = Suggestion("edit it", f"# in place of {tmp_path}/train.py:3\nx = 1")
    report = Report("metal", (Finding("cpu-fallback", "slow", suggestions=(edit,)),), advice=(edit,))
    assert "# in place of train.py:3" in report.to_text()
    assert [name for name in formats.NAMES if tmp_path.name in formats.render(report, name)] == []
