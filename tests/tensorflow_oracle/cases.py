"""Small programs that use each operator with its attributes. A case takes `tf`, then its inputs, and lists results."""

from dataclasses import dataclass
from itertools import product

import numpy as np

SAVED, FROZEN, LITE = "saved_model", "frozen.pb", "model.tflite"
CASES = {}

_random = np.random.default_rng(0)


@dataclass
class Case:
    function: object
    inputs: tuple  # the first axis of each is dynamic, unless the case is `static`
    formats: tuple
    more: tuple  # further sets of inputs
    static: bool
    tolerance: float


def case(*inputs, formats=(SAVED, LITE), more=(), static=False, tolerance=2e-5):
    def register(function):
        CASES[function.__name__] = Case(function, inputs, formats, more, static, tolerance)

    return register


def reals(*shape, low=-2, high=2):
    return _random.uniform(low, high, shape).astype(np.float32)


def whole(*shape, low=-9, high=9, dtype=np.int32):
    return _random.integers(low, high, shape).astype(dtype)


def ints(*numbers):
    return np.array(numbers, np.int32)


def each(tf, names, *operands, **attributes):
    return [getattr(tf.raw_ops, name)(**dict(zip("xy", operands)), **attributes) for name in names.split()]


EDGES = np.array([0, -0.0, 0.5, 1.5, -2.5, 7, -7, np.inf, -np.inf, np.nan], np.float32)
ONLY_TF = {"formats": [SAVED]}
CONTROL = {"formats": [SAVED, FROZEN, LITE]}


@case(reals(3, 4) * 4, reals(3, 4, low=0.1))
def unary(tf, x, positive):
    activations = [tf.nn.relu(x), tf.nn.relu6(x), tf.nn.elu(x), tf.nn.leaky_relu(x), tf.nn.leaky_relu(x, 1.5)]
    activations += [tf.nn.gelu(x, approximate=True), x * tf.nn.relu6(x + 3) * (1 / 6)]
    activations += [tf.maximum(tf.minimum(x, 1), -1), tf.maximum(tf.minimum(x, 1), 0), tf.nn.l2_normalize(x, -1)]
    plain = each(tf, "Abs Neg Exp Tanh Sigmoid Sin Cos Floor Ceil Round Sign Square ZerosLike", x)
    return [*plain, *each(tf, "Sqrt Rsqrt Log", positive), *activations]


@case(reals(3, 4, low=-0.9, high=0.9), EDGES, **ONLY_TF)
def rare_unary(tf, x, edges):
    names = "Log1p Expm1 Erf Erfc Tan Asin Acos Atan Sinh Cosh Asinh Atanh Reciprocal Inv OnesLike"
    activations = [tf.nn.selu(x), tf.nn.softplus(x * 30), tf.nn.softsign(x), tf.nn.gelu(x * 3)]
    activations += [tf.math.log(tf.math.erfc(y * 4 + 4)) for y in (x, tf.cast(x, tf.float64))]
    return [*each(tf, names, x), tf.acosh(x + 2), *activations, *each(tf, "IsNan IsInf IsFinite Rint Sign", edges)]


@case(reals(3, 1, 4), reals(1, 2, 4), whole(3, 4), ints(3, -3, 5, -1))
def binary(tf, a, b, m, n):
    floats = each(tf, "Add AddV2 Sub Mul RealDiv Maximum Minimum SquaredDifference FloorDiv FloorMod", a, b)
    tests = each(tf, "Less LessEqual Greater GreaterEqual Equal NotEqual", m, n)
    logic = [*each(tf, "LogicalAnd LogicalOr", tests[0], m > 0), tf.logical_not(m > 2), tf.where(a > 0, a, b)]
    others = [tf.pow(tf.abs(a), b), tf.add_n([a, a * a, -a]), tf.atan2(a, a - 1), tf.nn.relu6(a * 4 + b)]
    bits = [*each(tf, "BitwiseXor", m, n), tf.bitwise.right_shift(m, 2)]
    return [*floats, *tests, *logic, *others, *bits, *each(tf, "FloorDiv FloorMod Mul", m, n)]


