"""Replays a batch of launches as a CUDA graph, and updates the nodes whose addresses or arguments have changed."""

from collections.abc import Callable, Sequence
from ctypes import addressof, c_int64, c_void_p, sizeof
from functools import partial
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple

from cuda.bindings import driver as bindings

from chervil.devices.cuda.api import Call
from chervil.devices.cuda.streams import Resource, Stream
from chervil.devices.gpu.driver import Batch, Block
from chervil.frozen import frozen


@frozen
class LoadedKernel:
    function: Any
    workgroup_size: int
    dynamic_shared_bytes: int
    writes: Sequence[bool]  # for each buffer
    types: tuple[type, ...]
    module: Block  # a block, so that it too is freed with its last reference


class _Values(NamedTuple):
    memory: list[Resource]
    arguments: Sequence[Sequence[int]]


class _Node:
    """Its parameters are changed in place. Each has 8 bytes, of which an int takes the first 4."""

    def __init__(self, kernel: LoadedKernel, positions: Sequence[int]) -> None:
        self.handle, self._positions = None, positions
        self._values: Any = (c_int64 * len(kernel.types))()
        first = addressof(self._values)
        self._pointers = (c_void_p * len(kernel.types))(*range(first, first + sizeof(self._values), 8))
        self.parameters = x = bindings.CUDA_KERNEL_NODE_PARAMS()
        x.func, x.blockDimX, x.sharedMemBytes = kernel.function, kernel.workgroup_size, kernel.dynamic_shared_bytes
        x.gridDimY = x.gridDimZ = x.blockDimY = x.blockDimZ = 1
        x.kernelParams = addressof(self._pointers)

    def set_memory(self, memory: Sequence[Resource]) -> None:
        self._values[: len(self._positions)] = [memory[position].address for position in self._positions]

    def set_arguments(self, arguments: Sequence[int]) -> None:
        self._values[len(self._positions) :] = arguments
        self.parameters.gridDimX = arguments[0]


class Graph:
    """`hold` makes a block, which frees a resource with its last reference."""

    def __init__(self, call: Call, hold: Callable[[Resource], Block], batch: Batch, block_count: int) -> None:
        self._call, self._hold, self._launches = call, hold, batch.launches
        self._constants: list[Resource] = [block.handle for block in batch.constants]
        self._streams: set[Stream] = set()  # that have waited for the constants' uploads
        self._users: list[list[int]] = [[] for _ in range(block_count)]  # the launches of each block but the constants
        self._written: set[int] = set()
        places = range(-len(self._constants), block_count)
        for number, (kernel, positions) in enumerate(batch.launches):
            for position, is_written in zip(positions, kernel.writes):
                if (place := places[position]) >= 0:
                    self._users[place].append(number)
                    self._written.update([place] * is_written)
        self._last: _Values | None = None  # of the last run
        self._current: _Values | None = None  # of the nodes
        self._executable: Any = None
        self._nodes: list[_Node] = []
        self._holders: list[Block] = []

    def launch(self, stream: Stream, memory: list[Resource], arguments: Sequence[Sequence[int]]) -> bool:
        """Making a graph costs more than a run, so this declines until the sizes of most launches repeat.

        A decoder's next length, or a new tensor for an input or an output, then changes only the nodes that take it.
        """
        last, values = self._last, _Values(memory, arguments)
        self._last = values
        if last is None:
            return False
        resized = _differences(last.arguments, arguments)
        if 2 * len(resized) > len(arguments):
            return False
        current, self._current = self._current, None  # after an interrupt, the graph is made again
        if current is None:
            self._record(values)
        else:
            self._update(current, values, resized if current is last else _differences(current.arguments, arguments))
        self._current = values
        if stream not in self._streams:
            stream.access(self._constants)
            self._streams.add(stream)
        stream.access(memory, map(memory.__getitem__, self._written))
        self._call("cuGraphLaunch", self._executable, stream.handle)
        return True

    def _update(self, old: _Values, new: _Values, resized: list[int]) -> None:
        changed = _differences(old.memory, new.memory)
        moved = {x for n in changed if old.memory[n].address != new.memory[n].address for x in self._users[n]}
        memory = self._constants + new.memory if moved else []
        for number in moved:
            self._nodes[number].set_memory(memory)
        for number in moved.union(resized):
            (node := self._nodes[number]).set_arguments(new.arguments[number])
            self._call("cuGraphExecKernelNodeSetParams", self._executable, node.handle, node.parameters)

    def _record(self, values: _Values) -> None:
        """Built node by node: capturing a stream would fail if another library waited for the GPU meanwhile."""
        source, before = self._call("cuGraphCreate", 0), list[Any]()
        # The source stays, since an update names a node of it.
        self._holders = [self._holder("cuGraphDestroy", source)]
        self._nodes = [_Node(*launch) for launch in self._launches]
        for constant in self._constants:  # there are too many to visit at each launch
            constant.is_tracked = False
        memory = self._constants + values.memory
        for node, arguments in zip(self._nodes, values.arguments):
            node.set_memory(memory)
            node.set_arguments(arguments)
            node.handle = self._call("cuGraphAddKernelNode", source, before, len(before), node.parameters)
            before = [node.handle]
        self._executable = self._call("cuGraphInstantiate", source, 0)
        self._holders.append(self._holder("cuGraphExecDestroy", self._executable))

    def _holder(self, destroy: str, handle: Any) -> Block:
        return self._hold(Resource(partial(self._call, destroy, handle), is_tracked=False))


def _differences(old: Sequence[object], new: Sequence[object]) -> list[int]:
    return [] if old is new or old == new else list(compress(count(), map(ne, old, new)))
