"""Attention in one kernel, with an online softmax: no score goes to memory."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from chervil.ir import composites, dims, dtypes
from chervil.ir.dims import Dim
from chervil.ir.graph import Node, Value
from chervil.ir.kernel import Opcode
from chervil.ir.target.gpu import GpuTarget
from chervil.lower.codegen import functions
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.schedules import attention_common
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.schedules.gpu.reductions import RowThreads
from chervil.lower.size_estimates import estimate

_MAX_HEAD_SIZE = 256  # more would not stay in registers
_MAX_QUERY_IN_REGISTERS = 64  # a longer query is loaded again for each step
_KEYS_PER_STEP = 4  # they share one rescaling of the accumulators
_MAX_THREADS = 64
_MIN_UNFUSED_LENGTH = 32  # queries and keys
_MAX_UNFUSED_BYTES = 1 << 26  # of scores


def is_fused(q: Value, k: Value, v: Value, target: GpuTarget) -> bool:
    if target.tuning.unfuses_attention and _suits_matmuls(q, k, target):
        return False
    too_long = target.max_trip_count and dims.at_most(target.max_trip_count, k.shape[-2])
    return all(isinstance(n, int) and 0 < n <= _MAX_HEAD_SIZE for n in (q.shape[-1], v.shape[-1])) and not too_long


def _suits_matmuls(q: Value, k: Value, target: GpuTarget) -> bool:
    """A thread for each query leaves most of a discrete GPU idle, so scores known to be small go through memory."""
    nbytes = dims.product((*q.shape[:-1], k.shape[-2])) * dtypes.compute_type(q.dtype).itemsize
    is_small = dims.at_most(nbytes, min(_MAX_UNFUSED_BYTES, target.max_weight_bytes))
    return is_small and min(estimate(x.shape[-2]) for x in (q, k)) >= _MIN_UNFUSED_LENGTH


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    (q, k, v), target, t = context.anchor.inputs[:3], context.target, context.target.tuning
    flops = 2 * dims.product(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
    lanes = grid.dividing_lanes(t, q.shape[-1], v.shape[-1])
    max_splits = target.shared_bytes // 2 // (estimate(v.shape[-1]) * dtypes.compute_type(q.dtype).itemsize)
    splits = min(t.threads_per_row, _MAX_THREADS, 1 << (max_splits.bit_length() - 1))
    is_decode = dims.equal(q.shape[-2], 1) if splits > 1 else 0
    if is_decode != 0:
        e, b = context.start(lanes, splits)
        yield grid.only_if(is_decode, Scheduled(e, _split_keys(e, b, context.anchor), flops))
    if is_decode != 1:
        e, b = context.start(lanes, min(t.threads_m * t.threads_n, _MAX_THREADS))
        yield grid.only_if(1 - is_decode, Scheduled(e, _query_per_thread(e, b, context.anchor), flops))


def _query_per_thread(e: Elements, b: GpuBuilder, node: Node) -> Dim:
    """The threads of a workgroup read the same keys and values at the same time. Returns the number of workgroups."""
    *heads, queries, _ = node.inputs[0].shape
    blocks = (*heads, dims.ceildiv(queries, b.workgroup_size))
    *head, block = b.task(*blocks)
    query = b.alias(position := block * b.workgroup_size + b.thread, queries)
    with b.when(b.holds((position + 1, queries))):
        softmax = _OnlineSoftmax(e, b, node, head, query)
        softmax.key_loop(_KEYS_PER_STEP)
        for n, accumulator in enumerate(softmax.accumulators):
            softmax.epilogue(n * b.lanes + b.along, accumulator.get(), softmax.total.get())
    return dims.product(blocks)


def _split_keys(e: Elements, b: GpuBuilder, node: Node) -> Dim:
    """For one query, as in decoding: a workgroup's threads take the keys in turn, and merge through shared memory."""
    heads, splits, width = node.inputs[0].shape[:-2], b.workgroup_size, estimate(node.output.shape[-1])
    softmax = _OnlineSoftmax(e, b, node, b.task(*heads), 0)
    softmax.key_loop(1, b.thread, splits)
    row, partial_sums = RowThreads(b, splits, heads), b.shared(softmax.dtype, splits * width)
    rescale = functions.exp_nonpositive(softmax.maximum.get() - row.all_reduce("max", softmax.maximum.get()))
    for n, accumulator in enumerate(softmax.accumulators):
        rescaled = accumulator.get() * attention_common.without_nan(softmax.op, rescale)
        b.store(partial_sums, b.thread * width + n * b.lanes + b.along, rescaled)
    total = row.all_reduce("add", softmax.total.get() * rescale)  # its barriers cover the partial sums too
    for column, _ in row.vectors(width):
        merged = b.variable(b.constant(0, softmax.dtype, b.lanes))
        with b.loop(0, splits) as split:
            merged.set(merged.get() + b.load(partial_sums, split * width + column))
        softmax.epilogue(column, merged.get(), total)
    return dims.product(heads)


