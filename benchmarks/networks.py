"""Well-known architectures, spelled as exporters spell them, with seeded weights that keep activations non-zero."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

IMAGES = ("batch", 3, 224, 224)
RESNET50_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))  # each one's width, blocks and first stride


class Builder:
    """`net.Relu(x)` adds a node and gives its output's name. An operand that is not a name becomes a constant."""

    def __init__(self):
        self.nodes, self.constants, self.inputs, self.outputs = [], [], [], []
        self.random = np.random.default_rng(0)

    def __getattr__(self, operator):
        def add(*operands, **attributes):
            name = f"/{operator}_{len(self.nodes)}"
            names = [x if isinstance(x, str) else self.constant(x) for x in operands]
            self.nodes.append(helper.make_node(operator, names, [f"{name}_output"], name, **attributes))
            return f"{name}_output"

        return add

    def constant(self, data):
        array = np.asarray(data)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def normal(self, *shape, spread, mean=0.0):
        return self.random.standard_normal(shape, np.float32) * np.float32(spread) + np.float32(mean)

    def input(self, name, shape, element=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def output(self, name, x, shape):
        self.nodes.append(helper.make_node("Identity", [x], [name], f"/{name}"))
        self.outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def model(self):
        graph = helper.make_graph(self.nodes, "benchmark", self.inputs, self.outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def size(self, x, axis):
        """A size as a vector of one element."""
        return self.Unsqueeze(self.Gather(self.Shape(x), axis), [0])

    def conv(self, x, inputs, outputs, taps=1, stride=1, groups=1, gain=2.0, bias=True):
        depth = inputs // groups
        weights = [self.normal(outputs, depth, taps, taps, spread=(gain / (depth * taps * taps)) ** 0.5)]
        weights += [self.normal(outputs, spread=0.05)] if bias else []
        pads = [taps // 2 if taps % 2 else 0] * 4
        return self.Conv(x, *weights, kernel_shape=[taps] * 2, strides=[stride] * 2, pads=pads, group=groups)

    def linear(self, x, inputs, outputs, bias=True):
        x = self.MatMul(x, self.normal(inputs, outputs, spread=inputs**-0.5))
        return self.Add(self.normal(outputs, spread=0.05), x) if bias else x

    def norm(self, x, width):
        scale, shift = self.normal(width, spread=0.1, mean=1), self.normal(width, spread=0.05)
        return self.LayerNormalization(x, scale, shift, axis=-1, epsilon=1e-12)

    def reshaped(self, x, *tail):
        """The first two axes stay."""
        return self.Reshape(x, self.Concat(self.size(x, 0), self.size(x, 1), list(tail), axis=0))

    def attention(self, x, heads, mask=None):
        """Heads of 64. Its weights are those of the queries, the keys, the values and the output."""
        width = 64 * heads

        def project(perm):
            return self.Transpose(self.reshaped(self.linear(x, width, width), heads, 64), perm=perm)

        scores = self.Div(self.MatMul(project([0, 2, 1, 3]), project([0, 2, 3, 1])), 8.0)
        weights = self.Softmax(self.Add(scores, mask) if mask else scores, axis=-1)
        y = self.Transpose(self.MatMul(weights, project([0, 2, 1, 3])), perm=[0, 2, 1, 3])
        return self.linear(self.reshaped(y, width), width, width)

    def feed_forward(self, x, width):
        x = self.linear(x, width, 4 * width)
        return self.linear(self.Mul(self.Mul(x, self.Add(self.Erf(self.Div(x, 2**0.5)), 1.0)), 0.5), 4 * width, width)

    def classify(self, x, width):
        logits = self.Gemm(x, self.normal(1000, width, spread=width**-0.5), self.normal(1000, spread=0.05), transB=1)
        self.output("logits", logits, ("batch", 1000))
        return self.model()


def resnet50(stages=RESNET50_STAGES, pixels=224):
    net = Builder()

    def conv(x, inputs, outputs, taps=1, stride=1, scale=1.0):
        x = net.conv(x, inputs, outputs, taps, stride, bias=False)
        gamma, beta, mean, variance = (net.normal(outputs, spread=0.05, mean=m) for m in (scale, 0, 0, 1))
        return net.BatchNormalization(x, gamma, beta, mean, variance)

    x = net.Relu(conv(net.input("pixel_values", ("batch", 3, pixels, pixels)), 3, 64, 7, 2))
    x, channels = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            y = net.Relu(conv(net.Relu(conv(x, channels, width)), width, width, 3, stride))
            y = conv(y, width, 4 * width, scale=0.25)
            shortcut = x if channels == 4 * width else conv(x, channels, 4 * width, 1, stride, scale=0.8)
            x, channels = net.Relu(net.Add(y, shortcut)), 4 * width
    return net.classify(net.Flatten(net.GlobalAveragePool(x)), channels)


def mobilenetv2():
    net = Builder()

    def conv6(*arguments):
        return net.Clip(net.conv(*arguments), 0.0, 6.0)

    x, channels = conv6(net.input("pixel_values", IMAGES), 3, 32, 3, 2), 32
    stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for stage, (width, blocks, first_stride) in enumerate(stages):
        for block in range(blocks):
            hidden = 6 * channels if stage else channels
            y = conv6(x, channels, hidden) if stage else x
            y = conv6(y, hidden, hidden, 3, 1 if block else first_stride, hidden)
            y = net.conv(y, hidden, width, gain=0.25 if block else 1.0)
            x, channels = net.Add(x, y) if block else y, width
    return net.classify(net.Flatten(net.GlobalAveragePool(conv6(x, channels, 1280))), 1280)


def vit(layers=12, heads=12, pixels=224):
    """ViT-base with patches of 16 pixels."""
    net, width = Builder(), 64 * heads
    images = net.input("pixel_values", ("batch", 3, pixels, pixels))
    patches = net.Transpose(net.reshaped(net.conv(images, 3, width, 16, 16, gain=1.0), -1), perm=[0, 2, 1])
    token = net.Expand(net.normal(1, 1, width, spread=0.5), net.Concat(net.size(images, 0), [1, 1], axis=0))
    x = net.Add(net.Concat(token, patches, axis=1), net.normal(1, (pixels // 16) ** 2 + 1, width, spread=0.5))
    for _ in range(layers):
        x = net.Add(net.attention(net.norm(x, width), heads), x)
        x = net.Add(net.feed_forward(net.norm(x, width), width), x)
    return net.classify(net.Gather(net.norm(x, width), 0, axis=1), width)


def bert(layers=12, heads=12):
    """BERT-base, without its pooler."""
    net, width = Builder(), 64 * heads
    names = ("input_ids", "attention_mask", "token_type_ids")
    tokens, mask, types = (net.input(name, ("batch", "length"), TensorProto.INT64) for name in names)
    x = net.Add(*(net.Gather(net.normal(rows, width, spread=1), ids) for rows, ids in ((30522, tokens), (2, types))))
    x = net.norm(net.Add(x, net.Slice(net.normal(512, width, spread=1), [0], net.size(tokens, 1), [0])), width)
    is_padding = net.Sub(1.0, net.Cast(net.Unsqueeze(mask, [1, 2]), to=TensorProto.FLOAT))
    mask = net.Mul(is_padding, np.finfo(np.float32).min)
    for _ in range(layers):
        x = net.norm(net.Add(net.attention(x, heads, mask), x), width)
        x = net.norm(net.Add(net.feed_forward(x, width), x), width)
    net.output("last_hidden_state", x, ("batch", "length", width))
    return net.model()


def decoder(layers=4, heads=4, depth=64, vocabulary=4096):
    """A small language model of Llama's kind, with its KV cache as inputs and outputs."""
    net, width = Builder(), heads * depth

    def norm(x):
        root = net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), axes=[-1]), 1e-5))
        return net.Mul(net.normal(width, spread=0.1, mean=1), net.Div(x, root))

    def project(x):
        x = net.Reshape(net.linear(x, width, width, bias=False), [0, 0, heads, depth])
        return net.Transpose(x, perm=[0, 2, 1, 3])

    def rotated(x):
        low, high = net.Slice(x, [0], [depth // 2], [3]), net.Slice(x, [depth // 2], [depth], [3])
        return net.Add(net.Mul(x, cosines), net.Mul(net.Concat(net.Neg(high), low, axis=3), sines))

    def cached(x, name):
        x = net.Concat(net.input(f"past_key_values.{name}", ("batch", heads, "past", depth)), x, axis=2)
        net.output(f"present.{name}", x, ("batch", heads, "total", depth))
        return x

    tokens = net.input("input_ids", ("batch", "new"), TensorProto.INT64)
    past = net.Gather(net.Shape("past_key_values.0.key"), 2)
    total = net.Add(past, net.Gather(net.Shape(tokens), 1))
    positions = net.Unsqueeze(net.Range(past, total, 1), [1])
    mask = net.Where(net.LessOrEqual(net.Range(0, total, 1), positions), 0.0, -np.inf)
    angles = net.Mul(net.Cast(positions, to=TensorProto.FLOAT), np.tile(1e4 ** -np.arange(0, 1, 2 / depth), 2))
    cosines, sines = net.Cos(angles), net.Sin(angles)
    x = net.Gather(net.normal(vocabulary, width, spread=1), tokens)
    for layer in range(layers):
        y = norm(x)
        keys, values = cached(rotated(project(y)), f"{layer}.key"), cached(project(y), f"{layer}.value")
        scores = net.Mul(net.MatMul(rotated(project(y)), net.Transpose(keys, perm=[0, 1, 3, 2])), depth**-0.5)
        y = net.Transpose(net.MatMul(net.Softmax(net.Add(scores, mask), axis=-1), values), perm=[0, 2, 1, 3])
        x = net.Add(x, net.linear(net.Reshape(y, [0, 0, width]), width, width, bias=False))
        y = norm(x)
        gate, up = (net.linear(y, width, 3 * width, bias=False) for _ in range(2))
        x = net.Add(x, net.linear(net.Mul(net.Mul(gate, net.Sigmoid(gate)), up), 3 * width, width, bias=False))
    net.output("logits", net.linear(norm(x), width, vocabulary, bias=False), ("batch", "new", vocabulary))
    return net.model()


def detector(width=64, side=80, classes=80):
    """A detector's head, with a box for each cell of a feature map, and non-maximum suppression for each class."""
    net = Builder()
    x = net.conv(net.input("features", (1, width, side, side)), width, width, 3, gain=1.0)
    x = net.Mul(x, net.Sigmoid(x))
    scores = net.Sigmoid(net.Sub(net.Reshape(net.conv(x, width, classes, gain=4.0), [1, classes, -1]), 4.0))
    reach = net.Transpose(net.Reshape(net.Softplus(net.conv(x, width, 4)), [1, 4, -1]), perm=[0, 2, 1])
    cells = np.indices((side, side), np.float32).reshape(2, -1).T
    boxes = net.Add(net.Mul(reach, [-8.0, -8.0, 8.0, 8.0]), np.tile(cells, 2))
    kept = net.NonMaxSuppression(boxes, scores, [100], [0.45], [0.25])  # rows of image, class and box
    net.output("scores", net.GatherND(scores, kept), ("found",))
    net.output("boxes", net.GatherND(boxes, net.Gather(kept, [0, 2], axis=1)), ("found", 4))
    return net.model()


def matmul(size=2048):
    net = Builder()
    net.output("y", net.linear(net.input("x", (size, size)), size, size, bias=False), (size, size))
    return net.model()


def half_matmul(size):
    net = Builder()
    weights = numpy_helper.from_array(net.normal(size, size, spread=size**-0.5).astype(np.float16), "weights")
    net.constants.append(weights)
    net.output("y", net.MatMul(net.input("x", (size, size), TensorProto.FLOAT16), "weights"), (size, size))
    net.outputs[0].type.tensor_type.elem_type = TensorProto.FLOAT16
    return net.model()


def layers(nodes, width=32):
    """A deep, narrow residual network."""
    net = Builder()
    x = net.input("x", ("batch", width))
    for _ in range(nodes // 4):
        x = net.Add(x, net.Tanh(net.linear(x, width, width)))
    net.output("y", x, ("batch", width))
    return net.model()


def tangle(nodes, width=32):
    """Elementwise operators wired at random, so that few of their kernels are alike."""
    net = Builder()
    values = [net.input("x", ("batch", width))]
    for _ in range(nodes // 2):
        join, squash = net.random.choice(["Add", "Sub", "Mul", "Max"]), net.random.choice(["Tanh", "Sigmoid"])
        values.append(getattr(net, squash)(getattr(net, join)(values[-1], net.random.choice(values[-8:]))))
    net.output("y", values[-1], ("batch", width))
    return net.model()


def crops(nodes, width=32):
    """Each size is computed from the one before, and mentions it twice."""
    net = Builder()
    x = net.input("x", ("batch", width))
    for _ in range(nodes // 8):
        rows = net.size(x, 0)
        x = net.Slice(x, [0], net.Sub(rows, net.Div(rows, [4])), [0])
        x = net.Tanh(net.Pad(x, [1, 0, 2, 0], 0.5))
    net.output("y", x, (None, width))
    return net.model()
