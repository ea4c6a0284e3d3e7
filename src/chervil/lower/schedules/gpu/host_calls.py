"""Which host functions a GPU has kernels for."""

import json
from collections.abc import Sequence

from chervil.ir import build, dtypes, ops
from chervil.ir.dtypes import FLOAT64, INT32, INT64, DType
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.host import Host
from chervil.ir.rewrite import Rewriter
from chervil.ir.target.gpu import GpuTarget
from chervil.lower.select import sorting, suppression
from chervil.lower.select.fourier import fourier


def restate(call: Host, node: Node, graph: Graph, rewriter: Rewriter, target: GpuTarget) -> Sequence[Value] | None:
    inputs, given, effects = rewriter.mapped(node.inputs), json.loads(call.attributes), rewriter.effects
    types = {x.dtype for x in inputs}
    if dtypes.OBJECT in types:
        return None
    can_compute = target.has_float64 or FLOAT64 not in types  # sorting needs only the bits
    match call.function, inputs:
        case "top_k", (x, _):
            return [sorting.top_k(x, node.output.shape[-1], **given)]
        case "unique", (rows,):
            return sorting.unique(rows, call.free[0], given["ascending"], effects)
        case "non_max_suppression", _ if can_compute:
            operands = [build.cast(x, dtypes.compute_type(x.dtype)) for x in inputs]
            if operands[0].dtype != operands[3].dtype:  # of the boxes and of their threshold
                return None
            is_cpu = target.tuning.threads_per_row == 1  # for which a wait costs less than idle threads
            kept = suppression.suppress(operands, given["centred"], effects, counts_first=is_cpu)
            if [x.op.label for x in graph.users[node.output]] == [
                "host_best_kept"
            ] and node.output not in graph.outputs:
                return [kept]  # which the next case takes in the place of the rows
            return [suppression.kept_rows(kept, call.free[0], effects)]
        case "best_kept", (kept, scores, _) if isinstance(kept.op, suppression.Suppress):
            return suppression.best_kept(kept, scores, node.types[0].shape[2], effects)
        case "fourier", (x, length) if can_compute and isinstance(length.op, ops.Constant):
            y = fourier(build.cast(x, dtypes.compute_type(x.dtype)), int(length.op.array), **given)
            return [build.reshape(build.cast(y, x.dtype), node.output.shape)] if y else None
        case "bit_cast", (x,) if x.dtype.itemsize == node.output.dtype.itemsize >= 4:  # smaller NaNs would change
            return [_bit_cast(x, node.output.dtype)]
    return None


def _bit_cast(x: Value, dtype: DType) -> Value:
    signed = INT32 if dtype.itemsize == 4 else INT64
    bits = build.apply(ops.Bitcast(signed), x) if dtypes.is_float(x.dtype) else build.cast(x, signed)
    return build.apply(ops.Bitcast(dtype), bits) if dtypes.is_float(dtype) else build.cast(bits, dtype)
