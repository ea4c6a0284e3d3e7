"""Resize against ONNX Runtime: ties of the nearest element, and scales and sizes that come from data."""

from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
from formats.onnx_support import assert_same

import chervil
from chervil.errors import InputError

TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
NEAREST = [f'coordinate_transformation_mode="{t}", nearest_mode="{r}"' for t, r in product(TRANSFORMS, ROUNDINGS)]
# In each, float32 puts a coordinate just beside an exact tie.
TIES = [(14, 19), (14, 39), (20, 6), (7, 2), (7, 38), (3, 11), (11, 29), (18, 21)]


def model_of(inputs, nodes, before="", opset=19):
    outputs = ", ".join(f"float[] y{i}" for i in range(len(nodes)))
    body = " ".join(f"y{i} = {node}" for i, node in enumerate(nodes))
    head = f'<ir_version: 9, opset_import: ["": {opset}]>'
    return onnx.parser.parse_model(f"{head} g ({inputs}) => ({outputs}) {{ {before} {body} }}")


def agrees(model, feeds, device="cpu"):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    engine, peer = chervil.compile(model, device), onnxruntime.InferenceSession(model.SerializeToString(), options)
    for feed in feeds:
        assert_same(engine.run(feed).values(), peer.run(None, feed), atol=1e-4)
    return engine


def test_nearest_ties_with_sizes_from_an_input():
    model = model_of("float[w] x, int64[1] s", [f"Resize<{options}>(x, , , s)" for options in NEAREST])
    sizes = [*range(1, 23), 39, 224, 299]
    agrees(model, ({"x": np.arange(old, dtype="f4"), "s": np.array([new])} for old, new in product(sizes, sizes)))


def test_nearest_ties_with_constant_sizes():
    before = " ".join(
        f"x{i} = Constant<value_floats={np.arange(float(old)).tolist()}>() s{i} = Constant<value_ints=[{new}]>()"
        for i, (old, new) in enumerate(TIES)
    )
    agrees(model_of("", [f"Resize<{x}>(x{i}, , , s{i})" for x in NEAREST for i in range(len(TIES))], before), [{}])


def test_nearest_ties_on_a_gpu(gpu):
    model = model_of("float[w] x, int64[1] s", [f"Resize<{options}>(x, , , s)" for options in NEAREST[:2]])
    agrees(model, ({"x": np.arange(old, dtype="f4"), "s": np.array([new])} for old, new in TIES), gpu)


MODES = [
    'mode="nearest"',
    'mode="nearest", coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="ceil"',
    'mode="linear"',
    'mode="linear", coordinate_transformation_mode="align_corners"',
    'mode="cubic", exclude_outside=1',
    'mode="linear", antialias=1, exclude_outside=1',
    'mode="cubic", antialias=1, exclude_outside=1',
]
X = np.random.default_rng(0).standard_normal((2, 3, 8, 10)).astype("f4")
SCALES = [(2, 2), (0.5, 1.5), (1, 0.3), (3, 1), (0.25, 0.7)]


def test_one_plan_serves_all_scales():
    model = model_of("float[2, 3, h, w] x, float[4] s", [f"Resize<{options}>(x, , s)" for options in MODES])
    engine = agrees(model, ({"x": X, "s": np.array([1, 1, *pair], "f4")} for pair in SCALES))
    assert engine.stats.compilations + engine.stats.cache_hits == 1
    for bad in (0, -1, np.nan, np.inf):
        with pytest.raises(InputError, match=r"Resize:y0.*scales must be positive"):
            engine.run({"x": X, "s": np.array([1, 1, 1, bad], "f4")})


def test_scales_from_data_may_change_the_batch_and_the_channels():
    scales = [(1, 1, 2, 2), (1, 2, 1, 0.5), (1.5, 1, 1, 2), (1, 1, 0.5, 1)]
    model = model_of("float[2, 3, h, w] x, float[4] s", ["Resize(x, , s)"])
    agrees(model, ({"x": X, "s": np.array(each, "f4")} for each in scales))


@pytest.mark.parametrize(("op", "opset", "scales"), [("Upsample", 9, [(2, 1.5), (1, 3)]), ("Resize", 10, SCALES)])
def test_scales_from_data_in_old_opsets(op, opset, scales):
    nodes = [f'{op}<mode="{mode}">(x, s)' for mode in ("nearest", "linear")]
    model = model_of("float[2, 3, h, w] x, float[4] s", nodes, opset=opset)
    agrees(model, ({"x": X, "s": np.array([1, 1, *pair], "f4")} for pair in scales))


def test_sizes_from_data_keep_a_nan_in_its_channel():
    model = model_of(
        "float[2, 3, h, w] x, float[4] f", [f"Resize<{x}>(x, , , s)" for x in MODES[2:]], "s = Cast<to=7>(f)"
    )
    x = X.copy()
    x[1, 1] = np.nan
    agrees(model, ({"x": x, "f": np.array([2, 3, *pair], "f4")} for pair in [(16, 5), (3, 10), (5, 23)]))


def test_a_float_range_has_the_length_that_onnx_runtime_gives():
    model = model_of("float a, float b, float c", ["Range(a, b, c)"])
    feeds = ({"a": 0.3, "b": 0.3 + n * 0.1, "c": 0.1} for n in range(1, 25))
    agrees(model, ({name: np.array(x, "f4") for name, x in feed.items()} for feed in feeds))
