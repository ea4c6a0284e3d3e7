"""How a CPU runs each operator: its instruction selection, and the schedule of each anchor."""

from collections.abc import Callable, Iterator, Sequence

from chervil.ir import build, composites, dims, dtypes, ops
from chervil.ir.graph import Node, Op, Value
from chervil.ir.target import CpuTarget
from chervil.lower.fusion import Group
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.cpu import attention, depthwise, integers, matmul, packing, select_matmul, simple, winograd
from chervil.lower.schedules.cpu.choices import Chosen
from chervil.lower.schedules.cpu.context import Context
from chervil.lower.select import im2col, views
from chervil.lower.select.selector import Selector

_SCHEDULES: dict[type[Op], Callable[[Context], Iterator[Scheduled]]] = {
    matmul.Product: matmul.schedule,
    packing.Panels: packing.schedule,
    im2col.Depthwise: depthwise.schedule,
    winograd.Winograd: winograd.schedule,
    composites.Attention: attention.schedule,
    composites.Softmax: simple.softmax,
    composites.Normalize: simple.normalize,
    ops.Reduce: simple.reduce,
    ops.Cumulative: simple.cumulative,
    ops.Concat: simple.concat,
    ops.Append: simple.concat,
    ops.Scatter: simple.scatter,
}


def schedule(group: Group, in_memory: set[Value], target: CpuTarget) -> Iterator[Scheduled]:
    context = Context(group, in_memory, target)
    return simple.elementwise(context) if group.anchor is None else _SCHEDULES[type(group.anchor.op)](context)


def _select(node: Node, inputs: Sequence[Value], target: CpuTarget) -> Value | None:
    match node.op:
        case Chosen(layer) as chosen:
            return SELECTOR(Node(layer, inputs), inputs, chosen.applied_to(target))
        case ops.MatMul():
            return select_matmul.from_matmul(inputs[0], inputs[1], target)
        case ops.Conv() as conv:
            return _conv(conv, inputs[0], inputs[1], target)
        case composites.Attention():
            q, k, v, *bias = inputs
            operands = views.with_even_steps(q), views.with_even_steps(k), views.with_even_steps(v, contiguous=True)
            return build.apply(node.op, *operands, *map(_queries_last, bias))
    return None


def _conv(conv: ops.Conv, x: Value, w: Value, target: CpuTarget) -> Value:
    if im2col.is_depthwise(conv, w):
        # float32 is the faster, and holds every integer below 2^24.
        if integers.is_small(x) and integers.is_small(w) and dims.at_most(dims.product(w.shape[2:]) * 383**2, 2**24):
            floats = (build.cast(operand, dtypes.FLOAT32) for operand in (x, w))
            return build.cast(im2col.depthwise(conv, *floats), x.dtype)
        return im2col.depthwise(conv, x, w)
    if winograd.suits(conv, x, w, target):
        return winograd.from_conv(conv, x, w, target)
    return select_matmul.from_conv(conv, x, w, target)


def _queries_last(bias: Value) -> Value:
    """The bias, stored so that the attention kernel finds neighbouring queries side by side."""
    if bias.rank < 2 or views.strides_of(bias)[-2] in (0, 1):
        return bias
    return build.move_axis(views.stored(build.move_axis(bias, -1, -2)), -1, -2)


SELECTOR: Selector[CpuTarget] = Selector({*_SCHEDULES, Chosen}, _select)
