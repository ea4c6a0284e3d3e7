"""Finds the OpenVX library, and talks to the process that holds it."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import IO, Any, TypeAlias

from chervil.devices.openvx import api
from chervil.errors import DeviceError
from chervil.frozen import frozen

# Raises when the wait for the driver must end.
CancelCheck: TypeAlias = Callable[[], None]

TIMEOUT_SECONDS = 60
_POLL_SECONDS, _EXIT_WAIT_SECONDS = 0.02, 1
_MAX_LOG_CHARACTERS = 300
_ADVICE = "install the board's OpenVX driver, or set CHERVIL_OPENVX_LIBRARY to the path of its library"


class DriverFailure(DeviceError):
    """The driver failed a request or died of it. The message is a clause about the driver."""


@frozen
class Library:
    path: str
    implementation: str
    version: str
    extensions: tuple[str, ...]
    stamps: tuple[tuple[str, int, int], ...]  # each of its files, with its size and the time of its last change

    @property
    def description(self) -> str:
        return f"{self.implementation}, OpenVX {self.version} with {' and '.join(self.extensions) or 'no extension'}"

    @property
    def is_software(self) -> bool:
        return self.implementation.startswith("khronos.sample")


def timeout_check() -> CancelCheck:
    """For what a driver does at once, unless it hangs."""
    deadline = time.monotonic() + TIMEOUT_SECONDS

    def check() -> None:
        if time.monotonic() > deadline:
            raise DriverFailure(f"it gave no answer in {TIMEOUT_SECONDS} s")

    return check


def find_library() -> Library:
    if not (path := os.environ.get("CHERVIL_OPENVX_LIBRARY") or _on_search_path()):
        raise DeviceError(f"there is no OpenVX library on the system's search path; {_ADVICE}")
    return _described(os.path.abspath(os.path.expanduser(path)) if os.path.dirname(path) else path)


@cache
def _on_search_path() -> str | None:
    from ctypes.util import find_library

    return find_library("openvx") or find_library("OpenVX")  # vendors spell it both ways


@cache
def _described(path: str) -> Library:
    try:
        (name, (major, minor), extensions, files), _ = Process(path).call(["describe"], (), timeout_check())
    except DeviceError as error:
        raise DeviceError(f"{path!r} is no working OpenVX library: {error}; {_ADVICE}") from None
    stamps = [(file, (x := os.stat(file)).st_size, x.st_mtime_ns) for file in files if os.path.exists(file)]
    return Library(path, name, f"{major}.{minor}", tuple(extensions), tuple(stamps))


class Process:
    """One context of a driver, for one thread at a time. The process ends when this object goes."""

    def __init__(self, library: str) -> None:
        environment = dict(os.environ)
        if folder := os.path.dirname(library):  # a driver opens its other libraries by their bare names
            variable = {"win32": "PATH", "darwin": "DYLD_LIBRARY_PATH"}.get(sys.platform, "LD_LIBRARY_PATH")
            environment[variable] = os.pathsep.join(filter(None, (environment.get(variable), folder)))
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._child = subprocess.Popen(
                [sys.executable, "-I", "-S", api.__file__, library],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the parent to answer
            )
        except OSError as error:
            raise DeviceError(f"no process can be started for the OpenVX driver ({error})") from None
        self._parent = os.getpid()
        self.growth = 0  # in bytes, for its user to count
        self.close = weakref.finalize(self, _end, self._child, self._log, self._parent)

    @property
    def is_alive(self) -> bool:
        """A fork does not share it."""
        return self._parent == os.getpid() and self._child.poll() is None

    def call(self, request: Sequence[Any], parts: Sequence[Any], check: CancelCheck) -> tuple[Any, bytearray]:
        """A method of `api.VxContext`, with these buffers as its bytes. If `check` raises, the process is ended."""
        child, replies = self._child, []

        def exchange() -> None:
            assert child.stdin is not None
            with suppress(EOFError, OSError, ValueError):
                api.send(child.stdin, request, parts)
                replies.append(api.receive(child.stdout))

        printed = os.fstat(self._log.fileno()).st_size
        try:
            (thread := threading.Thread(target=exchange, daemon=True)).start()
            while thread.is_alive():
                thread.join(_POLL_SECONDS)
                check()
        except BaseException:
            child.kill()
            self.close()
            raise
        if replies and "result" in replies[0][0]:
            return replies[0][0]["result"], replies[0][1]
        self._log.seek(printed)
        log = " ".join(self._log.read().decode(errors="replace").split())[-_MAX_LOG_CHARACTERS:]
        if not replies:
            self.close()
        problem = replies[0][0]["failure"] if replies else _exit_reason(child.returncode)
        raise DriverFailure(f"{problem}, and it printed {log!r}" if log else problem)


def _exit_reason(status: int) -> str:
    return f"it crashed ({signal.strsignal(-status)})" if status < 0 else f"it ended its process with status {status}"


def _end(child: subprocess.Popen[bytes], log: IO[bytes], parent: int) -> None:
    """The end of its input tells the child to release the context."""
    for file in filter(None, (child.stdin, child.stdout, log)):
        file.close()
    if parent == os.getpid():
        with suppress(subprocess.TimeoutExpired):
            child.wait(_EXIT_WAIT_SECONDS)
        child.kill()
        child.wait()
