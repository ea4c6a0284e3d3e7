"""What a GPU executable lends to a run: its working memory, and what the last input shapes decided."""

from collections.abc import Iterable

import numpy as np

from chervil.devices.gpu.buffers import BatchOperands, DeviceBuffers
from chervil.devices.gpu.driver import Batch, Block, rounded
from chervil.devices.gpu.memory import Allocator
from chervil.frozen import frozen
from chervil.ir.dims import Dim, Symbol
from chervil.ir.plan import Launch, Plan

_FAULT_BYTES = 32


@frozen(eq=False)
class Prototype:
    """The first of the launches that take the same arguments, and the symbols that decide those."""

    launch: Launch
    symbols: frozenset[Symbol]


class LaunchGroup:
    """Consecutive launches. A model's layers repeat, so they have few prototypes."""

    def __init__(self, launches: list[Launch], prototypes: list[Prototype]) -> None:
        numbers = {prototype: number for number, prototype in enumerate(dict.fromkeys(prototypes))}
        self.launches, self.prototypes = launches, list(numbers)
        self.prototype_numbers = [numbers[prototype] for prototype in prototypes]
        self.symbols = frozenset[Symbol]().union(*(prototype.symbols for prototype in numbers))


@frozen
class Replay:
    """Consecutive launches as one batch, whose blocks are those of the buffers and then the fault record.

    It serves all sizes at which the same launches have workgroups.
    """

    batch: Batch
    active: list[bool]  # for each prototype
    prototype_numbers: list[int]  # of the launches that are active
    operands: BatchOperands
    checks_indices: bool


class ShapeCache:
    """What follows from the inputs' shapes alone."""

    def __init__(self, sizes: dict[Symbol, int]) -> None:
        self.sizes, self.symbols = sizes, frozenset(sizes)
        self.shapes: list[tuple[int, ...]] | None = None  # once their checks have passed
        self.values: dict[Dim, int] = {}
        self.batches: dict[LaunchGroup, tuple[Replay, list[list[int]]]] = {}  # with their launches' arguments


class Workspace:
    def __init__(self, plan: Plan, allocator: Allocator) -> None:
        self._plan, self._allocator = plan, allocator
        self.buffers, self.cache = DeviceBuffers(plan, allocator), ShapeCache({})
        self.faults: Block | None = None
        self.replays: dict[LaunchGroup, Replay] = {}
        # For each prototype, the last values of its symbols, and the arguments that they gave.
        self.arguments: dict[Prototype, tuple[list[int | None], list[int]]] = {}
        self.is_lent = False
        self.busy_for: int | None = None  # the thread whose last run here did not wait for the device
        allocator.holders.add(self)

    def reserve(self, buffer_bytes: dict[int, int], input_bytes: Iterable[int]) -> None:
        """Raises if a run with these sizes cannot fit the budget."""
        for buffer, nbytes in buffer_bytes.items():
            self.buffers.size(buffer, nbytes)
        if self._allocator.budget is not None:
            self.drop_working_memory()  # it may be larger than these sizes need
            weights = self.buffers.weights
            reads = ([weights[n].data.size for n in x.buffers if n in weights] for x in self._plan.launches)
            at_once = [*buffer_bytes.values(), *input_bytes, _FAULT_BYTES, *max(reads, key=sum, default=[])]
            self._allocator.expect_capacity(sum(map(rounded, at_once)))

    def fault_record(self, launch: Launch) -> Block:
        if self.faults is None:
            weights = self.buffers.weights
            block = self._allocator.allocate(_FAULT_BYTES, [weights[n] for n in launch.buffers if n in weights])
            self._allocator.driver.write(block, np.zeros(_FAULT_BYTES, np.uint8))
            self.faults = block
        return self.faults

    def end_run(self) -> None:
        self.buffers.end_run()
        self.is_lent = False

    def drop_weights(self) -> None:
        for replay in self.replays.values():
            if replay.batch.constants:
                replay.batch.constants, replay.batch.prepared = (), None

    def drop_working_memory(self) -> None:
        self.buffers.drop()
        self.faults = None
