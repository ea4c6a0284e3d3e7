"""Arrow's columns as rows of arrays, and back."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from chervil.compat.batches.rows import Result, RowError, Rows
from chervil.errors import InputError, UnsupportedError
from chervil.installing import missing_extra
from chervil.ir import dtypes
from chervil.ir.dtypes import Array

try:
    import pyarrow as pa
    import pyarrow.compute as pc
except ImportError as error:
    raise UnsupportedError(missing_extra("a table", "batch", error)) from None

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_TENSORS = ("arrow.fixed_shape_tensor", "arrow.variable_shape_tensor")


def rows_of(table: Any, name: str) -> Rows:
    """Of a column of numbers or text, lists of them at any depth, or tensors."""
    column = table.column(name)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    rows = _nested(getattr(column, "storage", column), name)
    shape = _tensor_shape(field := table.schema.field(name))
    if isinstance(rows, np.ndarray) and shape is not None and math.prod(shape) == math.prod(rows.shape[1:]):
        rows = rows.reshape(len(rows), *shape)
    if not len(rows) or not (order := _permutation(field)):
        return rows
    if sorted(order) != list(range(rows[0].ndim)):
        raise InputError(f"column {name!r} has the permutation {order}, but its tensors have {rows[0].ndim} axes")
    if isinstance(rows, list):
        return [row.transpose(order) for row in rows]
    return rows.transpose(0, *(axis + 1 for axis in order))


def _permutation(field: Any) -> list[int]:
    """For each logical axis of Arrow's tensors, the stored one.

    pyarrow has no class for those of variable shape. It tells their permutation only in the type's text or, before
    it knew the type, in the field's metadata.
    """
    metadata, kind, text = field.metadata or {}, getattr(field.type, "extension_name", ""), str(field.type)
    if not kind:
        kind, text = (metadata.get(b"ARROW:extension:" + key, b"").decode("latin-1") for key in (b"name", b"metadata"))
    found = re.search(r'permutation(?:=|"\s*:\s*)\[([^]]*)', text) if kind in _TENSORS else None
    return [int(axis) for axis in re.findall(r"-?[0-9]{1,9}", found[1])] if found else []


def _tensor_shape(field: Any) -> list[int] | None:
    """Until Ray Data is imported, its tensors are flat lists with the shape as metadata. A pickled one is ignored."""
    shape, metadata = getattr(field.type, "shape", None), field.metadata or {}
    if metadata.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor"):
        with suppress(ValueError):
            shape = json.loads(metadata.get(b"ARROW:extension:metadata", b""))
    return list(shape) if isinstance(shape, list | tuple) and all(type(size) is int for size in shape) else None


def _nested(column: Any, name: str) -> Rows:
    counts = np.ones(len(column), np.int64)  # how many items each row has at this depth
    sizes: list[Array] = []
    while True:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if column.null_count:
            cause = "a value is missing (pandas saves NaN so too)" if sizes else "the value is missing"
            raise RowError(_row_of(column.is_null().to_numpy(zero_copy_only=False), counts), [name], cause)
        if not isinstance(column.type, _LISTS):
            break
        lengths = pc.list_value_length(column).to_numpy().astype(np.int64)
        size = np.append(lengths, 0)[np.cumsum(counts) - counts] * (counts > 0)
        if (uneven := lengths != np.repeat(size, counts)).any():
            raise RowError(_row_of(uneven, counts), [name], "its lists differ in length, so they are not a tensor")
        column, counts = column.flatten(), counts * size
        sizes.append(size)
    if not sizes and pa.types.is_struct(column.type) and {x.name for x in column.type} == {"data", "shape"}:
        return _with_own_shapes(_nested(column.field("data"), name), _nested(column.field("shape"), name), name)
    values, shapes = _values(column, name), np.array(sizes, np.int64).reshape(len(sizes), len(counts)).T
    if not len(counts) or (shapes == shapes[0]).all():
        return values.reshape(len(counts), *(shapes[0] if len(counts) else [0] * len(sizes)))
    return [part.reshape(shape) for part, shape in zip(np.split(values, np.cumsum(counts)[:-1]), shapes)]


def _row_of(is_bad: Array, counts: Array) -> int:
    return int(np.searchsorted(np.cumsum(counts), is_bad.argmax(), side="right"))


def _with_own_shapes(data: Rows, shapes: Rows, name: str) -> Rows:
    """Tensors whose shapes vary, as Arrow and Ray store them."""
    for number, (row, shape) in enumerate(zip(data, shapes)):
        if row.size != shape.prod() or shape.shape != shapes[0].shape:
            raise RowError(number, [name], f"the shape {shape.tolist()} does not fit its data or the other rows")
    return [row.reshape(shape) for row, shape in zip(data, shapes)] or data


def _values(column: Any, name: str) -> Array:
    kind = column.type
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        column = column.cast(pa.float64())
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_() or _is_text(kind)):
        raise InputError(f"column {name!r} holds {kind}, which is neither numbers nor text; decode it first")
    array: Array = column.to_numpy(zero_copy_only=False)
    return array


def _is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def with_results(table: Any, results: Mapping[str, Result]) -> Any:
    """The table with more columns. Their types depend only on the model, so that the parts of a file agree."""
    for name, result in results.items():
        table = table.append_column(name, _column(result))
    return table


def _column(result: Result) -> Any:
    dtype = result.dtype if result.dtype == np.float16 else dtypes.compute_type(result.dtype)
    values = np.concatenate([np.zeros(0, result.dtype), *(row.ravel() for row in result.rows)]).astype(
        dtype, copy=False
    )
    column = pa.array(values, pa.string() if dtype == dtypes.OBJECT else None)
    shapes = np.array([row.shape for row in result.rows], np.int64).reshape(len(result.rows), len(result.shape))
    for axis, size in reversed(list(enumerate(result.shape))):
        if size:
            column = pa.FixedSizeListArray.from_arrays(column, size)
        else:
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(1))
            column = pa.ListArray.from_arrays(pa.array(np.append(0, np.cumsum(lengths)), pa.int32()), column)
    return column
