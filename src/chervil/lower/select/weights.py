"""Finds out what a matmul's right operand holds, so that it can be stored in the fewest bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.composites import Dequantize
from chervil.ir.dtypes import FLOAT32, Array
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph, Value
from chervil.ir.packing import unpacked_codes
from chervil.lower.select.views import before_upcast

_MAX_NODES = 24
_MIN_BYTES = 1 << 17  # smaller weights stay in cache, where widening them costs more than it saves
_FOLDED = (*ops.VIEWS, ops.Constant, ops.Pad, ops.Cast, ops.Elementwise, ops.Concat)
_evaluated: ContextVar[list[Value] | None] = ContextVar("evaluated", default=None)


def is_constant(value: Value) -> bool:
    """Whether a few simple operators make it of constants."""
    nodes = [value.node]
    for node in nodes:
        sizes = node.op.starts if isinstance(node.op, ops.Slice) else ()
        if not isinstance(node.op, _FOLDED) or len(nodes) > _MAX_NODES or dims.symbols_of(*node.output.shape, *sizes):
            return False
        if isinstance(node.op, ops.Pad) and dims.symbols_of(*(before for before, _ in node.op.pads)):
            return False
        nodes += [x.node for x in node.inputs]
    return True


def constant_of(value: Value) -> Array | None:
    if not is_constant(value):
        return None
    if (record := _evaluated.get()) is not None:
        record.append(value)
    return evaluate(Graph((), (value,)), [])[0]


@contextmanager
def recording() -> Iterator[list[Value]]:
    """Lists what `constant_of` evaluates, so that an export can ship the operands in place of the results."""
    token = _evaluated.set(record := list[Value]())
    try:
        yield record
    finally:
        _evaluated.reset(token)


def operands_of(value: Value, function: str) -> tuple[Value, ...] | None:
    return value.node.inputs if value.op == ops.Elementwise(function) else None


def narrowest(b: Value) -> Value:
    """`b` in 16 bits if it was cast from them, or if bfloat16 loses nothing, as with a model that was trained so."""
    b = before_upcast(b)
    return build.cast(b, dtypes.from_name("bfloat16")) if upper_halves(b) else b


def upper_halves(b: Value) -> Value | None:
    """The bfloat16 bits of large float32 weights, if those lose nothing. They are a view, as uint16."""
    source, chain = ops.under_views(b)
    if b.dtype != FLOAT32 or not isinstance(source.op, ops.Constant) or source.op.array.nbytes < _MIN_BYTES:
        return None
    bits = source.op.array.view(np.uint32)
    if (bits.flat[:64] & 0xFFFF).any() or np.bitwise_or.reduce(bits, None) & 0xFFFF:
        return None
    return build.through(chain, build.constant(bits[..., None].view(np.uint16)[..., 1]))


def min_bytes(b: Value) -> Value:
    """Like `narrowest`, and a quantised matmul's int32 weights in the smallest type that fits."""
    if b.dtype != dtypes.INT32 or (array := constant_of(b)) is None:
        return narrowest(b)
    low, high = array.min(initial=0), array.max(initial=0)
    fitting = (x for x in (np.int8, np.uint8, np.int16) if np.iinfo(x).min <= low and high <= np.iinfo(x).max)
    return build.cast(build.constant(array), next(fitting, np.int32))


@frozen
class PackedWeights:
    """A `Dequantize` of constants, [N, K]."""

    op: Dequantize
    packed: Array
    scales: Array
    offsets: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.packed), self.packed.shape[1] * self.op.codes_per_byte

    def codes(self, rows: slice = slice(None)) -> Array:
        """One to a byte."""
        return unpacked_codes(self.packed[rows], self.op.stored_bits)

    def offsets_from(self, zero: int) -> Array:
        """The offsets that go with another zero point, as float64."""
        shift: Array = self.scales.astype(np.float64) * (zero - self.op.zero)
        return shift if self.offsets is None else shift + self.offsets.astype(np.float64)


def packed_table(table: Value) -> PackedWeights | None:
    if not isinstance(table.op, Dequantize) or 0 in table.shape:
        return None
    arrays = [array for x in table.node.inputs if (array := constant_of(x)) is not None]
    is_finite = len(arrays) == len(table.node.inputs) and all(np.isfinite(x).all() for x in arrays[1:])
    return PackedWeights(table.op, *arrays) if is_finite else None


def packed_weights(b: Value) -> PackedWeights | None:
    """For a matmul's [K, N] operand that is the transpose of one."""
    return packed_table(b.node.inputs[0]) if b.op == ops.Transpose((1, 0)) else None


@frozen
class QuantizedBlocks:
    """[..., K, N] weights as quantised values, with a scale and an offset for each `length` steps of K."""

    integers: Array  # uint8
    scales: Array
    offsets: Array
    length: int


def quantized(b: Value) -> QuantizedBlocks | None:
    """The blocks of a constant that is `float(quantised - zero) * scale`."""
    source, chain = ops.under_views(b)
    if (packed := packed_weights(b)) is not None:
        offsets = packed.offsets_from(0).astype(FLOAT32)
        return QuantizedBlocks(packed.codes().T, packed.scales.astype(FLOAT32).T, offsets.T, packed.op.block)
    factors = operands_of(source, "mul")
    if not factors or b.dtype != FLOAT32 or 0 in b.shape:
        return None
    for whole, scale in (factors, factors[::-1]):
        if isinstance(whole.op, ops.Cast) and not dtypes.is_float(whole.node.inputs[0].dtype):
            integers, zero = operands_of(whole.node.inputs[0], "sub") or (whole.node.inputs[0], build.constant(0))
            while isinstance(integers.op, ops.Cast) and integers.dtype == dtypes.INT32:
                integers = integers.node.inputs[0]
            parts = [
                constant_of(build.through(chain, build.broadcast(x, source.shape))) for x in (integers, zero, scale)
            ]
            arrays = [part for part in parts if part is not None]
            if len(arrays) == 3 and dtypes.is_code(integers.dtype):
                return _blocks(*arrays)
    return None


def _blocks(integers: Array, zeros: Array, scales: Array) -> QuantizedBlocks | None:
    k = integers.shape[-2]
    changes = (scales[..., 1:, :] != scales[..., :-1, :]) | (zeros[..., 1:, :] != zeros[..., :-1, :])
    changes_at = np.moveaxis(changes, -2, 0).any(tuple(range(1, integers.ndim)))
    length = int(np.gcd.reduce([k, *np.flatnonzero(changes_at) + 1]))
    if length < min(8, k) or not np.isfinite(scales).all():
        return None
    integers = integers.astype(np.int16)
    lowest, scales = int(integers.min()), scales[..., ::length, :]
    offsets = ((lowest - zeros[..., ::length, :].astype(np.float64)) * scales).astype(FLOAT32)
    return QuantizedBlocks((integers - lowest).astype(np.uint8), np.ascontiguousarray(scales), offsets, length)
