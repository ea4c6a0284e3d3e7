"""The TFLite reader against LiteRT's kernels, operator by operator, and against fields that it does not know."""

import numpy as np
import pytest
from gpus import lacking

import chervil
from chervil.formats.model import Signature
from chervil.formats.tflite import parse
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import TensorType

try:
    import tflite
    from flatbuffers import Builder, flexbuffers
    from formats import tflite_sweep as sweep
    from formats.tflite_sweep import Case, Kind, Tensor, constant, litert, model_of, packed, schema, table
except ImportError:
    lacking("LiteRT is not installed")

REALS = Tensor("float32")
# LiteRT computes these in 8 and 16 bits only with a scale. Without one it divides by zero, or aborts.
NEED_SCALES = set(
    """ABS ADD BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D DEQUANTIZE DIV ELU EXP FULLY_CONNECTED GELU HARD_SWISH LEAKY_RELU
    LOG LOGISTIC MEAN MUL PRELU QUANTIZE REDUCE_PROD RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RSQRT SOFTMAX SQRT
    SQUARED_DIFFERENCE SUB SUM TANH TRANSPOSE_CONV""".split()  # noqa: SIM905
) | set(sweep.COMPARISONS)


def evaluated(model, feed):
    """The reader's graph in NumPy, which is far cheaper than compiling thousands of models."""
    signature = Signature({name: TensorType(x.dtype, x.shape) for name, x in feed.items()})
    return evaluate(parse.read(memoryview(packed(model)), None, "model").graph(signature), list(feed.values()))


def compiled(model, feed, device="cpu"):
    return list(chervil.compile(packed(model), device).run(feed).values())


def assert_agrees(case, results, expected):
    """Quantised results of arithmetic may be a step off, or a few in int16, where LiteRT interpolates in tables."""
    is_hybrid = case.outputs[0].dtype == "float32" and any(
        x and x.is_constant and x.scale is not None for x in case.inputs
    )
    rounds = case.op == "RESIZE_BILINEAR" or (
        case.op in NEED_SCALES | {"LOG_SOFTMAX", "L2_NORMALIZATION", "SIN", "COS"} and case.outputs[0].scale
    )
    for got, wanted in zip(results, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), case
        tolerance = {1: 1, 2: 6 if case.op != "RESIZE_BILINEAR" else 1}.get(got.itemsize, 0) if rounds else 0
        if wanted.dtype.kind == "f":  # a hybrid kernel quantises the activations
            share = 0.03 if is_hybrid else 2e-3 if wanted.itemsize == 2 else 1e-5
            tolerance = share * np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0)
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), 0, tolerance, err_msg=str(case))


def accepted(family, kind):
    """The cases that LiteRT runs, with its results."""
    maker = Kind(kind)
    lacks_scales = maker.dtype in ("int8", "uint8", "int16") and maker.scales in ("", "zero")
    for case in family(maker):
        if not (lacks_scales and case.op in NEED_SCALES):
            try:
                yield case, litert(*model_of(case))
            except (RuntimeError, ValueError):
                continue


@pytest.mark.parametrize("family", sweep.FAMILIES, ids=lambda family: family.__name__)
def test_every_operator_agrees_with_litert(family):
    compared = set()
    for kind in sweep.KINDS:
        for case, expected in accepted(family, kind):
            assert_agrees(case, evaluated(*model_of(case)), expected)
            compared.add(case.op)
    assert compared == {case.op for kind in sweep.KINDS for case in family(Kind(kind))}


def check_compiled(device):
    """One case of each operator whose converter does arithmetic of its own, all in one model."""
    chosen = [
        (sweep.conversion, "float32", "CAST", 5),
        (sweep.conversion, "float32", "CAST", 8),
        (sweep.selection, "float32", "ARG_MAX", 2),
        (sweep.selection, "int8 unequal", "LESS", 0),
        (sweep.pointwise, "float32", "FLOOR_DIV", 1),
        (sweep.movement, "uint8 unequal", "CONCATENATION", 0),
        (sweep.movement, "int8 equal", "SPACE_TO_BATCH_ND", 0),
        (sweep.windows, "uint8", "RESIZE_BILINEAR", 1),
        (sweep.windows, "int16 equal", "RESIZE_BILINEAR", 9),
        (sweep.windows, "int8 unequal", "MAX_POOL_2D", 1),
        (sweep.windows, "int16", "AVERAGE_POOL_2D", 0),
        (sweep.hybrid, "uint8 equal", "FULLY_CONNECTED", 0),
    ]
    cases = [[case for case in family(Kind(kind)) if case.op == op][number] for family, kind, op, number in chosen]
    for case, got in zip(cases, compiled(*model_of(*cases), device), strict=True):
        assert_agrees(case, [got], litert(*model_of(case)))


def test_compiled_operators_agree_with_litert():
    check_compiled("cpu")


def test_compiled_operators_agree_with_litert_on_a_gpu(gpu):
    check_compiled(gpu)


