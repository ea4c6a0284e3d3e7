"""ONNX Runtime's fused activations, normalisations and matmuls."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from chervil.errors import UnsupportedError
from chervil.formats.building.common import axis_of, expect_rank, full, onto, widen
from chervil.formats.onnx.operators.contrib import FLOAT, FLOATS, INT, INTS, STRING, contrib, standard, standard_results
from chervil.formats.onnx.registry import OnnxCall
from chervil.ir import build
from chervil.ir.dtypes import FLOAT32, INT32
from chervil.ir.graph import Value
from chervil.ir.ops import expect

WINDOW: dict[str, Any] = {"auto_pad": "NOTSET", "kernel_shape": INTS, "pads": INTS, "strides": INTS}
# The attributes of each activation that may be fused, in the order in which FusedConv lists their values.
_FUSED = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def plus(x: Value, addend: Value | None) -> Value:
    return build.add(x, onto(addend, x.shape)) if addend else x


@contrib("Gelu", "BiasGelu", "FastGelu", widened=True)
def gelu(call: OnnxCall, x: Value, bias: Value | None = None) -> Value:
    return build.elementwise("gelu_tanh" if call.op == "FastGelu" else "gelu", plus(x, bias))


@contrib("QuickGelu", widened=True, alpha=1.702)
def quick_gelu(call: OnnxCall, x: Value) -> Value:
    return standard(call, "Swish", x, opset=24)


@contrib("LayerNormalization", domain="", outputs=3, note="Before opset 17.", axis=-1, epsilon=1e-5, stash_type=1)
def early_layer_normalization(call: OnnxCall, x: Value, scale: Value, shift: Value | None = None) -> list[Value]:
    return standard_results(call, "LayerNormalization", build.cast(x, scale.dtype), scale, shift)


@contrib("SimplifiedLayerNormalization", domain="", outputs=2, axis=-1, epsilon=1e-5, stash_type=1)
def simplified_layer_normalization(call: OnnxCall, x: Value, scale: Value) -> list[Value]:
    squares = build.mean(build.mul(widen(x), widen(x)), range(axis_of(call["axis"], x.rank), x.rank))
    return [standard(call, "RMSNormalization", x, scale), build.div(1, build.sqrt(build.add(squares, call["epsilon"])))]


@contrib("SkipLayerNormalization", outputs=4, epsilon=1e-12)
def skip_layer_normalization(
    call: OnnxCall, x: Value, skip: Value, gamma: Value, beta: Value | None = None, bias: Value | None = None
) -> list[Value]:
    """The result, the mean, the inverse standard deviation, and the sum that is normalised."""
    total, is_centred = plus(plus(widen(x), bias and widen(bias)), widen(skip)), call.op == "SkipLayerNormalization"
    if is_centred:
        y = standard(call, "LayerNormalization", total, widen(gamma), beta and widen(beta))
    else:
        y = standard(call, "RMSNormalization", total, widen(gamma))
    last = [total.rank - 1]
    mean = build.mean(total, last) if is_centred else full((*total.shape[:-1], 1), 0, total.dtype)
    centred = build.sub(total, mean)
    inverse = build.div(1, build.sqrt(build.add(build.mean(build.mul(centred, centred), last), call["epsilon"])))
    return [build.cast(y, x.dtype), build.cast(mean, FLOAT32), build.cast(inverse, FLOAT32), build.cast(total, x.dtype)]


@contrib("SkipSimplifiedLayerNormalization", outputs=4, epsilon=1e-12)
def skip_rms_normalization(
    call: OnnxCall, x: Value, skip: Value, gamma: Value, bias: Value | None = None
) -> list[Value]:
    return skip_layer_normalization(call, x, skip, gamma, None, bias)


@contrib("EmbedLayerNormalization", outputs=3, epsilon=1e-12, mask_index_type=INT)
def embed_layer_normalization(
    call: OnnxCall,
    input_ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
) -> list[Value]:
    rows = [widen(x) for x in embedding_rows([words, positions, segments], input_ids, position_ids, segment_ids)]
    y, lengths, total = embedded(call, rows, widen(gamma), widen(beta), mask)
    return [build.cast(y, words.dtype), lengths, build.cast(total, words.dtype)]


def embedding_rows(
    tables: Sequence[Value | None], input_ids: Value, position_ids: Value | None, segment_ids: Value | None
) -> list[Value]:
    """Rows of the tables of words, positions and perhaps segments."""
    expect_rank(input_ids, 2, 2)
    expect((segment_ids is None) == (tables[2] is None), "segment_ids and segment_embedding must come together")
    indices = input_ids, position_ids or build.iota(input_ids.shape[1]), segment_ids
    return [build.gather(table, [onto(ids, input_ids.shape)]) for table, ids in zip(tables, indices) if table and ids]


def embedded(call: OnnxCall, rows: Sequence[Value], gamma: Value, beta: Value, mask: Value | None) -> list[Value]:
    """The normalised sum of the rows, the number of tokens in each sequence, and the sum itself."""
    total = reduce(plus, rows)
    marked = build.cast(build.equal(mask, 1), INT32) if mask else build.constant(0, INT32)
    lengths = build.reshape(build.reduce("add", build.broadcast(marked, total.shape[:2]), [1]), total.shape[:1])
    return [standard(call, "LayerNormalization", total, gamma, beta), lengths, total]


@contrib("FusedMatMul", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
def fused_matmul(call: OnnxCall, a: Value, b: Value) -> Value:
    def transposed(x: Value, name: str) -> Value:
        x = build.move_axis(x, 0, -2) if call[f"transBatch{name}"] else x
        return build.move_axis(x, -1, -2) if call[f"trans{name}"] and x.rank > 1 else x

    y = standard(call, "MatMul", transposed(a, "A"), transposed(b, "B"))
    return y if call["alpha"] == 1 else build.mul(y, call["alpha"])


def _parameters(call: OnnxCall) -> tuple[str, ...]:
    if (name := call.get("activation")) and name not in _FUSED:
        raise UnsupportedError(f"the activation {name!r} is not supported")
    return _FUSED.get(name, ())


def _activated(call: OnnxCall, x: Value, parameters: dict[str, Any]) -> Value:
    name = call.get("activation")
    return standard(call, name, x, opset=10 if name == "Clip" else 23, **parameters) if name else x


@contrib("FusedConv", widened=True, **WINDOW, dilations=INTS, group=1, activation=STRING, activation_params=FLOATS)
def fused_conv(call: OnnxCall, x: Value, w: Value, bias: Value | None = None, addend: Value | None = None) -> Value:
    names, values = _parameters(call), call.get("activation_params", ())
    expect(len(names) in (0, len(values)), f"activation_params has {len(values)} numbers, but needs {len(names)}")
    return _activated(call, plus(standard(call, "Conv", x, w, bias), addend), dict(zip(names, values)))


_GEMM: dict[str, Any] = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0, "activation": STRING}


@contrib("FusedGemm", widened=True, **_GEMM, activation_alpha=FLOAT, activation_beta=FLOAT, activation_gamma=FLOAT)
def fused_gemm(call: OnnxCall, a: Value, b: Value, c: Value | None = None) -> Value:
    parameters = {name: call[f"activation_{name}"] for name in _parameters(call)}
    return _activated(call, standard(call, "Gemm", a, b, c), parameters)
