"""Runs chains of convolutions and pools a band of rows at a time, so that large feature maps never leave the cache.

A band is the same layers on a shorter image, so every schedule serves in a chain as it is. The rows that a window
shares with the next band, its halo, are computed again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, pairwise

from chervil.frozen import frozen
from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim, Shape, Symbol
from chervil.ir.dtypes import FLOAT32
from chervil.ir.graph import Graph, Node, Op, Value, origin_of, originating
from chervil.ir.plan import THREADS
from chervil.ir.rewrite import Rewriter
from chervil.ir.target import CpuTarget
from chervil.lower.fusion import pointwise_epilogue
from chervil.lower.schedules.cpu import winograd
from chervil.lower.schedules.cpu.choices import Chosen
from chervil.lower.select import im2col
from chervil.lower.select.bands import ForBands
from chervil.lower.select.weights import is_constant
from chervil.lower.size_estimates import estimate

_LARGE_SHARE = 3 / 4  # of the core's cache, from which one image's feature map does not stay there
_CYCLES_PER_BYTE = 0.15  # of a feature map's trip to the next cache and back
_MIN_ROWS = 2
_SHARED_CACHES = 4  # a thread's part of the last-level cache, in private caches


@frozen
class _Layer:
    """A convolution or pool of [images, rows, columns, channels], and its epilogue."""

    nodes: tuple[Node, ...]
    stride: int  # these three are of its window, along the rows
    span: int
    padding: int  # above the first row
    flops: int = 0  # of one row
    copies_input: bool = False  # to pad it

    @property
    def x(self) -> Value:
        return self.nodes[0].inputs[0]

    @property
    def y(self) -> Value:
        return self.nodes[-1].output

    def rows_for(self, rows: Dim) -> Dim:
        return (rows - 1) * self.stride + self.span


def with_chains(graph: Graph, target: CpuTarget) -> Graph:
    order = {node: position for position, node in enumerate(graph.nodes)}
    layers, taken, outputs = list[_Layer](), set[Node](), {ops.under_views(x)[0] for x in graph.outputs}
    for node in reversed(graph.nodes) if target.allows_chains else ():
        if isinstance(node.op, ops.Conv | ops.Pool | ops.MatMul | Chosen):
            taken.update(epilogue := pointwise_epilogue(graph, node, order, taken))
            if (layer := _layer((node, *epilogue), target)) and layer.y not in outputs:
                layers.append(layer)
    chains = {chain[-1].y.node: chain for chain in _chains(graph, layers[::-1], target)}
    if not chains:
        return graph
    rewriter, numbers = Rewriter(), count()
    for node in graph.nodes:
        if chain := chains.get(node):
            with originating(*origin_of(x for layer in chain for x in layer.nodes)):
                op, operands = _Bands(chain, target, next(numbers)).operator()
                rewriter.add(Node(op, rewriter.mapped(operands)), node.outputs)
        else:
            rewriter.copy(node)
    return rewriter.finish(graph)


def _layer(nodes: tuple[Node, ...], target: CpuTarget) -> _Layer | None:
    anchor, (x, *weights), y = nodes[0], nodes[0].inputs, nodes[-1].output
    op = anchor.op.layer if isinstance(anchor.op, Chosen) else anchor.op
    if x.rank != 4 or not x.dtype == y.dtype == FLOAT32 or not isinstance(op, ops.Conv | ops.Pool):
        return None
    sizes = (*x.shape[1:], *y.shape[1:], *(n for pair in op.window.pads for n in pair))
    if dims.symbols_of(*sizes) or 0 in (*x.shape, *y.shape) or x.shape[1] == 1 or any(node.checks for node in nodes):
        return None
    others = (operand for node in nodes[1:] for operand in node.inputs if operand.node not in nodes)
    if any(isinstance(other.op, ops.VIEWS) and _has_rows(other) for other in others):  # it would be copied
        return None
    if isinstance(op, ops.Pool):
        axis, taps, flops, copies_input = 1, op.taps[1], 0, False
        if y.shape[0] != x.shape[0] or (op.taps[0], op.window.strides[0]) != (1, 1):
            return None
    elif op.channels_last and not winograd.suits(op, x, weights[0], target):  # whose patches a band would shift
        axis, taps = 0, estimate(weights[0].shape[2])
        flops = 2 * estimate(weights[0].type.size * y.shape[2])
        copies_input = any(map(any, op.window.pads)) and not im2col.is_depthwise(op, weights[0])
    else:
        return None
    span, pads = (taps - 1) * op.window.dilations[axis] + 1, [estimate(n) for n in op.window.pads[axis]]
    is_plain = max(pads) < span and all(map(is_constant, weights))  # others would be packed for each band
    return _Layer(nodes, op.window.strides[axis], span, pads[0], flops, copies_input) if is_plain else None


def _chains(graph: Graph, layers: Sequence[_Layer], target: CpuTarget) -> Iterator[list[_Layer]]:
    def is_large(x: Value) -> bool:
        return _image_bytes(x) > _LARGE_SHARE * target.cache_bytes

    by_result: dict[Value, list[_Layer]] = {}
    for layer in layers:
        is_link = layer.x in by_result and len(graph.users[layer.x]) == 1 and is_large(layer.x)
        if is_link and _pays(longer := [*by_result[layer.x], layer], target):
            del by_result[layer.x]
            by_result[layer.y] = longer
        else:
            by_result[layer.y] = [layer]
    for first, *rest in by_result.values():
        if rest or (first.copies_input and is_large(first.x) and _pays([first], target)):
            yield [first, *rest]


def _row_bytes(x: Value) -> int:
    return estimate(dims.product(x.shape[2:])) * x.dtype.itemsize


def _image_bytes(x: Value) -> int:
    return _row_bytes(x) * estimate(x.shape[1])


def _has_rows(x: Value) -> bool:
    return x.rank == 4 and x.shape[1] != 1


def _rows_per_band(chain: Sequence[_Layer], target: CpuTarget) -> int:
    """Of the result, so that the rows of all layers fill one core's cache."""
    rows: Dim = Symbol("rows")
    nbytes = rows * _row_bytes(chain[-1].y)
    for layer in reversed(chain):
        rows = layer.rows_for(rows)
        nbytes += rows * _row_bytes(layer.x) * (1 + layer.copies_input)
    fixed, one = (dims.evaluate(nbytes, {Symbol("rows"): n}) for n in (0, 1))
    return (target.cache_bytes - fixed) // (one - fixed)


