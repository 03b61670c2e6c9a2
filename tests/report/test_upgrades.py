import pytest

from placement_audit.report import upgrades
from placement_audit.targets import resolve
from placement_audit.troubleshoot.installing import MacSetup

FLOAT = {"T": "float32"}


@pytest.mark.parametrize(
    ("needs", "current", "title"),
    [
        ([("Erf", FLOAT)], "metal-0.1.1", "upgrade tensorflow-metal to 0.2.0 or later"),
        ([("Erf", FLOAT), ("CudnnRNN", {"T": "float16"})], "metal-0.1.1", "upgrade tensorflow-metal to 1.1.0 or later"),
        ([("Expm1", FLOAT)], "metal-0.4.0", None),
        ([("Erf", FLOAT), ("Expm1", FLOAT)], "metal-0.1.1", None),
        ([("Erf", {"T": "float64"})], "metal-0.1.1", None),
        ([("Sub", FLOAT)], "metal-0.4.0", None),
        ([("Erf", FLOAT)], "cuda", None),
    ],
)
def test_an_upgrade_is_offered_only_where_it_brings_every_kernel(needs, current, title):
    assert [each.title.partition(",")[0] for each in upgrades.upgrade(needs, resolve(current))] == [title] * bool(title)


def test_an_upgrade_must_install_on_the_machine():
    needs = [("CudnnRNN", {"T": "float16"})]
    assert upgrades.upgrade(needs, None, MacSetup(python="3.9").working_pairs())
    assert not upgrades.upgrade(needs, None, MacSetup(python="3.8").working_pairs())
