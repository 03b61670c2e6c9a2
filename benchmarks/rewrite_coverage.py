"""Count the models that `enable_rewrites()` makes clean, and the ops that it leaves on the CPU. Nothing is run.

Run it in the environment of the `slow` session, once for each Keras: python -m benchmarks.rewrite_coverage [NAME ...]
"""

from __future__ import annotations

import sys
from collections import Counter

from placement_audit import AuditError, Report, audit
from tests.requirements import keras_major
from tests.standin import Case, breadth, zoo


def groups() -> dict[str, list[Case]]:
    real = breadth.cases(keras_major())
    tables = {
        "`keras.applications`": breadth.APPLICATIONS | breadth.KERAS_2_APPLICATIONS,
        "KerasHub": breadth.KERAS_HUB,
        "Hugging Face": breadth.HUGGING_FACE,
    }
    named = {name: [case for case in real if str(case) in table] for name, table in tables.items()}
    return {**named, "The zoo": zoo.cases(keras_major())}


def is_clean(report: Report) -> bool:
    return report.verdict == "clean" and not report.wrong_numbers


def audits(case: Case) -> tuple[Report, Report]:
    """Without the line, and with it."""
    with case.built() as (subject, inputs):
        return audit(subject, *inputs, target="metal"), audit(subject, *inputs, target="metal", rewrite=True)


def main(names: list[str]) -> None:
    rows, left = [], Counter[str]()
    for group, cases in groups().items():
        outcomes = []
        for case in (case for case in cases if not names or str(case) in names):
            try:
                plain, rewritten = audits(case)
            except AuditError as error:  # Keras itself refuses the model on a Mac
                print(f"{case}: not counted: {error}", flush=True)
                continue
            outcomes.append((is_clean(plain), is_clean(rewritten)))
            problems = [finding for finding in rewritten.findings if finding.severity != "note"]
            left.update({op for finding in problems for op in finding.op_types})
            for finding in problems:
                print(f"{case}: {rewritten.verdict}: {finding.message}", *finding.notes, sep="\n    ", flush=True)
        if outcomes:
            rows.append((group, keras_major(), len(outcomes), *map(sum, zip(*outcomes, strict=True))))
    print("\n| Models | Keras | Number | Clean without the line | Clean with it |\n|---|---|---|---|---|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|")
    print("\nOps that are left, with the number of models:", ", ".join(f"{op} {n}" for op, n in left.most_common()))


if __name__ == "__main__":
    main(sys.argv[1:])
