"""The guards before a program's first step, where no TensorFlow is needed: the sandbox, the network, new files."""

import ctypes
import errno
import http.server
import os
import signal
import socket
import ssl
import subprocess
import sys
import textwrap
import threading
import types

import pytest

from placement_audit.program.guards import confinement, overlay
from tests.program.confinement import CONFINED, answer_landlock_with, can_confine
from tests.program.helpers import contents

pytestmark = pytest.mark.needs("posix")

COMMAND = [sys.executable, "-m", "placement_audit"]
REFUSAL = "only with --unconfined"
NATIVE_WRITE = "import ctypes; print('native:', ctypes.CDLL(None).creat(b'notes.txt', 0o644))"


@pytest.fixture
def run(tmp_path):
    """Run some source under a command. Its output is in `stderr`."""
    (tmp_path / "notes.txt").write_text("precious")

    def run(source, *arguments, command="check", env=(), **options):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        env = {**os.environ, "no_proxy": "*", **dict(env)}
        line = [*COMMAND, command, "train.py", "-v", *arguments]
        return subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120, **options)

    return run


def test_native_code_and_other_programs_change_nothing(run, tmp_path):
    source = f"{NATIVE_WRITE}\nimport os; os.system('rm notes.txt; touch new'); print('went on')"
    said = run(source, env=CONFINED).stderr
    assert sorted(contents(tmp_path)) == ["notes.txt", "train.py"]
    assert (tmp_path / "notes.txt").read_text() == "precious"
    assert "native: -1" in said if can_confine() else REFUSAL in said
    assert REFUSAL in said or "went on" in said or "nothing here keeps" in said  # the last before Linux 6.7


@pytest.mark.needs("linux")
@pytest.mark.parametrize(
    ("command", "error", "first", "why"),
    [
        ("check", errno.ENOSYS, 444, "lacks the Landlock"),
        ("compare", errno.EOPNOTSUPP, 444, "lacks the Landlock"),
        ("check", errno.EPERM, 446, "Landlock failed"),
        ("check", 0, 446, "did not refuse to write"),
    ],
)
def test_without_a_proven_confinement_the_program_does_not_start(run, tmp_path, command, error, first, why):
    result = run(NATIVE_WRITE, command=command, env=CONFINED, preexec_fn=lambda: answer_landlock_with(error, first))
    assert (result.returncode, REFUSAL in result.stderr, "native:" in result.stderr) == (2, True, False)
    assert (why if can_confine() else "lacks the Landlock") in result.stderr
    assert (tmp_path / "notes.txt").read_text() == "precious"


def test_unconfined_runs_queries_and_no_other_program(run, tmp_path):
    source = """
        import os
        open("notes.txt", "w").close(); os.system("git version"); print("went on"); os.system("rm notes.txt")
    """
    without_landlock = answer_landlock_with if sys.platform == "linux" else None
    said = run(source, "--unconfined", preexec_fn=without_landlock).stderr
    assert "went on" in said and "would start a process (`rm notes.txt`)" in said
    assert (tmp_path / "notes.txt").read_text() == "precious"


def test_macos_gets_resolved_folders_as_parameters_and_must_pass_the_proof(tmp_path, monkeypatch):
    """A C function stands in for Apple's, and confines nothing."""
    given = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_uint64, ctypes.POINTER(ctypes.c_char_p), ctypes.c_void_p)
    def enter(profile, flags, parameters, error):
        words = list(iter(iter(parameters).__next__, None))
        given.extend([profile.decode(), dict(zip(words[::2], words[1::2], strict=True))])
        return 0

    (private := tmp_path.resolve() / 'pri"vate').mkdir()
    (tmp_path / "var").symlink_to(private)
    monkeypatch.setattr(confinement, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(confinement, "_libc", lambda: types.SimpleNamespace(sandbox_init_with_parameters=enter))
    monkeypatch.setattr(os, "confstr", {65537: f"{tmp_path}/var/T/", 65538: f"{tmp_path}/var/C/"}.get)
    with pytest.raises(confinement.CannotConfine, match="did not refuse"):
        confinement.confine(tmp_path / "var/T/scratch", tmp_path / "var")
    profile, parameters = given
    ours = ("T/scratch", "C", "T/com.apple.MetalPerformanceShadersGraph")
    assert set(map(os.fsdecode, parameters.values())) == {"/dev", str(private), *(f"{private}/{name}" for name in ours)}
    assert all(f'(subpath (param "{name.decode()}"))' in profile for name in parameters)
    assert profile.index("(allow default)") < profile.index("(deny file-write*)") < profile.index("(allow file-write*")
    assert profile.count("(") == profile.count(")")


@pytest.fixture(params=["http", "https"])
def site(request, tmp_path_factory):
    """A server that notes the first line of whatever it is sent."""
    heard = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            heard.append(self.raw_requestline.decode().removesuffix(" HTTP/1.1\r\n"))
            return super().parse_request()

        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 4\r\n\r\ndata")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if request.param == "https":
            pem = tmp_path_factory.mktemp("tls") / "key.pem"
            options = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
            made = subprocess.run(["openssl", *options, "-keyout", pem], check=True, capture_output=True)
            pem.write_bytes(pem.read_bytes() + made.stdout)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pem)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield types.SimpleNamespace(scheme=request.param, port=server.server_port, heard=heard)
        server.shutdown()


