"""Attention in one kernel, with an online softmax: no score goes to memory.

A worker keeps one query's sums in registers. The workers of a group read the same keys and values at the same time.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from chervil.ir import composites, dims, dtypes
from chervil.ir.dims import Dim
from chervil.ir.graph import Value
from chervil.ir.target import GpuTarget
from chervil.lower.codegen import functions
from chervil.lower.codegen.builder import Reg
from chervil.lower.schedules import attention_common
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.grid import Context, Team
from chervil.lower.schedules.size_estimates import estimate

_WIDEST = 256  # more would not stay in registers
_DEEPEST_HELD = 64  # a longer query is read again for each step
_KEYS_IN_A_STEP = 4  # they share one rescaling of the sums
_MAX_WORKERS = 64
_MIN_FOR_PRODUCTS = 32  # queries and keys
_MAX_STORED_SCORES = 1 << 26  # bytes


def suits(q: Value, k: Value, v: Value, target: GpuTarget) -> bool:
    if target.tuning.groups and _suits_products(q, k, target):
        return False
    too_long = target.max_trip_count and dims.at_most(target.max_trip_count, k.shape[-2])
    return all(isinstance(n, int) and 0 < n <= _WIDEST for n in (q.shape[-1], v.shape[-1])) and not too_long


def _suits_products(q: Value, k: Value, target: GpuTarget) -> bool:
    """A worker for each query leaves most of a card idle, so scores that are known to be small go through memory."""
    nbytes = dims.product((*q.shape[:-1], k.shape[-2])) * dtypes.compute_type(q.dtype).itemsize
    is_small = dims.at_most(nbytes, min(_MAX_STORED_SCORES, target.max_weight_bytes))
    return is_small and min(estimate(x.shape[-2]) for x in (q, k)) >= _MIN_FOR_PRODUCTS


def schedule(context: Context) -> Iterator[Scheduled]:
    q, k, v = context.anchor.inputs[:3]
    tuning = context.target.tuning
    flops = 2 * dims.product(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
    # One query, as when decoding, would keep one worker of a group busy. A team then shares its keys out.
    fitting = context.target.shared_bytes // 2 // (estimate(v.shape[-1]) * dtypes.compute_type(q.dtype).itemsize)
    team = min(tuning.team, _MAX_WORKERS, 1 << (fitting.bit_length() - 1))
    single = dims.equal(q.shape[-2], 1) if team > 1 else 0
    for size, chosen in ((team, single), (1, 1 - single)):
        if chosen != 0:
            launch = _attend(context, size)
            yield Scheduled(launch.elements, chosen * launch.tasks, chosen * flops)


def _attend(context: Context, team_size: int) -> Scheduled:
    op, (q, k, v, *bias), tuning = context.anchor.op, context.anchor.inputs, context.target.tuning
    assert isinstance(op, composites.Attention)
    (*batch, queries, _), keys = q.shape, k.shape[-2]
    depth, width, dtype = estimate(q.shape[-1]), estimate(v.shape[-1]), dtypes.compute_type(q.dtype)
    workgroup_size = team_size if team_size > 1 else min(tuning.down * tuning.across, _MAX_WORKERS)
    e, b = context.start(grid.dividing_lanes(tuning, depth, width), workgroup_size)
    places = (*batch, 1 if team_size > 1 else dims.ceildiv(queries, workgroup_size))
    *head, block = b.task(*places)
    query, member = (0, b.thread) if team_size > 1 else (b.alias(block * workgroup_size + b.thread, queries), 0)

    def scaled_query() -> list[Reg]:
        return [e.at(q, [*head, query, d + b.along]) * op.scale for d in range(0, depth, b.lanes)]

    def score(own: Sequence[Reg], key: Dim) -> Reg:
        total = b.constant(0, dtype, b.lanes)
        for n, part in enumerate(own):
            total = part.fma(e.at(k, [*head, key, n * b.lanes + b.along]), total)
        total = functions.across_lanes("add", total)
        return attention_common.biased(op, total, e.lined_up(bias[0], [*head, query, key])) if bias else total

    def take(step: Sequence[Dim]) -> None:
        own = held or scaled_query()
        scores, before = [score(own, key) for key in step], top.get()
        top.set(after := reduce(lambda high, x: x.apply("max", high), scores, before))
        fade, *powers = (functions.exp_nonpositive(x - after) for x in (before, *scores))
        total.set(sum(powers, total.get() * fade))
        fade, *powers = (attention_common.kept(op, x) for x in (fade, *powers))
        for n, weighed in enumerate(sums):
            result = weighed.get() * fade
            for key, power in zip(step, powers):
                result = power.fma(e.at(v, [*head, key, n * b.lanes + b.along]), result)
            weighed.set(result)

    def finish(column: Dim, weighed: Reg, weight: Reg) -> None:
        if not op.nan_to_zero:  # the sum is 0 when every key is masked, where softmax gives NaN
            weight = (weight.equals(0.0) & (b.index(keys) > 0)).select(math.nan, weight)
        e.finish([*head, query, column], weighed * attention_common.share(op, weight))

    with b.when(None if team_size > 1 else b.holds((block * workgroup_size + b.thread + 1, queries))):
        held = scaled_query() if depth <= _DEEPEST_HELD else []
        top, total = b.variable(b.constant(np.finfo(dtype).min, dtype)), b.variable(b.constant(0, dtype))
        sums = [b.variable(b.constant(0, dtype, b.lanes)) for _ in range(0, width, b.lanes)]
        count = _KEYS_IN_A_STEP if team_size == 1 else 1
        steps = keys // (count * team_size)
        with b.loop(0, steps) as number:
            take([b.alias((number * team_size + member) * count + n, keys) for n in range(count)])
        if (rest := keys - steps * count * team_size) != 0:
            with b.loop(0, rest if team_size == 1 else 1) as number:
                key = keys - rest + number + member
                with b.when(b.holds((key + 1, keys))):
                    take([b.alias(key, keys)])
        if team_size == 1:
            for n, weighed in enumerate(sums):
                finish(n * b.lanes + b.along, weighed.get(), total.get())
        else:
            team, board = Team(b, team_size, places), b.shared(dtype, team_size * width)
            fade = functions.exp_nonpositive(top.get() - team.combine("max", top.get()))
            for n, weighed in enumerate(sums):
                b.store(board, member * width + n * b.lanes + b.along, weighed.get() * attention_common.kept(op, fade))
            weight = team.combine("add", total.get() * fade)  # its barriers serve the board too
            for column, _ in team.vectors(width):
                joined = b.variable(b.constant(0, dtype, b.lanes))
                with b.loop(0, team_size) as other:
                    joined.set(joined.get() + b.load(board, other * width + column))
                finish(column, joined.get(), weight)
    return Scheduled(e, dims.product(places))
