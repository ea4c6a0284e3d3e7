"""The operations of its own that tract writes for ordinary float models."""

import math
from collections.abc import Sequence

from chervil.errors import UnsupportedError
from chervil.formats.building.arithmetic import ACTIVATIONS, power_of
from chervil.formats.building.common import axis_of
from chervil.formats.building.indexing import coordinates, gather_tuples, index_tuples, take_along, top_k_of
from chervil.formats.building.matmul import einsum
from chervil.formats.building.reductions import log_softmax
from chervil.formats.building.shapes import arange
from chervil.formats.nnef.operations import shapes
from chervil.formats.nnef.operations.pointwise import of_one_type, register_binary, register_unary
from chervil.formats.nnef.operations.reductions import as_one_axis, register_arg_reduction, register_reduction, softmax
from chervil.formats.nnef.registry import OPERATIONS, Ints, NnefCall, Sizes, operation, tensor
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.composites import Normalize
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT64, DType
from chervil.ir.graph import Value

_TYPES = {
    **{f"{name[0]}{name.lstrip('uintfloa')}": name for name in dtypes.NAMES if name[0] != "b"},
    "bool": "bool",
    "tdim": "int64",
}
_SCATTERS: dict[str, ops.Reduction | None] = {"none": None, "add": "add", "mul": "mul", "min": "min", "max": "max"}


def dtype_named(name: str) -> DType:
    if name.lower() not in _TYPES:
        raise UnsupportedError(f"the element type {name!r} is not supported")
    return dtypes.from_name(_TYPES[name.lower()])


register_unary("recip", lambda x: build.div(1, x))
register_unary("square", lambda x: build.mul(x, x))
register_unary("tract_core_erf", "erf")
register_unary("tract_core_round_even", "round")
register_unary("tract_core_bitnot", "not")
register_unary("tract_core_is_nan", build.is_nan)
register_unary("tract_core_hard_swish", ACTIVATIONS["HardSwish"])
register_unary("tract_core_silu", lambda x: ACTIVATIONS["Swish"](x, 1.0))
register_binary("tract_core_xor", "xor")
for _name in ("and", "or", "xor"):
    register_binary(f"tract_core_bit{_name}", _name)
register_binary("tract_shl", "shl")
register_binary("tract_shr", "shr")
register_reduction("tract_core_product_reduce", "mul")
register_arg_reduction("tract_core_argmin_reduce_last", "min", last=True)
register_arg_reduction("tract_core_argmax_reduce_last", "max", last=True)
OPERATIONS.add(shapes.gather, "tract_core_gather")


@operation
def tract_core_cast(input: Value, to: str) -> Value:
    return build.cast(input, dtype_named(to))


@operation
def tract_core_pow_const(input: Value, exponent: float) -> Value:
    return power_of(input, tensor(float(exponent)))


@operation
def tract_core_gelu_approx(input: Value, fast_impl: bool = False) -> Value:
    if fast_impl:
        raise UnsupportedError("fast_impl is not supported")
    return build.elementwise("gelu_tanh", input)


@operation
def tract_core_is_inf(input: Value, detect_positive: bool = True, detect_negative: bool = True) -> Value:
    limits = (math.inf if detect_positive else math.nan, -math.inf if detect_negative else math.nan)
    return build.elementwise("or", *(build.equal(input, limit) for limit in limits))


@operation
def tract_core_softmax(x: Value, axes: Ints, exp: str = "") -> Value:
    return softmax(x, axes)


@operation
def tract_core_log_softmax(x: Value, axes: Ints) -> Value:
    return as_one_axis(log_softmax, x, axes)


@operation
def tract_core_rms_norm(input: Value, axis: int, eps: float = 1e-6) -> Value:
    return build.apply(Normalize(axis_of(axis, input.rank), float(eps), centred=False), input)


@operation
def tract_core_einsum(call: NnefCall, inputs: Sequence[Value], expr: str, acc: str, output: str = "") -> Value:
    result = einsum(call.region, expr, [build.cast(x, dtype_named(acc)) for x in inputs])
    return build.cast(result, dtype_named(output or acc))


@operation
def tract_core_shape_of(input: Value) -> Value:
    return build.sizes(input.shape)


@operation
def tract_core_broadcast(input: Value, shape: Sizes) -> Value:
    return build.broadcast(input, shape)


@operation
def tract_core_range(call: NnefCall, start: Value, end: Value, step: Value) -> Value:
    return arange(call.region, *of_one_type([start, end, step]))


@operation
def tract_core_downsample(input: Value, axis: int, stride: int, modulo: int = 0) -> Value:
    axis, size = axis_of(axis, input.rank), input.shape[axis_of(axis, input.rank)]
    ops.expect(stride, "a stride cannot be 0")
    count = dims.ceildiv(size - modulo, abs(stride))
    return build.slice_axis(input, axis, modulo if stride > 0 else size - 1, count, stride)


@operation
def tract_core_gather_elements(input: Value, indices: Value, axis: int) -> Value:
    return take_along(input, build.cast(indices, INT64), axis_of(axis, input.rank))


@operation
def tract_core_gather_nd(call: NnefCall, input: Value, indices: Value, batch_dims: int) -> Value:
    return gather_tuples(call.region, input, build.cast(indices, INT64), batch_dims)


def _scattered(x: Value, updates: Value, indices: Sequence[Value], reduction: str) -> Value:
    if reduction not in _SCATTERS:
        raise UnsupportedError(f"the reduction {reduction!r} is not supported")
    x, updates = of_one_type([x, updates])
    return build.scatter(x, updates, indices, _SCATTERS[reduction])


@operation
def tract_core_scatter_elements(
    input: Value, indices: Value, updates: Value, axis: int, reduction: str = "none"
) -> Value:
    return _scattered(input, updates, coordinates(build.cast(indices, INT64), axis_of(axis, input.rank)), reduction)


@operation
def tract_core_scatter_nd(
    call: NnefCall, input: Value, indices: Value, updates: Value, reduction: str = "none"
) -> Value:
    return _scattered(input, updates, index_tuples(call.region, build.cast(indices, INT64), input.rank), reduction)


@operation
def tract_core_one_hot(input: Value, axis: int, dim: int, value_off: float = 0.0, value_on: float = 1.0) -> Value:
    index = shapes.unsqueeze(build.cast(input, INT64), [axis])
    index = build.where(build.less(index, 0), build.add(index, dim), index)
    is_on = build.equal(index, build.iota(dim, axis_of(axis, index.rank), index.rank))
    return build.where(is_on, tensor(float(value_on)), value_off)


@operation
def tract_core_topk(call: NnefCall, input: Value, k: Dim, axis: int, largest: bool) -> list[Value]:
    return top_k_of(call.region, input, axis_of(axis, input.rank), k, largest)


@operation
def tract_core_trilu(input: Value, k: Value, upper: bool) -> Value:
    ops.expect(input.rank >= 2, f"{input.type} has no triangles")
    rows, columns = (build.iota(input.shape[axis], axis, input.rank) for axis in range(input.rank)[-2:])
    diagonal = build.add(rows, build.reshape(build.cast(k, INT64), ()))
    return build.where(build.less(columns, diagonal) if upper else build.less(diagonal, columns), 0, input)
