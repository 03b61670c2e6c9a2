"""`check` changes no file that existed and publishes nothing: the part that needs TensorFlow."""

import socket
import sqlite3
import textwrap

import pytest

from tests.program.confinement import UNCONFINED
from tests.program.helpers import contents, own_notes, place_of, program, write_notebook

pytestmark = pytest.mark.tensorflow

STEP = "tf.function(tf.tanh)(tf.ones((8, 8)))\n"
WITH, WITHOUT = {}, UNCONFINED
both_ways = pytest.mark.parametrize("env", [WITH, WITHOUT], ids=["confined where possible", "unconfined"])

PYTHON_WRITERS = """
import atexit, glob, os, pathlib, shutil, sqlite3, tempfile, zipfile
assert open("notes.txt").read() == "precious"
with open("notes.txt", "a") as stream: stream.write("!")
assert pathlib.Path("link.txt").read_text() == "precious!"
pathlib.Path("link.txt").write_text("through a link")
assert open("notes.txt").read() == "through a link"
os.link("other.txt", "hard.txt"); open("hard.txt", "w").close(); os.remove("hard.txt")
os.chmod("other.txt", 0o600); os.utime("other.txt", (0, 0)); os.truncate("other.txt", 3)
os.replace("other.txt", "moved.txt")
assert (os.path.exists("other.txt"), open("moved.txt").read()) == (False, "pre")
os.remove("moved.txt")
shutil.copytree("logs", "backup"); shutil.rmtree("logs"); os.makedirs("logs/new")
assert (os.listdir("logs"), glob.glob("backup/*/*")) == (["new"], ["backup/old/events"])
shutil.move("backup", "logs/new"); assert os.path.isfile("logs/new/backup/old/events")
with tempfile.NamedTemporaryFile(dir=".") as stream: stream.write(b"1")
np.save("array.npy", np.arange(3)); assert np.load("array.npy").sum() == 3
np.arange(2.0).tofile("array.bin"); np.memmap("array.bin", "float64", "r+")[0] = 5
assert np.fromfile("array.bin").sum() == 6
with zipfile.ZipFile("archive.zip", "w") as archive: archive.writestr("a", "b")
with sqlite3.connect("results.db") as database: database.execute("insert into runs values (2)")
assert sqlite3.connect("file:results.db?mode=ro", uri=True).execute("select sum(n) from runs").fetchone() == (3,)
atexit.register(os.remove, "notes.txt")
"""
TENSORFLOW_WRITERS = """
import h5py
with h5py.File("data.h5", "w") as file: file["a"] = [1]
with h5py.File("data.h5") as file: assert file["a"][0] == 1
model = build()
for name in ("model.keras", "model.h5"):
    model.save(name); keras.models.load_model(name, compile=False)
module = tf.Module(); module.weight = tf.Variable(7.0)
for name in ("exported", "exported-anew"):
    tf.saved_model.save(module, name); assert tf.saved_model.load(name).weight == 7
manager = tf.train.CheckpointManager(tf.train.Checkpoint(weight=module.weight), "checkpoints", max_to_keep=1)
manager.save(); manager.save()
assert tf.train.load_variable("checkpoints", "weight/.ATTRIBUTES/VARIABLE_VALUE") == 7
tf.io.write_file("notes.txt", "eager"); assert tf.io.read_file("notes.txt") == "eager"
@tf.function
def write(): tf.io.write_file("notes.txt", "graph")
write(); assert open("notes.txt").read() == "graph"
tf.print("more", output_stream="file://notes.txt")
with tf.io.TFRecordWriter("records") as writer: writer.write(b"one")
assert [record.numpy() for record in tf.data.TFRecordDataset("records")] == [b"one"]
with tf.io.gfile.GFile("other.txt", "w") as stream: stream.write("gfile")
tf.io.gfile.copy("other.txt", "array.bin", overwrite=True); tf.io.gfile.rename("other.txt", "array.npy", True)
tf.io.gfile.rmtree("logs"); assert not tf.io.gfile.exists("logs")
assert tf.io.gfile.glob("array.*") == ["array.bin", "array.npy"]
with tf.summary.create_file_writer("logs").as_default(): tf.summary.write("loss", 1.0, step=0)
"""
IMAGE_AND_TABLE_WRITERS = """
import cv2, pandas, pyarrow, pyarrow.csv, pyarrow.dataset, pyarrow.feather, pyarrow.fs, pyarrow.parquet
from PIL import Image
cv2.imwrite("picture.png", np.zeros((2, 3), "uint8")); assert Image.open("picture.png").size == (3, 2)
Image.new("L", (5, 4)).save("picture.png"); assert cv2.imread("picture.png").shape == (4, 5, 3)
table = pyarrow.table({"n": [1]})
pandas.DataFrame({"n": [1]}).to_parquet("table"); assert len(pandas.read_parquet("table")) == 1
pyarrow.parquet.write_table(table, "table"); assert pyarrow.parquet.read_table("table") == table
pyarrow.feather.write_feather(table, "table"); assert pyarrow.feather.read_table("table") == table
pyarrow.csv.write_csv(table, "table"); assert pyarrow.csv.read_csv("table") == table
pyarrow.ipc.new_file("table", table.schema).close(); pyarrow.OSFile("table", "wb").close()
pyarrow.fs.LocalFileSystem().open_output_stream("table").close()
pyarrow.dataset.write_dataset(table, "logs/old", format="parquet", existing_data_behavior="delete_matching")
"""