@case(EDGES[:, None], EDGES[None], whole(3, 4), ints(3, -3, 40, -1), **ONLY_TF)
def rare_binary(tf, a, b, m, n):
    guarded = each(tf, "MulNoNan Xdivy Xlogy Xlog1py", a, tf.abs(b))
    finite = tf.clip_by_value(a[:7], -3, 3), b[:, :7]
    clipped = tf.raw_ops.ClipByValue(t=m, clip_value_min=-2, clip_value_max=3)
    integers = each(tf, "Div TruncateDiv Mod TruncateMod BitwiseAnd BitwiseOr LeftShift RightShift", m, n)
    rows = tf.raw_ops.Select(condition=m[:, 0] > 0, x=m, y=tf.bitwise.invert(m))
    return [*guarded, *each(tf, "DivNoNan", *finite), tf.atan2(a, b), clipped, *integers, rows, tf.pow(m, 3)]


@case(reals(3, 4) * 50, whole(3, 2) * 1000)
def casts(tf, x, n):
    cast = [tf.cast(x, tf.int32), tf.cast(x, tf.bool), tf.cast(n, tf.float32), tf.cast(n, tf.uint8)]
    bits = [tf.bitcast(x, tf.int32), tf.bitcast(n, tf.uint8), tf.bitcast(n, tf.int64)]
    return [*cast, *bits, *(tf.raw_ops.Bucketize(input=y, boundaries=[-30.5, 0.0, 2000.0]) for y in (x, n))]


@case(reals(5, 3) * 4, reals(5, 3).astype(np.float16), reals(5, 3).astype(np.float64), **ONLY_TF, tolerance=1e-3)
def other_floats(tf, x, half, double):
    brain = tf.cast(tf.cast(x, tf.bfloat16) * tf.constant([0.5, 2, -4], tf.bfloat16), tf.float32)
    return [brain, half * tf.constant(0.3, tf.float16), tf.reduce_mean(half, 0), tf.nn.softmax(half), double + 0.1]


@case(reals(5, 3) * 4, **ONLY_TF)
def fake_quantization(tf, x):
    fake = tf.quantization
    return [
        fake.fake_quant_with_min_max_args(x),
        fake.fake_quant_with_min_max_vars(x, 0.3, 5.0, num_bits=4, narrow_range=True),
        fake.fake_quant_with_min_max_vars_per_channel(x, [-1.0, -3.0, -7.0], [2.0, 0.5, -1.0]),
    ]


