"""Our model of the plugin's pass against the plugin's own code, run in an emulator. This downloads its wheels."""

import dataclasses

import pytest
from click.testing import CliRunner

from placement_audit import AuditError, Target
from placement_audit.predict import grappler
from placement_audit.predict.metal_plugin import find_fusions, find_updates, orphaned_updates
from placement_audit.predict.step_graph import place_step
from tests.conftest import keras_major
from tests.defects import optimizer_cases, random_networks
from tests.defects.grappler_graphs import graphs_of
from tests.standin import Case, StandIn, building, zoo
from tools.kernel_tables import plugin, wheels
from tools.plugin_probes.__main__ import main
from tools.plugin_probes.remapper import CONTRACTIONS, OPTIMIZERS, GraphNode, Remapper

pytestmark = pytest.mark.slow

TRAINING = zoo.cases(keras_major())
CASES = [
    *TRAINING,
    *(dataclasses.replace(case, step="predict") for case in TRAINING[::6]),
    *(Case(f"{optimizer_cases.__name__}:{name}") for name in optimizer_cases.NAMES),
]
RANDOM = [
    Case(f"{random_networks.__name__}:network:{seed}", ("train", "train", "test", "predict")[seed % 4])
    for seed in range(160)
]
UPDATES = {
    "AdamUnfused": "ResourceApplyAdam",
    "AdamAMSgradUnfused": "ResourceApplyAdamWithAmsgrad",
    "RMSprop": "ResourceApplyRMSProp",
}


def test_the_records_agree_with_every_release_that_was_read():
    result = CliRunner().invoke(main, ["--cache", str(building.cache_folder())])
    assert result.exit_code == 0, result.output


def plugins_answer(library, remapper, graphs):
    """The last node of each contraction's pattern, the fused optimizer ops, and whether the pass aborts."""
    contractions, updates, aborts = set(), set(), False
    for graph in graphs:
        nodes = [GraphNode(*node) for node in graph]
        matches = remapper.matches(nodes)
        # A BiasAdd matches by itself too, where the plugin would have fused it with its activation first.
        absorbed = {node.inputs[0] for node in nodes if matches.get(node.name) == CONTRACTIONS[0]}
        contractions |= {name for name, kind in matches.items() if kind in CONTRACTIONS} - absorbed
        updates |= {UPDATES[kind] for kind in matches.values() if kind in UPDATES}
        if graph is graphs[-1] and set(matches.values()) & set(OPTIMIZERS):
            aborts = bool(Remapper(library).remap(nodes).dangling)
    return contractions, updates, aborts


def our_answer(case, target):
    from placement_audit.tracing import trace

    with case.built() as (subject, inputs):
        traced = trace(subject, inputs, target=target, step=None if case.step == "train" else case.step)
    graph = grappler.optimize(place_step(traced, target))
    updates = list(find_updates(graph))
    contractions = {}
    for nodes, certain in find_fusions(graph):
        # Where the activation may not fuse, the bias may end the pattern.
        contractions |= {node.name: certain for node in (nodes[-1:] if certain else nodes[1:])}
    return contractions, {update.op for update in updates}, bool(orphaned_updates(updates))


@pytest.mark.tensorflow
@pytest.mark.standin
@pytest.mark.parametrize("cases", [CASES, RANDOM], ids=["zoo", "random"])
def test_the_same_patterns_are_fused(cases):
    target = Target.resolve(StandIn().snapshot())
    library = plugin.library_in(wheels.download(wheels.plugin(target.plugin), building.cache_folder()))
    remapper, differences, steps, fused, possible = Remapper(library), {}, 0, 0, 0
    for case, graphs in graphs_of(cases).items():
        if not graphs:  # it fails before Grappler
            continue
        try:
            ours, *our_rest = our_answer(case, target)
        except AuditError:  # Keras refuses to compile it
            continue
        theirs, *their_rest = plugins_answer(library, remapper, graphs)
        certain = {name for name in ours if ours[name]}
        if not (certain <= theirs <= ours.keys() and our_rest == their_rest):
            differences[str(case)] = sorted(certain - theirs), sorted(theirs - ours.keys()), our_rest, their_rest
        steps, fused, possible = steps + 1, fused + len(theirs), possible + len(ours) - len(certain)
    print(f"{steps - len(differences)} of {steps} steps agree, with {fused} fusions; we say 'may' of {possible}")
    assert steps > len(cases) / 2
    assert not differences, "\n".join(f"{name}: {difference}" for name, difference in differences.items())
