"""Scatter, with the result that applying its updates in order would give."""

from collections.abc import Iterator

from chervil.frozen import frozen
from chervil.ir import build, dims, ops
from chervil.ir.dtypes import INT32
from chervil.ir.graph import TensorType, Value
from chervil.ir.strides import flatten
from chervil.lower.codegen import data_movement
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.elementwise import map_kernel
from chervil.lower.schedules.gpu.grid import GpuContext, Rounds


@frozen
class LastUpdate(ops.Scatter):
    """From a scatter's indices: for each destination, 1 plus the row-major number of its last update, or 0 for none."""

    destinations: dims.Shape

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(INT32, self.destinations)

    def checks(self, *inputs: TensorType) -> tuple[()]:
        return ()


def as_gather(x: Value, updates: Value, *indices: Value) -> Value:
    """A scatter that replaces elements: an atomic maximum finds the last update of each, and a gather fetches it."""
    destinations, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    last = build.apply(LastUpdate(None, destinations), *indices)
    rows = build.reshape(updates, (dims.product(updates.shape[: updates.rank - len(rest)]), *rest))
    found = build.gather(build.pad(rows, [(1, 0)] + [(0, 0)] * len(rest)), [last])
    return build.where(build.equal(build.reshape(last, destinations + (1,) * len(rest)), 0), x, found)


def last_update(context: GpuContext) -> Iterator[Scheduled]:
    node, shape = context.anchor, ops.lined_up(*(x.shape for x in context.anchor.inputs))
    destinations = node.output.shape
    yield map_kernel(context, destinations, lambda e, index, mask: e.write(index, e.builder.constant(0, INT32), mask))
    e, b = context.start(1)
    with grid.thread_index(b, shape) as index:
        found, valid = e.looked_up(node, destinations, [e.lined_up(x, index) for x in node.inputs], None)
        with b.when(valid):
            b.atomic_max(e.memory(node.output), flatten(found, destinations), b.index(b.global_thread + 1))
    yield Scheduled(e, grid.workgroups_for(b, shape))


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    """Updates to one element have an order, so each thread applies its own element of every update, serially."""
    x, updates, *indices = context.anchor.inputs
    yield map_kernel(context, *data_movement.copy(x))
    rank = max(index.rank for index in indices)
    (e, b), outer, inner = context.start(1), updates.shape[:rank], updates.shape[rank:]
    rounds, workgroups = Rounds(context, e, b, dims.product(outer)), grid.workgroups_for(b, inner)
    with grid.thread_index(b, inner) as rest, rounds.loop([], workgroups) as number:
        data_movement.update(e, context.anchor, [*b.unflatten(number, outer), *rest])
    yield Scheduled(e, workgroups, rounds=rounds.count)
