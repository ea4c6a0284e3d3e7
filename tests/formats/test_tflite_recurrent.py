"""TFLite's LSTM, RNN and SVDF operators over several runs, against one LiteRT interpreter."""

import numpy as np
import pytest
from formats.tflite_steps import File, check_steps, litert_steps, quantized, reals, seeded  # noqa: F401

import chervil

BATCH, STEPS, FEATURES, CELLS = 2, 3, 5, 6
TANH, RELU = 4, 1
SEQUENCE = "UNIDIRECTIONAL_SEQUENCE_LSTM"
# LiteRT rounds the activations of a hybrid layer to 8 bits, and Chervil does not.
TOLERANCES = {"float": 1e-5, "hybrid": 0.03, "hybrid uint8": 0.03, "integer": 0}


def weights(file, form, *shape, dtype=np.int8):
    if form == "float":
        return file.constant(reals(*shape) * 0.6)
    dtype = dtype if form == "integer" else np.int8
    stored = quantized(dtype, *shape)
    return file.constant(stored.view(np.uint8) if "uint8" in form else stored, 0.6 / np.iinfo(dtype).max)


def bias(file, form, size):
    return (
        file.constant(quantized(np.int16, size).astype(np.int32) // 4, 1e-4)
        if form == "integer"
        else file.constant(reals(size))
    )


def state(file, form, size, *quantized, batch=BATCH):
    dtype, *quantization = quantized if form == "integer" else [np.float32]
    return file.tensor(dtype, (batch, size), *quantization, isVariable=True)


def sequence(file, form, *shape):
    return file.input(quantized(np.int8, *shape), 0.01, 3) if form == "integer" else file.input(reals(*shape))


def parameters(file, form, features, width=CELLS):
    """Inputs 1 to 17 of an LSTM."""
    shape = (CELLS,) if "diagonal" in features else (CELLS, width)
    found = [weights(file, form, *own) for own in [(CELLS, FEATURES)] * 4 + [shape] * 4]
    found += [weights(file, form, CELLS, dtype=np.int16) if "peepholes" in features else -1 for _ in range(3)]
    found += [bias(file, form, CELLS) for _ in range(4)]
    found += [weights(file, form, width, CELLS), bias(file, form, width)] if "projection" in features else [-1, -1]
    return [-1 if "cifg" in features and i in (1, 5, 9, 12) else x for i, x in enumerate(found, 1)]


def lstm(file, name, form, features, intermediates=5):
    # With peepholes, LiteRT's integer kernel takes the width of the output for that of the cell.
    width = 4 if "projection" in features and (form != "integer" or "peepholes" not in features) else CELLS
    is_major = "time major" in features
    outer = (BATCH,) if name == "LSTM" else (STEPS, BATCH) if is_major else (BATCH, STEPS)
    operands = [sequence(file, form, *outer, FEATURES), *parameters(file, form, features, width)]
    operands += [state(file, form, width, np.int8, 0.008, -2), state(file, form, CELLS, np.int16, 2.0**-11)]
    if "norm" in features:
        norms = [weights(file, form if form == "integer" else "float", CELLS, dtype=np.int16) for _ in range(4)]
        operands += [-1 if "cifg" in features else norms[0], *norms[1:]]
    inner = y = None
    if form == "integer":
        hidden = (0.004, 40) if "projection" in features else (0.008, -2)
        scales = (2e-4, 1e-4, 3e-3, 0.7)  # the last gate's variance is small enough to need the guard
        inner = [file.tensor(np.int16, [0], scales[i % 4]) for i in range(intermediates - 1)]
        inner, y = [*inner, file.tensor(np.int8, [0], *hidden)], [file.tensor(np.int8, (), 0.008, -2)]
    options = {"fusedActivationFunction": RELU if "relu" in features else TANH, "cellClip": 1.5, "projClip": 0.8}
    options |= {} if name == "LSTM" else {"timeMajor": is_major, "diagonalRecurrentTensors": "diagonal" in features}
    file.apply(
        name, operands, y, "LSTM" if name == "LSTM" else "UnidirectionalSequenceLSTM", intermediates=inner, **options
    )


@pytest.mark.parametrize(
    ("form", "name", "features"),
    [
        ("float", "LSTM", "peepholes, norm, projection"),
        ("float", SEQUENCE, "diagonal, relu, cifg, time major"),
        ("hybrid", "LSTM", "cifg, peepholes, projection"),
        ("integer", "LSTM", "projection"),
        ("integer", SEQUENCE, "cifg, peepholes, norm"),
    ],
)
def test_lstm(form, name, features):
    lstm(file := File(), name, form, features.split(", "))
    check_steps(file, TOLERANCES[form])


def test_an_integer_lstm_with_gates_of_8_bits_is_refused():
    lstm(file := File(), "LSTM", "integer", ["cifg", "norm", "projection"], intermediates=12)
    with pytest.raises(chervil.UnsupportedError, match="must have 5 intermediate tensors"):
        chervil.compile(bytes(file))


@pytest.mark.parametrize("form", ["float", "integer"])
@pytest.mark.parametrize("is_fed", [False, True])
def test_the_basic_lstm_kernel(form, is_fed):
    file, width = File(), FEATURES + CELLS
    kinds = (
        [(np.uint8, 1 / 128, 128), (np.int16, 2.0**-11), (np.int16, 2.0**-12)]
        if form == "integer"
        else [(np.float32,)] * 3
    )

    def tensor(kind, size, **fields):
        return file.tensor(kinds[kind][0], (BATCH, size), *kinds[kind][1:], **fields)

    def fed(kind, size):
        dtype, *quantization = kinds[kind]
        return file.input(quantized(dtype, BATCH, size) if quantization else reals(BATCH, size), *quantization)

    x = fed(0, FEATURES)
    output, cell = (fed(kind, CELLS) if is_fed else tensor(kind, CELLS, isVariable=True) for kind in (0, 1))
    if form == "integer":
        matrix = file.constant(quantized(np.uint8, 4 * CELLS, width), 0.01, 120)
        offsets = file.constant(quantized(np.int16, 4 * CELLS).astype(np.int32) // 4, 0.01 / 128)
    else:
        matrix, offsets = file.constant(reals(4 * CELLS, width)), file.constant(reals(4 * CELLS))
    results = [tensor(0, CELLS), tensor(1, CELLS), tensor(0, width), tensor(2, 4 * CELLS)]
    file.apply("LSTM", [x, output, matrix, offsets, cell], results, "LSTM", kernelType=1, fusedActivationFunction=TANH)
    check_steps(file, TOLERANCES[form], steps=1 if is_fed else 4)


def test_bidirectional_lstm():
    file, form = File(), "float"
    for second, features, merges in (
        ("weighted", ["cifg"], False),
        ("backward", ["peepholes"], True),
        ("", ["projection"], False),
    ):
        width, outer = 4 if "projection" in features else CELLS, (STEPS, BATCH) if second else (BATCH, STEPS)
        operands = [sequence(file, form, *outer, FEATURES)]
        operands += [x for _ in range(2) for x in parameters(file, form, features, width)]
        operands += [state(file, form, size) for size in (width, CELLS) * 2]
        operands += [sequence(file, form, *outer, FEATURES) if second else -1]
        operands += [weights(file, form, CELLS, FEATURES) if second == "weighted" and i % 4 else -1 for i in range(8)]
        results = [file.tensor(np.float32, ()) for _ in range(2 - merges)]
        options = {"fusedActivationFunction": TANH, "mergeOutputs": merges, "timeMajor": bool(second), "cellClip": 0.9}
        file.apply("BIDIRECTIONAL_SEQUENCE_LSTM", operands, results, "BidirectionalSequenceLSTM", **options)
    check_steps(file, TOLERANCES[form])


def rnn_parameters(file, form):
    own = [weights(file, form, CELLS, size) for size in (FEATURES, CELLS)]
    return [*own, bias(file, form, CELLS), state(file, form, CELLS)]


@pytest.mark.parametrize(("form", "variants"), [("float", 3), ("hybrid uint8", 1)])
def test_rnn(form, variants):
    file = File()
    file.apply(
        "RNN",
        [sequence(file, form, BATCH, FEATURES), *rnn_parameters(file, form)],
        None,
        "RNN",
        fusedActivationFunction=RELU,
    )
    # LiteRT's bidirectional kernel has two faults: with the batch first it ignores the backward layer's own input, and
    # with time first its hybrid form repeats the whole sequence.
    for second, is_major in [("weighted", False), ("", False), ("backward", True)][:variants]:
        shape = (STEPS, BATCH, FEATURES) if is_major else (BATCH, STEPS, FEATURES)
        x, options = sequence(file, form, *shape), {"fusedActivationFunction": TANH, "timeMajor": is_major}
        if second:
            file.apply("UNIDIRECTIONAL_SEQUENCE_RNN", [x, *rnn_parameters(file, form)], None, "SequenceRNN", **options)
        operands = [
            x,
            *rnn_parameters(file, form),
            *rnn_parameters(file, form),
            sequence(file, form, *shape) if second else -1,
        ]
        operands += [weights(file, form, CELLS, FEATURES) if second == "weighted" else -1 for _ in range(2)]
        results = [file.tensor(np.float32, ()) for _ in range(1 + bool(second))]
        file.apply(
            "BIDIRECTIONAL_SEQUENCE_RNN",
            operands,
            results,
            "BidirectionalSequenceRNN",
            mergeOutputs=not second,
            **options,
        )
    check_steps(file, TOLERANCES[form])


def svdf(file, form, rank, memory, has_bias=True):
    filters = 4 * rank
    operands = [sequence(file, form, BATCH, FEATURES), weights(file, form, filters, FEATURES)]
    operands += [weights(file, form, filters, memory, dtype=np.int16), bias(file, form, 4) if has_bias else -1]
    operands += [state(file, form, filters * memory, np.int16, 2.0**-12)]
    y = [file.tensor(np.int8, (), 0.02, -20)] if form == "integer" else None
    file.apply("SVDF", operands, y, "SVDF", rank=rank, fusedActivationFunction=RELU if has_bias or y else 0)


@pytest.mark.parametrize("form", ["float", "hybrid uint8", "integer"])
def test_svdf(form):
    file = File()
    svdf(file, form, rank=2, memory=3)
    svdf(file, form, rank=1, memory=1, has_bias=False)
    check_steps(file, TOLERANCES[form], steps=5)


def test_states_stay_on_a_gpu(gpu):
    file = File()
    svdf(file, "float", rank=2, memory=3)
    check_steps(file, 1e-4, steps=3, device=gpu)


@pytest.mark.filterwarnings("error")
def test_a_sequence_starts_at_zero_on_each_plain_run_and_at_any_batch_size():
    lstm(file := File(), SEQUENCE, "float", [])
    (x,), ((y,),) = file.feed, litert_steps(file, [file.feed])
    engine = chervil.compile(bytes(file), shapes={"t0": (1, STEPS, FEATURES)})
    for row in range(BATCH):
        np.testing.assert_allclose(*engine.run({"t0": x[[row]]}).values(), y[[row]], atol=1e-5)


def test_a_sequence_may_be_fed_in_pieces():
    lstm(file := File(), SEQUENCE, "float", [])
    (x,), ((y,),) = file.feed, litert_steps(file, [file.feed])
    engine = chervil.compile(bytes(file), shapes={"t0": (1, 1, FEATURES)})
    memory = engine.state()
    for step in range(STEPS):
        np.testing.assert_allclose(*engine.run({"t0": x[:1, [step]]}, state=memory).values(), y[:1, [step]], atol=1e-5)
