"""How MLIR spells types, numbers and strings."""

from collections.abc import Iterable

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.files import bytes_of
from chervil.ir import dtypes
from chervil.ir.dims import Dim
from chervil.ir.dtypes import Array, DType
from chervil.ir.graph import TensorType

_MAX_SPELLED = 8


def element_type(dtype: DType) -> str:
    name = dtypes.name_of(dtype)
    if dtype == dtypes.OBJECT:
        raise UnsupportedError("strings, sequences and optionals")
    if "_" in name:
        width, _, layout = name.removeprefix("float").partition("_")
        return f"f{width}{layout.upper()}"
    return "i1" if name == "bool" else name.replace("float", "f").replace("int", "i")


def tensor_type(x: TensorType) -> str:
    return f"tensor<{''.join(f'{n}x' if isinstance(n, int) else '?x' for n in x.shape)}{element_type(x.dtype)}>"


def listed(numbers: Iterable[object]) -> str:
    return f"[{', '.join(map(str, numbers))}]"


def integers(numbers: Iterable[Dim]) -> str:
    inside = ", ".join(map(str, numbers))
    return f"array<i64: {inside}>" if inside else "array<i64>"


def string(text: str) -> str:
    raw = text.encode(errors="replace")
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in raw)
    return '"' + "".join(escaped) + '"'


def dense(array: Array) -> str:
    """Releases of MLIR differ in how they pack bools in hexadecimal, so those are always spelled out."""
    kind = tensor_type(TensorType(array.dtype, array.shape))
    if not array.size:
        return f"dense<> : {kind}"
    if array.size > _MAX_SPELLED and array.dtype != dtypes.BOOL:
        return f'dense<"0x{bytes_of(array).hex().upper()}"> : {kind}'
    return f"dense<{_spelled(array)}> : {kind}"


def _spelled(array: Array) -> str:
    if array.ndim:
        return listed(_spelled(array[position, ...]) for position in range(len(array)))
    if not dtypes.is_float(dtypes.compute_type(array.dtype)):
        return str(bool(array)).lower() if array.dtype == dtypes.BOOL else str(int(array))
    if dtypes.is_float(array.dtype) and np.isfinite(float(array)):
        return np.format_float_scientific(float(array), trim="0")
    return f"0x{bytes(bytes_of(array))[::-1].hex().upper()}"
