"""Lowers hand-written kernels. A GPU runs a block as a workgroup, and a CPU as one task that loops over the threads."""

from collections.abc import Sequence

from chervil.ir import dims
from chervil.ir.graph import TensorType
from chervil.ir.launch import RunKernel
from chervil.ir.plan import Launch
from chervil.ir.target import Target
from chervil.ir.target.gpu import GpuTarget
from chervil.lower.codegen.elements import Scratch
from chervil.lower.schedules.context import KernelCall
from chervil.lower.schedules.simt.blocks import CpuBlock, GpuBlock
from chervil.lower.schedules.simt.needs import Needs


def schedule(op: RunKernel, operands: Sequence[TensorType], target: Target) -> KernelCall:
    """Its values are numbered as the operands are, and the next number is a result."""
    needs = Needs(op)
    block = GpuBlock(needs, operands, target) if isinstance(target, GpuTarget) else CpuBlock(needs, operands, target)
    block.run(needs.phases)
    block.finish()
    b, messages = block.b, tuple(block.faults.messages) or ("",)  # it has a `Fault` even if nothing can go wrong
    faults = (len(operands),) * len(messages)
    buffers = tuple(key for key in b.buffers if isinstance(key, int | Scratch))
    kernel, tasks = b.finish(op.label), dims.product(op.grid)
    launch = Launch(kernel.name, sizes=tuple(b.sizes), tasks=tasks, label=op.label, fault_messages=messages)
    return KernelCall(kernel, launch, buffers, faults[:1], faults)
