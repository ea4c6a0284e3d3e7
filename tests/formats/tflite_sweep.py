"""One-operator TFLite models over element types, scales and options, to compare with LiteRT's kernels."""

import itertools
from dataclasses import dataclass, field, replace

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

KINDS = [
    *("float32", "float16", "bool", "int8", "uint8", "int16", "int32", "int64", "uint32"),
    *(f"{dtype} {scales}" for dtype in ("int8", "uint8", "int16") for scales in ("equal", "unequal", "zero")),
    "int32 unequal",
]
COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_OPTIONS = {name.upper(): name for name in vars(schema.BuiltinOptions)}


@dataclass
class Tensor:
    dtype: str
    data: np.ndarray | None = None
    scale: object = None
    zero: int = 0
    axis: int = 0
    is_constant: bool = False
    shape: tuple = ()


@dataclass
class Case:
    op: str
    inputs: list
    outputs: list
    options: dict = field(default_factory=dict)

    def __str__(self):
        shown = [x and (x.data.tolist() if x.is_constant and x.data.size < 5 else x.data.shape) for x in self.inputs]
        return f"{self.op} {shown} -> {self.outputs[0].dtype} {self.options}"


def table(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    assert fields.keys() <= vars(made).keys(), (kind, fields)
    vars(made).update(fields)
    return made


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def model_of(*cases):
    """The cases side by side, and the values of the inputs by their names."""
    graph, feed = table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[]), {}
    model = table("Model", version=3, subgraphs=[graph], buffers=[table("Buffer")], operatorCodes=[])

    def add(x):
        if x is None:
            return -1
        index, shape = len(graph.tensors), list(x.shape or (() if x.data is None else x.data.shape))
        tensor = table("Tensor", type=getattr(schema.TensorType, x.dtype.upper()), shape=shape, name=f"t{index}")
        graph.tensors.append(tensor)
        if x.scale is not None:
            scales = np.atleast_1d(x.scale).tolist()
            parameters = {"scale": scales, "zeroPoint": [x.zero] * len(scales), "quantizedDimension": x.axis}
            tensor.quantization = table("QuantizationParameters", **parameters)
        if x.is_constant:
            tensor.buffer = len(model.buffers)
            model.buffers.append(table("Buffer", data=np.frombuffer(x.data.tobytes(), np.uint8)))
        elif x.data is None:
            graph.outputs.append(index)
        else:
            graph.inputs.append(index)
            feed[tensor.name] = x.data
        return index

    for case in cases:
        number, fields = getattr(schema.BuiltinOperator, case.op), dict(case.options)
        ends = {"inputs": list(map(add, case.inputs)), "outputs": list(map(add, case.outputs))}
        graph.operators.append(operator := table("Operator", opcodeIndex=len(model.operatorCodes), **ends))
        model.operatorCodes.append(table("OperatorCode", builtinCode=number, deprecatedBuiltinCode=min(number, 127)))
        model.operatorCodes[-1].version += case.op == "BROADCAST_TO"  # it has no version 1
        kind = _OPTIONS.get((fields.pop("table", case.op).replace("_", "") + "Options").upper())
        if kind and not fields.pop("absent", False):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            operator.builtinOptions = table(kind, **fields)
    return model, feed


