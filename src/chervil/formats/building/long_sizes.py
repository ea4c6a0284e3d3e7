"""Keeps the sizes of tensors short, so that compile time is linear whatever a model's shape arithmetic.

Each crop or pad by a computed amount may mention the size before it several times, and so double its length.
A size that has grown long gets a symbol, which the plan computes once.
"""

from chervil.formats.building.region import Region
from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim
from chervil.ir.graph import Value

_MAX_CALL_WEIGHT = 40
_FAN_IN = 16  # of a concatenation whose parts have lengths of their own


def with_short_sizes(region: Region, x: Value) -> Value:
    if all(map(_is_short, x.shape)):
        return x
    if isinstance(x.op, ops.Concat) and len(parts := x.node.inputs) > _FAN_IN:
        # Or each part's offset would be a long sum.
        groups = (build.concat(parts[start : start + _FAN_IN], x.op.axis) for start in range(0, len(parts), _FAN_IN))
        return with_short_sizes(region, build.concat([_renamed(region, y, x.op.axis) for y in groups], x.op.axis))
    return _renamed(region, x, None)


def _is_short(size: Dim) -> bool:
    """Stricter than `dims.is_short`, which leaves room for the arithmetic of the next few nodes."""
    atoms = (atom for monomial in dims.terms_of(size) for atom in monomial)
    return isinstance(size, int) or (dims.is_short(size) and all(atom.weight <= _MAX_CALL_WEIGHT for atom in atoms))


def _renamed(region: Region, x: Value, axis: int | None) -> Value:
    """By a slice and not a reshape, which would divide by the new sizes."""

    def short(position: int, size: Dim) -> Dim:
        stays = _is_short(size) and (position != axis or dims.weight_of(size) < 2)
        return size if stays else region.named(size)

    shape = tuple(short(*pair) for pair in enumerate(x.shape))
    return build.apply(ops.Slice((0,) * x.rank, (1,) * x.rank, shape), x)
