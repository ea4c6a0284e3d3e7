"""NNEF's operations, against Khronos's interpreter, and against NumPy where that lacks them."""

import itertools
import re

import nnef
import numpy as np
import pytest
from formats.nnef_support import document, evaluated, in_khronos, saved
from random_graphs import assert_close

import chervil
from chervil.formats.nnef import operations  # noqa: F401
from chervil.formats.nnef.registry import OPERATIONS

SHAPES = {
    "x": [2, 4, 6, 5],
    "v": [2, 4],
    "c": [1, 4],
    "m": [3, 4],
    "f": [6, 4, 3, 2],  # filters
    "fg": [6, 2, 3, 2],
    "fd": [8, 1, 3, 3],
    "ft": [4, 3, 3, 2],
    "fp": [4, 8, 1, 1],
    "b6": [1, 6],
    "line": [2, 4, 7],
    "fl": [3, 4, 3],
}
# The interpreter runs these only as the standard library defines them.
LOWERED = (
    *("clamp", "prelu", "softabs", "moments", "batch_normalization", "add_n", "copy_n", "rms_pool", "separable_conv"),
    *("separable_deconv", "nearest_downsample", "area_downsample", "nearest_upsample", "l1_normalization"),
    *("l2_normalization", "local_response_normalization", "local_mean_normalization", "local_variance_normalization"),
    *("local_contrast_normalization", "min_max_linear_quantize", "zero_point_linear_quantize", "linear_quantize"),
    "logarithmic_quantize",
)
WINDOW = "size = [1, 2, 3, 2], stride = [1, 1, 2, 1]"
PADDED = f"{WINDOW}, padding = [(0, 0), (1, 0), (1, 2), (0, 1)], dilation = [1, 1, 1, 2]"
UNARY = (
    "neg abs sign exp log log2 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh floor ceil round sqrt sqr"
)
UNARY += " rsqrt rsqr rcp copy sigmoid relu elu selu gelu silu softplus"
CASES = [
    *(f"y = {name}(x);" for name in UNARY.split()),
    *(f"y = {name}(x, c); y2 = {name}(0.75, v);" for name in ("add", "sub", "mul", "div", "pow", "min", "max")),
    *(f"y = {name}(floor(x), floor(v));" for name in ("lt", "gt", "le", "ge", "eq", "ne")),
    "y = round(floor(x * 4.0) / 2.0);",
    "y = and(gt(x, 0.0), not(gt(c, 0.0))); y2 = or(lt(v, 0.0), lt(x, 0.0));",
    "y = select(gt(v, 0.0), x, c); y2 = select(gt(x, 0.0), 1.0, x);",
    "y = clamp(x, -0.5, c); y2 = prelu(x, c); y3 = leaky_relu(x, alpha = 0.2); y4 = softabs(x, epsilon = 0.1);",
    "y = elu(x, alpha = 0.5); y2 = selu(x, alpha = 0.5, lambda = 2.0);",
    "y = cast<integer>(x * 3.0); y2 = cast<scalar>(gt(x, 0.0)); y3 = cast<logical>(floor(x));",
    "y = add_n([x, x, exp(x)]); [y2, y3] = copy_n(v, times = 2);",
    "y = batch_normalization(x, c, abs(c), sin(c), cos(c), epsilon = 0.01);",
    "y = v + constant(shape = [2, 4], value = [1.5]); y2 = v + constant(shape = [1, 4], value = [1.0, 2.0, 3.0, 4.0]);",
    *(f"y = {name}_reduce(x, axes = [3, 1]);" for name in ("sum", "mean", "min", "max")),
    "y = sum_reduce(x, axes = [2], normalize = true); y2, y3 = moments(x, axes = [0, 2]);",
    "y = any_reduce(gt(x, 1.5), axes = [1]); y2 = all_reduce(gt(x, -1.5), axes = [2, 3]);",
    "y = argmax_reduce(floor(x), axes = [2]); y2 = argmin_reduce(floor(x), axes = [1]);",
    "y = softmax(x); y2 = softmax(x, axes = [3]);",
    "y = l1_normalization(x, axes = [1], bias = 0.1); y2 = l2_normalization(x, axes = [2, 3], epsilon = 6.0);",
    "y = matmul(v, m, transposeB = true); y2 = matmul(x, x, transposeA = true);",
    "y = linear(v, m); y2 = linear(v, m, slice(c, axes = [1], begin = [1], end = [0]));",
    "y = reshape(x, shape = [0, -1, 3]); y2 = reshape(x, shape = [0, 2, -1], axis_start = 1, axis_count = 2);",
    "y = unsqueeze(v, axes = [3, 0]); y2 = squeeze(y, axes = [0]); y3 = transpose(x, axes = [2, 0, 1]);",
    "y = concat([v, m, c], axis = 0); y2 = stack([v, exp(v)], axis = 2); [y3, y4] = unstack(v, axis = 0);",
    "[y, y2] = split(x, axis = 2, ratios = [2, 1]); y3 = tile(v, repeats = [3, 2]);",
    "y = slice(x, axes = [2, 3], begin = [-4, 1], end = [0, -1]);",
    "y = slice(x, axes = [3, 2], begin = [4, 1], end = [-6, 9], stride = [-2, 3]);",
    "y = pad(v, padding = [(1, 0), (-1, 2)], value = 2.5);",
    "y = pad(x, padding = [(0, 0), (1, 0), (2, 3), (0, 4)], border = 'replicate');",
    "y = pad(x, padding = [(0, 0), (1, 0), (2, 3), (0, 4)], border = 'reflect');",
    "y = pad(x, padding = [(0, 0), (1, 0), (2, 3), (0, 4)], border = 'reflect-even');",
    "y = gather(x, argmax_reduce(v, axes = [1]), axis = 2);",
    "y = conv(x, f); y2 = conv(x, f, b6, stride = [2, 3]); y3 = conv(line, fl, 0.5, dilation = [2]);",
    "y = conv(x, fg, groups = 2, padding = [(1, 0), (2, 1)], stride = [2, 1], dilation = [1, 3]);",
    "y = conv(x, fd, groups = 0); y2 = conv(x, f, padding = [(-1, 0), (1, -1)]);",
    "y = deconv(x, ft); y2 = deconv(x, ft, stride = [2, 3]); y3 = deconv(x, ft, stride = [2, 2], dilation = [2, 1]);",
    "y = deconv(x, ft, b6, groups = 2, stride = [2, 2], padding = [(1, 0), (0, 1)]);",
    "y = deconv(x, ft, stride = [3, 2], padding = [(1, 1), (0, 0)], output_shape = [2, 3, 18, 11]);",
    "y = deconv(x, ft, stride = [2, 2], output_shape = [2, 3, 11, 9]);",
    "y = separable_conv(x, fd, fp, c, stride = [2, 1]);",
    "y = separable_deconv(x, fd, fp, stride = [2, 1]);",
    *(
        f"y = {name}(x, {attributes}, border = '{border}');"
        for name in ("box", "max_pool", "avg_pool", "rms_pool", "debox")
        for attributes in (WINDOW, PADDED)
        for border in ("constant", "ignore")
    ),
    f"y = box(x, {PADDED}, normalize = true);",
    f"y = debox(x, {WINDOW}, output_shape = [2, 4, 11, 5]);",
    "y = nearest_downsample(x, factor = [2, 5]); y2 = area_downsample(x, factor = [3, 1]);",
    "y = nearest_upsample(x, factor = [2, 3]);",
    *(
        f"y = multilinear_upsample(x, factor = [2, 2], method = '{method}', border = '{border}');"
        for method in ("symmetric", "asymmetric")
        for border in ("constant", "replicate")
    ),
    "y = local_response_normalization(x, size = [1, 3, 1, 1], alpha = 0.5, beta = 0.75, bias = 2.0);",
    "y = local_mean_normalization(x, size = [1, 1, 3, 2]);",
    "y = local_variance_normalization(x, size = [1, 1, 3, 3], bias = 0.1, epsilon = 1.0);",
    "y = local_contrast_normalization(x, size = [1, 1, 3, 3], bias = 0.1);",
    "y = zero_point_linear_quantize(x, 2, 0.11, bits = 4, signed = true, symmetric = true);",
    "y = zero_point_linear_quantize(x, 2, 0.11, bits = 4, signed = false, symmetric = false);",
    "y = linear_quantize(x, -1.0, abs(c), bits = 3); y2 = logarithmic_quantize(x, 1.5, bits = 2);",
    *(
        f"y = min_max_linear_quantize(x, -1.1, 1.3, bits = 4, signed = {signed}, symmetric = {symmetric});"
        for signed, symmetric in (("true", "true"), ("true", "false"), ("false", "false"))
    ),
]


