"""Operations are Python functions. Their parameters have NNEF's names, and their annotations say what they take."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from chervil.errors import ModelError
from chervil.formats.building import limits
from chervil.formats.building.converters import AnyConverter, NodeCall, Registry
from chervil.formats.building.region import Region
from chervil.frozen import frozen
from chervil.ir import build, dtypes
from chervil.ir.dims import Dim, Expr
from chervil.ir.dtypes import DType
from chervil.ir.graph import Value

Ints: TypeAlias = Sequence[int]
Sizes: TypeAlias = Sequence[Dim]
Pads: TypeAlias = Sequence[tuple[int, int]]
Tuples: TypeAlias = Sequence[tuple[Any, ...]]

DTYPES: Mapping[str, DType] = {"scalar": dtypes.FLOAT32, "integer": dtypes.INT64, "logical": dtypes.BOOL}


@frozen
class NnefCall(NodeCall):
    """What an operation gets as its parameter `call`, if it has one. The attributes are the named arguments."""

    generic: str | None
    is_tract: bool  # whether tract wrote the model
    # Expands the fragment of a name in a region, given a function from a parameter's name to its value.
    inline: Callable[[Region, str, Callable[[str], Any]], dict[str, Any]]


def dtype_of(generic: str | None) -> DType:
    if (name := generic or "scalar") not in DTYPES:
        raise ModelError(f"there are no tensors of {name}")
    return DTYPES[name]


class Sliding(NamedTuple):
    """A parameter `sliding` of this type stands for these four, which every operation with a window has."""

    border: str = "constant"
    padding: Pads = ()
    stride: Ints = ()
    dilation: Ints = ()


PLAIN = Sliding()


class NnefOperation:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._declared = function, inspect.signature(function).parameters
        self.parameters: dict[str, inspect.Parameter] = {}
        for name, x in self._declared.items():
            self.parameters |= inspect.signature(Sliding).parameters if name == "sliding" else {name: x}

    def __call__(self, call: NnefCall, positional: Sequence[Any]) -> Any:
        own = {name.removesuffix("_"): x for name, x in self.parameters.items() if name != "call"}
        required = [name for name, x in own.items() if x.default is x.empty]
        arguments: dict[str, Any] = {"call": call} if "call" in self.parameters else {}
        for name, given in bound(list(own), required, positional, call.attributes).items():
            try:
                arguments[own[name].name] = _CONVERSIONS[own[name].annotation](call.region, given)
            except _WrongType as wrong:
                raise ModelError(f"{name!r} must be {wrong}, not {describe(given)}") from None
        if "sliding" in self._declared:
            arguments["sliding"] = Sliding(*map(arguments.pop, Sliding._fields, PLAIN))
        return self._function(**arguments)


OPERATIONS = Registry(NnefOperation)


def operation(function: AnyConverter) -> AnyConverter:
    """Registers a function under its own name, less an underscore at the end."""
    OPERATIONS.add(function, function.__name__.removesuffix("_"))
    return function


def bound(
    names: Sequence[str], required: Sequence[str], positional: Sequence[Any], named: Mapping[str, Any]
) -> dict[str, Any]:
    if len(positional) > len(names):
        raise ModelError(f"it takes at most {len(names)} arguments, not {len(positional)}")
    arguments = dict(zip(names, positional))
    for name in named:
        if name not in names or name in arguments:
            raise ModelError(f"{name!r} is {'given twice' if name in arguments else 'not one of its parameters'}")
    arguments |= named
    if missing := [name for name in required if name not in arguments]:
        raise ModelError(f"the argument {missing[0]!r} is missing")
    return arguments


def describe(given: Any) -> str:
    return f"a tensor {given.type}" if isinstance(given, Value) else repr(given)[:60]


def tensor(given: Any) -> Value:
    """A tensor as it is, and a number or nested arrays of numbers as a constant."""
    if isinstance(given, Value):
        return given
    items = np.array(given, object)
    kinds = {type(item) for item in items.flat}
    if kinds <= {bool} or (
        kinds <= {int, float} and all(type(x) is float or -(2**63) <= x < 2**63 for x in items.flat)
    ):
        dtype = DTYPES["logical" if bool in kinds else "integer" if kinds == {int} else "scalar"]
        with np.errstate(over="ignore"):
            return build.constant(items.astype(dtype))
    if kinds - {int} and all(isinstance(item, int | Expr) for item in items.flat):
        return build.sizes(list(items.flat), items.shape)
    raise ModelError(f"expected a tensor, but got {describe(given)}")


class _WrongType(Exception):
    """Says what an argument should have been."""


def _plain(wanted: str, *kinds: type) -> Callable[[Region, Any], Any]:
    def convert(region: Region, given: Any) -> Any:
        if type(given) not in kinds:
            raise _WrongType(wanted)
        return given

    return convert


def _size(region: Region, given: Any) -> Dim:
    if isinstance(given, Value) and dtypes.is_integer(given.dtype):
        return region.size(given, "a size", signed=True)
    if isinstance(given, bool) or not isinstance(given, int | Expr):
        raise _WrongType("an integer")
    return given


def _integer(region: Region, given: Any) -> int:
    return region.fixed([_size(region, given)], "an attribute")[0]


def _array(convert: Callable[[Region, Any], Any], wanted: str) -> Callable[[Region, Any], list[Any]]:
    def convert_all(region: Region, given: Any) -> list[Any]:
        if isinstance(given, Value) and convert is _size:
            given = region.sizes(given, "a shape", signed=True)
        try:
            if isinstance(given, list | tuple):
                return [convert(region, item) for item in given]
        except _WrongType:
            pass
        raise _WrongType(f"an array of {wanted}")

    return convert_all


def _pair(region: Region, given: Any) -> tuple[int, int]:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise _WrongType("a pair")
    return _integer(region, given[0]), _integer(region, given[1])


def _checked_tensor(region: Region, given: Any) -> Value:
    limits.check_shape((x := tensor(given)).shape)
    return x


_CONVERSIONS: Mapping[Any, Callable[[Region, Any], Any]] = {
    Value: _checked_tensor,
    Value | None: _checked_tensor,
    Sequence[Value]: _array(_checked_tensor, "tensors"),
    Any: lambda region, given: given,
    Tuples: _array(_plain("a tuple", tuple), "tuples"),
    Dim: _size,
    int: _integer,
    float: _plain("a number", float, int),
    bool: _plain("true or false", bool),
    str: _plain("a string", str),
    Sizes: _array(_size, "integers"),
    Ints: _array(_integer, "integers"),
    Pads: _array(_pair, "pairs of integers"),
}
