"""Stored tensors, and the constants that they become: floats as they are, and quantised blocks as a `Dequantize`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from chervil.errors import ModelError
from chervil.frozen import frozen
from chervil.ir import build, dtypes
from chervil.ir.composites import Dequantize
from chervil.ir.dtypes import FLOAT32, Array
from chervil.ir.graph import Value
from chervil.ir.hosted import gguf

FLOATS = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
# The bits of a code. The IQ4 types index a table of bytes, so they keep their values but not their size.
BLOCK_TYPES = {"q4_0": 4, "q4_1": 4, "q5_0": 5, "q5_1": 5, "q8_0": 8, "iq4_nl": 8, "iq4_xs": 8}
BLOCK_TYPES |= {"q2_k": 2, "q3_k": 3, "q4_k": 4, "q5_k": 5, "q6_k": 6, "q8_k": 8}
_BLOCK = 32
# So many weights are converted at a time, which keeps the temporaries in the core's cache.
_CHUNK = 1 << 17


@frozen(eq=False)
class Tensor:
    """`data` is its bytes, and `kind` GGUF's name for its type."""

    name: str
    kind: str
    shape: tuple[int, ...]
    data: Array

    def rows(self, index: slice | Array) -> Tensor:
        rows = self.data.reshape(self.shape[0], -1)[index]
        return replace(self, shape=(len(rows), *self.shape[1:]), data=rows.ravel())

    def chunks(self) -> Iterator[Tensor]:
        step = -(-_CHUNK // math.prod(self.shape[1:]))
        return (self.rows(slice(start, start + step)) for start in range(0, self.shape[0], step))

    def equals(self, other: Tensor) -> bool:
        pairs = zip(self.chunks(), other.chunks())
        return self.kind == other.kind and all(np.array_equal(a.data, b.data) for a, b in pairs)

    def array(self) -> Array:
        """A view, if it holds floats."""
        if self.kind in FLOATS:
            return self.data.view(dtypes.from_name(FLOATS[self.kind])).reshape(self.shape)
        return gguf.dequantize_gguf(self.data, self.kind)[0].reshape(self.shape)


def matrix(parts: Sequence[Tensor], bits: int | None = None) -> Value:
    """The float32 matrix of the parts' rows, which are of one kind. Floats are quantised to `bits`, if they can be."""
    kind, k = parts[0].kind, parts[0].shape[1]
    if kind in BLOCK_TYPES:
        # Blocks of 32 have a scale in float16. In the others it is a product, which only float32 holds.
        factor_type = np.float16 if gguf.FORMATS[kind][0] == 32 else np.float32
        return _dequantized(parts, lambda x: gguf.unpack(x.data, kind), BLOCK_TYPES[kind], factor_type)
    if bits and k % _BLOCK == 0:
        return _dequantized(parts, partial(_quantized, bits=bits), bits, np.float16)
    arrays = [x.array() for x in parts]
    return build.cast(build.constant(np.concatenate(arrays) if len(arrays) > 1 else arrays[0]), FLOAT32)


@np.errstate(all="ignore")  # a block may be all zeros, and a damaged scale gives NaN, as in any runtime
def _dequantized(parts: Sequence[Tensor], read: Callable[[Tensor], gguf.Groups], bits: int, factor_type: type) -> Value:
    n, k = sum(x.shape[0] for x in parts), parts[0].shape[1]
    first = read(parts[0].rows(slice(1)))
    has_offsets, block = first.offsets is not None, first.codes.shape[1]
    op = Dequantize(bits, block, 0 if has_offsets else 1 << bits - 1, int8_activations=True)
    codes = np.empty((n, k // op.codes_per_byte), np.uint8)
    factors: list[Array] = [np.empty((n, k // block), factor_type) for _ in range(1 + has_offsets)]
    end = 0
    for chunk in (chunk for part in parts for chunk in part.chunks()):
        groups, start, end = read(chunk), end, end + chunk.shape[0]
        unsigned = groups.codes.view(np.uint8) + np.uint8(op.zero)
        for whole, rows in zip((codes, *factors), (_packed(unsigned, op), groups.scales, groups.offsets)):
            whole[start:end] = np.reshape(rows, (end - start, -1))  # type: ignore[arg-type]
    return build.apply(op, *map(build.constant, (codes, *factors)))


def _packed(codes: Array, op: Dequantize) -> Array:
    """Each round joins the neighbouring bytes: faster than `packed_codes`, but only for contiguous rows."""
    for width in {1: (), 2: (4,), 4: (2, 4)}[op.codes_per_byte]:
        pairs = codes.view("<u2")
        codes = (pairs | pairs >> 8 - width).astype(np.uint8)
    return codes


def _quantized(tensor: Tensor, bits: int) -> gguf.Groups:
    """Symmetric blocks. The weight of the largest magnitude goes to the negative end, which has one code more."""

    def codes_for(scales: Array) -> Array:
        codes: Array = x * np.where(scales == 0, 0, 1 / scales)[:, None]
        return np.rint(codes, codes).clip(-end, end - 1, codes)

    x, end = tensor.array().reshape(-1, _BLOCK).astype(FLOAT32), 1 << bits - 1
    peaks = x.ravel()[np.abs(x).argmax(1) + np.arange(0, x.size, _BLOCK)]
    scales = peaks / (1 - end)
    if bits == 4:  # of a few roundings, the one whose least-squares scale leaves the least error
        best = np.zeros_like(scales)
        for limit in (end - 0.5, end, end + 0.5):
            codes = codes_for(peaks / -limit)
            dots = np.einsum("ij,ij->i", x, codes)
            fitted = dots / np.einsum("ij,ij->i", codes, codes)
            scales, best = np.where(dots * fitted > best, fitted, scales), np.fmax(dots * fitted, best)
    scales = scales.astype(np.float16).astype(FLOAT32)
    if not np.isfinite(scales).all():
        raise ModelError(f"cannot quantise the tensor {tensor.name!r}: it holds NaN, an infinity or a huge number")
    return gguf.Groups(codes_for(scales).astype(np.int8), scales)
