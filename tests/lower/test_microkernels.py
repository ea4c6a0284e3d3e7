"""The CPU's microkernel descriptors: what they promise, and that selection goes by them alone."""

import json
from dataclasses import replace

import numpy as np
import pytest
from kernel_harness import graph_of

from chervil.devices.cpu import host
from chervil.ir import build, dtypes, kernel
from chervil.ir.kernel import Opcode
from chervil.ir.target import matrix
from chervil.lower import lower

DOTS = [x for x in vars(matrix).values() if isinstance(x, matrix.MatrixInstruction) and x.k > x.m == 1]
AVX2 = host.target_for("avx2", "x86_64-unknown-linux-gnu")


def int8_matmul(microkernels, weight):
    """The opcodes of its kernel's dot products, one for each."""
    w = build.constant(np.full((16, 16), weight, np.int32))
    graph = graph_of(lambda x: build.matmul(build.cast(x, np.int32), w), (30, 16), dtype=np.uint8)
    body = lower(graph, replace(AVX2, microkernels=microkernels)).kernels[-1].body
    opcodes = (x.opcode for x in kernel.walk(body) if isinstance(x, kernel.Compute))
    return [x for x in opcodes if x in {dot.opcode for dot in DOTS}]


@pytest.mark.parametrize("dot", DOTS, ids=lambda dot: dot.opcode)
def test_a_descriptor_names_an_opcode_and_fills_a_word(dot):
    assert dot.opcode in set(Opcode)
    assert dot.k * dtypes.from_name(dot.a_type).itemsize == 4


@pytest.mark.parametrize(
    ("microkernels", "weight", "opcode"),
    [
        ((), 1, Opcode.DOT_INT16),
        ((matrix.DOT_BFLOAT16,), 1, Opcode.DOT_INT16),
        ((matrix.DOT_UINT8_SMALL,), -64, Opcode.DOT_UINT8_SMALL),
        ((matrix.DOT_UINT8_SMALL,), 65, Opcode.DOT_INT16),
        ((matrix.DOT_UINT8_SMALL, matrix.DOT_INT8), 64, Opcode.DOT_UINT8_SMALL),
        ((matrix.DOT_UINT8_SMALL, matrix.DOT_INT8), -65, Opcode.DOT_INT8),
        ((matrix.DOT_UINT8,), 128, Opcode.DOT_UINT8),  # shifted
        ((matrix.DOT_UINT8,), np.tile([[-128], [128]], (8, 1)), Opcode.DOT_INT16),
        ((replace(matrix.DOT_UINT8, b_range=(-8, 7)),), 8, Opcode.DOT_INT16),
    ],
)
def test_the_first_microkernel_that_cannot_saturate_is_chosen(microkernels, weight, opcode):
    assert set(int8_matmul(microkernels, weight)) == {opcode}


def test_a_microkernel_that_needs_temporaries_gets_a_lower_tile():
    plain, lower_tile = (int8_matmul((replace(matrix.DOT_UINT8, needs_temporaries=x),), 1) for x in (False, True))
    assert (len(plain), len(lower_tile)) == (4 * 6 * 2, 4 * 5 * 2)  # K words x MR x vectors


@pytest.mark.parametrize(
    ("isa", "max_int8_weight", "has_bfloat16_dot"),
    [("sse2", 127, False), ("avx512", 64, False), ("avx512bf16", 127, True), ("neonbf16", 127, True)],
)
def test_capabilities_follow_from_the_descriptors(isa, max_int8_weight, has_bfloat16_dot):
    target = host.target_for(isa, "any")
    assert (target.max_int8_weight, target.has_bfloat16_dot) == (max_int8_weight, has_bfloat16_dot)
    assert json.loads(json.dumps(target.to_json())) == target.to_json()