CLIENTS = """
import asyncio, multiprocessing, socket, ssl, sys, urllib.request
scheme, port = sys.argv[1], int(sys.argv[2])
tls = ssl._create_unverified_context() if scheme == "https" else None
def ask(method, path, body=None):
    request = urllib.request.Request(f"{scheme}://localhost:{port}/{path}", body, method=method)
    return urllib.request.urlopen(request, timeout=30, context=tls).read()
def raw(*parts):
    plain = socket.create_connection(("127.0.0.1", port))
    with tls.wrap_socket(plain) if tls else plain as connection:
        for part in parts: connection.sendall(part)
        return connection.makefile("rb").read()
async def stream(text):
    reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=tls)
    writer.write(text); await writer.drain()
    return await reader.read()
def is_refused(action):
    try: return not action()
    except OSError: return True
if __name__ == "__main__":
    assert [ask(method, "runs", b"1") for method in ("POST", "PUT", "PATCH", "DELETE")] == [b"{}"] * 4
    assert (ask("GET", "set"), ask("HEAD", "size")) == (b"data", b"")
    assert raw(b"GET /parts HTTP/1.1\\r\\n", b"Host: a\\r\\n", b"\\r\\n").endswith(b"data")
    assert asyncio.run(stream(b"GET /async HTTP/1.1\\r\\n\\r\\n")).endswith(b"data")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.starmap(ask, [("GET", "worker"), ("DELETE", "worker")]) == [b"data", b"{}"]
    for text in (b"DELETE /runs HTTP/1.1\\r\\n\\r\\n", b"FLUSHALL\\r\\n", b"GET /body HTTP/1.1\\r\\n\\r\\nweights"):
        assert is_refused(lambda: raw(text)) and is_refused(lambda: asyncio.run(stream(text)))
    assert is_refused(lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"loss:1", ("127.0.0.1", port)))
    print("went on")
    other = f"import socket; socket.create_connection(('127.0.0.1', {port})).sendall(b'POST /other')"
    __import__("subprocess").run([sys.executable, "-c", other])
"""


def test_before_the_first_step_a_program_can_only_download(run, site):
    said = run(CLIENTS, "--", site.scheme, str(site.port)).stderr
    assert "went on\n" in said, said
    assert site.heard == ["GET /set", "HEAD /size", "GET /parts", "GET /async", "GET /worker"]
    assert "The DELETE to localhost at train.py:" in said


def test_other_processes_get_no_signal_and_no_native_connection(run, tmp_path, monkeypatch):
    """Landlock covers both from its version 9. An older one must at least let the check run."""
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with subprocess.Popen(["sleep", "600"]) as training, socket.socket(socket.AF_UNIX) as database:
        try:
            database.bind("database")
            database.listen()
            source = f"""
                import _socket, os
                for action in (lambda: os.kill({training.pid}, 0), lambda: _socket.socket(1).connect("database")):
                    try: action(); print("allowed")
                    except PermissionError: print("refused")
            """
            said = run(source).stderr.split()[:2]
        finally:
            training.kill()
    is_covered = can_confine() and (sys.platform == "darwin" or ctypes.CDLL(None).syscall(444, None, 0, 1) >= 9)
    assert said == ["refused"] * 2 if is_covered else set(said) <= {"allowed", "refused"}


def test_a_program_may_talk_to_itself(run):
    source = """
        import socket
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname()).sendall(b"went on")
            print(server.accept()[0].recv(9).decode())
    """
    assert run(source).stderr.startswith("went on")


