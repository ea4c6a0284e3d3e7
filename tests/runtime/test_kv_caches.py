"""States that grow in place, on the CPU and on GPUs."""

import sys
import tracemalloc
from itertools import count
from pathlib import Path
from unittest import mock

import gpus
import numpy as np
import onnx
import pytest
from runtime.models import assert_same, counts, model, node, random
from runtime.test_state import PAIRS, buffers_of, decoder, empty_past, follow, recurrent, tokens

import chervil
from chervil import InputError, UnsupportedError
from chervil.api.engine import Engine, compiled_model
from chervil.runtime.model import CompiledModel
from chervil.runtime.options import Settings

each_gpu = pytest.mark.parametrize("device", gpus.KINDS)


def compiled(proto, device, **options):
    if device in gpus.KINDS:
        gpus.driver_for(device)
    elif device == "xla":
        pytest.importorskip("jax")
    return chervil.compile(proto, device, **options)


def layers(number, shape=(1, 2, "past", 8), dtype=np.float32):
    """Each of so many caches gains `x`."""
    axis, pairs = shape.index("past"), {f"new{n}": f"old{n}" for n in range(number)}
    nodes = [node("Concat", [old, "x"], [new], axis=axis) for new, old in pairs.items()]
    inputs = {"x": (dtype, ["n" if size == "past" else size for size in shape])}
    inputs |= dict.fromkeys(pairs.values(), (dtype, shape))
    return model(nodes, inputs, dict.fromkeys(pairs, (dtype, None))), pairs


@gpus.rotate
@each_gpu
def test_a_decoder_agrees_at_every_step_on_a_gpu(device):
    engine = compiled(decoder(), device)
    state = engine.state(PAIRS)
    with gpus.poisoned(compiled_model(engine).device.driver):
        feeds = [tokens(length, seed) for seed, length in enumerate([3, 1, 1, 1, 1, 70, 1, 1, 1])]
        past = follow(engine, state, decoder(), feeds, empty_past())
        with pytest.raises(InputError, match="out of range"):
            engine.run({**tokens(200), "pick": np.array([8])}, state=state)
        follow(engine, state, decoder(), [tokens(1), tokens(1) | {"past_key": random(2, 2, 8, 81)}, tokens(2)], past)
    assert buffers_of(state).keys() == set(PAIRS.values())
    assert counts(engine) == (2, 0)


@gpus.rotate
@each_gpu
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (np.float16, (2, "past", 8)),
        (np.float16, (2, "past", 3)),
        (np.float16, (3, "past")),
        (np.int8, (3, "past", 1)),
        (np.float64, (2, "past", 2)),
    ],
)
def test_appending_keeps_the_elements_that_share_a_word(device, dtype, shape):
    proto, pairs = layers(1, shape, dtype)
    engine, parts = compiled(proto, device), []
    state = engine.state(pairs)
    with gpus.poisoned(compiled_model(engine).device.driver):
        for seed, length in enumerate([1, 4, 0, 1, 16, 3, 45, 1]):
            parts.append((random(*[length if x == "past" else x for x in shape], seed=seed) * 20).astype(dtype))
            engine.run({"x": parts[-1]}, state=state)
            np.testing.assert_array_equal(state["old0"], np.concatenate(parts, 1), strict=True)
    assert list(buffers_of(state)) == ["old0"]


@gpus.rotate
@each_gpu
def test_new_elements_may_come_from_the_cache_itself(device):
    nodes = [node("Add", ["old", "x"], ["sum"]), node("Concat", ["old", "sum"], ["new"], axis=0)]
    proto = model(nodes, {"x": [4], "old": ["past", 4]}, {"new": None})
    engine, feeds = compiled(proto, device), [{"x": random(4, seed=seed)} for seed in range(4)]
    state = engine.state({"new": "old"})
    follow(engine, state, proto, [feeds[0] | {"old": random(3, 4)}, *feeds[1:]], {}, {"new": "old"})
    assert list(buffers_of(state)) == ["old"]


@gpus.rotate
@each_gpu
def test_a_new_length_builds_nothing_and_moves_no_cache(device):
    engine = compiled(decoder(), device)
    state, driver = engine.state(PAIRS), compiled_model(engine).device.driver
    for length in (100, 1):
        engine.run(tokens(length), state=state)
    built = counts(engine), driver.shaders_built
    spies = {name: mock.Mock(wraps=getattr(driver, name)) for name in ("allocate", "copy", "write", "launch_batch")}
    with mock.patch.multiple(driver, **spies), mock.patch.object(driver, "read", wraps=driver.read) as read:
        for seed in range(40):
            engine.run(tokens(1, seed), state=state)
    assert (counts(engine), driver.shaders_built) == built
    assert spies["allocate"].call_count <= 2  # the scores outgrow their buffer
    assert (spies["copy"].call_count, spies["launch_batch"].call_count) == (0, 40)
    assert sum(call.args[1].size for call in spies["write"].call_args_list) == 40 * 24
    assert sum(nbytes for call in read.call_args_list for _, nbytes in call.args[0]) < 40 * 400


