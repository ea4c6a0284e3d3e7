"""The plan: a table of buffers and steps that an interpreter walks. It holds no code and no graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

import numpy as np

from chervil.errors import listed
from chervil.frozen import frozen
from chervil.ir.dims import Dim, Symbol
from chervil.ir.dtypes import Array
from chervil.ir.graph import Check, TensorType, describe_origin
from chervil.ir.work import Work

# Bound by the interpreter, so that one plan serves any number of threads.
THREADS = Symbol("$threads", low=1)
# Counts the launches of a kernel whose loop is too long for one.
ROUND = Symbol("$round")
# 1 in every other iteration of the loop around a launch, and otherwise 0.
ODD_TRIP = Symbol("$odd_trip", 0, 1)
DRAWN_BITS = 31  # so that they fit a GPU's arguments
# Constants and the arena's buffers start at multiples of this.
ALIGNMENT = 64


@frozen
class Buffer:
    """`place` is a position in the plan's inputs, outputs or constants, or an offset into the arena.

    A heap buffer has no memory until an `Allocate` step gives it some, nor a view until a `Point` step. A GPU keeps the
    arena's buffers apart.
    """

    kind: Literal["input", "output", "constant", "arena", "heap", "view"]
    place: Dim = 0
    nbytes: Dim = 0  # in the arena


@frozen
class Port:
    """A tensor that the host sees. Each size of the plan's inputs is an int or a symbol."""

    name: str
    type: TensorType
    buffer: int


@frozen
class Launch:
    """Runs tasks 0 to `tasks` - 1 of a kernel, in any order and on any threads."""

    kernel: str
    buffers: tuple[int, ...] = ()
    sizes: tuple[Dim, ...] = ()
    tasks: Dim = 1  # workgroups, on a GPU
    label: str = ""  # the operators inside, for people
    origin: tuple[str, ...] = ()  # the source model's nodes inside
    flops: Dim = 0  # of the operators as the model states them, whatever the algorithm
    traffic: Dim = 0  # bytes of the buffers
    faults: tuple[tuple[str, ...], ...] = ()  # the origin of each place that checks an index
    index_ranges: tuple[Dim, ...] = ()  # on a GPU, the numbers of elements that indices count through
    trip_count: Dim = 0  # on a GPU that limits them, the maximum loop iterations of one thread
    fault_messages: tuple[str, ...] = ()  # one for each of `faults`, if not the usual; with {index} and {size}
    work: Work = Work()
    group: int = 0  # from 1; the launches of one fusion group share it
    anchor_names: int = 0  # so many of `origin` come from its anchor
    in_bands: bool = False  # each call computes some rows of the layer

    def describe_fault(self, site: int, index: object, size: object) -> str:
        """Sites count from 1."""
        from chervil.ir.ops import index_fault

        origin = self.faults[site - 1]
        if not self.fault_messages:
            return index_fault(origin, index, size)
        message = self.fault_messages[site - 1].replace("{index}", str(index)).replace("{size}", str(size))
        return f"{describe_origin(origin)}: {message}" if origin else message


@frozen
class Assign:
    """Gives symbols new values, all at once."""

    symbols: tuple[Symbol, ...]
    values: tuple[Dim, ...]


@frozen
class Read:
    """Gives a symbol the value of the scalar in a buffer: an int64, or a bool when `itemsize` is 1."""

    symbol: Symbol
    buffer: int
    itemsize: int


@frozen
class Draw:
    """Gives a symbol `DRAWN_BITS` new random bits. Only a native export has a `seed`, which fixes their stream."""

    symbol: Symbol
    seed: int | None = None


@frozen
class Allocate:
    """Makes a heap buffer at least this large, keeping its contents."""

    buffer: int
    nbytes: Dim


@frozen
class Point:
    """Only on a CPU. Makes a view start so many bytes into another buffer."""

    view: int
    buffer: int
    offset: Dim


@frozen
class Copy:
    source: int
    destination: int
    offset: Dim  # into the destination
    nbytes: Dim


@frozen
class CallHost:
    """A `Host` operator. Its results go to heap buffers."""

    function: str
    attributes: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    free: tuple[Symbol, ...]
    origin: tuple[str, ...]


@frozen
class CallCpu:
    """A GPU's CPU fallback: a plan for the host, with the outer plan's constants. Its results go to heap buffers.

    It takes the symbols as int64 scalars, and then the inputs.
    """

    plan: Plan
    symbols: tuple[Symbol, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


@frozen
class Branch:
    condition: Symbol
    then_steps: tuple[Step, ...]
    else_steps: tuple[Step, ...]


@frozen
class While:
    """Runs its steps while the condition is not 0."""

    condition: Symbol
    steps: tuple[Step, ...]


Step: TypeAlias = Launch | Check | Assign | Read | Draw | Allocate | Point | Copy | CallHost | CallCpu | Branch | While


@frozen
class CpuFallback:
    """Work that a device leaves to the CPU, with no launch of its own in between."""

    reasons: tuple[str, ...]
    origin: tuple[str, ...]


@frozen(eq=False)
class Plan:
    """`setup` depends on the inputs' sizes alone, so it runs only when they change, before memory is allocated."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    buffers: tuple[Buffer, ...]
    constants: tuple[Array, ...]  # C-contiguous
    setup: tuple[Check | Assign, ...]
    arena_bytes: Dim
    steps: tuple[Step, ...]
    fallbacks: tuple[CpuFallback, ...] = ()
    warnings: tuple[str, ...] = ()  # for the user, whenever it is loaded

    @property
    def launches(self) -> list[Launch]:
        return [step for step in walk(self.steps) if isinstance(step, Launch)]


def describe_cpu_fallbacks(plan: Plan) -> str:
    return listed((f"{describe_origin(x.origin)} ({listed(x.reasons, 3)})" for x in plan.fallbacks), 4)


def allocate(nbytes: int) -> Array:
    """Bytes that start at a multiple of `ALIGNMENT`."""
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :][:nbytes]


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from walk(step.then_steps + step.else_steps)
        elif isinstance(step, While):
            yield from walk(step.steps)
