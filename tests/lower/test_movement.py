"""The CPU's forms of transposes, strided reads, pools and the like, against the evaluator and beside guard pages."""

import math
import tracemalloc

import numpy as np
import onnx
import pytest
from kernel_harness import check, compile_for, every_device, graph_of, noise, weights
from lower.test_schedules import L, M, N, biased_relu, conv, sizes

import chervil
from chervil.devices.cpu import host
from chervil.ir import build, composites, control, dims, kernel, ops
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph, Node
from chervil.passes import optimize

ISAS = ["avx512", "avx2", "sse2"]


def on_one_isa(test):
    return pytest.mark.rotate(*ISAS)(pytest.mark.parametrize("on", ISAS)(test))


def statements(compiled):
    return [x for each in compiled.lowered.kernels for x in kernel.walk(each.body)]


@on_one_isa
@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64, np.float16, bool])
def test_transposes_in_registers(on, dtype):
    rows = sizes((2, 16, 16), (1, 17, 147), (1, 150, 19), (3, 1, 40), (2, 33, 3), (0, 20, 20))
    compiled = check(lambda x: build.transpose(x, (2, 0, 1)), (L, M, N), dtype=dtype, on=on, sizes=rows)
    assert any(getattr(x, "opcode", None) == kernel.Opcode.INTERLEAVE for x in statements(compiled))


@on_one_isa
@pytest.mark.parametrize(
    ("step", "dtype"), [(2, np.float32), (3, np.uint8), (-1, np.int64), (2, bool), (3, np.float32)]
)
def test_strided_loads_read_nothing_past_their_last_element(on, step, dtype):
    def every_other(x):
        return build.slice_axis(
            x, 1, 0 if step > 0 else x.shape[1] - 1, (x.shape[1] + abs(step) - 1) // abs(step), step
        )

    compiled = check(
        every_other, (M, N), dtype=dtype, on=on, sizes=sizes(*((0, 2, n) for n in (1, 7, 31, 32, 46, 100)))
    )
    assert on == "sse2" or any(isinstance(x, kernel.Load) and x.access.stride == step for x in statements(compiled))


@on_one_isa
@pytest.mark.parametrize(
    ("function", "taps", "strides", "dilations", "pads"),
    [
        ("max", (1, 3, 3), (1, 2, 2), (1, 1, 1), ((0, 0), (1, 1), (1, 1))),
        ("add", (1, 2, 7), (2, 1, 1), (1, 3, 2), ((0, 0), (2, 0), (6, 5))),
        ("min", (6, 6, 1), (1, 1, 1), (1, 1, 1), ((3, 2), (2, 3), (0, 0))),
    ],
)
def test_pools_take_one_axis_at_a_time(on, function, taps, strides, dilations, pads):
    pool = ops.Pool(function, taps, ops.Window(strides, dilations, pads))
    compiled = check(lambda x: build.apply(pool, x), (L, M, N), on=on, sizes=sizes((2, 5, 3), (3, 9, 37), (1, 4, 64)))
    assert sum(x.startswith("reduce") for x in compiled.labels) > 1


@on_one_isa
def test_what_becomes_dots_slices_and_long_vectors(on):
    def layers(a, vector, rows, index):
        reflected = build.gather(rows, [build.constant(np.pad(np.arange(256), (3, 2), "reflect"))], 1)
        edged = build.gather(rows, [build.constant(np.pad(np.arange(256), (0, 4), "edge"))], 1)
        tiled = build.reshape(build.broadcast(build.reshape(a, (M, 1, 70)), (M, 3, 70)), (M, 210))
        picks = build.cast(build.less(index, 0), np.int64)
        dots = build.matmul(a, build.transpose(vector, (1, 0))), build.matmul(vector, build.transpose(a, (1, 0)))
        everything = build.reduce("max", build.reshape(build.transpose(rows, (1, 0)), (512,)), [0])
        sums = (
            build.scatter(a, build.broadcast(vector, (5, 70)), [picks], "add"),
            build.apply(ops.Cumulative("add", 0), rows),
        )
        return (
            *dots,
            reflected,
            edged,
            tiled,
            build.gather(rows, [picks]),
            build.concat([rows, rows], 1),
            everything,
            *sums,
        )

    labels = check(layers, (M, 70), (1, 70), (2, 256), (5,), on=on, sizes=sizes((0, 2, 0), (0, 19, 0))).labels
    assert not any("matmul" in x for x in labels) and sum("gather" in x for x in labels) == 1


