"""Threefry-2x32 with 20 rounds, the counter-based generator of Salmon and others (2011)."""

from collections.abc import Sequence

from chervil.ir.dtypes import FLOAT32, INT32, INT64, UINT32, DType
from chervil.lower.codegen.builder import Reg

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def words(key: Sequence[Reg], counter: Sequence[Reg]) -> tuple[Reg, Reg]:
    """Each of the three is two uint32."""
    keys = [*key, key[0] ^ key[1] ^ _PARITY]
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for count in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = (y << count | y >> 32 - count) ^ x
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return x, y


def uniform(key: Sequence[Reg], index: Reg, stream: int, dtype: DType) -> Reg:
    """From 0 to below 1, for a `stream` of 0 or 1. Two float32 streams share one counter's words."""
    b, is_single = index.builder, dtype == FLOAT32
    high = (index >> 32).cast(UINT32) * 2 if index.dtype == INT64 else b.constant(0, UINT32)
    both = words([x.cast(UINT32) for x in key], [index.cast(UINT32), high + (0 if is_single else stream)])
    if is_single:
        return (both[stream] >> 8).cast(INT32).cast(dtype) * 2.0**-24
    return (both[0] >> 5).cast(INT32).cast(dtype) * 2.0**-27 + (both[1] >> 6).cast(INT32).cast(dtype) * 2.0**-53
