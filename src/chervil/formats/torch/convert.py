"""Walks the nodes of a block, and calls their converters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.common import full, picked, unsqueezed
from chervil.formats.building.messages import blaming
from chervil.formats.building.region import Region
from chervil.formats.building.validate import Opaque
from chervil.formats.model import NeedsSizes, NeedsValues
from chervil.formats.torch.aliasing import Variable, first_tensor, is_view, mutated_inputs, written_by
from chervil.formats.torch.formulas import Symbols, Unbound
from chervil.formats.torch.operators import OPERATORS
from chervil.formats.torch.program import AtenNode, Block, Formula, Meta, Ref, leaves
from chervil.formats.torch.registry import AtenCall, Complex, Form, find
from chervil.ir import build, ops
from chervil.ir.dtypes import BOOL
from chervil.ir.graph import TypeMismatch, Value, originating

__all__ = ["OPERATORS", "AtenScope", "all_nodes", "unsupported"]  # importing `OPERATORS` fills the registry

# Converters do not check every rank and length that they rely on, so these mean an invalid node.
_INVALID = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
# The model itself asks for these, so their rounding to 16 bits is kept.
_CASTS = ("to", "_to_copy", "type_as")


def unsupported(node: AtenNode, block: Block) -> str:
    """What Chervil lacks for this node, if that shows without converting it."""
    if (form := find(node.op)) is None:
        return f"operator {node.title}"
    for item in leaves([*node.arguments.values(), *node.outputs]):
        meta = block.metas.get(item.name) if isinstance(item, Ref) else None
        if isinstance(item, Ref) and meta is None:
            raise ModelError(f"{node}: the tensor {item.name!r} has no type")
        if isinstance(lacking := meta.dtype if meta else item, Opaque):
            return lacking.what
        if meta and meta.is_complex and not form.operator.complex:
            return f"operator {node.title} on complex numbers"
    return "" if form.takes(node.arguments) else f"operator {node.title} with the arguments {', '.join(node.arguments)}"


class AtenScope:
    """The tensors of one block. A complex one is held with a last axis for its two parts."""

    def __init__(self, block: Block, region: Region, symbols: Symbols, kept: Sequence[Any] = ()) -> None:
        """`kept` are read beside the block's outputs."""
        self._block, self._region, self.symbols = block, region, symbols
        self._variables: dict[str, Variable] = {}
        operands = [*kept, *block.outputs, *(x for node in block.nodes for x in node.arguments.values())]
        self._used = {x.name for x in leaves(operands) if isinstance(x, Ref)}

    def define(self, name: str, value: Value) -> None:
        self._variables[name] = Variable(self._conformed(value, self._block.metas[name], repr(name)))

    def value(self, item: Any) -> Any:
        """An argument as a converter takes it."""
        if isinstance(item, list):
            return list(map(self.value, item))
        if isinstance(item, Formula):
            try:
                return self.symbols.number(item)
            except Unbound as unbound:
                raise UnsupportedError(f"nothing gives the size {unbound.name} a value") from None
        return self._variable(item).read() if isinstance(item, Ref) else item

    def run(self) -> None:
        self._region.count_nodes(len(self._block.nodes))
        for node in self._block.nodes:
            with blaming(node), originating(node.layer or node.name):
                self._convert(node)

    def refusals(self) -> dict[str, str]:
        """Converts what it can, and gives the cause for each other node."""
        found = {}
        for node in self._block.nodes:
            try:
                self._convert(node)
                continue
            except (UnsupportedError, ModelError) as error:
                found[node.name] = unsupported(node, self._block) or f"operator {node.title} ({error})"
            except (NeedsSizes, NeedsValues):  # an engine compiles it for each size
                pass
            for x in node.outputs:
                self._stand_in(x)
        return found

    def _stand_in(self, x: Any) -> None:
        meta = self._block.metas[x.name] if isinstance(x, Ref) else None
        for size in meta.shape if meta else [x] if isinstance(x, Formula) else ():
            if self.symbols.size(size) is None:
                with suppress(Unbound):
                    self.symbols.bind(size, self._region.fresh("size"), "a size")
        if meta and not isinstance(meta.dtype, Opaque):
            shape = [self.symbols.size(size) or 0 for size in meta.shape] + [2] * meta.is_complex
            self._variables[x.name] = Variable(build.parameter(x.name, meta.dtype, shape))

    def _variable(self, item: Ref) -> Variable:
        if item.name not in self._variables:
            raise ModelError(f"nothing defines {item.name!r}")
        return self._variables[item.name]

    def _convert(self, node: AtenNode) -> None:
        if lacking := unsupported(node, self._block):
            raise UnsupportedError(f"{lacking} is not supported")
        form, metas = find(node.op), self._block.metas
        assert form is not None
        written, first = written_by(node, form), first_tensor(node)
        outputs = [written] if written else node.outputs
        declared = [metas[x.name] if isinstance(x, Ref) else None for x in outputs]
        wanted = [bool(written) or (isinstance(x, Ref) and x.name in self._used) for x in outputs]
        operand = metas[first.name] if first else None
        call = AtenCall(form.base, self._region, self.symbols, declared, wanted, operand, self._inline)
        try:
            with np.errstate(all="ignore"), build.implicit_casts(form.base not in _CASTS):
                results = self._results(node, form, call)
                for x, meta, result, is_wanted in zip(outputs, declared, [*results, *[None] * len(outputs)], wanted):
                    if isinstance(x, Formula | int) and result is not None:
                        self.symbols.bind(x, result, "a number that comes from data")
                    elif meta and result is not None:
                        self._assign(node, form, x, self._conformed(result, meta, "its result"))
                    elif is_wanted:
                        raise UnsupportedError(f"its result {outputs.index(x)} is not supported")
        except Unbound as unbound:
            raise UnsupportedError(f"nothing gives the size {unbound.name} a value") from None
        except _INVALID as error:
            raise TypeMismatch(f"its arguments do not fit the operator ({error})") from error
        if form.operator.shares == "untracked":
            tensors = [x for x in leaves([*node.arguments.values(), *outputs]) if isinstance(x, Ref)]
            is_contraction = form.base == "einsum" and len(tensors) != 2  # only one operand can give a view
            for x in () if is_contraction else tensors:
                self._variable(x).storage.untracked_by = node.title

    def _results(self, node: AtenNode, form: Form, call: AtenCall) -> list[Any]:
        def converted(part: int | None) -> list[Any]:
            first, others = form.arguments(node.arguments)
            value = self.value if form.operator.complex == "stored" else partial(self._operand, part=part)
            found = form.operator.convert(call, *map(value, first), **{name: value(x) for name, x in others.items()})
            return list(found) if isinstance(found, list | tuple) else [found]

        if form.operator.complex == "parts" and any(meta and meta.is_complex for meta in call.results):
            return [_interleaved(*pair) for pair in zip(converted(0), converted(1))]
        if form.operator.complex == "parts" and call.operand and call.operand.is_complex:
            if call.dtype == BOOL:
                raise UnsupportedError("a cast of complex numbers to bool is not supported")
            return converted(0)  # a cast keeps the real part
        return [_interleaved(x.real, x.imag) if isinstance(x, Complex) else x for x in converted(None)]

    def _operand(self, item: Any, part: int | None) -> Any:
        if isinstance(item, list):
            return [self._operand(x, part) for x in item]
        x = self.value(item)
        if isinstance(item, Ref) and self._block.metas[item.name].is_complex:
            real, imag = (picked(x, x.rank - 1, i) for i in range(2))
            return Complex(real, imag) if part is None else (real, imag)[part]
        return full(x.shape, 0, x.dtype) if part == 1 and isinstance(item, Ref) else x

    def _assign(self, node: AtenNode, form: Form, x: Ref, value: Value) -> None:
        if x == written_by(node, form):
            self._variable(x).write(value)
            self._variables |= {y.name: self._variable(x) for y in node.outputs if isinstance(y, Ref)}
        else:
            parent = first_tensor(node) if is_view(node, form, self._block) else None
            self._variables[x.name] = Variable(value, self._variable(parent) if parent else None)

    def _conformed(self, x: Value, meta: Meta, what: str) -> Value:
        """With the declared type, so that sizes which PyTorch knows to be equal are the same dim."""
        assert not isinstance(meta.dtype, Opaque)
        sizes = (*meta.shape, *[2] * meta.is_complex)
        ops.expect(x.rank == len(sizes), "{} is {}, but is declared with {} axes", what, x.type, len(sizes))
        shape = list(x.shape)
        for axis, size in enumerate(sizes):
            if (known := self.symbols.size(size)) != shape[axis]:
                self.symbols.bind(size, shape[axis], f"axis {axis} of {what}")
                shape[axis] = shape[axis] if known is None else known
        limits.check_shape(shape)
        if tuple(shape) != x.shape:  # a reshape would divide by the sizes
            x = build.apply(ops.Slice((0,) * x.rank, (1,) * x.rank, tuple(shape)), x)
        return build.cast(x, meta.dtype)

    def _inline(self, block: Block, region: Region, operands: Sequence[Any]) -> list[Value]:
        if mutated_inputs(block):
            raise UnsupportedError("a branch or a loop that changes its operands in place is not supported")
        scope = AtenScope(block, region, self.symbols.inside(region))
        for x, operand in zip(block.inputs, operands, strict=True):
            if isinstance(x, Ref):
                scope.define(x.name, operand)
            elif isinstance(x, Formula):
                scope.symbols.bind(x, operand, "an operand")
        scope.run()
        results = scope.value(list(block.outputs))
        if not all(isinstance(x, Ref) for x in block.outputs):
            raise UnsupportedError("a branch or a loop that gives a number is not supported")
        return list(results)


def _interleaved(real: Value, imag: Value) -> Value:
    shape = build.broadcast_shape(real.shape, imag.shape)
    return build.concat([unsqueezed(build.broadcast(x, shape), -1) for x in (real, imag)], len(shape))


def all_nodes(block: Block) -> Mapping[str, tuple[AtenNode, Block]]:
    """With those of its subgraphs, by name."""
    found = {node.name: (node, block) for node in block.nodes}
    for inner in leaves([x for node in block.nodes for x in node.arguments.values()]):
        found |= all_nodes(inner) if isinstance(inner, Block) else {}
    return found
