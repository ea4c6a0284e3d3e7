"""Chrome's trace event format, which Perfetto and ONNX Runtime's tools read."""

import os
import threading
from collections.abc import Iterable
from typing import Any, TypeAlias

from chervil.devices.timing import Span, Timing

Event: TypeAlias = dict[str, Any]


def in_order(timings: Iterable[Timing]) -> list[tuple[int, Span]]:
    """Every call, by its start, with the position of its timing."""
    return sorted(((n, span) for n, x in enumerate(timings) for span in x.spans), key=lambda call: call[1].began)


def event(phase: str, name: str, details: dict[str, Any]) -> Event:
    """Of this thread."""
    return {"pid": os.getpid(), "tid": threading.get_native_id(), "ph": phase, "name": name, "args": details}


def complete_event(category: str, name: str, start: float, stop: float, details: dict[str, Any]) -> Event:
    """The times are in microseconds."""
    return {"cat": category, **event("X", name, details), "ts": start, "dur": round(stop - start, 3)}
