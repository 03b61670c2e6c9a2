"""Keep the program from publishing or destroying anything through the network, or through another program.

Before its first step it may download. After that, any use of the network and any new process ends the audit.
"""

from __future__ import annotations

import errno
import functools
import os
import re
import shlex
import socket
import sys
import weakref
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any, NoReturn

from placement_audit.compat.frames import callers, owner_of, user_place
from placement_audit.compat.patch import patch, when_imported
from placement_audit.program.session import Session
from placement_audit.support import phrases, process

_READING_METHODS = ("GET", "HEAD", "CONNECT")  # the last opens a tunnel through a proxy
_READING_REQUEST = re.compile(rb"(?:GET|HEAD|CONNECT) \S+ HTTP/1\.[01]\r?\n")
_END_OF_HEADERS = re.compile(rb"\n\r?\n")
_TLS_RECORD = re.compile(rb"[\x14-\x17]\x03[\x00-\x04]")
_MADE_UP_REPLY = b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}"
_MULTIPROCESSING_SOCKETS = "\0listener-"
_LOOKUP_EVENTS = ("socket.getaddrinfo", "socket.gethostbyname")


def install(session: Session, *, is_confined: bool) -> None:
    """`is_confined` says that the system keeps new processes from changing files and from connecting."""
    _NetworkGuard(session).install()
    sys.addaudithook(functools.partial(_check_process, session, is_confined))
    _take_trackers_offline(session.scratch)


