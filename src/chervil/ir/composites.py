"""Operators that carry their own decomposition, so that a device may take them whole or decomposed."""

from collections.abc import Iterator

from chervil.frozen import frozen
from chervil.ir import build, dtypes
from chervil.ir.graph import Check, Op, TensorType, Value
from chervil.ir.ops import common_dtype, expect, expect_axis, lined_up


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


@frozen
class Attention(Composite):
    """softmax(q @ k.T * scale + bias) @ v, for operands (q, k, v) or (q, k, v, bias).

    q is [..., queries, d_k], k is [..., keys, d_k] and v is [..., keys, d_v], with the same leading axes. The
    bias lines up with the scores. With `nan_to_zero`, weights that are NaN, as in a row masked by -inf, become 0.
    With `masks`, a bias that is not 0 takes the place of its score, whatever that is. With float32 queries, the other
    operands may be 16-bit floats.
    """

    scale: float
    nan_to_zero: bool = False
    masks: bool = False

    def infer(self, *inputs: TensorType) -> TensorType:
        q, k, v, *bias = inputs
        expect(
            q.rank == k.rank == v.rank >= 2 and dtypes.is_float(q.dtype), "cannot attend with {}, {} and {}", q, k, v
        )
        scores = (*q.shape[:-1], k.shape[-2])
        expect(lined_up(scores, *(x.shape for x in bias)) == scores, "the bias is larger than the attention scores")
        common_dtype(q, *(x for x in inputs if dtypes.compute_type(x.dtype) != q.dtype))
        return TensorType(q.dtype, (*q.shape[:-1], v.shape[-1]))

    def checks(self, *inputs: TensorType) -> Iterator[Check]:
        q, k, v = (x.shape for x in inputs[:3])
        for left, right in zip((*q[:-2], q[-1], *k[:-1]), (*k[:-2], k[-1], *v[:-1])):
            yield Check(left, "equals", right, "the sizes of queries, keys and values")

    def decompose(self, *inputs: Value) -> Value:
        q, k, v, *bias = map(_widened, inputs)
        k, v = (build.reshape(x, q.shape[:-2] + x.shape[-2:]) for x in (k, v))
        scores = build.mul(build.matmul(q, build.move_axis(k, -1, -2)), self.scale)
        for x in bias:
            scores = build.where(build.equal(x, 0), scores, x) if self.masks else build.add(scores, x)
        weights = build.apply(Softmax(q.rank - 1), scores)
        if self.nan_to_zero:
            weights = build.where(build.is_nan(weights), 0, weights)
        return build.cast(build.matmul(weights, v), inputs[0].dtype)


def _widened(x: Value) -> Value:
    return build.cast(x, dtypes.compute_type(x.dtype))
