"""Attention in one kernel: scores, softmax and values, which stay in each thread's scratch memory."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_

from chervil.ir import dims
from chervil.ir.composites import MASKING_BIAS
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT32
from chervil.ir.kernel import Opcode
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg, Var, both
from chervil.lower.schedules import attention_common
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import attention_decode, tasks, tiles, transposing
from chervil.lower.schedules.cpu.attention_kernel import AttentionKernel
from chervil.lower.select import views

_QUERY_VECTORS = 2
_CHUNK_BYTES = 24 << 10
_MAX_PREFETCHED_KEYS, _MAX_PREFETCHED_HEAD_DIM = 256, 128


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    q, k, v = context.anchor.inputs[:3]
    flops = 2 * dims.product(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
    # Where the queries are the keys, a single one is no step of decoding, and is not worth kernels of its own.
    single = 0 if q.shape[-2] == k.shape[-2] != 1 else dims.equal(q.shape[-2], 1)
    if single != 0:
        yield from attention_decode.schedule(context, single, flops)
    if single != 1:
        kernel = _ManyQueries(context)
        yield Scheduled(kernel.e, (1 - single) * kernel.write(), (1 - single) * flops, skips_by_bias=True)


class _ManyQueries(AttentionKernel):
    """A task takes blocks of the queries that share one KV head, with a query in each lane.

    The softmax then needs no reduction across lanes, and the keys need no transposing. A block skips the keys that
    none of its queries sees.
    """

    def __init__(self, context: CpuContext) -> None:
        super().__init__(context)
        b, keys, head_dim = self.b, self.keys, self.head_dim
        self.score_tile = tiles.choose_tile(context.target, self.dtype, _QUERY_VECTORS * b.lanes)
        self.value_tile = tiles.choose_tile(context.target, self.dtype, self.value_dim)
        self.block_q, self.lanes = self.score_tile.nr, tiles.lane_columns(b, self.score_tile.vectors)
        self.panels = dims.ceildiv(self.value_dim, self.value_tile.nr)
        sums = self.panels, self.block_q, self.value_tile.nr
        for_block = (head_dim, self.block_q), (keys, self.block_q), (self.block_q,), sums
        for_head = (keys, dims.ceildiv(head_dim, b.lanes) * b.lanes), (self.panels, keys, self.value_tile.nr)
        arrays = tasks.scratch_arrays(self.e, self.dtype, *for_block, *for_head)
        self.packed_q, self.scores, self.normalizers, self.sums, self.packed_k, self.packed_v = arrays

    def write(self) -> Dim:
        b, groups = self.b, self.op.groups
        blocks = dims.ceildiv(self.queries, self.block_q) * groups
        tasks_per_head = dims.ceildiv(tasks.WANTED_TASKS // 2, dims.maximum(dims.product(self.kv_batch), 1))
        tasks_per_head = dims.maximum(dims.minimum(tasks_per_head, blocks), 1)
        *self.kv_head, task = b.task(*self.kv_batch, tasks_per_head)
        self.range = self.key_range(self.head(self.kv_head, 0))
        self._pack_keys_and_values()
        turns = self.bound(dims.ceildiv(blocks - task, tasks_per_head))
        with b.loop(0, turns) as turn:  # the tasks take blocks in turn, since later queries may see more keys
            block = self.bound(task + turn * tasks_per_head, blocks)
            self.q_head, first = self.head(self.kv_head, block % groups), block // groups * self.block_q
            count = self.bound(dims.minimum(self.queries - first, self.block_q), self.block_q + 1)
            self.first_key, self.key_count = self._keys_seen(first, first + count - 1)
            self._pack_queries(first)
            maxima = [b.variable(b.constant(-math.inf, self.dtype, b.lanes)) for _ in self.lanes]
            if self.op.causal_bias and not self.op.limits_keys:
                self._earlier_scores(first, count, maxima)
            else:
                self._block_scores(first, count, maxima)
            self._weigh_values(first, count, [maximum.get() for maximum in maxima], b.holds((turns, turn + 1)))
            self._finish(first, count)
        return dims.product(self.kv_batch) * tasks_per_head

    def _keys_seen(self, first_query: Dim, last_query: Dim) -> tuple[Dim, Dim]:
        """The first, and their number."""
        start, stop = self.range.keys(first_query, last_query)
        return (self.bound(start), self.bound(stop - start)) if self.op.limits_keys else (start, stop)

    def _key(self, position: Dim) -> Dim:
        return self.b.alias(self.first_key + position, self.keys) if self.op.limits_keys else position

    def _limits(self, query: Dim) -> list[Reg]:
        """The start and the stop of each lane's keys, counted from the block's first."""
        return [self.b.index(limit - self.first_key).cast(INT32) for limit in self.range.keys(query, query)]

    def _pack_keys_and_values(self) -> None:
        """A head's rows lie far apart, where they would conflict in a few sets of the cache."""
        e, b = self.e, self.b
        self.first_key, count = self._keys_seen(0, self.queries - 1)
        with b.loop(0, count) as position:
            key = self._key(position)
            for d, mask in loops.vectors(b, self.head_dim):
                self.packed_k.store([key, d], e.at(self.k, [*self.kv_head, key, d], mask))
            with b.loop(0, self.panels) as panel:
                for columns in tiles.panel_columns(b, panel, self.value_tile.vectors, self.value_dim):
                    for lane, (d, mask) in zip(tiles.lane_columns(b, len(columns)), columns):
                        self.packed_v.store([panel, key, lane], e.at(self.v, [*self.kv_head, key, d], mask))

    def _pack_queries(self, first: Dim) -> None:
        def scaled(lane: Dim, d: Dim) -> Reg:
            query = b.bind(b.index(dims.minimum(first + lane, self.queries - 1)), self.queries)
            return self.e.at(self.q, [*self.q_head, query, d]) * self.op.scale

        b, is_contiguous = self.b, views.strides_of(self.q)[-1] == 1
        vectors = self.head_dim // b.lanes if is_contiguous and isinstance(self.head_dim, int) else 0
        if vectors:
            with b.loop(0, self.score_tile.vectors) as group, b.loop(0, vectors) as vector:
                rows = [scaled(group * b.lanes + n, vector * b.lanes + b.lane) for n in range(b.lanes)]
                for n, column in enumerate(transposing.transposed(b, rows)):
                    self.packed_q.store([vector * b.lanes + n, group * b.lanes + b.lane], column)
        if (rest := self.head_dim - vectors * b.lanes) != 0:
            with b.loop(0, self.block_q) as lane:
                for d in (vectors * b.lanes + n for n in loops.unrolled(b, rest)):
                    self.packed_q.store([d, lane], scaled(lane, d))

    def _block_scores(self, first: Dim, count: Dim, maxima: Sequence[Var]) -> None:
        for _, keys in tiles.RowTiles(self.key_count, self.score_tile.mr).each(self.b):
            self._scores(first, count, [self._key(key) for key in keys], maxima)

    def _earlier_scores(self, first: Dim, count: Dim, maxima: Sequence[Var]) -> None:
        """Skips the later keys, unless a query finds every earlier one masked too. It then weighs them all alike."""
        b, every = self.b, self.b.index(self.keys)
        stop = b.variable(b.index(dims.minimum(dims.maximum(self.keys - self.queries, 0) + first + count, self.keys)))

        def attempt() -> Reg:
            self.key_count = b.bind(tried := stop.get(), self.keys + 1)
            self._block_scores(first, count, maxima)
            is_masked: Reg = reduce(or_, (maximum.get() < MASKING_BIAS / 2 for maximum in maxima)).any()
            stop.set(is_masked.select(every, tried))
            return is_masked & (tried < every)

        b.repeat(attempt)
        self.key_count = b.bind(stop.get(), self.keys + 1)

    def _scores(self, first: Dim, count: Dim, keys: Sequence[Dim], maxima: Sequence[Var]) -> None:
        b, load_k, load_q = self.b, self.packed_k.load, self.packed_q.load
        sums = tiles.microkernel(
            b, self.dtype, keys, self.lanes, (self.head_dim,), load_k, load_q, unroll=self.target.unroll
        )
        for key, row in zip(keys, sums):
            for lane, score, maximum in zip(self.lanes, row, maxima):
                if self.bias:
                    bias = self.e.lined_up(self.bias, [*self.q_head, first + lane, key], b.holds((lane + 1, count)))
                    score = attention_common.biased(self.op, score, bias)
                if self.op.causal or self.op.window:
                    (start, stop), position = self._limits(first + lane), b.index(key - self.first_key).cast(INT32)
                    is_seen = (start <= position) & (position < stop) if self.op.window else position < stop
                    score = is_seen.select(score, -math.inf)
                self.scores.store([key, lane], score)
                maximum.set(score.apply(Opcode.MAX, maximum.get()))

    def _weigh_values(self, first: Dim, count: Dim, maxima: Sequence[Reg], is_last_block: Reg | None) -> None:
        """A chunk of keys at a time, whose exponentials and values stay in the first-level cache for all tiles."""
        b = self.b
        if self.op.window:  # a query that sees no key gets weights of 0, and not NaN
            limits = (self._limits(first + lane) for lane in self.lanes)
            maxima = [(start < stop).select(maximum, 0.0) for (start, stop), maximum in zip(limits, maxima)]
        totals = [self.b.variable(self.b.constant(0, self.dtype, self.b.lanes)) for _ in self.lanes]
        with b.loop(0, self.panels) as panel, b.loop(0, self.block_q) as row:
            for lane in tiles.lane_columns(b, self.value_tile.vectors):
                self.sums.store([panel, row, lane], b.constant(0, self.dtype))
        size = _CHUNK_BYTES // (self.dtype.itemsize * (self.block_q + self.value_tile.nr))
        with b.loop(0, dims.ceildiv(self.key_count, size)) as chunk:
            with loops.block(b, chunk, size, self.key_count) as position:
                self._prefetch_next_head(key := self._key(position), is_last_block)
                for lane, maximum, total in zip(self.lanes, maxima, totals):
                    exponential = functions.exp_nonpositive(self.scores.load(key, lane) - maximum)
                    total.set(total.get() + exponential)
                    self.scores.store([key, lane], attention_common.without_nan(self.op, exponential))
            length = self.bound(dims.minimum(self.key_count - chunk * size, size), size + 1)
            with b.loop(0, self.panels) as panel:
                for columns in tiles.panel_columns(b, panel, self.value_tile.vectors, self.value_dim):
                    for _, rows in tiles.RowTiles(count, self.value_tile.mr).each(b):
                        self._add_values(self.first_key + chunk * size, length, rows, panel, len(columns))
        for lane, total in zip(self.lanes, totals):
            self.normalizers.store([lane], attention_common.normalizer(self.op, total.get()))

    def _prefetch_next_head(self, key: Dim, is_last_block: Reg | None) -> None:
        """A short head takes as long to load as to compute, so the next is loaded while the exponentials run."""
        is_short = all(dims.at_most(size, _MAX_PREFETCHED_HEAD_DIM) for size in (self.head_dim, self.value_dim))
        if self.kv_head and is_short and self.op.groups == 1:
            with self.b.when(both(is_last_block, self.b.holds((self.keys, _MAX_PREFETCHED_KEYS)))):
                for x in (self.q, self.k, self.v):
                    self.prefetch_row(x, [*self.kv_head[:-1], self.kv_head[-1] + 1, key])

    def _add_values(self, first_key: Dim, length: Dim, rows: Sequence[Dim], panel: Dim, vectors: int) -> None:
        def load_weight(query: Dim, position: Dim) -> Reg:
            return self.scores.load(first_key + position, query)

        def load_value(position: Dim, lane: Dim) -> Reg:
            return self.packed_v.load(panel, first_key + position, lane)

        b, lanes, unroll = self.b, tiles.lane_columns(self.b, vectors), self.target.unroll
        sums = tiles.microkernel(b, self.dtype, rows, lanes, (length,), load_weight, load_value, unroll=unroll)
        # All loads come first, since a short tile may hold its last row twice.
        places = [([panel, row, lane], x) for row, totals in zip(rows, sums) for lane, x in zip(lanes, totals)]
        for place, total in [(place, self.sums.load(*place) + x) for place, x in places]:
            self.sums.store(place, total)

    def _finish(self, first: Dim, count: Dim) -> None:
        b = self.b
        with b.loop(0, count) as row, b.loop(0, self.panels) as panel:
            for columns in tiles.panel_columns(b, panel, self.value_tile.vectors, self.value_dim):
                for lane, (column, mask) in zip(tiles.lane_columns(b, len(columns)), columns):
                    result = self.sums.load(panel, row, lane) * self.normalizers.load(row)
                    self.e.finish([*self.q_head, b.alias(first + row, self.queries), column], result, mask)
