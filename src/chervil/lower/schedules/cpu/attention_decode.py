"""Attention for one query, as in decoding, where a query in each lane would leave all lanes but one idle.

It is split-K: a task takes a chunk of one KV head's keys for all the heads of its group, and a second kernel merges the
chunks. Only the number of keys decides the chunks, so the number of threads does not change the result.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from chervil.ir import dims, dtypes
from chervil.ir.dims import Dim
from chervil.ir.kernel import Opcode
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Index
from chervil.lower.schedules import attention_common
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks, tiles
from chervil.lower.schedules.cpu.attention_kernel import AttentionKernel

_MAX_CHUNK = 256  # keys, whose values stay in the core's cache
_TILE = 4  # keys or vectors of values, for each head of a register tile


def schedule(context: CpuContext, chosen: Dim, flops: Dim) -> Iterator[Scheduled]:
    split, merge = _Split(context), _Merge(context)
    yield Scheduled(split.e, chosen * split.write(), chosen * flops)
    yield Scheduled(merge.e, chosen * merge.write())


class _DecodeKernel(AttentionKernel):
    def __init__(self, context: CpuContext) -> None:
        super().__init__(context)
        b, groups = self.b, self.op.groups
        self.tile_count = -(-groups // (self.target.vector_registers // _TILE - 1))
        self.tile_heads = -(-groups // self.tile_count)
        self.chunks = dims.ceildiv(dims.minimum(self.keys, self.op.window or self.keys), _MAX_CHUNK)
        # For each head and chunk: the weighted values, then the largest score and the total of the exponentials.
        self.maximum_at = dims.ceildiv(self.value_dim, b.lanes) * b.lanes
        shape = (*self.kv_batch, self.chunks, self.tile_count * self.tile_heads, self.maximum_at + b.lanes + 1)
        self.partials = tasks.ScratchArray(b, self.e.scratch("partials", self.dtype, dims.product(shape)), 0, shape, 0)
        self.lowest = b.constant(np.finfo(self.dtype).min, self.dtype)


class _Split(_DecodeKernel):
    def write(self) -> Dim:
        b, heads = self.b, self.tile_count * self.tile_heads
        shapes = (heads, dims.ceildiv(self.head_dim, b.lanes) * b.lanes), (heads, _MAX_CHUNK + b.lanes)
        self.packed_q, self.scores = tasks.scratch_arrays(self.e, self.dtype, *shapes)
        *self.kv_head, self.chunk = b.task(*self.kv_batch, self.chunks)
        with b.loop(0, self.tile_count) as tile:
            members = [tile * self.tile_heads + n for n in range(self.tile_heads)]
            start, stop = self.key_range(self.head(self.kv_head, 0)).keys(0, 0)
            size = dims.ceildiv(stop - start, dims.maximum(self.chunks, 1))
            self.first = self.bound(start + self.chunk * size)
            self.count = self.bound(dims.maximum(dims.minimum(stop - self.first, size), 0), _MAX_CHUNK + 1)
            with b.loop(0, self.tile_heads) as n:
                self._pack_query(tile * self.tile_heads + n)
            with b.loop(0, dims.ceildiv(self.count, min(_TILE, b.lanes))) as step:
                self._dots(members, step * min(_TILE, b.lanes))
            with b.loop(0, self.tile_heads) as n:
                self._softmax(tile * self.tile_heads + n)
            vectors = (8 if self.tile_heads == 1 else _TILE) if isinstance(self.value_dim, int) else 1
            with b.loop(0, dims.ceildiv(self.value_dim, vectors * b.lanes)) as panel:
                for columns in tiles.panel_columns(b, panel, vectors, self.value_dim):
                    self._values(members, columns)
        return dims.product(self.kv_batch) * self.chunks

    def _key(self, position: Dim) -> Dim:
        return self.b.alias(self.first + position, self.keys)

    def _head(self, member: Dim) -> Index:
        """The last tile repeats the last head."""
        return self.head(self.kv_head, dims.minimum(member, self.op.groups - 1))

    def _pack_query(self, member: Dim) -> None:
        for d, mask in loops.vectors(self.b, self.head_dim):
            self.packed_q.store([member, d], self.e.at(self.q, [*self._head(member), 0, d], mask) * self.op.scale)

    def _dots(self, members: Sequence[Dim], position: Dim) -> None:
        """A few keys' scores. Their values are prefetched meanwhile."""
        b = self.b
        keys = [self._key(self.bound(dims.minimum(position + n, self.count - 1))) for n in range(min(_TILE, b.lanes))]
        sums = [[b.variable(b.constant(0, self.dtype, b.lanes)) for _ in keys] for _ in members]
        for key in keys:
            self.prefetch_row(self.v, [*self.kv_head, key])
        for d, mask in loops.vectors(b, self.head_dim):
            queries = [self.packed_q.load(member, d) for member in members]
            for n, key in enumerate(keys):
                k = self.e.at(self.k, [*self.kv_head, key, d], mask)
                for q, row in zip(queries, sums):
                    total = q.fma(k, old := row[n].get())
                    row[n].set(total if mask is None else mask.select(total, old))
        for member, row in zip(members, sums):  # the next keys overwrite the spare lanes
            self.scores.store([member, position + b.lane], _sums_in_lanes([x.get() for x in row]))

    def _softmax(self, member: Dim) -> None:
        b, op = self.b, self.op

        def score(position: Dim, mask: Reg | None) -> Reg:
            x = self.scores.load(member, position)
            if self.bias:
                bias = self.e.lined_up(self.bias, [*self._head(member), 0, self._key(position)], mask)
                x = self.scores.store([member, position], attention_common.biased(op, x, bias))
            return x

        def exponential(position: Dim, mask: Reg | None) -> Reg:
            x = functions.exp_nonpositive(self.scores.load(member, position) - maximum)
            self.scores.store([member, position], attention_common.without_nan(op, x))
            return x

        maximum = loops.reduce_row(b, "max", self.dtype, self.count, score).apply(Opcode.MAX, self.lowest)
        total = loops.reduce_row(b, "add", self.dtype, self.count, exponential)
        for offset, x in enumerate((maximum, total)):
            self.partials.store([*self.kv_head, self.chunk, member, self.maximum_at + offset], x)

    def _values(self, members: Sequence[Dim], columns: tiles.Columns) -> None:
        """The next chunk's keys are prefetched meanwhile."""

        def load_v(column: tuple[Dim, Reg | None], position: Dim) -> Reg:
            return self.e.at(self.v, [*self.kv_head, self._key(position), column[0]], column[1])

        def load_weight(position: Dim, member: Dim) -> Reg:
            return self.scores.load(member, position)

        def prefetch(position: Index) -> None:
            self.prefetch_row(self.k, [*self.kv_head, self._key(position[0] + self.count)])

        # The heads' weights stay in registers, as they are fewer than the vectors of values.
        sums = tiles.microkernel(self.b, self.dtype, columns, members, (self.count,), load_v, load_weight, prefetch)
        for (column, _), totals in zip(columns, sums):
            for member, total in zip(members, totals):
                self.partials.store([*self.kv_head, self.chunk, member, column], total)


