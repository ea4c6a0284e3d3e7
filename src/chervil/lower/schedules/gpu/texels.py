"""The one schedule of a GPU that only draws: a worker makes 16 bytes of the result, and writes nothing else.

So here the anchors, too, give an element as a function of its index.
"""

from collections.abc import Iterator, Sequence

from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT32
from chervil.ir.graph import Node, Value
from chervil.lower.codegen import functions, loops, narrow_types
from chervil.lower.codegen.builder import Reg, both, unflatten
from chervil.lower.codegen.elements import Elements, Index, Known
from chervil.lower.schedules.context import Scheduled, replaced
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.grid import Context
from chervil.lower.schedules.gpu.matmul import TiledProduct
from chervil.lower.schedules.gpu.reductions import InPieces
from chervil.lower.select.im2col import Depthwise
from chervil.lower.select.views import strides_of

TEXEL_BYTES = 16
_LANES = 4


def concat(parts: Sequence[Value], axis: int) -> Value:
    """As a choice between its two halves, which fusion can cut where they read too many buffers."""
    if len(parts) == 1:
        return parts[0]
    first, second = (build.concat(half, axis) for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :]))
    before, after = first.shape[axis], second.shape[axis]

    def padded(x: Value, pair: tuple[Dim, Dim]) -> Value:
        wide = build.pad(x, [pair if each == axis else (0, 0) for each in range(x.rank)])
        return build.reshape(wide, replaced(first.shape, axis, before + after))

    is_first = build.less(build.iota(before + after, axis, first.rank), before)
    return build.where(is_first, padded(first, (0, after)), padded(second, (before, 0)))


def schedule(context: Context) -> Iterator[Scheduled]:
    root, anchor = context.group.root, context.group.anchor
    count, shape = TEXEL_BYTES // narrow_types.stored_type(root.dtype).itemsize, root.shape
    lanes_agree = anchor is None or not isinstance(anchor.op, ops.Cumulative | ops.Scatter | InPieces)
    lanes = _LANES if count == _LANES and lanes_agree and shape and shape[-1] % _LANES == 0 else 1
    b = GpuBuilder(lanes, 1, context.target)
    e = _Anchors(context.group, context.in_memory, context.target, b)
    if lanes > 1:
        with grid.one_each(b, (*shape[:-1], shape[-1] // lanes)) as (*outer, number):
            index = [*outer, b.alias(number * lanes + b.lane, shape[-1])]
            e.write(index, e.at(root, index))
    else:
        with loops.block(b, b.global_thread, count, root.type.size) as flat:
            index = b.unflatten(flat, shape)
            e.write(index, e.at(root, index))
    yield Scheduled(e, dims.ceildiv(root.type.size, count))


class _Anchors(Elements):
    def _derive(self, value: Value, index: Index, mask: Reg | None, known: Known) -> Reg:
        match value.op:
            case TiledProduct() as product:
                return self._product(product, value.node, index)
            case Depthwise(window):
                return self._depthwise(window, value.node, index)
            case ops.Reduce() as reduce:
                return self._reduce(reduce, value.node.inputs[0], index)
            case ops.Cumulative() as cumulative:
                return self._cumulative(cumulative, value.node.inputs[0], index)
            case ops.Scatter(function):
                return self._scatter(function, value.node, index)
        return super()._derive(value, index, mask, known)

    def _product(self, op: TiledProduct, node: Node, index: Index) -> Reg:
        b, (left, right, *decoding), (*rows, column) = self.builder, node.inputs, index
        depth, width, dtype = left.shape[-op.depth_rank :], right.shape[-1], dtypes.compute_type(left.dtype)
        panel, place = b.unflatten(b.resolve(column), (right.shape[-3], width))
        total = b.variable(b.constant(0, dtype), b.lanes)

        def weight(x: Value, line: Dim) -> Reg:
            return self.lined_up(x, [*index[: right.rank - 3], panel, line, place])

        # One texel of the left operand serves four steps.
        alike = b.lane not in dims.symbols_of(*map(b.resolve, rows))
        run = b.lanes if alike and depth[-1] % b.lanes == 0 and strides_of(left)[-1] == 1 else 1
        steps = (*depth[:-1], depth[-1] // run)
        with b.loop(0, dims.product(steps)) as step:
            *taps, first = b.unflatten(step, steps)
            factors = self.lined_up(left, [*rows, *taps, first * run + (b.lane if run > 1 else 0)])
            for n in range(run):
                element = weight(right, step * run + n)
                if decoding:
                    scale, offset = (weight(x, (step * run + n) // op.block) for x in decoding)
                    element = element.cast(INT32).cast(dtype).fma(scale, offset)
                total.set((factors.extract(n) if run > 1 else factors).fma(element.cast(dtype), total.get()))
        return total.get()

    def _depthwise(self, window: ops.Window, node: Node, index: Index) -> Reg:
        b, (x, w), (image, *pixel, channel) = self.builder, node.inputs, index
        zero = b.constant(0, dtypes.compute_type(x.dtype))
        total = b.variable(zero, b.lanes)
        with b.loop(0, dims.product(w.shape[:2])) as number:
            taps = b.unflatten(number, w.shape[:2])
            steps = zip(pixel, window.strides, taps, window.dilations, window.pads)
            place = [i * stride + tap * dilation - before for i, stride, tap, dilation, (before, _) in steps]
            inside = b.holds(*(pair for i, size in zip(place, x.shape[1:]) for pair in ((0, i), (i + 1, size))))
            inner = [image, *map(b.alias, place, x.shape[1:]), channel]
            element = self.guarded(inside, None, zero, lambda mask: self.at(x, inner, mask))
            total.set(element.fma(self.at(w, [*taps, channel]), total.get()))
        return total.get()

    def _reduce(self, op: ops.Reduce, x: Value, index: Index) -> Reg:
        b, reduced = self.builder, [x.shape[axis] for axis in op.axes]
        depth = dims.product(reduced)
        first = index[0] * op.length if isinstance(op, InPieces) else 0
        length = dims.minimum(depth - first, op.length) if isinstance(op, InPieces) else depth

        def read(step: Dim) -> Reg:
            inner = dict(zip(op.axes, unflatten(b.alias(first + step, depth), reduced)))
            return self.at(x, [inner.get(axis, i) for axis, i in enumerate(index[len(index) - x.rank :])])

        return loops.reduce_axis(b, op.function, dtypes.compute_type(x.dtype), length, read, b.lanes)

    def _cumulative(self, op: ops.Cumulative, x: Value, index: Index) -> Reg:
        def read(position: Dim) -> Reg:
            return self.at(x, replaced(index, op.axis, position))

        return loops.reduce_axis(self.builder, op.function, dtypes.compute_type(x.dtype), index[op.axis] + 1, read, 1)

    def _scatter(self, function: str | None, node: Node, index: Index) -> Reg:
        b, (x, updates, *indices) = self.builder, node.inputs
        places = updates.shape[: max(each.rank for each in indices)]
        result = b.variable(self.at(x, index))
        with b.loop(0, dims.product(places)) as number:
            place = b.unflatten(number, places)
            found, valid = self.looked_up(node, x.shape, [self.lined_up(each, place) for each in indices], None)
            with b.when(both(valid, *(b.index(there).equals(b.index(here)) for there, here in zip(found, index)))):
                update = self.at(updates, [*place, *index[len(found) :]])
                result.set(functions.elementwise(function, result.get(), update) if function else update)
        return result.get()
