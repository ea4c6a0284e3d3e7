"""Attention in one kernel: scores, softmax and values, which stay in each thread's scratch memory."""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce

from chervil.ir import composites, dims, dtypes
from chervil.ir.dims import Dim
from chervil.ir.kernel import Opcode
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg, Var, both
from chervil.lower.schedules import attention_common
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks, tiles
from chervil.lower.size_estimates import estimate

_QUERY_VECTORS = 2
_MAX_PREFETCHED_KEYS, _MAX_PREFETCHED_HEAD_DIM = 256, 128


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    q, k, v = context.anchor.inputs[:3]
    flops = 2 * dims.product(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
    single = dims.equal(q.shape[-2], 1)
    for variant, chosen in ((_OneQuery, single), (_ManyQueries, 1 - single)):
        if chosen != 0:
            kernel: _OneQuery | _ManyQueries = variant(context)
            yield Scheduled(kernel.e, chosen * kernel.write(), chosen * flops)


class _AttentionKernel:
    def __init__(self, context: CpuContext) -> None:
        self.op, (self.q, self.k, self.v, *self.bias) = context.anchor_op(composites.Attention), context.anchor.inputs
        self.target, self.e = context.target, context.elements(context.target.lanes(self.q.dtype))
        self.b, self.dtype = self.e.builder, dtypes.compute_type(self.q.dtype)
        *self.batch, self.queries, self.head_dim = self.q.shape
        self.keys, self.value_dim = self.k.shape[-2], self.v.shape[-1]


class _OneQuery(_AttentionKernel):
    """For decoding, where a query in each lane would leave all lanes but one idle. A task takes one head."""

    def write(self) -> Dim:
        b, op = self.b, self.op
        (self.scores,) = tasks.scratch_arrays(self.e, self.dtype, (1, dims.ceildiv(self.keys, b.lanes) * b.lanes))
        self.head = b.task(*self.batch)
        with b.loop(0, self.keys) as key:
            self.scores.store([0, key], self._dot(key))
        maximum = loops.reduce_row(b, "max", self.dtype, self.keys, self._score)
        total = loops.reduce_row(b, "add", self.dtype, self.keys, lambda key, _: self._exponential(key, maximum))
        normalizer, vectors = attention_common.normalizer(op, total), 8 if isinstance(self.value_dim, int) else 1
        with b.loop(0, dims.ceildiv(self.value_dim, vectors * b.lanes)) as panel:
            for columns in tiles.panel_columns(b, panel, vectors, self.value_dim):
                self._values(columns, normalizer)
        return dims.product(self.batch)

    def _dot(self, key: Dim) -> Reg:
        def term(d: Dim, mask: Reg | None) -> Reg:
            return self.e.at(self.q, [*self.head, 0, d], mask) * self.e.at(self.k, [*self.head, key, d], mask)

        b, size = self.b, self.head_dim
        if not (isinstance(size, int) and size % b.lanes == 0 and 0 < size <= 16 * b.lanes):
            return loops.reduce_row(b, "add", self.dtype, size, term)
        terms = [term(b.alias(start + b.lane, size), None).splat(b.lanes) for start in range(0, size, b.lanes)]
        return functions.across_lanes("add", reduce(Reg.__add__, terms))

    def _score(self, key: Dim, mask: Reg | None) -> Reg:
        score = self.scores.load(0, key, mask=mask) * self.op.scale
        for x in self.bias:
            score = attention_common.biased(self.op, score, self.e.lined_up(x, [*self.head, 0, key], mask))
        return self.scores.store([0, key], score)

    def _exponential(self, key: Dim, maximum: Reg) -> Reg:
        exponential = functions.exp_nonpositive(self.scores.load(0, key) - maximum)
        self.scores.store([0, key], attention_common.without_nan(self.op, exponential))
        return exponential

    def _values(self, columns: tiles.Columns, normalizer: Reg) -> None:
        def load_v(key: Dim, column: tuple[Dim, Reg | None]) -> Reg:
            return self.e.at(self.v, [*self.head, key, column[0]], column[1])

        sums = tiles.microkernel(self.b, self.dtype, [0], columns, (self.keys,), self.scores.load, load_v)
        for (column, mask), total in zip(columns, sums[0]):
            self.e.finish([*self.head, 0, column], total * normalizer, mask)


class _ManyQueries(_AttentionKernel):
    """A task takes blocks of one head's queries, with a query in each lane.

    The softmax then needs no reduction across lanes, and the keys need no transposing.
    """

    def __init__(self, context: CpuContext) -> None:
        super().__init__(context)
        b, keys, head_dim = self.b, self.keys, self.head_dim
        self.score_tile = tiles.choose_tile(context.target, self.dtype, _QUERY_VECTORS * b.lanes)
        self.value_tile = tiles.choose_tile(context.target, self.dtype, self.value_dim)
        self.block_q, self.lanes = self.score_tile.nr, tiles.lane_columns(b, self.score_tile.vectors)
        self.panels = dims.ceildiv(self.value_dim, self.value_tile.nr)
        for_block = (head_dim, self.block_q), (keys, self.block_q), (self.block_q,)
        for_head = (keys, dims.ceildiv(head_dim, b.lanes) * b.lanes), (self.panels, keys, self.value_tile.nr)
        arrays = tasks.scratch_arrays(self.e, self.dtype, *for_block, *for_head)
        self.packed_q, self.scores, self.normalizers, self.packed_k, self.packed_v = arrays

    def write(self) -> Dim:
        b, blocks = self.b, dims.ceildiv(self.queries, self.block_q)
        tasks_per_head = dims.ceildiv(tasks.WANTED_TASKS // 2, dims.maximum(dims.product(self.batch), 1))
        blocks_per_task = dims.maximum(dims.ceildiv(blocks, dims.maximum(tasks_per_head, 1)), 1)
        grid = (*self.batch, dims.ceildiv(blocks, blocks_per_task))
        *self.head, task = b.task(*grid)
        self._pack_keys_and_values()
        with loops.block(b, task, blocks_per_task, blocks) as block:
            first = block * self.block_q
            count = b.bind(b.index(dims.minimum(self.queries - first, self.block_q)), self.block_q + 1)
            self._pack_queries(first)
            maxima = [b.variable(b.constant(-math.inf, self.dtype, b.lanes)) for _ in self.lanes]
            for _, keys in tiles.RowTiles(self.keys, self.score_tile.mr).each(b):
                self._scores(first, count, keys, maxima)
            self._softmax([maximum.get() for maximum in maxima], b.holds((blocks, block + 1)))
            with b.loop(0, self.panels) as panel:
                for columns in tiles.panel_columns(b, panel, self.value_tile.vectors, self.value_dim):
                    for _, rows in tiles.RowTiles(count, self.value_tile.mr).each(b):
                        self._values(first, rows, panel, columns)
        return dims.product(grid)

    def _pack_keys_and_values(self) -> None:
        """A head's rows lie far apart, where they would conflict in a few sets of the cache."""
        e, b = self.e, self.b
        with b.loop(0, self.keys) as key:
            for d, mask in loops.vectors(b, self.head_dim):
                self.packed_k.store([key, d], e.at(self.k, [*self.head, key, d], mask))
            with b.loop(0, self.panels) as panel:
                for columns in tiles.panel_columns(b, panel, self.value_tile.vectors, self.value_dim):
                    for lane, (d, mask) in zip(tiles.lane_columns(b, len(columns)), columns):
                        self.packed_v.store([panel, key, lane], e.at(self.v, [*self.head, key, d], mask))

    def _pack_queries(self, first: Dim) -> None:
        with self.b.loop(0, self.block_q) as lane:
            query = self.b.bind(self.b.index(dims.minimum(first + lane, self.queries - 1)), self.queries)
            for d in loops.unrolled(self.b, self.head_dim):
                self.packed_q.store([d, lane], self.e.at(self.q, [*self.head, query, d]) * self.op.scale)

    def _scores(self, first: Dim, count: Dim, keys: Sequence[Dim], maxima: Sequence[Var]) -> None:
        b, load_k, load_q = self.b, self.packed_k.load, self.packed_q.load
        sums = tiles.microkernel(
            b, self.dtype, keys, self.lanes, (self.head_dim,), load_k, load_q, unroll=self.target.unroll
        )
        for key, row in zip(keys, sums):
            for lane, score, maximum in zip(self.lanes, row, maxima):
                for x in self.bias:
                    bias = self.e.lined_up(x, [*self.head, first + lane, key], b.holds((lane + 1, count)))
                    score = attention_common.biased(self.op, score, bias)
                self.scores.store([key, lane], score)
                maximum.set(score.apply(Opcode.MAX, maximum.get()))

    def _softmax(self, maxima: Sequence[Reg], is_last_block: Reg | None) -> None:
        totals = [self.b.variable(self.b.constant(0, self.dtype, self.b.lanes)) for _ in self.lanes]
        with self.b.loop(0, self.keys) as key:
            self._prefetch_next_head(key, is_last_block)
            for lane, maximum, total in zip(self.lanes, maxima, totals):
                exponential = functions.exp_nonpositive(self.scores.load(key, lane) - maximum)
                total.set(total.get() + exponential)
                self.scores.store([key, lane], attention_common.without_nan(self.op, exponential))
        for lane, total in zip(self.lanes, totals):
            self.normalizers.store([lane], attention_common.normalizer(self.op, total.get()))

    def _prefetch_next_head(self, key: Dim, is_last_block: Reg | None) -> None:
        """A short head takes as long to load as to compute, so the next is loaded while the exponentials run."""
        if self.head and all(dims.at_most(size, _MAX_PREFETCHED_HEAD_DIM) for size in (self.head_dim, self.value_dim)):
            with self.b.when(both(is_last_block, self.b.holds((self.keys, _MAX_PREFETCHED_KEYS)))):
                for x in (self.q, self.k, self.v):
                    for d in range(0, estimate(x.shape[-1]), self.target.cache_line_bytes // x.dtype.itemsize):
                        self.e.prefetch(x, [*self.head[:-1], self.head[-1] + 1, key, 0], d)

    def _values(self, first: Dim, rows: Sequence[Dim], panel: Dim, columns: tiles.Columns) -> None:
        b, lanes, load_v = self.b, tiles.lane_columns(self.b, len(columns)), partial(self.packed_v.load, panel)
        sums = tiles.microkernel(
            b,
            self.dtype,
            rows,
            lanes,
            (self.keys,),
            lambda q, k: self.scores.load(k, q),
            load_v,
            unroll=self.target.unroll,
        )
        for row, totals in zip(rows, sums):
            normalizer = self.normalizers.load(row)
            for (column, mask), total in zip(columns, totals):
                self.e.finish([*self.head, self.b.alias(first + row, self.queries), column], total * normalizer, mask)
