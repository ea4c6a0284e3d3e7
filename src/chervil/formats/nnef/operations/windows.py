"""The attributes that all sliding windows share."""

from dataclasses import replace

from chervil.errors import UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.common import pad_or_crop
from chervil.formats.building.windows import same_padded, spans_of, split_padding
from chervil.formats.nnef.registry import Ints, Sizes, Sliding
from chervil.ir import dims
from chervil.ir.dims import Shape
from chervil.ir.graph import Value
from chervil.ir.ops import Window, expect


def window_of(space: Shape, taps: Ints, sliding: Sliding) -> Window:
    """Without padding, as much is added as divides each size by its stride."""
    count, (_, padding, stride, dilation) = len(space), sliding
    expect(len(taps) == count and min(taps, default=1) > 0, f"a window of {list(taps)} does not fit {count} axes")
    limits.check_shape(taps)
    for name, items in (("padding", padding), ("stride", stride), ("dilation", dilation)):
        expect(len(items) in (0, count), f"{name!r} has {len(items)} items for {count} axes")
    expect(min((*stride, *dilation), default=1) > 0, "strides and dilations must be positive")
    window = Window(tuple(stride) or (1,) * count, tuple(dilation) or (1,) * count, tuple(padding))
    return window if padding else same_padded(window, space, taps)


def unpadded(window: Window) -> Window:
    return replace(window, pads=((0, 0),) * len(window.pads))


def grows_only(window: Window) -> bool:
    return all(dims.at_most(0, amount) for pair in window.pads for amount in pair)


def reverse_window(space: Shape, taps: Ints, sliding: Sliding, wanted: Sizes) -> tuple[Window, Shape]:
    """The window that would give `space`, and the sizes that it would slide over."""
    if sliding.border not in ("constant", "ignore"):
        raise UnsupportedError(f"the border {sliding.border!r} is not supported here")
    window = window_of(space, taps, sliding)
    reaches = [(size - 1) * step + span for size, step, span in zip(space, window.strides, spans_of(taps, window))]
    if padding := sliding.padding:
        sizes = tuple(wanted or (reach - before - after for reach, (before, after) in zip(reaches, padding)))
    else:
        sizes = tuple(wanted or (size * step for size, step in zip(space, window.strides)))
        window = replace(
            window, pads=tuple(split_padding(dims.maximum(a - b, 0), True) for a, b in zip(reaches, sizes))
        )
    fits = all(not isinstance(a - b, int) or a == b for a, b in zip(window.positions(sizes, tuple(taps)), space))
    expect(fits, f"the output's sizes {list(sizes)} do not fit the input's {list(space)}")
    return window, sizes


def without_padding(y: Value, window: Window, sizes: Shape) -> Value:
    """The last axes, less their padding."""
    lead = y.rank - len(sizes)
    crops = [(-before, size + before - own) for (before, _), size, own in zip(window.pads, sizes, y.shape[lead:])]
    return pad_or_crop(y, [*[(0, 0)] * lead, *crops])
