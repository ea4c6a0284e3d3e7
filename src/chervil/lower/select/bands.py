"""The operator that runs several layers under one tile loop."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from chervil.frozen import frozen
from chervil.ir.dims import Dim, Symbol
from chervil.ir.graph import Graph, Op, TensorType


@frozen(eq=False)
class ForBands(Op):
    """Runs `body` for each of `count` bands of rows, whose number is `counter`. It fills the result in place.

    `sizes` gives the body's symbols their values, in order. The body's inputs, and then its output, are contiguous
    parts of the operands and of the result. `starts` says at which element each begins, or is None for the whole.
    """

    body: Graph
    result: TensorType
    counter: Symbol
    count: Dim
    sizes: tuple[tuple[Symbol, Dim], ...]
    starts: tuple[Dim | None, ...]
    is_effect: ClassVar[bool] = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (self.result,)

    @property
    def regions(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_regions(self, regions: Sequence[Graph]) -> Op:
        return replace(self, body=regions[0])
