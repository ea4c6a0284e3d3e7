"""MLIR's types and attributes as Python values."""

import math
import re
from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from chervil.errors import ModelError
from chervil.formats.stablehlo.mlir import ir, stablehlo
from chervil.formats.stablehlo.program import SsaValue
from chervil.ir import dtypes
from chervil.ir.dtypes import Array, DType

_ELEMENTS = {
    "i1": "bool",
    "index": "int64",
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{sign}i{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8, 16, 32, 64)},
    **{f"f{name[5]}{name[7:].upper()}": name for name in dtypes.NARROW_NAMES if name.startswith("float")},
}
_DIMENSION_NUMBERS = [getattr(stablehlo, f"{kind}DimensionNumbers") for kind in ("Conv", "Dot", "Gather", "Scatter")]


def spelling_of(dtype: DType) -> str:
    return next(key for key, name in _ELEMENTS.items() if name == dtypes.name_of(dtype) and key != "index")


def names_for(kind: Any) -> list[SsaValue]:
    """A new name for each tensor in a value of this type."""
    if isinstance(kind, ir.TupleType):
        return [name for i in range(kind.num_types) for name in names_for(kind.get_type(i))]
    shape: tuple[int | None, ...] | None = ()
    if isinstance(kind, ir.RankedTensorType | ir.UnrankedTensorType):
        shape = tuple(None if size < 0 else size for size in kind.shape) if kind.has_rank else None
        kind = kind.element_type
    if (element := str(kind)) in ("!stablehlo.token", "!shape.witness"):
        return []
    if element not in _ELEMENTS:
        return [SsaValue(shape=shape, foreign=element)]
    return [SsaValue(dtypes.from_name(_ELEMENTS[element]), shape)]


def value_of(attribute: Any, resources: Mapping[str, str]) -> Any:
    """An enumeration is its word. What no operator needs is None."""
    if isinstance(attribute, ir.DenseElementsAttr):
        return _dense(attribute)
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr | ir.BoolAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return list(attribute)
    if isinstance(attribute, ir.ArrayAttr):
        return [value_of(item, resources) for item in attribute]
    if isinstance(attribute, ir.DictAttr):
        return {attribute[n].name: value_of(attribute[n].attr, resources) for n in range(len(attribute))}
    for kind in _DIMENSION_NUMBERS:
        if kind.isinstance(attribute):
            return SimpleNamespace(**{name: getattr(kind(attribute), name) for name in _fields(kind)})
    text = str(attribute)
    if found := re.match(r'dense_resource<"?(.*?)"?> :', text):
        return _resource(attribute, found[1], resources)
    return found[1] if (found := re.fullmatch(r"#\w+<\w+ (\w+)>", text)) else None


@cache
def _fields(kind: type) -> list[str]:
    return [name for name in dir(kind) if "_dim" in name or name == "start_index_map"]


def _dense(attribute: Any) -> Array | None:
    (tensor,) = names_for(attribute.type)
    if tensor.foreign:
        return None
    dtype, shape = tensor.dtype, attribute.type.shape
    if dtype.isbuiltin == 1 and str(attribute.type.element_type) != "index":
        return np.asarray(memoryview(attribute)).view(dtype)
    # The bindings have no buffers for the types that NumPy lacks, so these are read from the printed form.
    text = str(attribute)
    text = text[len("dense<") : text.rindex("> : ")]
    if text.startswith('"0x'):
        flat = np.frombuffer(bytes.fromhex(text[3:-1]), dtype)
    else:
        flat = np.array([_number(word, dtype) for word in re.findall(r"[^][, ]+", text)], dtype)
    return np.broadcast_to(flat[0], shape) if flat.size == 1 else flat.reshape(shape)


def _number(word: str, dtype: DType) -> Any:
    if word.startswith("0x"):
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)[()]
    return int(word) if "int" in dtype.name else float(word)


def _resource(attribute: Any, key: str, resources: Mapping[str, str]) -> Array | None:
    (tensor,) = names_for(attribute.type)
    if tensor.foreign:
        return None
    if key not in resources:
        raise ModelError(f"the file does not hold the constant {key!r}; it may have been printed with weights elided")
    data, shape = bytes.fromhex(resources[key])[4:], attribute.type.shape  # after its alignment
    if len(data) != math.prod(shape) * tensor.dtype.itemsize:
        raise ModelError(f"the constant {key!r} has {len(data)} bytes, which do not make a {attribute.type}")
    return np.frombuffer(data, tensor.dtype).reshape(shape)
