"""Tensor files: a header of 128 bytes, then the elements."""

import math
import struct

import numpy as np

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.detect import is_lfs_pointer
from chervil.ir.dtypes import Array

MAX_AXES = 8
# The magic number, the version, the data's length, the rank, the sizes, an element's bits and its kind.
_HEADER = struct.Struct(f"<2s2B2I{MAX_AXES}I2I76x")
_MAGIC = b"\x4e\xef"
_FLOAT, _UNSIGNED, _QUANTIZED_UNSIGNED, _QUANTIZED_SIGNED, _SIGNED, _BOOL = range(6)


def encode(array: Array) -> bytes:
    kind = {"f": _FLOAT, "i": _SIGNED, "b": _BOOL}[array.dtype.kind]
    if array.ndim > MAX_AXES or array.nbytes >= 1 << 32:
        raise UnsupportedError(f"a constant of 4 GiB or more, or with over {MAX_AXES} axes")
    data = (np.packbits(array) if kind == _BOOL else array.astype(array.dtype.newbyteorder("<"), copy=False)).tobytes()
    sizes = array.shape + (0,) * (MAX_AXES - array.ndim)
    bits = 1 if kind == _BOOL else 8 * array.itemsize
    return _HEADER.pack(_MAGIC, 1, 0, len(data), array.ndim, *sizes, bits, kind) + data


def decode(data: memoryview) -> tuple[Array, bool]:
    """The elements, and whether they are quantised."""
    if is_lfs_pointer(data):
        raise ModelError("this is a Git LFS pointer; `git lfs pull` fetches the real file")
    if len(data) < _HEADER.size or data[:2] != _MAGIC:
        raise ModelError("this is not an NNEF tensor file")
    _, major, minor, length, rank, *sizes, bits, kind = _HEADER.unpack_from(data)
    if major != 1 or kind > _BOOL:
        raise UnsupportedError(f"a tensor file of version {major}.{minor} with item type {kind:#x} is not supported")
    shape, body = sizes[:rank], data[_HEADER.size :]
    count = math.prod(shape)
    if rank > MAX_AXES or bits not in {_FLOAT: (16, 32, 64), _BOOL: (1, 8)}.get(kind, range(1, 65)):
        raise ModelError(f"the header is damaged: it gives {rank} axes and {bits} bits an item")
    if not len(body) == length == -(-count * bits // 8):
        raise ModelError(f"{shape} items of {bits} bits do not fit the file's {len(body):,} bytes of data")
    # Before version 1.0.3, the word after the item type told whether an integer is signed.
    is_signed = kind in (_SIGNED, _QUANTIZED_SIGNED) or (kind == _UNSIGNED and any(data[52:56]))
    if bits in (8, 16, 32, 64):
        array = np.frombuffer(body, f"<{'f' if kind == _FLOAT else 'i' if is_signed else 'u'}{bits // 8}")
    else:
        array = _unpacked(body, count, bits, is_signed)
    return (array != 0 if kind == _BOOL else array).reshape(shape), kind in (_QUANTIZED_UNSIGNED, _QUANTIZED_SIGNED)


def _unpacked(body: memoryview, count: int, bits: int, is_signed: bool) -> Array:
    """Items that follow each other without padding, the highest bit first."""
    width = next(size for size in (1, 2, 4, 8) if bits < 8 * size)
    rows = np.unpackbits(np.frombuffer(body, np.uint8), count=count * bits).reshape(count, bits)
    rows = np.pad(rows, [(0, 0), (8 * width - bits, 0)], "edge" if is_signed else "constant")
    code = f"{'i' if is_signed else 'u'}{width}"
    return np.packbits(rows).view(f">{code}").astype(code)
