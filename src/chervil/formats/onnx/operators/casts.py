"""Cast, with the standard's rules for narrow types and strings."""

import numpy as np

from chervil.formats.onnx.parse import supported_type
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build, dtypes
from chervil.ir.build import absolute, at_most, both, clamp
from chervil.ir.dtypes import FLOAT32, OBJECT, DType
from chervil.ir.graph import Value

_NOTE = "A float beyond an integer type saturates, or gives 0 if that has under 8 bits. Strings are on the host."


@operator("Cast", "CastLike", note=_NOTE)
def cast(call: OnnxCall, x: Value, like: Value | None = None) -> Value:
    dtype = like.dtype if like else supported_type(call["to"])
    if x.dtype == dtype:
        return x
    if dtype == OBJECT:
        return call.region.host("string_format", [x], [(OBJECT, x.shape)])[0]
    wide = dtypes.compute_type(dtype)
    if x.dtype == OBJECT:
        (x,) = call.region.host("string_parse", [x], [(wide, x.shape)], dtype=wide.name)
    if dtypes.is_narrow(dtype) and wide == FLOAT32:
        return to_narrow_float(call, build.cast(x, FLOAT32), dtype)
    if dtypes.is_narrow(dtype) and dtypes.is_float(dtypes.compute_type(x.dtype)):
        (low, high), whole = dtypes.finite_range(dtype), build.cast(x, dtypes.INT32)
        x = build.where(both(at_most(low, whole), at_most(whole, high)), whole, 0)
    return build.cast(x, dtype)


def to_narrow_float(call: OnnxCall, x: Value, dtype: DType) -> Value:
    _, high = dtypes.finite_range(dtype)
    saturates = call.get("saturate", 1) or not dtype.name.startswith("float8")
    if dtype.name == "float8_e8m0fnu":
        return build.cast(_power_of_two(call, x, dtype, saturates), dtype)
    if not saturates:
        return build.cast(x, dtype)
    inside = clamp(x, -high, high)
    if call.version < 24 and dtype.name.endswith("fnuz"):  # until then, infinities became NaN
        inside = build.where(build.equal(absolute(x), np.inf), x, inside)
    return build.cast(inside, dtype)


def _power_of_two(call: OnnxCall, x: Value, dtype: DType, saturates: bool) -> Value:
    """Without saturation, NaN where x is out of the type's range."""
    low, high = dtypes.finite_range(dtype)
    # The minimum is subnormal in float32, and a GPU may take it for 0. So it is only selected, never computed, and
    # the comparisons with subnormal limits are those that give the right answer for 0 either way.
    step = float(np.finfo(np.float32).smallest_subnormal)
    normal = clamp(x, 2 * low, high)
    near = build.cast(build.cast(normal, dtype), x.dtype)
    power = build.where(build.less(normal, near), build.mul(near, 0.5), near)
    mode = call.choice("round_mode", ("up", "down", "nearest"), "up")
    if mode != "down":
        rises = build.less(power, normal) if mode == "up" else at_most(build.mul(power, 1.5), normal)
        power = build.where(rises, build.mul(power, 2), power)
    last_to_low = {"up": low, "nearest": 1.5 * low - step, "down": 2 * low - step}[mode]
    power = build.where(at_most(x, last_to_low), low, power)
    return power if saturates else build.where(both(build.less(low - step, x), at_most(x, high)), power, np.nan)
