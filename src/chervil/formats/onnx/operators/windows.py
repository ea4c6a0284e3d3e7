"""The attributes that convolutions and pools share."""

from collections.abc import Sequence

from chervil.errors import ModelError
from chervil.formats.building import windows
from chervil.formats.onnx.registry import OnnxCall
from chervil.ir.dims import Shape
from chervil.ir.ops import Window

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def per_axis(call: OnnxCall, name: str, count: int, default: int) -> tuple[int, ...]:
    """The default is also the minimum."""
    numbers = tuple(call.get(name) or [default] * count)
    if len(numbers) != count or min(numbers, default=default) < default:
        raise ModelError(f"attribute {name!r} is {list(numbers)}, but needs {count} numbers of at least {default}")
    return numbers


def auto_pad(call: OnnxCall) -> str:
    return str(call.choice("auto_pad", _AUTO_PADS)) if call.get("auto_pad") else "NOTSET"


def stated_window(call: OnnxCall, count: int) -> Window:
    pads = per_axis(call, "pads", 2 * count, 0) if auto_pad(call) == "NOTSET" else (0,) * 2 * count
    strides, dilations = per_axis(call, "strides", count, 1), per_axis(call, "dilations", count, 1)
    return Window(strides, dilations, tuple(zip(pads, pads[count:])))


def window_of(call: OnnxCall, space: Shape, taps: Sequence[int]) -> Window:
    window, mode = stated_window(call, len(space)), auto_pad(call)
    return windows.same_padded(window, space, taps, mode == "SAME_UPPER") if mode.startswith("SAME") else window
