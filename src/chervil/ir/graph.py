"""The typed graph: an immutable DAG of nodes, held by its outputs and its effects."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Generic, Literal, TypeVar
from weakref import ref

from chervil.errors import ModelError
from chervil.forking import cached_property
from chervil.frozen import frozen
from chervil.ir import dims
from chervil.ir.dims import Dim, Shape, Symbol
from chervil.ir.dtypes import DType, name_of
from chervil.ir.interning import nothing

# An output whose rank depends on data has trailing axes of size 1. Its rank is the first size of the output so named.
RANK_SUFFIX = "\0rank"

_T = TypeVar("_T")


class TypeMismatch(ModelError):
    """Operands do not fit an operator. Front ends add the name of the source node."""


@frozen
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{name_of(self.dtype)}[{', '.join(map(str, self.shape))}]"


@frozen
class Check:
    """A relation between two sizes that a run needs. "broadcasts_to" holds when left is 1 or right.

    An `assumed` relation is one that the graph was built on but the model does not need: when it fails, the model
    is compiled again for the exact sizes. One with a `site` speculates on data: the model is compiled again for the
    value of `left`, and nothing that follows it may run or be checked before it. One with an `error` guards a case
    that could not be built: it raises the error of that class, for which `what` is the whole message.
    """

    left: Dim
    relation: Literal["equals", "at_most", "broadcasts_to"]
    right: Dim
    what: str = field(default="sizes", compare=False)
    origin: tuple[str, ...] = field(default=(), compare=False)
    assumed: bool = False
    site: str = ""
    error: Literal["", "input", "unsupported"] = ""

    def decided(self) -> bool | None:
        """True or False when the answer is the same for all sizes, else None."""
        if self.relation == "at_most":
            if dims.at_most(self.left, self.right):
                return True
            return False if dims.at_most(self.right + 1, self.left) else None
        allowed = (self.right, 1) if self.relation == "broadcasts_to" else (self.right,)
        if self.left in allowed:
            return True
        return False if all(isinstance(self.left - size, int) for size in allowed) else None

    def __str__(self) -> str:
        if self.error:
            return self.what
        left, right = (isinstance(size, dims.Expr) and size.is_internal for size in (self.left, self.right))
        first = "a size from data" if left else self.left
        second = ("another" if left else "a size from data") if right else self.right
        verb = {"equals": "equal", "at_most": "be at most", "broadcasts_to": "be 1 or"}[self.relation]
        return f"{self.what}: {first} must {verb} {second}"


class CheckFailed(Exception):
    """A run's sizes broke a check. The runtime explains it to the user, or recompiles if it was only assumed."""

    def __init__(self, check: Check, left: int, right: int) -> None:
        super().__init__(str(check) if check.error else f"{check}, but they are {left} and {right}")
        self.check, self.left, self.right = check, left, right


class Op:
    """An operator with its attributes. Subclasses are frozen dataclasses, so equal operators compare equal."""

    # An effect runs in the order of `Graph.effects`, whether or not its results are read.
    is_effect: ClassVar[bool] = False
    # The attributes that a shared kernel may take as arguments: sizes, where 0 and 1 are special, and other numbers.
    shape_fields: ClassVar[tuple[str, ...]] = ()
    number_fields: ClassVar[tuple[str, ...]] = ()

    def infer(self, *inputs: TensorType) -> TensorType | tuple[TensorType, ...]:
        """The result types. Raises TypeMismatch on a wrong rank, element type or attribute."""
        raise NotImplementedError

    def checks(self, *inputs: TensorType) -> Iterable[Check]:
        """The relations between sizes under which this operator stays inside its operands."""
        return ()

    @property
    def regions(self) -> tuple[Graph, ...]:
        return ()

    def with_regions(self, regions: Sequence[Graph]) -> Op:
        return self

    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The symbols that get their value when this operator runs."""
        return ()

    @property
    def label(self) -> str:
        return type(self).__name__.lower()


_origin: ContextVar[tuple[str, ...]] = ContextVar("origin", default=())


class setting(Generic[_T]):
    """Gives a context variable a value for the length of a `with` block, at a third of a generator's cost."""

    def __init__(self, variable: ContextVar[_T], value: _T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *exception: object) -> None:
        self._variable.reset(self._token)


def originating(*names: str) -> setting[tuple[str, ...]]:
    """Mark the nodes made inside as coming from these nodes of the source model."""
    return setting(_origin, tuple(dict.fromkeys(names)) if len(names) > 1 else names)


def current_origin() -> tuple[str, ...]:
    return _origin.get()


