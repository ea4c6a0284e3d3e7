"""The base of every front end's operator converters: their registry, and the node that each is given.

A converter takes a `NodeCall` and then the node's operands, with None for an optional one that is left out. A front end
subclasses `NodeCall`, registers its converters in a `Registry`, and calls `NodeCall.apply` for each node.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, ClassVar, TypeVar

import numpy as np

from chervil.errors import ChervilError, ModelError
from chervil.formats.building.common import axis_of, widen
from chervil.formats.building.long_sizes import with_short_sizes
from chervil.formats.building.region import Region
from chervil.formats.building.unranked import elements_of
from chervil.frozen import frozen
from chervil.ir import build
from chervil.ir.graph import TypeMismatch, Value

AnyConverter = TypeVar("AnyConverter", bound=Callable[..., Any])
_Entry = TypeVar("_Entry")


class Registry(dict[str, _Entry]):
    """A format's converters by operator name. `entry` makes what is stored from a converter and its options."""

    def __init__(self, entry: Callable[..., _Entry]) -> None:
        self._entry = entry

    def add(self, convert: Callable[..., Any] | None, *names: str, **options: Any) -> None:
        self.update(dict.fromkeys(names, self._entry(convert, **options)))

    def register(self, *names: str, **options: Any) -> Callable[[AnyConverter], AnyConverter]:
        """`add` as a decorator."""

        def decorate(convert: AnyConverter) -> AnyConverter:
            self.add(convert, *names, **options)
            return convert

        return decorate


def import_converters(package: str) -> None:
    """Import every module of a package, so that its converters are registered."""
    for module in iter_modules(import_module(package).__path__):
        import_module(f"{package}.{module.name}")


@frozen
class NodeCall:
    """One node, as its converter sees it. Indexing gives an attribute."""

    op: str
    attributes: Mapping[str, Any]
    region: Region

    missing_error: ClassVar[type[ChervilError]] = ModelError
    choice_error: ClassVar[type[ChervilError]] = ModelError
    # Converters do not check every rank and length that they rely on, so these exceptions mean an invalid node.
    invalid_node_errors: ClassVar[tuple[type[Exception], ...]] = (ArithmeticError, IndexError, ValueError)

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise self.missing_error(f"attribute {name!r} is missing")
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def choice(self, name: str, options: Collection[Any], default: Any = None) -> Any:
        value = self[name] if default is None else self.get(name, default)
        if value not in options:
            listed = ", ".join(map(str, options))
            raise self.choice_error(f"attribute {name!r} is {value!r}, but must be one of {listed}")
        return value

    def positive(self, name: str) -> int:
        if self[name] < 1:
            raise ModelError(f"attribute {name!r} is {self[name]}, but must be positive")
        return int(self[name])

    def number(self, operand: Value, what: str) -> int:
        """An integer operand whose value the converter needs."""
        return self.region.ints(build.reshape(operand, ()), what)[0]

    def axis(self, operand: Value, rank: int) -> int:
        return axis_of(self.number(operand, "the axis"), rank)

    def apply(
        self, convert: Callable[..., Any], operands: Sequence[Any], widened: bool = False, is_cast: bool = False
    ) -> list[Any]:
        """The converter's results. If `widened`, it gets the operands in their compute types.

        Its casts to 16-bit floats are marked as implicit, unless the node itself `is_cast`.
        """
        try:
            with np.errstate(all="ignore"), build.implicit_casts(not is_cast):
                found = convert(self, *(widen(x) if widened and x else x for x in operands))
        except self.invalid_node_errors as error:
            types = ", ".join(str(elements_of(x).type) for x in operands if isinstance(x, Value))
            raise TypeMismatch(f"its attributes do not fit its inputs {types} ({error})") from error
        results = found if isinstance(found, Iterable) else [found]
        return [with_short_sizes(self.region, x) if type(x) is Value else x for x in results]


def optional(operands: Sequence[Value | None], count: int) -> list[Value | None]:
    """The first `count` operands, with None for those that the node leaves out at the end."""
    return [*operands, *[None] * count][:count]


def required(operands: Sequence[Value | None], positions: Iterable[int]) -> list[Value]:
    found = []
    for position in positions:
        if position >= len(operands) or not (operand := operands[position]):
            raise ModelError(f"its input {position} is missing")
        found.append(operand)
    return found
