import threading
import tracemalloc

import numpy as np
import pytest
from runtime.models import assert_same, counts, expected, model, node, random

import chervil
from chervil import InputError

PAIRS = {"present_key": "past_key", "present_value": "past_value"}


def decoder(past="past", batch="batch"):
    """One attention layer with two heads of 8, whose keys grow along their last axis and values along another."""
    nodes = [
        node("Gather", ["table", "ids"], ["x"], "embed"),
        node("Transpose", ["x"], ["q"], perm=[0, 2, 1, 3]),
        node("MatMul", ["q", "wk"], ["k"]),
        node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        node("Tanh", ["q"], ["v"]),
        node("Concat", ["past_key", "kt"], ["present_key"], axis=3),
        node("Concat", ["past_value", "v"], ["present_value"], axis=2),
        node("MatMul", ["q", "present_key"], ["scores"]),
        node("Softmax", ["scores"], ["weights"]),
        node("MatMul", ["weights", "present_value"], ["y"]),
        node("ReduceSum", ["past_value", "two"], ["old_total"]),
        node("Gather", ["y", "pick"], ["picked"], "late", axis=3),
    ]
    inputs = {"ids": (np.int64, [batch, "new"]), "pick": (np.int64, [1])}
    inputs |= {"past_key": [batch, 2, 8, past], "past_value": [batch, 2, past, 8]}
    outputs = dict.fromkeys(["y", "present_key", "old_total", "present_value", "picked"])
    return model(nodes, inputs, outputs, table=random(50, 2, 8), wk=random(8, 8) / 4, two=[2])


def tokens(count, seed=0, batch=2):
    return {"ids": np.random.default_rng(seed).integers(0, 50, (batch, count)), "pick": np.array([3])}


def empty_past(batch=2):
    return {"past_key": random(batch, 2, 8, 0), "past_value": random(batch, 2, 0, 8)}


def buffers_of(state):
    return {name: x for caches, _ in state._carried.contents.caches.values() for name, x in caches.buffers.items()}


def follow(engine, state, proto, feeds, past, pairs=PAIRS):
    """Compare each step with ONNX Runtime, whose outputs are fed back by hand."""
    for feed in feeds:
        wanted = expected(proto, {**past, **feed})
        past = {name: wanted.pop(output) for output, name in pairs.items()}
        assert_same(engine.run(feed, state=state), wanted)
        assert_same({name: state[name] for name in past}, past)
    return past


@pytest.mark.parametrize(
    ("past", "options", "plans"),
    [
        ("past", {}, 2),
        (None, {}, 2),
        ("past", {"buckets": {"new": [1], "past": [16, 128]}}, 3),
        ("past", {"specialize_singletons": True}, 7),
    ],
)
def test_a_decoder_agrees_at_every_step(past, options, plans):
    engine = chervil.compile(decoder(past), **options)
    state = engine.state(PAIRS)
    assert dict(state) == {}
    feeds = [tokens(count, seed) for seed, count in enumerate([1, 5, 1, 70, 1, 3, 200, 1])]
    follow(engine, state, decoder(past), feeds, empty_past())
    assert counts(engine) == (plans, 0)


def test_the_past_is_not_copied():
    engine = chervil.compile(decoder())
    state = engine.state(PAIRS)
    engine.run(tokens(300), state=state)
    peaks = []
    tracemalloc.start()
    try:
        for seed in range(50):
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            engine.run(tokens(1, seed), state=state)
            peaks.append(tracemalloc.get_traced_memory()[1] - before)
    finally:
        tracemalloc.stop()
    assert sorted(peaks)[-2] < 300 * 2 * 2 * 8 * 4  # one of Python's own tables may grow meanwhile
    assert state["past_key"].shape == (2, 2, 8, 350)


def test_the_capacity_grows_geometrically():
    engine = chervil.compile(decoder())
    state, capacities = engine.state(PAIRS), set()
    for seed in range(1000):
        engine.run(tokens(1, seed), state=state)
        capacities.add(buffers_of(state)["past_value"].shape[2])
    assert len(capacities) <= 5
    assert max(capacities) <= 2000


def test_a_failed_run_leaves_the_state_as_it_was():
    engine = chervil.compile(decoder())
    state = engine.state(PAIRS)
    past = follow(engine, state, decoder(), [tokens(4)], empty_past())
    late_fault = {**tokens(2, seed=9), "pick": np.array([8])}
    failures = [late_fault, {**late_fault, **empty_past()}, {**tokens(99), "pick": [8]}, tokens(1, batch=3), {}, [1]]
    for feed in failures:
        with pytest.raises(InputError):
            engine.run(feed, state=state)
        past = follow(engine, state, decoder(), [tokens(1)], past)


