"""FlashAttention: both products on tensor cores, with an online softmax on the fragments between them.

A warp has 16 queries, and the workgroup shares tiles of keys and values, which are double-buffered.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, composites, dims
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, INT32
from chervil.ir.graph import TensorType, Value
from chervil.ir.kernel import Opcode
from chervil.ir.target.gpu import GpuTarget
from chervil.ir.target.matrix import MatrixInstruction
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.schedules import attention_common
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import attention_decode, grid, online_softmax
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.schedules.gpu.tensor_cores import fragments, shared_tiles
from chervil.lower.schedules.gpu.tensor_cores.operands import aligned, instruction_for, may_round
from chervil.lower.schedules.gpu.tensor_cores.shared_tiles import WARP, GlobalOperand, SharedTile, Store
from chervil.lower.select import views
from chervil.lower.size_estimates import estimate

_WARPS, _STAGES = 4, 2
_MAX_HEAD_BYTES = 512  # of a query, which stays in registers
_MAX_VALUE_SIZE = 160  # likewise for the weighted values
_MAX_SPLIT_SIZE = 64  # of both, with three TF32 products
_LOG2_E = math.log2(math.e)


@frozen
class FlashAttention(composites.Attention):
    """Keys and values have the instruction's type, and whole, aligned chunks. The queries may be of any float type."""

    instruction: MatrixInstruction | None = None

    def infer(self, *inputs: TensorType) -> TensorType:
        return super().infer(replace(inputs[0], dtype=FLOAT32), *inputs[1:])

    @property
    def label(self) -> str:
        return "attention_mma"


