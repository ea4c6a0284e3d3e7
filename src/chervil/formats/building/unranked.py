"""Tensors whose rank depends on data. The IR has none, so each is a tensor of the highest rank, and a rank."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn, TypeAlias

from chervil.errors import UnsupportedError
from chervil.ir import build
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT32
from chervil.ir.graph import Value

# The shape for each possible rank. None stands for the size of that axis in the padded tensor.
Shapes: TypeAlias = Mapping[int, tuple[Dim | None, ...]]


class Unranked(Value):
    """`padded` has the tensor's elements and sizes, and then axes of size 1.

    It passes between nodes like any value, but has no type, so no operator can take it by mistake.
    """

    __slots__ = ("actual_rank", "padded", "shapes")

    def __init__(self, padded: Value, actual_rank: Dim, shapes: Shapes) -> None:
        self.node, self.index, self.op, self.dtype = padded.node, padded.index, padded.op, padded.dtype
        self.padded, self.actual_rank, self.shapes = padded, actual_rank, shapes

    def __getattr__(self, name: str) -> NoReturn:
        if name not in ("type", "shape", "rank"):
            raise AttributeError(name)
        raise UnsupportedError(f"a tensor whose rank depends on data ({self.ranks}) is not supported here")

    @property
    def ranks(self) -> str:
        return " or ".join(map(str, sorted(self.shapes)))

    def with_rank(self, rank: int) -> Value:
        """The tensor, in a place where this is known to be its rank."""
        sizes = zip(self.shapes[rank], self.padded.shape)
        return build.reshape(self.padded, [own if known is None else known for known, own in sizes])

    def __repr__(self) -> str:
        return f"<{self.op.label}: rank {self.ranks}>"


def shapes_of(x: Value) -> Shapes:
    return x.shapes if isinstance(x, Unranked) else {x.rank: x.shape}


def joined_shapes(alternatives: Iterable[Shapes]) -> Shapes:
    """What holds for each of the alternatives."""
    joined: dict[int, tuple[Dim | None, ...]] = {}
    for shapes in alternatives:
        for rank, shape in shapes.items():
            joined[rank] = tuple(a if a == b else None for a, b in zip(shape, joined.get(rank, shape)))
    return joined


def elements_of(x: Value) -> Value:
    """For a consumer that ignores the rank."""
    return x.padded if isinstance(x, Unranked) else x


def rank_of(x: Value) -> Dim:
    return x.actual_rank if isinstance(x, Unranked) else x.rank


def packed(x: Value, rank: int) -> Sequence[Value]:
    """`x` padded to this rank, and an empty tensor whose first size is its rank. Both can leave a region."""
    shape = (elements_of(x).shape + (1,) * rank)[:rank]
    return build.reshape(elements_of(x), shape), build.broadcast(build.constant(0, INT32), [rank_of(x), 0])
