"""Counts the work of a scheduled kernel."""

from collections.abc import Sequence

from chervil.ir import dims, dtypes, kernel, ops
from chervil.ir.composites import Attention
from chervil.ir.dims import Dim
from chervil.ir.graph import Node, Value
from chervil.ir.kernel import Kernel, Opcode
from chervil.ir.work import Masking, Work, kind_of
from chervil.lower.schedules.context import Scheduled
from chervil.lower.select.views import VIEWS, Stored, Windows

# Fastest first: a kernel that has several uses the slower ones only to widen its sums.
_DOTS = (
    *(Opcode.MMLA_INT8, Opcode.DOT_UINT8, Opcode.DOT_INT8, Opcode.DOT_UINT8_PAIRS, Opcode.DOT_UINT8_SMALL),
    *(Opcode.DOT_BFLOAT16, Opcode.DOT_INT16),
)
_MOVES = (*VIEWS, Stored, ops.Pad, ops.Gather)


def work_of(body: Scheduled, source: Kernel) -> Work:
    e, anchor = body.elements, body.elements.group.anchor
    buffers = list(e.builder.buffers)
    operations, instruction, masking = body.flops if body.operations is None else body.operations, "", None
    if anchor and operations != 0:
        instruction, products = _instruction(source, anchor)
        operations *= products
        if isinstance(anchor.op, Attention):
            operations, masking = _masked(anchor, operations, buffers, body.skips_by_bias)
    nbytes = _bytes_touched(e.group.root, anchor, [x for x in buffers if isinstance(x, Value)], body.unread)
    shape = (anchor.inputs[1] if anchor and isinstance(anchor.op, ops.Append) else e.group.root).shape
    return Work(_kind(anchor, list(e.nodes)), shape, operations, instruction, nbytes, masking)


def _kind(anchor: Node | None, nodes: Sequence[Node]) -> str:
    if anchor is None:
        if any(isinstance(x.op, ops.Gather) for x in nodes):
            return "gather"
        return "copy" if all(isinstance(x.op, _MOVES) for x in nodes) else "elementwise"
    if isinstance(anchor.op, ops.Reduce) and any(isinstance(x.op, Windows) for x in nodes):
        return "pool"
    return kind_of(anchor.op.label) or anchor.op.label


def _instruction(source: Kernel, anchor: Node) -> tuple[str, int]:
    """The one that multiplies, and how many of its products make one of the model's."""
    opcodes = set()
    for x in kernel.walk(source.body):
        if isinstance(x, kernel.Compute):
            opcodes.add(x.opcode)
        elif isinstance(x, kernel.Mma | kernel.TileMatMul):
            return x.instruction.opcode, x.instruction.products
    return next((x.value for x in _DOTS if x in opcodes), dtypes.compute_type(anchor.output.dtype).name), 1


def _masked(
    anchor: Node, operations: Dim, buffers: Sequence[object], skips_by_bias: bool
) -> tuple[Dim, Masking | None]:
    """No operations are counted if the lengths cannot be found."""
    op = anchor.op
    assert isinstance(op, Attention)
    q, k, v, _, lengths = op.operands(anchor.inputs)
    causal = op.causal if op.limits_keys else op.causal_bias and skips_by_bias
    if not (causal or op.limits_keys):
        return operations, None
    length, position = k.shape[-2], None
    if lengths:
        source, views = ops.under_views(lengths)
        if any(isinstance(x.op, ops.Slice) for x in views):
            return 0, None
        if source in buffers:
            length, position = source.type.size, buffers.index(source)
        elif isinstance(source.op, ops.Sizes) and source.type.size == 1:
            (length,) = source.op.elements
        elif isinstance(source.op, ops.Constant) and source.type.size == 1:
            length = int(source.op.array.item())
        else:
            return 0, None
    kv_bytes = k.type.nbytes + v.type.nbytes
    return operations, Masking(q.shape[-2], k.shape[-2], causal, op.window, kv_bytes, length, position)


def _bytes_touched(root: Value, anchor: Node | None, buffers: Sequence[Value], unread: Sequence[Value]) -> Dim:
    """A slice or a lookup reads no more elements of a buffer than it gives."""
    reads: dict[Value, list[Dim | None]] = {x: [] for x in buffers}  # None for all of it
    appended = anchor.inputs[1] if anchor and isinstance(anchor.op, ops.Append) else None
    pending: list[tuple[Value, Dim | None]] = [(appended or root, None)]
    seen = set(pending)
    while pending:
        value, count = pending.pop()
        if value in reads and value != root:
            reads[value].append(count)
            continue
        for position, x in enumerate(value.node.inputs):
            read = x, _elements_read(value.node, position, None if value.node is anchor else count)
            if read not in seen and x not in unread:
                seen.add(read)
                pending.append(read)
    if root in reads:
        reads[root] = [appended.type.size if appended else None]
    return dims.total(_elements(x, counts) * x.dtype.itemsize for x, counts in reads.items())


def _elements_read(node: Node, position: int, wanted: Dim | None) -> Dim | None:
    """Of an operand, for so many of the result."""
    if node.op.label == "gather_blocks" and position:  # of [panels, ..., rows of a panel]
        return node.inputs[0].type.size * dims.product(node.inputs[position].shape[1:-1])
    if wanted is None and position == 0 and isinstance(node.op, ops.Slice | ops.Gather | Windows):
        return node.output.type.size
    return wanted


def _elements(buffer: Value, counts: Sequence[Dim | None]) -> Dim:
    parts = [x for x in counts if x is not None]
    return buffer.type.size if len(parts) < len(counts) else dims.minimum(dims.total(parts), buffer.type.size)