def model(folder, body, fragments=""):
    used = [name for name in SHAPES if name in re.findall(r"\w+", body)]
    externals = "".join(f"{name} = external(shape = {SHAPES[name]});\n" for name in used)
    return saved(folder, {"graph.nnef": document(externals + body, fragments)})


def same_as_khronos(folder, lowered=LOWERED):
    actual, inputs = evaluated(folder)
    expected = in_khronos(folder, inputs, lowered)
    assert_close(actual, [x.astype(np.int64) if x.dtype == np.int32 else x for x in expected], 1e-5)


@pytest.mark.parametrize("body", CASES)
def test_operations_agree_with_the_interpreter(tmp_path, body):
    same_as_khronos(model(tmp_path, body))


def test_every_standard_operation_but_those_on_regions_is_known():
    lacking = (
        nnef.StandardOperations - set(OPERATIONS) - {"external", "variable", "avg_unpool", "max_unpool"}
    )  # the last two are not in 1.0
    assert lacking == {"avg_roi_pool", "max_roi_pool", "roi_resample", "avg_roi_align", "max_roi_align"}


@pytest.mark.parametrize("border", ["replicate", "reflect", "reflect-even"])
def test_a_window_with_a_border_is_one_over_a_padded_tensor(tmp_path, border):
    pads = "(2, 1), (0, 3)"
    calls = (
        f"conv(x, f, padding = [{pads}], border = '{border}')",
        f"max_pool(x, size = [1, 1, 3, 3], padding = [(0, 0), (0, 0), {pads}], border = '{border}')",
        f"avg_pool(x, size = [1, 1, 3, 3], padding = [(0, 0), (0, 0), {pads}], border = '{border}')",
    )
    body = "".join(f"y{i} = {call};" for i, call in enumerate(calls))
    actual, inputs = evaluated(model(tmp_path / "direct", body))
    plain = body.replace(pads, "(0, 0), (0, 0)").replace(f", border = '{border}'", "").replace("(x,", "(padded,")
    padded = f"padded = pad(x, padding = [(0, 0), (0, 0), {pads}], border = '{border}');"
    assert_close(actual, in_khronos(model(tmp_path / "padded", padded + plain), inputs), 1e-5)


