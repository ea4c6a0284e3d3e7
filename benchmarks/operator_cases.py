"""One node of each family of ONNX's operators, at a size that real models have."""

from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

IMAGE, LAST, TOKENS = (1, 64, 112, 112), (1, 112, 112, 64), (8, 128, 768)  # channels first, channels last, and text


class Input(NamedTuple):
    """Seeded numbers: normal floats, or integers below `end`. Any other operand is a constant."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    end: int = 100

    def array(self, random):
        if "float" in self.dtype:
            return random.standard_normal(self.shape).astype(self.dtype)
        return random.integers(0, 2 if self.dtype == "bool" else self.end, self.shape).astype(self.dtype)


class Weights(Input):
    def array(self, random):
        values = super().array(random)
        return values / np.float32(np.sqrt(np.prod(self.shape[1:]))) if self.dtype == "float32" else values


class Case:
    def __init__(self, op, *operands, outputs=1, **attributes):
        self.op, self.operands, self.outputs, self.attributes = op, operands, outputs, attributes

    def __str__(self):
        shapes = (f"{x.dtype}{list(x.shape)}".removeprefix("float32") for x in self.operands if isinstance(x, Input))
        constants = (str(x) for x in self.operands if isinstance(x, list))
        return " ".join([self.op, *list(shapes)[:2], *constants, *(f"{k}={v}" for k, v in self.attributes.items())])

    def model_and_feed(self):
        random, names, feed, constants = np.random.default_rng(0), [], {}, []
        for number, x in enumerate(self.operands):
            names.append("" if x is None else f"x{number}")
            if type(x) is Input:
                feed[names[-1]] = x.array(random)
            elif x is not None:
                array = x.array(random) if isinstance(x, Weights) else np.asarray(x)
                constants.append(
                    numpy_helper.from_array(array.astype("f") if array.dtype == float else array, names[-1])
                )
        inputs = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feed.items()
        ]
        results = [f"y{n}" for n in range(self.outputs)]
        node = helper.make_node(self.op, names, results, **self.attributes)
        graph = helper.make_graph(
            [node], "case", inputs, list(map(helper.make_empty_tensor_value_info, results)), constants
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9), feed


def _elementwise():
    x = Input(IMAGE)
    unary = ("Relu", "Sigmoid", "Tanh", "Exp", "Erf", "Gelu", "Softplus", "Mish", "Elu", "HardSwish", "Sin", "Tan")
    yield from (Case(op, x) for op in (*unary, "Atan", "Sinh", "Asinh", "Round", "Sign", "IsNaN"))
    for dtype in ("float32", "int32", "int64"):
        y = Input(IMAGE, dtype)
        yield from (Case(op, y, y) for op in ("Add", "Mul", "Max", "Less"))
        yield from (Case(op, y, np.array(3, dtype)) for op in ("Div", "Pow"))
        yield Case("Mod", y, np.array(7, dtype), fmod=int(dtype == "float32"))
        yield Case("Where", Input(IMAGE, "bool"), y, y)
    yield Case("Pow", Input(IMAGE), Input(IMAGE))
    yield from (
        Case("Add", Input(shape), Input(other))
        for shape, other in ((IMAGE, (64, 1, 1)), (LAST, (64,)), ((512, 512, 3), (3,)))
    )
    yield Case("BitwiseAnd", Input(IMAGE, "uint8"), Input(IMAGE, "uint8"))
    yield Case("And", Input(IMAGE, "bool"), Input(IMAGE, "bool"))
    for source, result in (("uint8", "float32"), ("float32", "int64"), ("int64", "float32"), ("float32", "float16")):
        yield Case("Cast", Input(IMAGE, source), to=helper.np_dtype_to_tensor_dtype(np.dtype(result)))
    yield Case("QuantizeLinear", x, 0.1, np.uint8(128))
    yield Case("DequantizeLinear", Input(IMAGE, "uint8"), 0.1, np.uint8(128))
    yield Case("DynamicQuantizeLinear", x, outputs=3)


def _movement():
    for dtype in ("float32", "uint8", "int64"):
        x, last = Input(IMAGE, dtype), Input(LAST, dtype)
        yield Case("Transpose", x, perm=[0, 2, 3, 1])
        yield Case("Transpose", last, perm=[0, 3, 1, 2])
        yield Case("Transpose", Input((1, 512, 512, 3), dtype), perm=[0, 3, 1, 2])
        yield Case("Transpose", Input((1, 3, 512, 512), dtype), perm=[0, 2, 3, 1])
        yield from (Case("Concat", y, y, axis=axis) for y, axis in ((x, 1), (last, 3)))
        yield Case("Slice", x, [0, 0], [112, 112], [2, 3], [2, 2])
        yield Case("Pad", x, [0, 0, 1, 1] * 2)
        yield Case("Gather", Input((30000, 256), dtype), Input((8, 128), "int64", 30000))
        yield Case("Gather", Input((1024, 1000), dtype), Input((300,), "int64", 1000), axis=1)
    x, rows = Input(IMAGE), Input((1024, 768))
    yield Case("Transpose", Input((8, 128, 12, 64)), perm=[0, 2, 1, 3])
    yield Case("Transpose", Input((1024, 1024)))
    yield from (Case("Pad", x, [0, 0, 3, 3] * 2, mode=mode) for mode in ("reflect", "edge"))
    yield Case("Slice", x, [-1], [-200], [3], [-1])
    yield Case("Split", Input(TOKENS), outputs=3, axis=2, num_outputs=3)
    yield Case("Tile", Input((1, 64, 28, 28)), [1, 1, 4, 4])
    yield Case("Expand", Input((8, 128, 1)), list(TOKENS))
    yield from (Case("DepthToSpace", x, blocksize=2, mode=mode) for mode in ("DCR", "CRD"))
    yield Case("SpaceToDepth", x, blocksize=2)
    yield Case("Trilu", Input((12, 256, 256)))
    yield Case("GatherElements", rows, Input((1024, 256), "int64", 768), axis=1)
    yield Case("GatherND", rows, Input((100000, 2), "int64", 768))
    yield Case("ScatterElements", rows, Input((1024, 64), "int64", 768), Input((1024, 64)), axis=1, reduction="add")
    yield Case("ScatterND", rows, Input((4096, 1), "int64", 1024), Input((4096, 768)), reduction="add")
    yield Case("OneHot", Input((8, 128), "int64", 1000), 1000, [0.0, 1.0])
    yield Case("Compress", rows, Input((1024,), "bool"), axis=0)
    yield Case("NonZero", Input((512, 512), "bool"))
    yield Case("ReverseSequence", Input((128, 8, 768)), Input((8,), "int64", 128))


def _reductions():
    for x, axes in ((IMAGE, [2, 3]), (IMAGE, [1]), (LAST, [1, 2]), (LAST, [3]), (IMAGE, [0, 1, 2, 3])):
        yield from (Case(op, Input(x), axes) for op in ("ReduceMean", "ReduceMax"))
        yield Case("ReduceSum", Input(x, "int64"), axes)
    yield from (Case(op, Input(TOKENS), [2]) for op in ("ReduceL2", "ReduceLogSumExp", "ReduceProd"))
    for x, axis in (((1, 21, 256, 256), 1), ((1, 256, 256, 21), 3), ((8, 32000), 1), ((100000, 2), 1)):
        yield from (Case(op, Input(x), axis=axis) for op in ("ArgMax", "Softmax", "LogSoftmax"))
    yield from (
        Case("CumSum", Input(TOKENS, dtype), np.int64(axis)) for dtype in ("float32", "int64") for axis in (1, 2)
    )
    for shape, k in (((32, 1000), 5), ((1, 150000), 50), ((1, 25200), 1000), ((4096, 64), 8), ((1, 100000), 100000)):
        yield Case("TopK", Input(shape), [k], outputs=2)
    yield Case("Unique", Input((100000,), "int64", 5000), outputs=4)
    scales = [Weights((64,)), Weights((64,))]
    yield Case("LayerNormalization", Input(TOKENS), Weights((768,)), Weights((768,)))
    yield Case("InstanceNormalization", Input(IMAGE), *scales)
    yield Case("BatchNormalization", Input(IMAGE), *scales, Weights((64,)), np.ones(64))
    yield Case("LpNormalization", Input(TOKENS))
    yield Case("LRN", Input((1, 96, 54, 54)), size=5)


def _windows():
    x, small, same = Input(IMAGE), Input((1, 64, 56, 56)), {"pads": [1] * 4}
    for y in (x, Input(IMAGE, "uint8")):
        yield Case("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2], **same)
    yield Case("MaxPool", x, outputs=2, kernel_shape=[2, 2], strides=[2, 2])
    yield Case("MaxPool", Input((1, 256, 20, 20)), kernel_shape=[13, 13], pads=[6] * 4)
    yield Case("AveragePool", x, kernel_shape=[3, 3], **same)
    yield Case("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
    yield Case("GlobalAveragePool", Input((8, 2048, 7, 7)))
    yield from (Case("Resize", small, None, [1.0, 1, 2, 2], mode=mode) for mode in ("nearest", "linear", "cubic"))
    yield from (
        Case("Resize", Input((1, 56, 56, 64), t), None, [1.0, 2, 2, 1], mode="linear") for t in ("float32", "uint8")
    )
    yield Case("Resize", Input((1, 3, 720, 1280)), None, None, [1, 3, 224, 224], mode="linear", antialias=1)
    yield Case("GridSample", small, Input((1, 56, 56, 2)))
    regions = np.sort(np.random.default_rng(0).uniform(0, 56, (100, 2, 2)), 1).reshape(100, 4)
    yield Case("RoiAlign", small, regions, Input((100,), "int64", 1), output_height=7, output_width=7, sampling_ratio=2)
    yield Case("Col2Im", Input((1, 576, 3136)), [56, 56], [3, 3], **same)


def _layers():
    x, same = Input((1, 64, 56, 56)), {"pads": [1] * 4}
    yield Case("Conv", x, Weights((64, 64, 3, 3)), **same)
    yield Case("Conv", x, Weights((256, 64, 1, 1)))
    yield Case("Conv", x, Weights((64, 64, 3, 3)), dilations=[2, 2])
    yield from (Case("Conv", x, Weights((64, 64 // groups, 3, 3)), group=groups, **same) for groups in (16, 64))
    yield Case("Conv", x, Weights((1, 64, 3, 3)), **same)
    yield Case("Conv", Input((1, 256, 1500)), Weights((256, 256, 3)), pads=[1, 1])
    yield Case("Conv", Input((1, 256, 1500)), Weights((256, 1, 31)), group=256, pads=[15, 15])
    yield Case("Conv", Input((1, 32, 16, 28, 28)), Weights((32, 32, 3, 3, 3)), pads=[1] * 6)
    yield Case("ConvTranspose", x, Weights((64, 32, 4, 4)), strides=[2, 2], **same)
    yield Case("ConvTranspose", Input((1, 256, 200)), Weights((256, 128, 16)), strides=[8], pads=[4, 4])
    yield Case("ConvInteger", Input(x.shape, "uint8"), Weights((64, 64, 3, 3), "uint8"), **same)
    for rows in (1, 128):
        yield Case("MatMul", Input((rows, 768)), Weights((768, 3072)))
        yield Case("MatMulInteger", Input((rows, 768), "uint8"), Weights((768, 3072), "int8", 64))
    yield from (Case("MatMul", Input((96, 128, 64), t), Input((96, 64, 128), t)) for t in ("float32", "int32"))
    yield Case("MatMul", Input((1024, 1024)), Input((1024, 1)))
    yield Case("MatMul", Input((10000, 4, 4)), Input((10000, 4, 4)))
    yield Case("Gemm", Input((1, 1024)), Input((1024, 1024)), transB=1)
    yield Case("Einsum", Input((8, 128, 12, 64)), Input((8, 128, 12, 64)), equation="bqhd,bkhd->bhqk")
    for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        yield Case(
            op, Input((100, 1, 128)), Weights((1, gates * 128, 128)), Weights((1, gates * 128, 128)), hidden_size=128
        )


def _others():
    yield from (Case("DFT", Input((rows, length, 1)), onesided=1) for rows, length in ((300, 400), (1, 65536)))
    yield Case("STFT", Input((1, 160000, 1)), np.int64(160), Weights((512,)))
    yield Case("NonMaxSuppression", Input((1, 8400, 4)), Input((1, 80, 8400)), [100], [0.5], [2.5])
    yield Case("Det", Input((1000, 4, 4)))
    yield from (Case(op, Input(IMAGE)) for op in ("RandomNormalLike", "RandomUniformLike"))


FAMILIES = {x.__name__[1:]: x for x in (_elementwise, _movement, _reductions, _windows, _layers, _others)}
