"""How ONNX Runtime's own operators, which have no schema in the standard, are declared and built from standard ones."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import NoneType
from typing import Any, get_args

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.building.converters import AnyConverter
from chervil.formats.onnx import registry
from chervil.formats.onnx.definitions import Attribute
from chervil.formats.onnx.registry import OnnxCall, OnnxOperator, Version
from chervil.formats.onnx.schemas import Schema
from chervil.ir.graph import Value

_MAX_OPTIONAL = 16  # a schema cannot say that the members of a list of inputs may be left out
_MAX_VARIADIC = 2**31 - 1
# An attribute without a default is declared by its kind.
INT, FLOAT, STRING, INTS, FLOATS, STRINGS = int, float, str, list[int], list[float], list[str]
_KINDS = {INT: "INT", FLOAT: "FLOAT", STRING: "STRING", INTS: "INTS", FLOATS: "FLOATS", STRINGS: "STRINGS"}


class _Extension(Version):
    """These operators gain inputs and attributes with no new version, so an unknown one is not the model's fault."""

    def check_ports(self, operands: Sequence[Value | None], results: int) -> None:
        for position, x in enumerate(operands):
            if x and position >= self.schema.max_input:
                raise UnsupportedError(f"its input number {position} (counting from 0) is not supported")
        super().check_ports(operands, results)

    def checked_attributes(self, given: Mapping[str, Attribute]) -> dict[str, Attribute]:
        for name in given:
            if name not in self.kinds and not name.startswith("_"):
                raise UnsupportedError(f"attribute {name!r} is not supported")
        return super().checked_attributes(given)


def contrib(
    *names: str, domain: str = "com.microsoft", outputs: int = 1, widened: bool = False, note: str = "", **declared: Any
) -> Callable[[AnyConverter], AnyConverter]:
    """Register a converter. Its parameters are the operator's inputs; an attribute has a default, or only a kind."""

    def register(convert: AnyConverter) -> AnyConverter:
        inputs, needed, most = [], 0, 0
        for x in list(inspect.signature(convert).parameters.values())[1:]:
            is_many, is_optional = x.kind == x.VAR_POSITIONAL, NoneType in get_args(x.annotation)
            inputs += [x.name + "?" * is_optional] * (_MAX_OPTIONAL if is_many and is_optional else 1)
            needed = needed if is_optional else len(inputs)
            most = _MAX_VARIADIC if is_many and not is_optional else len(inputs)
        schema = Schema(1, needed, most, 1, outputs, inputs, {name: _attribute(x) for name, x in declared.items()})
        for name in names:
            registry.EXTENSIONS[domain, name] = _Extension(OnnxOperator(convert, widened, note), schema)
        return convert

    return register


def _attribute(declared: Any) -> tuple[Any, ...]:
    if isinstance(declared, list | tuple):
        rows = list(map(_attribute, declared))
        return f"{rows[0][0]}S", [default for _, default in rows]
    if type(declared) not in _KINDS:
        return (_KINDS[declared],)
    return _KINDS[type(declared)], float(np.float32(declared)) if isinstance(declared, float) else declared


def refuse(**features: object) -> None:
    """Each keyword names something that is not implemented, and says whether the node uses it."""
    for name, is_used in features.items():
        if is_used:
            raise UnsupportedError(f"its {name} is not supported")


def standard_results(
    call: OnnxCall, op: str, *operands: Value | None, opset: int = 23, **attributes: Any
) -> list[Value]:
    """A standard operator with these attributes, and those of the call that have the same names."""
    version = registry.find(op, opset)
    assert isinstance(version, Version) and version.operator.convert
    inherited = {name: value for name, value in call.attributes.items() if name in version.kinds}
    assert attributes.keys() <= version.kinds.keys()
    call = replace(call, op=op, version=opset, attributes=registry.values_of(version.defaults) | inherited | attributes)
    found = version.operator.convert(call, *operands)
    return [found] if isinstance(found, Value) else list(found)


def standard(call: OnnxCall, op: str, *operands: Value | None, opset: int = 23, **attributes: Any) -> Value:
    return standard_results(replace(call, outputs=["y"]), op, *operands, opset=opset, **attributes)[0]
