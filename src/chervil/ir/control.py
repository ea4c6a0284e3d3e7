"""Operators that hold regions: branches and loops."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from chervil.frozen import frozen
from chervil.ir.dims import Dim, Symbol
from chervil.ir.dtypes import BOOL
from chervil.ir.graph import Graph, Op, TensorType, Value
from chervil.ir.ops import expect

_CONDITION = TensorType(BOOL, ())


def bindings(declared: Sequence[TensorType], actual: Sequence[TensorType]) -> Iterator[tuple[Dim, Dim]]:
    """Pairs of a declared size and the size that it stands for."""
    for left, right in zip(declared, actual):
        yield from zip(left.shape, right.shape)


def types_of(values: Sequence[Value]) -> tuple[TensorType, ...]:
    return tuple(value.type for value in values)


def _expect_fit(declared: Sequence[TensorType], actual: Sequence[TensorType], free: Sequence[Symbol]) -> None:
    fits = [(x.dtype, x.rank) for x in declared] == [(x.dtype, x.rank) for x in actual]
    fits = fits and all(left == right or left in free for left, right in bindings(declared, actual))
    expect(fits, f"expected ({', '.join(map(str, declared))}) but got ({', '.join(map(str, actual))})")


@frozen(eq=False)
class If(Op):
    """For operands (condition, *captured), runs one branch on `captured`.

    A size of `results` is either that of both branches, or a symbol of `free` that stands nowhere else in them.
    """

    then_branch: Graph
    else_branch: Graph
    results: tuple[TensorType, ...]
    free: tuple[Symbol, ...] = ()
    is_effect: ClassVar[bool] = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        _expect_fit([_CONDITION], inputs[:1], ())
        for branch in self.regions:
            _expect_fit(types_of(branch.inputs), inputs[1:], ())
            _expect_fit(self.results, types_of(branch.outputs), self.free)
        return self.results

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.then_branch, self.else_branch

    def with_regions(self, regions: Sequence[Graph]) -> Op:
        return replace(self, then_branch=regions[0], else_branch=regions[1])

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.free


@frozen(eq=False)
class Loop(Op):
    """For operands (condition, *carried, *captured), runs the body while the condition holds.

    The body maps (*carried, *captured) to (condition, *carried, *stacked). The results are the last carried values,
    then each stacked value with a new first axis of size `trips`. A carried size that changes is a symbol of `free`
    that stands once in the body's inputs; after the loop it has its last value. Stacked sizes are known outside.
    """

    body: Graph
    carried: int
    trips: Symbol
    free: tuple[Symbol, ...] = ()
    is_effect: ClassVar[bool] = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        parameters, results = types_of(self.body.inputs), types_of(self.body.outputs)
        _expect_fit([_CONDITION, *parameters], inputs, self.free)
        _expect_fit([_CONDITION, *parameters[: self.carried]], results[: 1 + self.carried], self.free)
        stacked = (TensorType(x.dtype, (self.trips, *x.shape)) for x in results[1 + self.carried :])
        return (*parameters[: self.carried], *stacked)

    @property
    def regions(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_regions(self, regions: Sequence[Graph]) -> Op:
        return replace(self, body=regions[0])

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.trips, *self.free)
