"""A fault in making advice costs the advice alone, and is not hidden."""

import logging

import pytest

from placement_audit import audit
from tests.audit.models import X, layers, regressor

pytestmark = [pytest.mark.tensorflow, pytest.mark.once]


def test_a_proposer_that_fails_is_logged_and_listed_as_unchecked(monkeypatch, caplog):
    model = regressor(X, layers.Dense(64, "elu"))
    monkeypatch.setattr("placement_audit.fixes.plan._PROPOSERS", {"broken": lambda case: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        audit(model, target="metal")
    monkeypatch.delenv("PLACEMENT_AUDIT_RAISE")
    with caplog.at_level(logging.INFO, "placement_audit"):
        report = audit(model, target="metal")
    assert report.verdict == "falls-back"
    assert sum("ZeroDivisionError" in line for line in report.unchecked) == 1
    assert [record.exc_info[0] for record in caplog.records if record.name == "placement_audit"] == [ZeroDivisionError]
