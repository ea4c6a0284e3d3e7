"""Operators that make tensors, or move their elements by a rule that needs no index tensor."""

from collections.abc import Sequence

import numpy as np

from chervil.errors import InputError
from chervil.formats.building import common
from chervil.formats.building.indexing import diagonal_numbers
from chervil.formats.building.region import MAX_SIGNED_SIZE
from chervil.formats.building.shapes import arange, from_start, pad_with_mode, reshaped, sliced, squeezed, tiled
from chervil.formats.tensorflow.registry import Item, TfCall, operator
from chervil.ir import build, dims, dtypes
from chervil.ir.build import at_most, both
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT32, INT64, OBJECT
from chervil.ir.graph import Value
from chervil.ir.ops import expect


@operator("Const")
def constant(call: TfCall) -> Value:
    return call.region.tensor(call["value"])


@operator("Placeholder")
def placeholder(call: TfCall) -> Value:
    raise InputError("the outputs need this placeholder, but it is not one of the model's inputs")


@operator(
    *("Identity", "IdentityN", "Snapshot", "StopGradient", "PreventGradient", "GuaranteeConst"),
    *("EnsureShape", "CheckNumerics", "PlaceholderWithDefault", "ReadVariableOp"),
    takes_handles=True,
)
def identity(call: TfCall, *operands: Item) -> Sequence[Item]:
    """A variable is a constant by now, so reading it does nothing."""
    return operands


@operator("Shape", "ShapeN", "VariableShape")
def shape_(call: TfCall, *operands: Value) -> list[Value]:
    return [build.cast(build.sizes(x.shape), call.get("out_type", INT32)) for x in operands]


@operator("Size", "Rank")
def count(call: TfCall, x: Value) -> Value:
    return build.scalar(x.rank if call.op == "Rank" else x.type.size, call.get("out_type", INT32))


@operator("Fill")
def fill(call: TfCall, shape: Value, value: Value) -> Value:
    return build.broadcast(build.reshape(value, ()), call.region.sizes(shape, "the shape"))


@operator("Range")
def range_(call: TfCall, start: Value, limit: Value, step: Value) -> Value:
    if not dtypes.is_float(start.dtype):
        return arange(call.region, start, limit, step)
    # The length is rounded in the operands' own type: from 0 to 1 by 0.01 it is 100, but 101 in float64.
    first, last, stride = (build.reshape(common.widen(x), ()) for x in (start, limit, step))
    expect(call.region.folder.static(stride) != 0, "the step of a range cannot be 0")
    steps = build.elementwise("ceil", build.div(build.sub(last, first), stride))
    length = call.region.size(build.maximum(build.cast(steps, INT64), 0), "the length of a range")
    return build.cast(build.add(build.mul(build.cast(build.iota(length), first.dtype), stride), first), start.dtype)


@operator("Reshape")
def reshape(call: TfCall, x: Value, shape: Value) -> Value:
    return reshaped(call.region, x, common.merged(shape, 0))


@operator("Squeeze")
def squeeze(call: TfCall, x: Value) -> Value:
    return squeezed(call.region, x, call.get("squeeze_dims", ()))


@operator("ExpandDims")
def expand_dims(call: TfCall, x: Value, axis: Value) -> Value:
    return common.unsqueezed(x, call.axis(axis, x.rank + 1))


@operator("Transpose")
def transpose(call: TfCall, x: Value, order: Value) -> Value:
    axes = common.axes_of(call.region.ints(order, "the permutation"), x.rank)
    expect(len(axes) == x.rank, "an axis is missing")
    return build.transpose(x, axes)


@operator("BroadcastTo")
def broadcast_to(call: TfCall, x: Value, shape: Value) -> Value:
    return build.broadcast(x, call.region.sizes(shape, "the shape"))


@operator("BroadcastArgs")
def broadcast_args(call: TfCall, *shapes: Value) -> Value:
    given = [tuple(call.region.sizes(x, "a shape")) for x in shapes]
    joined = build.broadcast_shape(*given)
    for size, result in (pair for shape in given for pair in zip(shape[::-1], joined[::-1])):
        call.region.require(size, "broadcasts_to", result, "broadcast sizes")
    return build.cast(build.sizes(joined), shapes[0].dtype)


@operator("Tile")
def tile(call: TfCall, x: Value, repeats: Value) -> Value:
    return tiled(call.region, x, repeats)


@operator("Concat", "ConcatV2")
def concat(call: TfCall, *operands: Value) -> Value:
    axis, parts = (operands[0], operands[1:]) if call.op == "Concat" else (operands[-1], operands[:-1])
    return build.concat(parts, call.axis(axis, parts[0].rank))


