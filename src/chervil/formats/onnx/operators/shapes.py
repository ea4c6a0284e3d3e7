"""Operators that make tensors, or move their elements by a rule that needs no index tensor."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np

from chervil.errors import ModelError
from chervil.formats.building.common import axes_of, axis_of, expect_rank, pad_or_crop, reshape_axis, split, unsqueezed
from chervil.formats.building.indexing import diagonal_numbers
from chervil.formats.building.region import Region
from chervil.formats.building.shapes import arange, pad_with_mode, reshaped, sliced, squeezed, tiled
from chervil.formats.onnx.parse import supported_type
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build, dims, dtypes
from chervil.ir.build import at_most
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import FLOAT32, INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect


@operator("Constant")
def constant(call: OnnxCall) -> Value:
    if len(call.attributes) != 1:
        raise ModelError(f"it needs exactly one attribute, not {len(call.attributes)}")
    (name,) = call.attributes
    dtype = None if name == "value" else FLOAT32 if "float" in name else INT64 if "int" in name else dtypes.OBJECT
    return call.region.tensor(np.asarray(call[name], dtype))


@operator("ConstantOfShape")
def constant_of_shape(call: OnnxCall, shape: Value) -> Value:
    fill = build.constant(call.get("value", np.float32(0)).reshape(()))
    return build.broadcast(fill, call.region.sizes(shape, "the shape"))


@operator("EyeLike")
def eye_like(call: OnnxCall, x: Value) -> Value:
    expect_rank(x, 2, 2)
    diagonal = build.equal(diagonal_numbers(*x.shape), call["k"])
    return build.cast(diagonal, supported_type(call["dtype"]) if call.get("dtype") else x.dtype)


@operator("Trilu")
def trilu(call: OnnxCall, x: Value, k: Value | None = None) -> Value:
    expect_rank(x, 2)
    diagonal = diagonal_numbers(*x.shape[-2:])
    limit = build.reshape(k, ()) if k else 0
    return build.where(at_most(limit, diagonal) if call["upper"] else at_most(diagonal, limit), x, 0)


@operator("Range")
def range_(call: OnnxCall, *operands: Value) -> Value:
    return arange(call.region, *operands)


@operator("Shape")
def shape_(call: OnnxCall, x: Value) -> Value:
    return build.sizes(x.shape[call.get("start") : call.get("end")])


@operator("Size")
def size_(call: OnnxCall, x: Value) -> Value:
    return build.sizes([x.type.size], ())


@operator("Reshape")
def reshape(call: OnnxCall, x: Value, shape: Value) -> Value:
    return reshaped(call.region, x, shape, copies=not call.get("allowzero"))


@operator("Flatten")
def flatten(call: OnnxCall, x: Value) -> Value:
    axis = x.rank if call["axis"] == x.rank else axis_of(call["axis"], x.rank)
    return build.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(call: OnnxCall, x: Value, axes: Value | None = None) -> Value:
    return squeezed(call.region, x, call.ints("axes", axes) or ())


@operator("Unsqueeze")
def unsqueeze(call: OnnxCall, x: Value, axes: Value | None = None) -> Value:
    return unsqueezed(x, *(call.region.ints(axes, "axes") if axes else call["axes"]))


@operator("Transpose")
def transpose(call: OnnxCall, x: Value) -> Value:
    return build.transpose(x, call.get("perm", range(x.rank)[::-1]))


@operator("Expand")
def expand(call: OnnxCall, x: Value, shape: Value) -> Value:
    sizes = call.region.sizes(shape, "the shape")
    result = build.broadcast_shape(x.shape, tuple(sizes))
    for size, common in zip(reversed(sizes), reversed(result)):
        call.region.require(size, "broadcasts_to", common, "broadcast sizes")
    return build.broadcast(x, result)


@operator("Tile")
def tile(call: OnnxCall, x: Value, repeats: Value) -> Value:
    return tiled(call.region, x, repeats)


@operator("Concat")
def concat(call: OnnxCall, *parts: Value) -> Value:
    """An empty operand need not have the sizes of the others, as in ONNX Runtime, nor their rank, as in PyTorch."""
    region = call.region
    model = max(parts, key=lambda x: (x.type.size != 0, x.rank))
    axis = axis_of(call["axis"], model.rank)
    kept = []
    for x in parts:
        if x.rank != model.rank:
            expect(dims.bounds(x.type.size)[0] <= 0, f"ranks differ: {x.type}, {model.type}")
            what = f"the size of an operand of rank {x.rank} beside {model.type}"
            if region.is_from_data(x.type.size, model.type.size):
                region.require(x.type.size, "equals", 0, what)
            else:  # it may be the other that is empty
                region.assume(x.type.size, 0, what)
        elif x.type.size != 0 or model.type.size == 0 or _others(x, axis) == _others(model, axis):
            kept.append(x)
    whole = build.concat(_fitted(region, kept, axis), axis)
    return reshape_axis(whole, axis, _rejoined(whole.shape[axis]))


def _others(x: Value, axis: int) -> Shape:
    return x.shape[:axis] + x.shape[axis + 1 :]


def _fitted(region: Region, parts: Sequence[Value], axis: int) -> Sequence[Value]:
    """Parts whose length along the axis is 0 in a run take the other sizes of the first part whose length is not."""
    shapes = [_others(x, axis) for x in parts]
    is_filled = [dims.less(0, x.shape[axis]) for x in parts]
    if len(set(shapes)) == 1 or set(is_filled) == {1}:
        return parts
    gaps = [a - b for shape in shapes for a, b in zip(shape, shapes[0]) if a != b]
    solid = next((shape for shape, filled in zip(shapes, is_filled) if filled == 1), None)
    if not any(isinstance(gap, int) for gap in gaps):
        if region.sources.observed is None and (solid is None or not region.sources.cautious):
            return parts  # one graph must serve, and the general form would lose sizes that later nodes need
        if not region.sources.cautious:
            differs = dims.less(0, dims.total(1 - dims.equal(gap, 0) for gap in set(gaps)))
            has_empty = dims.less(dims.total(is_filled), len(parts))
            region.assume(differs + has_empty, 1, "an empty operand has the sizes of the others")
            return parts
    common = solid or shapes[0]
    for shape, filled in reversed(list(zip(shapes, is_filled))) if solid is None else ():
        pairs = zip(shape, common)
        common = tuple(a if a == b else region.named(dims.select(filled, a, b)) for a, b in pairs)
    for shape, filled in zip(shapes, is_filled):
        for own, size in zip(shape, common):
            region.require(dims.select(filled, own, size), "equals", size, "a size of concatenated tensors")
    return [build.reshape(x, (*common[:axis], x.shape[axis], *common[axis:])) for x in parts]


def _rejoined(size: Dim) -> Dim:
    """The two slices of a roll have the sizes max(n - k, 0) and min(n, k), which add up to n."""
    calls = [term[0] for term in dims.terms_of(size) if len(term) == 1 and isinstance(term[0], dims.Call)]
    for larger, lesser in permutations((x for x in calls if len(x.args) == 2), 2):
        if (larger.function, lesser.function) == ("max", "min"):
            a, b = larger.args
            for c, d in permutations(lesser.args):
                if a - b == c - d:
                    return size - larger - lesser + a + d
    return size


@operator("Split")
def split_(call: OnnxCall, x: Value, lengths: Value | None = None) -> list[Value]:
    axis, count = axis_of(call["axis"], x.rank), len(call.outputs)
    size = x.shape[axis]
    sizes: Sequence[Dim]
    if lengths and (known := call.region.folder.static(lengths)) is not None and dtypes.is_integer(known.dtype):
        sizes = known.ravel().tolist()  # there may be more than a shape has
    elif lengths:
        sizes = call.region.sizes(call.region.conform(lengths, [count], "split"), "split")
    elif "num_outputs" in call.attributes:
        chunk = dims.ceildiv(size, call.choice("num_outputs", [count]))
        sizes = [chunk] * (count - 1) + [size - chunk * (count - 1)]
    else:
        sizes = call.get("split") or [size // count] * count
    expect(len(sizes) == count, f"{len(sizes)} sizes do not fit {count} outputs")
    call.region.require(dims.total(sizes), "equals", size, "the sum of the sizes of a split")
    return split(x, axis, sizes)


@operator("Slice")
def slice_(
    call: OnnxCall,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    region = call.region
    firsts = region.sizes(starts, "starts", signed=True) if starts else call["starts"]
    lasts = region.sizes(ends, "ends", signed=True) if ends else call["ends"]
    chosen = axes_of(call.ints("axes", axes) or range(len(firsts)), x.rank)
    strides = region.ints(steps, "steps") if steps else [1] * len(firsts)
    expect(len(firsts) == len(lasts) == len(chosen) == len(strides), "starts, ends, axes and steps differ in length")
    for axis, first, last, step in zip(chosen, firsts, lasts, strides):
        x = sliced(region, x, axis, first, last, step)
    return x


@operator("Pad")
def pad(
    call: OnnxCall, x: Value, pads: Value | None = None, fill: Value | None = None, axes: Value | None = None
) -> Value:
    mode = call.choice("mode", ("constant", "reflect", "edge", "wrap"))
    chosen = axes_of(call.region.ints(axes, "axes"), x.rank) if axes else range(x.rank)
    amounts = call.region.sizes(pads, "pads", signed=True) if pads else call["pads"]
    expect(len(amounts) == 2 * len(chosen), f"{len(amounts)} pads do not fit {len(chosen)} axes")
    by_axis = dict(zip(chosen, zip(amounts, amounts[len(chosen) :])))
    pairs = [by_axis.get(axis, (0, 0)) for axis in range(x.rank)]
    if mode == "constant":
        fill = fill or (call.region.tensor(np.array("", object)) if x.dtype == dtypes.OBJECT else None)
        return pad_or_crop(x, pairs, build.reshape(fill, ()) if fill and fill.type.size != 0 else call.get("value", 0))
    return pad_with_mode(x, pairs, mode)


@operator("DepthToSpace")
def depth_to_space(call: OnnxCall, x: Value) -> Value:
    expect_rank(x, 4, 4)
    (n, c, h, w), b = x.shape, call.positive("blocksize")
    if call.choice("mode", ("DCR", "CRD"), "DCR") == "DCR":
        blocks = build.transpose(build.reshape(x, (n, b, b, c // (b * b), h, w)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = build.transpose(build.reshape(x, (n, c // (b * b), b, b, h, w)), (0, 1, 4, 2, 5, 3))
    return build.reshape(blocks, (n, c // (b * b), h * b, w * b))


@operator("SpaceToDepth")
def space_to_depth(call: OnnxCall, x: Value) -> Value:
    expect_rank(x, 4, 4)
    (n, c, h, w), b = x.shape, call.positive("blocksize")
    order = (0, 3, 5, 1, 2, 4) if call.choice("mode", ("DCR", "CRD"), "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = build.transpose(build.reshape(x, (n, c, h // b, b, w // b, b)), order)
    return build.reshape(blocks, (n, c * b * b, h // b, w // b))
