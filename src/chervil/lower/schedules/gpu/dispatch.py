"""How a GPU runs each operator: its instruction selection, and the schedule of each anchor."""

from collections.abc import Callable, Iterator, Sequence

from chervil.ir import build, composites, dtypes, ops
from chervil.ir.graph import Node, Op, Value
from chervil.ir.target.gpu import GpuTarget
from chervil.lower.fusion import Group
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import (
    attention,
    depthwise,
    elementwise,
    fft,
    matmul,
    reductions,
    scan,
    scatter,
    sort,
    suppress,
    tensor_cores,
    texels,
)
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.schedules.gpu.select_matmul import GpuMatMul, from_conv, from_gather, from_matmul
from chervil.lower.schedules.gpu.splitting import split_weights
from chervil.lower.select import im2col, views
from chervil.lower.select.fourier import FftPass
from chervil.lower.select.selector import Selector
from chervil.lower.select.sorting import Sort
from chervil.lower.select.suppression import Suppress

_SCHEDULES: dict[type[Op], Callable[[GpuContext], Iterator[Scheduled]]] = {
    GpuMatMul: matmul.schedule,
    im2col.Depthwise: depthwise.schedule,
    composites.Attention: attention.schedule,
    composites.Softmax: reductions.along_rows,
    composites.Normalize: reductions.along_rows,
    ops.Reduce: reductions.reduce,
    reductions.PartialReduce: reductions.reduce,
    ops.Cumulative: scan.schedule,
    Sort: sort.schedule,
    Suppress: suppress.schedule,
    FftPass: fft.schedule,
    ops.Concat: elementwise.concat,
    ops.Append: elementwise.append,
    ops.Scatter: scatter.schedule,
    scatter.LastUpdate: scatter.last_update,
    scatter.SortedScatter: scatter.apply_sorted,
    **tensor_cores.SCHEDULES,
}


def schedule(group: Group, in_memory: set[Value], target: GpuTarget) -> Iterator[Scheduled]:
    context = GpuContext(group, in_memory, target)
    return elementwise.schedule(context) if group.anchor is None else _SCHEDULES[type(group.anchor.op)](context)


def shareable(anchor: Node) -> Op | None:
    return anchor.op if isinstance(anchor.op, GpuMatMul) and matmul.is_shareable(anchor) else None


def _expand(node: Node, inputs: Sequence[Value], target: GpuTarget) -> Value | None:
    match node.op:
        case composites.AlongAxis(axis) as composite if not reductions.fits_one_kernel(inputs[0].shape[axis], target):
            return composite.decompose(*inputs)
        case composites.Attention() as op if not attention.is_fused(op, inputs[0], inputs[1], inputs[2], target):
            return op.decompose(*inputs)
    return split_weights(node.op, inputs, target.max_weight_bytes)


def _select(node: Node, inputs: Sequence[Value], target: GpuTarget) -> Value | None:
    if target.tensor_cores and (found := tensor_cores.select(node, inputs, target)):
        return found
    match node.op:
        case ops.MatMul():
            return from_matmul(inputs[0], inputs[1], target)
        case ops.Conv() as conv if im2col.is_depthwise(conv, inputs[1]):
            return im2col.depthwise(conv, inputs[0], inputs[1])
        case ops.Conv() as conv:
            return from_conv(conv, inputs[0], inputs[1], target)
        case ops.Gather(0) if len(inputs) == 2:
            return from_gather(inputs[0], inputs[1], target)
        case ops.Reduce() as reduce:
            return reductions.from_reduce(reduce, inputs[0])
        case ops.Scatter(None) if inputs[0].dtype != dtypes.OBJECT:
            return scatter.as_gather(*inputs)
        case ops.Scatter(function) as op if function:
            return scatter.by_sorting(op, inputs, target)
        case composites.Attention():
            return build.apply(node.op, *(views.with_even_steps(x, contiguous=True) for x in inputs[:3]), *inputs[3:])
    return None


SELECTOR = Selector(_SCHEDULES, _select, _expand)


def schedule_fragment(group: Group, in_memory: set[Value], target: GpuTarget) -> Iterator[Scheduled]:
    """Fragment shaders have one schedule for all anchors, and none for a composite."""
    return texels.schedule(GpuContext(group, in_memory, target))


def _expand_fragment(node: Node, inputs: Sequence[Value], target: GpuTarget) -> Value | None:
    if isinstance(node.op, ops.Concat):
        return texels.concat(inputs, node.op.axis)
    return split_weights(node.op, inputs, target.max_weight_bytes)


def _select_fragment(node: Node, inputs: Sequence[Value], target: GpuTarget) -> Value | None:
    return None if isinstance(node.op, ops.Scatter) else _select(node, inputs, target)  # there are no atomics


FRAGMENT_SELECTOR = Selector((), _select_fragment, _expand_fragment)