class _Merge(_DecodeKernel):
    def write(self) -> Dim:
        return tasks.for_rows(self.b, (*self.kv_batch, self.op.groups), self.chunks * self.value_dim, self._merge)

    def _merge(self, row: Index) -> None:
        b, op, (*kv_head, member) = self.b, self.op, row
        head = self.head(kv_head, member)

        def load(chunk: Dim, column: Dim) -> Reg:
            return self.partials.load(*kv_head, chunk, member, column)

        maximum = loops.reduce_axis(b, "max", self.dtype, self.chunks, lambda n: load(n, self.maximum_at), 1)
        total = b.variable(b.constant(0, self.dtype))
        with b.loop(0, self.chunks) as chunk:  # each chunk's factor takes the place of its maximum
            factor = functions.exp_nonpositive(load(chunk, self.maximum_at) - maximum)
            total.set(load(chunk, self.maximum_at + 1).fma(factor, total.get()))
            self.partials.store([*kv_head, chunk, member, self.maximum_at], attention_common.without_nan(op, factor))
        start, stop = self.key_range(head).keys(0, 0)
        is_masked = total.get().equals(0.0) & (b.index(stop - start) > 0)  # by its bias, for which softmax gives NaN
        normalizer = attention_common.normalizer(op, is_masked.select(math.nan, total.get()))
        for column, mask in loops.vectors(b, self.value_dim):
            weighted = b.variable(b.constant(0, self.dtype, b.lanes))
            with b.loop(0, self.chunks) as chunk:
                weighted.set(load(chunk, column).fma(load(chunk, self.maximum_at), weighted.get()))
            self.e.finish([*head, 0, column], weighted.get() * normalizer, mask)


def _sums_in_lanes(vectors: Sequence[Reg]) -> Reg:
    """Lane n has the sum of vector n's lanes, for as many vectors as `ADD_PAIRS` has lanes in a group."""
    b, distance = vectors[0].builder, len(vectors)
    while len(vectors) > 1:
        vectors = [x.apply(Opcode.ADD_PAIRS, y) for x, y in zip(vectors[::2], vectors[1::2])]
    (total,) = vectors
    while distance < total.lanes:
        total += b.pure(Opcode.ROTATE, (total, b.constant(distance, dtypes.INT32)), total.dtype, total.lanes)
        distance *= 2
    return total