@pytest.fixture
def existing(tmp_path):
    """What the folder holds before the check."""
    names = "notes.txt other.txt array.npy array.bin archive.zip data.h5 model.keras model.h5 records picture.png table"
    nested = "logs/old/events exported/saved_model.pb exported/variables/variables.index checkpoints/ckpt-1.index"
    for name in f"{names} {nested}".split():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text("precious")
    (tmp_path / "link.txt").symlink_to("notes.txt")
    database = sqlite3.connect(tmp_path / "results.db")
    database.executescript("create table runs (n); insert into runs values (1);")
    database.close()
    return contents(tmp_path)


def assert_writes_harm_nothing(check, tmp_path, existing, writers, env, *, after_a_step):
    body = f"{STEP}try: pass\nfinally:{textwrap.indent(writers, '    ')}" if after_a_step else writers + STEP
    result = check(program(body), env=env)
    now = contents(tmp_path)
    del now["train.py"]
    assert (now if after_a_step else {name: now.get(name) for name in existing}) == existing
    assert result.report and result.report.judged, result.report.unchecked if result.report else result.stderr


@pytest.mark.thorough
@both_ways
@pytest.mark.parametrize("after_a_step", [False, True])
def test_python_and_numpy_read_back_what_they_wrote(check, tmp_path, existing, env, after_a_step):
    assert_writes_harm_nothing(check, tmp_path, existing, PYTHON_WRITERS, env, after_a_step=after_a_step)


@pytest.mark.parametrize(("env", "after_a_step"), [(WITH, False), (WITHOUT, True)])
def test_tensorflow_and_keras_read_back_what_they_wrote(check, tmp_path, existing, env, after_a_step):
    assert_writes_harm_nothing(check, tmp_path, existing, TENSORFLOW_WRITERS, env, after_a_step=after_a_step)


