"""Integer matmuls of weights and activations in blocks, against the same arithmetic in NumPy."""

import re

import numpy as np
import pytest
from kernel_harness import Compiled, assert_close, graph_of, noise
from quantized_blocks import linear, rounded, table

from chervil.devices.cpu import Cpu, host
from chervil.errors import InputError
from chervil.ir import build
from chervil.ir.dims import Symbol
from chervil.ir.graph import Graph
from chervil.lower import lower

M = Symbol("m")
ISAS = ["avx2", "avxvnni", "avx512", "avx512vnni", "sse2", "neondot"]
# Bits, block, zero point, and whether there are offsets: GGUF's types, MatMulNBits' and some that no format has.
FORMS = [
    *[(4, 32, 8, False), (4, 32, 0, True), (5, 32, 16, False), (5, 32, 0, True), (8, 32, 128, False)],
    *[(2, 16, 0, True), (3, 16, 4, False), (6, 16, 32, False), (4, 128, 8, True), (6, 32, 30, False)],
    *[(7, 48, 64, False), (1, 64, 0, True)],
]


def expect(compiled, inputs, wanted):
    for (got,) in (compiled.run_fenced(inputs, 1, 1), compiled.run_fenced(inputs, 0, 3)):
        assert_close(got, wanted.astype(np.float32), 2e-6)


@pytest.mark.parametrize(
    ("isa", "form"),
    [
        (isa, x)
        for n, x in enumerate(FORMS)
        for isa in ISAS
        if isa == "avx2" or x[0] == 8 or (n + ISAS.index(isa)) % 3 == 0
    ],
)
def test_every_form_with_ragged_sizes(isa, form):
    n, k, block = 75, 3 * form[1], 16 if form[1] % 32 else 32
    value, w = table(n, k, *form)
    bias = noise((n,))
    compiled = Compiled(
        graph_of(lambda x: build.add(linear(build.mul(x, 2), value), build.constant(bias)), (M, k)), isa
    )
    assert {label.split()[0] for label in compiled.labels} == {
        "quantize",
        f"matmul_int{form[0] + (form[0] == 7)}_blocks",
    }
    for m in (1, 2, 7, 0, 70):
        x = noise((m, k))
        expect(compiled, [x], rounded(2 * x, block) @ w.T + bias)


