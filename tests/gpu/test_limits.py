"""What a GPU's limits must not change: long loops, many buffers, large grids, small types and 32-bit indices."""

import dataclasses
from functools import reduce

import gpus
import numpy as np
import pytest
from kernel_harness import OnGpu, check, compile_for, graph_of, noise, on_each, on_each_kind, weights

from chervil.deploy.web import BACKENDS
from chervil.errors import DeviceError, InputError
from chervil.ir import build, composites, control, ops
from chervil.ir.dims import Symbol
from chervil.ir.graph import Graph, Node
from chervil.ir.target.gpu import DISCRETE_GPU_TUNING
from chervil.lower import lower

M, N = Symbol("m"), Symbol("n")
LONG = 300_000  # Debian's lavapipe ends a thread's loops after 65,535 iterations, silently
on_webgpu = pytest.mark.parametrize("on", ["webgpu", "browser"])


@on_each()
@pytest.mark.parametrize("length", [N, LONG])
def test_long_reductions_count_every_element(on, length):
    def results(x):
        rows = build.reshape(x, (2, length))
        return build.reduce("add", rows, [1]), build.reduce("add", x, [0]), build.reduce("add", x, [0, 1])

    compiled = compile_for(graph_of(results, (length, 2)), on)
    rows, columns, whole = compiled.run([np.ones((LONG, 2), np.float32)])
    assert (rows.ravel().tolist(), columns.ravel().tolist(), whole.item()) == ([LONG] * 2, [LONG] * 2, 2 * LONG)


@on_webgpu
@pytest.mark.parametrize("length", [N, LONG])
def test_a_long_matmul_counts_every_element(on, length):
    compiled = compile_for(graph_of(lambda a, b: build.add(build.matmul(a, b), 1), (40, length), (length, 4)), on)
    a, b = noise((40, LONG), np.int8).astype(np.float32), noise((LONG, 4), np.int8).astype(np.float32)
    np.testing.assert_array_equal(compiled.run([a, b])[0], a @ b + 1)


@on_webgpu
def test_long_rows_running_sums_and_scatters(on):
    def results(x):
        places = build.elementwise("rem", build.iota(N), 3)
        summed = build.scatter(build.constant(np.zeros(3, np.float32)), x, [places], "add")
        rows = (build.apply(op, x) for op in (composites.Softmax(0), composites.Normalize(0, 1e-5)))
        return summed, build.apply(ops.Cumulative("add", 0), x), *rows

    compiled = compile_for(graph_of(results, (N,)), on)
    for length in (LONG, 5):
        compiled.check([noise((length,), np.uint8).astype(np.float32)])


@on_webgpu
def test_a_loop_that_cannot_be_split_is_right_or_refused(on):
    compiled = compile_for(graph_of(lambda *x: build.apply(composites.Attention(1.0), *x), (2, 4), (N, 4), (N, 4)), on)
    inputs = [noise((2, 4)), noise((LONG, 4)), noise((LONG, 4), seed=1)]
    if compiled.gpu.target.max_trip_count:
        with pytest.raises(DeviceError, match="loop iterations, and this driver stops after 65,535"):
            compiled.run(inputs)
    else:
        compiled.check(inputs, 1e-3)


@on_each()
@pytest.mark.parametrize(("head_size", "width"), [(32, 32), (72, 8), (N, 8)])
def test_attention_in_vectors(on, head_size, width):
    shapes = (2, M, head_size), (2, N, head_size), (2, N, width), (1, M, N)
    sizes = [{M: 1, N: 203}, {M: 70, N: 9}]
    compiled = check(lambda *x: build.apply(composites.Attention(0.2), *x), *shapes, on=on, sizes=sizes)
    assert (set(compiled.labels) == {"attention"}) == (head_size != N)


@pytest.mark.parametrize("unfuses", [False, True])
def test_unfused_attention_does_not_follow_from_min_workgroups(unfuses):
    tuning = dataclasses.replace(DISCRETE_GPU_TUNING, unfuses_attention=unfuses, min_workgroups=0 if unfuses else 128)
    graph = graph_of(lambda x: build.apply(composites.Attention(0.2), x, x, x), (2, 64, 16))
    plan = lower(graph, dataclasses.replace(BACKENDS["webgpu"].target, tuning=tuning)).plan
    assert any(launch.label.startswith("matmul") for launch in plan.launches) == unfuses


def test_a_tuning_is_clamped_to_a_power_of_two_within_the_workgroup_limit():
    tuning = DISCRETE_GPU_TUNING.clamped(48)
    assert (tuning.threads_m, tuning.threads_n, tuning.threads_per_row, tuning.workgroup_size) == (2, 16, 32, 32)
    assert DISCRETE_GPU_TUNING.clamped(1024) == DISCRETE_GPU_TUNING


@pytest.mark.parametrize("on", ["browser"])
def test_a_kernel_binds_no_more_buffers_than_a_browser_allows(on):
    def results(*xs):
        matmul = build.matmul(xs[0], weights(4, 4))
        return reduce(build.add, xs), reduce(build.mul, xs, matmul), build.concat(xs, 0)

    compiled = check(results, *[(3, 4)] * 20, on=on)
    assert max(len(launch.buffers) for launch in compiled.lowered.plan.launches) <= 8