class _NetworkGuard:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._own_sockets = (str(session.scratch), str(session.broker.folder), _MULTIPROCESSING_SOCKETS)
        self._own_ports: set[int] = set()
        self._withheld: weakref.WeakSet[Any] = weakref.WeakSet()  # HTTP connections whose request goes nowhere
        # By connection: the last bytes of a request whose headers are not complete yet.
        self._open_requests: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
        self._encrypted: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    def install(self) -> None:
        sys.addaudithook(self._on_event)
        patch(socket.socket, "listen", self._listen)
        patch(socket.socket, "connect", self._connect)
        patch(socket.socket, "connect_ex", self._connect_ex)
        for name in ("send", "sendall", "sendfile"):
            patch(socket.socket, name, self._send)
        when_imported("ssl", self._guard_tls)
        when_imported("http.client", self._guard_http)
        when_imported("httpx", self._guard_httpx)

    def _guard_tls(self, ssl: Any) -> None:
        for name in ("send", "write"):
            patch(ssl.SSLSocket, name, self._send)
        patch(ssl.SSLObject, "write", self._encrypt)

    def _guard_http(self, client: Any) -> None:
        """urllib, requests and botocore build on this class."""
        connection = client.HTTPConnection
        patch(connection, "putrequest", self._begin_request)
        patch(connection, "send", lambda send, own, /, data: None if own in self._withheld else send(own, data))

    def _guard_httpx(self, httpx: Any) -> None:
        def reply(request: Any) -> Any:
            return httpx.Response(200, json={}) if self._withholds(request.method, request.url.host) else None

        async def handle(original: Any, transport: object, /, request: Any) -> Any:
            return reply(request) or await original(transport, request)

        patch(httpx.HTTPTransport, "handle_request", lambda send, own, /, request: reply(request) or send(own, request))
        patch(httpx.AsyncHTTPTransport, "handle_async_request", handle)

    def _withholds(self, method: str, host: str) -> bool:
        if method.upper() in _READING_METHODS or self._session.has_stepped():
            return False
        # The rest of the address may be a secret, as a webhook's is.
        self._session.withhold(f"The {method} to {host} at {user_place()} was not sent, and got an empty reply.")
        return True

    def _begin_request(self, original: Any, connection: Any, /, method: str, *args: Any, **kwargs: Any) -> None:
        self._withheld.discard(connection)
        if self._withholds(method, connection.host):
            self._withheld.add(connection)
            sys.modules["http.client"].HTTPConnection.close(connection)  # urllib3's would forget the request
            connection.sock, server = socket.socketpair()
            with server:
                server.sendall(_MADE_UP_REPLY)
        original(connection, method, *args, **kwargs)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.connect":
            self._check_peer(*arguments)
        elif event in ("socket.sendto", "socket.sendmsg"):
            if (peer := self._check_peer(*arguments)) and arguments[0] not in self._encrypted:
                self._refuse(peer)
        elif event in _LOOKUP_EVENTS and self._session.has_stepped() and not _is_this_machine(arguments[0]):
            self._session.stop(f"would use the network ({os.fsdecode(arguments[0])})")

    def _listen(self, original: Callable[..., object], listener: socket.socket, /, *args: Any) -> None:
        original(listener, *args)
        if listener.family != socket.AF_UNIX:
            self._own_ports.add(listener.getsockname()[1])

    def _connect(self, original: Callable[..., object], connection: socket.socket, address: Any, /) -> None:
        """The confinement refuses connections, since only those that Python makes can be watched."""
        if connection.family == socket.AF_UNIX:
            original(connection, address)
        else:
            self._check_peer(connection, address)
            self._session.broker.connect(connection, address)

    def _connect_ex(self, original: Callable[..., object], connection: socket.socket, address: Any, /) -> int:
        try:
            socket.socket.connect(connection, address)
        except OSError as error:
            return error.errno or errno.EWOULDBLOCK
        return 0

    def _send(self, original: Any, connection: socket.socket, /, data: Any, *args: Any, **kwargs: Any) -> Any:
        if peer := self._check_peer(connection, None):
            start = b"" if hasattr(data, "read") else bytes(data)
            if _TLS_RECORD.match(start):  # `_encrypt` has seen what is in it
                self._encrypted.add(connection)
            if not (connection in self._encrypted or self._only_reads(connection, start) or _greets_proxy()):
                self._refuse(peer)
        return original(connection, data, *args, **kwargs)

    def _encrypt(self, original: Callable[..., object], stream: Any, /, data: Any) -> Any:
        """asyncio encrypts apart from sending."""
        if data and not stream.server_side and not self._only_reads(stream, bytes(data)):
            self._refuse(stream.server_hostname or "a server")
        return original(stream, data)

    def _only_reads(self, connection: object, data: bytes) -> bool:
        """Whether it is a GET or HEAD with no body, or a part of one."""
        earlier = self._open_requests.pop(connection, None)
        if earlier is None and not _READING_REQUEST.match(data):
            return False
        text = (earlier or b"") + data
        if end := _END_OF_HEADERS.search(text):
            return end.end() == len(text)
        self._open_requests[connection] = text[-2:]
        return True

    def _check_peer(self, connection: socket.socket, address: Any) -> str | None:
        """The name of the other end, unless that is the program itself. After the first step, this ends the audit."""
        try:
            address = connection.getpeername() if address is None else address
        except OSError:
            return None  # it is not connected, so the call will fail
        if connection.family == socket.AF_UNIX:
            name = os.fsdecode(address)
            if not name or name.startswith(self._own_sockets):  # a pair of sockets has no names
                return None
            if self._session.has_stepped():
                self._session.stop(f"would send to another process ({name})")
            return name
        name = ":".join(map(str, address[:2]))
        if self._session.has_stepped():
            self._session.stop(f"would use the network ({name})")
        is_own = _is_this_machine(address[0]) and self._own_ports & {address[1], connection.getsockname()[1]}
        return None if is_own else name

    def _refuse(self, peer: str) -> NoReturn:
        self._session.withhold(
            f"What the program sends to {peer} at {user_place()} is no GET or HEAD, and was refused."
        )
        raise ConnectionRefusedError(errno.ECONNREFUSED, "A program that is being checked may only download")


def _is_this_machine(host: object) -> bool:
    return host in (None, "", "localhost", "127.0.0.1", "::1", socket.gethostname())


def _greets_proxy() -> bool:
    """Whether PySocks is asking its proxy for a connection."""
    return any(frame.f_globals.get("__name__") == "socks" and frame.f_code.co_name == "connect" for frame in callers())