def test_cuda_updates_only_the_nodes_that_depend_on_the_length():
    """Many layers read no cache, and then one appends to it."""
    nodes = [node("MatMul", [f"x{n}", "w"], [f"x{n + 1}"]) for n in range(4)]
    nodes.append(node("Concat", ["old", "x4"], ["new"], axis=0))
    proto = model(nodes, {"x0": [1, 8], "old": ["past", 8]}, {"new": None}, w=random(8, 8) / 3)
    engine, feeds = compiled(proto, "cuda"), [{"x0": random(1, 8, seed=seed)} for seed in range(9)]
    state, driver = engine.state(pairs := {"new": "old"}), compiled_model(engine).device.driver
    past = follow(engine, state, proto, feeds[:4], {"old": random(0, 8)}, pairs)
    calls, names = mock.Mock(), ("cuGraphExecKernelNodeSetParams", "cuGraphLaunch", "cuLaunchKernel")
    for name in names:
        calls.attach_mock(mock.Mock(wraps=getattr(driver.api, name)), name)
    with mock.patch.multiple(driver.api, **{name: getattr(calls, name) for name in names}):
        follow(engine, state, proto, feeds[4:], past, pairs)
    assert [name for name, _, _ in calls.mock_calls] == [*names[:2]] * 5


@pytest.mark.parametrize(
    ("device", "options"), [("cpu", {}), ("opencl", {}), ("opencl", {"memory_budget": 1 << 20}), ("xla", {})]
)
def test_a_truncated_state_goes_on_from_its_prefix(device, options):
    engine = compiled(decoder(), device, **options)
    state = engine.state(PAIRS)
    past = follow(engine, state, decoder(), [tokens(4)], empty_past())
    follow(engine, state, decoder(), [tokens(3, seed=1)], past)
    buffers = buffers_of(state)
    for length in (9, 4, 6):
        state._carried.truncate(length)
    follow(engine, state, decoder(), [tokens(3, seed=2)], past)
    state._carried.truncate(0)
    follow(engine, state, decoder(), [tokens(4, seed=3)], empty_past())
    assert all(x is buffers[name] for name, x in buffers_of(state).items())


def test_a_state_that_is_rewritten_cannot_be_truncated():
    engine = chervil.compile(recurrent(["n", 4]))
    engine.run({"x": random(3, 4)}, state=(state := engine.state({"next": "h"})))
    with pytest.raises(UnsupportedError, match="'h' cannot be truncated"):
        state._carried.truncate(1)


def test_an_interrupt_anywhere_leaves_the_state_as_before_or_after(no_gc):
    """Python handles a signal where a function starts and where a built-in one returns. Each run must regrow."""
    proto, pairs = layers(2)
    engine, parts = chervil.compile(proto), [random(1, 2, length, 8, seed=length) for length in (3, 70, 1)]
    state, lengths = engine.state(pairs), set()
    for moment in count():
        state.reset()
        engine.run({"x": parts[0]}, state=state)
        events = count()

        def interrupt(frame, event, argument, events=events, moment=moment):
            if event in ("call", "c_return") and frame.f_code.co_name != "<genexpr>" and next(events) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            engine.run({"x": parts[1]}, state=state)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        lengths.add(length := state["old0"].shape[2])
        engine.run({"x": parts[2]}, state=state)
        wanted = np.concatenate(parts if length > 3 else parts[::2], 2)
        assert_same(dict(state), dict.fromkeys(pairs.values(), wanted))
    assert 3 in lengths


def test_a_step_calls_no_more_functions_for_more_caches(no_gc):
    """On one thread, since the calls that wake a pool depend on whether its threads sleep."""

    def calls(number):
        proto, pairs = layers(number)
        engine, feed, names = chervil.compile(proto, threads=1), {"x": random(1, 2, 1, 8)}, []
        state = engine.state(pairs)
        for _ in range(2):
            engine.run(feed, state=state)
        sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
        try:
            engine.run(feed, state=state)
        finally:
            sys.setprofile(None)
        return [name for name in names if name != "address"]

    assert calls(20) == calls(2)


def test_working_memory_that_depends_on_the_length_is_seldom_allocated():
    engine, peaks = chervil.compile(decoder()), set()
    state = engine.state(PAIRS)
    for seed in range(500):
        engine.run(tokens(1, seed), state=state)
        peaks.add(engine.stats.peak_device_bytes)
    assert 1 < len(peaks) < 25