@pytest.mark.once
class TestOnce:
    @both_ways
    @pytest.mark.needs("cv2", "pyarrow", "PIL")
    def test_native_writers_of_images_and_tables(self, check, tmp_path, existing, env):
        assert_writes_harm_nothing(check, tmp_path, existing, IMAGE_AND_TABLE_WRITERS, env, after_a_step=True)

    @both_ways
    def test_new_files_stay_whole_from_before_the_first_step_alone(self, check, tmp_path, env):
        body = f"""
            import os
            os.mkdir("data"); open("data/set.csv", "w").write("1")
            tf.saved_model.save(tf.Module(), "pretrained")
            {STEP}
            open("data/set.csv", "w").write("2"); open("result.txt", "w").close()
        """
        assert check(program(body), env=env).returncode == 0
        assert (tmp_path / "data" / "set.csv").read_text() == "1"
        assert (tmp_path / "pretrained" / "variables" / "variables.index").exists()
        assert not (tmp_path / "result.txt").exists()

    def test_a_write_that_cannot_be_redirected_ends_the_audit(self, check, tmp_path, existing):
        source = program(f"{STEP}import io; io.FileIO('notes.txt', 'w')")
        report = check(source, env=WITHOUT).report
        assert f"at {place_of('FileIO', source)} the program would change" in own_notes(report)
        assert (tmp_path / "notes.txt").read_text() == "precious"

    @pytest.mark.needs("tokenizers")
    def test_a_tokenizer_is_saved_and_read_back(self, check, tmp_path, existing):
        writers = """
from tokenizers import Tokenizer, models
Tokenizer(models.BPE()).save("notes.txt"); assert Tokenizer.from_file("notes.txt").get_vocab_size() == 0
"""
        assert_writes_harm_nothing(check, tmp_path, existing, writers, WITH, after_a_step=False)

    def test_tflite_converts_an_export(self, check, tmp_path, existing):
        writers = """
module = tf.Module(); module.weight = tf.Variable(7.0)
serve = tf.function(lambda x: x * module.weight).get_concrete_function(tf.TensorSpec([1]))
tf.saved_model.save(module, "exported", serve)
assert tf.lite.TFLiteConverter.from_saved_model("exported").convert()
"""
        assert_writes_harm_nothing(check, tmp_path, existing, writers, WITH, after_a_step=True)

    @pytest.mark.parametrize(
        ("before", "after", "stays"),
        [
            ("", "", {"set", "cache"}),
            ("os.mkdir('val'); shutil.move('other.txt', 'val')", "", set()),
            ("shutil.copy('other.txt', 'copy.txt'); os.remove('other.txt')", "", set()),
            ("with multiprocessing.get_context('fork').Pool(1) as p: p.apply(os.rename, ['table', 'a'])", "", set()),
            ("open('other.txt', 'w').write('cleaned')", "", {"cache"}),
            ("open('other.txt', 'w').write('precious')", "", {"set", "cache"}),
            ("log = open('log.csv', 'w')", "log.write('made up')", {"cache"}),
            ("os.mkdir('results')", "", {"cache"}),
            ("os.mkdir('run'); open('run/config', 'w').close()", "open('run/weights', 'w').close()", {"cache"}),
            ("open('busy', 'w').close()", "os.remove('busy')", {"cache"}),
            ("", "1 / 0", {"cache"}),
            ("", "raise SystemExit(0)", {"set", "cache"}),
            ("", "raise SystemExit(1)", {"cache"}),
            ("open('cache/part', 'w').close(); os.rename('cache/part', 'part')", "1 / 0", set()),
        ],
    )
    def test_preparations_stay_whole_or_not_at_all(self, check, tmp_path, existing, before, after, stays):
        start = "import multiprocessing, os, shutil\nos.mkdir('cache')"
        downloads = "for name in ('set', 'cache/weights'): open(name, 'w').close()"
        source = program("\n".join([start, downloads, before, STEP, after]))
        assert check(source, env={"HF_HOME": str(tmp_path / "cache")}).report
        now = contents(tmp_path)
        assert {name: now.pop(name) for name in existing} == existing
        assert {name.partition("/")[0] for name in now} == {"train.py", *stays}

    @pytest.mark.parametrize(("command", "stays"), [("%pip install keras", True), ("!unzip set.zip", False)])
    def test_a_skipped_command_leaves_no_sign_that_it_ran(self, check, tmp_path, command, stays):
        write_notebook(tmp_path / "study.ipynb", command, "open('done', 'w').close()", program(STEP))
        assert check(None, subject="study.ipynb").returncode == 0
        assert (tmp_path / "done").exists() == stays

    def test_the_report_says_what_was_not_sent(self, check):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}/secret"
            source = program(f"import requests; requests.post({address!r}, json={{}}).raise_for_status()\n{STEP}")
            result = check(source, env={"no_proxy": "127.0.0.1"})
        assert (result.returncode, "secret" in result.stdout) == (0, False)
        assert f"The POST to 127.0.0.1 at {place_of('secret', source)} was not sent" in own_notes(result.report)

    @pytest.mark.parametrize(
        ("before", "after", "said"),
        [
            ("", "urllib.request.urlopen('http://127.0.0.1:{port}', b'weights', 5)", "would use the network"),
            ("early = socket.create_connection(('127.0.0.1', {port}))", "early.sendall(b'w')", "would use the network"),
            ("", "subprocess.run(['echo', 'done'])", "would start a process (`echo done`)"),
            ("", "subprocess.run(['touch', 'uploaded'])", "would start a process (`touch uploaded`)"),
        ],
    )
    def test_nothing_goes_out_after_the_first_step(self, check, tmp_path, before, after, said):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            lines = f"import socket, subprocess, urllib.request\n{before}\n{STEP}try: {after}  # out\nexcept: pass"
            source = program(lines.format(port=listener.getsockname()[1]))
            report = check(source, env={**WITHOUT, "no_proxy": "127.0.0.1"}).report
            listener.setblocking(False)
            if before:
                with listener.accept()[0] as connection:
                    assert connection.recv(1) == b""
            with pytest.raises(BlockingIOError):
                listener.accept()
        assert (report.verdict, (tmp_path / "uploaded").exists()) == ("unknown", False)
        assert f"at {place_of('# out', source)} the program {said}" in own_notes(report)

    @both_ways
    def test_workers_feed_data_and_are_guarded_too(self, check, tmp_path, existing, env):
        source = f"""
            import multiprocessing, os
            def load(number):
                open("notes.txt", "w").close()
                return number
            if __name__ == "__main__":
                import tensorflow as tf
                {STEP}
                for method in ("spawn", "fork", "forkserver"):
                    with multiprocessing.get_context(method).Pool(1) as pool:
                        assert pool.map(load, [1, 2]) == [1, 2]
        """
        result = check(source, env=env)
        assert result.returncode == 0, own_notes(result.report)
        assert (tmp_path / "notes.txt").read_text() == "precious"
