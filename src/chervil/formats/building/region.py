"""A graph under construction: its effects, what it captures, and how tensors are read as sizes and constants."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

import numpy as np

from chervil.errors import ChervilError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.contents import Contents
from chervil.formats.building.unranked import Unranked
from chervil.formats.model import MAX_CASES, NeedsSizes, NeedsValues
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Dim, Symbol
from chervil.ir.dtypes import BOOL, INT64, OBJECT, Array, DType
from chervil.ir.graph import Check, Graph, Node, Op, TensorType, Value, current_origin, describe_origin, sorted_nodes
from chervil.ir.host import Host
from chervil.ir.partial import SMALL, Folder, Unknown

_T = TypeVar("_T")

# A size that is read and may be negative is clamped to this, so that sums of such sizes cannot overflow.
MAX_SIGNED_SIZE = 1 << 48


# The type of a sequence or an optional.
HOLDER: tuple[DType, tuple[Dim, ...]] = OBJECT, ()

# Integers from data that a converter needs are packed into one of this many bits, so that one run reveals them all.
_PACKED_BITS, _MAX_PACKED = 48, 9

# What a converter asks for, and how often it has asked for that.
Question: TypeAlias = tuple[str, int]


@dataclass
class Cases:
    """The case for which one node is being converted."""

    answers: Mapping[Question, int]
    asked: Counter[str] = field(default_factory=Counter)


class Fork(Exception):
    """A converter needs the value of a size that may have several. `dispatch` then calls it again for each."""

    def __init__(self, question: Question, size: Dim, cases: Mapping[int, Mapping[Dim, int]]) -> None:
        """`cases` has each value, with the sizes that it makes numbers."""
        super().__init__()
        self.question, self.size, self.cases = question, size, cases


@dataclass
class Sources:
    """What the regions of one model share: where each value comes from, and running counts."""

    inputs: set[Value] = field(default_factory=set)
    symbols: set[Symbol] = field(default_factory=set)  # of the signature, and those that name sizes made of them
    names: set[str] = field(default_factory=set)  # of the signature's symbols
    outer: dict[Value, Value] = field(default_factory=dict)  # what a region's captured input stands for
    read: dict[Symbol, Value] = field(default_factory=dict)
    contents: dict[Value, Contents] = field(default_factory=dict)  # of each sequence and optional
    values: dict[Symbol, frozenset[int]] = field(default_factory=dict)  # of the symbols that have only a few
    cautious: bool = False  # as in the signature
    observed: Mapping[str, tuple[int, ...]] | None = None  # likewise
    squeezes: dict[str, None] = field(default_factory=dict)  # the nodes that drop an axis if its size from data is 1
    assumes_ranks: bool = False  # whether those are built only for the case that they do not
    has_guessed: bool = False  # whether a rank rests on an assumption about the inputs' sizes
    count: int = 0  # of fresh symbols
    converted: int = 0  # nodes


class Region:
    def __init__(self, parent: Region | None = None) -> None:
        self.parent = parent
        self.sources: Sources = parent.sources if parent else Sources()
        self.effects: list[Node] = []
        self.captured: dict[Value, Value] = {}  # from the parent's value to the input that stands for it
        self.counts: dict[Value, Dim] = {}  # how many elements of a mask are true
        self.names: dict[Dim, Symbol] = {}
        self.folder = Folder(self._require)
        self.members: dict[Value, Sequence[Value]] = {}  # of sequences that are placeholders, until `stored`
        self.cases: Cases | None = None  # while `dispatch` converts a node here
        self.has_speculated = False  # here or in a region inside
        self._stored: dict[Value, Value] = {}
        self._copies: dict[Node, Node] = {}
        self._required: set[Check] = set()
        self._symbols: dict[Unknown, Symbol] = {}
        self._shared: dict[Hashable, Any] = {}

    def graph(self, inputs: Sequence[Value], outputs: Sequence[Value], names: Sequence[str] = ()) -> Graph:
        graph = Graph(tuple(inputs), tuple(outputs), tuple(names), tuple(self.effects))
        for node in graph.nodes:
            if isinstance(node.op, ops.Constant) and node.op.array.dtype == OBJECT:  # a converter's 0, as a fill
                raise UnsupportedError(f"{describe_origin(node.origin)} is not supported for strings")
        return graph

    def count_nodes(self, count: int) -> None:
        """Count nodes of the model that are about to be converted against the limit."""
        self.sources.converted += count
        limits.check_nodes(self.sources.converted)

    def shared(self, function: Callable[..., _T], *arguments: Hashable) -> _T:
        """`function(self, *arguments)`, built once for all the nodes that ask, such as a decoder's layers."""
        if (key := (function, *arguments)) not in self._shared:
            self._shared[key] = function(self, *arguments)
        result: _T = self._shared[key]
        return result

    def effect(self, op: Op, *inputs: Value) -> list[Value]:
        self.effects.append(Node(op, inputs))
        return list(self.effects[-1].outputs)

    def host(
        self,
        function: str,
        operands: Sequence[Value],
        results: Sequence[tuple[DType, Sequence[Dim | None]]],
        free: Sequence[Symbol] = (),
        **attributes: Any,
    ) -> list[Value]:
        """Call a function of `ir.hosted`. It binds the `free` symbols, and a fresh one for each size that is None."""
        bound = list(free)

        def named(size: Dim | None) -> Dim:
            if size is None:
                bound.append(size := self.fresh("size"))
            return size

        types = tuple(TensorType(dtype, tuple(map(named, shape))) for dtype, shape in results)
        return self.effect(Host(function, json.dumps(attributes), types, tuple(bound)), *map(self.stored, operands))

    def tensor(self, array: Array) -> Value:
        if array.dtype != OBJECT:
            return build.constant(array)
        items = array.ravel().tolist()
        return self.host("string_constant", [], [(OBJECT, array.shape)], items=items, shape=array.shape)[0]

    def holding(self, holder: Value, contents: Contents | None) -> Value:
        if contents:
            self.sources.contents[holder] = contents
        return holder

    def contents_of(self, member: Value, is_sequence: bool) -> Contents:
        """Sizes from data are left out, since their symbols may mean something else where the member is taken out."""
        return Contents(is_sequence, member.dtype, tuple(None if self.is_from_data(n) else n for n in member.shape))

    def stored(self, value: Value) -> Value:
        """The value itself, or for a sequence that is only a list of members so far, one that a run makes."""
        if value in self.members and value not in self._stored:
            (made,) = self.host("sequence", self.members[value], [HOLDER])
            self._stored[value] = self.holding(made, self.sources.contents[value])
        return self._stored.get(value, value)

    def fresh(self, hint: str, low: int | None = 0, high: int | None = None) -> Symbol:
        while True:
            self.sources.count += 1
            name = f"${hint}{self.sources.count}"
            if name not in self.sources.names:
                return Symbol(name, low, high)

    def capture(self, outer: Value) -> Value:
        """The parent's value as this region sees it. Constants and sizes are made again, so that they still fold."""
        assert self.parent is not None
        if isinstance(outer, Unranked):
            return Unranked(self.capture(outer.padded), outer.actual_rank, outer.shapes)
        outer = self.parent.stored(outer)
        if self.parent.folder.is_static(outer):
            for node in sorted_nodes([outer.node], skip=self._copies):
                self._copies[node] = Node(node.op, [self._copies[x.node].output for x in node.inputs], node.origin)
            return self._copies[outer.node].output
        if (known := self.parent.folder.symbolic(outer)) is not None:
            return build.cast(build.sizes(list(known.flat), known.shape), outer.dtype)
        if outer not in self.captured:
            self.captured[outer] = build.parameter(f"captured{len(self.captured)}", outer.dtype, outer.shape)
            self.sources.outer[self.captured[outer]] = outer
        return self.holding(self.captured[outer], self.sources.contents.get(outer))

    def reach(self, value: Value, home: Region) -> Value:
        """A value of this region, or of one around it, as this region sees it."""
        return value if self is home or self.parent is None else self.capture(self.parent.reach(value, home))

    def forbid(self, condition: Dim, error: ChervilError, names_node: bool = True) -> None:
        """Raise the error in a run where the condition is not 0."""
        message = f"{describe_origin(current_origin())}: {error}" if names_node else str(error)
        kind: Literal["input", "unsupported"] = "unsupported" if isinstance(error, UnsupportedError) else "input"
        self._require(Check(condition, "at_most", 0, message, assumed=True, error=kind))

    def require(
        self, left: Dim, relation: Literal["equals", "at_most", "broadcasts_to"], right: Dim, what: str
    ) -> None:
        self._require(Check(left, relation, right, what))

    def assume(self, left: Dim, right: Dim, what: str) -> None:
        """Assume left <= right. A request for which that is false gets a cautious plan, or else a static one."""
        self._require(Check(left, "at_most", right, what, assumed=True))

    def guess(self, condition: Dim, outcome: bool, what: str) -> None:
        """Assume an outcome that decides a rank. If later nodes do not fit that rank, the guess is blamed."""
        self.sources.has_guessed |= bool(dims.symbols_of(condition) & self.sources.symbols)
        self.assume(1 - condition if outcome else condition, 0, what)

    def usually(self, left: Dim, right: Dim) -> bool:
        """Whether left <= right unless an input is empty. If so, it is assumed, which keeps dims simple."""
        if self.sources.cautious or self.is_from_data(left, right):
            return dims.at_most(left, right)
        filled = {n: Symbol(n.name, max(n.low or 0, 1), n.high) for n in dims.symbols_of(left, right)}
        if holds := dims.at_most(dims.substitute(left, filled), dims.substitute(right, filled)):
            self.assume(left, right, "the sizes of inputs that are not empty")
        return holds

    def conform(self, x: Value, shape: Sequence[Dim], what: str) -> Value:
        """`x`, which must have this shape, with these expressions as its sizes."""
        ops.expect(x.rank == len(shape), "{} is {}, but must have shape {}", what, x.type, list(shape))
        for own, size in zip(x.shape, shape):
            self.require(own, "equals", size, f"a size of {what}")
        return build.reshape(x, shape)

    def is_from_data(self, *sizes: Dim) -> bool:
        """Whether these sizes may stay unknown even when those of the inputs are fixed."""
        return not dims.symbols_of(*sizes) <= self.sources.symbols

    def sizes(self, value: Value, what: str, signed: bool = False) -> list[Dim]:
        """The elements of an integer tensor as dims. Those that come from data are read into fresh symbols."""
        ops.expect(dtypes.is_integer(value.dtype), "{} must be integers, not {}", what, value.dtype)
        value = build.reshape(value, self.fixed(value.shape, f"the length of {what}"))
        if (elements := self.folder.elements(value)) is None:
            raise UnsupportedError(f"{what} is {value.type}, too long for tensors of at most {limits.MAX_AXES} axes")
        sizes = [self._read(x, value, i, signed) if isinstance(x, Unknown) else x for i, x in enumerate(elements.flat)]
        for size in () if signed else sizes:
            self.require(0, "at_most", size, what)
        return sizes

    def size(self, value: Value, what: str, signed: bool = False) -> Dim:
        return self.sizes(build.reshape(value, ()), what, signed)[0]

    def named(self, size: Dim) -> Symbol:
        """A symbol with this value, which is not negative. It keeps the expressions that are built on it short."""
        region: Region | None = self
        while region and size not in region.names:
            region = region.parent
        if region is None:
            low, high = dims.bounds(size)
            symbol = self.fresh("size", int(max(low, 0)), None if math.isinf(high) else int(high))
            if self.parent is None and not self.is_from_data(size):
                self.sources.symbols.add(symbol)
            self.effect(ops.ReadSize(symbol), value := build.sizes([size], ()))
            self.sources.read[symbol], self.names[size] = value, symbol
        return (region or self).names[size]

    def constant(self, value: Value, what: str) -> Array:
        """The content. Integers from data are chosen, as by `choose`."""
        question = self._question(what)
        if (array := self.folder.static(value)) is not None:
            return array
        if (known := self.folder.symbolic(value)) is not None and not dims.symbols_of(*known.flat):
            return known.astype(value.dtype)
        if value.dtype != BOOL and not dtypes.is_integer(value.dtype):
            self.demand([value], what)
        self.prefer_signature([value], what)
        shape = self.fixed(value.shape, f"the length of {what}")
        if math.prod(shape) > _MAX_PACKED:
            self.demand([value], what)
        sizes = self.sizes(build.cast(build.reshape(value, shape), INT64), what, signed=True)
        return np.array(self._chosen(question, sizes, range(len(sizes)), value), value.dtype).reshape(shape)

    def ints(self, value: Value, what: str) -> list[int]:
        ops.expect(dtypes.is_integer(value.dtype), "{} must be integers, not {}", what, value.dtype)
        ops.expect(not dims.at_most(SMALL + 1, value.type.size), "{} is {}, which is too long", what, value.type)
        return [int(number) for number in self.constant(value, what).flat]

    def fixed(self, shape: Sequence[Dim], what: str) -> list[int]:
        """The sizes as numbers. Those from data are chosen, as by `choose`."""
        question = self._question(what)
        if not dims.symbols_of(*shape):
            return [dims.evaluate(size, {}) for size in shape]
        self.prefer_signature([value := build.sizes(shape)], what)
        if len(shape) > _MAX_PACKED:
            self.demand([value], what)
        guesses = [size if isinstance(size, int) else 1 for size in shape]
        return self._chosen(question, shape, guesses, value)

    def choose(self, size: Dim, values: Sequence[int] | None, what: str, guess: int = 0) -> int:
        """The value of a size from data, in the case that is being built. The node is built for each of `values`.

        Where those are unknown or too many, it is built for those that runs have given so far, at first for `guess`.
        """
        return self._choose(self._question(what), size, values, guess, lambda value: {})

    def speculate(self, size: Dim, what: str, guess: int, allowed: Collection[int] | None) -> int:
        """Assume the value that the last run gave. A run that gives another makes the model be converted again."""
        value = next((x for x in reversed(self.observations(what)) if allowed is None or x in allowed), guess)
        self.verify(size, "equals", value, what)
        return value

    def observations(self, what: str) -> tuple[int, ...]:
        """The values with which `verify` has failed at this node, the latest last."""
        if self.sources.observed is None:
            raise _unknown(what)
        return self.sources.observed.get(_site(what), ())

    def verify(self, size: Dim, relation: Literal["equals", "at_most"], bound: Dim, what: str) -> None:
        """Check a speculation."""
        self._require(Check(size, relation, bound, what, assumed=True, site=_site(what)))
        region: Region | None = self
        while region:
            region.has_speculated, region = True, region.parent

    def possible(self, size: Dim) -> frozenset[int] | None:
        """All the values that a size can have, if they are few."""
        options = {symbol: self.sources.values.get(symbol, ()) for symbol in dims.symbols_of(size)}
        if not 0 < math.prod(map(len, options.values())) <= MAX_CASES:
            return None
        return frozenset(dims.evaluate(size, dict(zip(options, values))) for values in product(*options.values()))

    def prefer_signature(self, values: Sequence[Value], what: str, only_flags: bool = False) -> None:
        """Ask for a signature under which these values are constants, unless nearly every request would need its own.

        That leaves the values that come from sizes, and from inputs that are a few integers, or `only_flags`.
        """
        nodes, symbols = self._upstream(values)
        parameters = [node.output for node in nodes if isinstance(node.op, ops.Input)]
        inputs = [x for x in parameters if x not in self.sources.outer]
        is_setting = all(
            x in self.sources.inputs
            and (x.dtype == BOOL or (dtypes.is_integer(x.dtype) and not only_flags))
            and (x.rank <= 1 or x.type.size == 1)
            and not dims.at_most(SMALL + 1, x.type.size)
            for x in inputs
        )
        is_summary = bool(inputs) and any(isinstance(node.op, ops.Reduce | Host) for node in nodes)
        if is_setting and not is_summary and symbols <= self.sources.symbols | self.sources.read.keys():
            with suppress(UnsupportedError):
                self.demand(values, what)

    def demand(self, values: Sequence[Value], what: str) -> NoReturn:
        """Ask for a signature under which these values are constants."""
        sources, (seen, symbols) = self.sources, self._upstream(values)
        if symbols & sources.symbols:
            raise NeedsSizes(what)
        inputs = [x for x in sources.inputs if x.node in seen]
        if inputs and all(x.dtype != OBJECT and dims.at_most(x.type.size, SMALL) for x in inputs):
            raise NeedsValues(sorted(x.op.name for x in inputs if isinstance(x.op, ops.Input)))
        raise _unknown(what)

    def _question(self, what: str) -> Question:
        if self.cases is None:
            return what, 0
        self.cases.asked[what] += 1
        return what, self.cases.asked[what]

    def _chosen(self, question: Question, sizes: Sequence[Dim], guesses: Sequence[int], value: Value) -> list[int]:
        if not sizes:
            return []
        radix = 1 << _PACKED_BITS // len(sizes)
        half = radix // 2
        packed = dims.total((size + half) * radix**i for i, size in enumerate(sizes))
        values = self.possible(packed)
        if self.sources.observed is None and self.cases is None:
            self.demand([value], question[0])
        outside = dims.total(dims.less(size, -half) + dims.less(half - 1, size) for size in sizes)
        self.forbid(outside, UnsupportedError(f"{question[0]} must be less than {half:,}, as it depends on data"))
        guess = sum((number + half) * radix**i for i, number in enumerate(guesses))

        def unpacked(number: int) -> list[int]:
            return [number // radix**i % radix - half for i in range(len(sizes))]

        return unpacked(self._choose(question, packed, values, guess, lambda n: dict(zip(sizes, unpacked(n)))))

    def _choose(
        self,
        question: Question,
        size: Dim,
        values: Collection[int] | None,
        guess: int,
        implied: Callable[[int], Mapping[Dim, int]],
    ) -> int:
        what = question[0]
        if isinstance(size, int):
            return size
        if self.cases is None:
            return self.speculate(size, what, guess, values)
        if question in self.cases.answers:
            self.require(size, "equals", self.cases.answers[question], what)
            return self.cases.answers[question]
        if values is None or len(values) > MAX_CASES:
            values = self.observations(what) or [guess]
            misses = 1 - dims.total(dims.equal(size, value) for value in values)
            self.verify(size, "equals", min(values) if len(values) == 1 else size + misses, what)
        raise Fork(question, size, {value: implied(value) for value in values})

    def _upstream(self, values: Sequence[Value]) -> tuple[set[Node], set[Symbol]]:
        """The nodes and the symbols that these values are computed from."""
        sources, stack = self.sources, [value.node for value in values]
        seen: set[Node] = set()
        symbols: set[Symbol] = set()
        while stack:
            if (node := stack.pop()) not in seen:
                seen.add(node)
                sizes = node.op.elements if isinstance(node.op, ops.Sizes) else [n for x in node.types for n in x.shape]
                symbols |= (found := dims.symbols_of(*sizes))
                stack += [x.node for x in (*node.inputs, *map(sources.read.get, found)) if x]
                stack += [sources.outer[x].node for x in node.outputs if x in sources.outer]
        return seen, symbols

    def _require(self, check: Check) -> None:
        if check not in self._required and not check.decided():
            self.effect(ops.Require(check))
            self._required.add(check)

    def _read(self, element: Unknown, value: Value, position: int, signed: bool) -> Symbol:
        if element not in self._symbols:
            symbol = self._symbols[element] = self.fresh("size", None if signed else 0)
            flat = build.reshape(build.cast(value, INT64), [value.type.size])
            number = build.reshape(build.slice_axis(flat, 0, position, 1), ())
            self.effect(
                ops.ReadSize(symbol), build.clamp(number, -MAX_SIGNED_SIZE, MAX_SIGNED_SIZE) if signed else number
            )
            self.sources.read[symbol] = number
        return self._symbols[element]


def _site(what: str) -> str:
    """Nodes with one name share their sites, which only adds cases to each."""
    return f"{'/'.join(current_origin())}: {what}"


def _unknown(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} must be known before a run, but the model computes it from data")
