"""Integer keys that have the order of other elements."""

import numpy as np

from chervil.ir import build, dtypes, ops
from chervil.ir.build import elementwise, where
from chervil.ir.dtypes import INT32, INT64, Array
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph, Value


def ascending(x: Value) -> Value:
    """An int32 or int64 key. NaN is the largest, and the zeros are equal. No device can flush a float's bits."""
    x = build.cast(x, dtypes.compute_type(x.dtype))
    signed = INT64 if x.dtype.itemsize == 8 else INT32
    limits = np.iinfo(signed)
    if not dtypes.is_float(x.dtype):
        key = build.cast(x, signed)
        return key if np.can_cast(x.dtype, signed) else elementwise("xor", key, limits.min)
    bits = build.apply(ops.Bitcast(signed), x)
    magnitude, infinity = elementwise("and", bits, limits.max), int(np.array(np.inf, x.dtype).view(signed))
    number = where(build.less(bits, 0), elementwise("neg", magnitude), magnitude)
    return where(build.less(infinity, magnitude), limits.max, number)


def descending(x: Value) -> Value:
    return build.logical_not(ascending(x))


def keys_of(array: Array) -> Array:
    """`ascending`, of constants."""
    return evaluate(Graph((), (ascending(build.constant(array)),)), [])[0]