@case(reals(2, 3, 4), more=[(reals(5, 3, 4),)])
def reshapes(tf, x):
    n = tf.shape(x)[0]
    views = [tf.reshape(x, [-1, 6]), tf.reshape(x, [n, -1]), tf.expand_dims(x, -2), tf.transpose(x, [2, 0, 1])]
    views += [tf.squeeze(x[:, :1, :1], [-1]), tf.tile(x, [2, 1, 3]), tf.reverse(x, [1, 2])]
    made = [tf.fill([n, 2], x[0, 0, 0]), tf.range(1, n * 3, 2), tf.broadcast_to(x[:, :1], [2, n, 5, 4])]
    joined = [tf.concat([x, x[:, :1]], -2), tf.stack([x, -x], -1), *tf.unstack(x, axis=1)]
    parts = [*tf.split(x, 2, -1), *tf.split(x, [1, -1], 1), tf.broadcast_dynamic_shape(tf.shape(x), [5, 1, 1, 1])]
    return [*views, *made, *joined, *parts, tf.shape(x, tf.int64), n // 2, n % 2]


@case(reals(2, 1, 4), **ONLY_TF)
def rare_reshapes(tf, x):
    raw = tf.raw_ops
    same = [raw.Snapshot(input=x), tf.stop_gradient(x), raw.PreventGradient(input=x), raw.GuaranteeConst(input=x)]
    same += [tf.ensure_shape(x, [None, 1, 4]), tf.debugging.check_numerics(x, ""), *tf.identity_n([x, -x])]
    sizes = [*raw.ShapeN(input=[x, x[0]]), raw.Size(input=x), raw.Rank(input=x)]
    moved = [raw.Concat(concat_dim=1, values=[x, x]), tf.roll(x, [1, -5], [0, 2]), tf.squeeze(x)]
    return [*same, *sizes, *moved, tf.range(x[0, 0, 0], 5.0, 0.75)]


@case(reals(4, 5, 6), ints(1, -2), more=[(reals(2, 5, 6), ints(0, 9))])
def slices(tf, x, n):
    fixed = [
        x[1:],
        x[:, -2],
        x[..., ::2],
        x[:, None, 1:-1:2, None],
        x[::-1, 3:0:-2],
        x[-1, ..., None, 4],
        x[:, :, -99:99],
    ]
    return [
        *fixed,
        x[n[0]],
        x[:, n[0] : n[1]],
        tf.slice(x, [1, 0, 2], [-1, 3, -1]),
        tf.slice(x, [0, n[0], 0], [1, 2, 3]),
    ]


@case(reals(4, 5), ints(-9, 7, -2), **ONLY_TF)
def backward_slices(tf, x, n):
    return [x[n[0] :: -1], x[:, n[1] : n[0] : -2], x[n[2] : n[1] : -1], x[:, -9::-1], x[n[2]], x[3:1]]


@case(reals(2, 4, 6, 4))
def paddings_and_blocks(tf, x):
    amounts = [[0, 0], [1, 2], [3, 0], [0, 1]]
    padded = [
        tf.pad(x, amounts),
        tf.pad(x, amounts, constant_values=3),
        *(tf.pad(x, amounts, m) for m in ("REFLECT", "SYMMETRIC")),
    ]
    batched = tf.space_to_batch(x, [2, 3], [[1, 1], [0, 3]])
    blocks = [tf.nn.depth_to_space(x, 2), tf.nn.space_to_depth(x, 2), batched]
    return [*padded, *blocks, tf.batch_to_space(batched * 2, [3, 2], [[1, 0], [2, 1]])]


@case(reals(2, 3, 4), **ONLY_TF)
def matrices(tf, x):
    raw, row = tf.raw_ops, x[:, 0, :3]
    bands = [tf.linalg.band_part(x, *limits) for limits in ((-1, 0), (0, -1), (1, 1))]
    diagonals = [tf.linalg.diag(row), tf.linalg.diag(row, num_rows=3, num_cols=5, padding_value=2.0)]
    return [
        *bands,
        *diagonals,
        tf.linalg.set_diag(x, row),
        raw.MatrixDiag(diagonal=row),
        raw.MatrixSetDiag(input=x, diagonal=row),
    ]


@case(reals(3, 4, 5), whole(3, 2, low=0, high=3), ints(4, 0, 2))
def gathers(tf, x, places, lengths):
    taken = [tf.gather(x, places), tf.gather(x, places, axis=-1), tf.gather(x, 1, axis=1), tf.gather_nd(x, places)]
    taken += [tf.gather(x, places, batch_dims=1), tf.gather(x, places, axis=2, batch_dims=1)]
    hot = [tf.one_hot(places - 1, 3), tf.one_hot(places, 2, 5, -1, axis=1), tf.where(x > 1)]
    dense = tf.raw_ops.SparseToDense(
        sparse_indices=lengths, output_shape=[6], sparse_values=x[:, 0, 0], default_value=-1.0, validate_indices=False
    )
    scattered = [tf.scatter_nd(places, x[:, 0], [3, 3, 5]), dense, tf.reverse_sequence(x, lengths, 2)]
    return [*taken, *hot, *scattered, *tf.math.top_k(x, 2), *tf.unique(tf.reshape(places, [-1]))]


@case(reals(3, 4), ints(2, 1, 0, 3, 2, 0).reshape(3, 2), **ONLY_TF)
def scatters(tf, x, places):
    updated = [
        getattr(tf, f"tensor_scatter_nd_{name}")(x, places, x[:, 0]) for name in ("update", "add", "sub", "min", "max")
    ]
    ordered, flat = tf.sort(x), tf.reshape(places, [-1])
    found = [tf.searchsorted(ordered, x, side) for side in ("left", "right")]
    counts = [tf.raw_ops.Bincount(arr=places, size=3, weights=x[:, :2]), tf.math.bincount(flat)]
    counts += [tf.math.bincount(places, axis=-1, binary_output=binary) for binary in (False, True)]
    old = [tf.raw_ops.Gather(params=x, indices=flat[:3]), *tf.unique_with_counts(flat)]
    return [*updated, *found, *counts, *old, tf.boolean_mask(x, x[:, 0] > 0), tf.argsort(x)]


@case(reals(5, 2), ints(3, 0, -1, 3, 1), ints(0, 0, 1, 2, 2))
def segments(tf, x, ids, ordered):
    unsorted = [getattr(tf.math, f"unsorted_segment_{name}")(x, ids, 5) for name in ("sum", "prod", "min", "max")]
    return [*(tf.clip_by_value(y, -9, 9) for y in unsorted), unsorted[2] < np.inf, tf.math.segment_sum(x, ordered)]


@case(reals(5, 2), ints(0, 0, 1, 3, 3), **ONLY_TF)
def ragged(tf, x, ids):
    by_ids, by_splits = (
        tf.RaggedTensor.from_value_rowids(x, ids),
        tf.RaggedTensor.from_row_splits(x[:, 0], [0, 3, 3, 5]),
    )
    dense = [
        by_ids.to_tensor(),
        by_splits.to_tensor(7.0),
        by_splits.to_tensor(shape=[None, 2]),
        by_ids.to_tensor(shape=[5, 3, 2]),
    ]
    return [*dense, *(getattr(tf.math, f"segment_{name}")(x, ids) for name in ("sum", "prod", "min", "max", "mean"))]


@case(reals(3, 4, 5), whole(3, 4))
def reductions(tf, x, n):
    reduced = [tf.reduce_sum(x, [0, -1]), tf.reduce_prod(x, 1, keepdims=True), tf.reduce_min(x), tf.reduce_max(n, 0)]
    reduced += [tf.reduce_mean(x, [1, 2]), tf.reduce_mean(n, 1), tf.reduce_all(n > -6, 1), tf.reduce_any(n > 6, 0)]
    sums = [tf.cumsum(x, 1, exclusive, reverse) for exclusive in (False, True) for reverse in (False, True)]
    return [*reduced, *sums, tf.argmax(x, -1), tf.argmin(n, 0, tf.int32), tf.nn.softmax(x), tf.nn.log_softmax(x)]


MATRIX, STACK = reals(4, 5), reals(2, 1, 5, 4)


@case(reals(3, 4), reals(3, 2, 4))
def matmuls(tf, a, b):
    plain = [tf.nn.relu(a @ MATRIX + MATRIX[0]), tf.matmul(a, a, transpose_a=True), tf.matmul(a, a, transpose_b=True)]
    return [*plain, b @ MATRIX, tf.matmul(b, STACK, adjoint_b=True), tf.matmul(b, b, adjoint_a=True)]


@case(reals(3, 2, 4), whole(2, 3, 3, dtype=np.int8), **ONLY_TF)
def rare_matmuls(tf, x, codes):
    sums = [tf.einsum("abc,cd->abd", x, MATRIX), tf.einsum("...qd,...kd->...qk", x, x), tf.einsum("abc->ca", x)]
    others = [tf.raw_ops.BatchMatMul(x=x, y=x, adj_y=True), tf.matmul(codes, codes, output_type=tf.int32)]
    return [*sums, *others, tf.math.reduce_euclidean_norm(x, 1), tf.math.cumprod(x, -1, True), tf.reduce_sum(x, [])]


FILTERS, GROUPED, DEPTHWISE, CUBES = reals(3, 2, 4, 6), reals(3, 3, 2, 6), reals(3, 3, 4, 2), reals(2, 3, 2, 2, 3)


@case(reals(2, 8, 9, 4))
def convolutions(tf, x):
    conv, depthwise = tf.nn.conv2d, tf.nn.depthwise_conv2d
    return [
        tf.nn.relu6(tf.nn.bias_add(conv(x, FILTERS, [2, 3], "SAME"), FILTERS[0, 0, 0])),
        conv(x, FILTERS, 1, "VALID", dilations=[2, 3]),
        conv(x, FILTERS, 2, [[0, 0], [2, 0], [1, 3], [0, 0]]),
        conv(x, GROUPED, 1, "SAME"),
        depthwise(x, DEPTHWISE[..., :1], [1, 2, 2, 1], "SAME"),
        depthwise(x, DEPTHWISE, [1, 1, 1, 1], "SAME", dilations=[2, 2]),
    ]


@case(reals(2, 3, 4, 6), reals(1, 4, 5, 4, 2), static=True)
def transposed_and_3d_convolutions(tf, x, cube):
    return [
        tf.nn.conv2d_transpose(x, FILTERS, [2, 6, 7, 4], 2, "SAME") + MATRIX[:, 0],
        tf.nn.conv2d_transpose(x, FILTERS, [2, 8, 11, 4], [2, 3], "VALID"),
        y := tf.nn.conv3d(cube, CUBES, [1, 2, 1, 2, 1], "SAME"),
        tf.nn.conv3d_transpose(y, CUBES, cube.shape, [1, 2, 1, 2, 1], "SAME"),
    ]


@case(reals(2, 7, 8, 4))
def pools(tf, x):
    windows = [([3, 2], 2, "SAME"), (2, [1, 3], "VALID"), ([1, 3], 2, "SAME")]
    pooled = [pool(x, *window) for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d) for window in windows]
    return [*pooled, tf.nn.local_response_normalization(x), tf.nn.local_response_normalization(x, 1, 2.0, 0.3, 0.75)]


