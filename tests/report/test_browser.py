"""The HTML, as Chromium shows it."""

import re
from dataclasses import replace

import pytest
from markupsafe import Markup

from placement_audit import Finding
from placement_audit.report import html
from tests.report import samples

ELEMENTS = "[...document.querySelectorAll('*')].map(e => e.tagName + e.getAttributeNames())"


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize(
    "report",
    [
        samples.clean(),
        samples.falls_back(),
        samples.conflict(),
        samples.with_findings(Finding("unknown-op", "a custom op", layers=("dense",))),
    ],
    ids=lambda report: report.verdict,
)
def test_every_verdict_is_legible_in_both_themes(browser, report, theme):
    browser.show(report.to_html(), theme)
    is_white = browser.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
    assert is_white == (theme == "light")
    assert report.verdict in browser.texts(".pa-badge")[0]
    ratio, text = browser.worst_contrast()
    assert ratio >= 4.5, text


def test_the_notebooks_theme_wins_over_the_systems(browser):
    host = '<meta charset="utf-8"><body style="background: #111; --jp-content-font-color1: #fff">'
    browser.show(host + samples.conflict()._repr_html_(), "light")
    assert browser.worst_contrast()[0] >= 4.5


def test_the_drawing_says_in_words_what_it_shows_in_colour(browser):
    browser.show(samples.falls_back().to_html())
    assert browser.evaluate("document.querySelector('svg').getBoundingClientRect().height") > 100
    assert browser.texts(".pa-box .pa-device") == ["GPU", "GPU + CPU", "GPU"]
    assert browser.texts(".pa-box .pa-status") == ["▲ falls-back"]
    assert browser.texts(".pa-side text") == ["33 kB", "Elu", "1 op falling back"]


def test_a_conflict_shows_its_group_from_variable_to_culprit(browser):
    browser.show(samples.conflict().to_html())
    assert browser.texts(".pa-chain code") == ["embedding/embeddings", "✕ ResourceSparseApplyAdagradV2"]
    assert "not at fault: ResourceGather" in browser.texts(".pa-group")[0]


def test_a_finding_and_a_suggestion_stand_on_their_own(browser):
    finding = samples.conflict().findings[0]
    browser.show(html.page("cells", Markup(finding._repr_html_() + samples.CURE._repr_html_())))
    assert browser.texts(".pa-chain code") == ["embedding/embeddings", "✕ ResourceSparseApplyAdagradV2"]
    assert browser.texts("pre")[-1] == samples.CURE.snippet


@pytest.mark.parametrize("name", ["<img src=x>", "[red]", '"><img src=x>', "</title></style></svg><b>", "{{ 1 + 1 }}"])
def test_a_name_stays_text(browser, name):
    browser.show(samples.named("plain").to_html())
    elements = browser.evaluate(ELEMENTS)
    browser.show(samples.named(name).to_html())
    assert browser.evaluate(ELEMENTS) == elements
    assert browser.texts("td code") == browser.texts(".pa-box .pa-name") == [name]


@pytest.mark.parametrize("name", ["a_very_long_name_" * 20, "层" * 60, "MultiHeadAttentionWithRelativePositionBias"])
def test_long_names_stay_in_their_boxes_even_on_a_phone(browser, name):
    browser.show(samples.named(name).to_html(), width=400)
    assert browser.collisions() == []
    assert browser.evaluate("document.documentElement.scrollWidth") <= 400


def test_the_table_of_layers_shows_its_last_column_without_scrolling(browser):
    report = samples.chain_of_layers(["dense", "pool"], ["pool"], kind="GlobalAveragePooling1D")
    ops = [op._replace(seconds=4e-4) for op in report.op_records]
    browser.show(replace(report, op_records=ops, findings=(*report.findings, samples.LOST_RELU)).to_html())
    assert browser.evaluate("[...document.querySelectorAll('.pa-scroll')].every(e => e.scrollWidth <= e.clientWidth)")


def test_nothing_runs_and_nothing_is_fetched(browser):
    browser.show('<meta charset="utf-8">' + samples.conflict()._repr_html_())
    assert not re.search(r"script|src|href|\bon\w+", " ".join(browser.evaluate(ELEMENTS)), re.IGNORECASE)
    assert not re.search(r"url\(|@import", browser.texts("style")[0])


def test_an_untrusted_notebook_still_reads_well(browser):
    """Jupyter drops style sheets and SVG's tags from untrusted output, and keeps the text between those tags."""
    fragment = re.sub(r"<style>.*?</style>", "", samples.conflict()._repr_html_())
    browser.show('<meta charset="utf-8">' + re.sub(r"</?(svg|g|path|rect|text|title)\b[^>]*>", "", fragment))
    lines = browser.visible_text().splitlines()
    assert lines[0].startswith("✕ fails train step")
    assert "embedding/embeddings variable, pinned to the GPU" in lines
    assert "head\tDense\t–\t✓ clean\t1\t–\t–\t–\t–" in lines
    assert "Off the GPU" not in browser.visible_text()
