"""GGUF's block formats. Each function takes blocks as rows of bytes, and is laid out as the format's struct is."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from chervil.frozen import frozen
from chervil.ir.dtypes import FLOAT32, Array, from_name

__all__ = ["dequantize_gguf"]

_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
_TWICE_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)


@frozen
class Groups:
    """Quantised values * scales + offsets. A row has one block's values, or a scale and an offset for each group."""

    codes: Array  # int8
    scales: Array
    offsets: Array | None = None


def _number(blocks: Array, start: int, dtype: str = "<f2") -> Array:
    return blocks[:, start : start + np.dtype(dtype).itemsize].view(dtype).astype(FLOAT32)


def _fields(data: Array, bits: int, run: int) -> Array:
    """Within each run of bytes, the lowest field of every byte comes first, then the next."""
    if (bits, run) == (1, 1):
        return (
            np.unpackbits(np.ascontiguousarray(data), bitorder="little")
            .view(np.int8)
            .reshape(len(data), 8 * data.shape[1])
        )
    # A run moves as one element, and only flat arrays are shifted: NumPy is slow over short rows.
    runs = np.ascontiguousarray(data.view(f"V{run}")).ravel()
    fields, word = np.empty((len(runs), 8 // bits), runs.dtype), min(run, 8)
    words, mask = runs.view(f"<u{word}"), int.from_bytes(bytes([(1 << bits) - 1] * word))
    for number in range(8 // bits):
        fields[:, number] = (words >> number * bits & mask).view(runs.dtype)
    return fields.view(np.int8).reshape(len(data), data.shape[1] * 8 // bits)


def _q4_or_q5(blocks: Array, bits: int, has_offset: bool) -> Groups:
    codes = _fields(blocks[:, -16:], 4, 16)
    if bits == 5:
        codes |= _fields(blocks[:, -20:-16], 1, 1) * 16
    if has_offset:
        return Groups(codes, _number(blocks, 0), _number(blocks, 2))
    return Groups(codes - (1 << bits - 1), _number(blocks, 0))


def _q2_k(blocks: Array) -> Groups:
    scales, minima = _number(blocks, 80) * (blocks[:, :16] & 15), _number(blocks, 82) * (blocks[:, :16] >> 4)
    return Groups(_fields(blocks[:, 16:80], 2, 32), scales, -minima)


def _q3_k(blocks: Array) -> Groups:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) * 4
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return Groups(codes - 4, _number(blocks, 108) * (scales - 32))


def _q4_or_q5_k(blocks: Array, bits: int) -> Groups:
    """Twelve bytes hold 8 scales and 8 minima of 6 bits."""
    rest = blocks[:, 12:16]
    scales, minima = (
        np.hstack([first & 63, low | first >> 6 << 4])
        for first, low in ((blocks[:, 4:8], rest & 15), (blocks[:, 8:12], rest >> 4))
    )
    codes = _fields(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _fields(blocks[:, 16:48], 1, 32) * 16
    return Groups(codes, _number(blocks, 0) * scales, -_number(blocks, 2) * minima)


def _q6_k(blocks: Array) -> Groups:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) * 16
    return Groups(codes - 32, _number(blocks, 208) * blocks[:, 192:208].view(np.int8))


def _iq4_xs(blocks: Array) -> Groups:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return Groups(_IQ4[_fields(blocks[:, 8:], 4, 16)], _number(blocks, 0) * (scales - 32))


def _tq1_0(blocks: Array) -> Groups:
    """A byte is a fraction of 256, whose leading digits in base 3 are the quantised values."""
    runs = (blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4)
    shifted = np.hstack([run * np.uint8(3**digit) for run, digits in runs for digit in range(digits)])
    return Groups((shifted.astype(np.int16) * 3 // 256 - 1).astype(np.int8), _number(blocks, 52))


def _mxfp4(blocks: Array) -> Groups:
    return Groups(_TWICE_FP4[_fields(blocks[:, 1:], 4, 16)], np.ldexp(np.float32(1), blocks[:, :1].astype(int) - 128))


def _nvfp4(blocks: Array) -> Groups:
    """The scales are unsigned E4M3, in which 127 is 0, and 255 is the number that NaN's bits would be."""
    scales = np.nan_to_num((blocks[:, :4] & 127).view(from_name("float8_e4m3fn")).astype(FLOAT32), nan=480)
    return Groups(_TWICE_FP4[_fields(blocks[:, 4:], 4, 8)], np.where(blocks[:, :4] == 127, 0, scales / 2))


# The elements and the bytes of a block, and its reader.
FORMATS: Mapping[str, tuple[int, int, Callable[[Array], Groups]]] = {
    "q4_0": (32, 18, partial(_q4_or_q5, bits=4, has_offset=False)),
    "q4_1": (32, 20, partial(_q4_or_q5, bits=4, has_offset=True)),
    "q5_0": (32, 22, partial(_q4_or_q5, bits=5, has_offset=False)),
    "q5_1": (32, 24, partial(_q4_or_q5, bits=5, has_offset=True)),
    "q8_0": (32, 34, lambda x: Groups(x[:, 2:].view(np.int8), _number(x, 0))),
    "q8_1": (32, 36, lambda x: Groups(x[:, 4:].view(np.int8), _number(x, 0))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, partial(_q4_or_q5_k, bits=4)),
    "q5_k": (256, 176, partial(_q4_or_q5_k, bits=5)),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda x: Groups(x[:, 4:260].view(np.int8), _number(x, 0, "<f4"))),
    "iq4_nl": (32, 18, lambda x: Groups(_IQ4[_fields(x[:, 2:], 4, 16)], _number(x, 0))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda x: Groups(_fields(x[:, :64], 2, 32) - 1, _number(x, 64))),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
    "q1_0": (128, 18, lambda x: Groups(_fields(x[:, 2:], 1, 1) * 2 - 1, _number(x, 0))),
    "q2_0": (64, 18, lambda x: Groups(_fields(x[:, 2:], 2, 1) - 1, _number(x, 0))),
}


def unpack(data: Array, kind: str) -> Groups:
    """With a row for each group."""
    elements, size, read = FORMATS[kind]
    found = read(np.ascontiguousarray(data).reshape(-1, size))
    codes = np.ascontiguousarray(found.codes).reshape(-1, elements // found.scales.shape[1])
    return Groups(codes, found.scales.reshape(-1, 1), None if found.offsets is None else found.offsets.reshape(-1, 1))


def dequantize_gguf(data: Array, kind: str) -> list[Array]:
    groups = unpack(data, kind)
    scaled = groups.codes * groups.scales
    return [(scaled if groups.offsets is None else scaled + groups.offsets).ravel()]