class _OnlineSoftmax:
    """One query's state, in registers: the maximum score, the total of the exponentials, and the weighted values."""

    def __init__(self, e: Elements, b: GpuBuilder, node: Node, head: Index, query: Dim) -> None:
        assert isinstance(node.op, composites.Attention)
        self.op, (self._q, self._k, self._v, *self._bias) = node.op, node.inputs
        self._e, self._b, self._head, self._query = e, b, head, query
        self.dtype = dtype = dtypes.compute_type(self._q.dtype)
        self._q_vectors = self._load_query() if estimate(self._q.shape[-1]) <= _MAX_QUERY_IN_REGISTERS else []
        self.maximum, self.total = b.variable(b.constant(np.finfo(dtype).min, dtype)), b.variable(b.constant(0, dtype))
        zero = b.constant(0, dtype, b.lanes)
        self.accumulators = [b.variable(zero) for _ in range(0, estimate(self._v.shape[-1]), b.lanes)]

    def key_loop(self, unroll: int, split: Dim = 0, splits: int = 1) -> None:
        """Takes in the keys that fall to `split`: `unroll` at a time, and then the remainder singly."""
        b, keys = self._b, self._k.shape[-2]
        with b.loop(0, keys // (unroll * splits)) as step:
            self._update([b.alias((step * splits + split) * unroll + n, keys) for n in range(unroll)])
        if (remainder := keys % (unroll * splits)) != 0:
            with b.loop(0, remainder if splits == 1 else 1) as step:
                key = keys - remainder + step + split
                with b.when(b.holds((key + 1, keys))):
                    self._update([b.alias(key, keys)])

    def epilogue(self, column: Dim, weighted: Reg, total: Reg) -> None:
        if not self.op.nan_to_zero:  # the total is 0 when every key is masked, where softmax gives NaN
            total = (total.equals(0.0) & (self._b.index(self._k.shape[-2]) > 0)).select(math.nan, total)
        self._e.finish([*self._head, self._query, column], weighted * attention_common.normalizer(self.op, total))

    def _update(self, keys: Sequence[Dim]) -> None:
        q_vectors = self._q_vectors or self._load_query()
        scores, old = [self._score(q_vectors, key) for key in keys], self.maximum.get()
        self.maximum.set(new := reduce(lambda high, x: x.apply(Opcode.MAX, high), scores, old))
        rescale, *exponentials = (functions.exp_nonpositive(x - new) for x in (old, *scores))
        self.total.set(sum(exponentials, self.total.get() * rescale))
        rescale, *exponentials = (attention_common.without_nan(self.op, x) for x in (rescale, *exponentials))
        for n, accumulator in enumerate(self.accumulators):
            result = accumulator.get() * rescale
            for key, exponential in zip(keys, exponentials):
                result = exponential.fma(self._load(self._v, key, n), result)
            accumulator.set(result)

    def _score(self, q_vectors: Sequence[Reg], key: Dim) -> Reg:
        dot = self._b.constant(0, self.dtype, self._b.lanes)
        for n, vector in enumerate(q_vectors):
            dot = vector.fma(self._load(self._k, key, n), dot)
        dot, index = functions.across_lanes("add", dot), [*self._head, self._query, key]
        return attention_common.biased(self.op, dot, self._e.lined_up(self._bias[0], index)) if self._bias else dot

    def _load_query(self) -> list[Reg]:
        count = estimate(self._q.shape[-1]) // self._b.lanes
        return [self._load(self._q, self._query, n) * self.op.scale for n in range(count)]

    def _load(self, x: Value, row: Dim, vector: int) -> Reg:
        return self._e.at(x, [*self._head, row, vector * self._b.lanes + self._b.along])
