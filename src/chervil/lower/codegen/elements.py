"""One element of a value as a function of its index: the lowering that every schedule and device shares."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from chervil.frozen import frozen
from chervil.ir import dims, ops
from chervil.ir.composites import Dequantize
from chervil.ir.dims import Dim, Symbol
from chervil.ir.dtypes import INT32, INT64, DType
from chervil.ir.graph import Node, Value
from chervil.ir.kernel import Fault, Memory
from chervil.ir.strides import broadcast_index, flatten
from chervil.ir.target import Target
from chervil.lower.codegen import functions, narrow_types, threefry
from chervil.lower.codegen.builder import Builder, Reg, both
from chervil.lower.fusion import Group
from chervil.lower.select import views
from chervil.lower.select.draws import Uniform

Index = Sequence[Dim]
Known = dict[tuple[Value, tuple[Dim, ...] | None], Reg]  # an index of None stands for any


@frozen
class Scratch:
    """The key of a buffer that lives for the launches of one group that use it."""

    name: str
    dtype: DType
    size: Dim


class Elements:
    """Reads and writes the elements of one group. An index may hold the builder's lane, and so mean a vector."""

    def __init__(self, group: Group, in_memory: set[Value], target: Target, builder: Builder) -> None:
        self.group, self.builder = group, builder
        self.nodes: dict[Node, None] = dict.fromkeys([group.anchor] if group.anchor else [])
        self.faults: list[Node] = []
        self.accesses: list[tuple[Value, Dim]] = []  # each with its offset
        self._tested: list[Dim] = []  # positions that decide whether there is an access at all
        self._in_memory = in_memory
        self._bits: dict[tuple[Reg, DType], Reg] = {}  # of a cast's result, which a store need not narrow again
        self._widen, self._narrow = (partial(f, target=target) for f in (narrow_types.widen, narrow_types.narrow))

    def is_contiguous(self, symbol: Symbol) -> bool:
        """Whether all accesses so far would be plain vectors along `symbol`. Schedules try loop orders with it."""
        resolve = self.builder.resolve
        even = all(dims.stride_of(resolve(offset), symbol) in (0, 1) for _, offset in self.accesses)
        return even and symbol not in dims.symbols_of(*map(resolve, self._tested))

    def memory(self, value: Value) -> Memory:
        return self.builder.buffer(value, narrow_types.stored_type(value.dtype))

    def load(self, value: Value, offset: Dim, mask: Reg | None = None) -> Reg:
        return self._widen(self.builder.load(self.memory(value), offset, mask), value.dtype)

    def scratch(self, name: str, dtype: DType, size: Dim) -> Memory:
        return self.builder.buffer(Scratch(name, dtype, size), dtype)

    def at(self, value: Value, index: Index, mask: Reg | None = None) -> Reg:
        """Loads the element, or computes it if its value is fused into this group."""
        return self._at(value, index, mask, {})

    def prefetch(self, value: Value, index: Index, ahead: Dim) -> None:
        """Hint at the memory that lies `ahead` elements after an element of a view."""
        while value not in self._in_memory:
            index, value = views.operand_index(value.node, index), value.node.inputs[0]
        self.builder.prefetch(self.memory(value), flatten(index, value.shape) + ahead)

    def lined_up(self, value: Value, index: Index, mask: Reg | None = None) -> Reg:
        """Like `at`, for an operand that is broadcast to the shape of `index`."""
        return self.at(value, broadcast_index(index, value.shape), mask)

    def write(self, index: Index, element: Reg, mask: Reg | None = None) -> None:
        root = self.group.root
        self.accesses.append((root, offset := flatten(index, root.shape)))
        bits = self._bits.get((element, root.dtype)) or self._narrow(element, root.dtype)
        self.builder.store(self.memory(root), offset, bits, mask)

    def finish(self, index: Index, element: Reg, mask: Reg | None = None) -> None:
        """Take the anchor's element at `index` through the epilogue, and write the result."""
        assert self.group.anchor is not None
        for node in self.group.epilogue:
            if isinstance(node.op, ops.Transpose):
                index = [index[axis] for axis in node.op.perm]
            elif isinstance(node.op, ops.Reshape):
                index = views.reshaped_index(index, node.inputs[0].shape, node.op.shape)
        self.write(index, self._at(self.group.root, index, mask, {(self.group.anchor.output, None): element}), mask)

    def finish_all(self, elements: Iterable[tuple[Index, Reg, Reg | None]]) -> None:
        self.builder.interleave((partial(self.finish, *element) for element in elements), together=4)

    def guarded(self, inside: Reg | None, mask: Reg | None, fill: Reg, read: Callable[[Reg | None], Reg]) -> Reg:
        """What `read` gives where `inside` holds, else `fill`. Nothing is read for the other lanes."""
        b = self.builder
        if inside is None:
            return read(mask)
        narrowed = both(inside, mask) if inside.lanes > 1 else None
        result, lanes = b.variable(fill, b.lanes), inside.lanes
        with b.when(inside if narrowed is None else narrowed.any()):
            element = read(mask if narrowed is None else narrowed)
            result.set(element if narrowed is None else inside.select(element, fill))
        merged = result.get()
        return merged if max(lanes, element.lanes) == b.lanes else merged.first()

    def unpadded(self, node: Node, index: Index) -> tuple[list[Dim], Reg | None]:
        """An index into a `Pad` as one into its operand, which is valid where the condition holds."""
        assert isinstance(node.op, ops.Pad)
        b, shape = self.builder, node.inputs[0].shape
        axes = [(i - pair[0], size, pair != (0, 0)) for i, size, pair in zip(index, shape, node.op.pads)]
        self._tested += [i for i, _, padded in axes if padded]
        inside = b.holds(*(pair for i, size, padded in axes if padded for pair in ((0, i), (i + 1, size))))
        return [b.alias(i, size) if padded else i for i, size, padded in axes], inside

    def looked_up(
        self, node: Node, sizes: dims.Shape, positions: Sequence[Reg], mask: Reg | None
    ) -> tuple[list[Dim], Reg | None]:
        """Bounds-checks indices that come from data. Gives them, and whether all are valid; if not, the run fails."""
        b = self.builder
        if node not in self.faults:
            self.faults.append(node)
        index: list[Dim] = []
        conditions = []
        for size, given in zip(sizes, (position.cast(INT64) for position in positions)):
            limit = b.index(size).cast(INT64)
            position = (given < 0).select(given + limit, given)
            conditions.append((position >= 0) & (position < limit))
            bad = ~conditions[-1] if mask is None or given.lanes == 1 else ~conditions[-1] & mask
            with b.when(bad.any()):
                low, high = (functions.across_lanes(f, bad.select(given, 0)) for f in ("min", "max"))
                b.emit(Fault(self.faults.index(node) + 1, (low < 0).select(low, high).register, limit.register))
            index.append(b.bind(position.cast(b.index_type), size))
        return index, both(*conditions)

    def _at(self, value: Value, index: Index, mask: Reg | None, known: Known) -> Reg:
        if (value, None) in known:
            return known[value, None]
        key = (value, tuple(index))
        if key not in known:
            known[key] = self._compute(value, index, mask, known)
        return known[key]

    def _compute(self, value: Value, index: Index, mask: Reg | None, known: Known) -> Reg:
        b, node = self.builder, value.node
        dtype = narrow_types.register_type(value.dtype)
        if 0 in value.shape:  # only in code that never runs
            return b.constant(0, dtype)
        if isinstance(node.op, ops.Constant) and node.op.array.size == 1:
            return b.constant(node.op.array.astype(dtype).item(), dtype)
        if value in self._in_memory and value != self.group.root:
            if all(size == 1 for size in value.shape):
                return self._widen(b.load_once(self.memory(value)), value.dtype)
            self.accesses.append((value, offset := flatten(index, value.shape)))
            return self.load(value, offset, mask)
        result = self._derive(value, index, mask, known)
        self.nodes[node] = None
        return result

    def _derive(self, value: Value, index: Index, mask: Reg | None, known: Known) -> Reg:
        b, node = self.builder, value.node
        dtype = narrow_types.register_type(value.dtype)

        def lined_up(operands: Sequence[Value], position: Index) -> list[Reg]:
            return [self._at(x, broadcast_index(position, x.shape), mask, known) for x in operands]

        match node.op:
            case ops.Elementwise(function):
                return functions.elementwise(function, *lined_up(node.inputs, index))
            case ops.Cast():
                cast = functions.cast(self._at(node.inputs[0], index, mask, known), dtype)
                rounded = self._widen(bits := self._narrow(cast, value.dtype), value.dtype)
                self._bits[rounded, value.dtype] = bits
                return rounded
            case ops.Bitcast():
                x = node.inputs[0]
                bits = self._narrow(self._at(x, index, mask, known), x.dtype)
                stored = narrow_types.stored_type(value.dtype)
                bits = bits.bitcast(stored) if stored.itemsize >= 4 else bits.cast(stored)
                return self._widen(bits, value.dtype)
            case views.Stored():
                return self._at(node.inputs[0], index, mask, known)
            case Dequantize() as op:
                (codes, *factors), (row, column), width = node.inputs, index, op.stored_bits
                code = self._at(codes, [row, column // op.codes_per_byte], mask, known).cast(INT32)
                if width < 8:
                    code = (code >> b.index(column % op.codes_per_byte * width).cast(INT32)) & (2**width - 1)
                scale, *offset = (self._at(x, [row, column // op.block], mask, known).cast(dtype) for x in factors)
                return sum(offset, (code - op.zero).cast(dtype) * scale)
            case Uniform(_, stream):
                return threefry.uniform(lined_up(node.inputs, index), b.index(index[0]), stream, dtype)
            case ops.Iota():
                return b.index(index[0]).cast(INT64)
            case ops.Sizes(elements):
                position, result = b.index(flatten(index, value.shape)), b.int64(elements[0])
                for number, element in enumerate(elements[1:], 1):
                    result = position.equals(number).select(b.int64(element), result)
                return result
            case ops.Pad():
                x, (inner, inside) = node.inputs[0], self.unpadded(node, index)
                fill = self._at(node.inputs[1], (), mask, known)
                return self.guarded(inside, mask, fill, lambda narrowed: self.at(x, inner, narrowed))
            case ops.Gather(axis):
                x, *indices = node.inputs
                end = axis + max(i.rank for i in indices)
                positions = lined_up(indices, index[axis:end])
                self._tested += index[axis:end]
                if isinstance(node.op, views.GatherInRange):
                    found: list[Dim] = [b.bind(i.cast(b.index_type), n) for i, n in zip(positions, x.shape[axis:])]
                    return self._at(x, [*index[:axis], *found, *index[end:]], mask, known)
                found, valid = self.looked_up(node, x.shape[axis:], positions, mask)
                inner = [*index[:axis], *found, *index[end:]]
                return self.guarded(valid, mask, b.constant(0, dtype), lambda narrowed: self.at(x, inner, narrowed))
        return self._at(node.inputs[0], views.operand_index(node, index), mask, known)
