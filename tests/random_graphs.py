"""Seeded random graphs over every primitive and composite, for comparing two ways to run a graph.

    case = random_graph(seed)
    inputs = case.inputs({"n": 0, "m": 5}, special=True)
    assert_close(some_way_to_run(case.graph, inputs), evaluate(case.graph, inputs))

Every graph runs for all sizes of the symbols n and m, 0 and 1 included, and each symbol is an axis of some input.
Functions with a jump or a steep slope are applied only to values that no rounding has touched, and the rest are
kept moderate, so that two right answers are close.
"""

import math
import random
from dataclasses import dataclass, replace

import numpy as np

from chervil.ir import build, composites, control, dims, dtypes, ops
from chervil.ir.dims import Symbol
from chervil.ir.graph import Graph, Node, originating

N, M = Symbol("n"), Symbol("m")
DTYPES = ("float32", "float32", "float32", "float64", "int64", "int32", "int8", "uint8", "bool")
SIZES = ({"n": 3, "m": 5}, {"n": 1, "m": 1}, {"n": 0, "m": 2}, {"n": 2, "m": 0}, {"n": 1, "m": 18})

_SMOOTH = ("neg", "abs", "erf", "tanh", "sigmoid", "gelu", "gelu_tanh", "atan", "asinh")
_JUMPING = ("floor", "ceil", "round")
_STEEP = tuple(name for name in ops.FLOAT_FUNCTIONS if name not in _SMOOTH + _JUMPING)
_MAX_ELEMENTS = 4000


@dataclass(frozen=True)
class RandomGraph:
    graph: Graph
    seed: int

    def inputs(self, sizes, special=False):
        """Arrays for sizes such as {"n": 2, "m": 0}. With `special`, floats hold some NaN and infinities."""
        return random_inputs(self.graph, sizes, self.seed, special)


def random_graph(seed, steps=12, *, symbolic=True, regions=True, element_types=DTYPES, kinds=None):
    """`kinds` names the kinds of step, which may repeat to weight them."""
    kinds = [kind for kind in kinds or KINDS if regions or kind not in ("branch", "loop", "read_size")]
    maker = _Maker(random.Random(seed), element_types, kinds, [N, M] if symbolic else [2, 5])
    inputs = maker.parameters()
    maker.grow(steps)
    read = {x for value in maker.pool for x in value.node.inputs}
    outputs = [value for value in maker.pool[len(inputs) :] if value not in read or maker.random.random() < 0.1]
    outputs = outputs or maker.pool[-1:]
    names = tuple(f"y{position}" for position in range(len(outputs)))
    return RandomGraph(Graph(inputs, tuple(outputs), names, tuple(maker.effects)), seed)


def random_inputs(graph, sizes, seed=0, special=False):
    """Inputs for any graph, given a size for each symbol's name."""
    generator = np.random.default_rng(seed)
    arrays = []
    for value in graph.inputs:
        known = {symbol: sizes[symbol.name] for symbol in dims.symbols_of(*value.shape)}
        array = random_array(generator, value.dtype, [dims.evaluate(size, known) for size in value.shape])
        if special and dtypes.is_float(value.dtype) and array.size:
            count = min(3, max(1, array.size // 3))
            places = generator.choice(array.size, count, replace=False)
            array.flat[places] = generator.permutation([np.nan, np.inf, -np.inf])[:count]
        arrays.append(array)
    return arrays


def random_array(generator, dtype, shape):
    """Floats are odd multiples of 1/16 below 2 in size. Integers are small, or at times anywhere in their range."""
    dtype = np.dtype(dtype)
    if dtypes.is_float(dtype):
        return np.array((generator.integers(-16, 16, shape) + 0.5) / 8).astype(dtype)
    if dtype == dtypes.BOOL:
        return np.array(generator.random(shape) < 0.5)
    info = np.iinfo(dtype)
    small = generator.integers(max(info.min, -6), 7, shape, dtype)
    return np.where(generator.random(shape) < 0.1, generator.integers(info.min, info.max, shape, dtype, True), small)


def assert_close(actual, expected, tolerance=2e-4):
    """Types, integers, NaN and infinities must be equal. Other floats may differ by a share of the largest."""
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    for position, (got, wanted) in enumerate(zip(actual, expected)):
        if dtypes.is_narrow(wanted.dtype):
            got, wanted = got.astype(np.float32), wanted.astype(np.float32)
            np.testing.assert_array_equal(got, wanted, err_msg=f"output {position}")
        elif dtypes.is_float(wanted.dtype):
            share = max(tolerance, 0.05) if wanted.dtype.itemsize < 4 else tolerance
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=share * largest, err_msg=f"output {position}")
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=f"output {position}")


