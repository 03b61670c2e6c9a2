"""`check` audits every distinct step of a program, and trains none."""

import json
import re
from pathlib import Path

import pytest

from tests.audit.models import ELU_OPS
from tests.program.helpers import PRELUDE, fallback_ops, own_notes, place_of, program, write_notebook

pytestmark = pytest.mark.tensorflow


def test_each_step_is_audited_and_one_cause_is_one_finding(check):
    source = program("""
        model = build("elu", metrics=["mae"])
        before = model.get_weights()
        save = keras.callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True)
        history = model.fit(x, y, epochs=100_000, validation_split=0.5, callbacks=[save])  # fit
        assert {name: len(values) for name, values in history.history.items()} == dict.fromkeys(
            ["loss", "mae", "val_loss", "val_mae"], 100_000
        )
        model.load_weights("best.weights.h5")
        loss, error = model.evaluate(x, y)
        assert model.predict(np.ones((70, 4))).shape == (70, 1)  # predict
        step = tf.function(lambda batch: tf.nn.softsign(model(batch)))
        step(x)  # function
        optimizer = keras.optimizers.SGD(1.0)
        while True:
            with tf.GradientTape() as tape:  # tape
                loss = tf.reduce_sum(model(x))
            optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))
        assert all((old == new).all() for old, new in zip(before, model.get_weights()))
    """)
    report = check(source).report
    assert "ended early" not in own_notes(report)
    assert [step.source.rpartition("/")[2] for step in report.steps] == [
        place_of(f"# {name}", source) for name in ("fit", "fit", "predict", "function", "tape")
    ]
    by_ops = {finding.op_types: finding.steps for finding in report.fallbacks}
    names = tuple(step.name for step in report.steps)
    assert by_ops == {ELU_OPS: names, ("Softsign",): names[3:4]}


@pytest.mark.thorough
def test_a_model_that_is_built_again_is_traced_again_only_if_it_differs(check):
    source = program("""
        class Scaled(keras.layers.Layer):
            def __init__(self, kind):
                super().__init__(name=kind)
                self._kind = kind
            def call(self, batch):
                return getattr(tf.nn, self._kind)(batch) * extra(batch)
        class Model(keras.Sequential):
            def train_step(self, data):
                print("traced")
                return super().train_step(data)
        for kind, extra in [("tanh", tf.abs)] * 4 + [("elu", tf.abs), ("tanh", tf.nn.softplus)]:
            model = Model([keras.Input([4]), keras.layers.Dense(8), Scaled(kind), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            model.fit(x, y)
            print("fold")
    """)
    result = check(source, "-v")
    assert ["traced" in part for part in result.stderr.split("fold")[:6]] == [True, False, False, False, True, True]
    assert len(result.report.steps) == 3
    assert {"Elu", "Softplus"} <= fallback_ops(result.report)


@pytest.mark.once
class TestLoops:
    def test_a_call_that_never_ran_is_named(self, check):
        source = program("""
            import itertools
            model = build()
            def evaluate():
                model.evaluate(x, y)
            for step in itertools.count(1):
                model.train_on_batch(x, y)
                if step % 1000 == 0:
                    evaluate()  # late
            print("went on after", step)
        """)
        result = check(source, "-v")
        assert (result.returncode, result.report.verdict) == (1, "unknown")
        assert f"call at {place_of('# late', source)} never ran" in own_notes(result.report)
        assert "went on after" in result.stderr

    def test_a_call_that_never_ran_is_named_whatever_it_is_called(self, check):
        source = program("""
            import functools
            model = build()
            class Trainer:
                def eval(self): model.evaluate(x, y)
                def __call__(self): model.predict(x)
            def help(): model.evaluate(x, y)
            def validate(data): model.evaluate(data, y)
            def sample(data): model.predict(data)
            trainer, short, bound, alias = Trainer(), lambda: model.evaluate(x, y), model.predict, validate
            partial, log = functools.partial(sample, x), lambda: print(x)
            for step in range(1, 10**6):
                model.train_on_batch(x, y)
                if step % 1000 == 0:
                    trainer.eval()  # late
                    trainer()  # late
                    help()  # late
                    short()  # late
                    bound(x)  # late
                    alias(x)  # late
                    partial()  # late
                    log(), max(1, 2)
        """)
        late = [str(number) for number, line in enumerate(source.splitlines(), 1) if "# late" in line]
        assert re.findall(r"train.py:(\d+) never ran", own_notes(check(source).report)) == late

    def test_a_loop_is_left_in_a_worker_that_was_sent_its_bytecode(self, check):
        """joblib sends the script's functions so."""
        source = program("""
            import marshal, multiprocessing
            def train():
                import tensorflow as tf
                step = tf.function(tf.nn.elu)
                while True:
                    step(tf.ones((8, 8)))
            if __name__ == "__main__":
                call = f"import marshal; exec(marshal.loads({marshal.dumps(train.__code__)}), dict())"
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    pool.apply(exec, (call, {}))
        """)
        report = check(source).report
        assert (fallback_ops(report), report.judged) == ({"Elu"}, True), own_notes(report)

    def test_steps_that_come_after_a_while_are_reached(self, check):
        source = program("""
            model, other, losses = build(), build("elu"), []
            for epoch in range(20):
                for step in range(10**9):
                    loss = model.train_on_batch(x, y)
                losses.append(loss)
            assert len(losses) == 20
            while model.test_on_batch(x, y) > 0:
                losses.append(0)
                if len(losses) == 100:
                    other.predict(x)
        """)
        report = check(source).report
        assert (fallback_ops(report), len(report.steps), "never ran" in own_notes(report)) == ({"Elu"}, 3, False)

    def test_a_callback_that_waits_for_a_skipped_epoch_is_named(self, check):
        source = program("""
            class Sampler(keras.callbacks.Callback):
                def on_epoch_end(self, epoch, logs):
                    if epoch == 500:
                        self.model.predict(x)  # late
            def sample(epoch):
                if epoch == 500:
                    model.predict(x)  # through a lambda
            model, plain = build(), keras.callbacks.LambdaCallback
            waits = plain(on_epoch_begin=lambda epoch, logs: sample(epoch))
            always = plain(on_epoch_begin=lambda epoch, logs: model(x))
            model.fit(x, y, epochs=1000, callbacks=[Sampler(), waits, always])
        """)
        report = check(source).report
        named = re.findall(r"(train.py:\d+) never ran", own_notes(report))
        assert (report.verdict, named) == ("unknown", [place_of("# late", source), place_of("# through", source)])


