"""Reductions, softmax and normalisation. A team of workers takes each row."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from chervil.ir import build, composites, dims, dtypes, ops
from chervil.ir.dims import Dim
from chervil.ir.graph import TensorType, Value
from chervil.ir.target import GpuTarget
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg, both, unflatten
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid, simple
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.grid import Context, Team

_UNROLLED = 9  # elements, as in a pooling window
_SHORT = 32  # too few for a team
_MAX_WHOLE_LENGTH = 8192  # a longer reduction is cut into pieces, which keeps more workers busy
_PIECE = 4096  # a multiple of any team's step
_MAX_ROW_LENGTH = 1 << 16


@dataclass(frozen=True)
class InPieces(ops.Reduce):
    """Reduces runs of `length` elements apart. The result has one more first axis, which counts them."""

    length: Dim

    def infer(self, *inputs: TensorType) -> TensorType:
        whole, depth = super().infer(*inputs), dims.product(inputs[0].shape[axis] for axis in self.axes)
        return TensorType(whole.dtype, (dims.ceildiv(depth, self.length), *whole.shape))


def from_reduce(op: ops.Reduce, x: Value) -> Value | None:
    depth = dims.product(x.shape[axis] for axis in op.axes)
    if dims.at_most(depth, _MAX_WHOLE_LENGTH):
        return None
    length = dims.maximum(dims.ceildiv(depth, 8 * _PIECE * _PIECE), 1) * _PIECE
    pieces = build.apply(InPieces(op.function, op.axes, length), build.cast(x, dtypes.compute_type(x.dtype)))
    return build.cast(build.reshape(build.reduce(op.function, pieces, [0]), pieces.shape[1:]), x.dtype)


def suits_a_team(length: Dim, target: GpuTarget) -> bool:
    """Whether softmax or normalisation can take rows of this length whole."""
    if target.max_trip_count:
        return dims.at_most(length, target.max_trip_count // 4)
    return not dims.at_most(_MAX_ROW_LENGTH, length)


def reduce(context: Context) -> Iterator[Scheduled]:
    op, (x,), result = context.anchor.op, context.anchor.inputs, context.anchor.output
    assert isinstance(op, ops.Reduce)
    dtype, tuning = dtypes.compute_type(x.dtype), context.target.tuning
    axes = [axis for axis in op.axes if x.shape[axis] != 1]
    reduced = [x.shape[axis] for axis in axes]
    depth = dims.product(reduced)

    def read(e: Elements, index: Index, position: Dim, mask: Reg | None) -> Reg:
        inner = dict(zip(axes, unflatten(position, reduced)))
        return e.at(x, [inner.get(axis, i) for axis, i in enumerate(index[len(index) - x.rank :])], mask)

    def part(index: Index) -> tuple[Dim, Dim]:
        return (index[0] * op.length, dims.minimum(op.length, depth)) if isinstance(op, InPieces) else (0, depth)

    def alone(e: Elements, index: Index, mask: Reg | None) -> None:
        b, (first, length) = e.builder, part(index)
        total = b.constant(dtypes.identity_of(op.function, dtype), dtype)
        if isinstance(depth, int) and depth <= _UNROLLED:
            total = loops.tree(op.function, [read(e, index, position, mask) for position in range(depth)] or [total])
        else:

            def element(step: Dim) -> Reg:
                position = b.alias(first + step, depth)
                inside = b.holds((first + step + 1, depth))
                return e.guarded(inside, mask, total, lambda narrowed: read(e, index, position, narrowed))

            total = loops.reduce_axis(b, op.function, dtype, length, element, b.lanes)
        e.finish(index, total, mask)

    if not axes or dims.at_most(depth, _SHORT) or not context.is_contiguous(x, axes[-1]):
        yield simple.spread(context, result.shape, alone)
        return
    lanes = grid.lanes_for(tuning, depth) if len(axes) == 1 else grid.dividing_lanes(tuning, reduced[-1])
    e, b, team = _teams(context, lanes, result.shape, dims.minimum(depth, _PIECE))
    total = team.reduce(op.function, dtype, depth, lambda i, mask: read(e, team.row, i, mask), part(team.row))
    with b.when(both(team.is_needed, b.holds((team.member, 0)))):
        e.finish(team.row, total)
    yield Scheduled(e, team.tasks)


def softmax(context: Context) -> Iterator[Scheduled]:
    (x,) = context.anchor.inputs
    dtype, length = dtypes.compute_type(x.dtype), x.shape[-1]
    e, b, team = _teams(context, grid.lanes_for(context.target.tuning, length), x.shape[:-1], length)
    top = team.reduce("max", dtype, length, lambda i, mask: e.at(x, [*team.row, i], mask))

    def power(i: Dim, mask: Reg | None) -> Reg:
        return functions.exp_nonpositive(e.at(x, [*team.row, i], mask) - top)

    share = 1.0 / team.reduce("add", dtype, length, power)
    with b.when(team.is_needed):
        for i, mask in team.vectors(length):
            e.finish([*team.row, i], power(i, mask) * share, mask)
    yield Scheduled(e, team.tasks * dims.minimum(length, 1))


def normalize(context: Context) -> Iterator[Scheduled]:
    op, (x,) = context.anchor.op, context.anchor.inputs
    assert isinstance(op, composites.Normalize)
    dtype, length = dtypes.compute_type(x.dtype), x.shape[-1]
    e, b, team = _teams(context, grid.lanes_for(context.target.tuning, length), x.shape[:-1], length)

    def mean(read: Callable[[Dim, Reg | None], Reg]) -> Reg:
        return team.reduce("add", dtype, length, read) / b.index(length).cast(dtype)

    centre = mean(lambda i, mask: e.at(x, [*team.row, i], mask)) if op.centred else None

    def deviation(i: Dim, mask: Reg | None) -> Reg:
        element = e.at(x, [*team.row, i], mask)
        return element if centre is None else element - centre

    scale = 1.0 / (mean(lambda i, mask: (d := deviation(i, mask)) * d) + op.epsilon).apply("sqrt")
    with b.when(team.is_needed):
        for i, mask in team.vectors(length):
            e.finish([*team.row, i], deviation(i, mask) * scale, mask)
    yield Scheduled(e, team.tasks * dims.minimum(length, 1))


def _teams(context: Context, lanes: int, rows: dims.Shape, length: Dim) -> tuple[Elements, GpuBuilder, Team]:
    tuning = context.target.tuning
    size = grid.team_size(tuning, length, lanes)
    # A worker on its own has a long loop, so many of them in one workgroup would leave other cores idle.
    e, b = context.start(lanes, max(size, tuning.workgroup_size) if tuning.team > 1 else tuning.down)
    return e, b, Team(b, size, rows)
