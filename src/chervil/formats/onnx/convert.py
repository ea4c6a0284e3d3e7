"""Walks the nodes of graphs and functions, and calls their converters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.dispatch import Operands, dispatch
from chervil.formats.building.messages import blaming
from chervil.formats.building.region import Region
from chervil.formats.building.unranked import elements_of
from chervil.formats.building.validate import Opaque
from chervil.formats.onnx import registry
from chervil.formats.onnx.definitions import Attribute, FunctionDef, FunctionKey, GraphDef, NodeDef
from chervil.ir import build, dtypes
from chervil.ir.graph import TypeMismatch, Value, originating

# These only pass their operands through, so they take unranked ones.
_PASS_THROUGH = {("", "If"), ("", "Loop"), ("", "Identity")}


@dataclass
class OnnxScope:
    """The names of one graph. A subgraph also sees those of its parent; a function does not."""

    graph: GraphDef
    region: Region
    functions: Mapping[FunctionKey, FunctionDef]
    opsets: Mapping[str, int]
    values: dict[str, Value | None]
    parent: OnnxScope | None = None
    arguments: Mapping[str, Attribute] = field(default_factory=dict)  # the attributes of the calling node
    caller: str = ""
    is_standard: bool = False  # inside a function body from the standard, whose nodes the user never saw
    customs: registry.Customs = field(default_factory=dict)

    def run(self, nodes: Sequence[NodeDef], outputs: Sequence[str]) -> list[Value]:
        self.region.count_nodes(len(nodes))
        for node in nodes:
            origin = self.caller if self.is_standard else f"{self.caller}/{node.name}" if self.caller else node.name
            with nullcontext() if self.is_standard else blaming(node), originating(origin):
                results = self._convert(node, origin)
                for result in results:
                    limits.check_shape(elements_of(result).shape)
                if any(node.outputs[len(results) :]):
                    raise ModelError(f"it lists {len(node.outputs)} outputs, but gives {len(results)}")
            self.values.update(zip(node.outputs, results))
        found = [self.region.stored(value) for value in map(self.lookup, outputs) if value]
        if len(found) < len(outputs):
            raise ModelError(f"one of the outputs {list(outputs)} has no value")
        return found

    def lookup(self, name: str) -> Value | None:
        if not name or name in self.values:
            return self.values[name] if name else None
        if name in self.graph.initializers:
            if isinstance(tensor := self.graph.initializers[name], Opaque):
                raise UnsupportedError(f"initializer {name!r}: {tensor.what} is not supported")
            value: Value | None = self.region.tensor(tensor)
        elif self.parent is None:
            raise ModelError(f"nothing defines {name!r}")
        elif value := self.parent.lookup(name):
            value = self.region.reach(value, self.parent.region)
        self.values[name] = value
        return value

    def _convert(self, node: NodeDef, origin: str) -> Sequence[Value]:
        operands = list(map(self.lookup, node.inputs))
        while operands and operands[-1] is None:
            operands.pop()
        resolved = {name: self.arguments.get(a.reference) if a.reference else a for name, a in node.attributes.items()}
        attributes = {name: attribute for name, attribute in resolved.items() if attribute}
        if custom := self.customs.get(node.key[:2]):
            values = registry.values_of(attributes)
            return dispatch(self.region, operands, lambda region, own: custom(region, own, values))
        if node.key in self.functions:
            return self._call(self.functions[node.key], self.region, operands, attributes, origin, is_standard=False)
        version = registry.find(node.key[1], registry.opset_for(node.key[0], self.opsets), node.key[0])
        if isinstance(version, str):
            raise UnsupportedError(f"operator {version} is not supported")
        operands += [None] * (min(len(node.inputs), version.schema.min_input) - len(operands))  # as in Loop(n, "")
        version.check_ports(operands, len(node.outputs))
        version.check_holders([x in self.region.sources.contents for x in operands])
        attributes = version.checked_attributes(attributes)
        convert = partial(self._standard, node, origin, version, attributes)
        if node.key[:2] in _PASS_THROUGH:
            return convert(self.region, operands)
        return dispatch(self.region, operands, convert)

    def _standard(
        self,
        node: NodeDef,
        origin: str,
        version: registry.Version,
        attributes: Mapping[str, Attribute],
        region: Region,
        operands: Operands,
    ) -> Sequence[Value]:
        if version.operator.convert is None:
            from chervil.formats.onnx.bodies import standard_body  # it imports onnx

            body = standard_body(self.opsets[""], node, operands, attributes)
            if not body.body.nodes:
                region.fixed([size for x in operands if x for size in x.shape], "the sizes of its inputs")
                raise TypeMismatch("the standard does not define it for these inputs and attributes")
            return self._call(body, region, operands, attributes, origin, is_standard=True)
        values = registry.values_of(attributes)
        call = registry.OnnxCall(node.key[1], values, region, version.schema.since_version, node.outputs, self._inline)
        first = operands[0] if version.operator.widened else None
        is_cast = not self.is_standard and call.op in ("Cast", "CastLike")
        results = call.apply(version.operator.convert, operands, widened=first is not None, is_cast=is_cast)
        with build.implicit_casts():
            return [build.cast(x, first.dtype) if first and dtypes.is_float(x.dtype) else x for x in results]

    def _inline(self, graph: GraphDef, region: Region, inputs: Sequence[Value]) -> list[Value]:
        names = [name for i, name in enumerate(graph.inputs) if i < len(inputs) or name not in graph.initializers]
        if len(names) != len(inputs):
            raise ModelError(f"its subgraph has {len(names)} inputs, but is given {len(inputs)}")
        scope = replace(self, graph=graph, region=region, values=dict(zip(names, inputs)), parent=self)
        return scope.run(graph.schedule.nodes, graph.outputs)

    def _call(
        self,
        function: FunctionDef,
        region: Region,
        operands: Sequence[Value | None],
        attributes: Mapping[str, Attribute],
        origin: str,
        is_standard: bool,
    ) -> list[Value]:
        body, arguments = function.body, {**function.defaults, **attributes}
        if len(operands) > len(body.inputs):
            raise ModelError(f"the function has {len(body.inputs)} inputs, but is given {len(operands)}")
        values = dict.fromkeys(body.inputs) | dict(zip(body.inputs, operands))
        functions = {} if is_standard else self.functions
        scope = OnnxScope(body, region, functions, function.opsets, values, None, arguments, origin, is_standard)
        scope.customs = {} if is_standard else self.customs
        defined = list(takewhile(body.producers.__contains__, body.outputs))  # the standard leaves out unwanted ones
        return scope.run(body.schedule.nodes, defined)
