"""The table of operators, and what a converter is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from typing import Any, TypeAlias

from chervil.errors import ModelError, UnsupportedError
from chervil.forking import cached_property
from chervil.formats.building.converters import NodeCall, Registry
from chervil.formats.building.region import Region
from chervil.formats.building.validate import Opaque
from chervil.formats.onnx.definitions import Attribute, GraphDef
from chervil.formats.onnx.schemas import ML, NEWEST_ML_OPSET, NEWEST_OPSET, Schema, newest_installed_opset, schema_of
from chervil.frozen import frozen
from chervil.ir.graph import TypeMismatch, Value

Converter: TypeAlias = Callable[..., Value | Sequence[Value]]
# A user's operator, by domain and type. It takes the operands and the values of the attributes.
Customs: TypeAlias = Mapping[
    tuple[str, str], Callable[[Region, Sequence[Value | None], Mapping[str, Any]], list[Value]]
]


@frozen
class OnnxOperator:
    """A converter for every version of an operator. The note goes into docs/reference/operators.md.

    A `widened` converter gets 16-bit floats as float32, and its float results are cast to the first operand's type.
    From one such converter to the next, values are not rounded.
    """

    convert: Converter | None  # None expands the function body that the standard gives
    widened: bool = False
    note: str = ""


OPERATORS = Registry(OnnxOperator)
operator = OPERATORS.register
ML_OPERATORS = Registry(OnnxOperator)
ml_operator = ML_OPERATORS.register
# Converters that upgrade a node of an operator's early versions, each with the version `before` which it applies.
UPGRADES: Registry[tuple[int, Converter]] = Registry(lambda convert, before: (before, convert))


@frozen(eq=False)
class Version:
    """An operator as one opset defines it."""

    operator: OnnxOperator
    schema: Schema

    @cached_property
    def kinds(self) -> Mapping[str, str]:
        return {name: kind for name, (kind, *_) in self.schema.attributes.items()}

    @cached_property
    def defaults(self) -> Mapping[str, Attribute]:
        given = ((name, *row) for name, row in self.schema.attributes.items() if len(row) > 1)
        return {name: Attribute(kind, tuple(x) if isinstance(x, list) else x) for name, kind, x in given}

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
            if not formal.endswith("?"):
                raise ModelError(f"its input {formal.rstrip('@')} is missing")

    def check_holders(self, is_holder: Sequence[bool]) -> None:
        """Sequences and optionals look like scalars in the IR, so only the schema can refuse them."""
        for position in (position for position, found in enumerate(is_holder) if found):
            formal = self.schema.inputs[min(position, len(self.schema.inputs) - 1)]
            if "@" not in formal:
                raise TypeMismatch(f"its input {formal.rstrip('?')} must be a tensor")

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
    """An operator, or a description of what is unsupported. The opset is from `opset_for`."""
    if domain == ML:
        import_module("chervil.formats.onnx.ml")  # few models need it
        if op not in ML_OPERATORS or not (opset <= NEWEST_ML_OPSET and (schema := schema_of(op, opset, ML))):
            return f"{ML}.{op} of opset {opset} (opsets 1 to {NEWEST_ML_OPSET} work)"
        return Version(ML_OPERATORS[op], schema)
    if domain:
        return EXTENSIONS.get((domain, op), f"{domain}.{op}")
    if ("", op) in EXTENSIONS and 0 < opset <= NEWEST_OPSET and not schema_of(op, opset):
        return EXTENSIONS["", op]
    if op not in OPERATORS:
        return op
    # A later opset serves for the operators that it leaves as they are, which only a later `onnx` can tell.
    if opset < 1 or (opset > NEWEST_OPSET and opset > newest_installed_opset()):
        return f"{op} of opset {opset} (the newest known is {NEWEST_OPSET})"
    if (schema := schema_of(op, opset)) is None:
        return f"{op}, which opset {opset} does not have"
    if schema.since_version > NEWEST_OPSET:
        return f"{op} of version {schema.since_version} (opsets 1 to {NEWEST_OPSET} work)"
    if op in UPGRADES and schema.since_version < UPGRADES[op][0]:
        return Version(replace(OPERATORS[op], convert=UPGRADES[op][1]), schema)
    return Version(OPERATORS[op], schema)


def opset_for(domain: str, opsets: Mapping[str, int]) -> int:
    """Only the standard's two domains have versions that matter. ONNX Runtime lets a model leave out the second's."""
    return opsets.get(ML, NEWEST_ML_OPSET) if domain == ML else opsets.get("", 0)


def values_of(attributes: Mapping[str, Attribute]) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in attributes.items()}


@frozen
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
