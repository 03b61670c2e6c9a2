"""The test matrix: each TensorFlow in an environment of its own under .envs/.

nox                        the linters, the oldest TensorFlow, 2.18 with both Keras, and the newest
nox -t matrix              every supported pair of TensorFlow and Keras
nox -s tf2.18 -- -k elu    one environment, with arguments for pytest
"""

from __future__ import annotations

import os
import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import nox
from nox.command import CommandFailed

sys.path.insert(0, str(Path(__file__).parent))
from tools.interpreters import interpreter

nox.options.default_venv_backend = "uv"
nox.options.envdir = ".envs"
nox.options.reuse_venv = "yes"
# uv takes the system's certificates, as pip would behind a proxy.
os.environ.update({"UV_NATIVE_TLS": "1", "UV_HTTP_TIMEOUT": "300", **os.environ})

# The stand-in GPU needs the wheel without CUDA, which exists for x86-64 alone.
WHEEL = "tensorflow-cpu" if sys.platform == "linux" and platform.machine() == "x86_64" else "tensorflow"
NO_TESTS_SELECTED = 5  # pytest's exit status

NEEDS_TENSORFLOW = "(tensorflow or standin or keras2 or keras3)"
USUAL = "not slow and not jax and not metal"
EVERY_RELEASE = f"{NEEDS_TENSORFLOW} and not once and {USUAL}"
KERAS_2 = f"({EVERY_RELEASE}) or (keras2 and {USUAL})"


@dataclass(frozen=True)
class Environment:
    python: str  # one that this TensorFlow has wheels for
    packages: tuple[str, ...]
    tests: str = EVERY_RELEASE  # the markers to run
    legacy_keras_tests: str | None = None  # the markers to run again with tf-keras
    # These depend on the CUDA wheel, whose files would replace those that the stand-in GPU needs.
    without_dependencies: tuple[str, ...] = ()
    extras: str = "test"


def release(number: str, python: str, *also: str) -> Environment:
    packages = f"{WHEEL}=={number}.*,>={number}.0", *also
    if int(number.split(".")[1]) < 16:
        return Environment(python, packages)
    return Environment(python, packages, EVERY_RELEASE, EVERY_RELEASE, (f"tf-keras=={number}.*",))


MAIN = Environment(
    "3.11",
    (f"{WHEEL}==2.18.*", "transformers<5"),
    USUAL,
    f"({KERAS_2}) and not thorough",  # the matrix has the rest
    ("tf-keras==2.18.*",),
    "test,dev",
)
NEWEST = release("2.22", "3.13")
DEFAULT = {"tf2.18": MAIN, "tf2.13": release("2.13", "3.10"), "tf2.22": Environment(NEWEST.python, NEWEST.packages)}
MATRIX = {
    "tf2.14": release("2.14", "3.11", "numpy<2"),
    "tf2.15": release("2.15", "3.11"),
    "tf2.16": release("2.16", "3.11", "keras==3.3.*"),
    "tf2.17": release("2.17", "3.11", "keras==3.6.*"),  # on 3.12, tf-keras 2.17 cannot seed a layer
    "tf2.18-keras2": replace(MAIN, tests="", legacy_keras_tests=KERAS_2),
    "tf2.19": release("2.19", "3.12", "keras==3.9.*"),
    "tf2.20": release("2.20", "3.13"),
    "tf2.21": release("2.21", "3.13"),
    "tf2.22-both-keras": NEWEST,
    "jax-backend": Environment(NEWEST.python, (*NEWEST.packages, "jax"), "jax"),
    "cuda-wheel": Environment("3.12", ("tensorflow==2.22.*",), f"{EVERY_RELEASE} and not standin"),
}
ON_REQUEST = {
    "no-tensorflow": Environment("3.12", (), USUAL),
    "metal": Environment("3.11", (), "metal", extras="test,metal"),
    "slow": Environment(
        MAIN.python,
        (*MAIN.packages, "keras==3.15.*", "kagglehub", "sentencepiece", "setuptools<80"),
        "slow",
        f"slow and {NEEDS_TENSORFLOW}",
        (*MAIN.without_dependencies, "keras-hub==0.32.*", "tensorflow-hub"),
        MAIN.extras,
    ),
}


@nox.session(python=interpreter(MAIN.python))
def lint(session: nox.Session) -> None:
    """ruff, mypy and the layering check."""
    session.install("--quiet", "--editable", ".[test,dev]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")


def run_tests(session: nox.Session, environment: Environment) -> None:
    install = "--quiet", "--compile-bytecode"
    session.install(*install, "--editable", f".[{environment.extras}]", "pip", *environment.packages)
    if environment.without_dependencies:
        session.install(*install, "--no-deps", *environment.without_dependencies)
    # A file's tests share the stand-in's child process, so each file goes to one worker.
    pytest = "python", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-n=auto", "--maxprocesses=4", "--dist=loadfile"
    selects = any(argument != "--require-all" for argument in session.posargs)
    failed = []
    for legacy, markers in (("0", environment.tests), ("1", environment.legacy_keras_tests)):
        try:
            if markers:
                options = {"env": {"TF_USE_LEGACY_KERAS": legacy}, "success_codes": [0, NO_TESTS_SELECTED * selects]}
                session.run(*pytest, "-m", markers, *session.posargs, **options)
        except CommandFailed:
            failed.append(f"TF_USE_LEGACY_KERAS={legacy}")
    if failed:
        session.error(f"The tests failed with {' and with '.join(failed)}.")


def register(name: str, environment: Environment) -> None:
    tags = [] if name in ON_REQUEST else ["matrix"]

    @nox.session(name=name, python=interpreter(environment.python), default=name in DEFAULT, tags=tags)
    def tests(session: nox.Session) -> None:
        run_tests(session, environment)


for each in (DEFAULT | MATRIX | ON_REQUEST).items():
    register(*each)
