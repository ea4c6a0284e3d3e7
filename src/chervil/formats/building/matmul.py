"""Matmul with NumPy's rules, and einsum."""

import re
from collections import Counter
from collections.abc import Sequence

from chervil.errors import ModelError
from chervil.formats.building.common import reshape_axis
from chervil.formats.building.region import Region
from chervil.frozen import frozen
from chervil.ir import build, dims
from chervil.ir.dims import Dim
from chervil.ir.graph import Value
from chervil.ir.ops import expect


def matmul(a: Value, b: Value) -> Value:
    """As in NumPy: either operand may be a vector."""
    expect(a.rank and b.rank, "cannot multiply {} by {}", a.type, b.type)
    result = build.matmul(build.with_rank(a, 2), b if b.rank > 1 else build.reshape(b, (*b.shape, 1)))
    result = reshape_axis(result, result.rank - 2) if a.rank == 1 else result
    return reshape_axis(result, result.rank - 1) if b.rank == 1 else result


@frozen
class _Labelled:
    """A tensor with a label for each axis. Axes under an ellipsis have the labels ".0", ".1", ... from the right."""

    value: Value
    labels: Sequence[str]

    def arranged(self, labels: Sequence[str]) -> Value:
        """With the axes in this order, summed over the others."""
        kept = [self.labels.index(label) for label in labels]
        others = [axis for axis in range(self.value.rank) if axis not in kept]
        summed = build.transpose(build.reduce("add", self.value, others), kept + others)
        return build.reshape(summed, summed.shape[: len(kept)])


def einsum(region: Region, equation: str, operands: Sequence[Value]) -> Value:
    equation, term = equation.replace(" ", ""), r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
    left, arrow, right = equation.partition("->")
    if not all(re.fullmatch(term, part) for part in (*left.split(","), right)) or left.count(",") + 1 != len(operands):
        raise ModelError(f"{equation!r} is not an equation for {len(operands)} operands")
    labelled = [_labels(part, x.rank - len(part.replace(".", ""))) for part, x in zip(left.split(","), operands)]
    counts = Counter(label for labels in labelled for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label in counts if counts[label] == 1 and label.isalpha()))
    wanted = _labels(right, sum(not label.isalpha() for label in counts))
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(counts):
        raise ModelError(f"the result of {equation!r} repeats a label, or has one that no operand has")
    result, *rest = (_without_repeats(region, x, labels) for x, labels in zip(operands, labelled))
    while rest:
        other = rest.pop(0)
        result = _contracted(result, other, {*wanted, *(label for later in rest for label in later.labels)})
    return result.arranged(wanted)


def _labels(part: str, hidden: int) -> list[str]:
    before, ellipsis, after = part.partition("...")
    return [*before, *(f".{i}" for i in reversed(range(hidden if ellipsis else 0))), *after]


def _without_repeats(region: Region, x: Value, labels: Sequence[str]) -> _Labelled:
    expect(len(labels) == x.rank, "the equation gives {} labels to {}", len(labels), x.type)
    sizes = dict(zip(labels, x.shape))
    if len(sizes) < x.rank:
        x = region.conform(x, [sizes[label] for label in labels], "a diagonal's tensor")
        x = build.gather(x, [build.iota(sizes[label], list(sizes).index(label), len(sizes)) for label in labels])
    return _Labelled(x, list(sizes))


def _contracted(a: _Labelled, b: _Labelled, needed: set[str]) -> _Labelled:
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = ([label for label in shared if (label in needed) == kept] for kept in (True, False))
    rows, columns = ([label for label in x.labels if label in needed and label not in shared] for x in (a, b))
    left, right = a.arranged([*batch, *rows, *inner]), b.arranged([*batch, *inner, *columns])
    start, m_end, k_end = len(batch), len(batch) + len(rows), len(batch) + len(inner)
    k: list[Dim] = list(map(dims.broadcast, left.shape[m_end:], right.shape[start:k_end]))
    m, n = left.shape[start:m_end], right.shape[k_end:]
    left = build.broadcast(left, (*left.shape[:m_end], *k))
    right = build.broadcast(right, (*right.shape[:start], *k, *n))
    left = build.reshape(left, (*left.shape[:start], dims.product(m), dims.product(k)))
    right = build.reshape(right, (*right.shape[:start], dims.product(k), dims.product(n)))
    y = build.matmul(left, right) if inner else build.mul(left, right)
    return _Labelled(build.reshape(y, (*y.shape[:start], *m, *n)), [*batch, *rows, *columns])