def litert(model, feed, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
    resolver = OpResolverType[kernels]
    interpreter = Interpreter(model_content=packed(model), experimental_op_resolver_type=resolver, num_threads=1)
    interpreter.allocate_tensors()
    for index, x in zip(model.subgraphs[0].inputs, feed.values(), strict=True):
        interpreter.set_tensor(index, x)
    interpreter.invoke()
    return [interpreter.get_tensor(index) for index in model.subgraphs[0].outputs]


def constant(data, dtype="int32", *quantization):
    return Tensor(dtype, np.array(data, dtype), *quantization, is_constant=True)


class Kind:
    """Makes tensors of one element type. Their scales and zero points are absent, equal, unequal or zero."""

    def __init__(self, name, seed=0):
        self.dtype, _, self.scales = name.partition(" ")
        self.random = np.random.default_rng(seed)
        self.is_float, self.middle = self.dtype.startswith("float"), 128 * (self.dtype == "uint8")
        self.unit = 1 / 256 if self.dtype == "int16" else 1

    def y(self, scale=None, zero=None):
        """A result. Some operators prescribe its scale, and its zero point in int8."""
        if not self.scales:
            return Tensor(self.dtype)
        if self.scales == "zero":
            return Tensor(self.dtype, None, 0.0)
        is_equal = self.scales == "equal"
        scale = scale or (0.04 if is_equal else self.random.uniform(0.03, 0.07))
        zero = zero if zero is not None else -7 if is_equal else int(self.random.integers(-20, 20))
        return Tensor(self.dtype, None, scale * self.unit, 0 if self.dtype == "int16" else zero + self.middle)

    def x(self, *shape, least=None, most=None, constant=False):
        """`least` is counted from the zero point."""
        made = self.y()
        if self.is_float:
            data = self.random.uniform(-5 if least is None else least / 10, most or 5, shape)
        elif self.dtype == "bool":
            data = self.random.integers(0, 2, shape)
        else:
            limits = np.iinfo(self.dtype)
            low = max(limits.min, made.zero - (most or 2**15)) if least is None else made.zero + least
            data = self.random.integers(low, min(limits.max, made.zero + (most or 2**15)), shape, endpoint=True)
        return replace(made, data=np.asarray(data, self.dtype), is_constant=constant)

    def layer(self, x, *shape, axis=0, per_channel=True):
        """Weights and a bias for the input `x`."""
        if not self.scales:
            return [self.x(*shape, constant=True), self.x(shape[axis], constant=True)]
        per_channel &= not self.middle
        scale = np.float32(self.random.uniform(0.001, 0.003, shape[axis] if per_channel else ()))
        codes = self.random.integers(-127, 128, shape) + self.middle
        w = constant(codes, "uint8" if self.middle else "int8", scale, self.middle and 121, axis * per_channel)
        bias = self.random.integers(-9000, 9000, shape[axis])
        return [w, constant(bias, "int64" if self.dtype == "int16" else "int32", scale * np.float32(x.scale))]


def _each(**choices):
    return [dict(zip(choices, values)) for values in itertools.product(*choices.values())]


def movement(k):
    x, y, c = k.x, k.y, constant
    yield Case("RESHAPE", [x(2, 6), c([3, -1])], [y()], {"absent": True})
    yield Case("RESHAPE", [x(2, 6)], [y()], {"newShape": [-1, 4]})
    yield Case("RESHAPE", [x(1, 1)], [y()], {"newShape": [0]})
    yield Case("RESHAPE", [x(1, 1)], [y()], {"absent": True})
    yield Case("RESHAPE", [x(2, 3), c([3, 2], "int64")], [y()], {"newShape": [6]})
    yield Case("SQUEEZE", [x(1, 3, 1)], [y()])
    yield Case("SQUEEZE", [x(1, 3, 1)], [y()], {"squeezeDims": [-1]})
    yield Case("EXPAND_DIMS", [x(2, 3), c(-1)], [y()])
    yield Case("TRANSPOSE", [x(2, 3, 4), c([-1, 0, 1])], [y()])
    yield Case("SLICE", [x(4, 5), c([1, 2]), c([-1, 2])], [y()])
    yield Case("SLICE", [x(4, 5), c([1, 2], "int64"), c([2, -1], "int64")], [y()])
    masks = [{}, {"beginMask": 1, "endMask": 2}, {"shrinkAxisMask": 2}, {"newAxisMask": 1}, {"ellipsisMask": 1}]
    for options in (*masks, {"shrinkAxisMask": 1, "beginMask": 1}):
        yield Case(
            "STRIDED_SLICE",
            [x(4, 5, 3), c([1, -2]), c([9, 0]), c([2, -1 + 2 * ("shrinkAxisMask" in options)])],
            [y()],
            options,
        )
    for begin, size, step in ((1, 3, 2), (-2, 2, 1), (3, -3, -1), (-1, -2, -1)):
        yield Case("STRIDED_SLICE", [x(5), c([begin]), c([size]), c([step])], [y()], {"offset": True})
    for options in ({}, {"axis": -1}, {"axis": 2, "batchDims": 1}, {"axis": 1, "batchDims": -1}):
        yield Case("GATHER", [x(2, 3, 4), c([[1, 0], [1, 1]])], [y()], options)
    yield Case("GATHER", [x(4, 3), c([3, 0], "int16", 0.5, 1)], [y()])
    yield Case("GATHER", [x(4, 3), c([3, 0], "int32", 0.5, 1)], [y()])
    yield Case("GATHER_ND", [x(2, 3, 4), c([[1, 2], [0, 1]], "int64")], [y()])
    yield Case("EMBEDDING_LOOKUP", [c([2, 0, 2]), x(3, 4)], [y()])
    yield Case("SCATTER_ND", [c([[1], [3], [1]]), x(3, 2), c([5, 2])], [y()])
    yield Case("SPARSE_TO_DENSE", [c([[0, 1], [2, 0]]), c([3, 2]), x(2), x()], [y()])
    yield Case("SPARSE_TO_DENSE", [c([1, 3]), c([5]), x(), x()], [y()])
    yield Case("DYNAMIC_UPDATE_SLICE", [x(4, 5), x(2, 2), c([-1, 4])], [y()])
    yield Case("TILE", [x(2, 3), c([2, 2])], [y()])
    yield Case("BROADCAST_TO", [x(1, 3), c([2, 2, 3])], [y()])
    yield Case("FILL", [c([2, 3]), x()], [y()])
    yield Case("ZEROS_LIKE", [x(2, 3)], [y()])
    yield Case("ONE_HOT", [c([0, -1, 2, 3]), c(3), x(), x()], [y()], {"axis": -1})
    yield Case("ONE_HOT", [c([[0, 1]]), c(3), x(), x()], [y()], {"axis": 0})
    yield Case("CONCATENATION", [x(2, 3), x(2, 9)], [y()], {"axis": -1})
    if not k.scales:
        yield Case("CONCATENATION", [x(constant=True), x(constant=True)], [y()])
    yield Case("PACK", [x(2, 3), x(2, 3)], [y()], {"axis": -1, "valuesCount": 2})
    yield Case("UNPACK", [x(3, 2)], [y(), y()], {"axis": -1, "num": 2})
    yield Case("SPLIT", [c(-1), x(3, 4)], [y(), y()], {"numSplits": 2})
    yield Case("SPLIT_V", [x(3, 4), c([-1, 1]), c(1)], [y(), y()], {"numSplits": 2})
    yield Case("PAD", [x(2, 3), c([[1, 0], [0, 2]])], [y()])
    yield Case("PADV2", [x(2, 3), c([[1, 0], [0, 2]], "int64"), x(1)], [y()])
    yield Case("PADV2", [x(2, 3), c([[1, 0], [0, 2]])], [y()])
    for mode in (0, 1):
        yield Case("MIRROR_PAD", [x(3, 4), c([[2, 1], [0, 3]])], [y()], {"mode": mode})
    yield Case("REVERSE_V2", [x(2, 3, 4), c([-1, 1])], [y()])
    yield Case("REVERSE_SEQUENCE", [x(4, 3), c([2, 0, 4])], [y()], {"seqDim": 0, "batchDim": 1})
    yield Case("SPACE_TO_DEPTH", [x(1, 4, 2, 3)], [y()], {"blockSize": 2})
    yield Case("DEPTH_TO_SPACE", [x(1, 2, 3, 8)], [y()], {"blockSize": 2})
    yield Case("SPACE_TO_BATCH_ND", [x(2, 3, 4, 2), c([2, 3]), c([[1, 0], [1, 1]])], [y()])
    yield Case("SPACE_TO_BATCH_ND", [x(2, 3, 2), c([2]), c([[1, 0]])], [y()])
    yield Case("BATCH_TO_SPACE_ND", [x(4, 2, 3, 2), c([2, 2]), c([[1, 0], [0, 2]])], [y()])
    if k.dtype not in ("float16", "bool", "uint32"):  # LiteRT takes these for float32
        yield Case("MATRIX_DIAG", [x(2, 3)], [y()])
        yield Case("MATRIX_SET_DIAG", [x(2, 3, 4), x(2, 3)], [y()])
    for op, shape in (("SELECT", (3, 3)), ("SELECT", (3,)), ("SELECT", ()), ("SELECT_V2", (3,))):
        yield Case(op, [Kind("bool").x(*shape), x(3, 3), x(3, 3)], [y()])
    for options in _each(alignCorners=(False, True), halfPixelCenters=(False, True)):
        for size in ([6, 8], [7, 1]):
            yield Case("RESIZE_NEAREST_NEIGHBOR", [x(1, 3, 4, 2), c(size)], [y()], options)


def selection(k):
    x, y, c = k.x, k.y, constant
    for op in COMPARISONS:
        yield Case(op, [x(40, 1, most=9), x(40, most=9)], [Tensor("bool")])
    for op in ("MAXIMUM", "MINIMUM"):
        yield Case(op, [x(4, 5), x(5)], [y()])
    for op, dtype in itertools.product(("ARG_MAX", "ARG_MIN"), ("int32", "int64")):
        options = {"outputType": getattr(schema.TensorType, dtype.upper())}
        yield Case(op, [x(3, 20, most=3), c([-1])], [replace(y(), dtype=dtype)], options)
        if k.is_float:
            values = np.array([[np.nan, 1, 2], [1, np.nan, 2], [2, np.nan, 1], [np.nan, np.nan, -np.inf]], k.dtype)
            for axis in (0, 1):
                yield Case(op, [Tensor(k.dtype, values), c(axis)], [Tensor(dtype)], options)
    for op in ("REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL"):
        yield Case(op, [x(3, 4, 2), c([-1, 0, 2])], [y()], {"table": "Reducer", "keepDims": op < "REDUCE_MB"})
    yield Case("TOPK_V2", [x(2, 20, most=4), c(5)], [y(), replace(y(), dtype="int32")])
    yield Case("TOPK_V2", [x(2, 9), c(3, "int16")], [y(), Tensor("int16")])
    yield Case("UNIQUE", [x(12, most=3)], [y(), replace(y(), dtype="int64")], {"idxOutType": 4})
    yield Case("WHERE", [x(3, 4, most=1)], [replace(y(), dtype="int64")])
    yield Case("SHAPE", [x(3, 4)], [replace(y(), dtype="int64")], {"outType": 4})
    yield Case("RANK", [x(3, 4)], [replace(y(), dtype="int32")])
    yield Case("BUCKETIZE", [x(30, most=4)], [replace(y(), dtype="int32")], {"boundaries": [-1.5, 0, 2, 2.5]})
    yield Case("BROADCAST_ARGS", [c([3, 1], k.dtype), c([4], k.dtype)], [y()])
    for name in ("SUM", "PROD", "MIN", "MAX"):
        yield Case(f"UNSORTED_SEGMENT_{name}", [x(4, 2, most=9), c([2, -1, 0, 2]), c(4)], [y()])
    yield Case("SEGMENT_SUM", [x(4, 2), c([0, 0, 1, 1])], [y()])


def pointwise(k):
    x, y = k.x, k.y
    unary = "ABS NEG SIGN SQUARE CEIL FLOOR ROUND SIN COS EXP ELU RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH"
    for op in (*unary.split(), "LOGICAL_NOT"):
        yield Case(op, [x(64)], [y()])
    for op in ("SQRT", "RSQRT", "LOG"):  # near 0, LiteRT's table for int16 is too coarse
        yield Case(op, [x(64, least=int(20 / k.unit))], [y()])
    yield Case("LOGISTIC", [x(64)], [y(1 / 128 if k.unit < 1 else 1 / 256, -128)])
    yield Case("TANH", [x(64)], [y(1 / 128, 0)])
    for approximate in (False, True):
        yield Case("GELU", [x(64)], [y()], {"approximate": approximate})
    for options in ({"alpha": 0.3}, {"alpha": 1.5}, {"alpha": -0.5}, {"absent": True}):
        yield Case("LEAKY_RELU", [x(64)], [y()], options)
    yield Case("PRELU", [x(8, 8), Kind("int8 equal").x(8) if k.unit < 1 else x(8)], [y(0.2)])
    for op, activation in itertools.product(("ADD", "SUB", "MUL", "DIV"), range(4)):
        a, b = x(8, 8), x(8, least=9) if op == "DIV" else x(8)
        if op == "DIV" and k.scales:
            a.data[(a.zero - 9 < a.data) & (a.data < a.zero)] = a.zero  # LiteRT's tiny negative quotients overflow
        if op == "MUL" and k.dtype == "uint32" and activation == 2:
            continue  # it has no -1
        yield Case(op, [a, b], [y(0.2 if op == "MUL" else None)], {"fusedActivationFunction": activation})
    for op in ("ADD", "SUB", "MUL"):
        yield Case(op, [x(64), x(64)], [y()], {"absent": True})
    for op in ("FLOOR_DIV", "FLOOR_MOD"):
        divisor = x(8, least=1, most=9)
        divisor.data[::2] *= np.array(-1).astype(k.dtype)
        yield Case(op, [x(8, 8), divisor], [y()])
    yield Case("POW", [x(16, least=1, most=5), x(16, least=0, most=5)], [y()])
    yield Case("SQUARED_DIFFERENCE", [x(8, 8, most=99), x(8, most=99)], [y(0.4)])
    for op in ("ATAN2", "LOGICAL_AND", "LOGICAL_OR", "BITWISE_XOR"):
        yield Case(op, [x(32), x(32)], [y()])
    yield Case("RIGHT_SHIFT", [x(32), x(32, most=40)], [y()])
    yield Case("ADD_N", [x(9), x(9), x(9)], [y()])
    yield Case("RANGE", [constant(n, k.dtype) for n in (1, 9, 3)], [y()])
    if k.dtype == "float32":
        for bounds in ((0, 1, 0.01), (0.1, 0.4, 0.1), (1, 0, -0.1)):
            yield Case("RANGE", [constant(n, k.dtype) for n in bounds], [y()])
        tenths = np.arange(-20, 20, dtype=k.dtype) / 2
        yield Case("FLOOR_DIV", [Tensor(k.dtype, tenths), constant(0.1, k.dtype)], [y()])


def conversion(k):
    x = k.x
    for dtype in (
        "float32",
        "float16",
        "float64",
        "bool",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
    ):
        source = x(16)
        if k.is_float:
            source.data[:9] = np.nan, np.inf, -np.inf, 256.2, -129.5, 6e4, -6e4, -0.0, -1.5
        yield Case("CAST", [source], [replace(k.y(), dtype=dtype)])
    for dtype in ("uint8", "int16", "int32", "int64"):
        yield Case(
            "BITCAST",
            [x(2, max(np.dtype(dtype).itemsize // np.dtype(k.dtype).itemsize, 1))],
            [replace(k.y(), dtype=dtype)],
        )
    yield Case("DEQUANTIZE", [x(32)], [Tensor("float32")])
    for kind in ("int8", "uint8", "int16", "int32") if k.is_float or k.scales else ():
        yield Case("QUANTIZE", [x(64)], [Kind(f"{kind} unequal", 1).y()])
    if k.scales == "equal":
        yield Case("DEQUANTIZE", [replace(x(2, 3), scale=[0.1, 0.2, 0.3], axis=1)], [Tensor("float32")])
        yield Case("QUANTIZE", [Kind("float32").x(2, 3)], [replace(k.y(), scale=[0.1, 0.2, 0.3], axis=1, shape=(2, 3))])
    for bits, low in ((8, -3.0), (3, 0.0), (16, -1.0)) if k.dtype == "float32" else ():
        yield Case("FAKE_QUANT", [x(32)], [k.y()], {"min": low, "max": 2.5, "numBits": bits})


def reduction(k):
    x, y, c = k.x, k.y, constant
    for op, axes, keep in itertools.product(("MEAN", "SUM"), ([1, 2], [-1, 3], []), (False, True)):
        yield Case(op, [x(2, 3, 4, 5), c(axes)], [y()], {"table": "Reducer", "keepDims": keep})
    yield Case("REDUCE_PROD", [x(9, 2, most=40), c(1)], [y()], {"table": "Reducer"})
    for options in _each(exclusive=(False, True), reverse=(False, True)):
        yield Case("CUMSUM", [x(3, 4), c(-1)], [y()], options)
    for options in ({"beta": 1.0}, {"beta": 0.4}, {"beta": 0.0}, {"absent": True}):
        yield Case("SOFTMAX", [x(4, 9)], [y(1 / 128 if k.unit < 1 else 1 / 256, -128)], options)
    if k.scales and k.unit == 1:
        yield Case("SOFTMAX", [x(4, 9)], [Tensor("int16", None, 2**-16, -(2**15))], {"beta": 1.0})
    yield Case("LOG_SOFTMAX", [x(4, 9)], [y(1 / 16, 127)])
    yield Case("L2_NORMALIZATION", [x(4, 9)], [y(1 / 128, 0)], {"table": "L2Norm"})
    for beta in (0.5, 0.75, 1.0):
        options = {"radius": 2, "bias": 1.5, "alpha": 0.3, "beta": beta}
        yield Case("LOCAL_RESPONSE_NORMALIZATION", [x(1, 2, 2, 7)], [y()], options)


def windows(k):
    x, y = k.x, k.y
    window = {"table": "Pool2D", "strideH": 2, "strideW": 1, "filterHeight": 3, "filterWidth": 2}
    for op in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"):
        for options in _each(padding=(0, 1), fusedActivationFunction=(0, 2, 3) if k.is_float or k.y().scale else [0]):
            yield Case(op, [x(1, 6, 5, 2)], [y()], window | options)
        yield Case(op, [x(1, 2, 1, 2)], [y()], window)
    for options in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
        for size in ([6, 8], [7, 3], [1, 1], [3, 100]):
            yield Case("RESIZE_BILINEAR", [x(1, 3, 4, 2), constant(size)], [y()], options)


def matmuls(k):
    x, y, steps = k.x, k.y, {"strideH": 2, "strideW": 1}
    for activation, per_channel in ((0, True), (1, False), (2, True), (3, False)):
        fused = {"fusedActivationFunction": activation}
        options = steps | fused | {"padding": activation % 2, "dilationWFactor": 1 + activation // 2}
        a = x(2, 5, 7, 4)
        yield Case(
            "CONV_2D", [a, *k.layer(a, 6, 3, 2, 4 - 2 * (activation == 2), per_channel=per_channel)], [y()], options
        )
        layer = k.layer(a, 1, 3, 2, 8, axis=3, per_channel=per_channel)
        yield Case("DEPTHWISE_CONV_2D", [a, *layer], [y()], options | {"depthMultiplier": 2})
        layer = k.layer(a, 3, 4 if activation % 2 else 28, per_channel=per_channel)
        yield Case("FULLY_CONNECTED", [a, *layer], [y()], fused | {"keepNumDims": bool(activation % 2)})
        w, bias = k.layer(a, 3, 3, 2, 4, per_channel=per_channel)
        shape = constant([2, 11, 8, 3] if activation % 2 else [2, 9 + activation // 2, 7, 3])
        yield Case("TRANSPOSE_CONV", [shape, w, a, bias], [y()], steps | fused | {"padding": activation % 2})
    a = x(3, 8)
    w, bias = k.layer(a, 5, 8)
    yield Case("FULLY_CONNECTED", [a, w, None], [y()])
    if k.scales:
        # LiteRT adds a bias to the accumulator as it is stored.
        yield Case("FULLY_CONNECTED", [a, w, replace(bias, scale=None)], [y()])
        yield Case("FULLY_CONNECTED", [a, w, replace(bias, scale=bias.scale * 3)], [y()])
        yield Case("FULLY_CONNECTED", [a, replace(w, scale=w.scale * (np.arange(w.scale.size) != 1)), bias], [y()])
        yield Case("FULLY_CONNECTED", [a, replace(w, zero=w.zero + 9), bias], [y()])
        image = x(1, 3, 3, 4)
        for op, shape, axis in (("CONV_2D", (2, 2, 2, 4), 0), ("DEPTHWISE_CONV_2D", (1, 2, 2, 4), 3)):
            taps, shift = k.layer(image, *shape, axis=axis)
            yield Case(op, [image, replace(taps, zero=taps.zero + 9), shift], [y()], steps)
        if k.middle:
            yield Case("FULLY_CONNECTED", [a, w, bias], [Kind("int16 equal").y()])
    for options in _each(adjX=(False, True), adjY=(False, True)):
        yield Case("BATCH_MATMUL", [x(2, 1, 4, 4), x(3, 4, 4)], [y(0.6)], options)
    if k.dtype == "int8":
        yield Case("BATCH_MATMUL", [x(2, 4), x(4, 3)], [replace(y(), dtype="int32")])
    for padding in (0, 1):
        options = steps | {"table": "Conv3D", "strideD": 1, "padding": padding, "fusedActivationFunction": padding}
        a, w = x(1, 3, 4, 4, 2), x(2, 2, 2, 2, 3, constant=True)
        yield Case("CONV_3D", [a, w, x(3, constant=True)], [y()], options | {"dilationDFactor": 2})
        shape = constant([1, 3 + padding, 8, 4 + 2 * padding, 2])
        yield Case(
            "CONV_3D_TRANSPOSE",
            [shape, w, x(1, 3, 4, 4, 3), x(2, constant=True)],
            [y()],
            options | {"dilationWFactor": 2},
        )


def hybrid(k):
    """Float activations, and weights with one scale or with unequal ones for their channels."""
    if (k.dtype, k.scales) not in (("int8", "equal"), ("int8", "unequal"), ("uint8", "equal")):
        return
    reals, y, steps = Kind("float32"), Tensor("float32"), {"strideH": 1, "strideW": 1}

    def weights(*shape, axis=0, zero=0):
        scale = np.float32(k.random.uniform(0.01, 0.02, shape[axis] if k.scales == "unequal" else ()))
        codes = k.random.integers(-127, 128, shape).astype("int8").view(k.dtype)
        return constant(codes, k.dtype, scale, zero, axis * scale.ndim)

    a, bias = reals.x(2, 3, 3, 4, least=-10, most=1), reals.x(4, constant=True)
    for activation in (0, 1, 4):
        fused = {"fusedActivationFunction": activation}
        yield Case(
            "FULLY_CONNECTED", [a, weights(4, 4), bias], [y], fused | {"asymmetricQuantizeInputs": activation == 1}
        )
    yield Case("CONV_2D", [a, weights(4, 2, 2, 4, zero=9), bias], [y], steps)
    if k.scales == "unequal":  # LiteRT's kernel reads a scale for each channel in any case
        yield Case("DEPTHWISE_CONV_2D", [a, weights(1, 2, 2, 4, axis=3), bias], [y], steps | {"depthMultiplier": 1})
    yield Case("TRANSPOSE_CONV", [constant([2, 3, 3, 4]), weights(4, 2, 2, 4), a, bias], [y], steps)
    if k.scales == "equal":
        yield Case("BATCH_MATMUL", [replace(a, data=a.data[0]), weights(4, 5)], [y])
    yield Case("EMBEDDING_LOOKUP", [constant([2, 0]), weights(3, 4)], [y])


FAMILIES = [movement, selection, pointwise, conversion, reduction, windows, matmuls, hybrid]
