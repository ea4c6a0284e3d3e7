"""The host functions that ONNX has operators for."""

import json
from collections.abc import Sequence

from chervil.errors import UnsupportedError
from chervil.formats.building.common import full, merged, widen
from chervil.formats.onnx.writing.elements import bit_cast
from chervil.formats.onnx.writing.types import element_type, stand_in
from chervil.formats.writing.translation import Native, native, shaped
from chervil.ir import build, dtypes
from chervil.ir.dtypes import FLOAT32
from chervil.ir.graph import Node, Value
from chervil.ir.host import Host


def call(node: Node, host: Host) -> Sequence[Value]:
    given, result = json.loads(host.attributes), node.types[0]
    match host.function, node.inputs:
        case "top_k", (x, count) if x.dtype != "uint64":
            x = _sortable(x)
            top = Native("TopK", (shaped(x, result.shape), result), {"largest": int(given["largest"])})
            return Node(top, (x, build.reshape(count, (1,)))).outputs[1:]
        case "unique", (rows,) if rows.dtype not in ("uint64", dtypes.OBJECT):
            rows = build.cast(rows, dtypes.FLOAT64 if dtypes.is_float(widen(rows).dtype) else dtypes.INT64)
            types = shaped(rows, (*result.shape, rows.shape[1])), *node.types
            return Node(Native("Unique", types, {"axis": 0, "sorted": int(given["ascending"])}), (rows,)).outputs[1:]
        case "non_max_suppression", (boxes, scores, max_boxes, *limits):
            floats = [build.cast(x, FLOAT32) for x in (boxes, scores, *limits)]
            operands = *floats[:2], *(build.reshape(x, (1,)) for x in (max_boxes, *floats[2:]))
            return [native("NonMaxSuppression", result, *operands, center_point_box=int(given["centred"]))]
        case "bit_cast", (x,) if x.dtype.itemsize == result.dtype.itemsize:
            return [bit_cast(x, result.dtype)]
        case "determinant", (x,):
            return [native("Det", result, x)]
        case "fourier", (x, length):
            # With three axes, the default axis is the same in every opset.
            signals = merged(x, 0, x.rank - 2)
            flags = {"inverse": int(given["inverse"]), "onesided": int(given["halved"])}
            return [native("DFT", shaped(x, (signals.shape[0], *result.shape[-2:])), signals, length, **flags)]
        case "random", _:
            seed = {} if given.get("seed") is None else {"seed": float(given["seed"])}
            like, name = full(result.shape, 0, result.dtype), f"Random{given['distribution'].title()}Like"
            attributes = {"dtype": element_type(result.dtype), **seed}
            return [build.apply(Native(name, (result,), attributes, is_pure=False), like)]
    raise UnsupportedError(f"the host function {host.function}")


def _sortable(x: Value) -> Value:
    x = widen(x)
    return build.cast(x, stand_in("reduce", x.dtype))