def test_a_normalised_debox(tmp_path):
    """The interpreter's own writes out of bounds."""
    plain = f"y = debox(x, {PADDED}) / 12.0; y2 = debox(x, {PADDED}) / debox(x * 0.0 + 1.0, {PADDED});"
    body = f"y = debox(x, {PADDED}, normalize = true); y2 = debox(x, {PADDED}, border = 'ignore', normalize = true);"
    actual, inputs = evaluated(model(tmp_path / "normalised", body))
    assert_close(actual, in_khronos(model(tmp_path / "plain", plain), inputs), 1e-5)


def test_several_axes_count_as_one(tmp_path):
    body = "y = softmax(x, axes = [1, 3]); y2 = argmax_reduce(x, axes = [1, 3]);"
    (weights, positions), (x,) = evaluated(model(tmp_path, body))
    np.testing.assert_allclose(weights, np.exp(x) / np.exp(x).sum((1, 3), keepdims=True), rtol=1e-5)
    np.testing.assert_array_equal(positions, x.transpose(0, 2, 1, 3).reshape(2, 6, 20).argmax(2).reshape(2, 1, 6, 1))


def test_an_index_counts_through_its_window(tmp_path):
    window = "size = [1, 1, 3, 2], stride = [1, 1, 2, 2], padding = [(0, 0), (0, 0), (1, 0), (0, 1)]"
    body = f"""
        y, y2 = max_pool_with_index(x, {window}, border = 'ignore');
        y3 = sample(x, argmax_pool(x, {window}, border = 'ignore'), {window});
        y4 = desample(y, y2, {window}, output_shape = [2, 4, 6, 5]);"""
    (largest, index, sampled, spread), (x,) = evaluated(model(tmp_path, body))
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 1)], constant_values=-np.inf)
    sums = np.zeros_like(padded)
    for n, c, i, j in itertools.product(*map(range, largest.shape)):
        cells = padded[n, c, 2 * i : 2 * i + 3, 2 * j : 2 * j + 2]
        assert (index[n, c, i, j], largest[n, c, i, j], sampled[n, c, i, j]) == (cells.argmax(), *[cells.max()] * 2)
        sums[n, c, 2 * i + cells.argmax() // 2, 2 * j + cells.argmax() % 2] += cells.max()
    np.testing.assert_allclose(spread, sums[:, :, 1:, :-1])


@pytest.mark.parametrize(
    ("method", "places"),
    [
        ("symmetric", (np.arange(21) + 0.5) / 3 - 0.5),
        ("asymmetric", np.arange(21) / 3),
        ("aligned", np.linspace(0, 6, 21)),
    ],
)
def test_upsampling_by_three(tmp_path, method, places):
    (y,), (line,) = evaluated(model(tmp_path, f"y = multilinear_upsample(line, factor = [3], method = '{method}');"))
    np.testing.assert_allclose(y, np.apply_along_axis(lambda row: np.interp(places, range(7), row), 2, line), atol=1e-5)


FRAGMENTS = """
fragment total(parts: tensor<scalar>[], weights: scalar[] = [1.0, 0.5, 2e-1]) -> (sum: tensor<scalar>)
{
    sum = parts[0] * weights[0] + total(parts[1:], weights = weights[1:]) if length_of(parts) > 1 else parts[0];
}
fragment halves<?>(input: tensor<?>, axis: integer = 1) -> (low: tensor<?>, high: tensor<?>)
{
    [low, high] = split(input, axis = axis, ratios = [1] * 2);
}
fragment smooth(input: tensor<scalar>, sizes: integer[], mode: string = "constant") -> (output: tensor<scalar>)
{
    pads = [for size in sizes, i in range_of(sizes) if size > 0 && i != 7 yield ((size - 1) / 2, size / 2)];
    (first, last) = pads[0];
    strength = scalar(2 ^ length_of(sizes) + first * last) if (3 in sizes) || !(mode == 'x') else 0.0;
    output = box(input, size = [1, 1] + sizes, padding = [(0, 0)] * 2 + pads, border = mode) / strength;
}
"""


def test_fragments_and_expressions(tmp_path):
    body = """
        y, y2 = halves(total([x, exp(x), c]));
        y3 = smooth(x, sizes = [3, 4]) ^ 2.0 - 1.5 * (-v) / 2.0;  # a comment
        y4 = select(and(x > 0.5, c <= 0.0), x, scalar(integer(-7.9) / 2));"""
    same_as_khronos(model(tmp_path, body, FRAGMENTS), ["total", "halves", "smooth"])


def test_a_sign_binds_tighter_than_a_sum(tmp_path):
    (y, y2), (v,) = evaluated(model(tmp_path, "y = -v + 3.0; y2 = -v ^ 2.0;"))
    assert_close([y, y2], [3 - v, -(v * v)])


def test_signed_quantized_values_reach_one_further_down(tmp_path):
    """Khronos's parser reads the `-r - 1.0` in this operation's definition as `-(r - 1.0)`."""
    body = "y = zero_point_linear_quantize(x, 2, 0.11, bits = 4, signed = true, symmetric = false);"
    (y,), (x,) = evaluated(model(tmp_path, body))
    np.testing.assert_allclose(y, (np.clip(np.rint(x / 0.11) + 2, -8, 7) - 2) * 0.11, rtol=1e-6)


def test_compiled_kernels_agree_too(tmp_path):
    body = f"""
        z = deconv(prelu(conv(x, fd, groups = 0), 0.1), reshape(fp, shape = [8, 1, 2, 2]), stride = [2, 2]);
        y = debox(avg_pool(multilinear_upsample(z, factor = [2, 2]), {WINDOW}, border = 'ignore'), {WINDOW});"""
    _, inputs = evaluated(model(tmp_path, body))
    engine = chervil.compile(tmp_path)
    outputs = engine.run(dict(zip((x.name for x in engine.inputs), inputs)))
    assert_close(list(outputs.values()), in_khronos(tmp_path, inputs, LOWERED), 1e-5)