@pytest.mark.parametrize("isa", ["avx2", "avxvnni", "neondot"])
@pytest.mark.parametrize(("bits", "block"), [(4, 32), (5, 32), (6, 16), (6, 32), (8, 32)])
def test_the_largest_products_do_not_saturate(isa, bits, block):
    codes = np.repeat(np.array([[0], [2**bits - 1]], np.uint8), 64, 1)
    value, w = table(2, 64, bits, block, 2 ** (bits - 1), codes=codes, scales=np.ones((2, 64 // block), np.float16))
    compiled = Compiled(graph_of(lambda x: linear(x, value), (M, 64)), isa)
    signs = [np.ones(64), -np.ones(64), np.resize(np.repeat([1, -1], block // 2), 64)]
    x = 127 * np.array([*signs, -signs[2]], np.float32)
    for rows in (x, *x[:, None]):
        np.testing.assert_allclose(compiled.run([rows])[0], rows @ w.T, 1e-6)


@pytest.mark.parametrize("shape", [(1, 64), (3, 64), (2, 5, 64), (1, 1, 64)])
def test_static_rows_and_batches(shape):
    value, w = table(40, 64, 4, 32, 8)
    x = noise(shape)
    expect(Compiled(graph_of(lambda x: linear(x, value), shape)), [x], rounded(x, 32) @ w.T)


def test_a_row_that_is_not_finite_gives_nan_and_leaves_the_others():
    value, w = table(16, 64, 4, 32, 8)
    x = noise((6, 64))
    x[0], x[1], x[5] = 0, x[1] * 1e-42, x[5] * 1e30
    x[2, 3], x[3, 40] = np.nan, -np.inf
    (got,) = Compiled(graph_of(lambda x: linear(x, value), (M, 64))).run([x])
    assert np.isnan(got[2:4]).all() and not got[0].any() and np.abs(got[1]).max() < 1e-36
    for row in (4, 5):
        assert_close(got[row], (rounded(x[row], 32) @ w.T).astype(np.float32))


@pytest.mark.parametrize(("size", "dtype"), [(1, np.float16), (1e-7, np.float32), (1e6, np.float32)])
def test_scales_are_stored_in_16_bits_where_they_keep_11(size, dtype):
    scales = ((np.abs(noise((32, 4))) + 0.1) * size).astype(np.float32)
    value, w = table(32, 128, 4, 32, 8, scales=scales)
    compiled, x = Compiled(graph_of(lambda x: linear(x, value), (M, 128))), noise((3, 128))
    assert sum(x.nbytes for x in compiled.lowered.plan.constants) == 32 * 64 + scales.size * np.dtype(dtype).itemsize
    assert_close(compiled.run([x])[0], (rounded(x, 32) @ w.T).astype(np.float32), 2**-10)


@pytest.mark.parametrize(("block", "int8_activations"), [(32, False), (8, True)])
def test_activations_stay_floats_without_permission_or_a_kernel(block, int8_activations):
    value, w = table(40, 64, 4, block, 8, True, int8_activations=int8_activations)
    x = noise((5, 64))
    expect(Compiled(graph_of(lambda x: linear(x, value), (M, 64))), [x], x @ w.T)


def test_matmuls_of_one_operand_quantise_it_once():
    values = [table(n, 64, 4, 32, 8)[0] for n in (16, 48)]
    compiled = Compiled(graph_of(lambda x: tuple(linear(x, value) for value in values), (M, 64)))
    assert compiled.labels.count("quantize") == 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("isa", ["avx2", "neondot", "sse2"])
def test_a_gather_is_exact_and_shares_a_tied_table(isa, form):
    k = 3 * form[1]
    value, w = table(37, k, *form)
    ids = build.parameter("ids", np.int64, (2, M))
    rows = build.gather(value, [ids])
    compiled, given = Compiled(Graph((ids,), (rows,)), isa), np.array([[0, 36, -1], [17, -37, 5]])
    np.testing.assert_array_equal(compiled.run_fenced([given], 1, 1)[0], w[given])
    with pytest.raises(InputError, match="index 37 is out of range for an axis of size 37"):
        compiled.run_fenced([given + 1], 1, 1)
    if form == FORMS[0]:
        tied = Compiled(Graph((ids,), (linear(rows, value),)), isa)
        stored = [{x.tobytes() for x in each.lowered.plan.constants} for each in (compiled, tied)]
        assert stored[0] == stored[1]


@pytest.mark.parametrize(
    ("isa", "bits", "instruction", "count"),
    [
        ("avx2", 5, r"vpmaddubsw.*ymm", 64),
        ("avx2", 8, r"vpmaddwd.*ymm", 128),
        ("avxvnni", 8, r"vpdpbusd.*ymm", 64),
        ("avx512", 4, r"vpmaddubsw.*zmm", 64),
        ("avx512vnni", 4, r"vpdpbusd.*zmm", 64),
        ("neondot", 4, r"sdot\s+v\d+\.4s", 128),
    ],
)
def test_the_tile_uses_whole_vectors_and_stays_in_registers(isa, bits, instruction, count):
    cpu = Cpu(host.target_for(isa, f"{'aarch64' if 'neon' in isa else 'x86_64'}-unknown-linux-gnu"))
    value, _ = table(64, 256, bits, 32, 2 ** (bits - 1))
    kernel = lower(graph_of(lambda x: linear(x, value), (120, 256)), cpu.target).kernels[-1]
    blocks = re.split(r"\n\.LBB\w+:|\n\s*(?:j|b\.|cb)\w+\s", cpu.assembly(kernel))
    (loop,) = (block for block in blocks if re.search(instruction, block))
    assert len(re.findall(instruction, loop)) == count
    assert not re.findall(r"mm.*\(%rsp\)|\(%rsp\).*mm|\bq\d+, \[sp", loop)
