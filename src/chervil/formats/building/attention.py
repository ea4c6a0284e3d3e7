"""The parts of attention that do not depend on a format. Tensors are [batch, heads, tokens, head_dim]."""

from collections.abc import Sequence

import numpy as np

from chervil.formats.building.common import expect_rank, flipped, merged, onto, reshape_axis, widen
from chervil.formats.building.region import Region
from chervil.frozen import frozen
from chervil.ir import build
from chervil.ir.build import at_most
from chervil.ir.composites import Attention
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import BOOL, INT64, DType
from chervil.ir.graph import Value
from chervil.ir.ops import expect


def split_heads(x: Value, heads: Dim) -> Value:
    """From [batch, tokens, heads * head_dim]."""
    expect_rank(x, 3, 3)
    return build.move_axis(reshape_axis(x, 2, heads, x.shape[2] // heads), 2, 1)


def merge_heads(x: Value) -> Value:
    return merged(build.move_axis(x, 1, 2), 2)


def head_groups(region: Region, q: Value, k: Value) -> int:
    """How many of the queries' heads share each head of the keys."""
    if q.shape[1] == k.shape[1]:
        return 1
    heads, kv_heads = region.fixed([q.shape[1], k.shape[1]], "the number of heads")
    expect(heads % kv_heads == 0, f"{heads} heads of queries cannot share {kv_heads} heads of keys")
    return heads // kv_heads


@frozen
class KeyLimits:
    """Which keys a query sees, as `Attention` defines that: the queries are the last of the keys in use."""

    causal: bool = False
    window: int = 0
    lengths: Value | None = None  # [batch, 1, 1, 1]

    def op(self, scale: float = 1.0, groups: int = 1) -> Attention:
        return Attention(scale, groups=groups, causal=self.causal, window=self.window, has_lengths=bool(self.lengths))

    def masked(self, x: Value, scores: Shape, fill: float = -np.inf) -> Value:
        """For `x` that lines up with scores of this shape, with `fill` for each key that its query does not see."""
        visible = self.op().visible(scores, self.lengths)
        return build.where(visible, x, fill) if visible else x


def apply_masks(x: Value, conditions: Sequence[Value], fill: float = -np.inf) -> Value:
    """`x` where all the conditions hold, and `fill` elsewhere."""
    for condition in conditions:
        x = build.where(condition, x, fill)
    return x


def attention_scores(q: Value, k: Value, scale: float) -> Value:
    return build.mul(build.matmul(widen(q), build.move_axis(widen(k), 3, 2)), scale)


def scaled_dot_product(
    q: Value, k: Value, v: Value, scale: float, groups: int, limits: KeyLimits, bias: Value | None, empty: Value | None
) -> Value:
    """The `empty` rows, from `fully_masked`, give zeros and not NaN."""
    return zero_rows(build.apply(limits.op(scale, groups), q, k, v, *filter(None, [bias, limits.lengths])), empty)


def fully_masked(bias: Value) -> Value:
    """Whether each query has no key to attend to."""
    return build.equal(build.reduce("max", bias, [3]), -np.inf)


def zero_rows(x: Value, rows: Value | None) -> Value:
    return build.where(rows, 0, x) if rows else x


def position_masks(query: Value, key: Value, is_causal: bool, left: int = -1, right: int = -1) -> list[Value]:
    """The causal and sliding-window masks for these positions. A window that is negative has no limit."""
    masks = [at_most(key, query)] if is_causal else []
    if left >= 0:
        masks.append(at_most(build.sub(query, key), left))
    if right >= 0:
        masks.append(at_most(build.sub(key, query), right))
    return masks


def additive_mask(mask: Value, dtype: DType, fill: float = -np.inf) -> Value:
    """A boolean mask becomes 0 where it is true and `fill` elsewhere. Any other is already additive."""
    return build.where(mask, build.constant(0, dtype), fill) if mask.dtype == BOOL else build.cast(mask, dtype)


def append_kv(pasts: Sequence[Value], news: Sequence[Value]) -> list[Value]:
    """KV caches with new tokens at their ends. Only this form can grow in place."""
    return [build.concat([past, new], 2) for past, new in zip(pasts, news)]


def write_kv(region: Region, cache: Value, new: Value, start: Dim, what: str) -> Value:
    """A KV cache of fixed capacity, with new tokens from `start` on."""
    end, capacity = start + new.shape[2], cache.shape[2]
    region.require(end, "at_most", capacity, what)
    return build.concat([build.slice_axis(cache, 2, 0, start), new, build.slice_axis(cache, 2, end, capacity - end)], 2)


def gather_tokens(x: Value, positions: Value) -> Value:
    """The tokens at `positions` [batch, 1, tokens, 1]."""
    return build.gather(x, [*(build.iota(x.shape[axis], axis, 3) for axis in (0, 1)), reshape_axis(positions, 3)])


def gather_beams(cache: Value, beams: Value, length: Dim) -> Value:
    """The first tokens of a KV cache in a beam search. `beams` [batch, beams, capacity] says which beam holds each."""
    (rows, heads, _, head_dim), (batch, width, _) = cache.shape, beams.shape
    chosen = reshape_axis(build.slice_axis(beams, 2, 0, length), 2, 1, length)
    indices = [build.iota(batch, 0, 4), build.cast(chosen, INT64), build.iota(heads, 2, 4), build.iota(length, 3, 4)]
    return build.reshape(build.gather(reshape_axis(cache, 0, batch, width), indices), (rows, heads, length, head_dim))


def apply_rotary(x: Value, positions: Value, cos: Value, sin: Value, is_interleaved: bool) -> Value:
    """Rotates as many pairs as the tables have columns. The positions broadcast to [batch, heads, tokens]."""
    expect(cos.rank == sin.rank == 2, f"the tables {cos.type} and {sin.type} must be matrices")
    count = cos.shape[1]
    shape, axis = ((count, 2), 4) if is_interleaved else ((2, count), 3)
    pairs = reshape_axis(widen(build.slice_axis(x, 3, 0, 2 * count)), 3, *shape)
    rows = (widen(build.gather(table, [onto(positions, x.shape[:3])])) for table in (cos, sin))
    cos, sin = (reshape_axis(row, 3, *((count, 1) if is_interleaved else (1, count))) for row in rows)
    signs = build.reshape(build.constant([-1, 1], pairs.dtype), (2, *[1] * (4 - axis)))
    rotated = build.add(build.mul(pairs, cos), build.mul(flipped(pairs, axis), build.mul(sin, signs)))
    rotated, rest = build.cast(merged(rotated, 3), x.dtype), x.shape[3] - 2 * count
    return rotated if rest == 0 else build.concat([rotated, build.slice_axis(x, 3, 2 * count, rest)], 3)
