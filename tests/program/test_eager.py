"""Eager code is audited under `check`, and the advice for it works when pasted."""

import re
import textwrap
from pathlib import Path

import pytest

from tests.program.helpers import fallback_ops, own_notes, place_of, program
from tests.standin import StandIn, ThisMachine

pytestmark = pytest.mark.tensorflow

_BLOCK = re.compile(r"^# (before|after|in place of) \S+?:(\d+)(?:-(\d+))?\n", re.MULTILINE)


def pasted(source, snippet):
    """Follow the comments of a snippet, as a reader would. One that has none goes at the top."""
    _, *parts = _BLOCK.split(snippet)
    if not parts:
        return f"{snippet}\n{source}"
    lines, blocks = source.splitlines(), [parts[start : start + 4] for start in range(0, len(parts), 4)]
    for relation, first, last, code in sorted(blocks, key=lambda block: int(block[1]))[::-1]:
        start = int(first) - (relation != "after")
        end = int(last or first) if relation == "in place of" else start
        indentation = re.match(" *", lines[int(first) - 1])[0]
        lines[start:end] = textwrap.indent(code.rstrip(), indentation).splitlines()
    return "\n".join(lines) + "\n"


def advice_in(report):
    return [each for each in report.suggestions if each.id == "tf-function"]


def test_a_tape_and_calls_before_training_and_on_the_last_line_are_audited(check):
    source = program("""
        model = build("elu")
        model(x)  # first
        with tf.GradientTape() as tape:  # tape
            loss = tf.reduce_sum(model(tf.ones((2, 4))))
        tape.gradient(loss, model.trainable_variables)
        build("selu")(x)  # last
    """)
    report = check(source).report
    assert [step.source.rpartition("/")[2] for step in report.steps] == [
        place_of(f"# {name}", source) for name in ("first", "tape", "last")
    ]
    assert (report.judged, fallback_ops(report)) == (True, {"Elu", "EluGrad", "Selu"})
    assert all(finding.suggestions[0].id == "tf-function" for finding in report.fallbacks)
    assert "enable-rewrites" not in [each.id for each in report.suggestions]


