"""Running sums and products."""

from collections.abc import Iterator

from chervil.ir import dtypes, ops
from chervil.lower.codegen import functions
from chervil.lower.codegen.data_movement import replaced
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.grid import GpuContext, Rounds


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    """A serial scan of each line, by one thread."""
    op, (x,) = context.anchor.op, context.anchor.inputs
    assert isinstance(op, ops.Cumulative)
    dtype, lines = dtypes.compute_type(x.dtype), tuple(replaced(x.shape, op.axis, 1))
    e, b = context.start(1)
    rounds, workgroups = Rounds(context, e, b, x.shape[op.axis]), grid.workgroups_for(b, lines)
    with grid.thread_index(b, lines) as index:
        total = b.variable(b.constant(dtypes.identity_of(op.function, dtype), dtype))
        with rounds.loop([total], workgroups) as position:
            here = replaced(index, op.axis, position)
            total.set(functions.elementwise(op.function, total.get(), e.at(x, here)))
            e.finish(here, total.get())
    yield Scheduled(e, workgroups, rounds=rounds.count)
