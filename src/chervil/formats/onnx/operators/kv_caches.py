"""Where GroupQueryAttention puts a step's tokens in its KV caches, which are [batch, heads, tokens, head_dim]."""

from collections.abc import Sequence
from functools import reduce

from chervil.formats.building import attention
from chervil.formats.building.common import expect_rank
from chervil.formats.building.region import Region
from chervil.frozen import frozen
from chervil.ir import build, dims
from chervil.ir.build import absolute, clamp
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_MISS = "the distance by which seqlens_k and total_sequence_length miss the keys"


@frozen
class Lengths:
    """The node's inputs."""

    seqlens_k: Value
    total_sequence_length: Value
    query_seqlens: Value | None


@frozen
class Step:
    """Positions in each row's whole sequence, which line up with [batch, 1, 1, 1]."""

    total: Value  # a scalar bound on the lengths
    lengths: Value  # the number of keys after the step
    starts: Value  # where the new keys go
    query: Value  # the position of each query, along axis 2
    counts: Value | None  # how many of them are not padding, if the model gives that
    capacity: Dim = 0  # of the presents, unless they grow or slide
    grows: bool = False  # whether every row's keys are the past and the new ones, with none to spare


def step_of(
    region: Region, given: Lengths, batch: Dim, tokens: Dim, added: Dim, cached: Dim | None, is_sliding: bool
) -> Step:
    """Checks the lengths of a step that has `tokens` queries and `added` keys. `cached` is the size of any past."""
    total = build.reshape(build.cast(given.total_sequence_length, INT64), ())
    lengths = build.add(build.reshape(build.cast(given.seqlens_k, INT64), (batch, 1, 1, 1)), 1)
    counts = given.query_seqlens and build.reshape(build.cast(given.query_seqlens, INT64), (batch, 1, 1, 1))
    offsets, errors = build.iota(tokens, 2, 4), [build.sub(1, lengths), build.sub(lengths, total)]
    if cached is not None and not (counts or is_sliding) and _may_grow(region, cached, added, [lengths, total]):
        # Appending lets the cache grow in place. When it does not apply, a cautious plan takes the general form below.
        keys = cached + added
        gaps = (absolute(build.sub(x, keys)) for x in (lengths, total))
        region.assume(_max_excess(region, errors[0], *gaps), 0, _MISS)
        if added != tokens:
            region.assume(tokens, keys, _MISS)
        total, starts = build.sizes([keys], ()), build.sizes([cached], ())
        return Step(total, total, starts, build.add(offsets, keys - tokens), None, grows=True)

    # A first prompt starts at 0, and may end in padding.
    is_first = build.equal(total, tokens)
    first = build.sub(lengths, counts) if counts else build.where(is_first, 0, build.sub(lengths, tokens))
    if counts:
        excess = _max_excess(region, build.sub(0, counts), build.sub(counts, tokens))
        region.require(excess, "at_most", 0, "the distance by which query_seqlens misses the queries")
    starts = first if added == tokens else lengths
    if cached is None:
        errors += [absolute(starts), absolute(build.sub(total, added))]
    elif is_sliding:
        errors += [build.sub(0, first), build.sub(build.sub(lengths, starts), added)]
    else:
        errors += [build.sub(0, first), build.sub(starts, cached)]
    region.require(_max_excess(region, *errors), "at_most", 0, _MISS)
    has_room = cached is not None and not is_sliding
    capacity = dims.maximum(cached or 0, region.size(total, "total_sequence_length")) if has_room else 0
    return Step(total, lengths, starts, build.add(first, offsets), counts, capacity)


def _may_grow(region: Region, cached: Dim, added: Dim, lengths: Sequence[Value]) -> bool:
    """Whether the lengths are known to be those of the past and the new keys, or that is worth assuming."""
    if dims.symbols_of(cached) and not region.is_from_data(cached) and not region.sources.cautious:
        return True
    return all(x is not None and set(x.flat) == {cached + added} for x in map(region.folder.symbolic, lengths))


def update(pasts: Sequence[Value], news: Sequence[Value], step: Step) -> list[Value]:
    """The past keys and values, with the new ones written at `starts`."""
    if not pasts or step.grows:
        return attention.append_kv(pasts, news) if pasts else list(news)
    tokens, offsets = news[0].shape[2], build.sub(build.iota(step.capacity, 2, 4), step.starts)
    is_new = build.less(offsets, step.counts or tokens)
    return [
        build.where(
            build.less(offsets, 0),
            build.pad(past, [(0, 0), (0, 0), (0, step.capacity - pasts[0].shape[2]), (0, 0)]),
            0 if tokens == 0 else build.where(is_new, attention.gather_tokens(new, clamp(offsets, 0, tokens - 1)), 0),
        )
        for past, new in zip(pasts, news)
    ]


def update_sliding(
    region: Region, pasts: Sequence[Value], news: Sequence[Value], step: Step, window: int
) -> tuple[list[Value], list[Value], Value]:
    """The presents; the keys and values to attend to; and the position of the first of those.

    A cache holds the latest tokens from its row 0 on. When it overflows, all but one window's worth are evicted.
    """
    expect(bool(pasts), "sliding_window_cache needs past_key and past_value")
    expect_rank(pasts[0], 4, 4)
    tokens, capacity = news[0].shape[2], pasts[0].shape[2]
    region.require(window, "at_most", capacity, "local_window_size and the cache's capacity")
    chunk, joined = capacity - window + 1, attention.append_kv(pasts, news)

    def evicted(length: Value) -> Value:
        return build.mul(build.div(build.maximum(build.add(length, chunk - 1 - capacity), 0), chunk), chunk)

    def tokens_from(first: Value, count: Dim) -> list[Value]:
        wanted = build.add(first, build.iota(count, 2, 4))
        in_past, in_new = build.sub(wanted, oldest), build.add(build.sub(wanted, step.starts), capacity)
        source = clamp(build.where(build.less(wanted, step.starts), in_past, in_new), 0, capacity + tokens - 1)
        return [build.where(build.less(wanted, step.lengths), attention.gather_tokens(x, source), 0) for x in joined]

    oldest = evicted(step.starts)
    return tokens_from(evicted(step.lengths), capacity), tokens_from(oldest, capacity + tokens), oldest


def _max_excess(region: Region, *amounts: Value) -> Dim:
    worst = reduce(build.maximum, (build.reshape(build.reduce("max", x, range(x.rank)), ()) for x in amounts))
    return region.size(build.maximum(worst, 0), "a length")