@every_device
@pytest.mark.parametrize(("stride", "dilation", "pad"), [(1, 1, (1, 1)), (2, 2, (0, 3))])
def test_a_depthwise_convolution_in_three_dimensions(on, stride, dilation, pad):
    def layer(x):
        return biased_relu(conv(x, weights(20, 1, 3, 2, 3), stride, dilation, pad, groups=20))

    compiled = check(layer, (L, M, 4, 7, 20), on=on, sizes=sizes((2, 5, 0), (1, 2, 0)))
    assert sum(x.startswith("conv_depthwise") for x in compiled.labels) == 3


def test_winograd_serves_two_of_three_axes():
    op = ops.Conv(ops.Window((2, 1, 1), (1, 1, 1), ((0, 1), (1, 1), (1, 1))), 1, channels_last=True)
    compiled = check(
        lambda x: build.apply(op, x, weights(16, 8, 2, 3, 3)), (L, M, 7, 9, 8), sizes=sizes((2, 5, 0), (1, 1, 0))
    )
    assert compiled.labels[-1].startswith("conv_winograd")


@on_one_isa
@pytest.mark.parametrize(
    ("dtype", "channels", "groups"),
    [(np.uint8, 3, 1), (np.int8, 3, 1), (np.int8, 1, 1), (np.uint8, 24, 24), (np.int8, 24, 24)],
)
def test_images_of_bytes_with_a_zero_point(on, dtype, channels, groups):
    def layer(x):
        image = build.sub(build.cast(build.transpose(x, (0, 2, 3, 1)), np.int32), 5)
        return conv(image, weights(24, channels // groups, 3, 3, dtype=np.int32), 2, pad=(1, 1), groups=groups)

    compiled = compile_for(graph_of(layer, (L, channels, 37, 21), dtype=dtype), on)
    compiled.check([np.random.default_rng(0).integers(0, 256, (2, channels, 37, 21)).astype(dtype)])
    assert not any(isinstance(x, kernel.Store) and x.value.dtype == np.float32 for x in statements(compiled))


@every_device
@pytest.mark.parametrize(("groups", "space"), [(4, (M, N)), (16, (M,)), (1, (3, M, 2))])
def test_a_group_norm_stays_in_the_layout_of_its_convolutions(on, groups, space):
    def layers(x):
        y = build.add(conv(x, weights(16, 16, *[1] * len(space)), channels_last=False), 100)
        grouped = build.reshape(y, (L, groups, y.type.size // L // groups))
        y = build.reshape(build.apply(composites.Normalize(2, 1e-5), grouped), y.shape)
        return conv(y, weights(16, 16, *[1] * len(space)), channels_last=False)

    graph = graph_of(layers, (L, 16, *space))
    optimized = optimize(graph, host.host_target())
    assert (
        sum(
            isinstance(x.op, ops.Transpose) and x.output.type.size == graph.inputs[0].type.size for x in optimized.nodes
        )
        == 2
    )
    x = noise((2, 16, *(n if isinstance(n, int) else 9 for n in space)))
    np.testing.assert_allclose(compile_for(optimized, on).run([x])[0], evaluate(graph, [x])[0], atol=2e-4)


@pytest.mark.parametrize("trips", [1, 4])
def test_a_loop_reads_large_weights_in_both_directions(trips):
    size = math.isqrt(host.host_target().cache_bytes // 4) + 3
    w, h, count = weights(size, size), build.parameter("h", np.float32, (1, size)), Symbol("$trips")
    step = build.elementwise("tanh", build.matmul(h, build.div(w, size)))
    done = build.add(before := build.parameter("i", np.int64, ()), 1)
    loop = control.Loop(Graph((h, before), (build.less(done, trips), step, done)), 2, count)
    x = build.parameter("x", np.float32, h.shape)
    node = Node(loop, [build.constant(True), x, build.constant(0, np.int64)])
    compiled = compile_for(Graph((x,), node.outputs[:1], effects=(node,)))
    compiled.check([noise(h.shape)])
    assert any(count in dims.symbols_of(*x.sizes) for x in compiled.lowered.plan.launches)


@pytest.mark.parametrize(("space", "taps", "outputs"), [((M,), (7,), 1), ((6, M), (3, 3), 2)])
def test_a_convolution_with_few_outputs_is_dot_products(space, taps, outputs):
    op = ops.Conv(ops.Window((2,) * len(taps), (1,) * len(taps), ((1, 2),) * len(taps)), 1, True)
    w = weights(outputs, 70, *taps)
    compiled = check(lambda x: build.apply(op, x, w), (2, *space, 70), sizes=[{M: 4}, {M: 19}])
    assert any(label.startswith("reduce") for label in compiled.labels)


@every_device
def test_a_replacement_that_reads_under_a_view_repeats_no_layer(on):
    def layers(x):
        for _ in range(3):
            y = build.reshape(build.transpose(build.matmul(x, weights(8, 8)), (1, 0, 2)), (2, 3, 8))
            x = build.div(y, build.reduce("max", y, range(3)))
        return x

    assert sum("matmul" in label for label in check(layers, (2, 3, 8), on=on).labels) == 3


@pytest.mark.parametrize(("low", "high", "is_tested"), [(0, 4, False), (0, 5, True), (-6, 4, True)])
def test_only_indices_that_are_proven_in_range_go_untested(low, high, is_tested):
    x, index = build.parameter("x", np.float32, (19, 5)), build.parameter("i", np.int64, (N,))
    rows = build.gather(build.transpose(x, (1, 0)), [build.clamp(index, low, high)])
    compiled = compile_for(Graph((x, index), (rows,)))
    compiled.check([noise((19, 5)), np.array([4, -5, 0, 2, 2, -1, 3])])
    assert any(launch.faults for launch in compiled.lowered.plan.launches) == is_tested


def test_a_large_output_whose_size_comes_from_data_outlives_the_next_run():
    x, count, size = (
        build.parameter("x", np.float32, (1 << 17,)),
        build.parameter("n", np.int64, ()),
        Symbol("$n", 0, 1 << 17),
    )
    part = build.elementwise("neg", build.slice_axis(x, 0, 0, size))
    compiled = compile_for(Graph((x, count), (part,), effects=(Node(ops.ReadSize(size), [count]),)))
    feeds = [[noise((1 << 17,), seed=n), np.array(n)] for n in (100_000, 100_001, 5, 1 << 17)]
    for (values, n), (got,) in zip(feeds, [compiled.run(feed) for feed in feeds]):
        np.testing.assert_array_equal(got, -values[:n])


@pytest.mark.parametrize("limit", [10**9, 2**63 - 1])
def test_a_limit_on_boxes_that_means_none_takes_no_memory(limit):
    """torchvision exports the larger."""
    engine = chervil.compile(
        onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 13]>
        g (float[1, n, 4] boxes, float[1, 1, n] scores) => (int64[k, 3] y) <int64[1] most = {{{limit}}}> {{
            y = NonMaxSuppression(boxes, scores, most)
        }}""")
    )
    boxes, scores = np.float32([[[0, 0, 1, 1], [0, 0, 1, 1], [2, 2, 3, 3]]]), np.float32([[[1, 3, 2]]])
    tracemalloc.start()
    try:
        assert engine.run({"boxes": boxes, "scores": scores})["y"][:, 2].tolist() == [1, 2]
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_a_pixel_shuffle_of_short_runs_follows_its_convolution():
    def upsampled(x):
        y = build.reshape(
            build.apply(ops.Conv(ops.Window((1, 1), (1, 1), ((0, 0),) * 2), 1, True), x, weights(20, 6, 1, 1)),
            (2, 3, M, 2, 2, 5),
        )
        return build.maximum(build.reshape(build.transpose(y, (0, 1, 3, 2, 4, 5)), (2, 6, 2 * M, 5)), 0)

    assert check(upsampled, (2, 3, M, 6), sizes=[{M: 1}, {M: 9}]).labels == ["conv", "max"]


@pytest.mark.parametrize("rows", [5, 37])
def test_many_taps_along_the_last_axis(rows):
    places = build.constant(np.random.default_rng(0).integers(0, 50, (19, 6)))
    compiled = check(
        lambda x: build.reduce("add", build.mul(build.gather(x, [places], 2), weights(19, 6)), [3]), (2, rows, 50)
    )
    assert ("transpose" in compiled.labels) == (rows == 37)


def test_padding_by_edges_is_one_pass():
    def padded(x):
        rows, columns = (build.constant(np.arange(-3, n + 3).clip(0, n - 1)) for n in x.shape[1:])
        return build.gather(build.gather(build.matmul(x, weights(30, 30)), [rows], 1), [columns], 2)

    labels = check(padded, (2, 9, 30)).labels
    assert labels.count("matmul") == 1 and "concat gather" in labels
