"""How any GPU runs each operator: first the form that a schedule takes, then the schedule."""

from collections.abc import Callable, Iterator, Sequence

from chervil.ir import build, composites, dtypes, ops
from chervil.ir.graph import Node, Op, Value, sorted_nodes
from chervil.ir.target import FragmentShaderTarget, GpuTarget
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import attention, depthwise, matmul, reductions, simple, splitting, texels
from chervil.lower.schedules.gpu.grid import Context
from chervil.lower.select import im2col, views

__all__ = ["Context", "schedule", "select"]

_SCHEDULES: dict[type[Op], Callable[[Context], Iterator[Scheduled]]] = {
    matmul.TiledProduct: matmul.schedule,
    im2col.Depthwise: depthwise.schedule,
    composites.Attention: attention.schedule,
    composites.Softmax: reductions.softmax,
    composites.Normalize: reductions.normalize,
    ops.Reduce: reductions.reduce,
    reductions.InPieces: reductions.reduce,
    ops.Cumulative: simple.cumulative,
    ops.Concat: simple.concat,
    ops.Scatter: simple.scatter,
    simple.LastUpdate: simple.last_update,
}


def schedule(context: Context) -> Iterator[Scheduled]:
    if isinstance(context.target, FragmentShaderTarget):
        return texels.schedule(context)
    anchor = context.group.anchor
    return simple.elementwise(context) if anchor is None else _SCHEDULES[type(anchor.op)](context)


def select(node: Node, inputs: Sequence[Value], target: GpuTarget) -> Value | None:
    """The node's result on `inputs` in terms of operators that have a schedule, or None to keep its operator."""
    if simpler := splitting.split(node.op, inputs, target.max_weight_bytes) or _simpler(node, inputs, target):
        return _selected(simpler, inputs, target)
    match node.op:
        case ops.MatMul():
            return matmul.from_matmul(inputs[0], inputs[1], target)
        case ops.Conv() as conv if im2col.is_depthwise(conv, inputs[1]):
            return im2col.depthwise(conv, *inputs)
        case ops.Conv() as conv:
            return matmul.from_conv(conv, inputs[0], inputs[1], target)
        case ops.Reduce() as reduce:
            return reductions.from_reduce(reduce, inputs[0])
        case ops.Scatter(None) if inputs[0].dtype != dtypes.OBJECT and not isinstance(target, FragmentShaderTarget):
            return simple.replacing(*inputs)
        case composites.Attention():
            return build.apply(node.op, *(views.with_even_steps(x, contiguous=True) for x in inputs[:3]), *inputs[3:])
    return None


def _simpler(node: Node, inputs: Sequence[Value], target: GpuTarget) -> Value | None:
    """The result from other operators of the graph, which need selecting in their turn."""
    match node.op:
        case ops.Conv(window, groups, False):
            conv = ops.Conv(window, groups, channels_last=True)
            return build.move_axis(build.apply(conv, build.move_axis(inputs[0], 1, -1), inputs[1]), -1, 1)
        case ops.Pool() as pool:
            return im2col.pooled(pool, inputs[0], node.output.shape)
        case ops.Concat(axis) if isinstance(target, FragmentShaderTarget):
            return texels.concat(inputs, axis)
        case composites.Composite() as composite if isinstance(target, FragmentShaderTarget):
            return composite.decompose(*inputs)
        case composites.AlongAxis(axis) as composite:
            (x,) = inputs
            if axis != x.rank - 1 or not reductions.suits_a_team(x.shape[axis], target):
                return composite.decompose(x)
        case composites.Attention() as composite if not attention.suits(inputs[0], inputs[1], inputs[2], target):
            return composite.decompose(*inputs)
    return None


def _selected(result: Value, inputs: Sequence[Value], target: GpuTarget) -> Value:
    values: dict[Value, Value] = {}
    for node in sorted_nodes([result.node], skip={x.node for x in inputs}):
        if operands := [values.get(x, x) for x in node.inputs]:
            chosen = select(node, operands, target) or build.apply(node.op, *operands)
            values[node.output] = build.reshape(chosen, node.output.shape)
    return values.get(result, result)
