"""How a CPU runs each operator: its instruction selection, and the schedule of each anchor."""

from collections.abc import Callable, Iterator, Sequence

from chervil.ir import build, composites, ops
from chervil.ir.forest import Forest
from chervil.ir.graph import Graph, Node, Op, Value
from chervil.ir.target import CpuTarget
from chervil.lower.fusion import Group
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import (
    attention,
    depthwise,
    determinant,
    elementwise,
    expansions,
    fft,
    forest,
    lookups,
    matmul,
    packing,
    reduce,
    scatter,
    sort,
    suppress,
    winograd,
    winograd_1d,
    winograd_int8,
)
from chervil.lower.schedules.cpu.blocks import activations, gather
from chervil.lower.schedules.cpu.blocks import matmul as block_matmul
from chervil.lower.schedules.cpu.blocks import select as blocks
from chervil.lower.schedules.cpu.chains import with_chains
from chervil.lower.schedules.cpu.choices import Choice, Chosen
from chervil.lower.schedules.cpu.requantize import requantized
from chervil.lower.schedules.cpu.select_matmul import from_conv, from_matmul
from chervil.lower.select import im2col, views
from chervil.lower.select.fourier import FftPass
from chervil.lower.select.host_steps import Determinant, HostKernels
from chervil.lower.select.selector import Selector
from chervil.lower.select.sorting import Sort
from chervil.lower.select.suppression import SuppressByKeys

_SCHEDULES: dict[type[Op], Callable[[CpuContext], Iterator[Scheduled]]] = {
    matmul.CpuMatMul: matmul.schedule,
    activations.QuantizeActivations: activations.schedule,
    block_matmul.BlockMatMul: block_matmul.schedule,
    gather.BlockGather: gather.schedule,
    packing.PackPanels: packing.schedule,
    im2col.Depthwise: depthwise.schedule,
    winograd.Winograd: winograd.schedule,
    winograd_1d.Winograd1d: winograd_1d.schedule,
    winograd_int8.WinogradInt8: winograd_int8.schedule,
    composites.Attention: attention.schedule,
    composites.Softmax: reduce.softmax,
    composites.Normalize: reduce.normalize,
    ops.Reduce: reduce.schedule,
    ops.Cumulative: reduce.cumulative,
    ops.Concat: elementwise.concat,
    ops.Append: elementwise.concat,
    ops.Scatter: scatter.schedule,
    Forest: forest.schedule,
    Sort: sort.schedule,
    SuppressByKeys: suppress.schedule,
    FftPass: fft.schedule,
    Determinant: determinant.schedule,
}


def rewrite_graph(graph: Graph, kernels: HostKernels, target: CpuTarget) -> Graph:
    return with_chains(requantized(kernels(graph), target), target)


def schedule(group: Group, in_memory: set[Value], target: CpuTarget) -> Iterator[Scheduled]:
    context = CpuContext(group, in_memory, target)
    return elementwise.schedule(context) if group.anchor is None else _SCHEDULES[type(group.anchor.op)](context)


def shareable(anchor: Node, target: CpuTarget) -> Op | None:
    if isinstance(anchor.op, winograd.Winograd):
        return anchor.op
    return matmul.shareable(anchor, target) if isinstance(anchor.op, matmul.CpuMatMul) else None


def _select(node: Node, inputs: Sequence[Value], target: CpuTarget) -> Value | None:
    op, choice = (node.op.layer, node.op.choice) if isinstance(node.op, Chosen) else (node.op, Choice())
    match op:
        case ops.MatMul():
            return blocks.from_matmul(inputs[0], inputs[1], target) or from_matmul(inputs[0], inputs[1], target, choice)
        case ops.Gather(0) if len(inputs) == 2:
            return blocks.from_gather(inputs[0], inputs[1], target)
        case ops.Conv():
            return from_conv(op, inputs[0], inputs[1], target, choice)
        case ops.Reduce():
            return lookups.resampled_by_rows(op, inputs[0], target)
        case composites.Attention():
            q, k, v, bias, lengths = op.operands(inputs)
            operands = views.with_even_steps(q), views.with_even_steps(k), views.with_even_steps(v, contiguous=True)
            return build.apply(node.op, *operands, *filter(None, (bias and _queries_last(bias), lengths)))
    return None


def _queries_last(bias: Value) -> Value:
    """The bias, stored so that the attention kernel finds neighbouring queries side by side."""
    if bias.rank < 2 or views.strides_of(bias)[-2] in (0, 1):
        return bias
    return build.move_axis(views.stored(build.move_axis(bias, -1, -2)), -1, -2)


SELECTOR = Selector({*_SCHEDULES, Chosen}, _select, expansions.expand)
