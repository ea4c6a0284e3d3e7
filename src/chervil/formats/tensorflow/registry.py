"""The table of operators, and what a converter is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building.common import axis_of
from chervil.formats.building.region import Region
from chervil.formats.tensorflow.program import Function
from chervil.ir import build
from chervil.ir.graph import Value


class Handle:
    """What a node may give in place of a tensor: a list, a table or a complex pair. The graph has none."""

    def captured(self, inner: Region) -> Handle:
        return self


Item: TypeAlias = Value | Handle
# Takes a Call, then the operands, with None for one that is left out.
Converter: TypeAlias = Callable[..., Item | Sequence[Item]]
_C = TypeVar("_C", bound=Converter)


@dataclass(frozen=True)
class Operator:
    convert: Converter
    results: Sequence[str]
    takes_handles: bool


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, results: str = "", takes_handles: bool = False) -> Callable[[_C], _C]:
    """Register a converter. Where there are several `results`, functions refer to them by these names."""

    def register(convert: _C) -> _C:
        OPERATORS.update(dict.fromkeys(names, Operator(convert, results.split(), takes_handles)))
        return convert

    return register


@dataclass(frozen=True)
class Call:
    """One node, as its converter sees it. Indexing gives an attribute; SavedModels leave out those at their default."""

    op: str
    attributes: Mapping[str, Any]
    region: Region
    # Converts a function into this region or one inside it.
    inline: Callable[[Function, Region, Sequence[Item]], list[Item]]

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise ModelError(f"attribute {name!r} is missing")
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def choice(self, name: str, options: Collection[Any], default: Any = None) -> Any:
        value = self[name] if default is None else self.get(name, default)
        if value not in options:
            raise UnsupportedError(f"attribute {name!r} is {value!r}; supported are {', '.join(map(str, options))}")
        return value

    def number(self, operand: Value, what: str) -> int:
        return self.region.ints(build.reshape(operand, ()), what)[0]

    def axis(self, operand: Value, rank: int) -> int:
        return axis_of(self.number(operand, "the axis"), rank)