def test_trackers_are_offline_whatever_the_environment_says(run):
    source = "import os; print(os.environ['WANDB_MODE'], os.environ['MLFLOW_TRACKING_URI'])"
    said = run(source, env={"WANDB_MODE": "online", "MLFLOW_TRACKING_URI": "sqlite:///runs.db"}).stderr
    assert said.startswith("disabled file://")


HALF_A_DOWNLOAD = """
import os, time
os.makedirs("data/images"); open("data/images/1.png", "w").close(); os.chmod("data/images", 0o500)
print("ready"); time.sleep(600)
"""


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_check_that_is_cut_short_leaves_only_what_others_made(tmp_path, ending):
    (tmp_path / "train.py").write_text(HALF_A_DOWNLOAD)
    (tmp_path / "temporary").mkdir()
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "env": {**os.environ, "TMPDIR": str(tmp_path / "temporary")}}
    with subprocess.Popen([*COMMAND, "check", "train.py", "-v"], **options) as process:
        assert process.stderr.readline() == b"ready\n"
        (tmp_path / "data" / "mine").touch()
        process.send_signal(ending)
        process.stderr.read()  # the broker holds it until it has finished
    assert list(contents(tmp_path / "data")) == ["mine"]


@pytest.mark.parametrize(
    ("source", "arguments", "why"),
    [
        ("open('be' + 'st.keras').read()", ["--fix", "best.keras"], "reads it at train.py:1"),
        ("open('link').read()", ["--fix", "best.keras"], "reads it at train.py:1"),
        ("def after_fit(): load('./best.keras')", ["--fix", "best.keras"], "names it"),
        ("", ["--fix", "best.keras", "--", "--resume=best.keras"], "names it"),
        ("open('notes.txt').read()", ["-o", "notes.txt"], "reads it at train.py:1"),
        ("'Try --fix best.keras'; name = 'second_best.keras'", ["--fix", "best.keras"], None),
    ],
)
def test_no_output_replaces_a_file_that_the_program_depends_on(run, tmp_path, source, arguments, why):
    (tmp_path / "best.keras").write_text("precious")
    (tmp_path / "link").symlink_to("best.keras")
    said = run(source, *arguments).stderr
    assert (f"is never overwritten, since the program {why}" if why else "never called fit") in said
    assert (tmp_path / arguments[1]).read_text() == "precious"


@pytest.mark.parametrize("subject", [["train.py"], ["-m", "helper"]])
def test_the_report_does_not_replace_a_module_of_the_program(tmp_path, subject):
    (tmp_path / "train.py").write_text("import helper")
    (tmp_path / "helper.py").write_text("'precious'")
    result = subprocess.run([*COMMAND, "check", *subject, "-o", "helper.py"], cwd=tmp_path, capture_output=True)
    assert b"helper.py is never overwritten" in result.stderr


def test_the_report_does_not_replace_the_fixed_model(run):
    assert "name the same file" in run("", "--fix", "out.keras", "-o", "./out.keras").stderr


@pytest.fixture
def ignoring_case(tmp_path, monkeypatch):
    """Have `os` find a file in `tmp_path` under any spelling, as a Mac's disk does by itself."""
    listdir = os.listdir

    def spelled(path):
        folder, name = os.path.split(path)
        if not folder.startswith(str(tmp_path)):
            return path
        folder = spelled(folder)
        names = listdir(folder) if os.access(folder, os.F_OK) else []
        return f"{folder}/{next((each for each in names if each.lower() == name.lower()), name)}"

    for name in ("stat", "lstat", "listdir", "unlink", "rmdir", "mkdir"):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, *args, _call=call, **kw: _call(spelled(str(path)), *args, **kw))


def test_a_disk_that_ignores_case(tmp_path, ignoring_case):
    (folder := tmp_path / "project").mkdir()
    for name in ("plot.PNG", "Old.txt", "Data.csv"):
        (folder / name).write_text(name)
    before = contents(folder)
    view = overlay.Overlay(str(tmp_path / "scratch"), lambda: False, broker=None)
    view.rename(f"{folder}/plot.PNG", f"{folder}/plot.png")
    view.rename(f"{folder}/plot.png", f"{folder}/Plot.png")
    view.remove(f"{folder}/OLD.TXT")
    view.write(f"{folder}/data.csv", lambda place: open(place, "w").close(), keep=False)  # noqa: PTH123
    assert sorted(view.names_in(str(folder))) == ["Data.csv", "Plot.png"]
    assert not os.path.lexists(view.locate(f"{folder}/old.txt"))
    assert os.stat(view.locate(f"{folder}/PLOT.png")).st_size == len("plot.PNG")  # noqa: PTH116
    assert contents(folder) == before