@case(reals(2, 4, 6, 4), reals(2, 4, 5, 4, 2), **ONLY_TF)
def rare_windows(tf, x, cube):
    fused, (scale, shift, mean, variance) = tf.compat.v1.nn.fused_batch_norm, np.abs(MATRIX[:, :4])
    return [
        tf.nn.max_pool3d(cube, 2, 2, "SAME"),
        tf.nn.avg_pool3d(cube, 3, 2, "SAME"),
        tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 0], [2, 1], [0, 0]]),
        tf.raw_ops.MaxPoolV2(input=x, ksize=[1, 2, 2, 1], strides=[1, 2, 1, 1], padding="VALID"),
        tf.nn.conv2d(tf.stack([x, -x], 1), FILTERS, 1, "SAME"),
        tf.nn.bias_add(x, shift, "NCHW"),
        tf.raw_ops.Conv2DBackpropInput(
            input_sizes=[8, 12], filter=FILTERS[..., :4], out_backprop=x, strides=[1, 2, 2, 1], padding="SAME"
        ),
        fused(x, scale, shift, mean, variance, 0.01, is_training=False)[0],
        fused(x, scale, shift, data_format="NCHW")[0],
        tf.raw_ops.FusedBatchNorm(x=x, scale=scale, offset=shift, mean=mean, variance=variance, is_training=False)[0],
    ]