# Eagerly the ReLU is right, so the advice must bring the line along.
LOOPS = {
    "statements": """
        model, optimizer, losses = build("relu"), keras.optimizers.SGD(), []
        for batch, labels in tf.data.Dataset.from_tensor_slices((x, y)).batch(4):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(batch, training=True) - labels))
            gradients = tape.gradient(loss, model.trainable_variables)
            optimizer.apply_gradients(zip(gradients, model.trainable_variables))
            losses.append(float(loss))
    """,
    "function": """
        model, optimizer = build("relu"), keras.optimizers.SGD()
        def error(batch, labels):
            return keras.losses.MeanSquaredError()(labels, model(batch))
        def step(batch, labels):
            with tf.GradientTape() as tape:
                loss = error(batch, labels)
            optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))
            return loss
        for _ in range(3):
            print(float(step(x, y)))
    """,
    "run_eagerly": """
        model = build("relu")
        model.compile("sgd", "mse", run_eagerly=True)
        model.fit(x, y)
    """,
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", LOOPS)
def test_the_pasted_advice_leaves_a_clean_graph_step(check, name):
    source = program(LOOPS[name])
    (advice,) = advice_in(check(source).report)
    before, after = re.search(r"estimated to take ([\d.]+ \S+) in place of ([\d.]+ \w+)", advice.detail).groups()
    assert before != after
    report = check(pasted(source, advice.snippet)).report
    assert (report.verdict, advice_in(report)) == ("clean", []), str(report)
    assert not [step for step in report.steps if "eager" in step.name]


@pytest.mark.once
@pytest.mark.parametrize(
    "term",
    ["np.random.rand()", "rate", "schedule.rate", "counted()", "float(tf.reduce_sum(y))"],
    ids=["random", "loop variable", "attribute", "side effect", "value"],
)
def test_python_that_must_run_each_turn_is_never_moved_into_the_function(check, term):
    source = program(f"""
        import types
        model, schedule, calls = build(), types.SimpleNamespace(rate=1.0), []
        def counted():
            calls.append(1)
            return 1.0
        for rate in (1.0, 0.5):
            schedule.rate *= 0.9
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(x)) * {term}
            tape.gradient(loss, model.trainable_variables)
    """)
    (advice,) = advice_in(check(source).report)
    assert "model.call = tf.function(model.call" in advice.snippet and "GradientTape" not in advice.snippet


@pytest.mark.once
def test_a_line_that_is_commented_out_at_the_margin_moves_with_the_step(check):
    source = program(LOOPS["statements"]).replace("    gradients = ", "# print(loss)\n    gradients = ")
    (advice,) = advice_in(check(source).report)
    assert "def train_step(" in advice.snippet and compile(pasted(source, advice.snippet), "pasted", "exec")


@pytest.mark.once
def test_the_fallbacks_on_a_loops_lines_are_one_finding(check):
    source = program("""
        model = build()
        for _ in range(9):  # loop
            with tf.GradientTape() as tape:
                a = tf.nn.elu(model(x))
                b = tf.nn.softsign(a)
                c = tf.nn.selu(b) * tf.cast(tf.random.categorical(b, 1), "float32")
            tape.gradient(c, model.trainable_variables)
    """)
    (finding,) = check(source).report.fallbacks
    assert {"Elu", "Softsign", "Selu"} <= set(finding.op_types)
    assert finding.source.endswith(place_of("# loop", source))


@pytest.mark.thorough
def test_a_relu_is_lost_in_a_function_under_the_tape_and_not_outside_it(check):
    source = program("""
        model = build("relu")
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum({}(x))
        tape.gradient(loss, model.trainable_variables)
    """)
    verdicts = [check(source.format(called)).report.verdict for called in ("model", "tf.function(lambda b: model(b))")]
    assert verdicts == ["clean", "wrong-numbers"]


@pytest.mark.thorough
def test_saving_a_model_that_needs_the_line_is_named_with_the_way_to_ship_it(check):
    source = program("""
        import placement_audit
        placement_audit.enable_rewrites()
        model = build("relu")
        model.fit(x, y)
        model.save("plain.keras")  # saved
        model.export("exported")  # exported
        model.save_weights("only.weights.h5")
        build("tanh").save("right.keras")
        placement_audit.fix(model, save_as="shipped.keras")
    """)
    report = check(source).report
    found = [finding for finding in report.findings if finding.code == "known-defect"]
    assert [each.source.rpartition("/")[2] for each in found] == [
        place_of(f"# {x}", source) for x in ("saved", "exported")
    ]
    assert 'fix(model, save_as="plain.keras")' in found[0].suggestions[0].snippet
    assert report.verdict == "clean", own_notes(report)


PROJECTS = sorted(Path(__file__).with_name("projects").glob("*.py"))


RUN_EACH = """
import runpy, sys
from placement_audit.transforms import gate
for path in sys.argv[1:]:
    runpy.run_path(path, run_name="__main__")
    for handle in gate.handles():
        handle.disable()
"""


@pytest.mark.standin
@pytest.mark.thorough
def test_projects_are_checked_to_their_end_and_with_the_advice_give_the_cpus_results(check, tmp_path):
    def results(machine, paths):
        ran = machine.python("-c", RUN_EACH, *paths, cwd=tmp_path)
        assert ran.returncode == 0, ran.stderr[-3000:]
        return [float(value) for value in re.findall(r"^result (.*)", ran.stdout, re.MULTILINE)]

    for path in PROJECTS:
        report = check(path.read_text()).report
        assert report.judged, own_notes(report)
        assert sum("TensorList" in finding.message for finding in report.findings) == ("graph" in path.stem)
        advice = next(each for each in report.suggestions if each.id in ("tf-function", "enable-rewrites"))
        (tmp_path / path.name).write_text(pasted(path.read_text(), advice.snippet))
        after = check(None, subject=path.name).report
        assert after.judged and after.verdict in ("clean", "falls-back"), own_notes(after)
        assert advice.snippet not in [each.snippet for each in after.suggestions]
    expected = results(ThisMachine(), PROJECTS)
    assert len(expected) == len(PROJECTS)
    assert results(StandIn(plugin_faults=True), [path.name for path in PROJECTS]) == pytest.approx(expected, rel=1e-4)
