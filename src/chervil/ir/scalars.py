"""The elementwise functions and casts, in NumPy."""

import math
from collections.abc import Callable

import numpy as np

from chervil.ir import dtypes
from chervil.ir.dtypes import BOOL, Array, DType


def _mapped(function: Callable[[float], float], x: Array) -> Array:
    return np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _divide(a: Array, b: Array) -> Array:
    return np.asarray((a - np.fmod(a, b)) // b if dtypes.is_integer(a.dtype) else a / b)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("floor", "ceil", "sqrt", "exp", "log", "log1p", "abs", "add", "where")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "round": np.rint,
    "erf": lambda x: _mapped(math.erf, x),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    "gelu": lambda x: 0.5 * x * _mapped(math.erfc, np.asarray(x / -math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "neg": np.negative,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "pow": np.float_power,
    "min": np.minimum,
    "max": np.maximum,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
}


def widened(x: Array) -> Array:
    return x.astype(dtypes.compute_type(x.dtype), copy=False)


def elementwise(function: str, *operands: Array) -> Array:
    """The result may be wider than the operator's type."""
    return np.asarray(_FUNCTIONS[function](*map(widened, operands)))


def cast(x: Array, dtype: DType) -> Array:
    x = widened(x)
    if (wide := dtypes.compute_type(dtype)) != dtype:
        return cast(x, wide).astype(dtype)
    if dtypes.is_float(x.dtype) and dtypes.is_integer(dtype):
        info = np.iinfo(dtype)
        high, low = x >= float(info.max + 1), x <= float(info.min)
        inside = np.where(high | low | np.isnan(x), 0, x).astype(dtype)
        return np.where(high, dtype.type(info.max), np.where(low, dtype.type(info.min), inside))
    return np.asarray(x != 0) if dtype == BOOL else x.astype(dtype)
