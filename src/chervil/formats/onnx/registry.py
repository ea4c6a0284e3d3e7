"""The table of operators, and what a converter is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import onnx

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building.converters import NodeCall, Registry
from chervil.formats.building.region import Region
from chervil.formats.building.validate import Opaque
from chervil.formats.onnx.definitions import Attribute, GraphDef
from chervil.formats.onnx.parse import ProtoParser
from chervil.ir.graph import TypeMismatch, Value

NEWEST_OPSET = 29

Converter: TypeAlias = Callable[..., Value | Sequence[Value]]
# A user's operator, by domain and type. It takes the operands and the values of the attributes.
Customs: TypeAlias = Mapping[
    tuple[str, str], Callable[[Region, Sequence[Value | None], Mapping[str, Any]], list[Value]]
]
_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


@dataclass(frozen=True)
class OnnxOperator:
    """A converter for every version of an operator. The note goes into docs/operators.md.

    A `widened` converter gets 16-bit floats as float32, and its float results are cast to the first operand's type.
    From one such converter to the next, values are not rounded.
    """

    convert: Converter | None  # None expands the function body that the standard gives
    widened: bool = False
    note: str = ""


OPERATORS = Registry(OnnxOperator)
operator = OPERATORS.register
# Converters that upgrade a node of an operator's early versions, each with the version `before` which it applies.
UPGRADES: Registry[tuple[int, Converter]] = Registry(lambda convert, before: (before, convert))


@dataclass(frozen=True, eq=False)
class Version:
    """An operator as one opset defines it."""

    operator: OnnxOperator
    schema: onnx.defs.OpSchema

    @cached_property
    def kinds(self) -> Mapping[str, str]:
        attributes: Mapping[str, Any] = self.schema.attributes
        return {name: attribute.type.name for name, attribute in attributes.items()}

    @cached_property
    def defaults(self) -> Mapping[str, Attribute]:
        protos = {name: attribute.default_value for name, attribute in self.schema.attributes.items()}
        return {name: ProtoParser().attribute(proto) for name, proto in protos.items() if proto.type}

    def check_ports(self, operands: Sequence[Value | None], results: int) -> None:
        schema = self.schema
        for what, count, low, high in (
            ("inputs", len(operands), schema.min_input, schema.max_input),
            ("outputs", results, schema.min_output, schema.max_output),
        ):
            if not low <= count <= high:
                bound = f"at least {low}" if count < low else f"at most {high}"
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
            if isinstance(attribute.value, Opaque):
                raise UnsupportedError(f"{attribute.value.what} is not supported")
        given.pop("consumed_inputs", None)  # until opset 6, a hint for running in place
        return {**self.defaults, **given}


# Operators from outside the standard, by domain and name.
EXTENSIONS: dict[tuple[str, str], Version] = {}


@lru_cache(maxsize=2048)
def find(op: str, opset: int, domain: str = "") -> Version | str:
    """An operator, or a description of what is unsupported. The opset is that of the default domain."""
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


def values_of(attributes: Mapping[str, Attribute]) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in attributes.items()}


@dataclass(frozen=True)
class OnnxCall(NodeCall):
    """The attributes include the schema's defaults."""

    version: int
    outputs: Sequence[str]
    # Converts a subgraph, which sees the names around this node, into this region or one directly inside it.
    inline: Callable[[GraphDef, Region, Sequence[Value]], list[Value]]

    def ints(self, name: str, operand: Value | None) -> Sequence[int] | None:
        """A list that was an attribute in early versions of the operator, and is an operand in later ones."""
        return self.get(name) if operand is None else self.region.ints(operand, name)

    def wants(self, position: int) -> bool:
        return any(self.outputs[position : position + 1])
