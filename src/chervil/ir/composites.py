"""Operators that carry their own decomposition, so that a device may take them whole or decomposed."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes
from chervil.ir.graph import Check, Op, TensorType, Value
from chervil.ir.ops import common_dtype, expect, expect_axis, lined_up

T = TypeVar("T")

# Beside a key that is not masked, one with such a bias has no weight, unless the scores themselves are about as large.
MASKING_BIAS = -(2.0**96)


class Composite(Op):
    def decompose(self, *inputs: Value) -> Value:
        """The same result from simpler operators. This is the definition of the operator."""
        raise NotImplementedError


@frozen
class AlongAxis(Composite):
    axis: int

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        expect_axis(self.axis, x)
        expect(dtypes.is_float(x.dtype), "{} does not take {}", self.label, x.dtype)
        return x


@frozen
class Softmax(AlongAxis):
    def decompose(self, *inputs: Value) -> Value:
        x = _widened(inputs[0])
        exponentials = build.exp(build.sub(x, build.reduce("max", x, [self.axis])))
        return build.cast(build.div(exponentials, build.reduce("add", exponentials, [self.axis])), inputs[0].dtype)


@frozen
class Normalize(AlongAxis):
    """Layer normalisation without its scale and shift; RMS normalisation when not `centred`."""

    epsilon: float
    centred: bool = True

    def decompose(self, *inputs: Value) -> Value:
        x = _widened(inputs[0])
        if self.centred:
            x = build.sub(x, build.mean(x, [self.axis]))
        spread = build.sqrt(build.add(build.mean(build.mul(x, x), [self.axis]), self.epsilon))
        return build.cast(build.div(x, spread), inputs[0].dtype)


class AttentionOperands(NamedTuple, Generic[T]):
    q: T
    k: T
    v: T
    bias: T | None
    lengths: T | None


@frozen
class Attention(Composite):
    """softmax(q @ k.T * scale + bias) @ v, for operands q, k, v, an optional bias, and lengths if it `has_lengths`.

    q is [..., queries, d_k], k is [..., keys, d_k] and v is [..., keys, d_v], with the same leading axes, except that
    `groups` neighbouring heads of q (axis -3) share each head of k and v. The bias lines up with the scores. With
    `nan_to_zero`, weights that are NaN, as in a row masked by -inf, become 0. With `masks`, a bias that is not 0 takes
    the place of its score, whatever that is. With float32 queries, the other operands may be 16-bit floats.

    The int64 lengths line up with [..., 1, 1] and count the keys in use, from 0 to all. The queries are the last of
    those: query i has the position max(length - queries, 0) + i. It sees no later key if `causal`, and with a `window`
    none that is so many positions back or more. One that sees no key gives zeros. Kernels need not read the rest, so
    a NaN or an infinity among the values that a query does not see may or may not reach it.

    `causal_bias` changes no result. It promises that the bias of each query's later keys is at most `MASKING_BIAS`.
    """

    scale: float
    nan_to_zero: bool = False
    masks: bool = False
    groups: int = 1
    causal: bool = False
    window: int = 0
    has_lengths: bool = False
    causal_bias: bool = False

    def operands(self, inputs: Sequence[T]) -> AttentionOperands[T]:
        q, k, v, *rest = inputs
        lengths = rest.pop() if self.has_lengths else None
        return AttentionOperands(q, k, v, rest[0] if rest else None, lengths)

    @property
    def limits_keys(self) -> bool:
        return self.causal or self.has_lengths or self.window > 0

    def infer(self, *inputs: TensorType) -> TensorType:
        expect(len(inputs) - self.has_lengths in (3, 4), f"attention cannot take {len(inputs)} operands")
        q, k, v, bias, lengths = self.operands(inputs)
        expect(
            q.rank == k.rank == v.rank >= 2 and dtypes.is_float(q.dtype), "cannot attend with {}, {} and {}", q, k, v
        )
        expect(self.groups == 1 or (self.groups > 1 and q.rank > 2), "{} has no groups of {} heads", q, self.groups)
        expect(self.window >= 0, "attention's window cannot be negative")
        scores, rows = (*q.shape[:-1], k.shape[-2]), (*q.shape[:-2], 1, 1)
        rows = rows if self.groups == 1 else (*rows[:-3], 1, 1, 1)  # a group shares its keys
        expect(not bias or lined_up(scores, bias.shape) == scores, "the bias is larger than the attention scores")
        if lengths:
            expect(lengths.dtype == dtypes.INT64 and lined_up(rows, lengths.shape) == rows, "bad lengths {}", lengths)
        common_dtype(q, *(x for x in (k, v, bias) if x and dtypes.compute_type(x.dtype) != q.dtype))
        return TensorType(q.dtype, (*q.shape[:-1], v.shape[-1]))

    def checks(self, *inputs: TensorType) -> Iterator[Check]:
        q, k, v = (x.shape for x in inputs[:3])
        heads = (*k[:-3], k[-3] * self.groups) if self.groups > 1 else k[:-2]
        for left, right in zip((*q[:-2], q[-1], *k[:-1]), (*heads, k[-1], *v[:-1])):
            yield Check(left, "equals", right, "the sizes of queries, keys and values")

    def decompose(self, *inputs: Value) -> Value:
        q, k, v, bias, lengths = self.operands([_widened(x) for x in inputs])
        # A group's queries are rows of one matrix, so no key is repeated.
        heads = (*q.shape[:-3], k.shape[-3]) if self.groups > 1 else q.shape[:-2]
        k, v = (build.reshape(x, heads + x.shape[-2:]) for x in (k, v))
        rows, shape = (*heads, self.groups * q.shape[-2]), (*q.shape[:-1], k.shape[-2])
        dots = build.matmul(build.reshape(q, (*rows, q.shape[-1])), build.move_axis(k, -1, -2))
        scores = build.mul(build.reshape(dots, shape), self.scale)
        if bias:
            scores = build.where(build.equal(bias, 0), scores, bias) if self.masks else build.add(scores, bias)
        visible = self.visible(shape, lengths)
        weights = build.apply(Softmax(q.rank - 1), build.where(visible, scores, -math.inf) if visible else scores)
        if visible:
            weights = build.where(visible, weights, 0)
        if self.nan_to_zero:
            weights = build.where(build.is_nan(weights), 0, weights)
        result = build.matmul(build.reshape(weights, (*rows, shape[-1])), v)
        return build.cast(build.reshape(result, (*q.shape[:-1], v.shape[-1])), inputs[0].dtype)

    def visible(self, scores: dims.Shape, lengths: Value | None) -> Value | None:
        """Whether each query sees each key, lined up with scores of this shape. None without any limit."""
        if not self.limits_keys:
            return None
        rank, (queries, keys) = len(scores), scores[-2:]
        length = build.clamp(lengths, 0, keys) if lengths else build.sizes([keys], ())
        key, first = build.iota(keys, rank - 1, rank), build.maximum(build.sub(length, queries), 0)
        distance = build.sub(build.add(first, build.iota(queries, rank - 2, rank)), key)
        conditions = [build.less(key, length)] if lengths else []
        conditions += [build.at_most(0, distance)] if self.causal else []
        conditions += [build.less(distance, self.window)] if self.window else []
        return reduce(build.both, conditions)


@frozen
class Dequantize(Composite):
    """The float32 matrix (code - zero) * scale + offset, for operands (codes, scales) or (codes, scales, offsets).

    Each row of [N, K] has a scale and an offset, of any float type, for each `block` codes. A code is unsigned and
    below 2^bits. The codes are uint8 [N, K / codes_per_byte], with a byte's first code in its lowest bits.

    With `int8_activations`, a matmul with its transpose may round the other operand to int8, in blocks along K, and
    the scales and offsets to 11 significant bits.
    """

    bits: int
    block: int
    zero: int = 0
    int8_activations: bool = False

    @property
    def codes_per_byte(self) -> int:
        return 4 if self.bits <= 2 else 2 if self.bits <= 4 else 1

    @property
    def stored_bits(self) -> int:
        return 8 // self.codes_per_byte

    def infer(self, *inputs: TensorType) -> TensorType:
        codes, *factors = inputs
        expect(1 <= self.bits <= 8 and self.block > 0, f"there are no blocks of {self.block} codes of {self.bits} bits")
        expect(codes.dtype == np.uint8 and codes.rank == 2, "the codes must be a matrix of uint8, not {}", codes)
        fits = len(factors) in (1, 2) and all(x.rank == 2 and dtypes.is_float(x.dtype) for x in factors)
        expect(fits, "the scales and offsets must be matrices of floats")
        return TensorType(dtypes.FLOAT32, (codes.shape[0], codes.shape[1] * self.codes_per_byte))

    def checks(self, *inputs: TensorType) -> Iterator[Check]:
        n, k = self.infer(*inputs).shape
        for x in inputs[1:]:
            yield Check(x.shape[0], "equals", n, "the rows of codes and of scales")
            yield Check(x.shape[1] * self.block, "equals", k, "the blocks of codes and of scales")

    def decompose(self, *inputs: Value) -> Value:
        (codes, *factors), width = inputs, self.stored_bits
        n, k = codes.shape[0], codes.shape[1] * self.codes_per_byte
        if width < 8:
            shifts = build.constant(range(0, 8, width), np.uint8)
            shifted = build.elementwise("shr", build.reshape(codes, (*codes.shape, 1)), shifts)
            codes = build.elementwise("and", shifted, 2**width - 1)
        blocks = (n, factors[0].shape[1])
        scales, *offsets = (build.reshape(build.cast(x, dtypes.FLOAT32), (*blocks, 1)) for x in factors)
        integers = build.sub(build.cast(build.reshape(codes, (*blocks, self.block)), dtypes.INT32), self.zero)
        return build.reshape(
            reduce(build.add, offsets, build.mul(build.cast(integers, dtypes.FLOAT32), scales)), (n, k)
        )


def _widened(x: Value) -> Value:
    return build.cast(x, dtypes.compute_type(x.dtype))
