"""RFFT2D, and the complex tensors between it and a model's real outputs."""

import numpy as np
import pytest
from formats.tflite_steps import File, check_steps, reals, seeded  # noqa: F401

import chervil


def ints(file, *numbers):
    return file.constant(np.array(numbers, np.int32))


def complex_result(file, name, inputs, options=None, **fields):
    file.apply(name, inputs, [file.tensor(np.complex64, ())], options, **fields)
    return file.graph.outputs.pop()


def spectra():
    file = File()
    x = file.input(reals(3, 4, 12))
    for lengths in ((1, 16), (4, 8), (2, 16), (8, 4)):  # each axis is padded, kept and cropped
        z = complex_result(file, "RFFT2D", [x, ints(file, *lengths)])
        for name in ("COMPLEX_ABS", "REAL", "IMAG"):
            file.apply(name, [z])
    return file


def test_parts_of_a_spectrum():
    check_steps(spectra(), steps=1)


@pytest.mark.filterwarnings("ignore:.*does not run wholly")
def test_a_spectrum_beside_a_gpu(gpu):
    check_steps(spectra(), 1e-4, steps=1, device=gpu)


def test_complex_tensors_are_moved_and_multiplied():
    file = File()
    z = complex_result(file, "RFFT2D", [file.input(reals(3, 1, 16)), ints(file, 1, 16)])
    z = complex_result(file, "SQUEEZE", [z], "Squeeze", squeezeDims=[1])
    z = complex_result(file, "MUL", [z, file.constant(reals(9, 2).view(np.complex64)[:, 0])], "Mul")
    z = complex_result(file, "EXPAND_DIMS", [z, ints(file, 0)])
    file.apply("IMAG", [complex_result(file, "RESHAPE", [z, ints(file, 9, 3)])])
    file.apply("CAST", [z])
    file.apply("COMPLEX_ABS", [complex_result(file, "CAST", [file.input(reals(4))])])
    check_steps(file, steps=1)


def test_a_magnitude_neither_overflows_nor_underflows():
    file = File()
    x = file.input(reals(3, 1, 8) * np.float32([1e30, 1e-30, 0])[:, None, None])
    file.apply("COMPLEX_ABS", [complex_result(file, "RFFT2D", [x, ints(file, 1, 8)])])
    (got,) = chervil.compile(bytes(file)).run({"t0": file.feed[0]}).values()
    np.testing.assert_allclose(got, np.abs(np.fft.rfft(file.feed[0].astype(float))), 1e-5)


def test_complex_inputs_and_outputs_are_refused():
    taking, giving = File(), File()
    taking.apply("REAL", [taking.input(np.ones(2, np.complex64))])
    giving.apply("RFFT2D", [giving.input(reals(1, 4)), ints(giving, 1, 4)], [giving.tensor(np.complex64, ())])
    for file, message in ((taking, "an input of the model cannot be complex"), (giving, "type complex64: node 't2'")):
        with pytest.raises(chervil.UnsupportedError, match=message):
            chervil.compile(bytes(file))
