"""The contents of a plan's buffers. Each is on the host, on the device or on both, and moves only when it must."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chervil.devices.executable import Objects
from chervil.devices.gpu.driver import Batch, Block, DeviceArray, rounded
from chervil.devices.gpu.memory import Allocator, Weight
from chervil.ir.dtypes import INT64, OBJECT, Array, DType
from chervil.ir.plan import Plan


@dataclass(slots=True)
class _Contents:
    nbytes: int = 0  # that its next use needs
    block: Block | None = None
    is_on_device: bool = False
    data: Array | None = None  # the contents, if the host has them; never written to
    is_borrowed: bool = False  # the block is the caller's


class BatchOperands(NamedTuple):
    positions: dict[int, int]  # of each buffer among the blocks
    weights: list[Weight]
    slots: list[tuple[_Contents, bool]]  # and whether the first use writes
    written: list[_Contents]


class DeviceBuffers:
    """Call its methods inside `with driver:`."""

    def __init__(self, plan: Plan, allocator: Allocator) -> None:
        self._allocator, self._driver = allocator, allocator.driver
        places = ((n, x.place) for n, x in enumerate(plan.buffers) if x.kind == "constant")
        self.weights = {n: allocator.weight(plan.constants[place]) for n, place in places if isinstance(place, int)}
        self._slots = {n: _Contents() for n in range(len(plan.buffers)) if n not in self.weights}
        self._objects = Objects()

    def size(self, buffer: int, nbytes: int) -> None:
        self._slots[buffer].nbytes = nbytes

    def put(self, buffer: int, array: Array | DeviceArray) -> None:
        slot = self._slots[buffer]
        if isinstance(array, DeviceArray):
            slot.block, slot.data, slot.is_on_device, slot.is_borrowed = array.block, None, True, True
            slot.nbytes = 0
        else:
            array = self._objects.handles(array) if array.dtype == OBJECT else np.ascontiguousarray(array)
            slot.data, slot.nbytes, slot.is_on_device = array.reshape(-1).view(np.uint8), array.nbytes, False

    def blocks(self, buffers: Sequence[int], writes: Sequence[bool]) -> list[Block]:
        """For one launch, which replaces what the buffers that it writes held on the host."""
        needed = [self.weights[x] for x in buffers if x in self.weights]
        blocks = []
        for buffer, is_written in zip(buffers, writes):
            if slot := self._slots.get(buffer):
                if is_written:
                    slot.data, slot.is_on_device = None, True
                blocks.append(self._on_device(slot, needed))
            else:
                blocks.append(self._allocator.resident(self.weights[buffer], needed))
        return blocks

    def batch_blocks(self, batch: Batch, operands: BatchOperands) -> list[Block] | None:
        """The blocks that follow a batch's constants, which this sets. None unless its weights are on the device."""
        if not (batch.constants or all(weight.block for weight in operands.weights)):
            return None
        blocks = []
        for slot, starts_written in operands.slots:
            if starts_written:
                slot.data, slot.is_on_device = None, True
            block = slot.block
            is_ready = block is not None and slot.is_on_device and block.nbytes >= slot.nbytes
            blocks.append(block if block and is_ready else self._on_device(slot, ()))
        if not batch.constants or self._allocator.has_evicted:  # then the order of use decides which go next
            if not all(weight.block for weight in operands.weights):
                return None
            batch.constants = [self._allocator.resident(weight, ()) for weight in operands.weights]
        for slot in operands.written:
            slot.data = None
        return blocks

    def batch_operands(self, uses: Sequence[tuple[int, bool]]) -> BatchOperands:
        """For the buffers that a batch uses, in order, and whether it writes each."""
        starts_written = dict(reversed(uses))
        weights = [buffer for buffer in dict(uses) if buffer in self.weights]
        others = [buffer for buffer in dict(uses) if buffer not in self.weights]
        return BatchOperands(
            {buffer: position for position, buffer in enumerate(weights + others)},
            [self.weights[buffer] for buffer in weights],
            [(self._slots[buffer], starts_written[buffer]) for buffer in others],
            [self._slots[buffer] for buffer in {buffer for buffer, is_written in uses if is_written}],
        )

    def copy(self, source: int, destination: int, offset: int, nbytes: int) -> None:
        slot, data = self._slots[destination], self._on_host(source, nbytes)
        if offset == 0 and data is not None:
            slot.data, slot.is_on_device = data[:nbytes], False
        elif nbytes:
            (block,) = self.blocks([source], [False])
            if offset == 0:
                slot.data, slot.is_on_device = None, False
            kept = [self.weights[source]] if source in self.weights else []
            self._driver.copy(block, self._on_device(slot, kept, keep=offset), offset, nbytes)
            slot.data, slot.is_on_device = None, True

    def fetch(
        self, wanted: Sequence[tuple[int, DType, tuple[int, ...]]], also: Block | None
    ) -> tuple[list[Array], Array | None]:
        """Buffers as arrays that the caller must not change, and the bytes of another block, all in one transfer."""
        sizes = {buffer: 0 for buffer, _, _ in wanted}
        for buffer, dtype, shape in wanted:
            sizes[buffer] = max(sizes[buffer], math.prod(shape) * dtype.itemsize)
        on_device_only = {buffer: nbytes for buffer, nbytes in sizes.items() if self._on_host(buffer, nbytes) is None}
        parts = list(zip(self.blocks(list(on_device_only), [False] * len(on_device_only)), on_device_only.values()))
        parts += [(also, also.nbytes)] if also else []
        found = self._driver.read(parts) if parts else []
        for buffer, data in zip(on_device_only, found):
            self._slots[buffer].data = data
        return [self._array(*each) for each in wanted], found[-1] if also else None

    def give_away(self, buffer: int, dtype: DType, shape: tuple[int, ...]) -> DeviceArray:
        (block,), slot = self.blocks([buffer], [False]), self._slots[buffer]
        self._allocator.disown(block)
        slot.is_borrowed = True
        return DeviceArray(block, dtype, shape)

    def end_run(self) -> None:
        """Let go of all that belongs to the caller."""
        self._objects.clear()
        for slot in self._slots.values():
            slot.data, slot.is_on_device = None, False
            if slot.is_borrowed:
                slot.block, slot.is_borrowed = None, False

    def drop(self) -> None:
        for slot in self._slots.values():
            slot.block = None

    def _on_host(self, buffer: int, nbytes: int) -> Array | None:
        data = self._slots[buffer].data if buffer in self._slots else self.weights[buffer].data
        return np.empty(0, np.uint8) if not nbytes else data if data is not None and data.size >= nbytes else None

    def _array(self, buffer: int, dtype: DType, shape: tuple[int, ...]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        data = self._on_host(buffer, nbytes)
        assert data is not None
        array = data[:nbytes].view(INT64 if dtype == OBJECT else dtype).reshape(shape)
        return self._objects.of(array) if dtype == OBJECT else array

    def _on_device(self, slot: _Contents, weights: Sequence[Weight], keep: int = 0) -> Block:
        if slot.block is None or slot.block.nbytes < slot.nbytes:
            old, nbytes = slot.block if keep and slot.is_on_device else None, slot.nbytes
            if slot.block and self._allocator.budget is None:  # what has grown once may grow at every step
                nbytes = max(nbytes, min(rounded(slot.block.nbytes * 5 // 4), self._driver.target.max_buffer_bytes))
            slot.block = None
            slot.block = self._allocator.allocate(nbytes, weights)
            if old:
                self._driver.copy(old, slot.block, 0, keep)
        if not slot.is_on_device and slot.data is not None:
            self._driver.write(slot.block, slot.data[: slot.block.nbytes])
        slot.is_on_device = True
        return slot.block
