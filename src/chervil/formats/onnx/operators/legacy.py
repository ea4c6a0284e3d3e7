"""Upgrades the nodes of opsets 1 to 6 whose attributes, inputs or broadcasting differ from those of opset 7."""

import numpy as np

from chervil.errors import ModelError
from chervil.formats.building.common import along, axis_of, expect_rank, onto
from chervil.formats.onnx.operators.contrib import standard, standard_results
from chervil.formats.onnx.protos import DATA_TYPES
from chervil.formats.onnx.registry import UPGRADES, OnnxCall
from chervil.ir import build, dims
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_TARGET = 7


@UPGRADES.register("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater", before=7)
def binary(call: OnnxCall, a: Value, b: Value) -> Value:
    """The axes of `b` start at `axis` of `a`. Without one, or with Caffe2's -1, the last axes line up."""
    if call["broadcast"] and call.get("axis", -1) != -1 and b.rank:
        if b.type.size == 1:
            b = build.reshape(b, ())
        else:
            spare = a.rank - axis_of(call["axis"], a.rank) - b.rank
            expect(spare >= 0, f"{b.type} does not fit {a.type} from axis {call['axis']}")
            b = onto(build.reshape(b, b.shape + (1,) * spare), a.shape)
    return standard(call, call.op, a, b, opset=_TARGET)


@UPGRADES.register("PRelu", before=7)
def prelu(call: OnnxCall, x: Value, slope: Value) -> Value:
    """A vector holds a slope for each channel, unless it cannot."""
    if slope.rank == 1 and x.rank > 2:
        gap = x.shape[1] - slope.shape[0]
        slope = along(slope, 1, x) if gap == 0 or dims.symbols_of(gap) else slope
    return standard(call, "PRelu", x, slope, opset=_TARGET)


@UPGRADES.register("BatchNormalization", before=7)
def batch_normalization(call: OnnxCall, x: Value, *parameters: Value) -> list[Value]:
    """In test mode the statistics stay as they are, even if the node lists them as outputs."""
    if call["is_test"]:
        return [standard(call, call.op, x, *parameters, opset=_TARGET), *parameters[2:] * 2]
    return standard_results(call, call.op, x, *parameters, opset=_TARGET)


@UPGRADES.register("Upsample", before=7)
def upsample(call: OnnxCall, x: Value) -> Value:
    expect_rank(x, 4, 4)
    return standard(call, "Upsample", x, opset=_TARGET, scales=(1, 1, call["height_scale"], call["width_scale"]))


@UPGRADES.register("Cast", before=6)
def cast(call: OnnxCall, x: Value) -> Value:
    if (name := call["to"].upper()) not in DATA_TYPES:
        raise ModelError(f"attribute 'to' is {call['to']!r}, which is not an element type")
    return standard(call, "Cast", x, opset=_TARGET, to=DATA_TYPES.index(name))


@UPGRADES.register("Clip", before=6)
def clip(call: OnnxCall, x: Value) -> Value:
    return standard(call, "Clip", x, opset=_TARGET, min=call.get("min", -np.inf), max=call.get("max", np.inf))


@UPGRADES.register("Tile", before=6)
def tile(call: OnnxCall, x: Value, count: Value, axis: Value) -> Value:
    """Both numbers have the element type of `x`."""
    chosen = axis_of(int(call.region.constant(axis, "axis").item()), x.rank)
    repeats = build.where(build.equal(build.iota(x.rank), chosen), build.reshape(build.cast(count, INT64), ()), 1)
    return standard(call, "Tile", x, repeats, opset=_TARGET)


@UPGRADES.register("Reshape", before=5)
def reshape(call: OnnxCall, x: Value) -> Value:
    return standard(call, "Reshape", x, build.constant(call["shape"], INT64), opset=_TARGET)


@UPGRADES.register("Concat", before=4)
def concat(call: OnnxCall, *parts: Value) -> Value:
    return standard(call, "Concat", *parts, opset=_TARGET, axis=call.get("axis", 1))


@UPGRADES.register("GRU", before=3)
def gru(call: OnnxCall, *operands: Value | None) -> list[Value]:
    """The schema misspells its default direction."""
    return standard_results(call, "GRU", *operands, opset=_TARGET, direction=call["direction"].replace("fow", "forw"))


@UPGRADES.register("Pad", before=2)
def pad(call: OnnxCall, x: Value) -> Value:
    return standard(call, "Pad", x, opset=_TARGET, pads=call["paddings"])


@UPGRADES.register("Split", before=2)
def split(call: OnnxCall, x: Value, lengths: Value | None = None) -> list[Value]:
    return standard_results(call, "Split", x, lengths and build.cast(lengths, INT64), opset=_TARGET)
