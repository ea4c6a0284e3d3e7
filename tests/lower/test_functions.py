"""Elementwise functions and casts: error bounds against float64, and exact answers at the edges."""

import math

import gpus
import ml_dtypes
import numpy as np
import pytest
from kernel_harness import compile_for, graph_of, on_each_kind

from chervil.ir import build, dtypes, ops
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate

N = Symbol("n")
TINY = 2.0**-126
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

# WebGPU has no C library. Its pow loses accuracy as the result's exponent grows.
POW_UNITS = 256
LIBRARY = {
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "log1p")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "pow": np.power,
    "rem": np.fmod,
}


def normal(x):
    """Without the subnormal numbers, which a GPU may take for 0."""
    return x[~((np.abs(x.astype(float)) < TINY) & (x != 0))]


def compiled_function(function, dtype, on=None):
    count = ops.SIGNATURES[function][0]
    return compile_for(graph_of(lambda *x: build.elementwise(function, *x), *[(N,)] * count, dtype=dtype), on)


@on_each_kind(None, "sse2")
@pytest.mark.parametrize("function", BOUNDS)
def test_polynomials_keep_their_error_bounds(function, on):
    exact, units, besides = BOUNDS[function]
    every_magnitude = np.arange(0, 0x7F800000, 21_011, np.int32).view(np.float32)
    x = np.concatenate([every_magnitude, -every_magnitude, np.linspace(-110, 110, 200_001, dtype=np.float32)])
    if on in gpus.KINDS:
        x, besides = normal(x), besides + 2 * TINY
    (got,) = compiled_function(function, np.float32, on).run([x])
    with np.errstate(all="ignore"):
        wanted = exact(x.astype(np.float64))
        finite = np.isfinite(rounded := wanted.astype(np.float32))
        allowed = units * np.spacing(np.abs(rounded[finite])).astype(np.float64) + besides
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    excess = np.abs(got[finite] - wanted[finite]) / allowed
    assert excess.max() <= 1, x[finite][excess.argmax()]


@pytest.mark.parametrize("on", [None, "sse2"])
@pytest.mark.parametrize("function", ["sin", "cos"])
def test_sines_of_small_and_huge_angles_in_one_vector(function, on):
    sizes = np.arange(0, 0x7F800000, 21_011, np.int32).view(np.float32)
    zeros = (np.arange(17_000) * (np.pi / 2)).astype(np.float32)
    x = np.random.default_rng(0).permutation(
        np.concatenate([sizes, -sizes, zeros, np.linspace(-26e3, 26e3, 200_001, dtype=np.float32)])
    )
    (got,), wanted = compiled_function(function, np.float32, on).run([x]), LIBRARY[function](x.astype(np.float64))
    assert (np.abs(got - wanted) <= 3 * np.spacing(np.abs(wanted).astype(np.float32)) + 1e-11).all()


@pytest.mark.parametrize("on", ["webgpu"])
@pytest.mark.parametrize("function", LIBRARY)
def test_our_own_library_keeps_its_error_bounds(function, on):
    rng = np.random.default_rng(0)
    sizes = np.concatenate(
        [rng.integers(0x00800000, 0x7F800000, 60_000, np.int32).view(np.float32), rng.random(60_000, np.float32) * 9]
    )
    operands = [
        rng.permutation(np.concatenate([sizes, -sizes, np.arange(-40, 40, dtype=np.float32).repeat(99)]))
        for _ in range(ops.SIGNATURES[function][0])
    ]
    (got,) = compiled_function(function, np.float32, on).run(operands)
    with np.errstate(all="ignore"):
        wanted = LIBRARY[function](*(x.astype(np.float64) for x in operands))
        usual = np.isfinite(rounded := wanted.astype(np.float32))
        allowed = {"pow": POW_UNITS, "rem": 0}.get(function, 6) * np.spacing(np.abs(rounded[usual])).astype(
            float
        ) + 4 * TINY
    np.testing.assert_array_equal(got[~usual], rounded[~usual])
    excess = np.abs(got[usual] - wanted[usual]) / allowed
    assert excess.max() <= 1, [x[usual][excess.argmax()] for x in operands]


@on_each_kind()
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_64_bit_integers_of_every_width(dtype, on):
    def results(a, b):
        shifts = (build.elementwise(f, a, build.elementwise("and", b, 63)) for f in ("shl", "shr"))
        plain = (build.elementwise(f, a, b) for f in ("add", "sub", "mul", "div", "rem", "lt", "max"))
        return *plain, *shifts, build.cast(a, np.float32), build.cast(build.cast(a, np.float32), dtype)

    rng = np.random.default_rng(0)
    inputs = [
        rng.integers(0, 2**64, 5000, np.uint64).view(dtype) >> rng.integers(0, 64, 5000).astype(dtype) for _ in "ab"
    ]
    graph = graph_of(results, (N,), (N,), dtype=dtype)
    for got, wanted in zip(compile_for(graph, on).run(inputs), evaluate(graph, inputs)):
        np.testing.assert_array_equal(got, wanted)


