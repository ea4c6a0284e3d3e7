"""Instruction selection and schedules for a GPU's matrix instructions."""

from collections.abc import Callable, Iterator, Sequence

from chervil.ir import composites, ops
from chervil.ir.graph import Graph, Node, Op, Value
from chervil.ir.target.gpu import GpuTarget
from chervil.ir.target.matrix import Path
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.schedules.gpu.tensor_cores import attention, gemm, matmul, select_matmul
from chervil.lower.select import im2col

SCHEDULES: dict[type[Op], Callable[[GpuContext], Iterator[Scheduled]]] = {
    gemm.TensorCoreMatMul: matmul.schedule,
    gemm.DequantizingMatMul: matmul.schedule,
    attention.FlashAttention: attention.schedule,
}
_PATHS: dict[type[Op], str] = {
    gemm.TensorCoreMatMul: "matmul",
    gemm.DequantizingMatMul: "dequantizing matmul",
    attention.FlashAttention: "attention",
}


def select(node: Node, inputs: Sequence[Value], target: GpuTarget) -> Value | None:
    match node.op:
        case ops.MatMul():
            return select_matmul.from_matmul(inputs[0], inputs[1], target)
        case ops.Conv(channels_last=True) as conv if not im2col.is_depthwise(conv, inputs[1]):
            return select_matmul.from_conv(conv, inputs[0], inputs[1], target)
        case composites.Attention() as op:
            return attention.select(op, inputs, target)
    return None


def paths_of(lowered: Graph) -> set[Path]:
    used = ((_PATHS[type(x.op)], vars(x.op)["instruction"]) for x in lowered.all_nodes() if type(x.op) in _PATHS)
    return {Path(schedule, instruction.a_type, instruction.products) for schedule, instruction in used}
