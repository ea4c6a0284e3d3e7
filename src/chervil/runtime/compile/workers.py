"""Spreads a compilation over cores. Python lowers on one, while threads run what releases the GIL on the others:
LLVM, NVRTC, and the packing, hashing and writing of weights.

Threads need no `__main__` guard, cannot outlive the process, and share one copy of LLVM and of the weights.
"""

import gc
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from chervil.forking import at_fork

# One thread of Python keeps no more than this many busy.
_MAX_THREADS = 8
# A waiting job holds a parsed module, so past this many the caller runs one itself.
_MAX_WAITING = 64
# A thread that returns from native code waits this long for the GIL. Python's own 5 ms would idle it half the time.
_SWITCH_SECONDS = 0.0002
# Compiling makes many objects and little cyclic garbage, and a full collection walks all of the program's objects.
_GC_THRESHOLDS = (100_000, 1000, 1000)


class Workers:
    """Runs jobs on `threads` threads, the caller's included. A thread ends when no job waits."""

    def __init__(self, threads: int) -> None:
        self._spare = min(threads, _MAX_THREADS) - 1
        self._waiting: deque[Callable[[], object]] = deque()
        self._threads: list[threading.Thread] = []
        self._errors: list[BaseException] = []

    def __enter__(self) -> Self:
        _python_settings.tune()
        return self

    def __exit__(self, *_: object) -> None:
        """After an error or Ctrl-C, only the jobs that have begun are finished."""
        self._waiting.clear()
        _python_settings.restore()
        for thread in self._threads:
            thread.join()

    def submit(self, job: Callable[[], object]) -> None:
        self._waiting.append(job)
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) < self._spare:
            with suppress(RuntimeError):  # a container may allow no more threads
                (thread := threading.Thread(target=self._work, name="chervil-compile")).start()
                self._threads.append(thread)
        while len(self._waiting) > (_MAX_WAITING if self._threads else 0):
            self._run_one()

    def finish(self, jobs: Iterable[Callable[[], object]] = (), on_job: Callable[[], None] = lambda: None) -> None:
        """Run these jobs and all that wait, and raise the first error. `on_job` is called on the caller's thread."""
        for job in jobs:
            self.submit(job)
        while self._run_one():
            on_job()
        for thread in self._threads:
            thread.join()
        if self._errors:
            raise self._errors.pop(0)

    def _run_one(self) -> bool:
        try:
            job = self._waiting.popleft()
        except IndexError:
            return False
        job()
        return True

    def _work(self) -> None:
        try:
            while self._run_one():
                pass
        except BaseException as error:
            self._errors.append(error)


class _PythonSettings:
    """The GIL's switch interval and the collector's thresholds, changed for as long as any thread compiles."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        at_fork(after_in_child=self._reset)

    def tune(self) -> None:
        with self._lock:
            if not self._users:
                self._saved = interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
                sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
                gc.set_threshold(*_GC_THRESHOLDS if thresholds[0] else thresholds)
            self._users += 1

    def restore(self) -> None:
        with self._lock:
            if self._users == 1:
                sys.setswitchinterval(self._saved[0])
                gc.set_threshold(*self._saved[1])
            self._users = max(self._users - 1, 0)

    def _reset(self) -> None:
        self._lock, self._users = threading.Lock(), min(self._users, 1)
        self.restore()


_python_settings = _PythonSettings()


@contextmanager
def fewer_collections() -> Iterator[None]:
    """For the work around a compilation that makes as many objects."""
    with Workers(1):
        yield
