"""One model's memory on a GPU. Weights go there when they are first needed, and are evicted when memory is short."""

import threading
import weakref
from collections.abc import Collection
from typing import Protocol

import numpy as np

from chervil.devices.gpu.driver import Block, DeviceArray, Driver, OutOfMemory, rounded
from chervil.errors import DeviceError
from chervil.ir.dtypes import Array

# A weight is split until it takes no more than one of so many parts of the memory.
WEIGHT_SHARE = 8


class Holder(Protocol):
    def drop_working_memory(self) -> None: ...


class Weight:
    """Plans that have a constant in common hold one of these."""

    def __init__(self, array: Array) -> None:
        self.data = array.reshape(-1).view(np.uint8)
        self.block: Block | None = None
        self.last_used = 0


class Allocator:
    """It counts each block from its allocation until it is freed, or handed to the caller as a result.

    Runs of one model take turns, by `lock`, and call this inside `with driver:`.
    """

    def __init__(self, driver: Driver, budget: int | None) -> None:
        self.driver, self.budget = driver, budget
        self.limit = min(filter(None, (budget, driver.capacity)), default=None)
        self.lock = threading.RLock()  # it knows its owner, so a run can release it after any interrupt
        self.peak_bytes = self.uploaded_bytes = self._taken = self._clock = 0
        self.holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self.running: Holder | None = None
        self._counted: dict[weakref.ref[Block], int] = {}
        self._gone: list[weakref.ref[Block]] = []
        self._weights: weakref.WeakValueDictionary[tuple[int, int], Weight] = weakref.WeakValueDictionary()

    @property
    def taken_bytes(self) -> int:
        return self._taken - sum(self._counted.get(block, 0) for block in self._gone)

    def weight(self, array: Array) -> Weight:
        return self._weights.setdefault((array.ctypes.data, array.nbytes), Weight(array))

    def resident(self, weight: Weight, beside: Collection[Weight]) -> Block:
        """The weight on the device. Those `beside` it are not evicted for it."""
        if weight.block is None:
            block = self.take(weight.data.size, beside)
            self.driver.write(block, weight.data)
            weight.block, self.uploaded_bytes = block, self.uploaded_bytes + weight.data.size
        self._clock += 1
        weight.last_used = self._clock
        return weight.block

    def take(self, nbytes: int, keep: Collection[Weight]) -> Block:
        is_allowed = (size := rounded(nbytes)) <= self.driver.target.max_buffer_bytes
        while True:
            if self.limit is not None and self._taken + size > self.limit and is_allowed:
                self._evict(self.limit - size, keep)
                self.expect_capacity(self._taken + size)
            try:
                block = self.driver.allocate(nbytes)
                break
            except OutOfMemory:
                before = self._taken
                self._evict(before - max(size, before // 8), keep)
                if self._taken == before:
                    problem = f"the run needs at least {before + size:,} bytes"
                    raise DeviceError(f"{self.driver.target.description} is out of memory: {problem}") from None
        self._forget_gone(wait=False)
        self._counted[weakref.ref(block, self._gone.append)] = size
        self._taken += size
        self.peak_bytes = max(self.peak_bytes, self._taken)
        return block

    def upload(self, array: Array, is_blank: bool) -> DeviceArray:
        """A tensor that belongs to the caller. Unlike the other methods, this takes the locks itself."""
        with self.driver:  # after a fork it raises, where the lock may never come free
            pass
        with self.lock, self.driver:
            self.hand_over(block := self.take(array.nbytes, ()))
            if not is_blank:
                self.driver.write(block, array.reshape(-1).view(np.uint8))
        return DeviceArray(block, array.dtype, array.shape)

    def hand_over(self, block: Block) -> None:
        self._taken -= self._counted.pop(weakref.ref(block), 0)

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
        """Free what can go until `limit` bytes are taken: other plans' working memory first, then weights."""
        for holder in list(self.holders):
            if holder is not self.running and self.taken_bytes > limit:
                holder.drop_working_memory()
        # A run reads its weights in a cycle, so the one that was used last is needed last.
        idle = [x for x in self._weights.values() if x.block is not None and x not in keep]
        excess = self.taken_bytes - limit
        for weight in sorted(idle, key=lambda weight: -weight.last_used):
            if excess > 0:
                excess -= rounded(weight.data.size)
                weight.block = None
        self._forget_gone(wait=True)

    def _forget_gone(self, wait: bool) -> None:
        """A dropped block is still there until the work that uses it is done, which matters only under a budget."""
        if self._gone and (wait or self.budget is not None):
            with self.driver:  # frees them
                self.driver.finish()
        while self._gone:
            self._taken -= self._counted.pop(self._gone.pop(), 0)
