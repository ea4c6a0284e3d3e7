"""One model's memory on a GPU. Weights go there when they are first needed, and are evicted when memory is short."""

import threading
import weakref
from collections.abc import Callable, Collection
from itertools import count
from typing import Protocol, TypeVar

import numpy as np

from chervil.devices.gpu.driver import Block, DeviceArray, Driver, OutOfMemory, rounded
from chervil.errors import DeviceError
from chervil.ir.dtypes import Array

# A weight is sharded until no shard exceeds the memory limit divided by this.
WEIGHT_SHARE = 8
_T = TypeVar("_T")


class _MemoryContention(Exception):
    """Memory is short while other runs hold some, so this run must start again, alone."""


class Holder(Protocol):
    """A workspace, as eviction sees it."""

    def drop_working_memory(self) -> None: ...

    def drop_weights(self) -> None:
        """Let go of the weights' blocks, some of which are being evicted."""


class Weight:
    """A constant, and its block while it is resident. Plans with the same constant share one of these."""

    def __init__(self, array: Array) -> None:
        self.data = array.reshape(-1).view(np.uint8)
        self.block: Block | None = None
        self.last_used = 0


class Allocator:
    """It counts each block from its allocation until it is freed, or handed to the caller as a result.

    Each run holds one of `concurrency` turns (locks), and calls this inside `with driver:`. Runs are serialised under
    a budget, and once they have competed for memory.
    """

    def __init__(self, driver: Driver, budget: int | None) -> None:
        self.driver, self.budget = driver, budget
        self.limit = min(filter(None, (budget, driver.capacity)), default=None)
        self.concurrency, self.has_evicted = 1 if budget is not None else driver.max_concurrent_runs, False
        # An RLock knows its owner, so a run can release it after any interrupt.
        self._turns, self._waiters = [threading.RLock() for _ in range(self.concurrency)], count()
        self.peak_bytes = self.uploaded_bytes = self._allocated = self._clock = 0
        self.holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self.running: dict[int, Holder | None] = {}  # by turn
        self._counted: dict[weakref.ref[Block], int] = {}
        self._freed: list[weakref.ref[Block]] = []
        self._weights: weakref.WeakValueDictionary[tuple[int, int], Weight] = weakref.WeakValueDictionary()

    @property
    def allocated_bytes(self) -> int:
        return self._allocated - sum(self._counted.get(block, 0) for block in self._freed)

    def in_turn(self, work: Callable[[int], _T], check: Callable[[], None] = lambda: None) -> _T:
        """Call `work` with a free turn, and `check` while there is none. If memory is short, `work` starts again."""
        self.driver.expect_open()  # after a fork, a turn may never come free
        while True:
            for attempt in range((turns := self.concurrency) + 1):
                turn, timeout = (attempt, 0.0) if attempt < turns else (next(self._waiters) % turns, 0.02)
                try:
                    if self._turns[turn].acquire(timeout=timeout) and turn < self.concurrency:
                        return self._with_turn(work, turn)
                except _MemoryContention:
                    break
                finally:
                    try:  # noqa: SIM105, since an interrupt could come inside `suppress`
                        self._turns[turn].release()
                    except RuntimeError:  # this thread never got it
                        pass
            check()

    def _with_turn(self, work: Callable[[int], _T], turn: int) -> _T:
        try:
            self.running[turn] = None
            if self.concurrency == 1 and turn == 0:
                for other in self.running.keys() - {turn}:  # they began before memory was short
                    with self._turns[other]:
                        self.running.pop(other, None)
            return work(turn)
        finally:
            self.running.pop(turn, None)

    def weight(self, array: Array) -> Weight:
        return self._weights.setdefault((array.ctypes.data, array.nbytes), Weight(array))

    def resident(self, weight: Weight, keep: Collection[Weight]) -> Block:
        """The weight on the device. Those in `keep` are not evicted for it."""
        if weight.block is None:
            block = self.allocate(weight.data.size, keep)
            self.driver.write(block, weight.data)
            self.uploaded_bytes += weight.data.size
            weight.block = weight.block or block  # another run may have uploaded it meanwhile
        self._clock += 1
        weight.last_used = self._clock
        return weight.block

    def allocate(self, nbytes: int, keep: Collection[Weight]) -> Block:
        """A counted block. To make room, it evicts any weight that is not in `keep`."""
        is_allowed = (size := rounded(nbytes)) <= self.driver.target.max_buffer_bytes
        while True:
            if self.limit is not None and self._allocated + size > self.limit and is_allowed:
                self._evict(self.limit - size, keep)
                self.expect_capacity(self._allocated + size)
            try:
                block = self.driver.allocate(nbytes)
                break
            except OutOfMemory:
                before = self._allocated
                self._evict(before - max(size, before // 8), keep)
                if self._allocated == before:
                    problem = f"the run needs at least {before + size:,} bytes"
                    raise DeviceError(f"{self.driver.target.description} is out of memory: {problem}") from None
        self._uncount_freed(wait=False)
        self._counted[weakref.ref(block, self._freed.append)] = size
        self._allocated += size
        self.peak_bytes = max(self.peak_bytes, self._allocated)
        return block

    def upload(self, array: Array, is_blank: bool) -> DeviceArray:
        """A tensor that belongs to the caller. Unlike the other methods, this takes the locks itself."""

        def work(turn: int) -> DeviceArray:
            with self.driver:
                self.disown(block := self.allocate(array.nbytes, ()))
                if not is_blank:
                    self.driver.write(block, array.reshape(-1).view(np.uint8))
            return DeviceArray(block, array.dtype, array.shape)

        return self.in_turn(work)

    def disown(self, block: Block) -> None:
        """Stop counting a block that now belongs to the caller."""
        self._allocated -= self._counted.pop(weakref.ref(block), 0)

    def expect_capacity(self, nbytes: int) -> None:
        if self.limit is None or nbytes <= self.limit:
            return
        if self.limit != self.budget:
            problem = f"the run needs at least {nbytes:,} bytes, with its weights streamed"
            raise DeviceError(f"{self.driver.target.description} has {self.limit:,} bytes of memory, but {problem}")
        # With a larger budget, weights are cut into larger chunks.
        enough = -(-nbytes * WEIGHT_SHARE // (WEIGHT_SHARE - 2) // 10**4) * 10**4
        problem = f"the run needs {nbytes:,} bytes at once, with its weights streamed; try memory_budget={enough}"
        raise DeviceError(f"a memory_budget of {self.budget:,} bytes is too small: {problem}")

    def _evict(self, limit: int, keep: Collection[Weight]) -> None:
        """Free what can go until `limit` bytes are allocated: other plans' working memory first, then weights."""
        if len(self.running) > 1:
            self.concurrency = 1
            raise _MemoryContention
        self.has_evicted = True
        for holder in list(self.holders):
            if holder not in list(self.running.values()) and self.allocated_bytes > limit:
                holder.drop_working_memory()
        # A run reads its weights in a cycle, so the one that was used last is needed last.
        idle = [x for x in self._weights.values() if x.block is not None and x not in keep]
        if (excess := self.allocated_bytes - limit) > 0:
            for holder in list(self.holders):
                holder.drop_weights()
        for weight in sorted(idle, key=lambda weight: -weight.last_used):
            if excess > 0:
                excess -= rounded(weight.data.size)
                weight.block = None
        self._uncount_freed(wait=True)

    def _uncount_freed(self, wait: bool) -> None:
        """A dropped block is still there until the work that uses it is done, which matters only under a budget."""
        if self._freed and (wait or self.budget is not None):
            with self.driver:  # frees them
                self.driver.finish()
        while self._freed:
            self._allocated -= self._counted.pop(self._freed.pop(), 0)