@pytest.mark.parametrize("kind", ["uint8", "int8 zero"])
def test_integers_without_a_scale_are_compared_as_they_are(kind):
    a, b = Kind(kind).x(9, 1), Kind(kind, 1).x(9)
    (got,) = evaluated(*model_of(Case("LESS", [a, b], [Tensor("bool")])))
    assert got.tolist() == (a.data < b.data).tolist()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("RELU", [Kind("int8 zero").x(3)], [Kind("int8 zero").y()]), "a result whose scale is not positive"),
        (Case("TANH", [Kind("int8 equal").x(3)], [Tensor("int8")]), "an integer tensor that has no scale"),
        (Case("LEAKY_RELU", [Kind("int8").x(3)], [Tensor("int8")]), "an integer tensor that has no scale"),
        (Case("ADD", [Kind("float32").x(3)] * 2, [REALS], {"fusedActivationFunction": 4}), "fused activation TANH"),
        (Case("FULLY_CONNECTED", [Kind("float32").x(3), Kind("int8 equal").x(2, 3)], [REALS]), "have a zero point"),
    ],
)
def test_what_litert_gives_no_meaning_is_refused(case, message):
    with pytest.raises(chervil.UnsupportedError, match=message):
        evaluated(*model_of(case))


# The first two boxes have an IoU of exactly 0.5.
BOXES = Tensor("float32", np.float32([[0, 0, 1, 1], [0, 0, 1, 2], [5, 5, 6, 6], [7, 7, 8, 8]]))
SCORES = Tensor("float32", np.float32([0.9, 0.8, 0.7, 0.6]))


@pytest.mark.parametrize("version", [4, 5])
def test_nms_suppresses_at_the_threshold(version):
    limits = [constant(5), Tensor("float32", np.zeros((), "f4")), *[constant(0, "float32")] * (version - 3)]
    outputs = [Tensor("int32"), *[REALS] * (version - 4), Tensor("int32")]
    model, feed = model_of(Case(f"NON_MAX_SUPPRESSION_V{version}", [BOXES, SCORES, *limits], outputs))
    engine = chervil.compile(packed(model))
    for threshold, count in ((0.5, 3), (np.nextafter(np.float32(0.5), np.float32(1)), 4), (0, 1), (1, 4)):
        feed["t3"] = np.array(threshold, np.float32)
        got = [x.tolist() for x in engine.run(feed).values()]
        assert got == [x.tolist() for x in litert(model, feed)]
        assert got[-1] == count


@pytest.mark.parametrize(("regular", "classes"), [(False, 1), (True, 1), (True, 2)])
def test_detection_keeps_a_box_at_the_threshold(regular, classes):
    anchors = constant([[0.5, 0.5, 1, 1], [0.5, 1, 1, 2]], "float32")
    operands = [Tensor("float32", np.zeros((1, 2, 4), "f4")), Tensor("float32", np.float32([[[0.9], [0.8]]])), anchors]
    model, feed = model_of(Case("CUSTOM", operands, [REALS] * 4))
    options = {"max_detections": 2, "max_classes_per_detection": classes, "num_classes": 1, "use_regular_nms": regular}
    options |= {"nms_score_threshold": 0.8, "nms_iou_threshold": 0.5, **{f"{name}_scale": 1.0 for name in "yxhw"}}
    model.operatorCodes[0].customCode = "TFLite_Detection_PostProcess"
    model.subgraphs[0].operators[0].customOptions = list(flexbuffers.Dumps(options))
    got, expected = evaluated(model, feed), litert(model, feed)
    assert [x.shape for x in got] == [x.shape for x in expected]
    assert [x[:, :2].tolist() for x in got[:3]] == [x[:, :2].tolist() for x in expected[:3]]
    assert got[3].item() == expected[3].item() == 2


