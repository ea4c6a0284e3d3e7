"""How attention's powers become weights, NaN and masked rows included."""

from chervil.ir import composites
from chervil.lower.codegen.builder import Reg


def biased(op: composites.Attention, score: Reg, bias: Reg) -> Reg:
    return bias.equals(0.0).select(score, bias) if op.masks else score + bias


def share(op: composites.Attention, total: Reg) -> Reg:
    """What turns powers into weights. Without keys it is 0."""
    return (total > 0.0 if op.nan_to_zero else ~total.equals(0.0)).select(1.0 / total, 0.0)


def kept(op: composites.Attention, power: Reg) -> Reg:
    return power.apply("max", 0.0) if op.nan_to_zero else power