def _is_float(x):
    return dtypes.is_float(x.dtype)


def _dequantized(quantized, scale, zero):
    return build.mul(
        build.cast(build.sub(build.cast(quantized, np.int32), build.cast(zero, np.int32)), np.float32), scale
    )


def _in_blocks(size, seed):
    """A square matrix of small weights, whose products are exact."""
    rng, op = np.random.default_rng(seed), composites.Dequantize(5 if size % 2 else 4, size if size % 2 else 2, 8)
    codes = rng.integers(0, 32 if size % 2 else 256, (size, size // op.codes_per_byte), np.uint8)
    factors = (0.5 ** rng.integers(4, 7, (size, size // op.block)) for _ in range(1 + seed % 2))
    return build.transpose(build.apply(op, build.constant(codes), *(build.constant(x, "f4") for x in factors)), (1, 0))


def _is_number(x):
    return x.dtype != dtypes.BOOL


class _Maker:
    """Each `make_` method returns a new value, or None if the values so far do not suit it."""

    def __init__(self, source, element_types, kinds, free_sizes):
        self.random, self.kinds, self.free_sizes = source, kinds, free_sizes
        self.arrays = np.random.default_rng(source.getrandbits(32))
        self.dtypes = [dtypes.from_name(name) for name in element_types]
        self.pool, self.effects = [], []
        self.exact = {}

    def parameters(self):
        n, m = self.free_sizes
        choice = self.random.choice
        shapes = [choice([(n, m), (n, m, 4), (n, 4, m, 6), (n, 2, 5, m), (m, 3, n)])]
        shapes += [tuple(choice([1, 2, 3, 4, 6, 17, n, m]) for _ in range(choice([0, 1, 2, 2, 3]))) for _ in range(2)]
        types = [self.dtypes[0], choice(self.dtypes), choice(self.dtypes)]
        self.pool = [build.parameter(f"x{i}", dtype, shape) for i, (dtype, shape) in enumerate(zip(types, shapes))]
        return tuple(self.pool)

    def grow(self, steps):
        goal = len(self.pool) + steps
        for attempt in range(steps * 30):
            kind = self.random.choice(self.kinds)
            with originating(f"{kind}{attempt}"):
                value = getattr(self, f"make_{kind}")()
            if value is not None and value not in self.pool and value.rank <= 5 and self.is_modest(value):
                self.pool.append(value)
            if len(self.pool) == goal:
                break

    def is_modest(self, x):
        return dims.evaluate(x.type.size, dict.fromkeys(dims.symbols_of(*x.shape), 4)) <= _MAX_ELEMENTS

    def is_exact(self, x):
        """Whether every right way to compute it gives the same bits."""
        if x not in self.exact:
            moves = (ops.Reshape, ops.Transpose, ops.Broadcast, ops.Slice, ops.Pad, ops.Concat, ops.Gather, ops.Cast)
            keeps = isinstance(x.op, moves) or x.op.label in ("neg", "abs", "min", "max", "where", *_JUMPING)
            leaf = not x.node.inputs and getattr(x.op, "name", "") != "inner"
            self.exact[x] = not _is_float(x) or leaf or (keeps and all(map(self.is_exact, x.node.inputs)))
        return self.exact[x]

    def pick(self, suits=lambda x: True, rank=0):
        """A suitable value, more often a recent one; or a constant when there is none."""
        options = [x for x in self.pool if x.rank >= rank and suits(x)]
        if options:
            return options[-1] if self.random.random() < 0.6 else self.random.choice(options)
        return self.constant(self.dtypes[0], [3, 2, 4, 2][: max(rank, 1)])

    def constant(self, dtype, shape):
        if self.random.random() < 0.15:
            return build.constant(np.full(shape, self.random.choice([0, 1, 1, 2])).astype(dtype))
        return build.constant(random_array(self.arrays, dtype, shape))

    def filled(self, dtype, shape):
        """Constant data of any shape, repeated along the symbolic axes."""
        return build.broadcast(self.constant(dtype, [size if isinstance(size, int) else 1 for size in shape]), shape)

    def partner(self, x, dtype=None, exact=False):
        """A value that broadcasts to the shape of x."""
        dtype = dtype or x.dtype
        fitting = [
            y
            for y in self.pool
            if y.dtype == dtype
            and y.rank <= x.rank
            and all(own in (1, full) for own, full in zip(y.shape[::-1], x.shape[::-1]))
            and (self.is_exact(y) or not exact)
        ]
        if fitting and self.random.random() < 0.5:
            return self.random.choice(fitting)
        shape = [size if self.random.random() < 0.4 else 1 for size in x.shape]
        return self.filled(dtype, shape if self.random.random() < 0.7 else ())

    def axis(self, x):
        return self.random.randrange(x.rank)

    def reduction(self, x):
        products = [] if _is_float(x) else ["mul"]
        return self.random.choice(["min", "max", *(["add", "add", *products] if _is_number(x) else [])])

    def moderate(self, x):
        return x if self.is_exact(x) else build.elementwise("tanh", x)

    def make_unary(self):
        x = self.pick()
        if not _is_float(x):
            return build.elementwise(self.random.choice(["not", "neg", "abs"] if _is_number(x) else ["not"]), x)
        bounded = self.is_exact(x) and not any(isinstance(n.op, ops.Cast) for n in Graph((), (x,)).nodes)
        return build.elementwise(self.random.choice(_SMOOTH + (_JUMPING + _STEEP) * bounded), x)

    def make_binary(self):
        x = self.pick()
        kind = "f" if _is_float(x) else "i" if _is_number(x) else "b"
        names = [name for name, (count, kinds) in ops.SIGNATURES.items() if count == 2 and kind in kinds]
        name = self.random.choice(names + ["add", "mul"] * 2 * _is_number(x))
        if name == "pow":
            return build.elementwise(name, self.moderate(x), self.random.choice([0, 1, 2, 2, 3, 4]))
        if name == "div" and kind == "f":
            return build.div(x, self.random.choice([1, 2, 3, build.add(build.elementwise("abs", self.partner(x)), 1)]))
        jumps = name in ("rem", *ops.COMPARISONS)
        if jumps and not self.is_exact(x):
            return None
        return build.elementwise(name, *self.random.sample([x, self.partner(x, exact=jumps)], 2))

    def make_power(self):
        x = self.pick(lambda x: _is_float(x) and isinstance(x.op, ops.Input) and self.is_exact(x))
        return build.elementwise("pow", x, self.random.choice([-1, -0.5, 0.5, 1.5])) if _is_float(x) else None

    def make_where(self):
        x = self.pick()
        return build.where(self.partner(x, dtypes.BOOL), *self.random.sample([x, self.partner(x)], 2))

    def make_cast(self):
        x, dtype = self.pick(), self.random.choice(self.dtypes)
        if dtypes.is_integer(x.dtype) and dtypes.is_float(dtype):
            x = build.elementwise("rem", x, 5)
        return build.apply(ops.Cast(dtype), x) if self.is_exact(x) or dtypes.is_float(dtype) else None

    def make_sizes(self):
        x = self.pick(rank=1)
        shape = build.sizes(x.shape)
        y = build.elementwise(self.random.choice(["add", "sub", "mul", "div", "rem", "min"]), shape, 3)
        return build.sub(y, self.partner(y))

    def make_iota(self):
        x = self.pick(_is_number, rank=1)
        axis = self.axis(x)
        return build.add(x, build.cast(build.iota(x.shape[axis], axis, x.rank), x.dtype)) if _is_number(x) else None

    def make_reshape(self):
        x = self.pick()
        factors = [f for size in x.shape for f in ((2, size // 2) if size in (4, 6, 8, 12) else (size,))]
        if self.random.random() < 0.2:
            self.random.shuffle(factors)
        shape = []
        for factor in factors:
            shape.append(shape.pop() * factor if shape and self.random.random() < 0.4 else factor)
        if self.random.random() < 0.3:
            shape.insert(self.random.randint(0, len(shape)), 1)
        return build.apply(ops.Reshape(tuple(shape)), x)

    def make_transpose(self):
        x = self.pick(rank=2)
        return build.apply(ops.Transpose(tuple(self.random.sample(range(x.rank), x.rank))), x)

    def make_broadcast(self):
        x = self.pick()
        x = build.with_rank(x, x.rank + (1 not in x.shape))
        shape = [self.random.choice([1, 3, *self.free_sizes]) if size == 1 else size for size in x.shape]
        return build.apply(ops.Broadcast(tuple(shape)), x)

    def make_slice(self):
        x = self.pick(rank=1)
        axis, step = self.axis(x), self.random.choice([1, 1, 1, 2, -1, -2])
        size, skipped = x.shape[axis], self.random.choice([0, 1, 2])
        count = dims.ceildiv(dims.maximum(size - skipped - self.random.choice([0, 0, 1]), 0), abs(step))
        return build.slice_axis(x, axis, skipped if step > 0 else size - 1 - skipped, count, step)

    def make_pad(self):
        x = self.pick(rank=1)
        pads = [(self.random.choice([0, 0, 1]), self.random.choice([0, 0, 2])) for _ in x.shape]
        return build.apply(ops.Pad(tuple(pads)), x, self.constant(x.dtype, ()))

    def make_concat(self):
        x = self.pick(rank=1)
        axis = self.axis(x)
        other = self.filled(x.dtype, (*x.shape[:axis], self.random.choice([0, 1, 3]), *x.shape[axis + 1 :]))
        parts = [x, other, build.broadcast(self.partner(x), x.shape)]
        return build.concat(self.random.sample(parts, self.random.choice([2, 3])), axis)

    def indices(self, size, shape):
        """Indices into an axis of a fixed size: from data, evenly spaced, or any constants."""
        data = [x for x in self.pool if x.dtype.kind == "i" and x.rank <= 2]
        if shape is None and data and size < 100 and self.random.random() < 0.4:
            return build.elementwise("rem", self.random.choice(data), size)
        shape = self.random.choice([(), (1,), (2,), (2, 2)]) if shape is None else shape
        if self.random.random() < 0.5:
            return build.constant((np.arange(math.prod(shape)) % size).reshape(shape))
        return build.constant(self.arrays.integers(-size, size, shape))

    def make_gather(self):
        x = self.pick(rank=1)
        axis = self.axis(x)
        sizes = x.shape[axis : axis + self.random.choice([1, 1, 2])]
        if not all(isinstance(size, int) and size for size in sizes):
            return build.gather(x, [build.iota(sizes[0])], axis)
        return build.gather(x, [self.indices(size, (3,) if len(sizes) > 1 else None) for size in sizes], axis)

    def make_scatter(self):
        x = self.pick(lambda x: isinstance(x.shape[0], int) and x.shape[0], rank=1)
        index = self.indices(x.shape[0], (3,))
        function = self.random.choice([None, self.reduction(x)])
        return build.scatter(x, self.filled(x.dtype, (3, *x.shape[1:])), [index], function)

    def make_reduce(self):
        x = self.pick(rank=1)
        return build.reduce(self.reduction(x), x, self.random.sample(range(x.rank), self.random.randint(1, x.rank)))

    def make_cumulative(self):
        x = self.pick(rank=1)
        return build.apply(ops.Cumulative(self.reduction(x), self.axis(x)), x)

    def weights(self, dtype, shape):
        return build.constant(random_array(self.arrays, dtype, shape))

    def affine(self, y, channel):
        """A few constant operations for each channel, as in batch normalisation."""
        shape = [size if axis == channel else 1 for axis, size in enumerate(y.shape)]
        for name in self.random.choices(["add", "add", "mul", "sub", "div"], k=self.random.randint(0, 3)):
            y = build.elementwise(name, y, self.weights(y.dtype, shape))
        return y

    def make_matmul(self):
        x = self.pick(_is_number, rank=2)
        if not _is_number(x):
            return None
        if not isinstance(x.shape[-1], int) or self.random.random() < 0.2:
            return build.matmul(x, build.move_axis(x, -1, -2))
        products = [
            self.affine(build.matmul(x, self.weights(x.dtype, (x.shape[-1], width))), x.rank - 1)
            for width in self.random.choices([1, 3, 4, 20], k=self.random.choice([1, 1, 3]))
        ]
        return build.concat(products[::-1], x.rank - 1)

    def window(self, sizes, most):
        """Taps and a window that fits, even where a symbolic size is 0."""
        taps = [self.random.randint(1, limit) for limit in most]
        strides = [self.random.choice([1, 1, 2]) if limit > 1 else 1 for limit in most]
        dilations = [self.random.choice([1, 1, 2]) for _ in taps]
        pads = []
        for size, count, dilation, limit in zip(sizes, taps, dilations, most):
            needed = max((count - 1) * dilation + 1 - max(dims.bounds(size)[0], 0), 0) if count > 1 else 0
            total = max(needed, self.random.randint(0, limit - 1))
            pads.append((total // 2, total - total // 2))
        return tuple(taps), ops.Window(tuple(strides), tuple(dilations), tuple(pads))

    def make_conv(self):
        last = self.random.random() < 0.2
        channel = -1 if last else 1
        x = self.pick(lambda x: _is_number(x) and isinstance(x.shape[channel], int) and x.shape[channel], rank=3)
        if not _is_number(x):
            return None
        if self.random.random() < 0.2:
            x = build.pad(x, [(int(axis not in (0, channel % x.rank)), 0) for axis in range(x.rank)])
        channels = x.shape[channel]
        groups = self.random.choice([1, 1, channels, math.gcd(channels, 2)])
        taps, window = self.window(x.shape[1:-1] if last else x.shape[2:], [3] * (x.rank - 2))
        w = self.weights(x.dtype, (groups * self.random.choice([1, 2, 4]), channels // groups, *taps))
        return self.affine(build.apply(ops.Conv(window, groups, last), x, w), channel % x.rank)

    def make_pool(self):
        x = self.pick(rank=1)
        taps, window = self.window(x.shape, [self.random.choice([1, 3]) for _ in x.shape])
        return build.apply(ops.Pool(self.reduction(x), taps, window), x)

    def make_composite(self):
        x = self.pick(_is_float, rank=1)
        if not _is_float(x):
            return None
        x, axis = self.moderate(x), self.axis(x)
        op = self.random.choice(
            [composites.Softmax(axis), composites.Normalize(axis, 0.25, self.random.random() < 0.6)]
        )
        return op.decompose(x) if self.random.random() < 0.5 else build.apply(op, x)

    def make_attention(self):
        q = self.pick(_is_float, rank=2)
        if not _is_float(q):
            return None
        q = self.moderate(q)
        k = build.concat([q, self.filled(q.dtype, (*q.shape[:-2], 2, q.shape[-1]))], q.rank - 2)
        mask = build.where(
            self.filled(dtypes.BOOL, (1,) * (q.rank - 1) + k.shape[-2:-1]), build.scalar(0, q.dtype), -1e9
        )
        bias = self.random.choice([[], [self.filled(q.dtype, mask.shape)], [build.mul(mask, 1e-8)]])
        op = composites.Attention(self.random.choice([1.0, 0.3]), self.random.random() < 0.5)
        turn, heads, width = len(self.pool), q.shape[-3] if q.rank > 2 else 1, q.shape[-1]
        if isinstance(heads, int) and heads and heads % 2 == 0:
            op, k = replace(op, groups=2), build.slice_axis(k, q.rank - 3, 0, heads // 2)
        op = replace(op, causal=turn % 2 == 1, window=turn % 3, has_lengths=turn % 5 == 0)
        is_projected = q.dtype == np.float32 and isinstance(width, int) and width
        # A NaN among the values may or may not reach a query that does not see it.
        v = build.where(build.less(build.absolute(k), math.inf), k, 0) if op.limits_keys else k
        v = build.matmul(v, _in_blocks(width, turn)) if is_projected else build.elementwise("neg", v)
        operands = (q, k, v, *bias, *[build.constant(3, np.int64)] * op.has_lengths)
        return op.decompose(*operands) if self.random.random() < 0.5 else build.apply(op, *operands)

    def parameters_along(self, shape, axis, dtype):
        """A scale and a zero point. Scales are powers of two, so that all that follows is exact."""
        by_axis = axis is not None and isinstance(shape[axis], int) and self.random.random() < 0.5
        own = [size if i == axis else 1 for i, size in enumerate(shape)] if by_axis else ()
        zero = self.arrays.integers(0, self.random.choice([1, 8]), own).astype(dtype)
        return build.constant(0.5 ** self.arrays.integers(0, 4, own), np.float32), build.constant(zero)

    def requantized(self, x, parameters=None):
        dtype = self.random.choice([np.int8, np.uint8])
        axis = self.axis(x) if self.random.random() < 0.3 else None
        scale, zero = parameters = parameters or self.parameters_along(x.shape, axis, dtype)
        whole = build.elementwise("round", build.div(x, scale))
        return _dequantized(
            build.cast(build.add(whole, build.cast(zero, x.dtype)), zero.dtype), *parameters
        ), parameters

    def quantized_product(self, x):
        dtype = dtypes.from_name(self.random.choice(["int8", "int8", "uint8", "int4"]))

        def weights(shape, axis):
            quantized = build.constant(self.arrays.integers(-128, 128, shape).astype(dtype))
            axis = axis if self.random.random() < 0.9 else self.axis(quantized)
            return _dequantized(quantized, *self.parameters_along(shape, axis, dtype))

        if x.rank > 2 and x.shape[1] in range(1, 7) and self.random.random() < 0.6:
            groups = self.random.choice([1, x.shape[1]])
            taps, window = self.window(x.shape[2:], [3, 2, 1][: x.rank - 2])
            w = weights((groups * self.random.choice([1, 4, 18]), x.shape[1] // groups, *taps), 0)
            return [build.apply(ops.Conv(window, groups), x, w)]
        if x.shape[-1] not in range(1, 40):
            return [x]
        widths = self.random.choices([1, 3, 20], k=self.random.choice([1, 3]))
        return [build.matmul(x, build.move_axis(weights((width, x.shape[-1]), 0), 0, 1)) for width in widths]

    def make_quantized(self):
        x = self.pick(lambda x: x.dtype == np.float32 and self.is_exact(x), rank=2)
        if x.dtype != np.float32:
            return None
        x, parameters = self.requantized(x)
        inner = _Maker(self.random, ["float32"], ["reshape", "transpose", "slice", "pad", "pool"], self.free_sizes)
        inner.pool = [x]
        inner.grow(self.random.choice([0, 1]))
        if inner.pool[-1] != x and inner.pool[-1].rank >= 2:
            x, _ = self.requantized(inner.pool[-1], None if parameters[0].rank else parameters)
        results = [build.add(y, self.constant(y.dtype, ())) for y in self.quantized_product(x)]
        result = build.concat([self.requantized(y)[0] for y in results], x.rank - 1)
        self.exact[result] = True
        return result

    def make_narrow(self):
        x = self.pick(self.is_exact)
        y = build.cast(x, dtypes.from_name(self.random.choice(dtypes.NARROW_NAMES)))
        if self.random.random() < 0.3:
            y = build.cast(y, dtypes.from_name(self.random.choice(dtypes.NARROW_NAMES)))
        if y.rank and self.random.random() < 0.5:
            y = build.move_axis(
                build.where(self.partner(x, dtypes.BOOL), y, build.cast(self.partner(x, exact=True), y.dtype)), 0, -1
            )
        y = build.cast(y, self.random.choice(self.dtypes))
        return build.minimum(build.maximum(y, -4), 4) if _is_float(y) else y

    def make_gelu(self):
        x = self.pick(_is_float)
        if not _is_float(x):
            return None
        gate = build.add(build.elementwise("erf", build.div(x, math.sqrt(2))), 1)
        a, b, c = self.random.sample([x, gate, build.scalar(0.5, x.dtype)], 3)
        return build.mul(build.mul(a, b), c)

    def region(self, x):
        """A parameter like x, and something of the same type that is computed from it."""
        inner = _Maker(self.random, ["float32"], ["unary", "binary", "where"], self.free_sizes)
        inner.pool = [build.parameter("inner", x.dtype, x.shape)]
        inner.grow(3)
        return inner.pool[0], self.moderate([y for y in inner.pool if y.type == x.type][-1])

    def effect(self, op, *inputs):
        self.effects.append(Node(op, inputs))
        return self.effects[-1].outputs

    def flag(self):
        x = self.pick(self.is_exact)
        return build.reshape(build.reduce("max", build.less(self.partner(x, exact=True), x), range(x.rank)), ())

    def make_branch(self):
        x = self.pick()
        branches = [Graph((parameter,), (result,)) for parameter, result in (self.region(x), self.region(x))]
        return self.effect(control.If(*branches, (x.type,)), self.flag(), x)[0]

    def make_loop(self):
        x = self.pick()
        carried, result = self.region(x)
        count = build.parameter("count", np.int64, ())
        following = build.add(count, 1)
        body = Graph((count, carried), (build.less(following, self.random.randint(1, 3)), following, result, result))
        loop = control.Loop(body, 2, Symbol(f"trips{len(self.effects)}"))
        return self.random.choice(self.effect(loop, self.flag(), build.constant(0), x)[1:])

    def make_read_size(self):
        x = self.pick(rank=1)
        symbol = Symbol(f"taken{len(self.effects)}", 0, x.shape[0])
        wanted = build.add(build.cast(self.flag(), np.int64), 1)
        self.effect(ops.ReadSize(symbol), build.minimum(wanted, build.sizes(x.shape[:1], ())))
        return build.slice_axis(x, 0, 0, symbol)


_EVERY_KIND = [name.removeprefix("make_") for name in vars(_Maker) if name.startswith("make_")]
KINDS = (*(kind for kind in _EVERY_KIND if kind not in ("quantized", "narrow")), "binary", "binary")

_VIEWS = ["reshape", "transpose"] * 3 + ["slice", "broadcast", "gather", "concat"]
_IMAGES = ["conv"] * 4 + ["binary", "pool", "reduce", "composite", "pad", "cumulative", "where", *_VIEWS[4:]]
# Arguments of `random_graph` that dwell on one subject.
FOCUS = {
    "all": {},
    "views": {"kinds": _VIEWS},
    "images": {"kinds": _IMAGES},
    "casts": {
        "kinds": ["cast", "cast", "transpose"],
        "element_types": ("float32", "float16", "bfloat16", "float64", "int8", "uint8", "int16", "uint64", "bool"),
    },
    "quantized": {"kinds": ["quantized", "quantized", "transpose", "reshape"], "steps": 4},
    "narrow": {"kinds": ["narrow", "narrow", "cast", "slice"], "steps": 6},
}
