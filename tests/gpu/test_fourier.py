"""Fourier transforms as kernels, against NumPy's."""

import gpus
import numpy as np
import pytest
from gpu import host_graphs
from kernel_harness import compile_for, inputs_for

from chervil.ir.dims import Symbol

M, N = Symbol("m"), Symbol("n")
pytestmark = pytest.mark.gpu


@gpus.rotate
@pytest.mark.parametrize("on", [None, "sse2", *gpus.KINDS])
@pytest.mark.parametrize(
    ("shape", "length", "inverse", "halved"),
    [
        ((2, M, 400, 1), 400, False, True),
        ((M, N, 2), 512, False, False),
        ((M, N, 2), 21, True, True),
        ((M, 9, 2), 12, True, True),
        ((M, 1, 1), 1, True, False),
    ],
)
def test_transforms(on, shape, length, inverse, halved):
    compiled = compile_for(host_graphs.fourier(shape, length, inverse, halved), on)
    assert not compiled.lowered.plan.fallbacks
    for sizes in ({M: 3, N: 7}, {M: 1, N: 600}, {M: 0, N: 5}):
        compiled.check(inputs_for(compiled.graph, sizes), 1e-6)


@pytest.mark.parametrize("on", ["opencl"])
@pytest.mark.parametrize(("length", "dtype", "tolerance"), [(46, np.float32, 1e-6), (24, np.float64, 1e-14)])
def test_only_a_large_prime_factor_falls_back(on, length, dtype, tolerance):
    compiled = compile_for(host_graphs.fourier((2, length, 2), length, False, False, dtype), on)
    assert bool(compiled.lowered.plan.fallbacks) == (length == 46 or not compiled.gpu.target.has_float64)
    compiled.check(inputs_for(compiled.graph), tolerance)