def _resized(resize, x, sizes):
    modes = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    return [resize(images=x, size=size, **mode) for size in sizes for mode in modes]


@case(reals(2, 5, 6, 2))
def resizes(tf, x):
    kinds = tf.raw_ops.ResizeBilinear, tf.raw_ops.ResizeNearestNeighbor
    return [y for kind in kinds for y in _resized(kind, x, [(10, 15), (3, 1)])]


BOXES = np.sort(reals(2, 12, 2, 2, low=-0.2, high=1.1), 2).reshape(2, 12, 4)


@case(reals(2, 5, 6, 2), BOXES[0], whole(12, low=0, high=2), **ONLY_TF)
def crops(tf, x, boxes, pictures):
    cropped = [tf.image.crop_and_resize(x, boxes, pictures, *more) for more in (([3, 4],), ([1, 2], "nearest", 9))]
    return [*cropped, *_resized(tf.raw_ops.ResizeBicubic, x, [(8, 4)]), tf.image.resize(x, tf.shape(x)[1:3] * 2)]


@case(BOXES[0], reals(12, low=0, high=1), static=True)
def suppression(tf, boxes, scores):
    given = {"boxes": boxes, "scores": scores, "max_output_size": 10, "iou_threshold": 0.2, "score_threshold": 0.3}
    given["pad_to_max_output_size"] = True
    return [*tf.raw_ops.NonMaxSuppressionV4(**given), *tf.raw_ops.NonMaxSuppressionV5(**given, soft_nms_sigma=0.0)]


