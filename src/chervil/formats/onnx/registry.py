"""The table of operators, and what a converter is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, TypeAlias, TypeVar

import onnx

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building.region import Region
from chervil.formats.onnx.definitions import Attribute, Foreign, GraphDef
from chervil.formats.onnx.parse import Parser
from chervil.ir.graph import TypeMismatch, Value

NEWEST_OPSET = 29

# Takes a Call, then the operands, with None for one that is left out.
Converter: TypeAlias = Callable[..., Value | Sequence[Value]]
# A user's operator, by domain and type. It takes the operands and the values of the attributes.
Customs: TypeAlias = Mapping[
    tuple[str, str], Callable[[Region, Sequence[Value | None], Mapping[str, Any]], list[Value]]
]
_C = TypeVar("_C", bound=Converter)
_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


@dataclass(frozen=True)
class Operator:
    convert: Converter | None  # None expands the function body that the standard gives
    widened: bool = False
    note: str = ""


OPERATORS: dict[str, Operator] = {}
# For the early versions of an operator: the first version that is not early, and a converter that upgrades the node.
UPGRADES: dict[str, tuple[int, Converter]] = {}


def operator(*names: str, widened: bool = False, note: str = "") -> Callable[[_C], _C]:
    """Register a converter for every version of these operators. The note goes into docs/operators.md.

    A `widened` converter gets 16-bit floats as float32, and its float results are cast to the first operand's type.
    From one such converter to the next, values are not rounded.
    """

    def register(convert: _C) -> _C:
        OPERATORS.update(dict.fromkeys(names, Operator(convert, widened, note)))
        return convert

    return register


@dataclass(frozen=True, eq=False)
class Version:
    """An operator as one opset defines it."""

    operator: Operator
    schema: onnx.defs.OpSchema

    @cached_property
    def kinds(self) -> Mapping[str, str]:
        attributes: Mapping[str, Any] = self.schema.attributes
        return {name: attribute.type.name for name, attribute in attributes.items()}

    @cached_property
    def defaults(self) -> Mapping[str, Attribute]:
        protos = {name: attribute.default_value for name, attribute in self.schema.attributes.items()}
        return {name: Parser().attribute(proto) for name, proto in protos.items() if proto.type}

    def check_ports(self, operands: Sequence[Value | None], results: int) -> None:
        schema = self.schema
        for what, count, least, most in (
            ("inputs", len(operands), schema.min_input, schema.max_input),
            ("outputs", results, schema.min_output, schema.max_output),
        ):
            if not least <= count <= most:
                bound = f"at least {least}" if count < least else f"at most {most}"
                raise ModelError(f"the number of {what} is {count}, but must be {bound}")
        for position in (position for position, x in enumerate(operands) if x is None):
            formal = schema.inputs[min(position, len(schema.inputs) - 1)]
            if formal.option != _OPTIONAL:
                raise ModelError(f"its input {formal.name} is missing")

    def check_holders(self, is_holder: Sequence[bool]) -> None:
        """Sequences and optionals look like scalars in the IR, so only the schema can refuse them."""
        for position in (position for position, found in enumerate(is_holder) if found):
            formal = self.schema.inputs[min(position, len(self.schema.inputs) - 1)]
            if all(name.startswith("tensor") for name in formal.types):
                raise TypeMismatch(f"its input {formal.name} must be a tensor")

    def checked_attributes(self, given: Mapping[str, Attribute]) -> dict[str, Attribute]:
        """With the defaults. Names that start with an underscore are exporters' notes."""
        given = {name: attribute for name, attribute in given.items() if not name.startswith("_")}
        for name, attribute in given.items():
            if name not in self.kinds:
                raise ModelError(f"version {self.schema.since_version} of the operator has no attribute {name!r}")
            if attribute.kind != self.kinds[name]:
                raise ModelError(f"attribute {name!r} must be {self.kinds[name]}, not {attribute.kind}")
            if isinstance(attribute.value, Foreign):
                raise UnsupportedError(f"{attribute.value.what} is not supported")
        given.pop("consumed_inputs", None)  # until opset 6, a hint for running in place
        return {**self.defaults, **given}


# Operators from outside the standard, by domain and name.
EXTENSIONS: dict[tuple[str, str], Version] = {}


@lru_cache(maxsize=2048)
def find(op: str, opset: int, domain: str = "") -> Version | str:
    """An operator, or words for what is lacking. The opset is that of the default domain."""
    if domain:
        return EXTENSIONS.get((domain, op), f"{domain}.{op}")
    if ("", op) in EXTENSIONS and 0 < opset <= NEWEST_OPSET and not onnx.defs.has(op, opset, ""):
        return EXTENSIONS["", op]
    newest = onnx.defs.onnx_opset_version()
    if op not in OPERATORS:
        return op
    if not 0 < opset <= newest:
        return f"{op} of opset {opset} (the newest known is {min(newest, NEWEST_OPSET)})"
    if not onnx.defs.has(op, opset, ""):
        return f"{op}, which opset {opset} does not have"
    schema = onnx.defs.get_schema(op, opset, "")
    if schema.since_version > NEWEST_OPSET:
        return f"{op} of version {schema.since_version} (opsets 1 to {NEWEST_OPSET} work)"
    if op in UPGRADES and schema.since_version < UPGRADES[op][0]:
        return Version(replace(OPERATORS[op], convert=UPGRADES[op][1]), schema)
    return Version(OPERATORS[op], schema)


@dataclass(frozen=True)
class Call:
    """One node, as its converter sees it. Indexing gives an attribute, or its default."""

    op: str
    version: int
    attributes: Mapping[str, Attribute]
    outputs: Sequence[str]
    region: Region
    # Converts a subgraph, which sees the names around this node, into this region or one directly inside it.
    inline: Callable[[GraphDef, Region, Sequence[Value]], list[Value]]

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise ModelError(f"attribute {name!r} is missing")
        return self.attributes[name].value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.attributes else default

    def choice(self, name: str, options: Collection[Any], default: Any = None) -> Any:
        value = self[name] if default is None else self.get(name, default)
        if value not in options:
            raise ModelError(f"attribute {name!r} is {value!r}, but must be one of {', '.join(map(str, options))}")
        return value

    def positive(self, name: str) -> int:
        if self[name] < 1:
            raise ModelError(f"attribute {name!r} is {self[name]}, but must be positive")
        return int(self[name])

    def ints(self, name: str, operand: Value | None) -> Sequence[int] | None:
        """A list that was an attribute in early versions of the operator, and is an operand in later ones."""
        return self.get(name) if operand is None else self.region.ints(operand, name)

    def wants(self, position: int) -> bool:
        return any(self.outputs[position : position + 1])