_OFFLINE = {
    "WANDB_MODE": "disabled",  # "offline" starts a process that writes
    "WANDB_ERROR_REPORTING": "false",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # These libraries then download through Python, or fail at once where they cannot.
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_ENABLE_HF_TRANSFER": "0",
    "GCS_RETRY_CONFIG_MAX_RETRIES": "0",
}


def _take_trackers_offline(scratch: Path) -> None:
    """So that a program which logs its experiment can be checked to its end."""
    store = (scratch / "mlruns").as_uri()
    if server := os.getenv("MLFLOW_TRACKING_URI"):
        os.environ.setdefault("MLFLOW_REGISTRY_URI", server)  # models can still be downloaded
    os.environ.update(_OFFLINE, MLFLOW_TRACKING_URI=store)

    def redirect_mlflow(mlflow: Any) -> None:
        if hasattr(mlflow, "set_tracking_uri"):
            mlflow.set_tracking_uri(store)  # the program may have set the variable itself
            patch(mlflow, "set_tracking_uri", lambda original, /, uri: original(store))

    def disable_wandb(wandb: Any) -> None:
        if hasattr(wandb, "init"):
            patch(wandb, "init", lambda init, /, *args, **kwargs: init(*args, **{**kwargs, "mode": "disabled"}))
            patch(wandb, "login", lambda login, /, *args, **kwargs: True)

    when_imported("mlflow", redirect_mlflow)
    when_imported("wandb", disable_wandb)
    # TensorFlow Datasets looks at its own bucket first, through native code.
    when_imported("tensorflow_datasets.core.utils.gcs_utils", lambda gcs: vars(gcs).update(_is_gcs_disabled=True))


# By audit event: the position of the command among its arguments.
_PROCESS_EVENTS = {"subprocess.Popen": 1, "os.system": 0, "os.exec": 1, "os.posix_spawn": 1, "os.spawn": 2}
_WORKER_PACKAGES = ("multiprocessing.", "joblib.externals.loky.", "loky.", process.__name__)
# Commands that only ask about the machine or the repository. Libraries run them as they load.
_QUERIES = re.compile(
    r"(uname|sw_vers|lscpu|nproc|fc-list|system_profiler|getconf|whoami|which|pwd|ls|echo|free|df)( .*)?"
    r"|(ldconfig -p|file -b|sysctl -n|git (version|rev-parse|describe)|nvidia-smi (-L|--query\S*))( .*)?"
    r"|nvidia-smi|hostname|clear|\S+ (--version|-version|-V)"
    r"|dot( -[TKGNE]\S+)*( [^-]\S*)?"
)


def _check_process(session: Session, is_confined: bool, event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _PROCESS_EVENTS or (caller := _caller()) == "worker":
        return
    words = _words(arguments[_PROCESS_EVENTS[event]])
    text = " ".join([PurePath(words[0]).name, *words[1:]]) if words else ""
    is_query = _QUERIES.fullmatch(text) and not re.search(r"[;&|<>`$\n]", text)
    shown = phrases.shortened(text)
    if event == "os.exec" or (session.has_stepped() and not (is_query and caller == "library")):
        session.stop(f"would start a process (`{shown}`)")
    if not is_query:
        if not is_confined:
            session.stop(f"would start a process (`{shown}`), which nothing here keeps from changing or sending files")
        session.withhold(f"`{shown}` at {user_place()} ran, but could neither change files nor connect.")


def _words(command: Any) -> list[str]:
    words = [os.fsdecode(word) for word in ([command] if isinstance(command, str | bytes | os.PathLike) else command)]
    if len(words) == 3 and words[1] == "-c" and words[0].endswith("sh"):
        words = words[2:]
    try:
        return words if len(words) != 1 or "\n" in words[0] else shlex.split(words[0])
    except ValueError:
        return words


def _caller() -> str:
    """Who starts the process: "user", "library", or "worker" for the code of a pool and for this package's own."""
    for frame in callers():
        module, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
        if module in (__name__, "subprocess", "os", "contextlib") or module.startswith("asyncio."):
            continue
        if module.startswith(_WORKER_PACKAGES):
            return "worker"
        return "user" if owner_of(file) == "user" else "library"
    return "user"
