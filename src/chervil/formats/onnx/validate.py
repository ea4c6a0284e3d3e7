"""Checks all that the outputs depend on, before any of it is converted."""

from collections.abc import Mapping

from chervil.errors import ModelError
from chervil.formats.building import limits
from chervil.formats.building.messages import printable
from chervil.formats.building.validate import Opaque, Validator
from chervil.formats.onnx import registry
from chervil.formats.onnx.definitions import FunctionDef, FunctionKey, GraphDef, NodeDef, NodeOrder
from chervil.formats.onnx.parse import element_type

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


class OnnxValidator(Validator):
    """Finds undefined values, nesting or size past the limits, and all that is unsupported."""

    def __init__(self, functions: Mapping[FunctionKey, FunctionDef], customs: registry.Customs) -> None:
        super().__init__()
        self._functions, self._customs = functions, customs

    def check(self, model: FunctionDef, schedule: NodeOrder) -> None:
        self.finish(self._closed(model, schedule, 0))

    def _closed(self, function: FunctionDef, schedule: NodeOrder, depth: int) -> int:
        for name, reader in schedule.free.items():
            raise ModelError(f"{reader} reads {name!r}, which nothing defines")
        return self._graph(function.body, schedule, function.opsets, depth)

    def _graph(self, graph: GraphDef, schedule: NodeOrder, opsets: Mapping[str, int], depth: int) -> int:
        """The number of nodes to convert."""
        limits.check_nesting(depth, "graphs and functions")
        for name in dict.fromkeys(name for node in schedule.nodes for name in node.reads):
            if isinstance(tensor := graph.initializers.get(name), Opaque):
                self.note(tensor.what, f"initializer {name!r}")
        return sum(self._node(node, opsets, depth) for node in schedule.nodes)

    def _node(self, node: NodeDef, opsets: Mapping[str, int], depth: int) -> int:
        cost = 1 + sum(self._graph(graph, graph.schedule, opsets, depth + 1) for graph in node.subgraphs)
        domain, op, _ = node.key
        if (domain, op) in self._customs:
            return cost
        if node.key in self._functions:
            return cost + self._function(node, depth)
        if not domain and domain not in opsets:
            raise ModelError(f"{node}: the model does not say which opset it uses; it may be truncated")
        found = registry.find(op, registry.opset_for(domain, opsets), domain)
        if isinstance(found, str):
            self.note(f"operator {printable(found)}", f"node {node.name!r}")
            return cost
        for name, attribute in node.attributes.items():
            is_type = name in _TYPE_ATTRIBUTES and attribute.kind == "INT" and attribute.value
            value = element_type(attribute.value) if is_type else attribute.value
            if isinstance(value, Opaque) and attribute.kind != "UNDEFINED":
                self.note(value.what, f"node {node.name!r}")
        return cost * 2 if op in ("Loop", "Scan") else cost  # a body is converted again when its sizes change

    def _function(self, node: NodeDef, depth: int) -> int:
        function = self._functions[node.key]
        cost = self.node_count(node.key, lambda: self._closed(function, function.body.schedule, depth + 1))
        if cost is None:
            raise ModelError(f"{node}: the function calls itself")
        return cost