def narrow(dtype, values, scale=0.5):
    """A constant of 2 or 4 bits."""
    bits = int(dtype[-1])
    fields = (values.reshape(-1, 8 // bits) & (1 << bits) - 1) << np.arange(0, 8, bits)
    return Tensor(dtype, fields.sum(1).astype(np.uint8), scale, is_constant=True, shape=values.shape)


@pytest.mark.parametrize(("dtype", "low", "high"), [("int2", -2, 2), ("int4", -8, 8), ("uint4", 0, 16)])
def test_types_narrower_than_a_byte(dtype, low, high):
    values = np.random.default_rng(0).integers(low, high, (3, 8))
    model, feed = model_of(Case("DEQUANTIZE", [narrow(dtype, values)], [REALS]))
    assert evaluated(model, feed)[0].tolist() == litert(model, feed)[0].tolist() == (values / 2).tolist()


def test_quantising_to_four_bits_saturates():
    x, y = Tensor("float32", np.float32([-99, -3, 3, 99])), Tensor("int4", None, 1.0, shape=(4,))
    model, feed = model_of(Case("QUANTIZE", [x], [y]), Case("DEQUANTIZE", [y], [REALS]))
    graph = model.subgraphs[0]
    graph.operators[1].inputs, graph.outputs = [1], [3]
    assert evaluated(model, feed)[0].tolist() == litert(model, feed)[0].tolist() == [-8, -3, 3, 7]


def blockwise(op="FULLY_CONNECTED", **details):
    """As ai-edge-quantizer writes it: the scales are a float16 tensor that no operator reads."""
    random = np.random.default_rng(0)
    values, scales = random.integers(-8, 8, (4, 64)), random.uniform(0.1, 1, (4, 2)).astype(np.float16)
    x = constant([3, 0]) if op == "EMBEDDING_LOOKUP" else Kind("float32").x(2, 64)
    case = Case(op, [x, narrow("int4", values), constant(scales, "float16")], [REALS])
    model, feed = model_of(case)
    model.subgraphs[0].operators[0].inputs.pop()
    own = table("BlockwiseQuantization", **{"scales": 2, "zeroPoints": -1, "blockSize": 32} | details)
    model.subgraphs[0].tensors[1].quantization = table("QuantizationParameters", detailsType=2, details=own)
    return case, model, feed, values * scales.astype(float).repeat(32, 1)


@pytest.mark.parametrize("op", ["FULLY_CONNECTED", "EMBEDDING_LOOKUP"])
def test_blockwise_quantisation(op):
    case, model, feed, weights = blockwise(op)
    results = compiled(model, feed)
    assert_agrees(case, results, litert(model, feed))
    np.testing.assert_allclose(results[0], feed["t0"] @ weights.T if feed else weights[[3, 0]], 1e-5, 1e-4)


@pytest.mark.parametrize(
    ("details", "message"),
    [
        ({"blockShape": [2, 32]}, "the field block_shape of BlockwiseQuantization"),
        ({"zeroPoints": 2}, "blockwise quantisation with zero points"),
        ({"blockSize": 48}, r"blocks of 48 do not fit the shape \[4, 64\]"),
        ({"scales": 1}, "tensor 1 cannot hold the scales"),
        ({"scales": 0}, "tensor 0 cannot hold the scales"),
    ],
)
def test_other_blockwise_quantisations_are_refused(details, message):
    with pytest.raises(chervil.ChervilError, match=message):
        evaluated(*blockwise(**details)[1:3])


def dense():
    k = Kind("int8 equal")
    x = k.x(2, 4)
    model, feed = model_of(Case("FULLY_CONNECTED", [x, *k.layer(x, 3, 4)], [k.y()]))
    ends = {"inputs": [table("TensorMap", name="t0")], "outputs": [table("TensorMap", name="y", tensorIndex=3)]}
    model.signatureDefs = [table("SignatureDef", signatureKey="main", **ends)]
    return model, feed


@pytest.mark.parametrize("field", ["builtinCode", "deprecatedBuiltinCode"])
def test_an_operator_code_may_be_in_either_field(field):
    model, feed = dense()
    setattr(model.operatorCodes[0], field, 0)
    assert evaluated(model, feed)[0].tolist() == evaluated(*dense())[0].tolist()


def test_python_s_own_class_attributes_are_no_members_of_an_enumeration(monkeypatch):
    """Python 3.13 gives each class a `__firstlineno__`, ahead of the members."""
    from chervil.formats.tflite.schema import name_in

    monkeypatch.setattr(tflite, "Shapes", type("Shapes", (), {"__a__": 5, "ROUND": 5, "__b__": 5}), raising=False)
    assert name_in("Shapes", 5) == "ROUND"


def test_newer_fields_are_refused_unless_they_are_empty():
    model, feed = dense()
    options, weights = model.subgraphs[0].operators[0].builtinOptions, model.subgraphs[0].tensors[1]
    options.quantSpec, model.externalBuffers = [], []
    assert evaluated(model, feed)[0].tolist() == evaluated(*dense())[0].tolist()
    options.quantSpec, weights.externalBuffer = [1], 7
    details = table("MultiAxisQuantization", quantizedDimensions=[0])
    model.subgraphs[0].tensors[2].quantization = table("QuantizationParameters", detailsType=3, details=details)
    with pytest.raises(chervil.UnsupportedError) as refusal:
        evaluated(model, feed)
    for what in ("the field quant_spec of FullyConnectedOptions", "an external buffer", "MultiAxisQuantization"):
        assert what in str(refusal.value)


TABLES = "Model SubGraph OperatorCode Operator FullyConnectedOptions Tensor QuantizationParameters Buffer SignatureDef"


@pytest.mark.parametrize("kind", [*TABLES.split(), "TensorMap"])
def test_a_field_of_a_future_schema_is_refused(kind, monkeypatch):
    def start(builder):
        builder.StartObject(20)
        builder.PrependInt32Slot(19, 1, 0)

    monkeypatch.setattr(schema, f"{kind}Start", start)
    with pytest.raises(chervil.UnsupportedError, match=f"the field number 19 of {kind}"):
        evaluated(*dense())


def test_custom_options_after_the_flatbuffer():
    from chervil.formats.tflite.schema import custom_options_of

    builder = Builder()
    builder.Finish(table("Operator", largeCustomOptionsOffset=100, largeCustomOptionsSize=3).Pack(builder))
    data = bytes(builder.Output()).ljust(100) + b"abcd"
    assert custom_options_of(tflite.Operator.GetRootAs(data), memoryview(data)) == b"abc"
