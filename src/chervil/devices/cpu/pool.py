"""The process's one thread pool. Its threads are Python's, but run in native code, without the GIL."""

import contextlib
import ctypes
import sys
import threading
from pathlib import Path

import numpy as np

from chervil.devices.cpu import llvm
from chervil.forking import at_fork
from chervil.ir.target import CpuTarget

MAX_THREADS = 256
MAILBOX_SLOTS = 96 + 32 * MAX_THREADS
MAX_SPINS = 8192  # after a run, before a thread sleeps: a fraction of a millisecond
LAUNCH_COUNT_SLOT, YIELD_SLOT, SLEEP_SLOT = 4, 48, 49


def machine_source(target: CpuTarget) -> str:
    """The interpreter and the threads' loop. Every compiled plan carries them, so that loading compiles nothing."""
    arm = "arm" if target.triple.startswith("armv7") else "aarch64"
    hint = f"@llvm.{arm}.hint(i32 1)" if "+neon" in target.features else "@llvm.x86.sse2.pause()"
    source = Path(__file__).with_name("machine.ll").read_text("ascii").replace("\n  $pause", f"\n  call void {hint}")
    return f"{source}\ndeclare void {hint.replace(' 1)', ')')}\n"


class ThreadPool:
    def __init__(self, machine: bytes, target: CpuTarget) -> None:
        self._library = llvm.JitLibrary([machine], ["execute", "serve"], target)
        int64 = ctypes.c_int64
        self.execute = ctypes.CFUNCTYPE(int64, int64, int64)(self._library.address("execute"))
        self._serve = ctypes.CFUNCTYPE(None, int64, int64, int64)(self._library.address("serve"))
        self._storage = np.zeros(MAILBOX_SLOTS + 16, np.int64)
        self._mailbox = self._storage[-self._storage.ctypes.data % 128 // 8 :]
        self.mailbox, self.slots = self._mailbox.ctypes.data, self._mailbox.data
        self._reset()
        at_fork(after_in_child=self._reset)

    def wake(self, threads: int) -> None:
        """A run does not wait for its threads: it steals the tasks of any that is late."""
        if len(self._wakeups) < threads - 1:
            self._grow(threads)
        for wakeup in self._wakeups[: threads - 1]:
            if wakeup.locked():
                with contextlib.suppress(RuntimeError):  # another run woke it first
                    wakeup.release()

    def _reset(self) -> None:
        self._wakeups: list[threading.Lock] = []
        self._growing = threading.Lock()
        self._mailbox[:] = 0
        if sys.platform == "win32":
            functions = [ctypes.windll.kernel32.SwitchToThread] * 2  # its shortest sleep can take 16 ms
        else:
            functions = [ctypes.CDLL(None).sched_yield, ctypes.CDLL(None).usleep]
        self._mailbox[[YIELD_SLOT, SLEEP_SLOT]] = [ctypes.cast(x, ctypes.c_void_p).value or 0 for x in functions]

    def _grow(self, threads: int) -> None:
        with self._growing, contextlib.suppress(RuntimeError):  # when the system has no more threads, go on with fewer
            while (number := len(self._wakeups) + 1) < threads:
                lock = threading.Lock()
                threading.Thread(target=self._work, args=(number, lock), name=f"chervil-{number}", daemon=True).start()
                self._wakeups.append(lock)

    def _work(self, number: int, wakeup: threading.Lock) -> None:
        while wakeup.acquire():
            self._serve(self.mailbox, number, MAX_SPINS)


_pools: dict[None, ThreadPool] = {}


def shared_pool(machine: bytes, target: CpuTarget) -> ThreadPool:
    return _pools.get(None) or _pools.setdefault(None, ThreadPool(machine, target))
