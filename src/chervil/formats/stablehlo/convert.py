"""Walks the operations of blocks, and calls their converters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from chervil.errors import UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.converters import NodeCall, Registry
from chervil.formats.building.messages import blaming
from chervil.formats.building.region import Region
from chervil.formats.stablehlo.program import HloBlock, HloFunction, HloOperation, SsaValue
from chervil.frozen import frozen
from chervil.ir import build, dtypes, ops
from chervil.ir.dtypes import DType
from chervil.ir.graph import TypeMismatch, Value, originating
from chervil.ir.ops import expect


@frozen
class HloOperator:
    """A `pointwise` one works on any operands that broadcast. A `widened` one gets them in their compute type."""

    convert: Callable[..., Value | Sequence[Value]]
    pointwise: bool = False
    widened: bool = False


OPERATORS = Registry(HloOperator)
operator = OPERATORS.register

# On scalars these do nothing.
_SCALAR_IDENTITIES = ("reshape", "broadcast_in_dim", "broadcast", "transpose")
# On scalars these are pointwise, or their functions are checked in turn.
_LIFTABLE = ("func.call", "composite", "bitcast_convert")


def callees(operation: HloOperation) -> Sequence[str]:
    named = (operation.attributes.get(key) for key in ("callee", "decomposition"))
    return [*filter(None, named), *operation.attributes.get("called_computations", ())]


@frozen
class HloCall(NodeCall):
    operation: HloOperation
    scope: HloScope

    missing_error = TypeMismatch
    # MLIR verifies neither custom calls nor what dynamic shapes hide.
    invalid_node_errors = (*NodeCall.invalid_node_errors, TypeError)

    @property
    def dtype(self) -> DType:
        return self.operation.results[0].dtype

    def inside(self, region: Region) -> HloCall:
        return replace(self, region=region, scope=HloScope(region, self.scope.functions, parent=self.scope))

    def run(self, block: HloBlock, arguments: Sequence[Value] = ()) -> list[Value]:
        return HloScope(self.region, self.scope.functions, parent=self.scope).run(block, arguments)

    def alike(self, operands: Sequence[Value]) -> list[Value]:
        """Operands that must have one shape, or be scalars, with their sizes spelled one way."""
        shapes = [x.shape for x in operands if x.rank]
        shape = [min(sizes, key=lambda size: not isinstance(size, int)) for sizes in zip(*shapes)]
        return [self.region.conform(x, shape, "an operand") if x.rank else x for x in operands]

    def lifted(self, block: HloBlock, operands: Sequence[Value]) -> list[Value]:
        """A block on scalars, applied to each element of these tensors."""
        arguments = [build.cast(x, name.dtype) for x, name in zip(self.alike(operands), block.arguments)]
        shape = build.broadcast_shape(*(x.shape for x in arguments))
        results = replace(self.scope, values={}, parent=self.scope, is_lifted=True).run(block, arguments)
        return [build.broadcast(x, shape) for x in results]


@dataclass
class HloScope:
    """The values of one block. A region also sees those of its parent; a function does not."""

    region: Region
    functions: Mapping[str, HloFunction]
    values: dict[SsaValue, Value] = field(default_factory=dict)
    parent: HloScope | None = None
    is_lifted: bool = False  # tensors stand where the block declares scalars, and its operations go unnamed

    def call(self, function: str, operands: Sequence[Value]) -> list[Value]:
        return replace(self, values={}, parent=None).run(self.functions[function].body, operands)

    def run(self, block: HloBlock, arguments: Sequence[Value]) -> list[Value]:
        self.region.count_nodes(len(block.operations))
        self.values.update(zip(block.arguments, arguments))
        for operation in block.operations:
            with (
                nullcontext() if operation.op == "func.call" else blaming(operation),
                nullcontext() if self.is_lifted else originating(str(operation)),
            ):
                results = self.convert(operation, list(map(self.lookup, operation.operands)))
                expect(len(results) == len(operation.results), f"it gives {len(results)} results")
                self.values.update(zip(operation.results, map(self.as_declared, results, operation.results)))
        return list(map(self.lookup, block.results))

    def lookup(self, name: SsaValue) -> Value:
        if name not in self.values:
            assert self.parent is not None  # MLIR has verified that each value is defined
            value = self.parent.lookup(name)
            self.values[name] = value if self.parent.region is self.region else self.region.capture(value)
        return self.values[name]

    def convert(self, operation: HloOperation, operands: Sequence[Value]) -> Sequence[Value]:
        attributes = {name: x for name, x in operation.attributes.items() if x is not None}
        call, chosen = HloCall(operation.op, attributes, self.region, operation, self), OPERATORS[operation.op]
        if self.is_lifted and operands and not chosen.pointwise and operation.op not in _LIFTABLE:
            if operation.op in _SCALAR_IDENTITIES and operation.operands[0].shape == operation.results[0].shape:
                return operands
            raise UnsupportedError("only pointwise operators are supported in a region on scalars")
        if not chosen.pointwise:
            return _applied(chosen, call, operands)
        # Every broadcast is spelled out. Left in place, that of a small constant would be folded, and hide a bias.
        operands = call.alike(operands)
        shape = build.broadcast_shape(*(x.shape for x in operands))
        return [build.broadcast(x, shape) for x in _applied(chosen, call, list(map(_unbroadcast, operands)))]

    def as_declared(self, x: Value, name: SsaValue) -> Value:
        expect(x.dtype == name.dtype, f"its result is {x.type}, but is declared as {dtypes.name_of(name.dtype)}")
        limits.check_shape(x.shape)
        if self.is_lifted or name.shape is None or name.shape == x.shape:
            return x
        expect(len(name.shape) == x.rank, f"its result is {x.type}, but is declared with rank {len(name.shape)}")
        shape = [own if size is None else size for own, size in zip(x.shape, name.shape)]
        return self.region.conform(x, shape, "its result")


def _unbroadcast(x: Value) -> Value:
    if not isinstance(x.op, ops.Broadcast) or x.node.checks:
        return x
    (source,) = x.node.inputs
    return build.reshape(source, ()) if source.type.size == 1 else source


def _applied(chosen: HloOperator, call: HloCall, operands: Sequence[Value]) -> Sequence[Value]:
    results = call.apply(chosen.convert, operands, chosen.widened, is_cast=call.op == "convert")
    if not chosen.widened:
        return results
    with build.implicit_casts():
        return [build.cast(x, name.dtype) for x, name in zip(results, call.operation.results)]
