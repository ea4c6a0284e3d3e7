"""Attention in one kernel, with an online softmax: no score goes to memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import zip_longest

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
_MAX_UNROLLED_HEAD_SIZE = 128  # a shader for longer keys in 16 bits would take half a minute to build
_MAX_THREADS = 64
_MAX_WINDOW = 2**31 - 1  # no index is larger
_MIN_UNFUSED_LENGTH = 32  # queries and keys
_MAX_UNFUSED_BYTES = 1 << 26  # of scores


def is_fused(op: composites.Attention, q: Value, k: Value, v: Value, target: GpuTarget) -> bool:
    if target.tuning.unfuses_attention and not _may_decode(op, q, k) and _suits_matmuls(q, k, target):
        return False
    too_long = target.max_trip_count and dims.at_most(target.max_trip_count, k.shape[-2])
    return all(isinstance(n, int) and 0 < n <= _MAX_HEAD_SIZE for n in (q.shape[-1], v.shape[-1])) and not too_long


def _may_decode(op: composites.Attention, q: Value, k: Value) -> bool:
    """Matmuls would repack a KV cache at each step, and read its unused part."""
    queries = q.shape[-2]
    return op.has_lengths or (op.limits_keys and queries != k.shape[-2] and not dims.at_most(2, queries))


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
    """The threads of a workgroup read the same keys and values at the same time. Returns the number of workgroups.

    They take neighbouring queries, each for all the heads of a group.
    """
    assert isinstance(node.op, composites.Attention)
    (*heads, queries, _), groups, size = node.inputs[0].shape, node.op.groups, b.workgroup_size
    blocks = (*heads[:-1], *(x // groups for x in heads[-1:]), dims.ceildiv(queries * groups, size))
    *head, block = b.task(*blocks)
    row = b.alias(position := block * size + b.thread, queries * groups)
    query, member = b.unflatten(row, (queries, groups))
    with b.when(b.holds((position + 1, queries * groups))):
        softmax = _OnlineSoftmax(e, b, node, [*head[:-1], *(x * groups + member for x in head[-1:])], query)
        if node.op.limits_keys:
            softmax.masked_key_loop(block * size // groups, (block * size + size - 1) // groups)
        else:
            softmax.key_loop()
        for n, accumulator in enumerate(softmax.accumulators):
            softmax.epilogue(n * b.lanes + b.along, accumulator.get(), softmax.total.get())
    return dims.product(blocks)


def _split_keys(e: Elements, b: GpuBuilder, node: Node) -> Dim:
    """For one query, as in decoding: a workgroup's threads take the keys in turn, and merge through shared memory."""
    heads, splits, width = node.inputs[0].shape[:-2], b.workgroup_size, estimate(node.output.shape[-1])
    softmax = _OnlineSoftmax(e, b, node, b.task(*heads), 0)
    softmax.split_key_loop(b.thread, splits)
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
        self.op = op = replace(node.op, window=min(node.op.window, _MAX_WINDOW))
        self._q, self._k, self._v, self._bias, lengths = op.operands(node.inputs)
        self._e, self._b, self._head, self._query = e, b, head, query
        self._kv_head = [*head[:-1], *(x // op.groups for x in head[-1:])]
        length = e.lined_up(lengths, [*head, 0, 0]) if lengths else None
        self._range = attention_common.KeyRange(b, op, self._q.shape[-2], self._k.shape[-2], length)
        self._start, self._stop = self._range.keys(query, query)
        self.dtype = dtype = dtypes.compute_type(self._q.dtype)
        self._q_vectors = self._load_query() if estimate(self._q.shape[-1]) <= _MAX_QUERY_IN_REGISTERS else []
        self.maximum, self.total = b.variable(b.constant(np.finfo(dtype).min, dtype)), b.variable(b.constant(0, dtype))
        zero = b.constant(0, dtype, b.lanes)
        self.accumulators = [b.variable(zero) for _ in range(0, estimate(self._v.shape[-1]), b.lanes)]

    def key_loop(self) -> None:
        """Takes in all keys: several at a time, and then the remainder singly."""
        b, keys, unroll = self._b, self._k.shape[-2], _KEYS_PER_STEP
        with b.loop(0, keys // unroll) as step:
            self._update([b.alias(step * unroll + n, keys) for n in range(unroll)])
        if (remainder := keys % unroll) != 0:
            with b.loop(0, remainder) as step:
                self._update([b.alias(keys - remainder + step, keys)])

    def split_key_loop(self, split: Dim, splits: int) -> None:
        """Takes in the visible keys that fall to `split`."""
        b, keys = self._b, self._k.shape[-2]
        with b.loop(0, dims.ceildiv(self._stop - self._start, splits), dims.ceildiv(keys, splits)) as step:
            key = self._start + step * splits + split
            with b.when(None if (self._stop - self._start) % splits == 0 else b.holds((key + 1, self._stop))):
                self._update([b.alias(key, keys)])

    def masked_key_loop(self, first_query: Dim, last_query: Dim) -> None:
        """Takes in the keys that any of these queries sees, so that their threads stay in step, and masks the rest."""
        b, (keys, head_size) = self._b, self._k.shape[-2:]
        unroll = _KEYS_PER_STEP if estimate(head_size) <= _MAX_UNROLLED_HEAD_SIZE else 1
        start, stop = self._range.keys(first_query, last_query)
        with b.loop(0, dims.ceildiv(stop - start, unroll), dims.ceildiv(keys, unroll)) as step:
            wanted = [start + step * unroll + n for n in range(unroll)]
            masks = [b.holds((self._start, key), (key + 1, self._stop)) for key in wanted]
            self._update([b.bind(b.index(key).at_most(b.index(stop - 1)), keys) for key in wanted], masks)

    def epilogue(self, column: Dim, weighted: Reg, total: Reg) -> None:
        if not self.op.nan_to_zero:  # the total is 0 when the bias masks every key, where softmax gives NaN
            total = (total.equals(0.0) & (self._b.index(self._stop - self._start) > 0)).select(math.nan, total)
        self._e.finish([*self._head, self._query, column], weighted * attention_common.normalizer(self.op, total))

    def _update(self, keys: Sequence[Dim], masks: Sequence[Reg | None] = ()) -> None:
        q_vectors = self._q_vectors or self._load_query()
        scores, old = [self._score(q_vectors, key) for key in keys], self.maximum.get()
        scores = [x if mask is None else mask.select(x, -math.inf) for x, mask in zip_longest(scores, masks)]
        self.maximum.set(new := reduce(lambda high, x: x.apply(Opcode.MAX, high), scores, old))
        rescale, *exponentials = (functions.exp_nonpositive(x - new) for x in (old, *scores))
        self.total.set(sum(exponentials, self.total.get() * rescale))
        rescale, *exponentials = (attention_common.without_nan(self.op, x) for x in (rescale, *exponentials))
        for n, accumulator in enumerate(self.accumulators):
            result = accumulator.get() * rescale
            for key, exponential in zip(keys, exponentials):
                result = exponential.fma(self._load(self._v, [*self._kv_head, key], n), result)
            accumulator.set(result)

    def _score(self, q_vectors: Sequence[Reg], key: Dim) -> Reg:
        dot = self._b.constant(0, self.dtype, self._b.lanes)
        for n, vector in enumerate(q_vectors):
            dot = vector.fma(self._load(self._k, [*self._kv_head, key], n), dot)
        dot, index = functions.across_lanes("add", dot), [*self._head, self._query, key]
        return attention_common.biased(self.op, dot, self._e.lined_up(self._bias, index)) if self._bias else dot

    def _load_query(self) -> list[Reg]:
        count = estimate(self._q.shape[-1]) // self._b.lanes
        return [self._load(self._q, [*self._head, self._query], n) * self.op.scale for n in range(count)]

    def _load(self, x: Value, row: Index, vector: int) -> Reg:
        return self._e.at(x, [*row, vector * self._b.lanes + self._b.along])
