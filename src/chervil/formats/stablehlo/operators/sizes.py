"""MLIR's dialects for arithmetic on sizes, which TensorFlow's lowering uses where shapes are dynamic."""

from collections.abc import Sequence

from chervil.formats.building.common import merged
from chervil.formats.stablehlo.convert import HloCall, operator
from chervil.ir import build, dims
from chervil.ir.graph import Value

_ARITHMETIC = {
    "addi": "add",
    "subi": "sub",
    "muli": "mul",
    "divsi": "div",
    "remsi": "rem",
    "maxsi": "max",
    "minsi": "min",
}


@operator("arith.constant", "shape.const_shape")
def constant(call: HloCall) -> Value:
    return build.constant(call["shape" if call.op == "shape.const_shape" else "value"], call.dtype)


@operator(*(f"arith.{name}" for name in _ARITHMETIC), pointwise=True)
def arithmetic(call: HloCall, a: Value, b: Value) -> Value:
    return build.elementwise(_ARITHMETIC[call.op.removeprefix("arith.")], a, b)


@operator("arith.index_cast", "arith.extsi", "arith.trunci", pointwise=True)
def index_cast(call: HloCall, x: Value) -> Value:
    return build.cast(x, call.dtype)


@operator("shape.shape_of")
def shape_of(call: HloCall, x: Value) -> Value:
    return build.sizes(x.shape)


@operator("shape.num_elements")
def num_elements(call: HloCall, shape: Value) -> Value:
    return build.sizes([dims.product(call.region.sizes(shape, "a shape"))], ())


@operator("shape.broadcast")
def broadcast(call: HloCall, *shapes: Value) -> Value:
    return build.sizes(build.broadcast_shape(*(tuple(call.region.sizes(x, "a shape")) for x in shapes)))


@operator("shape.cstr_broadcastable", "shape.cstr_eq", "shape.assuming_all", "shape.const_witness")
def constraint(call: HloCall, *shapes: Value) -> Sequence[Value]:
    """The operators that rely on these check their own operands."""
    return []


@operator("shape.assuming")
def assuming(call: HloCall) -> Sequence[Value]:
    return call.run(call.operation.regions[0])


@operator("tensor.dim")
def dim(call: HloCall, x: Value, axis: Value) -> Value:
    return build.sizes([x.shape[call.region.ints(axis, "the axis")[0]]], ())


@operator("tensor.extract")
def extract(call: HloCall, x: Value, *indices: Value) -> Value:
    return build.gather(x, indices) if indices else x


@operator("tensor.from_elements")
def from_elements(call: HloCall, *elements: Value) -> Value:
    shape = [size or 0 for size in call.operation.results[0].shape or ()]
    return build.reshape(build.concat([merged(x, 0) for x in elements], 0), shape)
