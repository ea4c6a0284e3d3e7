"""A session's profile: a Chrome trace with the events that ONNX Runtime's tools read."""

import json
import os
import threading
import time
import weakref
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from chervil.compat.errors import Fail
from chervil.devices.executable import Timing

_MAX_EVENTS = 1_000_000  # as in ONNX Runtime


class Profile:
    """Its file is written by `end`, or else when the profile is dropped or the process exits."""

    def __init__(self, prefix: str, origin: float) -> None:
        """The times here are those of `perf_counter`."""
        self.start_time_ns, self._origin = time.time_ns() - int((time.perf_counter() - origin) * 1e9), origin
        self._events: list[dict[str, Any]] = []
        self._path = _new_file(prefix)
        self._write = weakref.finalize(self, _write, os.path.abspath(self._path), self._events, os.getpid())

    def add_span(self, name: str, began: float, ended: float | None = None) -> None:
        self._add("Session", name, began, (ended or time.perf_counter()) - began, {})

    def add_run(self, began: float, timings: Iterable[Timing], provider: str) -> None:
        """A kernel's time is summed over a loop's iterations, so the kernels are laid end to end."""
        self.add_span("model_run", began)
        for index, timing in enumerate(timings):
            label, nodes = timing.launch.label, list(timing.launch.origin)
            details = {"op_name": label, "provider": provider, "node_index": str(index), "nodes": nodes}
            details |= {"flops": str(timing.flops), "bytes": str(timing.traffic)}
            self._add("Node", f"{nodes[0] if nodes else label}_kernel_time", began, timing.seconds, details)
            began += timing.seconds

    def end(self) -> str:
        self._write()
        return self._path

    def _add(self, category: str, name: str, began: float, seconds: float, details: dict[str, Any]) -> None:
        if len(self._events) < _MAX_EVENTS:
            start, stop = (int((moment - self._origin) * 1e6) for moment in (began, began + seconds))
            event = {"cat": category, "pid": os.getpid(), "tid": threading.get_native_id(), "ph": "X", "name": name}
            self._events.append({**event, "ts": start, "dur": stop - start, "args": details})


def _new_file(prefix: str) -> str:
    while True:  # another session may start in the same millisecond
        path = f"{prefix}_{datetime.now().strftime('%Y-%m-%d_%H-%M-%S_%f')[:-3]}.json"
        try:
            open(path, "x").close()
        except FileExistsError:
            continue
        except OSError as error:
            raise Fail(f"cannot write the profile {path!r}: {error.strerror}") from None
        return path


def _write(path: str, events: list[dict[str, Any]], owner: int) -> None:
    if os.getpid() != owner:  # a fork leaves the file to its parent
        return
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write("[\n" + ",\n".join(map(json.dumps, events[:])) + "\n]\n")
    except OSError as error:
        raise Fail(f"cannot write the profile {path!r}: {error.strerror}") from None
