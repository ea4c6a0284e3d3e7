"""What the CPU's attention kernels know of their operands."""

from chervil.ir import composites, dtypes
from chervil.ir.dims import Dim
from chervil.ir.graph import Value
from chervil.lower.codegen.elements import Index
from chervil.lower.schedules.attention_common import KeyRange
from chervil.lower.schedules.context import CpuContext
from chervil.lower.size_estimates import estimate


class AttentionKernel:
    def __init__(self, context: CpuContext) -> None:
        self.op = context.anchor_op(composites.Attention)
        self.q, self.k, self.v, self.bias, self.lengths = self.op.operands(context.anchor.inputs)
        self.target, self.e = context.target, context.elements(context.target.lanes(self.q.dtype))
        self.b, self.dtype = self.e.builder, dtypes.compute_type(self.q.dtype)
        *self.batch, self.queries, self.head_dim = self.q.shape
        self.keys, self.value_dim = self.k.shape[-2], self.v.shape[-1]
        self.kv_batch = self.batch if self.op.groups == 1 else [*self.batch[:-1], self.k.shape[-3]]

    def head(self, kv_head: Index, member: Dim) -> Index:
        """The index of one of the query heads that share a KV head."""
        return kv_head if self.op.groups == 1 else [*kv_head[:-1], kv_head[-1] * self.op.groups + member]

    def key_range(self, head: Index) -> KeyRange:
        length = self.e.lined_up(self.lengths, [*head, 0, 0]) if self.lengths else None
        return KeyRange(self.b, self.op, self.queries, self.keys, length)

    def bound(self, size: Dim, extent: Dim | None = None) -> Dim:
        """A size that is not negative as one symbol, which keeps the indices that use it simple."""
        return size if isinstance(size, int) else self.b.bind(self.b.index(size), extent)

    def prefetch_row(self, x: Value, row: Index) -> None:
        for d in range(0, min(estimate(x.shape[-1]), 256), self.target.cache_line_bytes // x.dtype.itemsize):
            self.e.prefetch(x, [*row, 0], d)
