"""Terms as tensors over a box: the graph operators that do what the threads would."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from chervil.formats.cuda.lifting.boxes import SubTensor, block_of
from chervil.formats.cuda.lifting.ranges import IndexRanges, NotLifted, axes_of, extent_of
from chervil.formats.cuda.lifting.terms import Term
from chervil.ir import build, dims, ops
from chervil.ir.dims import Call, Dim, Symbol
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Value


class Tensors:
    """Each value is a scalar, or has an axis for each of `axes`, with size 1 where it does not depend on that."""

    def __init__(
        self, axes: Sequence[Symbol], substitution: Callable[[Dim], Dim], operands: Sequence[Value], ranges: IndexRanges
    ):
        self._axes, self._substitute, self._operands, self._ranges = list(axes), substitution, operands, ranges
        self.shape = tuple(map(extent_of, axes))
        self._values: dict[Term, Value] = {}

    def __call__(self, x: Term) -> Value:
        if x not in self._values:
            self._values[x] = self._value(x)
        return self._values[x]

    def decided(self, x: Term) -> bool | None:
        if x.function == "holds":
            slack = self._substitute(x.detail)
            return True if self._ranges.at_most(0, slack) else False if dims.at_most(slack, -1) else None
        if x.function == "and":
            parts = list(map(self.decided, x.operands))
            return False if False in parts else None if None in parts else True
        return x.detail if x.function == "number" else None

    def _value(self, x: Term) -> Value:
        if x.function in ("holds", "and") and x.dtype.kind == "b" and (known := self.decided(x)) is not None:
            return build.constant(known)
        match x.function:
            case "number":
                return build.constant(x.detail, x.dtype)
            case "index":
                return build.cast(self.index(self._substitute(x.detail)), x.dtype)
            case "holds":
                return build.at_most(0, self.index(self._substitute(x.detail)))
            case "read":
                return self._read(self._operands[x.detail], *x.operands)
            case "sum":
                inner = Tensors([*self._axes, x.detail], self._substitute, self._operands, self._ranges)
                addends = build.with_rank(inner(x.operands[0]), len(inner.shape))
                addends = build.broadcast(addends, (*addends.shape[:-1], inner.shape[-1]))
                return build.reshape(build.reduce("add", addends, [len(self._axes)]), addends.shape[:-1])
            case "cast":
                return build.cast(self(x.operands[0]), x.dtype)
            case "where" if (known := self.decided(x.operands[0])) is not None:
                return self(x.operands[1 if known else 2])
            case "carried":
                raise NotLifted("a loop uses a sum before it is complete")
        return build.elementwise(x.function, *map(self, x.operands))

    def index(self, index: Dim) -> Value:
        if not axes_of(index):
            return build.scalar((index + 2**63) % 2**64 - 2**63 if isinstance(index, int) else index, INT64)
        if isinstance(index, Symbol):
            return build.iota(extent_of(index), self._axes.index(index), len(self._axes))
        if not isinstance(index, Call):
            products = ([c] * (c != 1 or not monomial) + [*monomial] for monomial, c in dims.terms_of(index).items())
            return reduce(build.add, (reduce(build.mul, map(self.index, factors)) for factors in products))
        if index.function != "floordiv":
            return reduce(partial(build.elementwise, index.function), map(self.index, index.args))
        a, b = map(self.index, index.args)
        if dims.at_most(0, index.args[0]):
            return build.div(a, b)
        return build.sub(build.div(a, b), build.cast(build.less(build.elementwise("rem", a, b), 0), INT64))

    def _read(self, tensor: Value, index: Term, guard: Term) -> Value:
        size, position = tensor.type.size, self._substitute(index.detail) if index.function == "index" else None
        if position is not None and (block := block_of(position, size, self._ranges)):
            return self.view(tensor, block)
        flat, where = build.reshape(tensor, [size]), self(index)
        if position is None or not (self._ranges.at_most(0, position) and self._ranges.at_most(position + 1, size)):
            if not self._ranges.at_most(1, size):
                raise NotLifted("it may read an empty tensor")
            # A gather fails the run for an index out of range, but would count a negative one from the end.
            where = build.where(build.less(where, 0), build.minimum(where, -1 - size), where)
            where = where if self.decided(guard) else build.where(self(guard), where, 0)
        return build.gather(flat, [where])

    def view(self, tensor: Value, block: SubTensor) -> Value:
        part = build.reshape(tensor, block.whole)
        if block.shape != block.whole:
            part = build.apply(ops.Slice(block.starts, (1,) * part.rank, block.shape), part)
        ordered = [axis for axis in self._axes if axis in block.axes]
        part = build.transpose(
            build.reshape(part, block.shape[: len(ordered)]), [block.axes.index(axis) for axis in ordered]
        )
        return build.reshape(part, [extent_of(axis) if axis in ordered else 1 for axis in self._axes])

    def stored(self, tensor: Value, index: Dim, value: Term, guard: Term) -> Value:
        """The tensor after a store, at an index that rises through the box."""
        size, block = tensor.type.size, block_of(index, tensor.type.size, self._ranges)
        if not (block or (self._ranges.at_most(0, index) and self._ranges.at_most(index + 1, size))):
            raise NotLifted("it may store out of range")
        flat, new = build.reshape(tensor, [size]), self(value)
        if not self.decided(guard):
            old = self.view(tensor, block) if block else build.gather(flat, [self.index(index)])
            new = build.where(self(guard), new, old)
        new = build.broadcast(new, self.shape)
        if block is None:
            flat = build.scatter(flat, new, [build.broadcast(self.index(index), self.shape)])
            return build.reshape(flat, tensor.shape)
        new = build.reshape(new, block.shape)
        if block.shape != block.whole:
            pads = [(at, size - at - n) for at, n, size in zip(block.starts, block.shape, block.whole)]
            inside = build.pad(build.broadcast(build.constant(True), block.shape), pads, False)
            new = build.where(inside, build.pad(new, pads), build.reshape(tensor, block.whole))
        return build.reshape(new, tensor.shape)
