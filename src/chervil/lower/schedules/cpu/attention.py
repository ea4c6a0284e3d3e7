"""Attention in one kernel. A task takes a block of queries, one to a lane, through scores, softmax and values.

With queries in the lanes the softmax needs no sums across lanes, and the keys need no transposing.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

from chervil.ir import composites, dims, dtypes
from chervil.ir.dims import Dim
from chervil.ir.plan import THREADS
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg, Var, both
from chervil.lower.codegen.elements import Elements
from chervil.lower.schedules import attention_common
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.cpu import tasks, tiles
from chervil.lower.schedules.cpu.context import Context
from chervil.lower.schedules.size_estimates import estimate

_VECTORS = 2
_LINE = 64  # bytes of a cache line
_MAX_FETCHED, _WIDEST_FETCHED = 256, 128  # keys and columns of a head that is fetched ahead


def schedule(context: Context) -> Iterator[Scheduled]:
    q, k, v = context.anchor.inputs[:3]
    flops = 2 * dims.product(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
    single = dims.equal(q.shape[-2], 1)  # as when decoding; it would leave all lanes but one idle
    for variant, chosen in ((_one_query, single), (_many_queries, 1 - single)):
        if chosen != 0:
            e = context.elements(context.lanes(q.dtype))
            yield Scheduled(e, chosen * variant(context, e), chosen * flops)


def _one_query(context: Context, e: Elements) -> Dim:
    op, (q, k, v, *bias) = context.anchor.op, context.anchor.inputs
    assert isinstance(op, composites.Attention)
    b, dtype = e.builder, dtypes.compute_type(q.dtype)
    (keys, depth), width = k.shape[-2:], v.shape[-1]
    room = dims.ceildiv(keys, b.lanes) * b.lanes
    scratch, scores = e.scratch("scores", dtype, room * THREADS), b.thread * room
    head = b.task(*q.shape[:-2])

    def dot(key: Dim) -> Reg:
        def term(d: Dim, mask: Reg | None) -> Reg:
            return e.at(q, [*head, 0, d], mask) * e.at(k, [*head, key, d], mask)

        if not (isinstance(depth, int) and depth % b.lanes == 0 and 0 < depth <= 16 * b.lanes):
            return loops.reduce_row(b, "add", dtype, depth, term)
        terms = [term(b.alias(start + b.lane, depth), None).splat(b.lanes) for start in range(0, depth, b.lanes)]
        return functions.across_lanes("add", reduce(Reg.__add__, terms))

    def score(key: Dim, mask: Reg | None) -> Reg:
        total = b.load(scratch, scores + key, mask) * op.scale
        for x in bias:
            total = attention_common.biased(op, total, e.lined_up(x, [*head, 0, key], mask))
        b.store(scratch, scores + key, total)
        return total

    def power(key: Dim, mask: Reg | None) -> Reg:
        result = functions.exp_nonpositive(b.load(scratch, scores + key) - top)
        b.store(scratch, scores + key, attention_common.kept(op, result))
        return result

    def weigh(columns: Sequence[tuple[Dim, Reg | None]]) -> None:
        (sums,) = tiles.multiply(
            b,
            dtype,
            (1, len(columns)),
            (keys,),
            lambda _, key: b.load(scratch, scores + key[0]),
            lambda n, key: e.at(v, [*head, *key, columns[n][0]], columns[n][1]),
        )
        for (column, mask), total in zip(columns, sums):
            e.finish([*head, 0, column], total * share, mask)

    with b.loop(0, keys) as key:
        b.store(scratch, scores + key, dot(key))
    top = loops.reduce_row(b, "max", dtype, keys, score)
    share = attention_common.share(op, loops.reduce_row(b, "add", dtype, keys, power))
    vectors = 8 if isinstance(width, int) else 1
    with b.loop(0, dims.ceildiv(width, vectors * b.lanes)) as panel:
        for columns in tiles.columns_of(b, panel * vectors * b.lanes, vectors, width):
            weigh(columns)
    return dims.product(q.shape[:-2])


def _many_queries(context: Context, e: Elements) -> Dim:
    op, (q, k, v, *bias) = context.anchor.op, context.anchor.inputs
    assert isinstance(op, composites.Attention)
    *batch, queries, depth = q.shape
    keys, width = k.shape[-2], v.shape[-1]
    b, dtype = e.builder, dtypes.compute_type(q.dtype)
    score_tile = tiles.choose_tile(context.target, dtype, _VECTORS * b.lanes)
    value_tile = tiles.choose_tile(context.target, dtype, width)
    block = score_tile.columns
    lanes = [n * b.lanes + b.lane for n in range(score_tile.vectors)]
    key_line, panels = dims.ceildiv(depth, b.lanes) * b.lanes, dims.ceildiv(width, value_tile.columns)

    # A worker's scratch. The first three parts have lines of one number for each query of a block.
    parts = [depth * block, keys * block, block, keys * key_line, keys * panels * value_tile.columns]
    room = dims.total(parts)
    scratch = e.scratch("block", dtype, room * THREADS)
    turned, scores, shares, near_keys, near_values = (b.thread * room + dims.total(parts[:n]) for n in range(5))

    blocks = dims.ceildiv(queries, block)
    pieces = dims.ceildiv(tasks.WANTED_TASKS // 2, dims.maximum(dims.product(batch), 1))
    together = dims.maximum(dims.ceildiv(blocks, dims.maximum(pieces, 1)), 1)
    grid = (*batch, dims.ceildiv(blocks, together))
    *head, piece = b.task(*grid)

    def near_value(panel: Dim, key: Dim, vector: int) -> Dim:
        return near_values + (panel * keys + key) * value_tile.columns + vector * b.lanes + b.lane

    # A head's rows lie far apart, where they would crowd into a few sets of the cache.
    with b.loop(0, keys) as key:
        for column, mask in loops.vectors(b, depth):
            b.store(scratch, near_keys + key * key_line + column, e.at(k, [*head, key, column], mask))
        with b.loop(0, panels) as panel:
            for columns in tiles.columns_of(b, panel * value_tile.columns, value_tile.vectors, width):
                for n, (column, mask) in enumerate(columns):
                    b.store(scratch, near_value(panel, key, n), e.at(v, [*head, key, column], mask))

    def score(first: Dim, present: Dim, tile_keys: Sequence[Dim], tops: Sequence[Var]) -> None:
        sums = tiles.multiply(
            b,
            dtype,
            (len(tile_keys), len(lanes)),
            (depth,),
            lambda row, d: b.load(scratch, near_keys + tile_keys[row] * key_line + d[0]),
            lambda n, d: b.load(scratch, turned + d[0] * block + lanes[n]),
        )
        for key, row in zip(tile_keys, sums):
            for lane, total, top in zip(lanes, row, tops):
                for x in bias:
                    term = e.lined_up(x, [*head, first + lane, key], b.holds((lane + 1, present)))
                    total = attention_common.biased(op, total, term)
                b.store(scratch, scores + key * block + lane, total)
                top.set(total.apply("max", top.get()))

    def fetch_ahead(key: Dim) -> None:
        """A short head takes as long to fetch as to compute, so the next comes while the arithmetic units are busy."""
        for x in (q, k, v):
            for column in range(0, estimate(x.shape[-1]), _LINE // x.dtype.itemsize):
                e.prefetch(x, [*head[:-1], head[-1] + 1, key, 0], column)

    def exponentiate(tops: Sequence[Reg], is_last: Reg | None) -> None:
        totals = [b.variable(b.constant(0, dtype, b.lanes)) for _ in lanes]
        with b.loop(0, keys) as key:
            if head and all(dims.at_most(size, _WIDEST_FETCHED) for size in (depth, width)):
                with b.when(both(is_last, b.holds((keys, _MAX_FETCHED)))):
                    fetch_ahead(key)
            for lane, top, total in zip(lanes, tops, totals):
                power = functions.exp_nonpositive(b.load(scratch, scores + key * block + lane) - top)
                total.set(total.get() + power)
                b.store(scratch, scores + key * block + lane, attention_common.kept(op, power))
        for lane, total in zip(lanes, totals):
            b.store(scratch, shares + lane, attention_common.share(op, total.get()))

    def weigh(first: Dim, panel: Dim, rows: Sequence[Dim], columns: Sequence[tuple[Dim, Reg | None]]) -> None:
        sums = tiles.multiply(
            b,
            dtype,
            (len(rows), len(columns)),
            (keys,),
            lambda row, key: b.load(scratch, scores + key[0] * block + rows[row]),
            lambda n, key: b.load(scratch, near_value(panel, key[0], n)),
        )
        for row, totals in zip(rows, sums):
            share = b.load(scratch, shares + row)
            for (column, mask), total in zip(columns, totals):
                e.finish([*head, b.alias(first + row, queries), column], total * share, mask)

    with loops.block(b, piece, together, blocks) as number:
        first = number * block
        present = b.bind(b.index(dims.minimum(queries - first, block)), block + 1)
        with b.loop(0, block) as lane:
            query = b.bind(b.index(dims.minimum(first + lane, queries - 1)), queries)
            for d in loops.unrolled(b, depth):
                b.store(scratch, turned + d * block + lane, e.at(q, [*head, query, d]) * op.scale)
        tops = [b.variable(b.constant(-math.inf, dtype, b.lanes)) for _ in lanes]
        for _, tile_keys in tiles.RowTiles(keys, score_tile.rows).each(b):
            score(first, present, tile_keys, tops)
        exponentiate([top.get() for top in tops], b.holds((blocks, number + 1)))
        with b.loop(0, panels) as panel:
            for columns in tiles.columns_of(b, panel * value_tile.columns, value_tile.vectors, width):
                for _, rows in tiles.RowTiles(present, value_tile.rows).each(b):
                    weigh(first, panel, rows, columns)
    return dims.product(grid)
