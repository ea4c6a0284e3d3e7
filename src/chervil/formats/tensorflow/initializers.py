"""Gives variables and tables their contents, by following the nodes that TensorFlow runs when it loads a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from chervil.errors import ModelError
from chervil.formats.building import limits
from chervil.formats.building.validate import Opaque
from chervil.formats.tensorflow.program import CALLS, TfFunction, TfNode, TfPort, TfVariable
from chervil.ir.dtypes import OBJECT, Array

VARIABLES = ("VarHandleOp", "Variable", "VariableV2")
TABLES = ("HashTableV2", "MutableHashTableV2")

_ASSIGNMENTS = ("Assign", "AssignVariableOp")
_IMPORTS = ("InitializeTableV2", "LookupTableImportV2")
_TEXT_IMPORTS = ("InitializeTableFromTextFileV2",)
_WHOLE_LINE, _LINE_NUMBER = -2, -1


@dataclass
class _Invocation:
    """One call of a function."""

    function: TfFunction
    arguments: Mapping[TfPort, tuple[_Invocation, TfPort | None]] = field(default_factory=dict)

    def source(self, port: TfPort | None) -> tuple[_Invocation, TfNode, int]:
        """The node behind a port, and the number of its output."""
        frame = self
        while port:
            if port in frame.arguments:
                frame, port = frame.arguments[port]
            elif (node := frame.function.nodes[port.node]).op in ("Identity", "ReadVariableOp"):
                port = node.inputs[0]
            else:
                return frame, node, port.number
        raise LookupError("an input is missing")

    def executed(self, depth: int = limits.MAX_NESTING) -> Iterator[tuple[_Invocation, TfNode]]:
        for node in self.function.executed():
            yield self, node
            for inner in node.functions if node.op in CALLS and depth else ():
                arguments = {parameter: (self, x) for parameter, x in zip(inner.parameters, node.inputs)}
                yield from _Invocation(inner, arguments).executed(depth - 1)


@dataclass
class Initializer:
    """`restore` gives a tensor of the checkpoint by its key, and `asset` the file whose name a node holds."""

    restore: Callable[[str], Array | Opaque] | None = None
    asset: Callable[[TfNode], memoryview | None] = lambda node: None
    _contents: dict[object, dict[str, Any]] = field(default_factory=dict)
    _variables: dict[object, TfVariable] = field(default_factory=dict)

    def run(self, function: TfFunction) -> None:
        for frame, node in _Invocation(function).executed():
            if node.op in _ASSIGNMENTS + _IMPORTS + _TEXT_IMPORTS:
                try:
                    target = frame.source(node.inputs[0])[1]
                    self._contents[identity_of(target)] = self._written(frame, node, target)
                except (LookupError, ValueError, TypeError) as error:
                    raise ModelError(f"{node}: it cannot initialise its variable or table ({error})") from None

    def bind(self, nodes: Iterable[TfNode]) -> None:
        """A variable becomes a constant, and a table gets the attributes "keys" and "values"."""
        for node in nodes:
            if node.op in TABLES:
                node.attributes = self._contents.get(identity_of(node), {"keys": Opaque("a table that nothing fills")})
            elif node.op in VARIABLES:
                variable = self._variable(node)
                handle = {"variable": variable} if node.op == "VarHandleOp" else {}
                node.op, node.attributes = variable.initial.op, variable.initial.attributes | handle

    def _variable(self, node: TfNode) -> TfVariable:
        if (identity := identity_of(node)) not in self._variables:
            contents = self._contents.get(identity, {"value": Opaque("a variable that nothing gives a value")})
            initial = TfNode(node.name, "Const" if "value" in contents else CALLS[0], attributes=contents)
            name, shape = node.attributes.get("shared_name") or node.name, node.attributes.get("shape")
            self._variables[identity] = TfVariable(name, node.attributes.get("dtype", OBJECT), shape, initial)
        return self._variables[identity]

    def _written(self, frame: _Invocation, node: TfNode, target: TfNode) -> dict[str, Any]:
        if node.op in _ASSIGNMENTS:
            value = self._array(frame, node.inputs[1])
            formula = _formula(*frame.source(node.inputs[1])) if isinstance(value, Opaque) else None
            return {"f": formula} if formula else {"value": value}
        if node.op in _IMPORTS:
            return {"keys": self._array(frame, node.inputs[1]), "values": self._array(frame, node.inputs[2])}
        if (data := self.asset(frame.source(node.inputs[1])[1])) is None:
            return {"keys": Opaque("a table that is filled from a file outside the model")}
        return _table_in(bytes(data).decode(errors="surrogateescape"), node.attributes, target.attributes)

    def _array(self, frame: _Invocation, port: TfPort | None) -> Any:
        frame, node, number = frame.source(port)
        if node.op == "Const":
            return node.attributes["value"]
        if node.op == "RestoreV2" and self.restore:
            return self.restore(self._array(frame, node.inputs[1])[number])
        if node.op == "Cast" and isinstance(array := self._array(frame, node.inputs[0]), np.ndarray):
            return array.astype(node.attributes["DstT"])
        return Opaque(f"a variable or a table that {node.op} initialises")


def _formula(frame: _Invocation, node: TfNode, number: int) -> TfFunction | None:
    """A function for an initial value that is computed from constants alone, as when it is dequantised."""
    function = TfFunction(frame.function.nodes, frame.function.parameters, [TfPort(node.name, number)])
    for inner in function.schedule:
        is_open = inner.functions or any(x in function.parameters for x in inner.inputs)
        if is_open or inner.op.startswith(("Random", "Restore", "Placeholder", *VARIABLES, *TABLES)):
            return None
    return TfFunction(function.nodes, [], function.results) if node.op != "Const" else None


def identity_of(node: TfNode) -> object:
    """Nodes with the same shared name stand for one resource."""
    shared = node.attributes.get("shared_name")
    return (node.op, node.attributes.get("container") or "", shared) if shared else node


def _table_in(text: str, options: Mapping[str, Any], table: Mapping[str, Any]) -> dict[str, Array]:
    size = options.get("vocab_size", -1)
    lines = text.replace("\r", "").removesuffix("\n").split("\n")[: None if size < 0 else size]

    def column(index: int, dtype: Any) -> Array:
        if index == _LINE_NUMBER:
            return np.asarray(np.arange(len(lines)) + options.get("offset", 0), dtype)
        cells = lines if index == _WHOLE_LINE else [line.split(options.get("delimiter", "\t"))[index] for line in lines]
        return np.array(cells, object) if dtype == OBJECT else np.array(cells).astype(dtype)

    return {f"{part}s": column(options[f"{part}_index"], table[f"{part}_dtype"]) for part in ("key", "value")}
