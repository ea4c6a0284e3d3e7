"""Streams, and the order of their accesses to memory.

A stream numbers its operations. Memory remembers the last ones that used it, so a stream waits for another only where
they share memory, one of them writes it, and the host has not yet seen the earlier access finish.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from cuda.bindings import driver as bindings

from chervil.devices.cuda.api import Call


@dataclass(eq=False, slots=True)
class Resource:
    """Memory, a module or a graph."""

    release: Callable[[], object] | None  # once no work uses it; None for the pool's memory
    address: int = 0
    nbytes: int = 0
    is_exported: bool = False  # so other libraries' streams may use it
    is_tracked: bool = True  # or else `uses` may lack those of any of our streams
    written: tuple[Stream, int] | None = None
    uses: dict[Stream, int] = field(default_factory=dict)  # each stream's last, since that write

    @property
    def is_idle(self) -> bool:
        return all(number <= stream.done for stream, number in self.uses.items())


class Stream:
    """Call its methods under the driver's lock. `wait` is a `Call` that releases the lock meanwhile."""

    def __init__(self, call: Call, wait: Call) -> None:
        self._call, self._wait = call, wait
        self.handle = call("cuStreamCreate", int(bindings.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._event = call("cuEventCreate", int(bindings.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self.queued = self.done = 0  # operations
        self._awaited: dict[Stream, int] = {}

    def access(self, used: Iterable[Resource], written: Iterable[Resource] = ()) -> None:
        """Order the next operation, which must be queued before the lock is released. `used` includes `written`."""
        self.queued = number = self.queued + 1
        for memory in used:
            if self not in memory.uses and memory.written:
                self._wait_for(*memory.written)
            memory.uses[self] = number
        write = self, number
        for memory in written:
            if len(memory.uses) > 1:
                for use in memory.uses.items():
                    self._wait_for(*use)
                memory.uses = {self: number}
            memory.written = write

    def precede(self, handle: object) -> None:
        """Make another stream wait for all that is queued here."""
        self._call("cuEventRecord", self._event, self.handle)
        self._call("cuStreamWaitEvent", handle, self._event, 0)

    def synchronize(self) -> None:
        if (queued := self.queued) > self.done:
            self._wait("cuStreamSynchronize", self.handle)
            self.done = max(self.done, queued)

    def _wait_for(self, other: Stream, number: int) -> None:
        if other is not self and number > max(other.done, self._awaited.get(other, 0)):
            other.precede(self.handle)
            self._awaited[other] = other.queued