@pytest.mark.once
@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("assert 1 > 2, 'too low'", "raised AssertionError at {place}: too low. It was not trained"),
        ("import os; os._exit(3)", "at {place} the program exited with status 3"),
        ("import os; os.abort()", "at {place} the program was killed by SIGABRT"),
    ],
)
def test_a_program_that_breaks_off_gets_its_report_so_far_and_its_output(check, ending, said):
    source = program(f"build().fit(x, y); print('last words', flush=True)\n{ending}")
    result = check(source)
    assert (result.returncode, result.report.verdict, len(result.report.steps)) == (1, "unknown", 1)
    assert said.format(place=place_of(ending, source)) in own_notes(result.report)
    assert "last words" in result.stderr


@pytest.mark.once
@pytest.mark.needs("matplotlib")
def test_nothing_waits_for_the_user_and_a_good_run_is_silent(check):
    result = check(
        program("""
        import matplotlib
        matplotlib.use("TkAgg")
        import matplotlib.pyplot as plt
        model = build()
        losses = [model.train_on_batch(x, y) for _ in range(5000)]
        plt.plot(range(5000), losses)
        plt.show()
        print(input("Press enter"))
    """)
    )
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.once
def test_step_narrows_the_audit_or_derives_the_step(check):
    source = program("build('elu').fit(x, y); build('selu').predict(x)")
    for step, ops in [("train", {"Elu", "EluGrad"}), ("predict", {"Selu"}), ("test", {"Elu"})]:
        report = check(source, "--step", step).report
        assert (fallback_ops(report), [each.name.split()[0] for each in report.steps]) == (ops, [step])


@pytest.mark.once
def test_rewrites_count_however_they_are_asked_for(check):
    fit = "build('elu').fit(x, y)"
    enabled = f"import placement_audit; placement_audit.enable_rewrites(); {fit}"
    assert [check(program(fit), "--rewrite").report.verdict, check(program(enabled)).report.verdict] == ["clean"] * 2


@pytest.mark.once
def test_a_gpu_scope_is_harmless_until_soft_placement_is_off(check):
    scoped = "with tf.device('/GPU:0'):\n    build().fit(x, y)"
    assert check(program(scoped)).report.verdict == "clean"
    report = check(program(f"tf.config.set_soft_device_placement(False)\n{scoped}")).report
    assert (report.verdict, report.findings[0].code) == ("fails", "missing-kernel")
    assert "RangeDataset" in report.findings[0].op_types
    after_another = "tf.config.set_soft_device_placement(False)\ntf.function(tf.tanh)(x)\n"
    assert check(program(after_another + scoped), "--step", "train").report.verdict == "fails"


@pytest.mark.once
def test_the_last_eager_step_of_a_pools_worker_counts(check):
    source = program("""
        import multiprocessing, time
        def work(ready):
            build("elu")(x)
            ready.set()
            time.sleep(600)
        if __name__ == "__main__":
            context = multiprocessing.get_context("fork")
            ready = context.Event()
            worker = context.Process(target=work, args=[ready])
            worker.start(), ready.wait()
            worker.terminate(), worker.join()  # as the end of `with Pool()` does
            build().fit(x, y)
    """)
    assert fallback_ops(check(source).report) == {"Elu"}


@pytest.mark.once
def test_a_fault_in_an_audit_is_not_left_for_the_program_to_swallow(check):
    source = program("""
        from placement_audit.predict import pipeline
        build().fit(x, y)
        pipeline.analyze = None
        try: build("elu").fit(x, y)
        except TypeError: pass
    """)
    assert check(source).report.verdict == "unknown"


