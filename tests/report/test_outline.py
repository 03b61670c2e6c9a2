"""What the drawing folds, and what it connects."""

import dataclasses

from placement_audit import Finding, Report
from placement_audit.graph.trace import LayerInfo
from placement_audit.report import summary
from placement_audit.report.html import layout
from placement_audit.report.html.layout import outline
from placement_audit.report.model import Edge, PlacedOp
from tests.report import samples


def outlined(report):
    blocks, links = outline(report, summary.layer_rows(report))
    return [(block.name, block.status) for block in blocks], links


def test_clean_layers_fold_by_stage_around_one_that_falls_back():
    names = [f"stage{stage}_conv{number}" for stage in (1, 2, 3) for number in range(10)]
    blocks, links = outlined(samples.chain_of_layers(["stem", *names, "head"], ["stage2_conv4"]))
    assert [name for name, _ in blocks] == [
        "stem",
        "stage1_*",
        "stage2_*",
        "stage2_conv4",
        "stage2_*",
        "stage3_*",
        "head",
    ]
    assert [name for name, status in blocks if status != "clean"] == ["stage2_conv4"]
    assert links == {(number, number + 1) for number in range(6)}


def test_a_fold_does_not_hide_the_findings_inside_it():
    names = [f"dense_{number}" for number in range(100)]
    report = samples.chain_of_layers(names, names)
    [fold] = [box for box in layout.Drawing(report, summary.layer_rows(report)).blocks if box.folded]
    assert (fold.status, fold.caption, fold.side.crossing) == ("falls-back", "96 layers, 96 with findings", "3.1 MB")


def test_a_skip_connection_is_followed_through_ops_in_no_layer_but_a_gradient_is_not():
    ops = [PlacedOp(name, "Op", "GPU", layer=None if name == "add" else name) for name in ("a", "b", "add", "c")]
    ops.append(PlacedOp("grad", "Op", "GPU", layer="a", phase="backward"))
    edges = [Edge(*pair.split()) for pair in ("a b", "a add", "b add", "add c", "c grad")]
    assert outlined(Report("metal", op_records=ops, edge_records=edges))[1] == {(0, 1), (0, 2), (1, 2)}


def test_a_containers_own_ops_become_connections():
    layers = [LayerInfo("block", "Block"), *(LayerInfo(name, "Dense", parent="block") for name in "abc")]
    ops = [PlacedOp(name, "Op", "GPU", layer=name) for name in ("a", "b", "block", "c")]
    edges = [Edge(*pair.split()) for pair in ("a b", "a block", "b block", "block c")]
    blocks, links = outlined(Report("metal", op_records=ops, edge_records=edges, layer_records=layers))
    assert ([name for name, _ in blocks], links) == (["a", "b", "c"], {(0, 1), (0, 2), (1, 2)})


def test_a_fallback_in_no_layer_is_drawn_too():
    report = samples.clean()
    loss = PlacedOp("loss/Softplus", "Softplus", "CPU", role="fallback", phase="loss")
    blocks, _ = outlined(dataclasses.replace(report, op_records=(*report.op_records, loss)))
    assert blocks[2:] == [("loss", "falls-back")]


def test_a_log_gets_no_drawing_of_what_it_does_not_tell():
    finding = Finding("colocation-conflict", "cannot run", ("Unique",), layers=("embeddings",))
    page = Report("metal", (finding,), basis="log", op_records=[PlacedOp("unique", "Unique", "GPU")]).to_html()
    assert "cannot run" in page
    assert not any(part in page for part in ("<svg", "<table", "Colocation group"))


def test_the_view_of_a_huge_model_stays_small():
    names = [f"dense_{number}" for number in range(3000)]
    findings = [
        Finding("cpu-fallback", "slow", ("Elu",), layers=(name,), suggestions=(samples.CURE,)) for name in names
    ]
    assert len(dataclasses.replace(samples.chain_of_layers(names, names), findings=findings).to_html()) < 300_000
