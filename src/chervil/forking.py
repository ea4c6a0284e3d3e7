"""Makes a fork safe while another thread compiles: no lock may be held by a thread that the child lacks."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")
_MAX_UNLOCKED_CALLS = 64


def at_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is one."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


class cached_property(Generic[_T]):
    """That of functools, without the lock that Python 3.11 holds while the value is computed."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: _T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


class _LlvmGuard:
    """A fork waits until no other thread is inside LLVM, which has locks of its own."""

    def __init__(self) -> None:
        self._reset()
        at_fork(before=self._close, after_in_parent=self._open, after_in_child=self._reset_in_child)

    def _reset(self) -> None:
        self.unlocked_calls = threading.Semaphore(_MAX_UNLOCKED_CALLS)  # those that do without llvmlite's lock
        self._forking, self._held = threading.Lock(), ExitStack()

    def _close(self) -> None:
        self._forking.acquire()
        self._held.callback(self._forking.release)
        for _ in range(_MAX_UNLOCKED_CALLS):
            self._held.enter_context(self.unlocked_calls)
        if lock := _llvmlite_lock():
            self._held.enter_context(lock._lock)

    def _open(self) -> None:
        self._held.pop_all().close()

    def _reset_in_child(self) -> None:
        self._reset()
        if lock := _llvmlite_lock():
            lock._lock = threading.RLock()


def _llvmlite_lock() -> Any:
    library = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    return library and library._lock


def _forget_unfinished_imports() -> None:
    """The compiler is imported on first use. A module that another thread had begun would stay locked."""
    locks = sys.modules["_frozen_importlib"]._module_locks
    for name, reference in list(locks.items()):
        if (lock := reference()) is not None and lock.owner != threading.get_ident():
            del locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


llvm_guard = _LlvmGuard()
at_fork(after_in_child=_forget_unfinished_imports)
