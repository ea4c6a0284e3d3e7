"""What a GPU cannot run."""

from chervil.ir import ops
from chervil.ir.dtypes import FLOAT64
from chervil.ir.graph import Node
from chervil.ir.host import Host
from chervil.ir.launch import RunKernel
from chervil.ir.target import GpuTarget


def obstacle(node: Node, target: GpuTarget) -> str | None:
    """Why the device cannot run a node, if it cannot."""
    if isinstance(node.op, Host):
        return f"no kernel does {node.op.function!r}"
    if isinstance(node.op, RunKernel):
        from chervil.lower.schedules.simt.needs import Needs

        return Needs(node.op).obstacle(target)
    # Fusion can cut any other kernel down. This one also binds its result and the fault buffer.
    if isinstance(node.op, ops.Gather | ops.Scatter) and _stored_operands(node) + 2 > target.max_buffers:
        return f"the device binds only {target.max_buffers} buffers"
    moves = isinstance(node.op, (*ops.MOVES, *ops.GENERATORS, ops.Input)) or node.op == ops.Elementwise("where")
    if target.has_float64 or moves or node.op.is_effect:
        return None
    return "the device has no float64" if any(x.dtype == FLOAT64 for x in (*node.inputs, node.output)) else None


def _stored_operands(node: Node) -> int:
    sources = {ops.under_views(x)[0] for x in node.inputs}
    return sum(
        not isinstance(x.op, ops.Iota) and not (isinstance(x.op, ops.Constant) and x.type.size == 1) for x in sources
    )
