"""Selections of elements by index, by mask and by rank."""

from chervil.formats.building.common import expect_rank, full, merged, picked
from chervil.formats.building.region import Region
from chervil.ir import build, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import BOOL, INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect
from chervil.ir.strides import strides_of


def index_tuples(region: Region, indices: Value, max_length: int) -> list[Value]:
    """The coordinates that lie along the last axis of `indices`."""
    expect_rank(indices, 1)
    (count,) = region.fixed(indices.shape[-1:], "the length of an index tuple")
    expect(count <= max_length, f"index tuples of length {count} do not fit {max_length} axes")
    return [picked(indices, indices.rank - 1, position) for position in range(count)]


def gather_tuples(region: Region, x: Value, indices: Value, batch: int = 0) -> Value:
    """GatherND. The first `batch` axes of `x` and of `indices` are batch axes."""
    expect(0 <= batch < min(x.rank, indices.rank), "batch_dims is {} for {} and {}", batch, x.type, indices.type)
    indices = region.conform(indices, x.shape[:batch] + indices.shape[batch:], "the indices")
    leading = [build.iota(x.shape[axis], axis, indices.rank - 1) for axis in range(batch)]
    tuples = index_tuples(region, indices, x.rank - batch)
    expect(tuples, "index tuples cannot be empty")
    return build.gather(x, leading + tuples)


def reversed_sequences(x: Value, lengths: Value) -> Value:
    """Reverses the first lengths[b] steps of each sequence in x, which is [time, batch, ...]."""
    time, last = build.iota(x.shape[0], 0, 2), build.sub(build.reshape(lengths, (1, x.shape[1])), 1)
    source = build.where(build.less(last, time), time, build.sub(last, time))
    return build.gather(x, [source, build.iota(x.shape[1], 1, 2)])


def true_positions(region: Region, mask: Value) -> Value:
    """The row-major positions of the elements that are not zero."""
    flat = merged(build.cast(mask, BOOL), 0)
    ones = build.cast(flat, INT64)
    if mask not in region.counts:
        region.counts[mask] = region.size(build.reduce("add", ones, [0]), "the number of selected elements")
    count = region.counts[mask]
    # The zeros are all scattered to one spare element at the end.
    places = build.where(flat, build.sub(build.apply(ops.Cumulative("add", 0), ones), 1), count)
    positions = build.scatter(full([count + 1], 0, INT64), build.iota(flat.shape[0]), [places])
    return build.slice_axis(positions, 0, 0, count)


def true_coordinates(region: Region, x: Value) -> Value:
    """[rank, count]: where the elements are that are not zero."""
    positions = build.with_rank(true_positions(region, x), 2)
    strides = list(strides_of(x.shape))
    column = (x.rank, 1)
    return build.elementwise("rem", build.div(positions, build.sizes(strides, column)), build.sizes(x.shape, column))


def top_k_of(region: Region, x: Value, axis: int, count: Dim, largest: bool = True) -> list[Value]:
    """The top `count` elements in sorted order, and their indices."""
    region.require(count, "at_most", x.shape[axis], "k and the size of its axis")
    rows = build.move_axis(x, axis, -1)
    result = INT64, (*rows.shape[:-1], count)
    (found,) = region.host("top_k", [rows, build.sizes([count], ())], [result], largest=largest)
    indices = build.move_axis(found, -1, axis)
    return [take_along(x, indices, axis), indices]


def take_along(x: Value, indices: Value, axis: int) -> Value:
    return build.gather(x, coordinates(indices, axis))


def coordinates(indices: Value, axis: int) -> list[Value]:
    """The position of each element of `indices`, with the element itself in place of one coordinate."""
    return [indices if i == axis else build.iota(size, i, indices.rank) for i, size in enumerate(indices.shape)]


def diagonal_numbers(rows: Dim, columns: Dim) -> Value:
    """The diagonal that each element of a matrix lies on, which is positive above the main one."""
    return build.sub(build.iota(columns, 1, 2), build.iota(rows, 0, 2))
