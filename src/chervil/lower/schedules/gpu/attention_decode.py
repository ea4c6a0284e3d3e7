"""Attention for one query, as in decoding. The threads take the keys in turn, and merge through shared memory.

A long context is also split among workgroups, and a second kernel merges those (flash-decoding).
"""

from chervil.ir import dims, dtypes
from chervil.ir.dims import Dim
from chervil.ir.graph import Node
from chervil.ir.strides import flatten
from chervil.lower.codegen import functions
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.schedules import attention_common
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.schedules.gpu.online_softmax import OnlineSoftmax, flops_of, lanes_of
from chervil.lower.schedules.gpu.reductions import RowThreads
from chervil.lower.size_estimates import estimate

_MAX_THREADS = 64
_KEYS_PER_THREAD = 4  # fewer take less time than a second launch
_MAX_PARTS = 32


def launches(context: GpuContext) -> tuple[Dim, list[Scheduled]]:
    """1 where there is one query and a kernel for that, else 0; and its launches."""
    (q, _, v), target = context.anchor.inputs[:3], context.target
    max_splits = target.shared_bytes // 2 // (estimate(v.shape[-1]) * dtypes.compute_type(q.dtype).itemsize)
    splits = min(target.tuning.threads_per_row, _MAX_THREADS, 1 << (max_splits.bit_length() - 1))
    if splits == 1 or (is_decode := dims.equal(q.shape[-2], 1)) == 0:
        return 0, []
    heads, keys = dims.maximum(dims.product(q.shape[:-2]), 1), v.shape[-2]
    most = dims.minimum(2 * target.tuning.min_workgroups // heads, _MAX_PARTS)
    parts = dims.maximum(dims.minimum(dims.ceildiv(keys, splits * _KEYS_PER_THREAD), most), 1)
    partials = is_decode * dims.less(1, parts) * parts
    found = [grid.only_if(is_decode, _split_keys(context, splits, parts, partials))]
    if parts != 1:
        found.append(grid.only_if(dims.less(0, partials), _merge(context, partials)))
    return is_decode, found


class _Partials:
    """For each head and each of its workgroups: the weighted values, the maximum score and the total."""

    def __init__(self, e: Elements, node: Node, head: Index, count: Dim) -> None:
        (*heads, _, self.width), lanes = node.output.shape, e.builder.lanes
        self._b, self._head, self._shape = e.builder, head, (*heads, count, self.width + 2 * lanes)
        self._memory = e.scratch("partials", dtypes.compute_type(node.output.dtype), dims.product(self._shape))
        self.maximum, self.total = self.width, self.width + 1

    def load(self, part: Dim, column: Dim) -> Reg:
        return self._b.load(self._memory, flatten([*self._head, part, column], self._shape))

    def store(self, part: Dim, column: Dim, value: Reg) -> None:
        self._b.store(self._memory, flatten([*self._head, part, column], self._shape), value)


def _split_keys(context: GpuContext, splits: int, parts: Dim, partials: Dim) -> Scheduled:
    node, (e, b) = context.anchor, context.start(lanes_of(context), splits)
    heads, width = node.inputs[0].shape[:-2], estimate(node.output.shape[-1])
    *head, part = b.task(*heads, parts)
    softmax = OnlineSoftmax(e, b, node, head, 0)
    softmax.split_key_loop(part * splits + b.thread, parts * splits)
    row, partial_sums = RowThreads(b, splits, (*heads, parts)), b.shared(softmax.dtype, splits * width)
    maximum = row.all_reduce("max", softmax.maximum.get())
    rescale = functions.exp_nonpositive(softmax.maximum.get() - maximum)
    for n, accumulator in enumerate(softmax.accumulators):
        rescaled = accumulator.get() * attention_common.without_nan(softmax.op, rescale)
        b.store(partial_sums, b.thread * width + n * b.lanes + b.along, rescaled)
    total = row.all_reduce("add", softmax.total.get() * rescale)  # its barriers cover the partial sums too
    record = _Partials(e, node, head, partials) if parts != 1 else None
    for column, _ in row.vectors(width):
        merged = b.variable(b.constant(0, softmax.dtype, b.lanes))
        with b.loop(0, splits) as split:
            merged.set(merged.get() + b.load(partial_sums, split * width + column))
        with b.when(b.holds((parts, 1))):
            softmax.epilogue(column, merged.get(), total)
        if record:
            with b.when(b.holds((2, parts))):
                record.store(part, column, merged.get())
    if record:
        with b.when(b.holds((2, parts), (b.thread, 0))):
            record.store(part, record.maximum, maximum)
            record.store(part, record.total, total)
    return Scheduled(e, dims.product(heads) * parts, flops_of(node))


def _merge(context: GpuContext, parts: Dim) -> Scheduled:
    node, (e, b) = context.anchor, context.start(lanes_of(context))
    threads = (*node.output.shape[:-2], node.output.shape[-1] // b.lanes)
    with grid.thread_index(b, threads) as (*head, vector):
        softmax, record = OnlineSoftmax(e, b, node, head, 0), _Partials(e, node, head, parts)
        column, weighted = vector * b.lanes + b.along, softmax.accumulators[0]
        with b.loop(0, parts, _MAX_PARTS) as part:
            softmax.maximum.set(record.load(part, record.maximum).at_least(softmax.maximum.get()))
        with b.loop(0, parts, _MAX_PARTS) as part:
            rescale = functions.exp_nonpositive(record.load(part, record.maximum) - softmax.maximum.get())
            softmax.total.set(record.load(part, record.total).fma(rescale, softmax.total.get()))
            weighted.set(
                record.load(part, column).fma(attention_common.without_nan(softmax.op, rescale), weighted.get())
            )
        softmax.epilogue(column, weighted.get(), softmax.total.get())
    return Scheduled(e, grid.workgroups_for(b, threads))