@case(BOXES, reals(2, 12, 3, low=0, high=1), **ONLY_TF)
def rare_suppression(tf, boxes, scores):
    combined = tf.image.combined_non_max_suppression
    own = tf.stack([boxes, boxes[:, ::-1], boxes * 0.5], 2)
    return [
        tf.image.non_max_suppression(boxes[0], scores[0, :, 0], 4, 0.3),
        tf.raw_ops.NonMaxSuppressionV2(boxes=boxes[1], scores=scores[1, :, 0], max_output_size=9, iou_threshold=0.1),
        *combined(boxes[:, :, None], scores, 3, 8, 0.2, 0.7),
        *combined(own, scores, 2, 9, 0.4, pad_per_class=True, clip_boxes=False),
    ]


@case(reals(3, 4), np.int32(1), more=[(reals(2, 4) + 2, np.int32(n)) for n in (0, 2, -1)], **CONTROL)
def branches(tf, x, n):
    def inner():
        return tf.cond(n > 1, lambda: x * 2, lambda: x - 1), tf.constant(1.0)

    y, flag = tf.cond(tf.reduce_sum(x) > 5, inner, lambda: (tf.tanh(x), tf.constant(0.0)))
    return [y, flag, tf.cond(n > 0, lambda: y + flag, lambda: tf.concat([y, x], 0))]


@case(reals(3, 4), np.int32(1), more=[(reals(2, 4), np.int32(n)) for n in (0, 2, -1, 5)], formats=[SAVED, FROZEN])
def switches(tf, x, n):
    tf.debugging.assert_less(n, 100)
    return [tf.switch_case(n, [lambda: x + 1, lambda: x * x, lambda: -x])]


@case(reals(3, 4), np.int32(3), more=[(reals(1, 4), np.int32(0))], **CONTROL)
def loops(tf, x, n):
    def body(i, y):
        _, y = tf.while_loop(lambda j, _: j < i, lambda j, z: (j + 1, tf.tanh(z @ MATRIX[:, :4] + x)), (0, y))
        return i + 1, tf.cond(i % 2 == 0, lambda: y * 2, lambda: y - x)

    shapes = [tf.TensorShape([None, 4])]
    (grown,) = tf.while_loop(lambda y: tf.shape(y)[0] < n * 3, lambda y: [tf.concat([y, x * 2], 0)], [x], shapes)
    return [*tf.while_loop(lambda i, _: i < n, body, (0, x)), grown]


@case(reals(4, 3), more=[(reals(1, 3),)], formats=[SAVED, FROZEN])
def lists(tf, x):
    n = tf.shape(x)[0]
    grows = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    read = tf.TensorArray(tf.float32, n + 1, element_shape=[3], clear_after_read=False).write(0, x[0])
    pushed = tf.raw_ops.EmptyTensorList(element_shape=[3], max_num_elements=-1, element_dtype=tf.float32)

    def body(i, grows, read, pushed):
        grows = grows.write(2 * i + 1, x[i]).write(2 * i, -x[i])
        read = tf.cond(i < 2, lambda: read.write(i + 1, read.read(i) * x[i]), lambda: read)
        return i + 1, grows, read, tf.raw_ops.TensorListPushBack(input_handle=pushed, tensor=x[i] + 1)

    _, grows, read, pushed = tf.while_loop(lambda i, *_: i < n, body, (0, grows, read, pushed))
    pushed = tf.raw_ops.TensorListStack(input_handle=pushed, element_shape=[3], element_dtype=tf.float32)
    scattered = tf.TensorArray(tf.float32, n).scatter(tf.range(n)[::-1], x)
    mapped = [tf.map_fn(lambda row: tf.stack([row, row * row]), x), tf.scan(lambda a, b: a * 0.5 + b, x, reverse=True)]
    return [grows.stack(), grows.size(), read.gather([1, 0]), pushed, scattered.concat(), *mapped]


