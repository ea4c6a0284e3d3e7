"""Upgrades the nodes of opsets 1 to 6 whose attributes, inputs or broadcasting differ from those of opset 7."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import onnx

from chervil.errors import ModelError
from chervil.formats.building.common import along, axis_of, expect_rank, onto
from chervil.formats.onnx.operators.contrib import standard, standard_results
from chervil.formats.onnx.registry import UPGRADES, Call, Converter
from chervil.ir import build, dims
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_C = TypeVar("_C", bound=Converter)
_TARGET = 7


def _before(version: int, *names: str) -> Callable[[_C], _C]:
    def register(convert: _C) -> _C:
        UPGRADES.update(dict.fromkeys(names, (version, convert)))
        return convert

    return register


@_before(7, "Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater")
def binary(call: Call, a: Value, b: Value) -> Value:
    """The axes of `b` start at `axis` of `a`. Without one, or with Caffe2's -1, the last axes line up."""
    if call["broadcast"] and call.get("axis", -1) != -1 and b.rank:
        if b.type.size == 1:
            b = build.reshape(b, ())
        else:
            spare = a.rank - axis_of(call["axis"], a.rank) - b.rank
            expect(spare >= 0, f"{b.type} does not fit {a.type} from axis {call['axis']}")
            b = onto(build.reshape(b, b.shape + (1,) * spare), a.shape)
    return standard(call, call.op, a, b, opset=_TARGET)


@_before(7, "PRelu")
def prelu(call: Call, x: Value, slope: Value) -> Value:
    """A vector holds a slope for each channel, unless it cannot."""
    if slope.rank == 1 and x.rank > 2:
        gap = x.shape[1] - slope.shape[0]
        slope = along(slope, 1, x) if gap == 0 or dims.symbols_of(gap) else slope
    return standard(call, "PRelu", x, slope, opset=_TARGET)


@_before(7, "BatchNormalization")
def batch_normalization(call: Call, x: Value, *parameters: Value) -> list[Value]:
    """In test mode the statistics stay as they are, even if the node lists them as outputs."""
    if call["is_test"]:
        return [standard(call, call.op, x, *parameters, opset=_TARGET), *parameters[2:] * 2]
    return standard_results(call, call.op, x, *parameters, opset=_TARGET)


@_before(7, "Upsample")
def upsample(call: Call, x: Value) -> Value:
    expect_rank(x, 4, 4)
    return standard(call, "Upsample", x, opset=_TARGET, scales=(1, 1, call["height_scale"], call["width_scale"]))


@_before(6, "Cast")
def cast(call: Call, x: Value) -> Value:
    numbers = dict(onnx.TensorProto.DataType.items())
    if (name := call["to"].upper()) not in numbers:
        raise ModelError(f"attribute 'to' is {call['to']!r}, which is not an element type")
    return standard(call, "Cast", x, opset=_TARGET, to=numbers[name])


@_before(6, "Clip")
def clip(call: Call, x: Value) -> Value:
    return standard(call, "Clip", x, opset=_TARGET, min=call.get("min", -np.inf), max=call.get("max", np.inf))


@_before(6, "Tile")
def tile(call: Call, x: Value, count: Value, axis: Value) -> Value:
    """Both numbers have the element type of `x`."""
    chosen = axis_of(int(call.region.constant(axis, "axis").item()), x.rank)
    repeats = build.where(build.equal(build.iota(x.rank), chosen), build.reshape(build.cast(count, INT64), ()), 1)
    return standard(call, "Tile", x, repeats, opset=_TARGET)


@_before(5, "Reshape")
def reshape(call: Call, x: Value) -> Value:
    return standard(call, "Reshape", x, build.constant(call["shape"], INT64), opset=_TARGET)


@_before(4, "Concat")
def concat(call: Call, *parts: Value) -> Value:
    return standard(call, "Concat", *parts, opset=_TARGET, axis=call.get("axis", 1))


@_before(3, "GRU")
def gru(call: Call, *operands: Value | None) -> list[Value]:
    """The schema misspells its default direction."""
    return standard_results(call, "GRU", *operands, opset=_TARGET, direction=call["direction"].replace("fow", "forw"))


@_before(2, "Pad")
def pad(call: Call, x: Value) -> Value:
    return standard(call, "Pad", x, opset=_TARGET, pads=call["paddings"])


@_before(2, "Split")
def split(call: Call, x: Value, lengths: Value | None = None) -> list[Value]:
    return standard_results(call, "Split", x, lengths and build.cast(lengths, INT64), opset=_TARGET)