def test_growing_frees_each_old_cache_before_it_copies_the_next():
    proto, pairs = layers(40)
    engine = chervil.compile(proto)
    state = engine.state(pairs)
    tracemalloc.start()
    try:
        engine.run({"x": random(1, 2, 250, 8)}, state=state)
        engine.run({"x": random(1, 2, 251, 8)}, state=state)
        current, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 40 * 1002 * 64 < current <= peak < 1.1 * current


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_spare_capacity_is_not_resident():
    def resident():
        return int(Path("/proc/self/smaps_rollup").read_text().partition("Anonymous:")[2].split()[0]) << 10

    proto, pairs = layers(8, (1, 4, "past", 256))
    engine, feed = chervil.compile(proto, threads=1), {"x": random(1, 4, 1024, 256)}
    state, before = engine.state(pairs), resident()
    engine.run(feed, state=state)
    assert buffers_of(state)["old0"].shape[2] == 2048
    assert resident() - before < 1.25 * 8 * feed["x"].nbytes


def test_a_model_for_one_state_builds_only_its_plan(tmp_path):
    plain = chervil.compile(decoder())
    source, options = compiled_model(plain).source, compiled_model(plain).options
    for wanted in [(1, 0), (0, 1)]:
        engine = Engine(CompiledModel(source, options, Settings(cache_dir=str(tmp_path)), state=lambda names: PAIRS))
        follow(engine, engine.state(PAIRS), decoder(), [tokens(3), tokens(1)], empty_past())
        assert (counts(engine), engine.outputs) == (wanted, plain.outputs)


GROUPED = """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
g (float[b, new, 64] qkv, float[b, 1, past, size] k, float[b, 1, past, size] v, int32[b] last, int32 total)
=> (float[b, new, 32] y, float[b, 1, all, size] k2, float[b, 1, all, size] v2) {
  y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(qkv, , , k, v, last, total)
}"""


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_a_cache_whose_head_size_is_a_symbol_starts_empty_and_grows_in_place(device):
    proto, pairs = onnx.parser.parse_model(GROUPED), {"k2": "k", "v2": "v"}
    feeds = [
        {"qkv": random(1, n, 64, seed=end), "last": np.int32([end - 1]), "total": np.array(end, np.int32)}
        for n, end in [(3, 3), (1, 4), (1, 5)]
    ]
    engine = compiled(proto, device)
    state = engine.state(pairs)
    follow(engine, state, proto, feeds, dict.fromkeys("kv", random(1, 1, 0, 16)), pairs)
    assert buffers_of(state).keys() == {"k", "v"}
    with pytest.raises(InputError, match="size is axis 3 of input 'k'"):
        engine.run(feeds[0] | dict.fromkeys("kv", random(1, 1, 0, 8)), state=state)


def test_a_padded_batch_stops_trying_to_grow_in_place():
    proto, pairs = onnx.parser.parse_model(GROUPED), {"k2": "k", "v2": "v"}
    feeds = [
        {"qkv": random(2, n, 64, seed=end), "last": np.int32([end - 1, end - 2]), "total": np.array(end, np.int32)}
        for n, end in [(3, 3), (1, 4), (1, 5), (1, 6)]
    ]
    engine = chervil.compile(proto)
    state, device = engine.state(pairs), compiled_model(engine).device
    with mock.patch.object(device, "upload", wraps=device.upload) as upload:
        for feed in feeds:
            engine.run(feed, state=state)
    assert upload.call_count == 2 * 2
    past = dict.fromkeys("kv", random(2, 1, 0, 16))
    for feed in feeds:
        outputs = engine.run(feed | past)
        past = {name: outputs[output] for output, name in pairs.items()}
    assert_same(dict(state), past)


BODIES = {
    "concatenated": "new = Concat<axis = 1>(old, x)  y = ReduceSum(new)",
    "multiplied": "total = ReduceSum<keepdims = 0>(x)  new = Add(old, total)  rows = Flatten<axis = 2>(x)"
    "  product = MatMul(old, rows)  y = ReduceSum(product)",
    "in a branch": """
    new = If(is_cached) <then_branch = a () => (float[?, ?, ?] joined) { joined = Concat<axis = 1>(old, x) },
                         else_branch = b () => (float[?, ?, ?] same) { same = Identity(x) }>
    y = ReduceSum(new)""",
}


@pytest.mark.parametrize(
    ("body", "declared", "first", "device"),
    [
        ("concatenated", "heads, past, size", (2, 0, 4), "cpu"),
        ("concatenated", "?, ?, ?", (2, 0, 4), "xla"),
        ("multiplied", "2, 3, size", (2, 3, 2), "cpu"),
        ("in a branch", "2, past, 4", (2, 0, 4), "cpu"),
    ],
)
def test_the_graph_implies_the_sizes_that_the_feed_does_not(body, declared, first, device):
    proto = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
    g (float[2, 1, 4] x, float[{declared}] old, bool is_cached) => (float[1, 1, 1] y, float[?, ?, ?] new)
    {{ {BODIES[body]} }}""")
    feeds = [{"x": random(2, 1, 4, seed=step), "is_cached": np.array(step > 0)} for step in range(3)]
    engine, pairs = compiled(proto, device), {"new": "old"}
    follow(engine, engine.state(pairs), proto, feeds, {"old": np.zeros(first, np.float32)}, pairs)
