"""What the compiler produces, as JSON records that name blobs by their digests."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from chervil.formats.files import bytes_of
from chervil.formats.model import TensorInfo
from chervil.ir import dims, dtypes, plan
from chervil.ir.dtypes import Array
from chervil.ir.plan import ALIGNMENT, Plan
from chervil.ir.work import Masking, Work

# The field "blobs", if there is one, maps each digest to a size.
Record: TypeAlias = dict[str, Any]
Blobs: TypeAlias = Mapping[str, Array]

# Smaller constants are stored together, so that a plan has few files.
_MIN_SHARED = 1 << 15
# The only classes that a record can make.
_CLASSES = {
    x.__name__: x for x in (*vars(plan).values(), TensorInfo, Masking) if isinstance(x, type) and is_dataclass(x)
}


def encode(value: Any) -> tuple[Any, list[Any]]:
    """JSON for nested tuples and dataclasses, and a table in which each expression and each `Work` stands once."""
    numbers: dict[dims.Expr | Work, int] = {}
    table: list[Any] = []

    def record(x: Any) -> Any:
        return {type(x).__name__: [visit(getattr(x, field.name)) for field in fields(x)]}

    def visit(x: Any) -> Any:
        if type(x) in (int, str):
            return x
        if isinstance(x, dims.Expr | Work):
            if x not in numbers:
                table.append(record(x) if isinstance(x, Work) else dims.to_json(x, visit))
                numbers[x] = len(numbers)
            return {"entry": numbers[x]}
        if isinstance(x, np.dtype):
            return {"dtype": dtypes.name_of(x)}
        if isinstance(x, tuple | list):
            return [visit(item) for item in x]
        if is_dataclass(x):
            return record(x)
        return x.item() if isinstance(x, np.generic) else x

    return visit(value), table


def decode(encoded: Any) -> Any:
    data, entries = encoded
    table: list[Any] = []

    def visit(x: Any) -> Any:
        if type(x) is list:
            return tuple([visit(item) for item in x])
        if type(x) is not dict:
            return x
        ((kind, content),) = x.items()
        if kind == "entry":
            return table[content]
        return dtypes.from_name(content) if kind == "dtype" else _CLASSES[kind](*visit(content))

    for entry in entries:
        table.append(visit(entry) if type(entry) is dict else dims.from_json(entry, visit))
    return visit(data)


def is_shared(constant: Array) -> bool:
    """Whether it is a blob of its own."""
    return constant.nbytes >= _MIN_SHARED


def lay_out(constants: Sequence[Array]) -> tuple[list[list[Any]], bytes]:
    """Each one's digest, offset, type and shape, and the blob of the small ones. The digests are still empty."""
    rows, small = [], bytearray()
    for array in constants:
        rows.append(["", 0 if is_shared(array) else len(small), dtypes.name_of(array.dtype), array.shape])
        if not is_shared(array):
            small += bytes(bytes_of(array)) + bytes(-array.nbytes % ALIGNMENT)
    return rows, bytes(small)


def plan_from_record(record: Record, blobs: Blobs) -> tuple[Plan, bytes]:
    constants = tuple(
        np.ndarray(shape, dtypes.from_name(dtype), blobs[digest or record["small"]], offset)
        for digest, offset, dtype, shape in record["constants"]
    )
    return replace(decode(record["plan"]), constants=constants), blobs[record["code"]].tobytes()