def choose_instruction(q: Value, k: Value, v: Value, target: GpuTarget) -> MatrixInstruction | None:
    if q.dtype != FLOAT32 or q.shape[-2] == 1:
        return None
    sizes, products = (k.shape[-1], v.shape[-1]), 1 if may_round(target, q) else 3
    may_widen = dims.at_most(2, q.shape[-2])  # or else each decoding step would copy the KV cache
    for dtype in [k.dtype] * (k.dtype == v.dtype) + [FLOAT32] * may_widen:
        limits = (_MAX_HEAD_BYTES // dtype.itemsize, _MAX_VALUE_SIZE) if products == 1 else (_MAX_SPLIT_SIZE,) * 2
        fits = all(isinstance(n, int) and 0 < n <= limit and n % 8 == 0 for n, limit in zip(sizes, limits))
        if fits and (instruction := instruction_for("attention", dtype, target, products)):
            return instruction
    return None


def select(op: composites.Attention, inputs: Sequence[Value], target: GpuTarget) -> Value | None:
    q, k, v, *rest = inputs
    if (instruction := choose_instruction(q, k, v, target)) is None:
        return None
    k, v = (aligned(x if instruction.per_word > 1 else build.cast(x, FLOAT32)) for x in (k, v))
    return build.apply(FlashAttention(**vars(op), instruction=instruction), views.before_upcast(q), k, v, *rest)


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    is_decode, decoding = attention_decode.launches(context)
    yield from decoding
    e, b = context.start(2, _WARPS * WARP)
    block = _QueryBlock(context, e, b)
    block.key_loop()
    block.epilogue()
    flops = online_softmax.flops_of(context.anchor)
    yield grid.only_if(1 - is_decode, Scheduled(e, block.workgroups, flops, skips_by_bias=True))


class _Row:
    """One of a thread's queries, with its softmax. Four threads share it, and each has a part of the total."""

    def __init__(
        self, b: GpuBuilder, position: Dim, queries: Dim, keys: attention_common.KeyRange, scale: float
    ) -> None:
        self.exists, self.query = b.holds((position + 1, queries)), grid.clamped(b, position, queries)
        self.start, self.stop = keys.keys(self.query, self.query)
        self.scale = b.constant(scale, FLOAT32)
        self.maximum = b.variable(b.constant(np.finfo(FLOAT32).min, FLOAT32))
        self.total = b.variable(b.constant(0, FLOAT32))


class _KeyValueTiles:
    """`length` keys and values of one head in shared memory, for each of two stages."""

    def __init__(self, context: GpuContext, e: Elements, b: GpuBuilder, head: Index, stop: Dim) -> None:
        op, cores, (_, k, v, *_) = context.anchor_op(FlashAttention), context.target.tensor_cores, context.anchor.inputs
        x = op.instruction
        assert x and cores
        self._b, self._stop, self._head = b, stop, [*head[:-1], *(n // op.groups for n in head[-1:])]
        sizes = dims.ceildiv(k.shape[-1], x.k) * x.k, v.shape[-1]
        k_chunks, v_chunks = (estimate(n) // shared_tiles.per_chunk(k) for n in sizes)
        key_words, value_words = (_STAGES * shared_tiles.tile_words(1, n) for n in (k_chunks, v_chunks))
        # The scores take registers, of which there are fewer with long rows, split operands or copies through them.
        self.length = 16 if x.products > 1 else 64 if cores.has_async_copies and max(k_chunks, v_chunks) <= 16 else 32
        while self.length > 16 and 4 * self.length * (key_words + value_words) > cores.shared_bytes * 2 // 3:
            self.length //= 2
        shared = b.shared(INT32, self.length * (key_words + value_words))
        self.keys = SharedTile(b, shared, 0, self.length, k_chunks)
        self.values = SharedTile(b, shared, self.length * key_words, self.length, v_chunks)
        self._operands = [GlobalOperand(context, e, b, y, shared) for y in (k, v)]
        self.pipeline = shared_tiles.Pipeline(b, cores)

    def start_copies(self, stage: Dim, first_key: Dim) -> None:
        for tile, operand in zip((self.keys, self.values), self._operands):
            self.pipeline.start(tile.copies(stage, partial(self._copy, operand, first_key)))

    def _copy(self, operand: GlobalOperand, first_key: Dim, row: Dim, chunk: Dim, destination: Dim) -> Store | None:
        """Keys past the last visible one become zeros, as a KV cache's unused part may hold anything."""
        b, (keys, size), count = self._b, operand.value.shape[-2:], shared_tiles.per_chunk(operand.value)
        index = [*self._head, b.alias(first_key + row, keys), b.alias(chunk, size // count) * count]
        return operand.copy(index, b.holds((first_key + row + 1, self._stop), (chunk + 1, size // count)), destination)


class _QueryBlock:
    def __init__(self, context: GpuContext, e: Elements, b: GpuBuilder) -> None:
        op = context.anchor_op(FlashAttention)
        x = op.instruction
        assert x
        self._op = op = replace(op, window=min(op.window, online_softmax.MAX_WINDOW))
        self._e, self._b, self._warp = e, b, fragments.Warp(b, x)
        self._q, k, v, self._bias, lengths = op.operands(context.anchor.inputs)
        (*heads, queries, _), self._keys, self._height = self._q.shape, k.shape[-2], _WARPS * x.m
        blocks = dims.ceildiv(queries, self._height)
        self.workgroups = dims.product(heads) * blocks
        *self._head, block = b.task(*heads, blocks)
        first = (blocks - 1 - block if op.causal else block) * self._height  # the longest start first
        last = dims.minimum(first + self._height, queries) - 1
        self._last_position = dims.maximum(self._keys - queries, 0) + first + (self._warp.number + 1) * x.m - 1
        length = e.lined_up(lengths, [*self._head, 0, 0]) if lengths else None
        visible = attention_common.KeyRange(b, op, queries, self._keys, length)
        self._start, self._stop = (b.bind(b.index(n)) for n in visible.keys(first, last))
        self._seen_by_all = visible.keys(last, last)[0], visible.keys(first, first)[1]

        # Without a bias, the scores are in powers of 2 from the start.
        self._to_exponent = _LOG2_E if self._bias else 1.0
        scale, layout = op.scale * _LOG2_E / self._to_exponent, x.sum_layout
        rows = (layout.position(self._warp.lane, n)[0] for n in range(0, layout.length, 2))
        self._rows = [_Row(b, first + self._warp.number * x.m + row, queries, visible, scale) for row in rows]
        self._distances = [2**bit for bit, (row_step, _) in enumerate(layout.thread) if row_step == 0]

        self._head_size, self._steps = estimate(k.shape[-1]), -(-estimate(k.shape[-1]) // x.k)
        self._tiles = _KeyValueTiles(context, e, b, self._head, self._stop)
        self._weighted = [b.variable(self._warp.zeros()) for _ in range(estimate(v.shape[-1]) // x.n)]

    def key_loop(self) -> None:
        """Over the keys that any of the block's queries sees, so causal attention skips half of them."""
        b, tiles, pipeline, count = self._b, self._tiles, self._tiles.pipeline, self._tiles.length
        tiles.start_copies(0, self._start)
        queries = self._load_queries()
        pipeline.commit()
        with b.loop(0, dims.ceildiv(self._stop - self._start, count), dims.ceildiv(self._keys, count)) as step:
            stage, first_key = b.bind(b.index(step % _STAGES), _STAGES), self._start + step * count
            pipeline.wait(0)
            tiles.start_copies(1 - stage, first_key + count)
            with b.when(self._matters(first_key) if self._op.causal_bias and not self._op.limits_keys else None):
                scores = self._masked(self._scores(queries, stage, first_key), first_key)
                self._add_values(*self._softmax(scores), stage)
            pipeline.commit()
        pipeline.wait(0)  # no copy may outlive the workgroup

    def epilogue(self) -> None:
        b, x = self._b, self._warp.instruction
        totals = [self._across_row(Opcode.ADD, row.total.get()) for row in self._rows]
        for number, (row, total) in enumerate(zip(self._rows, totals)):
            factor = attention_common.final_factor(self._op, total, b.index(row.stop - row.start) > 0)
            with b.when(row.exists):
                for j, sums in enumerate(variable.get() for variable in self._weighted):
                    pair = b.pack([sums.extract(2 * number + n) for n in range(2)])
                    column = j * x.n + x.sum_layout.position(self._warp.lane, 2 * number)[1]
                    self._e.finish([*self._head, row.query, column + b.along], pair * factor)

    def _matters(self, first_key: Dim) -> Reg:
        """Keys that the bias hides from all a warp's queries count only if it has hidden all others from one."""
        b, lowest = self._b, reduce(Reg.at_most, (row.maximum.get() for row in self._rows))
        for distance in (2**bit for bit in range(WARP.bit_length() - 1) if 2**bit not in self._distances):
            lowest = b.shuffle(lowest, distance).at_most(lowest)
        return (b.index(first_key) <= b.index(self._last_position)) | (lowest < composites.MASKING_BIAS / 2)

    def _load_queries(self) -> list[list[Reg]]:
        """A fragment for each step along the head."""
        b, x = self._b, self._warp.instruction
        elements: list[tuple[_Row, Reg]] = []
        for step in range(self._steps):
            for first in range(0, x.a_layout.length, x.per_word):
                (offset, corner), column = x.a_layout.corner(first), x.a_layout.position(self._warp.lane, first)[1]
                row, loaded = self._rows[offset // 8], b.constant(0, FLOAT32)
                if step * x.k + corner < self._head_size:
                    index = [*self._head, row.query, step * x.k + column + (b.along if x.per_word > 1 else 0)]
                    loaded = self._e.at(self._q, index)
                elements += [(row, loaded.extract(n)) for n in range(x.per_word)]
        factors = {row: self._fit_float16(row, [y for own, y in elements if own is row]) for row in self._rows}
        scaled, size = [y * factor if (factor := factors[row]) else y for row, y in elements], x.a_layout.length
        return [self._warp.packed(scaled[start : start + size]) for start in range(0, len(scaled), size)]

    def _fit_float16(self, row: _Row, elements: Sequence[Reg]) -> Reg | None:
        """A power of 2 that brings a float32 query into float16's range, and which its scores' scale undoes."""
        if self._warp.instruction.a_type != "float16" or self._q.dtype != FLOAT32:
            return None
        largest = self._across_row(
            Opcode.MAX,
            reduce(lambda high, y: abs(y).apply(Opcode.MAX, high), elements, self._b.constant(2.0**-64, FLOAT32)),
        )
        exponent = (largest.bitcast(INT32) >> 23).at_most(253)
        row.scale = row.scale * (exponent << 23).bitcast(FLOAT32)
        return ((254 - exponent) << 23).bitcast(FLOAT32)

    def _scores(self, queries: Sequence[Sequence[Reg]], stage: Dim, first_key: Dim) -> list[list[Reg]]:
        """Each row's, in the order of `_key`."""
        warp = self._warp
        sums = [warp.zeros()] * (self._tiles.length // warp.instruction.n)
        for step, fragment in enumerate(queries):
            keys = warp.load_b(self._tiles.keys, stage, 0, len(sums), step)
            sums = [warp.multiply(fragment, warp.prepared(key), total) for key, total in zip(keys, sums)]
        scores = [
            [total.extract(2 * number + n) * row.scale for total in sums for n in range(2)]
            for number, row in enumerate(self._rows)
        ]
        if self._bias is None:
            return scores
        columns = [grid.clamped(self._b, first_key + self._key(n), self._keys) for n in range(len(scores[0]))]
        return [
            [
                attention_common.biased(self._op, score, self._e.lined_up(self._bias, [*self._head, row.query, key]))
                for score, key in zip(own, columns)
            ]
            for row, own in zip(self._rows, scores)
        ]

    def _key(self, number: int) -> Dim:
        x = self._warp.instruction
        return number // 2 * x.n + x.sum_layout.position(self._warp.lane, number % 2)[1]

    def _masked(self, scores: list[list[Reg]], first_key: Dim) -> list[list[Reg]]:
        """Only a tile at an edge of the visible keys needs tests."""
        b, (start, stop) = self._b, self._seen_by_all
        is_inside = b.holds((start, first_key), (first_key + self._tiles.length, stop))
        if is_inside is None or (not self._op.limits_keys and self._keys % self._tiles.length == 0):
            return scores
        variables = [[b.variable(score) for score in own] for own in scores]
        with b.when(~is_inside):
            for row, own in zip(self._rows, variables):
                for key, score in ((first_key + self._key(n), score) for n, score in enumerate(own)):
                    if is_visible := b.holds((row.start, key), (key + 1, row.stop)):
                        score.set(is_visible.select(score.get(), -math.inf))
        return [[score.get() for score in own] for own in variables]

    def _softmax(self, scores: Sequence[Sequence[Reg]]) -> tuple[list[Reg], list[list[Reg]]]:
        """For each row, the factor for what it has so far, and the new exponentials."""
        results = []
        for row, own in zip(self._rows, scores):
            old = row.maximum.get()
            new = self._across_row(Opcode.MAX, reduce(lambda high, y: y.apply(Opcode.MAX, high), own, old))
            gaps = [y - new for y in (old, *own)]
            rescale, *exponentials = ((y * self._to_exponent if self._bias else y).apply(Opcode.EXP2) for y in gaps)
            row.maximum.set(new)
            row.total.set(sum(exponentials, row.total.get() * rescale))
            results.append([attention_common.without_nan(self._op, y) for y in (rescale, *exponentials)])
        return [own[0] for own in results], [own[1:] for own in results]

    def _add_values(self, rescales: Sequence[Reg], exponentials: Sequence[Sequence[Reg]], stage: Dim) -> None:
        """A thread's scores are already the elements that it must give as A, so none moves between threads."""
        warp, x = self._warp, self._warp.instruction
        factors = self._b.pack([rescale for rescale in rescales for _ in range(2)])
        sums = [variable.get() * factors for variable in self._weighted]
        for step in range(self._tiles.length // x.k):
            corners = (x.a_layout.corner(n) for n in range(x.a_layout.length))
            keys = [
                (row // 8, step * x.k + estimate(fragments.interleaved(k) if warp.is_tf32 else k)) for row, k in corners
            ]
            weights = warp.packed([exponentials[row][key // x.n * 2 + key % 2] for row, key in keys])
            values = warp.load_transposed_b(self._tiles.values, stage, len(sums), step)
            sums = [warp.multiply(weights, warp.prepared(value), total) for value, total in zip(values, sums)]
        for variable, total in zip(self._weighted, sums):
            variable.set(total)

    def _across_row(self, opcode: Opcode, value: Reg) -> Reg:
        for distance in self._distances:
            value = self._b.shuffle(value, distance).apply(opcode, value)
        return value
