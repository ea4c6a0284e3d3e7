"""Seeded ONNX models that combine operators as exporters do. ONNX Runtime decides which proposed nodes are valid."""

import random
from itertools import count

import numpy as np
from formats.onnx_support import run_onnxruntime
from onnx import helper, numpy_helper

EXAMPLE = {"n": 5, "m": 7}
END = 2**63 - 1
SHAPES = ["n", "n 4", "n m", "n m 4", "2 n m", "n 1 m", "m 18", "n 4 m", "n 4 m 6", "1 2 n m", "2 4 m n", "n 16 3 m"]
POINTWISE = "Relu Neg Abs Identity Tanh Sigmoid Erf LeakyRelu HardSigmoid Softplus Dropout Clip Clip Pow"
# Operands that were attributes before an opset.
MOVED = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}


class Rejected(Exception):
    pass


def element(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declared(name, x, shape=None):
    return helper.make_tensor_value_info(name, element(x.dtype), [None] * x.ndim if shape is None else shape)


def read_names(node):
    inner = [name for a in node.attribute for child in a.g.node for name in read_names(child)]
    return [*node.input, *inner]


class Maker:
    """Floats are multiples of a quarter, so that most sums are exact in any order."""

    def __init__(self, seed, dtype="f4"):
        self.random, self.numbers, self.dtype = random.Random(seed), np.random.default_rng(seed), np.dtype(dtype)
        self.pick, self.between = self.random.choice, self.random.randint
        self.opset, self.names = self.pick([11, 12, 13, 17, 18, 21]), (f"v{i}" for i in count())
        self.inputs = {f"x{i}": self.pick(SHAPES).split() for i in range(self.between(1, 3))}
        self.examples, self.nodes, self.constants = self.feed(EXAMPLE), [], []
        self.pool, self.depth = list(self.inputs), 0

    def array(self, shape):
        return np.asarray(self.numbers.integers(-8, 9, shape) / 4, self.dtype)

    def feed(self, sizes):
        return {name: self.array([int(sizes.get(n, n)) for n in shape]) for name, shape in self.inputs.items()}

    def wrapped(self, graph):
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def model(self, steps):
        self.grow(steps)
        read = {name for node in self.nodes for name in read_names(node)}
        made = self.pool[len(self.inputs) :]
        outputs = [x for x in dict.fromkeys(made) if x not in read or self.random.random() < 0.15]
        inputs = [
            declared(name, self.examples[name], [int(n) if n.isdigit() else n for n in shape])
            for name, shape in self.inputs.items()
        ]
        results = list(map(helper.make_empty_tensor_value_info, outputs))
        return self.wrapped(helper.make_graph(self.nodes, "random", inputs, results, self.constants))

    def grow(self, steps):
        recipes = [self.pointwise, self.binary, self.view, self.sliced, self.sized, self.reduced, self.matmul]
        recipes += [self.windowed, self.indexed, self.integral, self.view, self.binary, self.normalized]
        recipes += [self.quantized, self.quantized, self.masked, self.rotated]
        recipes += [self.branch, self.loop, self.scan] * (self.depth < 2)
        for _ in range(steps * 4):
            state = list(self.nodes), list(self.pool), self.depth
            try:
                result = self.pick(recipes)(self.pick(self.pool[-2:] * 3 + self.pool))
                if self.examples[result].dtype != self.dtype:
                    result = self.op("Cast", result, to=element(self.dtype))
                self.pool.append(result)
                if not (steps := steps - 1):
                    return
            except Rejected:
                self.nodes, self.pool, self.depth = state

    def op(self, kind, *operands, results=1, **attributes):
        if "axes" in attributes and self.opset >= MOVED.get(kind, 18 if "Reduce" in kind else 99):
            operands = (*operands, attributes.pop("axes"))
        names = [x if isinstance(x, str) else self.constant(x) for x in operands]
        outputs = [next(self.names) for _ in range(results)]
        node = helper.make_node(kind, names, outputs, **attributes)
        inner = {x for a in node.attribute for x in defined_names(a.g)}
        feed = {name: self.examples[name] for name in read_names(node) if name and name not in inner}
        ports = [declared(name, x) for name, x in feed.items()], map(helper.make_empty_tensor_value_info, outputs)
        try:
            arrays = run_onnxruntime(self.wrapped(helper.make_graph([node], "node", *ports)), feed)
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise Rejected from error
        if any(not 0 < x.size < 20000 or x.ndim > 5 or not (abs(x.astype(float)) < 2000).all() for x in arrays):
            raise Rejected
        self.nodes.append(node)
        self.examples.update(zip(outputs, arrays))
        return outputs[0] if results == 1 else outputs

    def constant(self, x):
        name = next(self.names)
        self.examples[name] = np.asarray(x, self.dtype if isinstance(x, float) else None)
        self.constants.append(numpy_helper.from_array(self.examples[name], name))
        return name

    def shape(self, x):
        return self.examples[x].shape

    def axis(self, x):
        if not (rank := len(self.shape(x))):
            raise Rejected
        return self.between(-rank, rank - 1)

    def size(self, x=None, axis=None):
        """A vector of one size, with some arithmetic unless the tensor is given."""
        source = x or self.pick(self.pool)
        size = self.op("Gather", self.op("Shape", source), [self.axis(source) if axis is None else axis])
        for _ in range(0 if x else self.between(0, 2)):
            kind = self.pick(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"])
            other = self.size(source) if kind not in ("Div", "Mod") and self.between(0, 1) else None
            size = self.op(kind, size, other or [self.pick([1, 2, 2, 3, -2])])
        return size

    def vector(self, *sizes):
        return self.op("Concat", *(n if isinstance(n, str) else [n] for n in sizes), axis=0)

    def pointwise(self, x):
        kind = self.pick(POINTWISE.split())
        extra = {"Clip": [self.pick(["", -1.0, 0.0, 1.0]), self.pick([0.5, 6.0, -0.5])], "Pow": [self.pick([1.0, 2.0])]}
        return self.op(kind, x, *extra.get(kind, ()))

    def binary(self, x):
        weights = self.array([n if n % 2 == 0 and self.between(0, 1) else 1 for n in self.shape(x)])
        other = self.pick([self.pick(self.pool), self.pick(self.pool), weights, self.pick([0.0, 1.0, -1.0, 0.5])])
        pair = self.random.sample([x, other], 2)
        kind = self.pick(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Mean", "Where"])
        if kind == "Where":
            return self.op(kind, self.op("Less", self.pick(self.pool), 0.3), *pair)
        return self.op(kind, *pair)

    def view(self, x):
        axis, rank = self.axis(x), len(self.shape(x))
        match self.between(0, 8):
            case 0 | 1:
                return self.op("Transpose", x, perm=self.random.sample(range(rank), rank))
            case 2:
                return self.op("Unsqueeze", x, axes=[axis])
            case 3:
                return self.op("Squeeze", x, axes=[axis])
            case 4:
                return self.op("Flatten", x, axis=axis)
            case 5:
                return self.op("Concat", *self.random.sample([x, x, self.pick(self.pool)], 2), axis=axis)
            case 6:
                parts = self.op("Split", x, axis=axis, results=2, **{"num_outputs": 2} if self.opset >= 18 else {})
                self.pool.append(parts[0])
                return parts[1]
            case 7:
                return self.op("Tile", x, [self.pick([1, 1, 2]) for _ in range(rank)])
        pads = [self.pick([0, 0, 0, 1, 2]) for _ in range(2 * rank)]
        return self.op("Pad", x, pads, self.pick([0.0, 1.0]), mode=self.pick(["constant", "constant", "edge"]))

    def sliced(self, x):
        step = self.pick([1, 1, 1, 2, 3, -1, -2])
        start = self.pick([[0], [1], [2], [-1], [-3], self.size()])
        end = self.pick([[END if step > 0 else -END], [-1], [3], [0], self.size()])
        return self.op("Slice", x, start, end, [self.axis(x)], [step])

    def sized(self, x):
        rank = len(self.shape(x))
        match self.between(0, 5):
            case 0 | 1:
                sizes = [self.size(x, axis) for axis in self.random.sample(range(rank), self.between(0, rank))]
                sizes += self.pick([[-1], [-1], [-1, 2], [1, -1]])
                return self.op("Reshape", x, self.vector(*self.random.sample(sizes, len(sizes))))
            case 2:
                return self.op("Expand", x, self.vector(self.size(), *[1] * self.between(0, rank)))
            case 3:
                start = self.pick([0, 1, self.op("Squeeze", self.size(), axes=[0])])
                return self.op("Range", start, self.op("Squeeze", self.size(), axes=[0]), self.pick([1, 2, -1]))
            case 4:
                pads = [self.pick([0, 0, self.size()]) for _ in range(2 * rank)]
                return self.op("Pad", x, self.vector(0, *pads[1:]))
        return self.op("Mul", x, self.op("Cast", self.size(), to=element(self.dtype)))

    def reduced(self, x):
        kind = "Reduce" + self.pick(["Sum", "Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare"])
        axes = sorted({self.axis(x) % len(self.shape(x)) for _ in range(self.between(1, 2))})
        return self.op(kind, x, axes=axes, keepdims=self.between(0, 1))

    def normalized(self, x):
        axis, shape = self.axis(x), self.shape(x)
        match self.between(0, 4):
            case 0:
                return self.op(self.pick(["Softmax", "LogSoftmax"]), x, axis=axis)
            case 1:
                return self.op("CumSum", x, axis, exclusive=self.between(0, 1), reverse=self.between(0, 1))
            case 2:
                parameters = [self.array(shape[1:2]) for _ in range(3)]
                return self.op("BatchNormalization", x, *parameters, abs(self.array(shape[1:2])) + 1)
            case 3:
                centred = self.op("Sub", x, self.op("ReduceMean", x, axes=[axis]))
                variance = self.op("ReduceMean", self.op("Pow", centred, 2.0), axes=[self.pick([axis, axis, -1])])
                return self.op("Div", centred, self.op("Sqrt", self.op("Add", variance, 0.25)))
        keys = self.op("Transpose", x, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
        scores = self.op("Mul", self.op("MatMul", x, keys), 0.125)
        scores = self.binary(scores) if self.between(0, 1) else scores
        return self.op("MatMul", self.op("Softmax", scores, axis=self.pick([-1, -1, -2])), x)

    def matmul(self, x):
        self.axis(x)
        inner = self.shape(x)[-1]
        if inner % 2 or self.between(0, 1):
            other = self.pick(self.pool)
            if self.between(0, 1):
                return self.op("MatMul", x, self.pick([other, self.op("Transpose", other)]))
            return self.op("Gemm", x, other, transA=self.between(0, 1), transB=self.between(0, 1), alpha=0.5)
        return self.op("MatMul", x, self.array(self.pick([[inner], [inner, 4], [inner, 18], [2, inner, 6]])))

    def windowed(self, x):
        shape = self.shape(x)
        if len(shape) < 3:
            raise Rejected
        taps, strides = ([self.between(1, most) for _ in shape[2:]] for most in (3, 2))
        window = {"strides": strides, "pads": [self.between(0, n - 1) for n in taps * 2]}
        groups = self.pick([1, 1, shape[1]])
        match self.between(0, 2) if shape[1] % 2 else self.between(0, 6):
            case 0:
                return self.op("MaxPool", x, kernel_shape=taps, **window)
            case 1:
                return self.op("AveragePool", x, kernel_shape=taps, count_include_pad=self.between(0, 1), **window)
            case 2:
                scales = np.array([1, 1, *(self.pick([0.5, 1, 2, 1.5]) for _ in taps)], "f4")
                return self.op("Resize", x, scales[:0], scales, mode=self.pick(["nearest", "linear"]))
            case 3:
                return self.op("ConvTranspose", x, self.array([shape[1], 2, *taps]), group=groups, **window)
        weights = self.array([self.pick([shape[1], 2 * groups]), shape[1] // groups, *taps])
        dilations = [self.pick([1, 1, 2]) for _ in taps]
        return self.op("Conv", x, weights, self.array(len(weights)), group=groups, dilations=dilations, **window)

    def indexed(self, x):
        axis, source = self.axis(x), self.pick(list(self.inputs))
        match self.between(0, 4):
            case 0:
                return self.op("Gather", x, self.pick([0, -1, [0], [1, 0], [[0, -1], [1, 1]]]), axis=axis)
            case 1:
                return self.op("GatherND", x, self.op("Transpose", self.op("NonZero", self.op("Less", x, 0.3))))
            case 2:
                return self.op("GatherElements", x, self.op("ArgMax", source, axis=axis), axis=axis)
            case 3:
                return self.op("ScatterND", x, [[0]], self.op("Neg", self.op("Gather", x, [-1])))
        return self.op("TopK", x, self.pick([[1], [2], self.size()]), axis=axis, results=2)[0]

    def integral(self, x):
        dtype = self.pick(["i4", "i8"])
        x = self.op("Cast", self.op("Mul", x, 3.3), to=element(dtype))
        for kind in self.random.choices(["Add", "Sub", "Mul", "Div", "Mod", "Max"], k=self.between(1, 3)):
            x = self.op(kind, x, np.array(self.pick([1, 2, 3, -2, -1, 4]), dtype))
        return x

    def quantized(self, x):
        parameters = self.pick([0.25, 0.5, 2**-6]), self.pick([np.uint8(0), np.uint8(131), np.int8(0), np.int8(-7)])
        x = self.op("DequantizeLinear", self.op("QuantizeLinear", x, *parameters), *parameters)
        follower = self.pick([self.view, self.sliced, self.windowed, self.matmul, self.pointwise, None, None])
        if follower:
            return follower(x)
        self.axis(x)
        is_conv, kind = len(self.shape(x)) > 2 and self.between(0, 1), self.pick(["i1", "u1"])
        shape = [6, self.shape(x)[1], *[3] * (len(self.shape(x)) - 2)] if is_conv else [self.shape(x)[-1], 6]
        codes, zeros = (self.numbers.integers(0, 256, n).astype(kind) for n in (shape, 6))
        scales = np.array(self.random.choices([2**-6, 2**-7], k=6), self.dtype)
        weights = self.op("DequantizeLinear", codes, scales, zeros * self.between(0, 1), axis=int(not is_conv))
        if is_conv:
            return self.op("Conv", x, weights, pads=[1] * 2 * (len(shape) - 2))
        return self.op("MatMul", x, weights)

    def masked(self, x):
        kind = self.pick(["Greater", "Equal", "Less"])
        mask = self.op(kind, x, self.pick([0.0, 0.5, x])) if self.examples[x].dtype == "f4" else self.op("Less", x, 0.3)
        match self.between(0, 4):
            case 0:
                mask = self.op(self.pick(["And", "Or", "Xor"]), mask, self.op("Less", self.pick(self.pool), 0.3))
            case 1:
                return self.op("Compress", x, self.op("Reshape", mask, [-1]))
            case 2:
                return self.op("Trilu", x, self.between(-1, 1), upper=self.between(0, 1))
            case 3:
                filled = self.op("ConstantOfShape", self.op("Shape", x), value=numpy_helper.from_array(self.array(1)))
                return self.op("Where", self.op("Not", mask), filled, x)
        return self.op("Mul", x, self.op("Cast", mask, to=element(self.dtype)))

    def rotated(self, x):
        lengths = self.op("Sub", self.size(x, axis := self.axis(x)), [1])
        if self.opset < 13:
            raise Rejected
        parts = self.op("Split", x, self.vector(*self.random.sample([lengths, 1], 2)), axis=axis, results=2)
        return self.op("Concat", self.op("Neg", parts[1]), parts[0], axis=axis)

    def body(self, parameters, finish):
        """A subgraph over parameters with these example values. `finish` gives its results."""
        outer, names = (self.nodes, self.pool), [next(self.names) for _ in parameters]
        self.examples.update(zip(names, parameters))
        self.nodes, self.depth = [], self.depth + 1
        self.pool = self.pool + [name for name in names if self.examples[name].dtype == self.dtype]
        self.grow(self.between(1, 2))
        outputs = [self.op("Identity", x) for x in finish(*names)]
        ports = ([declared(name, self.examples[name]) for name in side] for side in (names, outputs))
        graph = helper.make_graph(self.nodes, "body", *ports)
        (self.nodes, self.pool), self.depth = outer, self.depth - 1
        return graph

    def like(self, x):
        """The newest value that has the rank of `x`."""
        return [y for y in [x, *self.pool] if len(self.shape(y)) == len(self.shape(x))][-1]

    def branch(self, x):
        tested = (self.size(), [3]) if self.between(0, 1) else (self.op("ReduceSum", x, keepdims=0), 0.3)
        arms = {name: self.body([], lambda: [self.like(x)]) for name in ("then_branch", "else_branch")}
        return self.op("If", self.op("Less", *tested), **arms)

    def loop(self, x):
        def finish(step, going, a, b):
            going = self.pick([going, self.op("Less", step, 1)])
            return [going, self.pick([b, self.like(a), self.op("Concat", a, x, axis=0)]), a, self.pool[-1]]

        trips = self.pick([1, 3, self.op("Squeeze", self.op("Mod", self.size(), [4]), axes=[0])])
        graph = self.body([np.array(0), np.array(True), self.examples[x], self.examples[x]], finish)
        results = self.op("Loop", trips, True, x, x, body=graph, results=3)
        return self.pick(results if isinstance(trips, int) else results[:2])  # an empty stack has no agreed shape

    def scan(self, x):
        axis = self.axis(x) % len(self.shape(x))
        start = self.op("ReduceSum", x, axes=[axis], keepdims=0)
        graph = self.body([self.examples[start]] * 2, lambda state, row: [self.op("Sub", row, state), self.pool[-1]])
        layout = {"scan_input_axes": [axis], "scan_input_directions": [self.between(0, 1)]}
        return self.pick(self.op("Scan", start, x, body=graph, num_scan_inputs=1, results=2, **layout))


def defined_names(graph):
    inner = [name for node in graph.node for a in node.attribute for name in defined_names(a.g)]
    return [*(x.name for x in graph.input), *(name for node in graph.node for name in node.output), *inner]
