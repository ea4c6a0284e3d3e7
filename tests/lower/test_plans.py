"""What is fused, what memory is planned, and control flow."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pytest
from kernel_harness import (
    Compiled,
    check,
    compile_for,
    every_device,
    graph_of,
    noise,
    weights,
)

from chervil.deploy.web.backends import BACKENDS
from chervil.devices.executable import RunContext, profile
from chervil.errors import DeviceError, InputError
from chervil.ir import build, composites, control, dims, hosted, ops
from chervil.ir.dims import Symbol
from chervil.ir.graph import CheckFailed, Graph, Node, TensorType
from chervil.ir.host import Host
from chervil.ir.plan import THREADS
from chervil.lower import lower

N = Symbol("n")


@every_device
def test_an_epilogue_takes_a_value_that_is_read_twice_inside_it(on):
    def swish(x):
        y = build.matmul(x, weights(8, 8))
        return build.add(build.mul(y, build.elementwise("sigmoid", y)), x)

    assert check(swish, (5, 8), on=on).labels == ["matmul sigmoid mul add"]


def test_an_epilogue_stops_at_a_value_that_is_needed_elsewhere():
    def both(x):
        y = build.exp(build.matmul(x, weights(5, 5)))
        return build.add(y, build.transpose(y, (1, 0)))

    assert check(both, (5, 5)).labels == ["matmul exp", "add"]


@every_device
def test_a_costly_value_is_not_computed_again_for_each_broadcast_element(on):
    assert check(lambda x, y: build.mul(x, build.exp(y)), (40, 9), (1, 9), on=on).labels == ["exp", "mul"]


@every_device
def test_a_row_kernel_takes_what_comes_before_and_after(on):
    def layer_norm(x):
        return build.mul(build.apply(composites.Normalize(1, 1e-5), build.add(x, weights(9))), weights(9))

    assert check(layer_norm, (4, 9), on=on).labels == ["normalize add mul"]


@every_device
def test_a_very_long_chain_is_cut_into_kernels(on):
    def chain(x):
        for _ in range(2000):
            x = build.add(x, 1)
        return x

    compiled = check(chain, (9,), on=on)
    assert len(compiled.labels) < 100 and len(compiled.lowered.kernels) <= 2


def layers(x, count=12):
    w = build.constant(noise((64, 64)) / 8)
    for _ in range(count):
        x = build.elementwise("tanh", build.matmul(x, w))
    return x


def test_repeated_layers_share_a_kernel_a_packed_weight_and_two_buffers():
    compiled = check(layers, (100, 64))
    plan = compiled.lowered.plan
    assert (len(plan.launches), len(compiled.lowered.kernels), len(plan.constants)) == (12, 1, 1)
    assert plan.arena_bytes == 2 * 100 * 64 * 4


def test_separate_buffers_are_neither_shared_nor_in_the_arena():
    compiled = compile_for(graph_of(layers, (100, 64)))
    plan = lower(compiled.graph, compiled.cpu.target, separate_buffers=True).plan
    assert plan.arena_bytes == 0 and sum(buffer.kind == "heap" for buffer in plan.buffers) == 11


def test_a_bucket_has_a_fixed_arena_and_refuses_a_larger_size():
    bucket = Symbol("n", 0, 32)
    compiled = check(layers, (bucket, 64), sizes=[{bucket: size} for size in (0, 1, 7, 32)])
    assert dims.evaluate(compiled.lowered.plan.arena_bytes, {THREADS: 1}) == 2 * 32 * 64 * 4
    with pytest.raises(InputError):
        compiled.run([noise((33, 64))])


def counting_loop(on):
    """Appends the pass's number to a vector, and stacks its square, until the number reaches a limit."""
    length, trips = Symbol("length"), Symbol("trips")
    number, limit = (build.parameter(name, np.int64, ()) for name in ("number", "limit"))
    seen = build.parameter("seen", np.int64, (length,))
    following = build.add(number, 1)
    results = following, build.concat([seen, build.reshape(number, (1,))], 0), build.mul(number, number)
    body = Graph((number, seen, limit), (build.less(following, limit), *results))
    given = build.parameter("limit", np.int64, ())
    operands = build.less(0, given), build.constant(0), build.constant(np.zeros(0, np.int64)), given
    loop = Node(control.Loop(body, 2, trips, (length,)), operands)
    return compile_for(Graph((given,), loop.outputs, effects=(loop,)), on)


@every_device
@pytest.mark.parametrize("limit", [0, 1, 300])
def test_a_loop_whose_values_grow(on, limit):
    last, seen, squares = counting_loop(on).run_fenced([np.array(limit)], 1, 2)
    assert (last, seen.tolist(), squares.tolist()) == (limit, [*range(limit)], [n * n for n in range(limit)])


@every_device
def test_a_timeout_ends_a_loop_that_would_not(on):
    compiled = counting_loop(on)
    with pytest.raises(DeviceError, match="timeout"):
        compiled.executable.run([np.array(2**62)], RunContext(timeout=0.05))
    assert compiled.run([np.array(3)])[0] == 3


