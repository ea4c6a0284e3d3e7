"""Tells whoever asked how far compiling has got."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

# Gets a stage's name, the work done and the total, which is 0 when unknown.
Listener: TypeAlias = Callable[[str, int, int], None]

_listener: ContextVar[Listener] = ContextVar("progress", default=lambda stage, done, total: None)


@contextmanager
def reporting(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report_progress(stage: str, done: int = 0, total: int = 0) -> None:
    _listener.get()(stage, done, total)
