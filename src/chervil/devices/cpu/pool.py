"""The process's one pool of workers. They are Python threads that live in native code, without the GIL."""

import contextlib
import ctypes
import os
import sys
import threading
from pathlib import Path

import numpy as np

from chervil.devices.cpu import llvm
from chervil.ir.target import CpuTarget

MAX_THREADS = 256
BOARD_WORDS = 96 + 32 * MAX_THREADS
_PATIENCE = 8192  # turns of the spin loop after a run, a fraction of a millisecond, before a worker sleeps
_YIELD_WORD = 48


def machine_source(target: CpuTarget) -> str:
    """The interpreter and the workers' loop, which every compiled plan carries so that loading compiles nothing."""
    arm = "arm" if target.triple.startswith("armv7") else "aarch64"
    hint = f"@llvm.{arm}.hint(i32 1)" if "+neon" in target.features else "@llvm.x86.sse2.pause()"
    source = Path(__file__).with_name("machine.ll").read_text("ascii").replace("\n  $pause", f"\n  call void {hint}")
    return f"{source}\ndeclare void {hint.replace(' 1)', ')')}\n"


class Pool:
    def __init__(self, machine: bytes, target: CpuTarget) -> None:
        self._library = llvm.Library([machine], ["execute", "serve"], target)
        word = ctypes.c_int64
        self.execute = ctypes.CFUNCTYPE(word, word, word)(self._library.address("execute"))
        self._serve = ctypes.CFUNCTYPE(None, word, word, word)(self._library.address("serve"))
        self._words = np.zeros(BOARD_WORDS + 16, np.int64)
        self._board = self._words[-self._words.ctypes.data % 128 // 8 :]
        self.board = self._board.ctypes.data
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def wake(self, threads: int) -> None:
        """A run does not wait for its workers: it does the share of any that is late."""
        if len(self._alarms) < threads - 1:
            self._grow(threads)
        for alarm in self._alarms[: threads - 1]:
            if alarm.locked():
                with contextlib.suppress(RuntimeError):  # another run woke it first
                    alarm.release()

    def _reset(self) -> None:
        self._alarms: list[threading.Lock] = []
        self._growing = threading.Lock()
        self._board[:] = 0
        if sys.platform == "win32":
            offer = ctypes.windll.kernel32.SwitchToThread
        else:
            offer = ctypes.CDLL(None).sched_yield
        self._board[_YIELD_WORD] = ctypes.cast(offer, ctypes.c_void_p).value or 0

    def _grow(self, threads: int) -> None:
        with self._growing, contextlib.suppress(RuntimeError):  # when the system has no more threads, go on with fewer
            while (number := len(self._alarms) + 1) < threads:
                alarm = threading.Lock()
                threading.Thread(target=self._work, args=(number, alarm), name=f"chervil-{number}", daemon=True).start()
                self._alarms.append(alarm)

    def _work(self, number: int, alarm: threading.Lock) -> None:
        while alarm.acquire():
            self._serve(self.board, number, _PATIENCE)


_pools: dict[None, Pool] = {}


def shared_pool(machine: bytes, target: CpuTarget) -> Pool:
    return _pools.get(None) or _pools.setdefault(None, Pool(machine, target))