WORDS = np.array(["The  quick, brown\tfox!", "", " \xc9mile's caf\xe9 ", "a,,b"], object)


@case(WORDS, np.array(["1.5", "-20"], object), **ONLY_TF)
def strings(tf, x, digits):
    text = tf.strings
    cases = [text.lower(x), text.upper(x), text.lower(x, "utf-8"), text.strip(x), x + "!", x == "", x != "a,,b"]
    replaced = [text.regex_replace(x, *pair) for pair in ((r"[[:punct:]]", ""), (r"(\w)(\w)", r"\2\1"), ("a*", "-"))]
    replaced += [text.regex_replace(x, " ", "_", replace_global=False), text.regex_full_match(x, "[a-z,]*")]
    words = [text.split(x).to_tensor(), text.split(x, ",", 1).to_tensor("?"), tf.pad(x, [[1, 0]])]
    return [*cases, *replaced, *words, text.to_number(digits)]


TEXTS = np.array(
    ["CAF\xc9 caf\xe9", "a.\n", "a\vb\xa0c\x1c", "aab a{,2}", "", " a ", "\u03a3\u0391\u03a3 \xdf"], object
)


@case(TEXTS, np.array(["(?i)(\xe9)|\\s", "<\\1>"], object), static=True, **ONLY_TF)
def regular_expressions(tf, x, given):
    text = tf.strings
    patterns = [
        "(?i)\xe9",
        r"\.$",
        r"\s",
        "a{,2}",
        r"\p{Lu}",
        "[[:^alpha:]]",
        r"\Qa.\E",
        r"\b",
        "",
        "a*?",
        "(?m)$",
        "^a",
    ]
    rewrites = [r"\0\0", r"\10", r"\2", r"\3", "\\\\", r"x\ny", "x\\", r"\g<1>"]
    pairs = [*((pattern, "_") for pattern in patterns), *(("(a)(\\.)?", rewrite) for rewrite in rewrites)]
    replaced = [text.regex_replace(x, *pair, is_global) for pair in pairs for is_global in (True, False)]
    matched = [text.regex_full_match(x, f"(?s).*(?:{pattern}).*") for pattern in patterns]
    return [*replaced, *matched, text.regex_replace(x, given[0], given[1]), text.regex_full_match(x, given[0] + "|.*")]


@case(TEXTS, np.array([" +7\t", "-0x1.8p1", "1E2", ".5", "-INF", "nan(1)", "1e40", "0x1p9999"], object), **ONLY_TF)
def bytes_and_characters(tf, x, reals):
    text = tf.strings
    words = [text.split(x, separator, most).to_tensor("?") for separator in ("", " ") for most in (-1, 0, 1, 2)]
    cases = [change(x, encoding) for change in (text.lower, text.upper) for encoding in ("", "utf-8")]
    return [*words, *cases, text.strip(x), text.to_number(reals), text.to_number(reals[:1], tf.int32)]


@case(
    np.float32(list(product([np.nan, -np.inf, -3.4028235e38, -0.0, 0, 2, 3.4028235e38, np.inf], repeat=3))), **ONLY_TF
)
def searches_among_nan_and_ties(tf, x):
    forms = [(x, 1), (tf.transpose(x), 0), (tf.cast(x, tf.float16), 1), (tf.cast(x, tf.float64), 1)]
    best = tf.math.top_k(tf.where(tf.math.is_nan(x), 2.0, x), 2).indices  # its order of NaN is arbitrary
    return [*(search(*form) for search in (tf.argmax, tf.argmin) for form in forms), best]


