"""TFLite's variables, and the states that carry them from run to run."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from formats.tflite_steps import File, check_steps, quantized, reals, seeded, subgraph_of  # noqa: F401

import chervil

SHAPE = (1, 4)


def inner(file, name, inputs, dtype=np.float32, shape=SHAPE, options=None, quantization=(), **fields):
    """Applies an operator whose result is not an output."""
    file.apply(name, inputs, [file.tensor(dtype, shape, *quantization)], options, **fields)
    return file.graph.outputs.pop()


def handle(file, name):
    return inner(file, "VAR_HANDLE", [], "resource", (), "VarHandle", sharedName=name)


def assign(file, variable, x):
    file.apply("ASSIGN_VARIABLE", [variable, x], [])


def initialized(**makers):
    """A file whose first run gives each variable the tensor that its function makes."""
    start = subgraph_of(file := File())
    for name, make in makers.items():
        assign(start, handle(start, name), make(start))
    file.apply("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    return file


def ones(file):
    return file.constant(np.ones(SHAPE, np.float32))


def running_sum():
    file = initialized(memory=ones)
    x, memory = file.input(reals(*SHAPE)), handle(file, "memory")
    assign(
        file, memory, file.apply("ADD", [x, inner(file, "READ_VARIABLE", [memory])], [file.tensor(np.float32, SHAPE)])
    )
    return file


def feeds_and_sums(steps=3):
    frames = reals(steps, *SHAPE)
    return [{"t0": x} for x in frames], 1 + np.cumsum(frames, 0)


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_reads_and_writes_happen_in_the_order_of_the_file(device):
    file = initialized(a=ones, b=lambda start: inner(start, "NEG", [ones(start)]), fixed=ones)
    x, (a, b, fixed, scratch) = (
        file.input(reals(*SHAPE)),
        (handle(file, name) for name in ("a", "b", "fixed", "scratch")),
    )
    old_a, old_b = (inner(file, "READ_VARIABLE", [variable]) for variable in (a, b))
    assign(file, scratch, inner(file, "MUL", [x, inner(file, "READ_VARIABLE", [fixed])]))
    assign(file, a, x)
    between = inner(file, "READ_VARIABLE", [handle(file, "a")])
    assign(file, a, old_b)
    assign(file, b, inner(file, "ADD", [old_a, between]))
    file.apply("SUB", [inner(file, "READ_VARIABLE", [scratch]), old_b])
    file.apply("READ_VARIABLE", [b], [file.tensor(np.float32, SHAPE)])
    engine = check_steps(file, device=device)
    engine.run({"t0": file.feed[0]}, state=(state := engine.state()))
    assert sorted(state) == ["a", "b"]


def test_a_variable_stays_on_a_gpu(gpu):
    check_steps(running_sum(), device=gpu)


def test_a_quantised_ring_buffer():
    quantization = 0.02, -3
    file = initialized(
        ring=lambda start: inner(start, "QUANTIZE", [start.constant(reals(1, 3))], np.int8, (1, 3), None, quantization)
    )
    x, ring = file.input(quantized(np.int8, 1, 1), *quantization), handle(file, "ring")
    past = inner(file, "READ_VARIABLE", [ring], np.int8, (1, 3), None, quantization)
    window = file.apply(
        "CONCATENATION", [past, x], [file.tensor(np.int8, SHAPE, *quantization)], "Concatenation", axis=1
    )
    bounds = [file.constant(np.array(numbers, np.int32)) for numbers in ([0, 1], [1, 3])]
    assign(file, ring, inner(file, "SLICE", [window, *bounds], np.int8, (1, 3), None, quantization))
    check_steps(file, 0, steps=5)


def test_a_variable_may_grow():
    file = initialized(history=ones)
    x, history = file.input(reals(*SHAPE)), handle(file, "history")
    past = inner(file, "READ_VARIABLE", [history], shape=())  # so the converter writes a shape that may change
    assign(file, history, file.apply("CONCATENATION", [past, x], None, "Concatenation"))
    check_steps(file)


def test_branches_and_loops_assign_variables():
    file = initialized(memory=ones)
    then, otherwise, condition, body = (subgraph_of(file) for _ in range(4))

    def accumulate(graph, variable, x, op):
        assign(graph, variable, inner(graph, op, [inner(graph, "READ_VARIABLE", [variable]), x]))

    accumulate(then, handle(then, "memory"), x := then.input(reals(*SHAPE)), "SUB")
    then.apply("NEG", [x], [then.tensor(np.float32, SHAPE)])
    otherwise.input(reals(*SHAPE))
    otherwise.apply("READ_VARIABLE", [handle(otherwise, "memory")], [otherwise.tensor(np.float32, SHAPE)])
    count, _ = condition.input(np.int32(0)), condition.input(reals(*SHAPE))
    condition.apply("LESS", [count, condition.constant(np.int32(3))], [condition.tensor(np.bool_, ())])
    count, x = body.input(np.int32(0)), body.input(reals(*SHAPE))
    accumulate(body, handle(body, "memory"), x, "ADD")
    body.apply("ADD", [count, body.constant(np.int32(1))], [body.tensor(np.int32, ())])
    body.apply("TANH", [x], [body.tensor(np.float32, SHAPE)])

    x, sign = file.input(reals(*SHAPE)), file.input(reals(1))
    is_negative = inner(file, "LESS", [sign, file.constant(np.float32(0))], np.bool_, (1,))
    file.apply("IF", [is_negative, x], [file.tensor(np.float32, SHAPE)], "If", thenSubgraphIndex=2, elseSubgraphIndex=3)
    results = [file.tensor(np.int32, ()), file.tensor(np.float32, SHAPE)]
    file.apply("WHILE", [file.constant(np.int32(0)), x], results, "While", condSubgraphIndex=4, bodySubgraphIndex=5)
    del file.graph.outputs[-2:]  # the loop runs only for its assignments
    file.apply("READ_VARIABLE", [handle(file, "memory")], [file.tensor(np.float32, SHAPE)])
    check_steps(file, steps=8)


def test_any_operator_may_write_a_variable_tensor():
    file = File()
    x, memory = file.input(reals(*SHAPE)), file.tensor(np.float32, SHAPE, isVariable=True)
    file.apply("TANH", [inner(file, "ADD", [x, memory])], [memory])
    check_steps(file)


def test_a_variable_that_nothing_fills_is_refused():
    file = File()
    memory = handle(file, "memory")
    assign(file, memory, file.apply("ADD", [file.input(reals(*SHAPE)), inner(file, "READ_VARIABLE", [memory])]))
    with pytest.raises(chervil.UnsupportedError, match="a variable that nothing gives a value"):
        chervil.compile(bytes(file))


def test_a_plain_run_is_a_first_step_and_the_second_one_warns(recwarn):
    engine, (feeds, _) = chervil.compile(bytes(running_sum())), feeds_and_sums()
    assert [x.name for x in engine.inputs] == ["t0"]
    for feed, warned in zip(feeds, (0, 1, 1)):
        np.testing.assert_array_equal(*engine.run(feed).values(), feed["t0"] + 1)
        assert (
            sum("keeps state in 'memory'" in str(x.message) and "engine.state()" in str(x.message) for x in recwarn)
            == warned
        )


def test_states_are_independent_and_can_be_reset_and_branched():
    engine, (feeds, sums) = chervil.compile(bytes(running_sum())), feeds_and_sums(20)

    def stream(state, feeds=feeds):
        return np.stack([y for feed in feeds for y in engine.run(feed, state=state).values()])

    states = [engine.state() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(stream, states):
            np.testing.assert_allclose(got, sums, atol=1e-5)
    np.testing.assert_allclose(
        stream(engine.state(), [feeds[0] | dict(states[0])])[0], sums[-1] + feeds[0]["t0"], atol=1e-5
    )
    states[0].reset()
    np.testing.assert_allclose(stream(states[0]), sums, atol=1e-5)


def test_a_saved_engine_streams_without_compiling(tmp_path):
    engine, (feeds, sums) = chervil.compile(bytes(running_sum())), feeds_and_sums()
    engine.state()
    engine.save(tmp_path / "sum.chv")
    for other in (chervil.load(tmp_path / "sum.chv", compile=False), pickle.loads(pickle.dumps(engine))):
        state = other.state()
        np.testing.assert_allclose([y for x in feeds for y in other.run(x, state=state).values()], sums, atol=1e-6)
        assert other.stats.compilations == 0


def test_pairs_carry_the_variables_too():
    file = running_sum()
    file.apply("ADD", [file.input(reals(*SHAPE)), file.graph.outputs[0]], [file.tensor(np.float32, SHAPE)])
    engine, (feeds, sums) = chervil.compile(bytes(file)), feeds_and_sums()
    state = engine.state({engine.outputs[1].name: engine.inputs[1].name})
    np.testing.assert_allclose([y for x in feeds for y in engine.run(x, state=state).values()], sums, atol=1e-6)
    np.testing.assert_allclose(state[engine.inputs[1].name], sums.sum(0), atol=1e-5)


def test_a_model_without_variables_needs_pairs():
    file = File()
    file.apply("NEG", [file.input(reals(2))])
    with pytest.raises(chervil.InputError, match="the model has no variables"):
        chervil.compile(bytes(file)).state()


def test_a_converted_model_takes_the_variables_that_shapes_name(tmp_path):
    content, (feeds, sums) = bytes(running_sum()), feeds_and_sums()
    with pytest.warns(RuntimeWarning, match=r"keeps state in 'memory' \(float32\[1, 4\]\).*each run is its first step"):
        assert [x.name for x in chervil.compile(chervil.read(content)).inputs] == ["t0"]
    chervil.write(chervil.read(content, shapes={"memory": SHAPE}), tmp_path / "sum.onnx")
    engine = chervil.compile(tmp_path / "sum.onnx")
    state = engine.state({"memory/updated": "memory"})
    feeds[0]["memory"] = np.ones(SHAPE, np.float32)
    np.testing.assert_allclose([y for x in feeds for y in engine.run(x, state=state).values()], sums, atol=1e-6)


def test_calibration_takes_its_feeds_as_consecutive_steps():
    file, weights = running_sum(), reals(8, 4)
    file.apply("FULLY_CONNECTED", [file.graph.outputs.pop(), file.constant(weights), -1])
    feeds = [{"t0": np.ones(SHAPE, np.float32)}] * 10  # the sum grows far beyond that of a first step
    engine = chervil.compile(bytes(file), precision="int8", calibration=feeds)
    state = engine.state()
    *_, last = (y for feed in feeds for y in engine.run(feed, state=state).values())
    np.testing.assert_allclose(last[0], 11 * weights.sum(1), atol=0.3)
