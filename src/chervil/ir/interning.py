"""Hash-consing: one object for each key, for as long as anything holds it."""

import threading
from collections.abc import Hashable
from typing import Any, TypeVar
from weakref import ref

from chervil.forking import at_fork

_T = TypeVar("_T")
_MIN_LIMIT = 2048


class InternTable:
    """Weak references, of which the dead are swept out whenever their number has doubled.

    A `WeakValueDictionary` runs Python code for each death, and would make a new size cost half as much again.
    `references.get(identity, nothing)()` finds an object without a lock.
    """

    def __init__(self) -> None:
        self.references: dict[Hashable, ref[Any]] = {}
        self._limit = _MIN_LIMIT
        self._unlock()
        at_fork(after_in_child=self._unlock)

    def add(self, identity: Hashable, made: _T) -> _T:
        """`made`, unless another thread was first."""
        with self._lock:
            known: _T | None = self.references.get(identity, nothing)()
            if known is not None:
                return known
            self.references[identity] = ref(made)
            if len(self.references) > self._limit:
                self.sweep()
        return made

    def sweep(self) -> None:
        with self._lock:
            self.references = {key: x for key, x in list(self.references.items()) if x() is not None}
            self._limit = 2 * len(self.references) + _MIN_LIMIT

    def _unlock(self) -> None:
        self._lock = threading.RLock()


def nothing() -> None:
    return None
