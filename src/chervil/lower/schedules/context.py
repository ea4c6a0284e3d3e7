"""What a schedule is given, and what it gives back."""

from contextlib import closing
from typing import Generic, TypeAlias, TypeVar

from chervil.frozen import frozen
from chervil.ir import dims
from chervil.ir.dims import Dim, Shape, Symbol
from chervil.ir.graph import Node, Op, Value
from chervil.ir.kernel import Kernel
from chervil.ir.plan import Launch
from chervil.ir.strides import flatten, unflatten
from chervil.ir.target import CpuTarget, Target
from chervil.lower.codegen.builder import Builder
from chervil.lower.codegen.data_movement import Body
from chervil.lower.codegen.elements import Elements, Scratch
from chervil.lower.codegen.narrow_types import register_type
from chervil.lower.fusion import Group
from chervil.lower.select.views import symbolic_index

_Op = TypeVar("_Op", bound=Op)
_Target = TypeVar("_Target", bound=Target)


@frozen
class ScheduleContext(Generic[_Target]):
    group: Group
    in_memory: set[Value]
    target: _Target

    @property
    def anchor(self) -> Node:
        assert self.group.anchor is not None
        return self.group.anchor

    def anchor_op(self, kind: type[_Op]) -> _Op:
        assert isinstance(self.anchor.op, kind)
        return self.anchor.op

    def elements(self, lanes: int) -> Elements:
        return Elements(self.group, self.in_memory, self.target, Builder(lanes))

    def last_run(self, shape: Shape, body: Body) -> tuple[int, bool]:
        """The first of the last axes that `body` can loop over as one, and whether that loop is contiguous."""
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        for split in axes:
            e, position = self.elements(1), Symbol("$$position", 0, dims.product(shape[split:]) - 1)
            body(e, [*symbolic_index(shape[:split]), *unflatten(position, shape[split:])], None)
            if _is_contiguous(e, position):
                return split, True
        return max(axes, default=0), False

    def has_contiguous_epilogue(self) -> bool:
        """Whether the epilogue's accesses are plain vectors along the anchor's last axis."""
        e, result = self.elements(1), self.anchor.output
        index = symbolic_index(result.shape)
        e.finish(index, e.builder.fresh(register_type(result.dtype)))
        return _is_contiguous(e, index[-1]) or result.shape[-1] == 1

    def streamed_by_epilogue(self) -> list[Value]:
        """The buffers that it reads or writes in the order of the anchor's result."""
        e, result = self.elements(1), self.anchor.output
        index = symbolic_index(result.shape)
        with closing(e.builder):
            e.finish(index, e.builder.fresh(register_type(result.dtype)))
            return [value for value, offset in e.accesses if offset == flatten(index, result.shape)]

    def is_contiguous(self, x: Value, axis: int) -> bool:
        """Whether all that `x` is computed from is contiguous or constant along this axis."""
        e, index = self.elements(1), symbolic_index(x.shape)
        e.at(x, index)
        position = index[axis]
        return _is_contiguous(e, position)


CpuContext: TypeAlias = ScheduleContext[CpuTarget]


@frozen
class Scheduled:
    """A kernel whose body is written. It is launched `rounds` times, with `plan.ROUND` counting them."""

    elements: Elements
    tasks: Dim
    flops: Dim = 0  # as the model states them
    rounds: Dim = 1
    operations: Dim | None = None  # that the algorithm does, if they differ
    unread: tuple[Value, ...] = ()  # operands that only a rare path reads
    skips_by_bias: bool = False  # attention that leaves out the keys which a causal bias masks


@frozen
class KernelCall:
    """A launch that has no buffers and no origins yet. Numbers refer to the values of its group."""

    kernel: Kernel
    launch: Launch
    buffers: tuple[int | Scratch, ...]
    computed: tuple[int, ...]
    faults: tuple[int, ...]
    rounds: Dim = 1
    has_anchor: bool = False  # it is the first that is computed


def _is_contiguous(trial: Elements, position: Dim) -> bool:
    with closing(trial.builder):
        return isinstance(position, Symbol) and trial.is_contiguous(position)
