"""Makes a fork safe while another thread compiles: no lock may be held by a thread that the child lacks."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")
_LAZY_PACKAGES = ("chervil", "llvmlite", "ml_dtypes", "onnx")
_MAX_WAIT_SECONDS = 5


def at_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is one. The `before` handlers run in reverse, so this file's is last."""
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


def _finish_imports() -> None:
    """The compiler is imported on first use, and a module's lock is held meanwhile.

    The wait is bounded, since that import may need a lock that another library has already taken for the fork.
    """
    deadline, locks = time.monotonic() + _MAX_WAIT_SECONDS, vars(sys.modules["_frozen_importlib"])["_module_locks"]
    while any(name.partition(".")[0] in _LAZY_PACKAGES for name in list(locks)) and time.monotonic() < deadline:
        time.sleep(0.001)


at_fork(before=_finish_imports)
