"""TFLite's own operators, options and storage, in files that are put together here. LiteRT is the oracle."""

import numpy as np
import pytest
import tensorflow_oracle as oracle
from gpus import lacking
from PIL import Image

import chervil

try:
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema
    from flatbuffers import flexbuffers
except ImportError:
    lacking("LiteRT is not installed")

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _same_numbers_in_any_order():
    RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


def reals(*shape):
    return RANDOM.uniform(-1, 1, shape).astype(np.float32)


def quantized(dtype, *shape):
    return RANDOM.integers(np.iinfo(dtype).min + 1, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def table(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    assert fields.keys() <= vars(made).keys()
    vars(made).update(fields)
    return made


class File:
    """A model of one subgraph. Tensors are known by their numbers."""

    def __init__(self):
        self.graph = table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.model = table("Model", version=3, subgraphs=[self.graph], buffers=[table("Buffer")], operatorCodes=[])
        self.feed = []

    def tensor(self, dtype, shape, scale=None, zero=0, axis=0, content=None, **fields):
        kind = getattr(schema.TensorType, dtype.upper() if isinstance(dtype, str) else np.dtype(dtype).name.upper())
        tensor = table("Tensor", type=kind, shape=list(shape), name=f"t{len(self.graph.tensors)}", **fields)
        if scale is not None:
            scales = np.atleast_1d(scale).tolist()
            parameters = {"scale": scales, "zeroPoint": [zero] * len(scales), "quantizedDimension": axis}
            tensor.quantization = table("QuantizationParameters", **parameters)
        if content is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(table("Buffer", data=np.frombuffer(content.tobytes(), np.uint8)))
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def constant(self, array, *quantization):
        return self.tensor(array.dtype, array.shape, *quantization, content=array)

    def input(self, array, *quantization):
        self.feed.append(array)
        self.graph.inputs.append(self.tensor(array.dtype, array.shape, *quantization))
        return self.graph.inputs[-1]

    def apply(self, name, inputs, outputs=None, options=None, custom=None, intermediates=None, **fields):
        outputs = [self.tensor(np.float32, ())] if outputs is None else outputs
        number = getattr(schema.BuiltinOperator, name if custom is None else "CUSTOM")
        code = table("OperatorCode", builtinCode=number, deprecatedBuiltinCode=min(number, 127))
        operator = table("Operator", opcodeIndex=len(self.model.operatorCodes), inputs=inputs, outputs=outputs)
        operator.intermediates = intermediates
        if custom is not None:
            code.customCode, operator.customOptions = name, list(flexbuffers.Dumps(custom))
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = table(f"{options}Options", **fields)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        self.graph.outputs += outputs
        return outputs[0] if outputs else None

    def __bytes__(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def check(self, tolerance=1e-5, reference=False):
        """Integers may differ by `tolerance` steps."""
        expected = oracle.litert(bytes(self), self.feed, reference)
        for got, wanted in zip(oracle.run(chervil.compile(bytes(self)), self.feed), expected, strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            assert wanted.size == 1 or np.ptp(wanted.astype(float)) > 0
            np.testing.assert_allclose(got.astype(float), wanted, 0, tolerance)


def test_fused_activations():
    file = File()
    x, w = file.input(reals(2, 3, 8) * 4), file.constant(reals(5, 8))
    for activation in range(4):
        file.apply("ADD", [x, x], None, "Add", fusedActivationFunction=activation)
        options = {"fusedActivationFunction": activation, "keepNumDims": activation % 2 == 0}
        file.apply("FULLY_CONNECTED", [x, w, -1], None, "FullyConnected", **options)
    file.check(reference=True)


def test_operators_that_the_converter_seldom_writes():
    file = File()
    x, ids = file.input(reals(2, 4, 6, 3) * 3), file.input(np.array([1, 0, 1, 7], np.int32))
    window = {"strideH": 2, "strideW": 1, "filterHeight": 3, "filterWidth": 2}
    file.apply("L2_POOL_2D", [x], None, "Pool2D", **window)
    file.apply("PRELU", [x, file.constant(reals(1, 6, 3))])
    for name in ("RELU_0_TO_1", "RANK"):
        file.apply(name, [x], [file.tensor(np.int32, ())] if name == "RANK" else None)
    file.apply("SQUEEZE", [file.constant(reals(1, 3, 1))], None, "Squeeze", squeezeDims=[-1])
    file.apply("LOGICAL_NOT", [file.constant(reals(9) > 0)], [file.tensor(np.bool_, ())])
    file.apply("GELU", [x], None, "Gelu")
    file.apply("SOFTMAX", [x], None, "Softmax", beta=0.3)
    file.apply("RESHAPE", [x], None, "Reshape", newShape=[-1, 9])
    file.apply("FAKE_QUANT", [x], None, "FakeQuant", min=-1.0, max=2.5, numBits=5)
    file.apply("EMBEDDING_LOOKUP", [ids, file.constant(reals(8, 3))])
    file.apply("DYNAMIC_UPDATE_SLICE", [x, file.constant(reals(1, 2, 2, 2)), ids])
    file.apply("MATRIX_SET_DIAG", [file.apply("MATRIX_DIAG", [x]), file.constant(reals(2, 4, 6, 3))])
    bounds = [file.constant(np.array(numbers, np.int32)) for numbers in ([0, 1, 2, 0], [1, 2, 3, 3], [1, 1, 2, 1])]
    file.apply("STRIDED_SLICE", [x, *bounds], None, "StridedSlice", offset=True)
    file.check(reference=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_quantised_operators_round_as_litert_does(dtype):
    file, middle = File(), 128 * (dtype == np.uint8)
    x, other = (
        file.input(quantized(dtype, 2, 6, 7, 8), 0.02, middle - 9),
        file.input(quantized(dtype, 7, 8), 0.013, middle + 4),
    )

    def result(scale=0.11, zero=middle - 30):
        return [file.tensor(dtype, [1] * 4, scale, zero)]

    def parameters(*shape, axis=0):
        """int8 has a scale for each channel, and uint8 has a zero point."""
        scale = 0.004 if middle else RANDOM.uniform(0.002, 0.006, shape[axis]).astype(np.float32)
        bias = file.constant(RANDOM.integers(-9000, 9000, shape[axis], np.int32), scale * np.float32(0.02))
        return file.constant(quantized(dtype, *shape), scale, middle and 121, 0 if middle else axis), bias

    steps = {"strideH": 2, "strideW": 1}
    file.apply("CONV_2D", [x, *parameters(5, 3, 2, 8)], result(), "Conv2D", **steps, fusedActivationFunction=3)
    depthwise = {**steps, "depthMultiplier": 1, "dilationWFactor": 2}
    file.apply("DEPTHWISE_CONV_2D", [x, *parameters(1, 3, 3, 8, axis=3)], result(), "DepthwiseConv2D", **depthwise)
    file.apply("FULLY_CONNECTED", [x, *parameters(9, 8)], result(), "FullyConnected", keepNumDims=True)
    (w, bias), shape = parameters(4, 3, 3, 8), file.constant(np.array([2, 12, 7, 4], np.int32))
    file.apply("TRANSPOSE_CONV", [shape, w, x, bias], result(), "TransposeConv", **steps)
    file.apply("ADD", [x, other], result(0.023), "Add", fusedActivationFunction=1)
    file.apply("SUB", [x, other], result(0.031), "Sub")
    for pool in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        file.apply(pool, [x], result(0.02, middle - 9), "Pool2D", **steps, filterHeight=2, filterWidth=2)
    file.apply(
        "PAD", [x, file.constant(np.array([[0, 0], [1, 2], [0, 1], [0, 0]], np.int32))], result(0.02, middle - 9)
    )
    file.check(tolerance=0)


def test_other_quantised_operators_are_within_a_step():
    file = File()
    x = file.input(quantized(np.int8, 2, 5, 6, 8), 0.03, 7)
    for name, scale, zero in (("LOGISTIC", 1 / 256, -128), ("TANH", 1 / 128, 0), ("HARD_SWISH", 0.02, -90)):
        file.apply(name, [x], [file.tensor(np.int8, (), scale, zero)])
    file.apply("MUL", [x, x], [file.tensor(np.int8, (), 0.05, -128)], "Mul")
    file.apply("QUANTIZE", [x], [file.tensor(np.uint8, (), 0.05, 100)])
    file.apply("CAST", [x], [file.tensor(np.int32, ())])
    file.check(tolerance=1, reference=True)


def test_weights_of_four_bits():
    file, nibbles = File(), RANDOM.integers(-7, 8, (6, 8)).astype(np.int8)
    packed = nibbles.ravel()[::2] & 15 | nibbles.ravel()[1::2] << 4
    x, w = file.input(quantized(np.int8, 3, 8), 0.02, 5), file.tensor("int4", (6, 8), 0.1, content=packed)
    file.apply("FULLY_CONNECTED", [x, w, -1], [file.tensor(np.int8, (), 0.05)], "FullyConnected")
    file.check(tolerance=1, reference=True)


def test_sparse_weights():
    """Rows are compressed, in blocks of 2 by 2."""

    def compressed(segments, indices):
        vectors = {"arraySegments": table("Int32Vector", values=segments), "arraySegmentsType": 1}
        vectors |= {"arrayIndices": table("Uint8Vector", values=indices), "arrayIndicesType": 3}
        return table("DimensionMetadata", format=1, **vectors)

    levels = [table("DimensionMetadata", denseSize=2) for _ in range(3)]
    levels.insert(1, compressed([0, 2, 3], [0, 2, 1]))
    sparsity = table("SparsityParameters", traversalOrder=[0, 1, 2, 3], blockMap=[0, 1], dimMetadata=levels)
    file = File()
    dense = file.apply("DENSIFY", [file.tensor(np.float32, (4, 6), content=reals(12), sparsity=sparsity)])
    file.apply("ADD", [file.input(reals(4, 6)), dense], None, "Add")
    file.graph.outputs.remove(dense)
    file.check(reference=True)


@pytest.mark.parametrize("integers", [False, True])
@pytest.mark.parametrize("variant", ["plain", "coupled", "projected", "normalized"])
def test_lstm(variant, integers):
    file, cells, is_major = File(), 8, variant == "coupled"
    width = 4 if variant == "projected" else cells

    def weights(*shape, dtype=np.int8):
        return (
            file.constant(quantized(dtype, *shape), 0.7 / np.iinfo(dtype).max)
            if integers
            else file.constant(reals(*shape))
        )

    def bias(size):
        return file.constant(quantized(np.int16, size).astype(np.int32) // 4, 5e-5) if integers else weights(size)

    def state(size, dtype, *quantization):
        own = (dtype, (2, size), *quantization) if integers else (np.float32, (2, size))
        return file.tensor(*own, isVariable=True)

    shape = (9, 2, 5) if is_major else (2, 9, 5)
    x = file.input(quantized(np.int8, *shape), 0.01, 3) if integers else file.input(reals(*shape))
    operands = [x, *(weights(cells, n) for n in (5, width) for _ in range(4))]
    operands += [weights(cells, dtype=np.int16) if variant in ("coupled", "normalized") else -1 for _ in range(3)]
    operands += [bias(cells) for _ in range(4)]
    operands += [weights(width, cells), bias(width)] if variant == "projected" else [-1, -1]
    operands += [state(width, np.int8, 0.008, -2), state(cells, np.int16, 2.0**-11)]
    operands += [weights(cells, dtype=np.int16) if variant == "normalized" else -1 for _ in range(4)]
    for position in (1, 5, 9, 12) if variant == "coupled" else ():
        operands[position] = -1
    hidden = (0.0075, 4) if variant == "projected" else (0.008, -2)
    inner = [*(file.tensor(np.int16, [0], 2.0**-12) for _ in range(4)), file.tensor(np.int8, [0], *hidden)]
    y = [file.tensor(np.int8, (), 0.008, -2)] if integers else None
    options = {"fusedActivationFunction": 4, "timeMajor": is_major, "cellClip": 1.5, "projClip": 0.8}
    name = "UNIDIRECTIONAL_SEQUENCE_LSTM"
    file.apply(name, operands, y, "UnidirectionalSequenceLSTM", intermediates=inner if integers else None, **options)
    file.check(tolerance=0 if integers else 1e-5)


def detection(regular):
    file, anchors = File(), np.abs(reals(40, 4)) * 0.5 + 0.2
    operands = [file.input(reals(1, 40, 4)), file.input(np.abs(reals(1, 40, 4))), file.constant(anchors)]
    options = {"max_detections": 6, "max_classes_per_detection": 1, "detections_per_class": 3, "num_classes": 3}
    options |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.4, "use_regular_nms": regular}
    options |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    file.apply(
        "TFLite_Detection_PostProcess", operands, [file.tensor(np.float32, ()) for _ in range(4)], custom=options
    )
    return file


@pytest.mark.parametrize("regular", [False, True])
def test_detection(regular):
    detection(regular).check()


def test_a_table_that_another_subgraph_fills():
    def handle(file):
        made = file.tensor("resource", [1])
        file.apply("HASHTABLE", [], [made], "Hashtable", tableId=4, keyDtype=4, valueDtype=5)
        return file.graph.outputs.pop()

    def strings(file, *words):
        ends = np.cumsum([4 * len(words) + 8, *map(len, words)])
        content = np.frombuffer(np.array([len(words), *ends], np.int32).tobytes() + b"".join(words), np.uint8)
        return file.tensor("string", [len(words)], content=content)

    file, filling = File(), File()
    filling.model = file.model
    file.model.subgraphs.append(filling.graph)
    contents = [filling.constant(np.array([7, 3], np.int64)), strings(filling, b"seven", b"three")]
    filling.apply("HASHTABLE_IMPORT", [handle(filling), *contents], [])
    file.apply("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    operands = [handle(file), file.input(np.array([3, 5, 7], np.int64)), strings(file, b"?")]
    file.apply("HASHTABLE_FIND", operands, [file.tensor("string", [3])])
    file.apply("HASHTABLE_SIZE", operands[:1], [file.tensor(np.int64, [1])])
    words, size = oracle.litert(bytes(file), file.feed)
    got = oracle.run(chervil.compile(bytes(file)), file.feed)
    assert (
        [x.tolist() for x in got]
        == [[word.decode() for word in words], size.tolist()]
        == [["three", "?", "seven"], [2]]
    )


def test_a_composite_runs_its_decomposition():
    file, inner = File(), File()
    inner.model = file.model
    file.model.subgraphs.append(inner.graph)
    inner.apply("TANH", [inner.input(reals(2, 3))])
    file.apply("STABLEHLO_COMPOSITE", [file.input(reals(2, 3))])
    options = table("StableHLOCompositeOptions", name="mine", decompositionSubgraphIndex=1, compositeAttributes=[])
    vars(file.graph.operators[0]).update(
        builtinOptions2=options, builtinOptions2Type=schema.BuiltinOptions2.StableHLOCompositeOptions
    )
    file.check(reference=True)


def test_unsupported_operators_are_listed_together():
    file = File()
    x = file.input(reals(2, 3))
    file.apply("MyOperator", [file.apply("LSH_PROJECTION", [x])], custom={})
    file.apply("CAST", [x], [file.tensor(np.complex64, ())])
    with pytest.raises(chervil.UnsupportedError) as refusal:
        chervil.compile(bytes(file))
    lines = [
        "operator LSH_PROJECTION: node 't1'",
        "operator MyOperator (custom): node 't2'",
        "type complex64: node 't3'",
    ]
    assert [line for line in lines if line not in str(refusal.value)] == [], refusal.value


@pytest.mark.parametrize("name", ["tf2_mobilenet_v2_1.0_224_ptq", "mobilenet_v2_1.0_224_quant", "keras_lstm_mnist_ptq"])
def test_a_trained_model_is_as_near_to_litert_as_its_two_kernel_sets_are_to_each_other(shared, name):
    path = shared / "data/tflite" / f"{name}.tflite"
    engine, answers = chervil.compile(path), set()
    (_, size, *_), is_grey = engine.inputs[0].shape, "mnist" in name
    for file in ("cat.bmp", "parrot.jpg"):
        x = np.asarray(Image.open(path.with_name(file)).convert("L" if is_grey else "RGB").resize((size, size)))[None]
        default, reference = (oracle.litert(path, [x], kernels)[0].astype(int) for kernels in (False, True))
        (got,) = oracle.run(engine, [x])
        assert max(np.abs(got - default).max(), np.abs(got - reference).max()) <= np.abs(default - reference).max()
        answers.add(got.tobytes())
    assert len(answers) == 2