@every_device
def test_only_the_branch_that_runs_is_checked(on):
    size = Symbol("size")
    flag, x = build.parameter("flag", bool, ()), build.parameter("x", np.float32, (N,))
    branches = graph_of(lambda y: build.reshape(y, (6,)), (N,)), graph_of(lambda y: build.concat([y, y], 0), (N,))
    node = Node(control.If(*branches, (build.parameter("", np.float32, (size,)).type,), (size,)), (flag, x))
    compiled = compile_for(Graph((flag, x), (build.exp(node.output),), effects=(node,)), on)
    compiled.check([np.array(True), noise((6,))])
    compiled.check([np.array(False), noise((5,))])
    with pytest.raises(CheckFailed):
        compiled.run([np.array(True), noise((5,))])


@every_device
def test_a_size_from_data_is_checked_before_memory_is_taken(on):
    count = build.parameter("count", np.int64, ())
    read = Node(ops.ReadSize(N), [count])
    compiled = compile_for(Graph((count,), (build.iota(N),), effects=(read,)), on)
    assert compiled.run([np.array(20)])[0].tolist() == [*range(20)]
    for size, error in [(-1, CheckFailed), (2**58, DeviceError), (2**62, DeviceError if on else InputError)]:
        with pytest.raises(error):
            compiled.run([np.array(size)])


@every_device
def test_a_profile_counts_the_work_at_the_true_sizes(on):
    compiled = compile_for(graph_of(lambda x: layers(x, 2), (N, 64)), on)
    timings = profile(compiled.executable, [noise((7, 64))], 2)
    assert [timing.flops for timing in timings] == [2 * 7 * 64 * 64] * 2


@every_device
def test_a_host_step_binds_sizes_and_passes_objects_through_kernels(on, monkeypatch):
    def words(text, separator):
        return [np.array(text.item().split(separator), object)]

    monkeypatch.setitem(hosted.FUNCTIONS, "words", words)
    text = build.parameter("text", object, ())
    split = Node(Host("words", '{"separator": ","}', (TensorType(np.dtype(object), (N,)),), (N,)), [text])
    compiled = compile_for(Graph((text,), (build.slice_axis(split.output, 0, N - 1, N, -1),), effects=(split,)), on)
    for given in ("a,b,größe", "", ",".join("x" * 40)):
        assert compiled.run([np.array(given, object)])[0].tolist() == given.split(",")[::-1]
    monkeypatch.setitem(hosted.FUNCTIONS, "words", lambda text, separator: [np.zeros(2)])
    with pytest.raises(InputError, match="the result is float64"):
        compiled.run([np.array("", object)])


def test_append_writes_only_the_new_part_of_its_cache():
    capacity, past = Symbol("capacity"), Symbol("past")
    cache, length, new = (build.parameter("", np.float32, shape) for shape in [(2, capacity, 9), (past, 0), (2, N, 9)])
    longer = build.apply(ops.Append(1, past), cache, build.exp(new))
    compiled = Compiled(Graph((cache, length, new), (build.slice_axis(longer, 1, 0, past + N),)))
    held, fresh = noise((2, 8, 9)), noise((2, 3, 9))
    expected = np.concatenate([held[:, :4], np.exp(fresh), held[:, 7:]], 1)
    np.testing.assert_allclose(compiled.run([held, noise((4, 0)), fresh])[0], expected[:, :7], 1e-6)
    np.testing.assert_allclose(held, expected, 1e-6)
    with pytest.raises(CheckFailed):
        compiled.run([held, noise((6, 0)), fresh])


@dataclass(frozen=True)
class Gated(composites.Composite):
    """No target has a schedule for it. Its parts need selection, and one is a composite with a schedule."""

    def infer(self, x, w):
        return ops.MatMul().infer(x, w)

    def decompose(self, x, w):
        y = build.matmul(x, w)
        return build.mul(y, build.apply(composites.Softmax(1), y))


@dataclass(frozen=True)
class TwiceGated(Gated):
    def decompose(self, x, w):
        return build.apply(Gated(), build.apply(Gated(), x, w), w)


def twice_gated(x):
    return build.apply(TwiceGated(), x, weights(8, 8))


@every_device
def test_a_composite_without_a_schedule_is_decomposed(on):
    labels = check(twice_gated, (N, 8), on=on, sizes=[{N: 5}], tolerance=1e-4).labels
    kinds = groupby(label.split()[0] for label in labels)  # a GPU has several kernels for a matmul
    assert [kind for kind, _ in kinds] == ["matmul", "softmax"] * 2


def test_a_fragment_shader_decomposes_every_composite():
    lowered = lower(graph_of(twice_gated, (5, 8)), BACKENDS["webgl"].target)
    assert lowered.plan.launches and not any(isinstance(x.op, composites.Composite) for x in lowered.graph.nodes)
