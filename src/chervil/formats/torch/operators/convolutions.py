"""Convolutions, and the operators that cut an image into patches and add it up again."""

from collections.abc import Sequence

from chervil.formats.building import windows
from chervil.formats.building.common import along, pad_or_crop
from chervil.formats.torch.registry import AtenCall, operator
from chervil.ir import build, ops
from chervil.ir.dims import Dim
from chervil.ir.graph import Value
from chervil.ir.ops import Window

Sizes = Sequence[Dim]


def window_of(call: AtenCall, count: int, stride: Sizes, padding: Sizes, dilation: Sizes) -> Window:
    pads = tuple((amount, amount) for amount in (list(padding) * count if len(padding) == 1 else padding))
    return Window(call.ints(stride, count, "the strides"), call.ints(dilation, count, "the dilations"), pads)


@operator("convolution", "_convolution", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
def convolution(
    call: AtenCall,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = (1,),
    padding: Sizes | str = (0,),
    dilation: Sizes = (1,),
    transposed: bool = False,
    output_padding: Sizes = (0,),
    groups: Dim = 1,
    benchmark: bool = False,
    deterministic: bool = False,
    cudnn_enabled: bool = True,
    allow_tf32: bool = True,
) -> Value:
    shape, (groups,) = call.region.fixed(weight.shape, "the shape of the weights"), call.ints(groups, 1, "groups")
    x, w = build.with_rank(build.cast(x, call.dtype), weight.rank), build.cast(weight, call.dtype)
    window = window_of(call, w.rank - 2, stride, [0] if isinstance(padding, str) else padding, dilation)
    if padding == "same":
        window = windows.same_padded(window, x.shape[2:], shape[2:])
    if transposed or "transpose" in call.op:
        y = windows.transposed_conv(x, w, window, groups)
        sizes = zip(window.pads, call.shape[2 - w.rank :], y.shape[2:])
        y = pad_or_crop(y, [(0, 0), (0, 0), *((-before, before + new - old) for (before, _), new, old in sizes)])
    else:
        y = build.apply(ops.Conv(window, groups), x, w)
    y = build.add(y, along(build.cast(bias, y.dtype), 1, y)) if bias else y
    return y if y.rank == len(call.shape) else build.reshape(y, y.shape[1:])


@operator("im2col")
def im2col(call: AtenCall, x: Value, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Value:
    window, taps = window_of(call, 2, stride, padding, dilation), call.ints(kernel_size, 2, "the kernel's size")
    images = build.pad(build.with_rank(x, 4), [(0, 0), (0, 0), *window.pads])
    places = windows.tap_positions(window, taps, window.positions(x.shape[-2:], taps))
    return build.reshape(build.gather(images, places, 2), call.shape)


@operator("col2im")
def col2im(
    call: AtenCall, x: Value, output_size: Sizes, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Value:
    window, taps = window_of(call, 2, stride, padding, dilation), call.ints(kernel_size, 2, "the kernel's size")
    columns = build.with_rank(call.lift(x), 3)
    return build.reshape(windows.col2im(call.region, columns, call.shape[-2:], taps, window), call.shape)
