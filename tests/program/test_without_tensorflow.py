"""The parts of `check` that need no TensorFlow: what it accepts, how it ends, its notebooks and its overlay."""

import signal
import subprocess
import sys

import pytest

from placement_audit import AuditError
from placement_audit.program import notebook, source
from tests.program.helpers import contents

pytestmark = pytest.mark.needs("posix")

COMMAND = [sys.executable, "-m", "placement_audit", "check"]
CALL = f"{notebook.SHELL}.line_magic"

# Does random things to a few paths, and prints how each went and what the folder then seems to hold.
RANDOM_OPERATIONS = """
import os, random, shutil, sys
paths = ["a", "b", "d", "d/a", "d/e", "d/e/a", "n", "n/a"]
operations = [
    lambda p, q: open(p, "w").write(q), lambda p, q: open(p, "a").write(q), lambda p, q: open(p, "x").close(),
    lambda p, q: open(p, "r+").write("!"), lambda p, q: os.remove(p), lambda p, q: os.mkdir(p), os.rename,
    lambda p, q: os.rmdir(p), lambda p, q: shutil.rmtree(p), shutil.copyfile, lambda p, q: os.truncate(p, 1),
]
for seed in range(40):
    os.chdir(os.path.join(sys.argv[1], str(seed)))
    draw = random.Random(seed)
    for _ in range(25):
        try:
            draw.choice(operations)(draw.choice(paths), draw.choice(paths))
        except OSError:
            print("refused")
        files = [os.path.join(folder, name) for folder, _, names in os.walk(".") for name in names]
        print(seed, sorted((name, open(name).read()) for name in files), sorted(each[0] for each in os.walk(".")))
"""


def test_a_program_cannot_tell_the_overlay_from_the_file_system(tmp_path):
    for seed in range(40):
        for root in ("plain", "guarded"):
            (tmp_path / root / str(seed) / "d" / "e").mkdir(parents=True)
            for name in ("a", "d/a", "d/e/a"):
                (tmp_path / root / str(seed) / name).write_text(f"old {name}")
    script, before = tmp_path / "script.py", contents(tmp_path / "guarded")
    script.write_text(RANDOM_OPERATIONS)
    options = {"capture_output": True, "text": True}
    plain = subprocess.run([sys.executable, script, tmp_path / "plain"], check=True, **options)
    guarded = subprocess.run([*COMMAND, script, "-v", "--", tmp_path / "guarded"], **options)
    assert guarded.stderr.splitlines()[:-1] == plain.stdout.splitlines()
    assert contents(tmp_path / "guarded") == before


def test_the_timeout_names_the_line(tmp_path):
    (tmp_path / "train.py").write_text("import time\nprint('hello')\ntime.sleep(600)")
    result = subprocess.run([*COMMAND, "train.py", "--timeout", "2"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "at train.py:3 when its 2 s were up" in result.stderr) == (2, True), result.stderr


def test_ctrl_c_exits_with_130(tmp_path):
    code = "import signal, time\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\nprint('ready')\ntime.sleep(600)"
    (tmp_path / "train.py").write_text(code)
    options = {"stderr": subprocess.PIPE, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen([*COMMAND, "train.py", "-v"], cwd=tmp_path, **options) as process:
        assert process.stderr.readline() == b"ready\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


def test_a_folder_gets_a_list_of_what_could_be_checked(tmp_path):
    for name in ("train.py", "notes.txt", "old/study.ipynb", "export/saved_model.pb", ".venv/site.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(AuditError) as refusal:
        source.identify(str(tmp_path), ())
    listed = str(refusal.value).partition("name one of ")[2].replace(f"{tmp_path}/", "")
    assert listed == "export, train.py, old/study.ipynb."


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"worksheets": []}', "format 4"),
        (b'{"cells": [{"cell_type": "code", "source": [1]}]}', "format 4"),
        (b'{"cells": [], "metadata": {"kernelspec": {"language": "R"}}}', "in R, not Python"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_python_notebook_is_refused(content, said):
    with pytest.raises(AuditError, match=said):
        notebook.code_cells(content, "study.ipynb")


@pytest.mark.parametrize(
    ("cell", "python"),
    [
        ("%%time\nx = 1", "\nx = 1"),
        ("%timeit -n 3 y = f()", "y = f()"),
        ("if a:\n    !ls 'it\nb", f'if a:\n    {CALL}("!ls \'it")\nb'),
        ("files = !ls", f"files = {CALL}('!ls')"),
        ("!wget \\\n  url\nx", f"{CALL}('!wget    url')\n\nx"),
        ("model.fit?", "pass"),
        ("pip install keras", f"{CALL}('pip install keras')"),
        ("x = (7\n% 2)\ns = '''\n!not a command\n'''", None),
        ("def broken(:", None),
    ],
)
def test_ipython_syntax_becomes_python_on_the_same_lines(cell, python):
    assert notebook.to_python(cell) == (python or cell)


@pytest.mark.parametrize(
    ("command", "hides_steps"),
    [
        ("!python train.py", True),
        ("!cd src && /usr/bin/python3.11 -m train", True),
        ("!./train.py --epochs 3", True),
        ("!pip install opencv-python numpy", False),
        ("!python -m pip install keras", False),
        ("!cat ./train.py", False),
    ],
)
def test_only_a_skipped_command_that_runs_python_may_hide_steps(command, hides_steps):
    notes = []
    notebook.Shell({}, source.compile_plainly, lambda text, hides: notes.append(hides)).line_magic(command)
    assert notes == [hides_steps]
