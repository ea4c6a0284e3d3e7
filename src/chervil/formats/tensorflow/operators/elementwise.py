"""Arithmetic, logic, activations and casts."""

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce

import numpy as np

from chervil.formats.building.arithmetic import ACTIVATIONS, atan2, expm1, floor_mod, power_of, sign_of, softplus, trunc
from chervil.formats.building.common import full, reshape_axis, widen
from chervil.formats.building.hosted import random_numbers
from chervil.formats.building.strings import pairwise
from chervil.formats.tensorflow.idioms import ERFC_OF_GELU
from chervil.formats.tensorflow.registry import TfCall, operator
from chervil.ir import build, dims, dtypes
from chervil.ir.build import add, div, elementwise, equal, less, maximum, mul, sub, where
from chervil.ir.dtypes import BOOL, INT32, OBJECT
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_SAME_NAME = "Abs Neg Sqrt Exp Log Log1p Erf Tanh Sigmoid Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh"
_PRIMITIVES = {
    **{name: name.lower() for name in f"{_SAME_NAME} Add Sub Mul Div Floor Ceil".split()},
    **{f"{kind}{name}": name.lower() for kind in ("Bitwise", "Logical") for name in ("And", "Or")},
    "AddV2": "add",
    "RealDiv": "div",
    "Mod": "rem",
    "TruncateMod": "rem",
    "Maximum": "max",
    "Minimum": "min",
    "Less": "lt",
    "LessEqual": "le",
    "LogicalNot": "not",
    "Invert": "not",
    "BitwiseXor": "xor",
    "Rint": "round",
    "SelectV2": "where",
}


def _square(x: Value) -> Value:
    return mul(x, x)


def _unless_zero(x: Value, result: Value) -> Value:
    return where(equal(x, 0), 0, result)


def _is_negative(x: Value) -> Value:
    return less(where(equal(x, 0), div(1, x), x), 0)  # -0.0 too


def _erfc(x: Value) -> Value:
    """Where 1 - erf(x) would lose its digits, a continued fraction takes over."""
    wide = widen(x)
    start, depth = (2.0, 48) if x.dtype.itemsize == 8 else (1.5, 20)
    fraction = large = maximum(wide, start)
    for k in range(depth, 0, -1):
        fraction = add(large, div(k / 2, fraction))
    tail = div(build.exp(elementwise("neg", _square(large))), mul(fraction, math.sqrt(math.pi)))
    return build.cast(where(less(wide, start), sub(1, elementwise("erf", wide)), tail), x.dtype)


def _shift(function: str, x: Value, count: Value) -> Value:
    return elementwise(function, x, build.clamp(count, 0, 8 * x.dtype.itemsize - 1))


_FORMULAS: Mapping[str, Callable[..., Value]] = {
    **{name: partial(elementwise, function) for name, function in _PRIMITIVES.items()},
    "AddN": lambda *terms: reduce(add, terms),
    "Atan2": partial(atan2, is_negative=_is_negative),
    "ClipByValue": build.clamp,
    "DivNoNan": lambda a, b: _unless_zero(b, div(a, b)),
    "Elu": lambda x: ACTIVATIONS["Elu"](x, 1),
    "Erfc": _erfc,
    ERFC_OF_GELU: lambda x, factor: add(elementwise("erf", mul(x, factor)), 1),
    "Expm1": expm1,
    "Greater": lambda a, b: less(b, a),
    "GreaterEqual": lambda a, b: build.at_most(b, a),
    "Inv": lambda x: div(1, x),
    "IsFinite": lambda x: less(build.absolute(build.rounded(x)), np.inf),
    "IsInf": lambda x: equal(build.absolute(build.rounded(x)), np.inf),
    "IsNan": build.is_nan,
    "LeftShift": partial(_shift, "shl"),
    "MulNoNan": lambda a, b: _unless_zero(b, mul(a, b)),
    "OnesLike": lambda x: full(x.shape, 1, x.dtype),
    "Pow": power_of,
    "Reciprocal": lambda x: div(1, x),
    "Relu": lambda x: maximum(x, 0),
    "Relu6": lambda x: build.clamp(x, 0, 6),
    "RightShift": partial(_shift, "shr"),
    "Round": lambda x: x if dtypes.is_integer(x.dtype) else elementwise("round", x),
    "Rsqrt": lambda x: div(1, build.sqrt(x)),
    "Selu": lambda x: ACTIVATIONS["Selu"](x, 1.6732632423543772, 1.0507009873554805),
    "Sign": sign_of,
    "Softplus": softplus,
    "Softsign": ACTIVATIONS["Softsign"],
    "Square": _square,
    "SquaredDifference": lambda a, b: _square(sub(a, b)),
    "TruncateDiv": lambda a, b: trunc(div(a, b)),
    "Xdivy": lambda a, b: _unless_zero(a, div(a, b)),
    "Xlog1py": lambda a, b: _unless_zero(a, mul(a, elementwise("log1p", b))),
    "Xlogy": lambda a, b: _unless_zero(a, mul(a, elementwise("log", b))),
    "ZerosLike": lambda x: full(x.shape, 0, x.dtype),
}