@case(reals(3, 4), **ONLY_TF)
def earlier_versions(tf, x):
    raw, row, diagonal = tf.raw_ops, x[0], {"diagonal": x[:, 0], "k": 0}
    moments = {"scale": row, "offset": row, "mean": row, "variance": row * row}
    return [
        raw.BiasAddV1(value=x, bias=row),
        raw.FusedBatchNormV2(x=x[None, None], **moments, is_training=False)[0],
        raw.MatrixDiagV2(**diagonal, num_rows=-1, num_cols=-1, padding_value=1.0),
        raw.MatrixSetDiagV2(input=x, **diagonal),
    ]


@case(reals(1), formats=[SAVED, LITE], tolerance=0.05)
def random_numbers(tf, x):
    """The streams differ, so only their moments can agree."""
    draws = tf.random.uniform([30000], seed=1) + x * 0, tf.random.normal([30000], seed=2) + x * 0
    return [tf.stack([tf.reduce_mean(y), tf.reduce_mean(y * y)]) for y in draws]


def positive_rows(count):
    return reals(5, 3, low=0.1) * np.where(np.arange(5) < count, 1, -1).astype(np.float32)[:, None]


BY_COUNT = {"more": [(positive_rows(count),) for count in (1, 0, 2, 1, 5)]}


@case(positive_rows(3), **BY_COUNT, **CONTROL)
def ranks_from_a_squeeze(tf, x):
    some = tf.gather(x, tf.squeeze(tf.where(x[:, 0] > 0)))
    return [some, tf.reshape(tf.nn.relu(some - 1), [-1, 3]), tf.shape(some), tf.reduce_sum(some), tf.rank(some)]


@case(positive_rows(3), **BY_COUNT, **ONLY_TF)
def ranks_from_control_flow(tf, x):
    found = tf.where(x[:, 0] > 0)
    count, free = tf.size(found), [tf.TensorShape([]), tf.TensorShape(None)]
    chosen = tf.cond(count > 1, lambda: x, lambda: x[0])
    switched = tf.switch_case(count, [lambda: x[0, 0], lambda: x[0], lambda: x])
    _, total = tf.while_loop(lambda i, _: i < count, lambda i, s: (i + 1, s + x[i]), (0, 0.0), tuple(free))
    _, taller = tf.while_loop(lambda i, _: i < count, lambda i, s: (i + 1, s[None]), (0, x), tuple(free))
    flag = tf.raw_ops.StatelessIf(
        cond=tf.squeeze(found),
        input=[x],
        Tout=[tf.float32],
        then_branch=tf.function(lambda y: y).get_concrete_function(tf.TensorSpec(None)),
        else_branch=tf.function(lambda y: -y).get_concrete_function(tf.TensorSpec(None)),
    )
    mapped = tf.map_fn(lambda row: row * tf.squeeze(tf.cast(found, tf.float32)), x[:, 0], infer_shape=False)
    return [chosen * 2, tf.exp(switched), total, taller, flag[0], mapped]


@case(positive_rows(3), **BY_COUNT)
def axes_from_data(tf, x):
    count = tf.size(tf.where(x[:, 0] > 0))
    axis, ones = count % 2, tf.ones([count % 3], tf.int32)
    moved = [tf.transpose(x, [axis, 1 - axis]), tf.expand_dims(x, axis), tf.reshape(x, tf.concat([ones, [-1]], 0))]
    return [tf.reduce_sum(x, axis), tf.argmax(x, axis), *moved]


@case(reals(1, 14, 20, 2), ints(19, 6), more=[(reals(1, 14, 20, 2), ints(*x)) for x in ((39, 20), (1, 47), (4, 41))])
def resizes_by_data(tf, x, size):
    options = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    resizes = tf.raw_ops.ResizeNearestNeighbor, tf.raw_ops.ResizeBilinear
    return [resize(images=x, size=size, **option) for resize in resizes for option in options]