def _pays(chain: Sequence[_Layer], target: CpuTarget) -> bool:
    """Whether the halos cost less than the traffic that the chain saves."""
    if (band := _rows_per_band(chain, target)) < _MIN_ROWS:
        return False
    rows, own, cycles, flops_per_cycle = band, band, 0.0, 4 * target.lanes(FLOAT32)
    for layer, reader in reversed(list(pairwise(chain))):
        rows, own = estimate(reader.rows_for(rows)), own * reader.stride
        cycles += (rows - own) * layer.flops / flops_per_cycle - own * _row_bytes(layer.y) * _CYCLES_PER_BYTE
    return cycles <= 0


def _band_count(chain: Sequence[_Layer], rows_per_thread: int, target: CpuTarget) -> Dim:
    """Of one image. Bands make threads trade rows, which does not pay while the image's maps fit the shared cache."""
    nbytes = max(_image_bytes(x) for layer in chain for x in (layer.x, layer.y))
    is_whole = dims.less(1, THREADS) * dims.less(nbytes, _SHARED_CACHES * target.cache_bytes * THREADS)
    bands = dims.ceildiv(chain[-1].y.shape[1], rows_per_thread * THREADS)
    return dims.maximum(bands * (1 - is_whole), 1)


class _Bands:
    """Writes the body for one band. `first` and `rows` say which rows of a value it has, within its image."""

    def __init__(self, chain: Sequence[_Layer], target: CpuTarget, number: int) -> None:
        self._chain, self._number, (images, height, *_) = chain, number, chain[-1].y.shape
        self._sizes: list[tuple[Symbol, Dim]] = []
        self._parts: dict[tuple[Value, Dim | None, Shape], Value] = {}
        rows_per_thread = _rows_per_band(chain, target)
        bands = _band_count(chain, rows_per_thread, target)
        self._counter, self._count = Symbol(f"$$band{number}"), images * bands
        self._image, band = self._named(self._counter // bands), self._named(self._counter % bands)
        start, min_rows = self._named(band * height // bands), estimate(height // dims.ceildiv(height, rows_per_thread))
        # Schedules estimate a symbol by its upper bound, which for this one stands for a single thread's band.
        shortfall = self._named(min_rows - ((band + 1) * height // bands - start), min_rows - estimate(height), 0)
        self._bands: list[tuple[Dim, Dim]] = [(start, min_rows - shortfall)]
        self._pads: list[tuple[Dim, Dim]] = []
        for layer in reversed(chain):
            first, rows = self._bands[0]
            top, padded = first * layer.stride - layer.padding, layer.rows_for(rows)
            max_after = estimate(layer.rows_for(layer.y.shape[1]) - layer.padding - layer.x.shape[1])
            excesses = (-top, layer.padding), (top + padded - layer.x.shape[1], max_after)
            before, after = (self._named(dims.maximum(n, 0), 0, most) if most > 0 else 0 for n, most in excesses)
            self._bands.insert(0, (top + before, padded - before - after))
            self._pads.insert(0, (before, after))

    def operator(self) -> tuple[ForBands, list[Value]]:
        """And its operands."""
        y = self._input(self._chain[0].x, *self._bands[0])
        for layer, pads, band in zip(self._chain, self._pads, self._bands[1:]):
            anchor, *epilogue = layer.nodes
            copies = {anchor.output: Node(_with_pads(anchor.op, pads), (y, *anchor.inputs[1:]), anchor.origin).output}
            for node in epilogue:
                inputs = [copies.get(x) or self._operand(x, *band) for x in node.inputs]
                copies[node.output] = Node(node.op, inputs, node.origin).output
            y = copies[layer.y]
        result, body = self._chain[-1].y, Graph(tuple(self._parts.values()), (y,))
        starts = (*(start for _, start, _ in self._parts), self._start(result, self._bands[-1][0]))
        op = ForBands(body, result.type, self._counter, self._count, tuple(self._sizes), starts)
        return op, [x for x, _, _ in self._parts]

    def _named(self, size: Dim, low: int = 0, high: int | None = None) -> Symbol:
        self._sizes.append((Symbol(f"$$band{self._number}.{len(self._sizes)}", low, high), size))
        return self._sizes[-1][0]

    def _start(self, x: Value, first: Dim) -> Dim:
        return (self._image * (x.shape[0] != 1) * x.shape[1] + first) * dims.product(x.shape[2:])

    def _input(self, x: Value, first: Dim, rows: Dim) -> Value:
        """An image whose channels lie apart has no contiguous band."""
        if not isinstance(x.op, ops.Transpose) or x.op.perm[0] != 0:
            return self._operand(x, first, rows)
        source = x.node.inputs[0]
        image = self._part(source, self._image * dims.product(source.shape[1:]), (1, *source.shape[1:]))
        return build.apply(x.op, build.slice_axis(image, x.op.perm[1], first, rows))

    def _operand(self, x: Value, first: Dim, rows: Dim) -> Value:
        """The part that lines up with a band."""
        if x.rank == 4 and x.shape[:2] != (1, 1):
            first, rows = (first, rows) if _has_rows(x) else (0, 1)
            return self._part(x, self._start(x, first), (1, rows, *x.shape[2:]))
        return x if is_constant(x) else self._part(x, None, x.shape)

    def _part(self, x: Value, start: Dim | None, shape: Shape) -> Value:
        return self._parts.setdefault((x, start, shape), build.parameter("", x.dtype, shape))


def _with_pads(op: Op, pair: tuple[Dim, Dim]) -> Op:
    if isinstance(op, Chosen):
        layer = _with_pads(op.layer, pair)
        assert isinstance(layer, ops.Conv)
        return replace(op, layer=layer)
    assert isinstance(op, ops.Conv | ops.Pool)
    pads, axis = op.window.pads, int(isinstance(op, ops.Pool))
    return replace(op, window=replace(op.window, pads=(*pads[:axis], pair, *pads[axis + 1 :])))
