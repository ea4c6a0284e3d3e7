"""A module as plain data. A tuple is its members side by side, so a token, which holds nothing, is no value at all."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from chervil.frozen import frozen
from chervil.ir.dtypes import OBJECT, DType


@frozen(eq=False)
class SsaValue:
    """An SSA value. A dynamic size or rank is None. A type that Chervil lacks is spelled out in `foreign`."""

    dtype: DType = OBJECT
    shape: tuple[int | None, ...] | None = ()
    foreign: str = ""


@frozen(eq=False)
class HloOperation:
    """`op` has no prefix for StableHLO's own operators. A custom call's is its target, as in "@Sharding"."""

    op: str
    place: str
    operands: Sequence[SsaValue]
    results: Sequence[SsaValue]
    attributes: Mapping[str, Any]
    regions: Sequence[HloBlock] = ()

    def __str__(self) -> str:
        return f"{self.op} at {self.place}"


@frozen(eq=False)
class HloBlock:
    arguments: Sequence[SsaValue]
    operations: Sequence[HloOperation]
    results: Sequence[SsaValue]

    def producer(self, name: SsaValue) -> HloOperation | None:
        return next((operation for operation in self.operations if name in operation.results), None)

    def walk(self) -> Iterator[HloOperation]:
        for operation in self.operations:
            yield operation
            for region in operation.regions:
                yield from region.walk()


@frozen
class HloPort:
    """What a function says of an argument or a result. `constant` names one of JAX's sizes, or its platform."""

    name: str = ""
    constant: str = ""


@frozen(eq=False)
class HloFunction:
    body: HloBlock
    arguments: Sequence[HloPort]
    results: Sequence[HloPort]
    is_public: bool
