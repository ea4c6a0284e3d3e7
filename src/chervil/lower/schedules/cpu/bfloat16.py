"""precision="bf16": float32 sums of bfloat16 products. Two neighbours along the depth share a word.

The words have the type float32, which is that of their sums, so the register tile serves as it is.
"""

import numpy as np

from chervil.ir import build, dtypes
from chervil.ir.dtypes import FLOAT32
from chervil.ir.graph import Value
from chervil.ir.target import CpuTarget
from chervil.lower.schedules.cpu import integers
from chervil.lower.select import weights


def takes(a: Value, b: Value, target: CpuTarget) -> bool:
    """Only products with float weights do."""
    is_float = dtypes.compute_type(a.dtype) == FLOAT32
    return target.numerics.precision == "bf16" and is_float and weights.is_constant(b) and weights.quantized(b) is None


def rounded(x: Value) -> Value:
    return build.cast(x, dtypes.from_name("bfloat16"))


def words(x: Value, groups: int) -> Value:
    return integers.words(x, groups, 0, FLOAT32)


def right_words(b: Value) -> Value:
    """The constant [..., k, n] as words [..., k / 2, n]."""
    array = weights.constant_of(b)
    assert array is not None
    bits = array.astype(dtypes.from_name("bfloat16")).view(np.uint16)
    return build.constant((bits[..., 1::2, :].astype(np.uint32) << 16 | bits[..., ::2, :]).view(FLOAT32))
