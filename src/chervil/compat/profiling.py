"""A session's profile: a Chrome trace with the events that ONNX Runtime's tools read."""

import json
import os
import time
import weakref
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from chervil.compat.errors import Fail
from chervil.devices.timing import Timing
from chervil.ir import dims
from chervil.runtime.trace_events import Event, complete_event, in_order

_MAX_EVENTS = 1_000_000  # as in ONNX Runtime


class Profile:
    """Its file is written by `end`, or else when the profile is dropped or the process exits."""

    def __init__(self, prefix: str, origin: float) -> None:
        """The times here are those of `perf_counter`."""
        self.start_time_ns, self._origin = time.time_ns() - int((time.perf_counter() - origin) * 1e9), origin
        self._events: list[Event] = []
        self._path = _new_file(prefix)
        self._write = weakref.finalize(self, _write, os.path.abspath(self._path), self._events, os.getpid())

    def add_span(self, name: str, began: float, ended: float | None = None) -> None:
        self._add("Session", name, began, (ended or time.perf_counter()) - began, {})

    def add_run(self, began: float, timings: Sequence[Timing], provider: str) -> None:
        self.add_span("model_run", began)
        for index, span in in_order(timings):
            launch = timings[index].launch
            label, nodes = launch.label, list(launch.origin)
            flops, traffic = (str(dims.evaluate(x, span.sizes)) for x in (launch.flops, launch.traffic))
            details = {"op_name": label, "provider": provider, "node_index": str(index), "nodes": nodes}
            details |= {"flops": flops, "bytes": traffic}
            self._add("Node", f"{nodes[0] if nodes else label}_kernel_time", span.began, span.seconds, details)

    def end(self) -> str:
        self._write()
        return self._path

    def _add(self, category: str, name: str, began: float, seconds: float, details: dict[str, Any]) -> None:
        if len(self._events) < _MAX_EVENTS:
            start, stop = (int((moment - self._origin) * 1e6) for moment in (began, began + seconds))
            self._events.append(complete_event(category, name, start, stop, details))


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


def _write(path: str, events: list[Event], owner: int) -> None:
    if os.getpid() != owner:  # a fork leaves the file to its parent
        return
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write("[\n" + ",\n".join(map(json.dumps, events[:])) + "\n]\n")
    except OSError as error:
        raise Fail(f"cannot write the profile {path!r}: {error.strerror}") from None
