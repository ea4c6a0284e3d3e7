"""Convolution and its transpose."""

from chervil.formats.building.common import merged, reshape_axis
from chervil.formats.building.windows import transposed_conv
from chervil.formats.nnef.operations.shapes import pad_with_border
from chervil.formats.nnef.operations.windows import grows_only, reverse_window, unpadded, window_of, without_padding
from chervil.formats.nnef.registry import PLAIN, NnefCall, Sizes, Sliding, operation
from chervil.ir import build, ops
from chervil.ir.graph import Value
from chervil.ir.ops import expect


def _filter_shape(call: NnefCall, x: Value, w: Value) -> list[int]:
    expect(x.rank == w.rank >= 3, f"cannot convolve {x.type} with {w.type}")
    return call.region.fixed(w.shape, "the shape of a filter")


def _biased(y: Value, bias: Value | None) -> Value:
    if bias is None:
        return y
    expect(bias.type.size in (1, y.shape[1]), f"the bias {bias.type} does not fit {y.type}")
    return build.add(y, build.reshape(build.cast(bias, y.dtype), (1, bias.type.size, *[1] * (y.rank - 2))))


@operation
def conv(
    call: NnefCall, input: Value, filter: Value, bias: Value | None = None, sliding: Sliding = PLAIN, groups: int = 1
) -> Value:
    taps = _filter_shape(call, input, filter)[2:]
    window = window_of(input.shape[2:], taps, sliding)
    if sliding.border not in ("constant", "ignore") or not grows_only(window):
        input, window = pad_with_border(input, ((0, 0), (0, 0), *window.pads), sliding.border), unpadded(window)
    groups = groups or call.region.fixed(input.shape[1:2], "the number of channels")[0]
    return _biased(build.apply(ops.Conv(window, groups), input, build.cast(filter, input.dtype)), bias)


@operation
def deconv(
    call: NnefCall,
    input: Value,
    filter: Value,
    bias: Value | None = None,
    sliding: Sliding = PLAIN,
    output_shape: Sizes = (),
    groups: int = 1,
) -> Value:
    first, _, *taps = _filter_shape(call, input, filter)
    lengths = (0, len(taps) if call.is_tract else input.rank, input.rank)
    expect(len(output_shape) in lengths, f"the output's shape {list(output_shape)} does not fit {input.type}")
    groups = groups or call.region.fixed([(output_shape or input.shape)[1]], "the number of channels")[0]
    expect(groups > 0 and first % groups == 0, f"{groups} groups do not fit the filter {filter.type}")
    if call.is_tract:  # it lists the outputs first, as in a convolution
        filter = merged(build.move_axis(reshape_axis(filter, 0, groups, first // groups), 2, 1), 0, 2)
    wanted = output_shape[-len(taps) :]
    window, sizes = reverse_window(input.shape[2:], taps, sliding, wanted)
    return _biased(
        without_padding(transposed_conv(input, build.cast(filter, input.dtype), window, groups), window, sizes), bias
    )


@operation
def separable_conv(
    call: NnefCall,
    input: Value,
    plane_filter: Value,
    point_filter: Value,
    bias: Value | None = None,
    sliding: Sliding = PLAIN,
    groups: int = 1,
) -> Value:
    planes = conv(call, input, plane_filter, None, sliding, 0)
    return conv(call, planes, point_filter, bias, groups=groups)


@operation
def separable_deconv(
    call: NnefCall,
    input: Value,
    plane_filter: Value,
    point_filter: Value,
    bias: Value | None = None,
    sliding: Sliding = PLAIN,
    output_shape: Sizes = (),
    groups: int = 1,
) -> Value:
    planes = deconv(call, input, point_filter, groups=groups)
    return deconv(call, planes, plane_filter, bias, sliding, output_shape, 0)
