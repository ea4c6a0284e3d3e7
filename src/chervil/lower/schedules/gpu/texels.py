"""The one schedule for fragment shaders: a thread computes one 16-byte texel of the result, and writes nothing else.

So every operator, anchors included, gives an element as a function of its index.
"""

from collections.abc import Iterator, Sequence

from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Dim
from chervil.ir.graph import Node, Value
from chervil.lower.codegen import functions, loops, narrow_types
from chervil.lower.codegen.builder import Reg, both
from chervil.lower.codegen.data_movement import replaced
from chervil.lower.codegen.elements import Elements, Index, Known
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.gemm import Gemm
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.schedules.gpu.reductions import GpuReduction, PartialReduce
from chervil.lower.schedules.gpu.select_matmul import GpuMatMul
from chervil.lower.select.im2col import Depthwise

TEXEL_BYTES = 16
_LANES = 4


def concat(parts: Sequence[Value], axis: int) -> Value:
    """As a select between its two halves, which fusion can cut where they read too many buffers."""
    if len(parts) == 1:
        return parts[0]
    first, second = (build.concat(half, axis) for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :]))
    before, after = first.shape[axis], second.shape[axis]

    def padded(x: Value, pair: tuple[Dim, Dim]) -> Value:
        wide = build.pad(x, [pair if each == axis else (0, 0) for each in range(x.rank)])
        return build.reshape(wide, replaced(first.shape, axis, before + after))

    is_first = build.less(build.iota(before + after, axis, first.rank), before)
    return build.where(is_first, padded(first, (0, after)), padded(second, (before, 0)))


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    root, anchor = context.group.root, context.group.anchor
    count, shape = TEXEL_BYTES // narrow_types.stored_type(root.dtype).itemsize, root.shape
    vectorizes = anchor is None or not isinstance(anchor.op, ops.Cumulative | ops.Scatter | PartialReduce)
    lanes = _LANES if count == _LANES and vectorizes and shape and shape[-1] % _LANES == 0 else 1
    b = GpuBuilder(lanes, 1, context.target)
    e = _TexelElements(context.group, context.in_memory, context.target, b)
    if lanes > 1:
        with grid.thread_index(b, (*shape[:-1], shape[-1] // lanes)) as (*outer, number):
            index = [*outer, b.alias(number * lanes + b.lane, shape[-1])]
            e.write(index, e.at(root, index))
    else:
        with loops.block(b, b.global_thread, count, root.type.size) as flat:
            index = b.unflatten(flat, shape)
            e.write(index, e.at(root, index))
    yield Scheduled(e, dims.ceildiv(root.type.size, count))


class _TexelElements(Elements):
    def _derive(self, value: Value, index: Index, mask: Reg | None, known: Known) -> Reg:
        match value.op:
            case GpuMatMul():
                return self._matmul(Gemm(value.node), index)
            case Depthwise(window):
                return self._depthwise(window, value.node, index)
            case ops.Reduce():
                return self._reduce(GpuReduction(value.node), index)
            case ops.Cumulative() as cumulative:
                return self._cumulative(cumulative, value.node.inputs[0], index)
            case ops.Scatter(function):
                return self._scatter(function, value.node, index)
        return super()._derive(value, index, mask, known)

    def _matmul(self, gemm: Gemm, index: Index) -> Reg:
        b, (*row, n) = self.builder, index
        n_block, column = b.unflatten(b.resolve(n), (gemm.packed_b.shape[-3], gemm.op.tiling.block_n))
        panel, total = [*row[: len(gemm.batch)], n_block], b.variable(b.constant(0, gemm.dtype), b.lanes)
        # Where all lanes are in one row, one texel of A serves four steps of K.
        lanes = 1 if b.lane in dims.symbols_of(*map(b.resolve, row)) else gemm.a_lanes(b.lanes)
        steps = (*gemm.k_shape[:-1], gemm.k_shape[-1] // lanes)
        with b.loop(0, dims.product(steps)) as step:
            *taps, first = b.unflatten(step, steps)
            a = self.lined_up(gemm.a, [*row, *taps, first * lanes + (b.lane if lanes > 1 else 0)])
            for i, weight in enumerate(gemm.load_b(self, panel, step * lanes, lanes, column)):
                total.set((a.extract(i) if lanes > 1 else a).fma(weight, total.get()))
        return total.get()

    def _depthwise(self, window: ops.Window, node: Node, index: Index) -> Reg:
        b, (x, w), (image, *pixel, channel) = self.builder, node.inputs, index
        zero = b.constant(0, dtypes.compute_type(x.dtype))
        total = b.variable(zero, b.lanes)
        with b.loop(0, dims.product(w.shape[:2])) as number:
            taps = b.unflatten(number, w.shape[:2])
            steps = zip(pixel, window.strides, taps, window.dilations, window.pads)
            source = [i * stride + tap * dilation - before for i, stride, tap, dilation, (before, _) in steps]
            inside = b.holds(*(pair for i, size in zip(source, x.shape[1:]) for pair in ((0, i), (i + 1, size))))
            inner = [image, *map(b.alias, source, x.shape[1:]), channel]
            element = self.guarded(inside, None, zero, lambda mask: self.at(x, inner, mask))
            total.set(element.fma(self.at(w, [*taps, channel]), total.get()))
        return total.get()

    def _reduce(self, r: GpuReduction, index: Index) -> Reg:
        b, first = self.builder, r.chunk(index)[0]
        length = dims.minimum(r.extent - first, r.op.length) if isinstance(r.op, PartialReduce) else r.extent

        def read(step: Dim) -> Reg:
            return r.read(self, index, b.alias(first + step, r.extent))

        return loops.reduce_axis(b, r.op.function, r.dtype, length, read, b.lanes)

    def _cumulative(self, op: ops.Cumulative, x: Value, index: Index) -> Reg:
        def read(position: Dim) -> Reg:
            return self.at(x, replaced(index, op.axis, position))

        return loops.reduce_axis(self.builder, op.function, dtypes.compute_type(x.dtype), index[op.axis] + 1, read, 1)

    def _scatter(self, function: str | None, node: Node, index: Index) -> Reg:
        b, (x, updates, *indices) = self.builder, node.inputs
        shape = updates.shape[: max(each.rank for each in indices)]
        result = b.variable(self.at(x, index))
        with b.loop(0, dims.product(shape)) as number:
            at = b.unflatten(number, shape)
            found, valid = self.looked_up(node, x.shape, [self.lined_up(each, at) for each in indices], None)
            with b.when(both(valid, *(b.index(there).equals(b.index(here)) for there, here in zip(found, index)))):
                update = self.at(updates, [*at, *index[len(found) :]])
                result.set(functions.elementwise(function, result.get(), update) if function else update)
        return result.get()
