"""A model's graphs and nodes as plain data, and the order in which the nodes run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any, TypeAlias

from chervil.errors import ModelError
from chervil.forking import cached_property
from chervil.formats.building.messages import printable
from chervil.formats.building.validate import Opaque
from chervil.frozen import frozen
from chervil.ir.dtypes import Array

FunctionKey: TypeAlias = tuple[str, str, str]  # domain, name, overload


@frozen
class Attribute:
    kind: str  # a name in AttributeProto.AttributeType
    value: Any
    reference: str = ""  # in a function, the caller's attribute that gives the value


@frozen(eq=False)
class NodeDef:
    name: str
    key: FunctionKey
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Attribute]

    @property
    def subgraphs(self) -> list[GraphDef]:
        return [attribute.value for attribute in self.attributes.values() if isinstance(attribute.value, GraphDef)]

    @property
    def reads(self) -> list[str]:
        return [*filter(None, self.inputs), *(name for graph in self.subgraphs for name in graph.schedule.free)]

    def __str__(self) -> str:
        return f"node {self.name!r} ({printable(self.key[1])})"


@frozen
class NodeOrder:
    """The nodes that some outputs reach, each after those that it reads, and a reader of each name from outside."""

    nodes: Sequence[NodeDef]
    free: Mapping[str, NodeDef | str]


@frozen(eq=False)
class GraphDef:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[NodeDef, ...]
    initializers: Mapping[str, Array | Opaque] = field(default_factory=dict)

    @cached_property
    def producers(self) -> Mapping[str, NodeDef | None]:
        """Every name that the graph defines; None for inputs and initializers."""
        producers: dict[str, NodeDef | None] = dict.fromkeys((*self.inputs, *self.initializers))
        for node in self.nodes:
            for name in filter(None, node.outputs):
                if name in producers:
                    raise ModelError(f"{node}: {name!r} is defined twice")
                producers[name] = node
        return producers

    @cached_property
    def schedule(self) -> NodeOrder:
        return self.schedule_for(self.outputs)

    def schedule_for(self, outputs: Sequence[str]) -> NodeOrder:
        finished: dict[NodeDef, None] = {}
        started: set[NodeDef] = set()
        free: dict[str, NodeDef | str] = {}
        stack: list[tuple[NodeDef | str, Iterator[str]]] = [("the list of outputs", iter(outputs))]
        while stack:
            reader, names = stack[-1]
            if (name := next(names, None)) is None:
                stack.pop()
                if isinstance(reader, NodeDef):
                    finished[reader] = None
            elif name not in self.producers:
                free.setdefault(name, reader)
            elif (node := self.producers[name]) and node not in finished:
                if node in started:
                    raise ModelError(f"{node}: its result {name!r} depends on itself, in a cycle")
                started.add(node)
                stack.append((node, iter(node.reads)))
        # The file's own order, when it is valid, is the one in which people read the model.
        listed = {node: position for position, node in enumerate(self.nodes) if node in finished}
        sources = ((node, self.producers.get(name)) for node in listed for name in node.reads)
        is_sorted = all(source is None or listed[source] < listed[node] for node, source in sources)
        return NodeOrder(list(listed if is_sorted else finished), free)


@frozen(eq=False)
class FunctionDef:
    """A function, or the model itself."""

    body: GraphDef
    opsets: Mapping[str, int]
    defaults: Mapping[str, Attribute] = field(default_factory=dict)
