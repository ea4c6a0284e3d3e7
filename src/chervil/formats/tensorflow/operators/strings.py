"""Strings and lookup tables, as the text layers of Keras use them. They run on the host."""

from typing import Any

import numpy as np

from chervil.formats.building.common import expect_rank
from chervil.formats.building.strings import checked_pattern, expect_strings
from chervil.formats.tensorflow.initializers import TABLES
from chervil.formats.tensorflow.registry import Handle, TfCall, operator
from chervil.frozen import frozen
from chervil.ir import build
from chervil.ir.dtypes import BOOL, FLOAT32, INT64, OBJECT, Array, DType
from chervil.ir.graph import Value
from chervil.ir.ops import expect


@frozen(eq=False)
class LookupTable(Handle):
    keys: Array
    values: Array


@operator(*TABLES)
def table(call: TfCall) -> LookupTable:
    expect(call["keys"].ndim == 1 and call["keys"].shape == call["values"].shape, "its keys and values do not pair up")
    return LookupTable(call["keys"], call["values"])


@operator("LookupTableFindV2", takes_handles=True)
def find(call: TfCall, table: LookupTable, keys: Value, default: Value) -> Value:
    expect(keys.dtype == table.keys.dtype, f"the keys are {keys.type}, but the table's are {table.keys.dtype}")
    known = {str(key): position for position, key in enumerate(table.keys.tolist())}
    (places,) = call.region.host("look_up", [keys], [(INT64, keys.shape)], positions=known)
    return build.gather(build.concat([call.region.tensor(table.values), build.reshape(default, [1])], 0), [places])


@operator("LookupTableSizeV2", takes_handles=True)
def size(call: TfCall, table: LookupTable) -> Value:
    return build.constant(len(set(table.keys.tolist())), INT64)


def _each(call: TfCall, function: str, x: Value, *scalars: Value, dtype: DType = OBJECT, **options: Any) -> Value:
    expect_strings(x, *scalars)
    return call.region.host(function, [x, *(build.reshape(y, ()) for y in scalars)], [(dtype, x.shape)], **options)[0]


@operator("StringLower", "StringUpper")
def change_case(call: TfCall, x: Value) -> Value:
    is_unicode = bool(call.choice("encoding", ("", "utf-8"), ""))
    return _each(call, "string_case", x, upper=call.op == "StringUpper", unicode=is_unicode)


@operator("RegexReplace", "StaticRegexReplace")
def regex_replace(call: TfCall, x: Value, pattern: Value | None = None, rewrite: Value | None = None) -> Value:
    pattern = pattern or checked_pattern(call.region, call["pattern"])
    rewrite = rewrite or call.region.tensor(np.array(call["rewrite"], object))
    return _each(call, "regex_replace", x, pattern, rewrite, is_global=call.get("replace_global", True))


@operator("RegexFullMatch", "StaticRegexFullMatch")
def regex_match(call: TfCall, x: Value, pattern: Value | None = None) -> Value:
    return _each(call, "regex_match", x, pattern or checked_pattern(call.region, call["pattern"]), dtype=BOOL)


@operator("StringStrip")
def strip(call: TfCall, x: Value) -> Value:
    return _each(call, "string_strip", x)


@operator("StringToNumber")
def to_number(call: TfCall, x: Value) -> Value:
    expect_strings(x)
    dtype = call.get("out_type", FLOAT32)
    return call.region.host("string_parse", [x], [(dtype, x.shape)], dtype=dtype.name, strict=True)[0]


@operator("StringSplitV2", results=["indices", "values", "shape"])
def split(call: TfCall, x: Value, separator: Value) -> list[Value]:
    """A sparse tensor of the words."""
    expect_rank(x, 1, 1)
    expect_strings(x, separator)
    count, operands = call.region.fresh("size"), [x, build.reshape(separator, ())]
    results = [(INT64, (count, 2)), (OBJECT, (count,)), (INT64, (2,))]
    return call.region.host("string_words", operands, results, [count], most=call.get("maxsplit", -1))
