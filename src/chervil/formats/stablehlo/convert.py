"""Walks the operations of blocks, and calls their converters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.common import widen
from chervil.formats.building.messages import blaming
from chervil.formats.building.region import Region
from chervil.formats.stablehlo.program import Block, Function, Name, Operation
from chervil.ir import build, dtypes, ops
from chervil.ir.dtypes import DType
from chervil.ir.graph import TypeMismatch, Value, originating
from chervil.ir.ops import expect

# Takes a `Call` and the operands.
Converter: TypeAlias = Callable[..., Value | Sequence[Value]]
C = TypeVar("C", bound=Converter)


@dataclass(frozen=True)
class Operator:
    """A `pointwise` one works on any operands that broadcast. A `widened` one gets them in their compute type."""

    convert: Converter
    pointwise: bool
    widened: bool


OPERATORS: dict[str, Operator] = {}

# On scalars these do nothing.
_SCALAR_IDENTITIES = ("reshape", "broadcast_in_dim", "broadcast", "transpose")
# On scalars these are pointwise, or their functions are checked in turn.
_LIFTABLE = ("func.call", "composite", "bitcast_convert")


def operator(*names: str, pointwise: bool = False, widened: bool = False) -> Callable[[C], C]:
    def register(convert: C) -> C:
        OPERATORS.update(dict.fromkeys(names, Operator(convert, pointwise, widened)))
        return convert

    return register


def callees(operation: Operation) -> Sequence[str]:
    named = (operation.attributes.get(key) for key in ("callee", "decomposition"))
    return [*filter(None, named), *operation.attributes.get("called_computations", ())]


@dataclass
class Call:
    """One operation, as its converter sees it."""

    operation: Operation
    scope: Scope

    def __getitem__(self, name: str) -> Any:
        expect(self.get(name) is not None, f"the attribute {name!r} is missing")
        return self.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        found = self.operation.attributes.get(name)
        return default if found is None else found

    @property
    def region(self) -> Region:
        return self.scope.region

    @property
    def dtype(self) -> DType:
        return self.operation.results[0].dtype

    def inside(self, region: Region) -> Call:
        return Call(self.operation, Scope(region, self.scope.functions, parent=self.scope))

    def run(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        return Scope(self.region, self.scope.functions, parent=self.scope).run(block, arguments)

    def alike(self, operands: Sequence[Value]) -> list[Value]:
        """Operands that must have one shape, or be scalars, with their sizes spelled one way."""
        shapes = [x.shape for x in operands if x.rank]
        shape = [min(sizes, key=lambda size: not isinstance(size, int)) for sizes in zip(*shapes)]
        return [self.region.conform(x, shape, "an operand") if x.rank else x for x in operands]

    def lifted(self, block: Block, operands: Sequence[Value]) -> list[Value]:
        """A block on scalars, applied to each element of these tensors."""
        arguments = [build.cast(x, name.dtype) for x, name in zip(self.alike(operands), block.arguments)]
        shape = build.broadcast_shape(*(x.shape for x in arguments))
        results = replace(self.scope, values={}, parent=self.scope, is_lifted=True).run(block, arguments)
        return [build.broadcast(x, shape) for x in results]


@dataclass
class Scope:
    """The values of one block. A region also sees those of its parent; a function does not."""

    region: Region
    functions: Mapping[str, Function]
    values: dict[Name, Value] = field(default_factory=dict)
    parent: Scope | None = None
    is_lifted: bool = False  # tensors stand where the block declares scalars, and its operations go unnamed

    def call(self, function: str, operands: Sequence[Value]) -> list[Value]:
        return replace(self, values={}, parent=None).run(self.functions[function].body, operands)

    def run(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        self.region.sources.converted += len(block.operations)
        limits.check_nodes(self.region.sources.converted)
        self.values.update(zip(block.arguments, arguments))
        for operation in block.operations:
            with (
                nullcontext() if operation.op == "func.call" else blaming(operation),
                nullcontext() if self.is_lifted else originating(str(operation)),
            ):
                results = self.convert(operation, list(map(self._lookup, operation.operands)))
                expect(len(results) == len(operation.results), f"it gives {len(results)} results")
                self.values.update(zip(operation.results, map(self.as_declared, results, operation.results)))
        return list(map(self._lookup, block.results))

    def _lookup(self, name: Name) -> Value:
        if name not in self.values:
            assert self.parent is not None  # MLIR has verified that each value is defined
            value = self.parent._lookup(name)
            self.values[name] = value if self.parent.region is self.region else self.region.capture(value)
        return self.values[name]

    def convert(self, operation: Operation, operands: Sequence[Value]) -> Sequence[Value]:
        call, chosen = Call(operation, self), OPERATORS[operation.op]
        if self.is_lifted and operands and not chosen.pointwise and operation.op not in _LIFTABLE:
            if operation.op in _SCALAR_IDENTITIES and operation.operands[0].shape == operation.results[0].shape:
                return operands
            raise UnsupportedError("only pointwise operators are supported in a region on scalars")
        if not chosen.pointwise:
            return _applied(chosen, call, operands)
        # Every broadcast is spelled out. Left in place, that of a small constant would be folded, and hide a bias.
        operands = call.alike(operands)
        shape = build.broadcast_shape(*(x.shape for x in operands))
        return [build.broadcast(x, shape) for x in _applied(chosen, call, list(map(_unrepeated, operands)))]

    def as_declared(self, x: Value, name: Name) -> Value:
        expect(x.dtype == name.dtype, f"its result is {x.type}, but is declared as {dtypes.name_of(name.dtype)}")
        limits.check_shape(x.shape)
        if self.is_lifted or name.shape is None or name.shape == x.shape:
            return x
        expect(len(name.shape) == x.rank, f"its result is {x.type}, but is declared with rank {len(name.shape)}")
        shape = [own if size is None else size for own, size in zip(x.shape, name.shape)]
        return self.region.conform(x, shape, "its result")


def _unrepeated(x: Value) -> Value:
    if not isinstance(x.op, ops.Broadcast) or x.node.checks:
        return x
    (source,) = x.node.inputs
    return build.reshape(source, ()) if source.type.size == 1 else source


def _applied(chosen: Operator, call: Call, operands: Sequence[Value]) -> Sequence[Value]:
    try:
        with np.errstate(all="ignore"), build.implicit_casts(call.operation.op != "convert"):
            found = chosen.convert(call, *(map(widen, operands) if chosen.widened else operands))
    except (ArithmeticError, IndexError, ValueError, TypeError) as error:
        # MLIR verifies neither custom calls nor what dynamic shapes hide.
        types = ", ".join(str(x.type) for x in operands)
        raise TypeMismatch(f"it does not fit its operands {types} ({error})") from error
    results = [found] if isinstance(found, Value) else found
    if not chosen.widened:
        return results
    with build.implicit_casts():
        return [build.cast(x, name.dtype) for x, name in zip(results, call.operation.results)]
