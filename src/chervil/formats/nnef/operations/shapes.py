"""Operations that make tensors, or only move their elements."""

from collections.abc import Sequence

from chervil.errors import ModelError
from chervil.formats.building import limits
from chervil.formats.building.common import axes_of, axis_of, pad_or_crop, picked, split, unsqueezed
from chervil.formats.building.shapes import pad_with_mode, reshaped, sliced, squeezed, tiled
from chervil.formats.nnef.operations.pointwise import of_one_type
from chervil.formats.nnef.registry import Ints, NnefCall, Pads, Sizes, dtype_of, operation
from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim
from chervil.ir.graph import Value
from chervil.ir.ops import expect

# As `numpy.pad` names them. tract writes "replicated".
_BORDERS = {"replicate": "edge", "replicated": "edge", "reflect": "reflect", "reflect-even": "symmetric"}


def pad_with_border(x: Value, pads: Sequence[tuple[Dim, Dim]], border: str, fill: float = 0) -> Value:
    """Negative amounts remove elements."""
    expect(len(pads) == x.rank, f"{len(pads)} pairs of padding do not fit {x.type}")
    if border in ("constant", "ignore"):
        return pad_or_crop(x, pads, fill)
    if border not in _BORDERS:
        raise ModelError(f"there is no border {border!r}")
    return pad_with_mode(x, pads, _BORDERS[border])


@operation
def constant(call: NnefCall, shape: Sizes, value: Value) -> Value:
    limits.check_shape(shape)
    value = build.cast(value, dtype_of(call.generic)) if call.generic else value
    return build.broadcast(build.reshape(value, ()), shape) if value.type.size == 1 else build.reshape(value, shape)


@operation
def update(variable: Value, value: Value) -> Value:
    expect(variable.type == value.type, f"cannot update {variable.type} with {value.type}")
    return value


@operation
def reshape(call: NnefCall, input: Value, shape: Sizes, axis_start: int = 0, axis_count: int = -1) -> Value:
    end = input.rank if axis_count == -1 else axis_start + axis_count
    expect(0 <= axis_start <= end <= input.rank, f"axes {axis_start} to {end} do not fit {input.type}")
    whole = [*input.shape[:axis_start], *shape, *input.shape[end:]]
    return reshaped(call.region, input, build.sizes(whole), copies=True)


@operation
def squeeze(call: NnefCall, input: Value, axes: Ints) -> Value:
    return squeezed(call.region, input, axes) if axes else input


@operation
def unsqueeze(input: Value, axes: Ints) -> Value:
    return unsqueezed(input, *axes)


@operation
def transpose(input: Value, axes: Ints) -> Value:
    return build.transpose(input, [*axes, *range(len(axes), input.rank)])


@operation
def concat(values: Sequence[Value], axis: int) -> Value:
    expect(values, "there is nothing to join")
    return build.concat(of_one_type(values), axis_of(axis, values[0].rank))


@operation
def stack(values: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(x, [axis]) for x in values], axis)


@operation
def split_(call: NnefCall, value: Value, axis: int, ratios: Ints) -> list[Value]:
    expect(min(ratios, default=0) > 0, f"the ratios {list(ratios)} must be positive")
    axis = axis_of(axis, value.rank)
    unit = dims.floordiv(value.shape[axis], sum(ratios))
    call.region.require(unit * sum(ratios), "equals", value.shape[axis], "the sum of the sizes of a split")
    return split(value, axis, [unit * ratio for ratio in ratios])


@operation
def unstack(call: NnefCall, value: Value, axis: int) -> list[Value]:
    axis = axis_of(axis, value.rank)
    (count,) = call.region.fixed([value.shape[axis]], "the number of results")
    limits.check_nodes(count)
    return [picked(value, axis, index) for index in range(count)]


@operation
def copy_n(x: Value, times: int) -> list[Value]:
    limits.check_nodes(times)
    return [x] * times


@operation
def slice_(call: NnefCall, input: Value, axes: Ints, begin: Sizes, end: Sizes, stride: Ints = ()) -> Value:
    steps = stride or [1] * len(axes)
    expect(len(axes) == len(begin) == len(end) == len(steps), "axes, begin, end and stride differ in length")
    for axis, first, last, step in zip(axes_of(axes, input.rank), begin, end, steps):
        input = sliced(call.region, input, axis, first, input.shape[axis] if (last, step) == (0, 1) else last, step)
    return input


@operation
def tile(call: NnefCall, input: Value, repeats: Sizes) -> Value:
    return tiled(call.region, input, build.sizes(repeats))


@operation
def pad(input: Value, padding: Pads, border: str = "constant", value: float = 0.0) -> Value:
    return pad_with_border(input, padding, border, value)


@operation
def gather(input: Value, indices: Value, axis: int = 0) -> Value:
    signed = build.cast(indices, "int64") if indices.dtype.kind == "u" else indices
    return build.apply(ops.Gather(axis_of(axis, input.rank)), input, signed)
