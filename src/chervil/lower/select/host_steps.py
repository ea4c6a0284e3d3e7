"""Replaces `Host` calls, such as top-k and FFT, by operators that have kernels on the target."""

import json
from collections.abc import Callable, Sequence

from chervil.frozen import frozen
from chervil.ir import build, dtypes, ops
from chervil.ir.dtypes import FLOAT64, INT32, INT64, DType
from chervil.ir.graph import Graph, Node, Op, TensorType, Value, originating
from chervil.ir.host import Host
from chervil.ir.rewrite import Rewriter, map_regions
from chervil.lower.select import sorting, suppression
from chervil.lower.select.draws import drawn
from chervil.lower.select.fourier import fourier


@frozen
class Determinant(Op):
    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].dtype, inputs[0].shape[:-2])


@frozen
class HostKernels:
    """How a kind of target does those functions. Calling it gives the graph with them replaced."""

    suppress: Callable[[Sequence[Value], bool, list[Node]], Value | None]  # like `suppression.suppress`
    has_float64: bool = True
    signal_lanes: int = 1  # how many signals a Fourier transform takes at once
    has_determinants: bool = False
    draws_seeded: bool = False  # if not, a seeded stream stays with NumPy's generator

    def __call__(self, graph: Graph) -> Graph:
        if not any(isinstance(node.op, Host) for node in graph.all_nodes()):
            return graph
        rewriter = Rewriter()
        for node in graph.nodes:
            with originating(*node.origin):
                results = self._replacement(node.op, node, graph, rewriter) if isinstance(node.op, Host) else None
            if results is None:
                rewriter.copy(node, map_regions(node.op, self))
            else:
                rewriter.values.update(zip(node.outputs, results, strict=True))
        return rewriter.finish(graph)

    def _replacement(self, call: Host, node: Node, graph: Graph, rewriter: Rewriter) -> Sequence[Value] | None:
        inputs, effects = rewriter.mapped(node.inputs), rewriter.effects
        if dtypes.OBJECT in (types := {x.dtype for x in (*inputs, *node.outputs)}):
            return None
        given, can_compute = json.loads(call.attributes), self.has_float64 or FLOAT64 not in types
        match call.function, inputs:
            case "top_k", (x, _):  # sorting needs only the bits
                return [sorting.top_k(x, node.output.shape[-1], **given)]
            case "unique", (rows,):
                return sorting.unique(rows, call.free[0], given["ascending"], effects)
            case "non_max_suppression", _ if can_compute:
                operands = [build.cast(x, dtypes.compute_type(x.dtype)) for x in inputs]
                if operands[0].dtype != operands[3].dtype:  # of the boxes and of their threshold
                    return None
                if (kept := self.suppress(operands, given["centred"], effects)) is None:
                    return None
                readers = [x.op.label for x in graph.users[node.output]]
                if readers == ["host_best_kept"] and node.output not in graph.outputs:
                    return [kept]  # which the next case takes in the place of the rows
                return [suppression.kept_rows(kept, call.free[0], effects)]
            case "best_kept", (kept, scores, _) if isinstance(kept.op, suppression.Suppress):
                return suppression.best_kept(kept, scores, node.types[0].shape[2], effects)
            case "fourier", (x, length) if can_compute and isinstance(length.op, ops.Constant):
                wide = build.cast(x, dtypes.compute_type(x.dtype))
                y = fourier(wide, int(length.op.array), self.signal_lanes, **given)
                return [build.reshape(build.cast(y, x.dtype), node.output.shape)] if y else None
            case "random", _ if can_compute and (given.get("seed") is None or self.draws_seeded):
                result = node.output
                return [drawn(result.shape, result.dtype, given["distribution"], given.get("seed"), effects)]
            case "determinant", (x,) if self.has_determinants:
                return [build.apply(Determinant(), x)]
            case "mel_weights", _ if len(arrays := [x.op.array for x in inputs if isinstance(x.op, ops.Constant)]) == 5:
                return [build.constant(x) for x in call.call(arrays, {}, node.origin)]
            case "bit_cast", (x,) if x.dtype.itemsize == node.output.dtype.itemsize >= 4:  # smaller NaNs would change
                return [_bit_cast(x, node.output.dtype)]
        return None


def _bit_cast(x: Value, dtype: DType) -> Value:
    signed = INT32 if dtype.itemsize == 4 else INT64
    bits = build.apply(ops.Bitcast(signed), x) if dtypes.is_float(x.dtype) else build.cast(x, signed)
    return build.apply(ops.Bitcast(dtype), bits) if dtypes.is_float(dtype) else build.cast(bits, dtype)
