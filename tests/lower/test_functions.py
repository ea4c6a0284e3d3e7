"""Elementwise functions and casts: error bounds against float64, and exact answers at the edges."""

import math

import ml_dtypes
import numpy as np
import pytest
from kernel_harness import Compiled, graph_of

from chervil.ir import build, dtypes, ops
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate

N = Symbol("n")
erfc = np.vectorize(math.erfc)
EDGES = np.array([0, -0.0, np.nan, np.inf, -np.inf, 1, -1, 0.5, 2.5, -3.5, 1e-45, 1e-39, 3e38, -3e38, 88.8, -104, 1e4])

# The exact function, the bound in units of the last place, and the absolute error that is allowed besides.
BOUNDS = {
    "exp": (np.exp, 2, 0),
    "log": (np.log, 2, 0),
    "tanh": (np.tanh, 3, 0),
    "erf": (np.vectorize(math.erf), 3, 0),
    "sigmoid": (lambda x: np.exp(-np.logaddexp(0, -x)), 4, 2e-38),
    "gelu": (lambda x: x * erfc(x / -math.sqrt(2)) / 2, 4, 1e-7),
    "gelu_tanh": (lambda x: x * np.exp(-np.logaddexp(0, -math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))), 4, 1e-7),
}


def compiled_function(function, dtype, isa=None):
    count = ops.SIGNATURES[function][0]
    return Compiled(graph_of(lambda *x: build.elementwise(function, *x), *[(N,)] * count, dtype=dtype), isa)


@pytest.mark.parametrize("isa", [None, "sse2"])
@pytest.mark.parametrize("function", BOUNDS)
def test_polynomials_keep_their_error_bounds(function, isa):
    exact, units, besides = BOUNDS[function]
    every_magnitude = np.arange(0, 0x7F800000, 21_011, np.int32).view(np.float32)
    x = np.concatenate([every_magnitude, -every_magnitude, np.linspace(-110, 110, 200_001, dtype=np.float32)])
    (got,) = compiled_function(function, np.float32, isa).run([x])
    with np.errstate(all="ignore"):
        wanted = exact(x.astype(np.float64))
        finite = np.isfinite(rounded := wanted.astype(np.float32))
        allowed = units * np.spacing(np.abs(rounded[finite])).astype(np.float64) + besides
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    excess = np.abs(got[finite] - wanted[finite]) / allowed
    assert excess.max() <= 1, x[finite][excess.argmax()]


def edges(dtype):
    if dtypes.is_float(dtype):
        with np.errstate(all="ignore"):
            return EDGES.astype(dtype)
    if dtype == dtypes.BOOL:
        return np.array([False, True])
    info = np.iinfo(dtype)
    near = [info.min, info.min + 1, info.max, info.max - 1, 0, 1, 2, 7, 8, 31, 32, 63, 64, 100, -1, -2, -7]
    return np.array([n for n in near if n >= info.min], dtype)


@pytest.mark.parametrize("name", dtypes.NAMES)
def test_every_function_on_every_type_at_the_edges(name):
    dtype = dtypes.from_name(name)
    kind = "f" if dtypes.is_float(dtype) else "b" if dtype == dtypes.BOOL else "i"
    chosen = [(f, count) for f, (count, kinds) in ops.SIGNATURES.items() if kind in kinds and f != "where"]
    graph = graph_of(lambda *x: tuple(build.elementwise(f, *x[:n]) for f, n in chosen), (N,), (N,), dtype=dtype)
    inputs = [np.ascontiguousarray(x.ravel()) for x in np.meshgrid(edges(dtype), edges(dtype))]
    for (function, _), got, wanted in zip(chosen, Compiled(graph).run(inputs), evaluate(graph, inputs)):
        if kind == "f":
            tolerance = 4 * float(ml_dtypes.finfo(dtype).eps)
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, 1e-7, err_msg=function)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=function)


@pytest.mark.parametrize("isa", [None, "sse2"])
@pytest.mark.parametrize("name", dtypes.NAMES)
def test_every_cast_at_the_edges(name, isa):
    dtype = dtypes.from_name(name)
    graph = graph_of(lambda x: tuple(build.cast(x, dtypes.from_name(to)) for to in dtypes.NAMES), (N,), dtype=dtype)
    for got, wanted in zip(Compiled(graph, isa).run([edges(dtype)]), evaluate(graph, [edges(dtype)])):
        assert got.dtype == wanted.dtype
        np.testing.assert_array_equal(*(x.astype(float) if dtypes.is_float(x.dtype) else x for x in (got, wanted)))


@pytest.mark.parametrize("isa", [None, "sse2"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_fused_cast_to_16_bits_still_rounds_to_even(dtype, isa):
    graph = graph_of(lambda x: build.cast(build.cast(x, dtype), np.float32), (N,))
    ties = np.arange(0, 2**32, 0x1000, np.uint32)
    x = np.concatenate([ties, ties + 1, ties - 1]).view(np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(Compiled(graph, isa).run([x])[0], x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("name", dtypes.NARROW_NAMES)
def test_narrow_types_cast_as_ml_dtypes_does(name):
    dtype = dtypes.from_name(name)
    wide, bits = dtypes.compute_type(dtype), (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(dtype).bits
    codes = np.arange(2**bits, dtype=np.uint8).view(dtype)
    (widened,) = Compiled(graph_of(lambda x: build.cast(x, wide), (N,), dtype=dtype)).run([codes])
    np.testing.assert_array_equal(widened, codes.astype(wide))

    ties = np.arange(0, 2**32, 0x40000, np.uint32)
    x = np.arange(256).astype(wide) if "int" in name else np.concatenate([ties, ties + 1, ties - 1]).view(wide)
    (narrowed,) = Compiled(graph_of(lambda x: build.cast(x, dtype), (N,), dtype=wide)).run([x])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(narrowed.astype(wide), x.astype(dtype).astype(wide))
