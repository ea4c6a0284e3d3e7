"""Whether attention is one kernel, and that kernel without tensor cores: a thread for each query."""

from collections.abc import Iterator

from chervil.ir import composites, dims, dtypes
from chervil.ir.dims import Dim
from chervil.ir.graph import Node, Value
from chervil.ir.target.gpu import GpuTarget
from chervil.lower.codegen.elements import Elements
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import attention_decode, grid
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.schedules.gpu.online_softmax import OnlineSoftmax, flops_of, lanes_of
from chervil.lower.schedules.gpu.tensor_cores.attention import choose_instruction
from chervil.lower.size_estimates import estimate

_MAX_HEAD_SIZE = 256  # more would not stay in registers
_MAX_THREADS = 64
_MIN_UNFUSED_LENGTH = 32  # queries and keys
_MAX_UNFUSED_BYTES = 1 << 26  # of scores


def is_fused(op: composites.Attention, q: Value, k: Value, v: Value, target: GpuTarget) -> bool:
    if choose_instruction(q, k, v, target):
        return True
    if target.tuning.unfuses_attention and not _may_decode(op, q, k) and _suits_matmuls(q, k, target):
        return False
    too_long = target.max_trip_count and dims.at_most(target.max_trip_count, k.shape[-2])
    return all(isinstance(n, int) and 0 < n <= _MAX_HEAD_SIZE for n in (q.shape[-1], v.shape[-1])) and not too_long


def _may_decode(op: composites.Attention, q: Value, k: Value) -> bool:
    """Matmuls would repack a KV cache at each step, and read its unused part."""
    queries = q.shape[-2]
    return op.has_lengths or (op.limits_keys and queries != k.shape[-2] and not dims.at_most(2, queries))


def _suits_matmuls(q: Value, k: Value, target: GpuTarget) -> bool:
    """A thread for each query leaves most of a discrete GPU idle, so scores known to be small go through memory."""
    nbytes = dims.product((*q.shape[:-1], k.shape[-2])) * dtypes.compute_type(q.dtype).itemsize
    is_small = dims.at_most(nbytes, min(_MAX_UNFUSED_BYTES, target.max_weight_bytes))
    return is_small and min(estimate(x.shape[-2]) for x in (q, k)) >= _MIN_UNFUSED_LENGTH


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    is_decode, decoding = attention_decode.launches(context)
    yield from decoding
    if is_decode != 1:
        t = context.target.tuning
        e, b = context.start(lanes_of(context), min(t.threads_m * t.threads_n, _MAX_THREADS))
        workgroups = _query_per_thread(e, b, context.anchor)
        yield grid.only_if(1 - is_decode, Scheduled(e, workgroups, flops_of(context.anchor)))


def _query_per_thread(e: Elements, b: GpuBuilder, node: Node) -> Dim:
    """The threads of a workgroup read the same keys and values at the same time. Returns the number of workgroups.

    They take neighbouring queries, each for all the heads of a group.
    """
    assert isinstance(node.op, composites.Attention)
    (*heads, queries, _), groups, size = node.inputs[0].shape, node.op.groups, b.workgroup_size
    blocks = (*heads[:-1], *(x // groups for x in heads[-1:]), dims.ceildiv(queries * groups, size))
    *head, block = b.task(*blocks)
    row = b.alias(position := block * size + b.thread, queries * groups)
    query, member = b.unflatten(row, (queries, groups))
    with b.when(b.holds((position + 1, queries * groups))):
        softmax = OnlineSoftmax(e, b, node, [*head[:-1], *(x * groups + member for x in head[-1:])], query)
        if node.op.limits_keys:
            softmax.masked_key_loop(block * size // groups, (block * size + size - 1) // groups)
        else:
            softmax.key_loop()
        for n, accumulator in enumerate(softmax.accumulators):
            softmax.epilogue(n * b.lanes + b.along, accumulator.get(), softmax.total.get())
    return dims.product(blocks)