@operator("Pack")
def pack(call: TfCall, *parts: Value) -> Value:
    axis = common.axis_of(call.get("axis", 0), parts[0].rank + 1)
    return build.concat([common.unsqueezed(x, axis) for x in parts], axis)


@operator("Unpack")
def unpack(call: TfCall, x: Value) -> list[Value]:
    axis = common.axis_of(call.get("axis", 0), x.rank)
    return [common.reshape_axis(part, axis) for part in _parts(call, x, axis, [1] * call["num"])]


@operator("Split")
def split_(call: TfCall, axis_value: Value, x: Value) -> list[Value]:
    axis = call.axis(axis_value, x.rank)
    return _parts(call, x, axis, [x.shape[axis] // call["num_split"]] * call["num_split"])


@operator("SplitV")
def split_v(call: TfCall, x: Value, lengths: Value, axis_value: Value) -> list[Value]:
    axis, known = call.axis(axis_value, x.rank), call.region.folder.static(lengths)
    sizes = call.region.sizes(lengths, "the sizes", signed=True) if known is None else known.ravel().tolist()
    rest = x.shape[axis] - dims.total(dims.maximum(size, 0) for size in sizes)
    return _parts(call, x, axis, [dims.select(dims.less(size, 0), rest, size) for size in sizes])


def _parts(call: TfCall, x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    call.region.require(dims.total(sizes), "equals", x.shape[axis], "the sum of the sizes of the parts")
    return common.split(x, axis, sizes)


@operator("Slice")
def slice_(call: TfCall, x: Value, begin: Value, size: Value) -> Value:
    starts, sizes = call.region.sizes(begin, "begin"), call.region.sizes(size, "size", signed=True)
    expect(len(starts) == len(sizes) == x.rank, f"the slice does not fit {x.type}")
    for axis, (start, length) in enumerate(zip(starts, sizes)):
        if not call.region.usually(0, length):
            length = dims.select(dims.less(length, 0), x.shape[axis] - start, length)
        x = build.slice_axis(x, axis, start, length)
    return x


@operator("StridedSlice")
def strided_slice(call: TfCall, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    region = call.region
    firsts, lasts = region.sizes(begin, "begin", signed=True), region.sizes(end, "end", signed=True)
    steps = region.ints(strides, "strides")
    expect(len(firsts) == len(lasts) == len(steps), "begin, end and strides differ in length")

    def marks(mask: str, position: int) -> bool:
        return bool(call.get(f"{mask}_mask", 0) >> position & 1)

    named = sum(not marks("ellipsis", i) and not marks("new_axis", i) for i in range(len(steps)))
    expect(named <= x.rank, f"{named} indices do not fit {x.type}")
    axis, unnamed = 0, x.rank - named
    for i, (first, last, step) in enumerate(zip(firsts, lasts, steps)):
        if marks("ellipsis", i):
            axis += unnamed
        elif marks("new_axis", i):
            x, axis = common.unsqueezed(x, axis), axis + 1
        elif marks("shrink_axis", i):
            x = common.picked(x, axis, from_start(region, first, x.shape[axis]))
        else:
            is_length = call.get("offset")  # only in TFLite: `last` is counted from `first`
            if step < 0:  # counted from the other end, the bounds are clamped as in Python
                x, first, last = common.flipped(x, axis), -1 - first, -last if is_length else -1 - last
            first = 0 if marks("begin", i) else first
            if is_length:
                first += x.shape[axis] * dims.less(first, 0)
                last = dims.maximum(first + last, 0)
            last = MAX_SIGNED_SIZE if marks("end", i) else last
            x, axis = sliced(region, x, axis, first, last, abs(step)), axis + 1
    return x


@operator("ReverseV2")
def reverse(call: TfCall, x: Value, axes: Value) -> Value:
    return common.flipped(x, *common.axes_of(call.region.ints(axes, "the axes"), x.rank))


@operator("Roll")
def roll(call: TfCall, x: Value, shifts: Value, axes: Value) -> Value:
    amounts = call.region.sizes(shifts, "the shifts", signed=True)
    for amount, number in zip(amounts, call.region.ints(axes, "the axes"), strict=True):
        axis = common.axis_of(number, x.rank)
        cut = dims.mod(-amount, dims.maximum(size := x.shape[axis], 1))
        x = build.concat([build.slice_axis(x, axis, cut, size - cut), build.slice_axis(x, axis, 0, cut)], axis)
    return x


def _pairs(call: TfCall, amounts: Value, count: int) -> list[tuple[Dim, Dim]]:
    sizes = call.region.sizes(call.region.conform(amounts, (count, 2), "the padding"), "the padding")
    return list(zip(sizes[::2], sizes[1::2]))


@operator("Pad", "PadV2")
def pad(call: TfCall, x: Value, amounts: Value, fill: Value | None = None) -> Value:
    fill = fill or call.region.tensor(np.array("" if x.dtype == OBJECT else 0, x.dtype))
    return build.pad(x, _pairs(call, amounts, x.rank), build.reshape(fill, ()))


@operator("MirrorPad")
def mirror_pad(call: TfCall, x: Value, amounts: Value) -> Value:
    return pad_with_mode(x, _pairs(call, amounts, x.rank), call.choice("mode", ("REFLECT", "SYMMETRIC")).lower())


@operator("DepthToSpace", "SpaceToDepth")
def blocks(call: TfCall, x: Value) -> Value:
    common.expect_rank(x, 4, 4)
    channels = call.choice("data_format", ("NHWC", "NCHW"), "NHWC").index("C")
    x, b = build.move_axis(x, channels, 3), call["block_size"]
    n, h, w, c = x.shape
    if call.op == "DepthToSpace":
        parts, shape = (n, h, w, b, b, c // (b * b)), (n, h * b, w * b, c // (b * b))
    else:
        parts, shape = (n, h // b, b, w // b, b, c), (n, h // b, w // b, c * b * b)
    y = build.reshape(build.transpose(build.reshape(x, parts), (0, 1, 3, 2, 4, 5)), shape)
    return build.move_axis(y, 3, channels)


@operator("SpaceToBatchND")
def space_to_batch(call: TfCall, x: Value, block: Value, amounts: Value) -> Value:
    sides = call.region.ints(block, "the block")
    count, rest = len(sides), x.shape[1 + len(sides) :]
    x = build.pad(x, [(0, 0), *_pairs(call, amounts, count), *[(0, 0)] * len(rest)])
    x = build.reshape(x, (x.shape[0], *(n for size, b in zip(x.shape[1:], sides) for n in (size // b, b)), *rest))
    end = 1 + 2 * count
    return common.merged(
        build.transpose(x, [*range(2, end, 2), 0, *range(1, end, 2), *range(end, x.rank)]), 0, count + 1
    )


@operator("BatchToSpaceND")
def batch_to_space(call: TfCall, x: Value, block: Value, crops: Value) -> Value:
    sides = call.region.ints(block, "the block")
    count = len(sides)
    x = common.reshape_axis(x, 0, *sides, x.shape[0] // dims.product(sides))
    interleaved = [axis for i in range(count) for axis in (count + 1 + i, i)]
    x = build.transpose(x, [count, *interleaved, *range(2 * count + 1, x.rank)])
    for axis, (before, after) in enumerate(_pairs(call, crops, count), 1):
        x = common.merged(x, axis, axis + 2)
        x = build.slice_axis(x, axis, before, x.shape[axis] - before - after)
    return x


@operator("MatrixBandPart")
def band_part(call: TfCall, x: Value, lower: Value, upper: Value) -> Value:
    common.expect_rank(x, 2)
    diagonal = build.cast(diagonal_numbers(*x.shape[-2:]), lower.dtype)

    def within(distance: Value, limit: Value) -> Value:
        return build.elementwise("or", build.less(limit, 0), at_most(distance, limit))

    return build.where(both(within(build.elementwise("neg", diagonal), lower), within(diagonal, upper)), x, 0)


@operator("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def matrix_diag(call: TfCall, x: Value, *options: Value) -> Value:
    sizes, fill = [x.shape[-1]] * 2, options[3] if options else 0
    if options:
        call.region.require(call.number(options[0], "k"), "equals", 0, "the number of the diagonal")
        given = [call.region.size(n, "a size", signed=True) for n in options[1:3]]
        sizes = [dims.maximum(size, x.shape[-1]) for size in given]
    return _with_diagonal(x, sizes[0], sizes[1], fill)


@operator("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def set_diag(call: TfCall, x: Value, diagonal: Value, k: Value | None = None) -> Value:
    call.region.require(call.number(k, "k") if k else 0, "equals", 0, "the number of the diagonal")
    return _with_diagonal(diagonal, x.shape[-2], x.shape[-1], x)


def _with_diagonal(diagonal: Value, rows: Dim, columns: Dim, others: build.Operand) -> Value:
    row = build.pad(diagonal, [*[(0, 0)] * (diagonal.rank - 1), (0, columns - diagonal.shape[-1])])
    return build.where(build.equal(diagonal_numbers(rows, columns), 0), common.unsqueezed(row, row.rank - 1), others)
