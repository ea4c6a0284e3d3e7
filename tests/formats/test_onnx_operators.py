"""Older opsets, and corners that the standard's node tests lack, against ONNX Runtime."""

import random
from itertools import product

import numpy as np
import pytest
from formats.onnx_support import assert_same, run, run_onnxruntime, single_node

from chervil.errors import InputError, UnsupportedError

EXTREMES = np.array([-np.inf, -1e30, -200, -20, -1, -1e-8, 0, 1e-8, 0.5, 1, 20, 200, 1e30, np.inf, np.nan], "f4")
INT64_MAX = np.iinfo("i8").max


def normal(*shape, dtype="f4"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def integers(dtype, *shape):
    info = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(info.min, info.max, shape, dtype, endpoint=True)


def agree(op, opset, *operands, outputs=1, atol=1e-5, **attributes):
    """Arrays are inputs, with fixed and then symbolic sizes. Lists and scalars are constants, and then inputs."""
    model, feed = single_node(op, opset, operands, outputs, attributes)
    expected = run_onnxruntime(model, feed)
    for symbolic in (False, True):
        assert_same(run(model, feed, symbolic), expected, atol=atol)
    if any(isinstance(x, list) for x in operands):
        model, feed = single_node(op, opset, operands, outputs, attributes, constants=False)
        assert_same(run(model, feed), expected, atol=atol)


@pytest.mark.parametrize(
    "op",
    [
        "Celu",
        "Elu",
        "Erf",
        "Exp",
        "HardSigmoid",
        "HardSwish",
        "IsInf",
        "IsNaN",
        "LeakyRelu",
        "Log",
        "Reciprocal",
        "Relu",
        "Round",
        "Selu",
        "Shrink",
        "Sigmoid",
        "Softplus",
        "Softsign",
        "Sqrt",
        "Tanh",
        "ThresholdedRelu",
    ],
)
def test_activations_at_extremes(op):
    agree(op, 20, EXTREMES)


def test_small_results_keep_their_digits():
    x = np.array([-1e-8, -1e-4, -30], "f4")
    assert_same(run(*single_node("Elu", 20, [x])), [np.expm1(x)], rtol=1e-6, atol=0)
    assert_same(run(*single_node("Softplus", 20, [x])), [np.log1p(np.exp(x))], rtol=1e-6, atol=0)


def test_16_bit_sums_do_not_overflow():
    x = np.full((1, 1, 40, 40), 100, "f2")
    for op, attributes in [("ReduceMean", {}), ("GlobalAveragePool", {}), ("AveragePool", {"kernel_shape": [40, 40]})]:
        assert run(*single_node(op, 18, [x], 1, attributes))[0].item() == 100


def test_integer_arithmetic():
    a, b = np.array([[-13], [13], [0], [7]]), np.array([5, -5, 1, -1])
    agree("Div", 14, a, b)
    agree("Mod", 13, a, b)
    agree("Mod", 13, a, b, fmod=1)
    agree("Pow", 15, np.array([[-3], [-1], [1], [2]]), np.array([0, 1, 2, 5, 31]))
    agree("Pow", 15, np.array([[-1], [1]]), np.array([-3, -2, 64, 1001]))
    agree("Pow", 15, np.array([-2, 0.5], "f4"), np.array([3, -2]))
    agree("ReduceMean", 13, np.array([[-7, 2], [7, 2]], "i4"), axes=[1])
    agree("Sign", 13, a)


def test_attributes_that_later_became_operands():
    x = normal(2, 1, 5, 6)
    agree("Clip", 7, x, min=-0.5)
    agree("Slice", 9, x, starts=[1, -4], ends=[INT64_MAX, -1], axes=[2, 3])
    agree("Pad", 7, x, pads=[0, 0, 1, -2, 0, 0, -1, 3], value=1.5)
    agree("Split", 7, x, axis=3, split=[1, 5], outputs=2)
    agree("Split", 11, x, axis=-1, outputs=3)
    agree("Squeeze", 7, x, axes=[1])
    agree("Squeeze", 13, x)
    agree("Unsqueeze", 11, x, axes=[-1, 0])
    agree("TopK", 9, x, k=2, outputs=2)
    agree("Dropout", 7, x, ratio=0.3)
    agree("Upsample", 7, x, scales=[1.0, 1.0, 2.0, 1.5], mode="linear")
    agree("BatchNormalization", 7, x, *[abs(normal(1, 5, 6))] * 4, spatial=0)
    agree("Scatter", 9, normal(3, 3), np.array([[1, 0, 2]]), normal(1, 3))
    agree("Gemm", 7, normal(3, 2), normal(4, 3), normal(2, 1), transA=1, transB=1, alpha=0.5, beta=2.0)
    for op, opset in product(["Softmax", "LogSoftmax", "Hardmax"], [7, 11, 13]):
        agree(op, opset, x)
        agree(op, opset, x, axis=2)


@pytest.mark.parametrize("name", ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"])
def test_reductions(name):
    x = abs(normal(2, 3, 4))
    agree(f"Reduce{name}", 11, x, axes=[-1, 0], keepdims=0)
    agree(f"Reduce{name}", 7, x)
    agree(f"Reduce{name}", 18, x, [1])
    agree(f"Reduce{name}", 18, x, None, noop_with_empty_axes=1)


def test_slices():
    rng, bounds = random.Random(0), [-INT64_MAX - 1, -(2**31), -9, -5, -2, -1, 0, 1, 2, 5, 9, 10**9]
    for _ in range(150):
        step = rng.choice([1, 1, 2, 7, -1, -3])
        # ONNX Runtime departs from the standard for the largest end with a negative step.
        end = rng.choice(bounds + [INT64_MAX] * (step > 0))
        agree("Slice", 13, normal(2, rng.choice([0, 1, 5])), [rng.choice(bounds)], [end], [-1], [step])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads(mode):
    for pads in ([1, 0, 2, 3], [0, -1, 1, 2], [2, 2, -1, -1], [0, 0, 0, 0]):
        agree("Pad", 19, normal(4, 5), pads, mode=mode)


def test_reshapes_and_empty_tensors():
    for shape in ([0, -1], [-1], [4, 0, 2], [-1, 0, 0]):
        agree("Reshape", 14, normal(2, 3, 4), shape)
    agree("Reshape", 14, normal(0, 3, 4), [3, 0], allowzero=1)
    agree("Expand", 13, normal(3, 1), [2, 1, 0])
    agree("Tile", 13, normal(2, 3), [0, 2])
    agree("NonZero", 13, np.zeros((2, 0), "f4"))
    agree("NonZero", 13, np.zeros((2, 3), "f4"))
    agree("NonZero", 13, EXTREMES.reshape(3, 1, 5))
    agree("Compress", 11, normal(3, 2), np.array([0, 1, 1, 1], bool), axis=0)
    agree("MatMul", 13, normal(2, 0), normal(0, 3))
    agree("Flatten", 13, normal(2, 3), axis=2)
    for operands in [(5, -3, -3), (1, 0, 1), (0, 7, 2)]:
        agree("Range", 11, *map(np.array, operands))
    agree("Range", 11, *(np.array(x, "f4") for x in (0, 1, 0.1)))


def random_window(rng, rank, pooling):
    taps = [rng.randint(1, 4) for _ in range(rank)]
    window = {"kernel_shape": taps, "strides": [rng.randint(1, 3) for _ in taps]}
    if rng.random() < 0.3:
        # ONNX Runtime pools with negative padding where the stride is longer than the window.
        strides = list(map(min, window["strides"], taps)) if pooling else window["strides"]
        return window | {"auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]), "strides": strides}
    return window | {"pads": [rng.randrange(n) for n in taps * 2], "dilations": [rng.randint(1, 2) for _ in taps]}


@pytest.mark.parametrize("seed", range(40))
def test_windows(seed):
    rng = random.Random(seed)
    rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 2])
    x = normal(2, 4, *(rng.randint(7, 9) for _ in range(rank)))
    window = random_window(rng, rank, False)
    agree("Conv", 11, x, normal(6, 4 // groups, *window["kernel_shape"]), normal(6), group=groups, **window)
    extra = {"output_padding": [rng.randrange(stride) for stride in window["strides"]]}
    w = normal(4, 3, *window["kernel_shape"])
    agree("ConvTranspose", 11, x, w, normal(3 * groups), group=groups, **window, **extra)
    window = random_window(rng, rank, True) | {"ceil_mode": rng.randint(0, 1)}
    agree("MaxPool", 22, x, outputs=2, storage_order=rng.randint(0, 1), **window)
    agree("LpPool", 22, x, p=3, **window)
    agree("AveragePool", 22, x, **window)
    agree("AveragePool", 22, x, count_include_pad=1, **window | {"dilations": [1] * rank})


@pytest.mark.parametrize("shape", [[9, 8], [10, 10], [8, 7]])
def test_conv_transpose_to_a_given_shape(shape):
    for padding in ("NOTSET", "SAME_UPPER", "SAME_LOWER"):
        x, w = normal(1, 2, 4, 4), normal(2, 3, 3, 3)
        agree("ConvTranspose", 11, x, w, strides=[2, 2], output_shape=shape, auto_pad=padding)


@pytest.mark.parametrize(
    "transform", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize(transform):
    x = normal(1, 2, 6, 10)
    modes = [{"nearest_mode": mode} for mode in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")]
    modes += [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "exclude_outside": 1}]
    for mode in modes:
        mode |= {"coordinate_transformation_mode": transform}
        for scales in ([2.0, 3.0], [0.5, 0.7], [1.5, 1.0]):
            agree("Resize", 19, x, None, [1.0, 1.0, *scales], **mode)
        for sizes in ([14, 4], [1, 20], [9, 13]):
            agree("Resize", 19, x, None, None, [1, 2, *sizes], **mode)


def test_older_resize():
    for mode, scales in product(["nearest", "linear"], [[2.0, 2.0], [0.6, 0.5], [1.7, 0.6]]):
        agree("Resize", 10, normal(1, 2, 6, 10), [1.0, 1.0, *scales], mode=mode)
    empty = np.zeros(0, "f4")
    agree(
        "Resize",
        11,
        normal(1, 1, 4, 4),
        empty,
        empty,
        [1, 1, 3, 7],
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    )
    agree("Resize", 13, integers("u1", 1, 1, 4, 4), None, [1.0, 1.0, 2.0, 2.0], mode="linear")
    agree("Upsample", 9, integers("i4", 1, 1, 4, 4), [1.0, 1.0, 2.0, 3.0])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode):
    for padding, corners in product(["zeros", "border", "reflection"], [0, 1]):
        x, grid = normal(2, 3, 4, 5), normal(2, 6, 3, 2) * 1.5
        agree("GridSample", 20, x, grid, mode=mode, padding_mode=padding, align_corners=corners, atol=1e-4)


def test_roi_align():
    boxes = np.array([[0, 0, 9, 7], [2.5, 1.2, 3, 6], [-4, -3, 20, 5], [4, 4, 4, 4]], "f4")
    for opset, ratio in product([10, 16], [0, 2]):
        x, images = normal(2, 3, 8, 10), np.array([1, 0, 0, 1])
        agree("RoiAlign", opset, x, boxes, images, output_height=2, output_width=3, sampling_ratio=ratio)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iij,k->kji", [(3, 3, 2), (4,)]),
        ("ab,cb->", [(2, 3), (4, 3)]),
        ("ba", [(2, 3)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum(equation, shapes):
    agree("Einsum", 12, *(normal(*shape) for shape in shapes), equation=equation)


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_recurrent(op, gates, direction):
    sides, outputs = 1 + (direction == "bidirectional"), 2 + (op == "LSTM")
    weights = normal(sides, gates * 5, 2), normal(sides, gates * 5, 5) / 2, normal(sides, gates * 10)
    states = [normal(sides, 3, 5), *([normal(sides, 3, 5) / 2, normal(sides, 15)] if op == "LSTM" else [])]
    common = {"hidden_size": 5, "direction": direction, "outputs": outputs}
    agree(op, 14, normal(1, 3, 2), *weights, **common)
    agree(op, 7, normal(4, 3, 2), *weights, np.array([4, 0, 2], "i4"), *states, **common)
    names = ["HardSigmoid", "LeakyRelu", "Softsign"][: {"RNN": 1, "GRU": 2, "LSTM": 3}[op]] * sides
    special = {"RNN": {}, "GRU": {"linear_before_reset": 1}, "LSTM": {"input_forget": 1}}[op]
    agree(op, 14, normal(4, 3, 2), *weights, None, *states, clip=0.8, **special, **common)
    if op != "RNN":  # for RNN, ONNX Runtime does not apply the defaults of alpha and beta
        agree(op, 14, normal(4, 3, 2), *weights, activations=names, **common)


def test_quantized():
    x, w = integers("u1", 2, 4, 6, 6), integers("i1", 6, 2, 3, 3) // 2
    scale, zero, scales = np.float32(0.02), np.uint8(131), abs(normal(6)) / 50
    bias, window = integers("i2", 6).astype("i4"), {"group": 2, "pads": [1] * 4}
    agree("QLinearConv", 10, x, scale, zero, w, scales, np.zeros(6, "i1"), np.float32(0.1), zero, bias, **window)
    agree("ConvInteger", 10, x, w.view("u1"), zero, zero, **window)
    agree("MatMulInteger", 10, x, integers("u1", 6, 5), zero, integers("u1", 5))
    agree("QuantizeLinear", 13, normal(2, 6), scales, integers("i1", 6), axis=-1)
    agree("DequantizeLinear", 13, w, scales, integers("i1", 6), axis=0)
    agree("DynamicQuantizeLinear", 11, normal(5, 7), outputs=3)
    agree("DynamicQuantizeLinear", 11, np.zeros(3, "f4"), outputs=3)


def test_top_k_orders_ties_by_position():
    for largest in (0, 1):
        agree("TopK", 11, np.array([[1, np.inf, 1, -np.inf, -np.inf, np.inf]], "f4"), [6], largest=largest, outputs=2)
        agree("TopK", 11, integers("i8", 5, 3) % 3, [2], axis=0, largest=largest, outputs=2)
    indices = run(*single_node("TopK", 11, [np.array([1, np.nan, np.inf], "f4"), [3]], 2))[1]
    assert indices.tolist() == [1, 2, 0]


def test_searches():
    for seed in range(20):
        x = integers("i8", 3, 7 + seed, 2) % 4
        for largest in (0, 1):
            agree("TopK", 11, x, [1 + seed % 7], axis=1, largest=largest, outputs=2)
        agree("Unique", 11, x, sorted=seed % 2, outputs=4)
        agree("Unique", 11, x[0] % 2, axis=0, sorted=seed % 2, outputs=4)
        boxes, scores = abs(normal(2, 30 + seed, 4)), normal(2, 3, 30 + seed)
        agree("NonMaxSuppression", 11, boxes, scores, [seed], [0.3], [-0.5], center_point_box=seed % 2)
    agree("NonMaxSuppression", 11, boxes, scores)
    agree("Unique", 11, np.array(["b", "é", "b", ""], object), outputs=4)


def test_strings():
    words = np.array([["one", "é"], ["", "two words"]], object)
    agree("Transpose", 13, words)
    agree("Where", 16, np.array([True, False]), words, words[:1])
    agree("Equal", 19, words, words[0])
    agree("Cast", 19, np.array(["1e-5", "-INF", "nan", "3"], object), to=1)
    agree("Cast", 19, np.array(["-7", "9007199254740993"], object), to=7)
    agree("Cast", 19, np.array([-7, 2**62]), to=8)
    agree("Cast", 19, np.array([0.5, 3, -np.inf, np.nan], "f4"), to=8)
    agree("Constant", 13, value_strings=["a", "é"])
    assert run(*single_node("Pad", 18, [words[0], [1, 0]]))[0].tolist() == ["", "one", "é"]
    with pytest.raises(UnsupportedError, match="strings"):
        run(*single_node("Trilu", 18, [words]))
    with pytest.raises(InputError, match="Cast:y0"):
        run(*single_node("Cast", 19, [words], 1, {"to": 1}))


def test_casts_to_powers_of_two():
    x = np.array([0, 0.75, 1, 1.4, 1.5, 3e38], "f4")
    for mode, exponents in [("up", [0, 0, 1, 1]), ("down", [-1, 0, 0, 0]), ("nearest", [0, 0, 0, 1])]:
        (y,) = run(*single_node("Cast", 24, [x], 1, {"to": 24, "round_mode": mode}))
        assert np.log2(y.astype(float)).tolist() == [-127, *exponents, 127]


@pytest.mark.parametrize("saturate", [0, 1])
def test_casts_to_powers_of_two_at_the_ends_of_their_range(saturate):
    least = np.float32(2.0**-127)
    steps = least * np.float32([1, 1.5, 2])
    x = np.float32([*np.stack([np.nextafter(steps, 0), steps, np.nextafter(steps, 1)], 1).flat, 0, np.inf, np.nan])
    low, high = (0, 254) if saturate else (255, 255)  # 255 is NaN
    for mode, codes in [("up", "01111112"), ("down", "00000011"), ("nearest", "00011111")]:
        (y,) = run(*single_node("Cast", 24, [x], 1, {"to": 24, "round_mode": mode, "saturate": saturate}))
        assert y.view("u1").tolist() == [low, *map(int, codes), low, high, 255]


def test_random_operators_have_the_right_statistics():
    def drawn(op, *operands, **attributes):
        model, feed = single_node(op, 22, operands, 1, attributes)
        seeded, _ = single_node(op, 22, operands, 1, attributes | {"seed": 3 if op == "Dropout" else 3.0})
        assert not np.array_equal(run(model, feed), run(model, feed))
        assert np.array_equal(run(seeded, feed), run(seeded, feed, symbolic=True))
        return run(seeded, feed)[0]

    like = np.full(20000, 0.25, "f4")
    for y in (drawn("RandomNormal", shape=[20000], mean=3.0, scale=2.0), drawn("RandomNormalLike", like) * 2 + 3):
        np.testing.assert_allclose([y.mean(), y.std(), (y > 7).mean() * 10], [3, 2, 0.2275], atol=0.05)
    for y in (drawn("RandomUniform", shape=[20000], low=1.0, high=3.0), drawn("RandomUniformLike", like) * 2 + 1):
        np.testing.assert_allclose(np.quantile(y, [0, 0.25, 1]), [1, 1.5, 3], atol=0.03)
    assert drawn("RandomUniformLike", np.zeros(50000, "f2")).max() < 1  # none is rounded up
    assert drawn("Bernoulli", like).mean() == pytest.approx(0.25, abs=0.01)
    classes = drawn("Multinomial", np.array([[0, -np.inf, np.log(3)]], "f4"), sample_size=20000)
    assert (np.bincount(classes[0]) / 20000).tolist() == [
        pytest.approx(0.25, abs=0.01),
        0,
        pytest.approx(0.75, abs=0.01),
    ]
    kept = drawn("Dropout", like, np.float32(0.75), np.True_)
    assert set(kept) == {0, 1} and kept.mean() == pytest.approx(0.25, abs=0.01)


def test_deformable_convolution():
    x, w, offsets, mask = normal(2, 4, 6, 7), normal(6, 2, 2, 3), normal(2, 24, 3, 4) * 2, normal(2, 12, 3, 4)
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    agree("DeformConv", 22, x, w, offsets, normal(6), mask, group=2, offset_group=2, **window)


def test_others():
    x = normal(2, 6, 3, 3)
    agree("LRN", 13, x, size=3, alpha=0.5)
    agree("LpNormalization", 13, np.array([[0, 0], [3, -4]], "f4"), p=1)
    agree("GlobalLpPool", 13, x, p=3)
    agree("InstanceNormalization", 7, x, normal(6), normal(6))
    agree("LayerNormalization", 17, x + 10, normal(3, 3), normal(3, 3), axis=2, outputs=3, atol=1e-4)
    agree("GatherND", 12, x, np.array([[[5, -1]], [[0, 2]]]), batch_dims=1)
    agree("GatherElements", 13, x, np.array([[[[2, -1]]]]), axis=3)
    agree("OneHot", 11, np.array([-1, 5, 0]), np.array(3), np.array([2, 7], "f4"), axis=0)
    agree("CumSum", 14, x, np.array(-1), exclusive=1, reverse=1)
    agree("DFT", 17, normal(2, 7, 1), np.array(10), onesided=1, atol=1e-4)
    agree("STFT", 17, normal(2, 40, 1), np.array(5), normal(16), atol=1e-4)


@pytest.mark.parametrize("bounds", [(), (np.float32(-1),), (None, np.float32(2))])
def test_a_missing_clip_bound_is_the_largest_finite_number(bounds):
    agree("Clip", 13, EXTREMES, *bounds)
