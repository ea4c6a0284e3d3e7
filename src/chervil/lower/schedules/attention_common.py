"""The steps of attention's softmax that CPU and GPU schedules share: visible keys, masks, NaN and empty rows."""

import math

from chervil.ir import composites, dims
from chervil.ir.dims import Dim
from chervil.ir.kernel import Opcode
from chervil.lower.codegen.builder import Builder, Reg


class KeyRange:
    """The keys that one head's queries see. `length` is its element of the operand, if there is one."""

    def __init__(self, b: Builder, op: composites.Attention, queries: Dim, keys: Dim, length: Reg | None) -> None:
        self._op, self._length = op, keys
        if length is not None:
            self._length = b.bind(length.at_least(0).at_most(b.int64(keys)).cast(b.index_type), keys + 1)
        self._first_position = dims.maximum(self._length - queries, 0)

    def keys(self, first_query: Dim, last_query: Dim) -> tuple[Dim, Dim]:
        """The start and the stop of those that any of these queries sees. The start is not above the stop."""
        op, stop = self._op, self._length
        if op.causal:
            stop = dims.minimum(self._first_position + last_query + 1, stop)
        if not op.window:
            return 0, stop
        return dims.minimum(dims.maximum(self._first_position + first_query + 1 - op.window, 0), stop), stop


def biased(op: composites.Attention, score: Reg, bias: Reg) -> Reg:
    return bias.equals(0.0).select(score, bias) if op.masks else score + bias


def normalizer(op: composites.Attention, total: Reg) -> Reg:
    """The factor that turns exponentials into attention weights. Without keys it is 0."""
    return (total > 0.0 if op.nan_to_zero else ~total.equals(0.0)).select(1.0 / total, 0.0)


def final_factor(op: composites.Attention, total: Reg, has_keys: Reg) -> Reg:
    """The `normalizer` of a total that is also 0 when the bias masks every key, where softmax gives NaN."""
    return normalizer(op, total if op.nan_to_zero else (total.equals(0.0) & has_keys).select(math.nan, total))


def without_nan(op: composites.Attention, exponential: Reg) -> Reg:
    return exponential.apply(Opcode.MAX, 0.0) if op.nan_to_zero else exponential
