"""Attention for one query in one thread, with an online softmax: no score goes to memory."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import zip_longest

import numpy as np

from chervil.ir import composites, dims, dtypes
from chervil.ir.dims import Dim
from chervil.ir.graph import Node, Value
from chervil.ir.kernel import Opcode
from chervil.lower.codegen import functions
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.schedules import attention_common
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.size_estimates import estimate

_MAX_QUERY_IN_REGISTERS = 64  # a longer query is loaded again for each step
_KEYS_PER_STEP = 4  # they share one rescaling of the accumulators
_MAX_UNROLLED_HEAD_SIZE = 128  # a shader for longer keys in 16 bits would take half a minute to build
MAX_WINDOW = 2**31 - 1  # no index is larger


def flops_of(node: Node) -> Dim:
    q, k, v = node.inputs[:3]
    return 2 * dims.product(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])


def lanes_of(context: GpuContext) -> int:
    return grid.dividing_lanes(context.target.tuning, *(x.shape[-1] for x in context.anchor.inputs[1:3]))


class OnlineSoftmax:
    """One query's state, in registers: the maximum score, the total of the exponentials, and the weighted values."""

    def __init__(self, e: Elements, b: GpuBuilder, node: Node, head: Index, query: Dim) -> None:
        assert isinstance(node.op, composites.Attention)
        self.op = op = replace(node.op, window=min(node.op.window, MAX_WINDOW))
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

    def split_key_loop(self, split: Dim, splits: Dim) -> None:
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
        factor = attention_common.final_factor(self.op, total, self._b.index(self._stop - self._start) > 0)
        self._e.finish([*self._head, self._query, column], weighted * factor)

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
