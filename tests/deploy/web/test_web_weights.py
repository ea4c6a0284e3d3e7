"""The back ends share one copy of the weights, in no more bits than the model has."""

import numpy as np
import pytest
from deploy.web.exported import files_of, run, tensors
from kernel_harness import assert_close, graph_of, noise

from chervil.ir import build, dtypes
from chervil.ir.composites import Dequantize
from chervil.ir.evaluate import evaluate
from chervil.ir.packing import packed_codes, with_zero_points

N, K = 124, 160  # neither fills its panels
COLUMN_BYTES = 16 * N  # for each back end's scales and zero points
RANDOM = np.random.default_rng(0)


def codes(bits, *shape):
    return RANDOM.integers(0, 2**bits, shape, np.uint8)


def tied(bits, block, int8, scale_type=np.float32, has_zeros=False):
    """A lookup in a table of blocks and a matmul with it; and the bytes of the table."""
    packed = packed_codes(codes(bits, N, K), Dequantize(bits, block).stored_bits)
    scales = (noise((N, K // block)) * np.logspace(-1, 0, N)[:, None]).astype(scale_type)
    zeros = codes(bits, *scales.shape) if has_zeros else np.array(2 ** (bits - 1))
    table = with_zero_points(build.constant(packed), build.constant(scales), zeros, bits, block, int8)
    nbytes = (N * K + zeros.size) * bits / 8 + scales.nbytes
    return lambda ids: build.matmul(build.gather(table, [ids]), build.transpose(table, (1, 0))), nbytes


def integers(dtype, zero):
    w = build.sub(build.cast(build.constant(codes(8, K, N).view(dtype)), np.int32), build.constant(zero, np.int32))
    return lambda ids: build.matmul(build.cast(spread(ids, np.uint8), np.int32), w), N * K + COLUMN_BYTES


def scaled(dtype):
    w = build.constant((noise((K, N)) * np.logspace(-6, 1.5, N)).astype(dtype))
    wide = build.mul(build.cast(w, np.float32), build.constant(noise((1, N)))) if dtype == "int8" else w
    return lambda ids: build.matmul(
        spread(ids, np.float32), build.cast(wide, np.float32)
    ), w.op.array.nbytes + COLUMN_BYTES


def spread(ids, dtype):
    return build.cast(build.add(build.reshape(ids, (3, 1)), build.iota(K, 1, 2)), dtype)


CASES = {
    "int4": tied(4, 32, False),
    "int4 rounding": tied(4, 32, True),
    "int4 zero points": tied(4, 16, False, np.float16, has_zeros=True),
    "int4 zero points rounding": tied(4, 80, True, has_zeros=True),
    "int2": tied(2, 32, False),
    "int5 rounding": tied(5, 32, True, np.float16),
    "int8 rounding": tied(8, 32, True),
    "int8 products": integers(np.int8, 0),
    "uint8 products": integers(np.uint8, codes(8, 1, N)),
    "int8 weights": scaled("int8"),
    "float16": scaled("float16"),
    "bfloat16": scaled(dtypes.from_name("bfloat16")),
}


@pytest.mark.parametrize("case", CASES)
def test_one_packed_copy_serves_all(page, case):
    (function, nbytes), ids = CASES[case], np.array([N - 1, 0, 77])
    graph = graph_of(function, (3,), dtype=np.int64)
    files, (expected,) = files_of(graph), evaluate(graph, [ids])
    assert sum(len(data) for name, data in files.items() if name.endswith(".bin")) < 1.07 * nbytes
    for backend in ("wasm", "webgl"):  # WebGPU has the same recipes as WebGL, and is slow to compile
        (outputs,) = run(page, files, backend, [tensors({"x0": ids})])
        assert_close(outputs["output0"], expected, 1e-2 if "rounding" in case and backend == "wasm" else 2e-5)