def test_a_feed_sets_the_state_and_is_not_changed():
    engine = chervil.compile(decoder())
    first, second = engine.state(PAIRS), engine.state(PAIRS)
    past = follow(engine, first, decoder(), [tokens(6)], empty_past())
    for array in (copied := dict(first)).values():
        array.flags.writeable = False
    branch = follow(engine, second, decoder(), [tokens(2, 1) | copied, tokens(1, 2)], past)
    assert_same(copied, {name: first[name] for name in copied})
    first["past_key"][:] = 0
    follow(engine, first, decoder(), [tokens(3, 3)], past)
    follow(engine, second, decoder(), [tokens(1) | {"past_key": random(2, 2, 8, 9)}, tokens(1)], branch)
    second.reset()
    follow(engine, second, decoder(), [tokens(2, batch=1)], empty_past(1))
    assert counts(engine) == (2, 0)


def test_a_state_plan_is_cached_and_saved(tmp_path):
    engine = chervil.compile(decoder())
    engine.state(PAIRS)
    engine.save(tmp_path / "model.chv")
    for again in (chervil.compile(decoder()), chervil.load(tmp_path / "model.chv", compile=False)):
        follow(again, again.state(PAIRS), decoder(), [tokens(3), tokens(1)], empty_past())
        assert counts(again) == (0, 2)


def recurrent(shape):
    nodes = [node("Add", ["x", "h"], ["t"]), node("Tanh", ["t"], ["next"]), node("Neg", ["next"], ["y"])]
    return model(nodes, {"x": ["n", 4], "h": shape}, {"next": None, "y": None})


@pytest.mark.parametrize("shape", [[3, 4], ["n", 4], [None, 4]])
def test_another_pair_is_fed_back_from_zeros_by_the_same_plan(shape):
    engine, feeds = chervil.compile(recurrent(shape)), [{"x": random(3, 4, seed=seed)} for seed in range(3)]
    follow(engine, engine.state({"next": "h"}), recurrent(shape), feeds, {"h": np.zeros((3, 4), "f")}, {"next": "h"})
    assert counts(engine) == (1, 0)


def test_a_state_whose_size_nothing_implies_must_be_given():
    engine = chervil.compile(recurrent(None))
    state = engine.state({"next": "h"})
    with pytest.raises(InputError, match=r"state 'h'.*first feed must give it"):
        engine.run({"x": random(3, 4)}, state=state)
    feeds = [{"x": random(3, 4), "h": random(4)}, {"x": random(3, 4, seed=1)}]
    follow(engine, state, recurrent(None), feeds, {}, {"next": "h"})


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Concat", ["x", "old"], ["new"], axis=0)],
        [node("Concat", ["old", "x", "old"], ["new"], axis=0)],
        [node("Concat", ["old", "x"], ["t"], axis=0), node("Slice", ["t", "start", "end"], ["new"])],
        [node("Neg", ["old"], ["t"]), node("Concat", ["t", "x"], ["new"], axis=0)],
        [
            node("Greater", ["x", "zero"], ["t"]),
            node("Compress", ["x", "t"], ["c"]),
            node("Concat", ["old", "c"], ["new"], axis=0),
        ],
    ],
    ids=["prepends", "doubles", "slides", "changes", "length from data"],
)
@pytest.mark.parametrize("outputs", [["new"], ["new", "same", "before"]])
def test_near_misses_of_growing_in_place(nodes, outputs):
    nodes = [*nodes, node("Identity", ["new"], ["same"]), node("Identity", ["old"], ["before"])]
    proto = model(nodes, {"x": ["n"], "old": ["m"]}, dict.fromkeys(outputs), start=[-5], end=[99], zero=np.float32(0))
    engine, feeds = chervil.compile(proto), [{"x": random(count, seed=count)} for count in (3, 2, 40, 4)]
    follow(engine, engine.state({"new": "old"}), proto, feeds, {"old": random(0)}, {"new": "old"})


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({}, "maps outputs to inputs"),
        (["present_key"], "maps outputs to inputs"),
        ({"past_key": "present_key"}, "no input 'present_key'"),
        ({"key": "past_key"}, "no output 'key'; it gives 'y'"),
        ({"y": "past_key", "present_key": "past_key"}, "two outputs"),
        ({"y": "ids"}, r"output 'y' \(float32.* cannot be fed to input 'ids' \(int64"),
    ],
)
def test_a_bad_state_is_refused(pairs, message):
    with pytest.raises(InputError, match=message):
        chervil.compile(decoder()).state(pairs)


def test_a_state_belongs_to_one_engine_and_one_run_at_a_time():
    engine, refusals = chervil.compile(decoder()), []
    state = engine.state(PAIRS)
    for wrong in ({}, chervil.compile(decoder()).state(PAIRS)):
        with pytest.raises(InputError, match="this engine's"):
            engine.run(tokens(1), state=wrong)

    def intrude():
        with pytest.raises(InputError, match="in use") as caught:
            engine.run(tokens(1), state=state)
        refusals.append(caught)

    class Slow:
        def __array__(self, dtype=None, copy=None):
            (thread := threading.Thread(target=intrude)).start()
            thread.join()
            return np.array([3])

    engine.run({**tokens(2), "pick": Slow()}, state=state)
    assert refusals
    assert state["past_key"].shape[3] == 2
