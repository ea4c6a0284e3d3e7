"""A TensorFlow program as plain data. GraphDefs, SavedModels and TFLite files are all parsed to this."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from chervil.errors import ModelError
from chervil.forking import cached_property
from chervil.formats.building.messages import printable
from chervil.formats.building.validate import Opaque
from chervil.frozen import frozen
from chervil.ir.dtypes import Array, DType

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")


class TfPort(NamedTuple):
    """One output of a node, or a parameter of a function."""

    node: str
    number: int = 0


@frozen
class ComplexType(Opaque):
    """A complex element type, or a constant of one. Only some operators take it."""

    part: DType
    array: Array | None = field(default=None, compare=False)

    @classmethod
    def named(cls, name: str) -> ComplexType:
        return cls(f"the element type {name}", np.finfo(name).dtype)


@dataclass(eq=False)
class TfVariable:
    """The nodes that give a handle of it hold it as their attribute "variable"."""

    name: str
    dtype: DType | Opaque
    shape: Sequence[int] | None  # -1 for a size that may change
    initial: TfNode  # it has no inputs
    is_streaming: bool = True


@dataclass(eq=False)
class TfNode:
    name: str
    op: str
    inputs: Sequence[TfPort | None] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    controls: Sequence[str] = ()  # the nodes that TensorFlow runs first, though it reads nothing of them

    @property
    def functions(self) -> list[TfFunction]:
        listed = (x for value in self.attributes.values() for x in (value if isinstance(value, list) else [value]))
        return [x for x in listed if isinstance(x, TfFunction)]

    @property
    def is_complex(self) -> bool:
        return any(isinstance(value, ComplexType) for value in self.attributes.values())

    def __str__(self) -> str:
        return f"node {self.name!r} ({printable(self.op)})"


@dataclass(eq=False)
class TfFunction:
    """The part of `nodes` that lies between the parameters and the results. Functions may share their `nodes`."""

    nodes: Mapping[str, TfNode]
    parameters: Sequence[TfPort]
    results: Sequence[TfPort]
    controls: Sequence[str] = ()

    @cached_property
    def schedule(self) -> list[TfNode]:
        """The nodes that the results are computed from, each after those that it reads."""
        given = set(self.parameters)
        return list(in_order(self.nodes, (x.node for x in self.results if x not in given), given, False))

    def executed(self) -> Iterator[TfNode]:
        """The schedule, and the nodes that run only for their side effects."""
        given = set(self.parameters)
        roots = [*(x.node for x in self.results if x not in given), *self.controls]
        return in_order(self.nodes, roots, given, True)

    def parameter_behind(self, port: TfPort) -> int | None:
        """The number of the parameter that reaches this port unchanged."""
        while port not in self.parameters:
            node, position = self.nodes[port.node], None
            if node.op in ("Identity", "IdentityN"):
                position = port.number
            elif node.op in CALLS + LOOPS and isinstance(
                inner := node.attributes.get("f" if node.op in CALLS else "body"), TfFunction
            ):
                position = inner.passed_through.get(port.number)
            if position is None or position >= len(node.inputs) or (node.op in LOOPS and position != port.number):
                return None
            if (source := node.inputs[position]) is None:
                return None
            port = source
        return self.parameters.index(port)

    @cached_property
    def passed_through(self) -> Mapping[int, int]:
        """From the number of each result that is just a parameter, to the number of that parameter."""
        found = enumerate(map(self.parameter_behind, self.results))
        return {result: parameter for result, parameter in found if parameter is not None}


def in_order(
    nodes: Mapping[str, TfNode], roots: Iterable[str], given: Container[TfPort], with_controls: bool
) -> Iterator[TfNode]:
    """The roots and all that they need, up to the ports that are given. Each comes after what it needs."""

    def needs(node: TfNode) -> Iterator[str]:
        yield from (x.node for x in node.inputs if x and x not in given)
        yield from (x for x in node.controls if with_controls and TfPort(x) not in given)

    is_done: dict[str, bool] = {}
    stack: list[tuple[TfNode | None, Iterator[str]]] = [(None, iter(roots))]
    while stack:
        reader, pending = stack[-1]
        if (name := next((x for x in pending if not is_done.get(x)), None)) is None:
            stack.pop()
            if reader:
                is_done[reader.name] = True
                yield reader
        elif name in is_done:
            raise ModelError(f"{reader} depends on its own result")
        elif name not in nodes:
            raise ModelError(f"{reader or 'an output'} reads {name!r}, which nothing defines")
        else:
            is_done[name] = False
            stack.append((nodes[name], needs(nodes[name])))