@operator(*_FORMULAS)
def formula(call: TfCall, *operands: Value) -> Value:
    if call.op in ("Add", "AddV2") and operands[0].dtype == OBJECT:
        return pairwise(call.region, "string_concat", OBJECT, *operands)
    return _FORMULAS[call.op](*operands)


@operator("Equal", "NotEqual")
def equality(call: TfCall, a: Value, b: Value) -> Value:
    same = pairwise(call.region, "string_equal", BOOL, a, b) if a.dtype == OBJECT else equal(a, b)
    return same if call.op == "Equal" else build.logical_not(same)


@operator("FloorMod")
def modulo(call: TfCall, a: Value, b: Value) -> Value:
    return floor_mod(call.region, a, b)


@operator("FloorDiv")
def floor_division(call: TfCall, a: Value, b: Value) -> Value:
    if dtypes.is_float(a.dtype):
        return elementwise("floor", div(a, b))
    left, right = call.region.folder.symbolic(a), call.region.folder.symbolic(b)
    if left is not None and right is not None and all(dims.at_most(1, size) for size in right.flat):
        sizes = np.asarray(left // right, object)
        return build.cast(build.sizes(list(sizes.flat), sizes.shape), a.dtype)
    rest = elementwise("rem", a, b)
    rounded_up = build.both(build.logical_not(equal(rest, 0)), elementwise("xor", less(rest, 0), less(b, 0)))
    return sub(div(a, b), build.cast(rounded_up, a.dtype))


@operator("LeakyRelu")
def leaky_relu(call: TfCall, x: Value) -> Value:
    return ACTIVATIONS["LeakyRelu"](x, call.get("alpha", 0.2))


@operator("Select")
def select(call: TfCall, condition: Value, a: Value, b: Value) -> Value:
    """A vector chooses along the first axis."""
    return where(reshape_axis(condition, 1, *[1] * (a.rank - 1)) if condition.rank == 1 else condition, a, b)


@operator("Cast")
def cast(call: TfCall, x: Value) -> Value:
    dtype = call["DstT"]
    call.choice("Truncate", [False], False)
    if dtypes.is_float(x.dtype) and dtypes.is_integer(dtype) and dtype.itemsize < 4:
        x = build.cast(x, INT32)  # so that it wraps, as TensorFlow does on common processors
    return build.cast(x, dtype)


@operator("Bitcast")
def bitcast(call: TfCall, x: Value) -> Value:
    dtype = call["type"]
    expect(OBJECT not in (x.dtype, dtype), "only numbers can be cast")
    old, new = x.dtype.itemsize, dtype.itemsize
    if old < new:
        x = call.region.conform(x, (*x.shape[:-1], new // old), "the input")
    elif old > new:
        x = reshape_axis(x, x.rank, 1)
    shape = x.shape if old == new else (*x.shape[:-1], max(old // new, 1))
    (y,) = call.region.host("bit_cast", [x], [(dtype, shape)], dtype=dtype.name)
    return reshape_axis(y, y.rank - 1) if old < new else y


@operator("Bucketize")
def bucketize(call: TfCall, x: Value) -> Value:
    limits = call["boundaries"] if dtypes.is_float(x.dtype) else np.ceil(call["boundaries"])
    passed = build.logical_not(less(reshape_axis(x, x.rank, 1), build.constant(limits, x.dtype)))
    return build.reshape(build.reduce("add", build.cast(passed, INT32), [x.rank]), x.shape)


@operator("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(call: TfCall, x: Value, *bounds: Value) -> Value:
    """The range is nudged so that 0 is exactly representable."""
    low, high = bounds or (build.constant(call.get(name, limit), x.dtype) for name, limit in (("min", -6), ("max", 6)))
    first, last = int(call.get("narrow_range", False)), 2 ** call.get("num_bits", 8) - 1
    scale = div(sub(high, low), last - first)
    zero = _half_up(build.clamp(sub(first, div(low, scale)), first, last))
    low, high = mul(sub(first, zero), scale), mul(sub(last, zero), scale)
    steps = _half_up(mul(sub(build.clamp(x, low, high), low), div(1, scale)))
    return _unless_zero(scale, add(mul(steps, scale), low))


def _half_up(x: Value) -> Value:
    return elementwise("floor", add(x, 0.5))


@operator("RandomUniform", "RandomStandardNormal")
def random(call: TfCall, shape: Value) -> Value:
    """A seed fixes the stream, which differs from TensorFlow's."""
    sizes, dtype = call.region.sizes(shape, "the shape"), call.get("dtype", dtypes.FLOAT32)
    seeds = call.get("seed", 0), call.get("seed2", 0)
    kind = "uniform" if call.op == "RandomUniform" else "normal"
    seed = (seeds[0] * 1_000_003 + seeds[1]) % 2**53 if any(seeds) else None
    return build.cast(random_numbers(call.region, kind, sizes, dtype, seed), dtype)