def test_a_device_scope_may_be_kept_and_entered_by_hand(check):
    source = program("""
        cpu, model = tf.device("CPU"), build()
        for _ in range(2):
            with cpu:
                tf.nn.softsign(model(x))
        tf.device("CPU").__enter__()
        tf.nn.selu(model(x))
    """)
    report = check(source).report
    assert (report.judged, fallback_ops(report)) == (True, set()), own_notes(report)


@pytest.mark.once
def test_calls_that_differ_only_in_which_argument_is_given_are_two_steps(check):
    source = program("""
        @tf.function
        def step(batch, smooth=False, double=False):
            return tf.nn.elu(batch) if smooth else batch * 2
        step(x, double=True), step(x, smooth=True)
    """)
    assert fallback_ops(check(source).report) == {"Elu"}


@pytest.mark.once
def test_a_program_of_loose_ops_is_audited_or_said_not_to_be(check):
    source = "import tensorflow as tf\nx = tf.ones((8, 8))\nfor _ in range({}): x = tf.tanh(x)\ntf.nn.elu(x)\n"
    assert fallback_ops(check(source.format(1) + "raise SystemExit(0)").report) == {"Elu"}
    assert check(source.format(3000)).report.verdict == "unknown"


@pytest.mark.thorough
@pytest.mark.keras2
def test_a_defect_that_needs_two_steps_is_found(check):
    source = program(
        """
        for layers in ([], [keras.layers.Dense(3), keras.layers.BatchNormalization()]):
            model = keras.Sequential([keras.Input([4]), *layers, keras.layers.Dense(1)])
            model.compile(keras.optimizers.Adam(), "mse")
            model.fit(x, y)
    """
    )
    report = check(source).report
    (finding,) = (each for each in report.findings if each.cause and "second-adam-graph" in each.cause.details)
    assert finding.steps == (report.steps[1].name,) and "model.compile(" in finding.source_line


@pytest.mark.once
def test_a_program_whose_line_comes_too_late_is_told_to_move_it(check):
    source = program(
        """
        import placement_audit
        tf.function(lambda x: tf.nn.relu(tf.nn.bias_add(x @ x, x[0])) * 2)(tf.ones((4, 4)))
        placement_audit.enable_rewrites()
    """
    )
    report = check(source).report
    assert report.suggestions[0].title.startswith("move your `enable_rewrites()`") and "add one line" not in str(report)


@pytest.mark.once
def test_a_baseline_of_the_first_fit_still_accepts_it_when_another_step_is_worse(check, tmp_path):
    accepted = [{"code": "cpu-fallback", "op": op, "layer": "dense", "times": 1} for op in ("Elu", "EluGrad")]
    section = {"tool": "check", "name": "train.py", "subject": 'train step of "sequential"', "target": "metal-1.2.0"}
    document = {"format": "placement-audit-baseline", "version": 1, "audits": [{**section, "accepted": accepted}]}
    (tmp_path / "baseline.json").write_text(json.dumps(document))
    source = program("model = build('elu'); model.predict(x); model.fit(x, y, validation_split=0.5)\n")
    assert check(source, "--baseline", "baseline.json").returncode == 0
    report = check(source + "tf.function(lambda b: tf.exp(model(b)) - 1.0)(x)", "--baseline", "baseline.json").report
    assert {each.code: each.accepted for each in report.findings if each.severity != "note"} == {
        "missing-kernel": None,
        "cpu-fallback": "baseline",
    }


@pytest.mark.once
def test_a_notebook_runs_cell_by_cell(check, tmp_path):
    (tmp_path / "work").mkdir()
    cells = [
        "# A title",
        f"%matplotlib inline\n!touch made-by-the-shell\n%pip install something\n{PRELUDE}",
        "%%writefile helper.py\nwidth = 8",
        "%%time\nimport helper\n@tf.function\ndef step(b):\n"
        "    if tf.reduce_sum(b) > 0:\n        b = tf.nn.elu(b)\n    return b",
        "%time display(step(tf.ones((helper.width, 8))))",
    ]
    write_notebook(tmp_path / "work" / "study.ipynb", *cells)
    report = check(None, subject="work/study.ipynb").report
    assert report.fallbacks[0].source == f"{Path.cwd()}/work/study.ipynb:cell 4:6"  # the JSON names no folder
    assert report.steps[0].source.endswith("study.ipynb:cell 5:1")
    assert all(f"`{line}` at" in own_notes(report) for line in ("!touch made-by-the-shell", "%pip install something"))
    assert not list(tmp_path.rglob("made-by-the-shell"))


@pytest.mark.once
def test_a_module_and_the_loops_of_what_it_imports(check, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "loop.py").write_text("def forever(step):\n    while True:\n        step()\n")
    main = program(
        "import sys\nfrom .loop import forever\nm = build(sys.argv[1])\nforever(lambda: m.train_on_batch(x, y))"
    )
    (tmp_path / "project" / "train.py").write_text(main)
    report = check(None, "-m", "--", "elu", subject="project.train").report
    assert (fallback_ops(report), "ended early" in own_notes(report)) == ({"Elu", "EluGrad"}, False)
    assert "There is no module project.absent" in check(None, "-m", subject="project.absent").stderr
