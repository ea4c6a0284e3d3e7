"""Random numbers, sampling and dropout."""

from collections.abc import Sequence

from chervil.errors import ModelError
from chervil.formats.building.common import expect_rank, widen
from chervil.formats.building.hosted import random_numbers
from chervil.formats.onnx.parse import supported_type
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.build import at_most
from chervil.ir.composites import Softmax
from chervil.ir.dims import Dim
from chervil.ir.dtypes import BOOL, INT64, DType
from chervil.ir.graph import Value

_NOTE = "A seed fixes the stream, which differs from other runtimes', and is then drawn on the host."


def _drawn(call: OnnxCall, distribution: str, shape: Sequence[Dim], like: DType) -> Value:
    return random_numbers(call.region, distribution, shape, like, call.get("seed"))


@operator("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", note=_NOTE)
def random(call: OnnxCall, like: Value | None = None) -> Value:
    shape = like.shape if like else call["shape"]
    dtype = like.dtype if like and "dtype" not in call.attributes else supported_type(call["dtype"])
    if not dtypes.is_float(dtype) or any(dims.at_most(size, -1) for size in shape):
        raise ModelError(f"cannot draw {dtype.name}{list(shape)}")
    if "Normal" in call.op:
        distribution, factor, offset = "normal", call["scale"], call["mean"]
    else:
        distribution, factor, offset = "uniform", call["high"] - call["low"], call["low"]
    return build.cast(build.add(build.mul(_drawn(call, distribution, shape, dtype), factor), offset), dtype)


@operator("Bernoulli", note=_NOTE)
def bernoulli(call: OnnxCall, probability: Value) -> Value:
    hit = build.less(_drawn(call, "uniform", probability.shape, probability.dtype), widen(probability))
    return build.cast(hit, supported_type(call["dtype"]) if "dtype" in call.attributes else probability.dtype)


@operator("Multinomial", note=_NOTE)
def multinomial(call: OnnxCall, logits: Value) -> Value:
    expect_rank(logits, 2, 2)
    (batch, classes), count = logits.shape, call.positive("sample_size")
    cdf = build.apply(ops.Cumulative("add", 1), build.apply(Softmax(1), widen(logits)))
    cdf = build.reshape(cdf, (batch, 1, classes))
    # Scaled by the last sum, which rounding may leave below 1, so that no draw falls past the end.
    draws = build.mul(_drawn(call, "uniform", (batch, count, 1), cdf.dtype), build.reduce("max", cdf, [2]))
    passed = build.reduce("add", build.cast(at_most(cdf, draws), INT64), [2])
    return build.cast(build.reshape(build.minimum(passed, classes - 1), (batch, count)), supported_type(call["dtype"]))


@operator("Dropout", note="In training mode with a seed, the draws are made on the host.")
def dropout(call: OnnxCall, x: Value, ratio: Value | None = None, training: Value | None = None) -> list[Value]:
    if not training or not call.region.constant(training, "training_mode").any():
        return [x, build.broadcast(build.constant(1, BOOL if call.version >= 10 else x.dtype), x.shape)]
    wide = widen(x)
    rate = build.cast(build.reshape(ratio or build.constant(0.5), ()), wide.dtype)
    kept = at_most(rate, _drawn(call, "uniform", x.shape, wide.dtype))
    return [build.cast(build.where(kept, build.div(wide, build.sub(1, rate)), 0), x.dtype), kept]
