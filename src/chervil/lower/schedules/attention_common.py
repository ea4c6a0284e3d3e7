"""The steps of attention's softmax that CPU and GPU schedules share: masks, NaN and empty rows."""

from chervil.ir import composites
from chervil.ir.kernel import Opcode
from chervil.lower.codegen.builder import Reg


def biased(op: composites.Attention, score: Reg, bias: Reg) -> Reg:
    return bias.equals(0.0).select(score, bias) if op.masks else score + bias


def normalizer(op: composites.Attention, total: Reg) -> Reg:
    """The factor that turns exponentials into attention weights. Without keys it is 0."""
    return (total > 0.0 if op.nan_to_zero else ~total.equals(0.0)).select(1.0 / total, 0.0)


def without_nan(op: composites.Attention, exponential: Reg) -> Reg:
    return exponential.apply(Opcode.MAX, 0.0) if op.nan_to_zero else exponential
