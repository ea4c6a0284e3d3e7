"""Walks a graph for a writer, whose rules lower each operator to simpler ones and finally to the format's own."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import field
from functools import reduce
from itertools import groupby
from typing import Any, Self

from chervil.errors import UnsupportedError
from chervil.formats.writing import expansions
from chervil.formats.writing.functions import array_of
from chervil.formats.writing.refusals import Refusals
from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Call, Dim, Symbol
from chervil.ir.dtypes import DType
from chervil.ir.graph import Check, Graph, Node, Op, TensorType, Value, originating

_MAX_USUAL_SIZE = 1 << 28
_MAX_SHARED_BYTES = 256


@frozen
class Body:
    """A region of a native operator. `fill` gives its results, and may read any value of the scopes around it."""

    parameters: Sequence[Value]
    fill: Callable[[Any], Sequence[Value]]


@frozen(eq=False)
class Native(Op):
    """An operator of the format."""

    name: str
    results: tuple[TensorType, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    bodies: Mapping[str, Body] = field(default_factory=dict)
    is_pure: bool = True  # two that are alike give the same results

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.results


def native(name: str, result: TensorType, /, *operands: Value, **attributes: Any) -> Value:
    return build.apply(Native(name, (result,), attributes), *operands)


def typed(x: Value, dtype: DType) -> TensorType:
    return TensorType(dtype, x.shape)


def shaped(x: Value, shape: Iterable[Dim]) -> TensorType:
    return TensorType(x.dtype, tuple(shape))


class Scope:
    """A graph or a region that is being written. A node is written when its result is needed, so a rule may look
    through its operands, and the nodes that it absorbs are never written.
    """

    def __init__(self, parent: Self | None = None) -> None:
        self.refusals: Refusals = parent.refusals if parent else Refusals()
        self.names: ChainMap[Node, Sequence[str]] = parent.names.new_child() if parent else ChainMap()
        self.emitted: ChainMap[Hashable, Sequence[str]] = parent.emitted.new_child() if parent else ChainMap()
        self.sizes: ChainMap[Dim, Value] = parent.sizes.new_child() if parent else ChainMap()
        self.derived: dict[Hashable, Any] = {}  # what rules work out once, such as a weight in another form
        self.graph = Graph((), ())  # the one that is inlined here

    def translate(self, node: Node) -> Value | Sequence[Value]:
        """What stands for a node's results. An UnsupportedError names what the format lacks."""
        raise NotImplementedError

    def emit(self, node: Node, operands: Sequence[str]) -> Sequence[str]:
        """Write a `Native` or a `Constant`, and return the names of its results."""
        raise NotImplementedError

    def size_of(self, x: Value, axis: int) -> Value:
        """As int64[1]."""
        raise NotImplementedError

    def emit_assertion(self, holds: Value, message: str) -> None:
        """Assert that this bool[1] is true in a run."""
        raise NotImplementedError

    def declare(self, parameter: Value, name: str) -> None:
        self.names[parameter.node] = [name]

    def bind(self, values: Sequence[Value], free: Sequence[Symbol] | None = None) -> None:
        """Symbols that are sizes of these values get their values: those in `free`, or else all."""
        for x in reversed(values):
            for axis, size in enumerate(x.shape):
                if isinstance(size, Symbol) and (free is None or size in free):
                    self.sizes[size] = self.size_of(x, axis)

    def assign(self, symbol: Symbol, number: Value) -> None:
        self.write_all([number])
        self.sizes[symbol] = build.reshape(number, (1,))

    def inline(self, graph: Graph, operands: Sequence[Value]) -> Sequence[Value]:
        """Write a graph's effects, and return its outputs. Only one graph may be inlined in a scope."""
        self.graph = graph
        for parameter, operand in zip(graph.inputs, operands, strict=True):
            self.declare(parameter, self.name(operand))
        for effect in graph.effects:
            self.write(effect)
        return graph.outputs

    def is_read_once(self, x: Value) -> bool:
        """Whether a rule can absorb a value of the inlined graph without having it computed twice."""
        return len(self.graph.users.get(x, ())) == 1 and x not in self.graph.outputs

    def name(self, x: Value) -> str:
        return self.write(x.node)[x.index]

    def write_all(self, values: Iterable[Value]) -> None:
        """Write them here, and not in the first region that needs them."""
        for x in values:
            self.write(x.node)

    def write(self, root: Node) -> Sequence[str]:
        stack, lowered = [root], dict[Node, Sequence[Value]]()
        while stack:
            if (node := stack[-1]) in self.names:
                stack.pop()
                continue
            is_final = isinstance(node.op, Native | ops.Constant)
            if not is_final and node not in lowered:
                lowered[node] = self._lowered(node)
            needed = node.inputs if is_final else lowered[node]
            if waiting := [x.node for x in reversed(needed) if x.node not in self.names]:
                stack += waiting
            else:
                names = [self.names[x.node][x.index] for x in needed]
                self.names[node] = self._emitted(node, names) if is_final else names
        return self.names[root]

    def _emitted(self, node: Node, operands: Sequence[str]) -> Sequence[str]:
        key: Hashable = node
        if isinstance(node.op, Native) and node.op.is_pure and not node.op.bodies:
            key = node.op.name, node.types, repr(node.op.attributes), *operands
        elif isinstance(node.op, ops.Constant) and node.op.array.nbytes <= _MAX_SHARED_BYTES:
            key = node.types, node.op.array.tobytes()
        if key not in self.emitted:
            is_refused = isinstance(node.op, Native) and not node.op.name
            self.emitted[key] = [""] * len(node.types) if is_refused else self.emit(node, operands)
        return self.emitted[key]

    def _lowered(self, node: Node) -> Sequence[Value]:
        with originating(*node.origin), self.refusals.catching(node):
            found = self._common(node)
            results = [found] if isinstance(found, Value) else found
            return [build.reshape(new, old.shape) for new, old in zip(results, node.types, strict=True)]
        # The walk goes on, to find what else is lacking.
        stand_in = Node(Native("", node.types), node.inputs)
        self.sizes.update(dict.fromkeys(node.op.binds, build.constant([0])))
        return stand_in.outputs

    def _common(self, node: Node) -> Value | Sequence[Value]:
        match node.op:
            case ops.Sizes(elements, shape):
                runs = groupby(elements, lambda size: isinstance(size, int))
                parts = [[build.sizes([*run])] if is_fixed else [*map(self._size, run)] for is_fixed, run in runs]
                return build.reshape(build.concat([x for part in parts for x in part] or [build.sizes([])], 0), shape)
            case ops.Transpose() if (array := array_of(node.output)) is not None:
                return build.constant(array)
            case ops.ReadSize(symbol):
                self.assign(symbol, node.inputs[0])
                return ()
            case ops.Require(check) if check.assumed and not _usually_holds(check):
                message = check.what if check.error else f"the model was converted only for the case where {check}"
                self.emit_assertion(self._holds(check), message)
                return ()
            case ops.Require() | ops.Keep():
                return ()
            case ops.Input(name):
                raise UnsupportedError(f"the input {name!r}, which the graph does not list")
        return self.translate(node)

    def _holds(self, check: Check) -> Value:
        left, right = self._size(check.left), self._size(check.right)
        holds = build.elementwise("le" if check.relation == "at_most" else "eq", left, right)
        return build.elementwise("or", holds, build.equal(left, 1)) if check.relation == "broadcasts_to" else holds

    def _size(self, size: Dim) -> Value:
        if isinstance(size, int):
            return build.constant([size], dtypes.INT64)
        if isinstance(size, Symbol):
            if size not in self.sizes:
                raise UnsupportedError(f"the size {str(size)!r}, which is not by itself a size of any input")
            return self.sizes[size]
        if not isinstance(size, Call):
            terms: list[list[Dim]] = [[*atoms, *[k] * (k != 1 or not atoms)] for atoms, k in size.terms.items()]
            return reduce(build.add, (reduce(build.mul, map(self._size, term)) for term in terms))
        operands = list(map(self._size, size.args))
        if size.function == "broadcast":
            return reduce(lambda a, b: build.where(build.equal(a, 1), b, a), operands)
        if size.function != "floordiv":
            return reduce(lambda a, b: build.elementwise(size.function, a, b), operands)
        # A division that truncates will do, once whole divisors have made the dividend positive.
        dividend, divisor = size.args
        lift = 0 if dims.at_most(0, dividend) else -dims.from_terms(_negative_terms(dividend))
        if not (dims.at_most(int(lift != 0), divisor) and dims.at_most(0, lifted := dividend + lift * divisor)):
            return expansions.floor_quotient(*operands)
        quotient = build.div(self._size(lifted), operands[1])
        return build.sub(quotient, self._size(lift)) if lift != 0 else quotient


def _negative_terms(size: Dim) -> dims.Terms:
    return {atoms: factor for atoms, factor in dims.terms_of(size).items() if factor < 0}


def _usually_holds(check: Check) -> bool:
    """Whether only an empty or a vast input breaks it. A test for that would clutter nearly every model."""
    symbols = dims.symbols_of(check.left, check.right)
    if any(symbol.name.startswith("$") for symbol in symbols):  # from data
        return False
    usual = {symbol: Symbol(symbol.name, 1, _MAX_USUAL_SIZE) for symbol in symbols}
    left, right = (dims.substitute(size, usual) for size in (check.left, check.right))
    return bool(Check(left, check.relation, right).decided())