@on_webgpu
def test_more_workgroups_than_one_dimension_holds(on):
    compiled = compile_for(graph_of(lambda x: build.add(x, 1), (N,), dtype=np.int32), on)
    x = np.arange(65_535 * compiled.gpu.target.tuning.workgroup_size + 999, dtype=np.int32)
    np.testing.assert_array_equal(compiled.run_fenced([x], 0, 1)[0], x + 1)


@on_each_kind()
def test_any_rank(on):
    def results(x):
        turned = build.transpose(x, (9, 3, 0, 7, 1, 8, 2, 5, 4, 6))
        return turned, build.reduce("max", turned, [0, 4, 7])

    check(results, (2, N, 2, 3, 1, 2, M, 2, 2, 3), on=on, sizes=[{M: 2, N: 3}])


@on_each_kind()
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.float16])
def test_neighbours_in_a_word_keep_their_values(on, dtype):
    def results(x, y):
        return (
            build.concat([x, y, x], 1),
            build.transpose(x, (1, 0)),
            build.concat([y, y], 0),
            build.reduce("max", x, [1]),
        )

    check(results, (M, N), (M, 8), dtype=dtype, on=on, sizes=[{M: 9, N: 1}, {M: 70, N: 35}])


@on_each_kind()
def test_a_loop_stacks_values_of_odd_sizes(on):
    number, row = build.parameter("", np.int64, ()), build.parameter("", np.uint8, (N,))
    following = build.add(number, 1)
    body = Graph((number, row), (build.less(following, 6), following, build.add(row, build.cast(number, np.uint8))))
    given = build.parameter("row", np.uint8, (N,))
    loop = Node(control.Loop(body, 1, Symbol("trips")), (build.constant(True), build.constant(0), given))
    compiled = compile_for(Graph((given,), loop.outputs, effects=(loop,)), on)
    for length in (1, 3, 6, 301):
        compiled.check([noise((length,), np.uint8)])


@on_each_kind()
def test_of_scattered_updates_to_one_place_the_last_wins(on):
    x, updates = build.parameter("x", np.float32, (7, 4)), build.parameter("updates", np.float32, (N, 4))
    places = build.parameter("places", np.int64, (N,))
    compiled = compile_for(Graph((x, updates, places), (build.scatter(x, updates, [places]),)), on)
    for count in (0, 2, 5000):
        compiled.check([noise((7, 4)), noise((count, 4)), noise((count,), np.int64)])
    with pytest.raises(InputError, match="index 7 is out of range"):
        compiled.run([noise((7, 4)), noise((2, 4)), np.array([1, 7])])


@on_each_kind()
def test_sizes_past_32_bits_are_data_but_never_indices(on):
    count = build.parameter("count", np.int64, ())
    read = Node(ops.ReadSize(size := Symbol("size", None)), [count])
    compiled = compile_for(Graph((count,), (build.sizes([size * 3, -size, 2**40]),), effects=(read,)), on)
    for number in (5, 2**31, -(2**31) - 1, 2**60 + 7):
        assert compiled.run([np.array(number)])[0].tolist() == [3 * number, -number, 2**40]

    read = Node(ops.ReadSize(N), [count])
    compiled = compile_for(Graph((count,), (build.reduce("max", build.iota(N), [0]),), effects=(read,)), on)
    assert compiled.run([np.array(70_000)])[0] == 69_999
    with pytest.raises(DeviceError, match="indices have 32 bits"):
        compiled.run([np.array(2**32 + 5)])


@on_each_kind()
def test_a_tensor_past_the_largest_buffer_is_refused(on, monkeypatch):
    driver = gpus.driver_for(on)
    monkeypatch.setattr(driver, "target", dataclasses.replace(driver.target, max_buffer_bytes=4096))
    compiled = OnGpu(graph_of(build.exp, (N,)), on)
    with pytest.raises(DeviceError, match=r"a tensor needs 4,100 bytes, but the largest buffer .* holds 4,096"):
        compiled.run([noise((1025,))])
    compiled.check([noise((1024,))])


@on_each_kind()
def test_a_new_shape_builds_no_shader(on):
    def layers(x):
        y = build.apply(composites.Normalize(1, 1e-5), build.matmul(x, weights(8, 8)))
        return build.apply(composites.Attention(0.3), y, y, y)

    compiled = compile_for(graph_of(layers, (N, 8)), on)
    built = compiled.gpu.driver.shaders_built
    for rows in (1, 2, 77, 0, 300):
        compiled.check([noise((rows, 8))])
    assert compiled.gpu.driver.shaders_built == built


@on_webgpu
def test_a_run_is_one_submission(on):
    def layers(x):
        return reduce(lambda y, _: build.exp(build.mul(build.matmul(y, weights(8, 8)), 0.01)), range(5), x), build.exp(
            x
        )

    compiled = compile_for(graph_of(layers, (N, 8)), on)
    for rows in (3, 40):
        before = compiled.gpu.driver.submissions
        compiled.run([noise((rows, 8))])
        assert compiled.gpu.driver.submissions == before + 1
