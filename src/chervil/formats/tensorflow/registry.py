"""The table of operators, and what a converter is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from chervil.errors import UnsupportedError
from chervil.formats.building.converters import NodeCall, Registry
from chervil.formats.building.region import Region
from chervil.formats.tensorflow.program import TfFunction
from chervil.frozen import frozen
from chervil.ir.graph import Value


class Handle:
    """What a node may give in place of a tensor: a list, a table or a complex pair. The graph has none."""

    def captured(self, inner: Region) -> Handle:
        return self


Item: TypeAlias = Value | Handle
Converter: TypeAlias = Callable[..., Item | Sequence[Item]]


@frozen
class TfOperator:
    convert: Converter
    results: Sequence[str] = ()  # where there are several, functions refer to them by these names
    takes_handles: bool = False


OPERATORS = Registry(TfOperator)
operator = OPERATORS.register


@frozen
class TfCall(NodeCall):
    """SavedModels leave out the attributes that are at their default."""

    # Converts a function into this region or one inside it.
    inline: Callable[[TfFunction, Region, Sequence[Item]], list[Item]]

    choice_error = UnsupportedError
    # No schema checks a node beforehand, so it may even have the wrong number of operands.
    invalid_node_errors = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
