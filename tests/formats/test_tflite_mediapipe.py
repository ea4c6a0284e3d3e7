"""MediaPipe's custom operators. LiteRT runs them in its default delegate."""

import numpy as np
import pytest
from formats.tflite_steps import File, check_steps, reals, seeded  # noqa: F401

import chervil

SAME, VALID = 1, 2


def apply(file, name, inputs, outputs, *options):
    file.apply(name, inputs, outputs, custom={})
    file.graph.operators[-1].customOptions = list(np.array(options, np.int32).tobytes())


def transposed(file, x, padding, taps, strides, sizes):
    operands = [x, file.constant(reals(2, *taps, 3)), file.constant(reals(2))]
    y = file.tensor(np.float32, (2, *sizes, 2))
    apply(file, "Convolution2DTransposeBias", operands, [y], padding, *strides[::-1])


def test_transposed_convolution():
    file = File()
    x = file.input(reals(2, 5, 4, 3))
    transposed(file, x, SAME, (2, 2), (2, 2), (10, 8))
    transposed(file, x, SAME, (3, 4), (2, 3), (10, 12))
    transposed(file, x, SAME, (3, 5), (2, 3), (9, 11))
    transposed(file, x, SAME, (3, 2), (1, 1), (5, 4))
    transposed(file, x, VALID, (3, 2), (2, 3), (11, 11))
    transposed(file, x, VALID, (4, 3), (3, 2), (18, 10))
    check_steps(file, steps=1, delegated=True)


def test_a_transposed_convolution_follows_a_resized_input():
    small, large = File(), File()
    transposed(small, small.input(reals(2, 5, 4, 3)), SAME, (3, 3), (2, 2), (10, 8))
    transposed(large, large.input(reals(2, 3, 6, 3)), SAME, (3, 3), (2, 2), (6, 12))
    small.model.buffers, feed = large.model.buffers, {"t0": large.feed[0]}
    expected = check_steps(large, steps=1, delegated=True).run(feed)["t3"]
    np.testing.assert_array_equal(chervil.compile(bytes(small), shapes={"t0": (2, 3, 6, 3)}).run(feed)["t3"], expected)


def pooled(file, x, padding, window, sizes):
    """With the two ends of an encoder and a decoder."""
    y, indices = (file.tensor(np.float32, (2, *sizes, 3)) for _ in range(2))
    options = [*window[::-1] * 2, 0, 0, 0, 0, 0]
    apply(file, "MaxPoolingWithArgmax2D", [x], [y, indices], padding, *options)
    file.graph.outputs.pop()  # LiteRT stores the bits of integers in it
    restored = file.tensor(np.float32, (2, sizes[0] * window[0], sizes[1] * window[1], 3))
    apply(file, "MaxUnpooling2D", [y, indices], [restored], VALID, *options)


def test_pooling_and_unpooling():
    file = File()
    x = file.input(np.round(reals(2, 7, 8, 3) * 2))  # with many ties
    pooled(file, x, SAME, (2, 2), (4, 4))
    pooled(file, x, VALID, (2, 3), (3, 2))
    pooled(file, x, SAME, (3, 2), (3, 4))
    check_steps(file, 0, steps=1, delegated=True)


def test_an_index_outside_the_window_fails_the_run():
    file = File()
    operands = [file.input(reals(1, 1, 1, 2)), file.input(np.array([[[[1, 4]]]], np.int32))]
    apply(file, "MaxUnpooling2D", operands, None, VALID, 2, 2, 2, 2)
    with pytest.raises(chervil.InputError, match="out of range"):
        chervil.compile(bytes(file)).run(dict(zip(("t0", "t1"), file.feed)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ((), chervil.ModelError, "the options of MaxPoolingWithArgmax2D are damaged"),
        ((SAME, 2, 0, 2, 2), chervil.ModelError, r"the sizes are \[2, 0, 2, 2\]"),
        ((SAME, 1, 1, 2, 2), chervil.UnsupportedError, r"window \[2, 2\] must equal its strides \[1, 1\]"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    file = File()
    apply(file, "MaxPoolingWithArgmax2D", [file.input(reals(1, 4, 4, 2))], None, *options)
    with pytest.raises(error, match=message):
        chervil.compile(bytes(file))