@on_each_kind(None)
def test_no_compiler_simplifies_what_holds_only_for_real_numbers(on):
    def results(x):
        rounded = build.sub(build.add(x, 2.0**23), 2.0**23)
        cancelled = build.sub(x, x), build.add(x, build.elementwise("neg", x)), build.div(x, x)
        return build.mul(x, 0), *cancelled, rounded, build.mul(build.mul(x, 1e30), 1e-30)

    graph, x = graph_of(results, (N,)), np.array([np.nan, np.inf, -np.inf, 0, 2.7, 1e20], np.float32)
    for got, wanted in zip(compile_for(graph, on).run([x]), evaluate(graph, [x])):
        np.testing.assert_array_equal(got, wanted)


def edges(dtype, on):
    if dtypes.is_float(dtype):
        with np.errstate(all="ignore"):
            return normal(EDGES.astype(dtype)) if on in gpus.KINDS else EDGES.astype(dtype)
    if dtype == dtypes.BOOL:
        return np.array([False, True])
    info = np.iinfo(dtype)
    near = [info.min, info.min + 1, info.max, info.max - 1, 0, 1, 2, 7, 8, 31, 32, 63, 64, 100, -1, -2, -7]
    return np.array([n for n in near if n >= info.min], dtype)


@on_each_kind(None)
@pytest.mark.parametrize("name", dtypes.NAMES)
def test_every_function_on_every_type_at_the_edges(name, on):
    dtype = dtypes.from_name(name)
    kind = "f" if dtypes.is_float(dtype) else "b" if dtype == dtypes.BOOL else "i"
    chosen = [(f, count) for f, (count, kinds) in ops.SIGNATURES.items() if kind in kinds and f != "where"]
    graph = graph_of(lambda *x: tuple(build.elementwise(f, *x[:n]) for f, n in chosen), (N,), (N,), dtype=dtype)
    inputs = [np.ascontiguousarray(x.ravel()) for x in np.meshgrid(edges(dtype, on), edges(dtype, on))]
    for (function, _), got, wanted in zip(chosen, compile_for(graph, on).run(inputs), evaluate(graph, inputs)):
        if kind == "f":
            units = POW_UNITS if (function, on, name) == ("pow", "webgpu", "float32") else 16 if on else 4
            tolerance = (units if dtype.itemsize > 2 else 4) * float(ml_dtypes.finfo(dtype).eps)
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, 1e-7, err_msg=function)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=function)


@on_each_kind(None, "sse2")
@pytest.mark.parametrize("name", dtypes.NAMES)
def test_every_cast_at_the_edges(name, on):
    dtype = dtypes.from_name(name)
    graph = graph_of(lambda x: tuple(build.cast(x, dtypes.from_name(to)) for to in dtypes.NAMES), (N,), dtype=dtype)
    for got, wanted in zip(compile_for(graph, on).run([edges(dtype, on)]), evaluate(graph, [edges(dtype, on)])):
        assert got.dtype == wanted.dtype
        np.testing.assert_array_equal(*(x.astype(float) if dtypes.is_float(x.dtype) else x for x in (got, wanted)))


@on_each_kind(None, "sse2")
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_fused_cast_to_16_bits_still_rounds_to_even(dtype, on):
    graph = graph_of(lambda x: build.cast(build.cast(x, dtype), np.float32), (N,))
    ties = np.arange(0, 2**32, 0x1000, np.uint32)
    x = np.concatenate([ties, ties + 1, ties - 1]).view(np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(compile_for(graph, on).run([x])[0], x.astype(dtype).astype(np.float32))


@on_each_kind(None)
@pytest.mark.parametrize("name", dtypes.NARROW_NAMES)
def test_narrow_types_cast_as_ml_dtypes_does(name, on):
    dtype = dtypes.from_name(name)
    wide, bits = dtypes.compute_type(dtype), (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(dtype).bits
    codes = np.arange(2**bits, dtype=np.uint8).view(dtype)
    (widened,) = compile_for(graph_of(lambda x: build.cast(x, wide), (N,), dtype=dtype), on).run([codes])
    np.testing.assert_array_equal(widened, codes.astype(wide))

    ties = np.arange(0, 2**32, 0x40000, np.uint32)
    x = np.arange(256).astype(wide) if "int" in name else np.concatenate([ties, ties + 1, ties - 1]).view(wide)
    (narrowed,) = compile_for(graph_of(lambda x: build.cast(x, dtype), (N,), dtype=wide), on).run([x])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(narrowed.astype(wide), x.astype(dtype).astype(wide))