def origin_of(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple({name: None for node in nodes for name in node.origin})


def describe_origin(origin: Sequence[str]) -> str:
    if not origin:
        return "the model"
    return ("node " if len(origin) == 1 else "nodes ") + ", ".join(map(repr, origin[:4]))


class Node:
    """One application of an operator. It keeps the checks that could not be decided when it was made."""

    __slots__ = ("_values", "checks", "inputs", "op", "origin", "types")

    def __init__(self, op: Op, inputs: Iterable[Value], origin: tuple[str, ...] | None = None) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.origin = _origin.get() if origin is None else origin
        operands = [value.type for value in self.inputs]
        results = op.infer(*operands)
        self.types = results if isinstance(results, tuple) else (results,)
        checks = list(op.checks(*operands))
        for result in () if op.is_effect else self.types:
            for size in result.shape:
                if dims.bounds(size)[0] < 0 and not any(size in operand.shape for operand in operands):
                    checks.append(Check(0, "at_most", size, "the size of a result"))
        self.checks = tuple(self._undecided(checks)) if checks else ()
        self._values: dict[int, ref[Value]] = {}

    def on(self, inputs: tuple[Value, ...]) -> Node:
        """Its operator on other operands. If their types are the same, nothing is inferred again."""
        if [x.type for x in inputs] != [x.type for x in self.inputs]:
            return Node(self.op, inputs, self.origin)
        return _inferred(self.op, inputs, self.origin, self.types, self.checks)

    def __reduce__(self) -> tuple[Any, ...]:
        return _inferred, (self.op, self.inputs, self.origin, self.types, self.checks)

    def _undecided(self, checks: Iterable[Check]) -> Iterator[Check]:
        for check in checks:
            verdict = check.decided()
            if verdict is None or (check.assumed and not verdict):
                yield replace(check, origin=check.origin or self.origin)
            elif not verdict:
                raise TypeMismatch(str(check))

    @property
    def outputs(self) -> tuple[Value, ...]:
        return (self.result(0),) if len(self.types) == 1 else tuple(map(self.result, range(len(self.types))))

    def result(self, index: int) -> Value:
        """The same object for as long as anything holds it, so that values are compared by identity."""
        values = self._values
        while (value := values.get(index, nothing)()) is None:
            made = Value(self, index)
            values.setdefault(index, ref(made, partial(values.pop, index)))  # of two threads, the first wins
        return value

    @property
    def output(self) -> Value:
        return self.result(0)

    @property
    def speculates(self) -> bool:
        """Whether it, or a node in its regions, checks a speculation."""
        inner = (node for region in self.op.regions for node in region.effects)
        return any(check.site for check in self.checks) or any(node.speculates for node in inner)

    def __repr__(self) -> str:
        return f"<{self.op.label} -> {', '.join(map(str, self.types))}>"


def _inferred(
    op: Op, inputs: tuple[Value, ...], origin: tuple[str, ...], types: tuple[TensorType, ...], checks: tuple[Check, ...]
) -> Node:
    node = object.__new__(Node)
    node.op, node.inputs, node.origin, node.types, node.checks = op, inputs, origin, types, checks
    node._values = {}
    return node


class Value:
    """One result of a node, which holds it only weakly, so that dropped weights are freed without the collector."""

    __slots__ = ("__weakref__", "dtype", "index", "node", "op", "rank", "shape", "type")

    def __init__(self, node: Node, index: int) -> None:
        """Only `Node.result` calls this."""
        self.node, self.index, self.op = node, index, node.op
        self.type: TensorType = node.types[index]
        self.dtype, self.shape, self.rank = self.type.dtype, self.type.shape, len(self.type.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Node.result, (self.node, self.index)

    def __repr__(self) -> str:
        return f"<{self.op.label}: {self.type}>"


@dataclass(frozen=True, eq=False)
class Graph:
    """A model, or a region of one.

    `inputs` are results of `Input` nodes. A region reads outer tensors only through its inputs, but sees outer
    symbols. `effects` are listed in the order in which they were made, so that a symbol is bound before its use.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    output_names: tuple[str, ...] = ()
    effects: tuple[Node, ...] = ()

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every live node, each after those that it reads. Nodes inside regions are not listed."""
        roots = [*(value.node for value in self.inputs), *self.effects, *(value.node for value in self.outputs)]
        return tuple(sorted_nodes(roots))

    @cached_property
    def users(self) -> Mapping[Value, Sequence[Node]]:
        """The distinct nodes that read each value. Being a graph output does not count."""
        users: dict[Value, list[Node]] = {value: [] for node in self.nodes for value in node.outputs}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                users[value].append(node)
        return users

    @property
    def has_regions(self) -> bool:
        return any(node.op.regions for node in self.effects)

    def all_nodes(self) -> Iterator[Node]:
        """With those inside regions."""
        for node in self.nodes:
            yield node
            for region in node.op.regions:
                yield from region.all_nodes()

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes>"


def sorted_nodes(roots: Iterable[Node], skip: Container[Node] = ()) -> Iterator[Node]:
    """The roots and all that they read, depth first, without recursion. It stops at nodes in `skip`."""
    seen: set[Node] = set()
    for root in roots:
        stack = [] if root in seen or root in skip else [(root, iter(root.inputs))]
        seen.add(root)
        while stack:
            node, operands = stack[-1]
            for operand in operands:
                if (source := operand.node) not in seen and source not in skip:
                    seen.add(source)
                    stack.append((source, iter(source.inputs)))
                    break
            else:
                stack.pop()
                yield node
