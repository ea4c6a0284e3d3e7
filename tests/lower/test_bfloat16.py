"""bfloat16 matmuls: each set's schedule in the host's instructions, and its real assembly."""

import re
from dataclasses import replace
from unittest import mock

import kernel_harness
import ml_dtypes
import numpy as np
import pytest
from kernel_harness import Compiled, assert_close, cpu_for, graph_of, inputs_for, noise, weights

import chervil
from chervil.devices.cpu import Cpu, host
from chervil.ir import build, ops
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.target import Numerics
from chervil.lower import lower

M = Symbol("m")


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def check_rounds_operands(op, x_shape, w_shape, label):
    w, cpu = noise(w_shape, seed=3), Cpu(replace(cpu_for("avx512bf16").target, numerics=Numerics("bf16")))
    graph, oracle = (graph_of(lambda x, w=y: build.apply(op, x, build.constant(w)), x_shape) for y in (w, rounded(w)))
    with mock.patch.object(kernel_harness, "cpu_for", return_value=cpu):
        compiled = Compiled(graph)
    assert any(x.startswith(label) for x in compiled.labels)
    for size in (1, 14):
        (x,) = inputs_for(graph, {M: size})
        for side in (0, 1):
            assert_close(compiled.run_fenced([x], side, 2)[0], evaluate(oracle, [rounded(x)])[0], 2e-6)


@pytest.mark.parametrize(("left", "right"), [((M, 37), (37, 70)), ((2, M, 64), (2, 64, 5))])
def test_matmul(left, right):
    check_rounds_operands(ops.MatMul(), left, right, "matmul_bf16")


@pytest.mark.parametrize(("channels", "outputs", "groups"), [(3, 20, 1), (16, 24, 1), (10, 6, 2)])
def test_convolution(channels, outputs, groups):
    op = ops.Conv(ops.Window((1, 1), (1, 1), ((1, 1), (2, 0))), groups)
    check_rounds_operands(op, (2, channels, 6, M), (outputs, channels // groups, 3, 3), "conv_bf16")


@pytest.mark.parametrize(("isa", "instruction"), [("avx512bf16", r"vdpbf16ps.*zmm"), ("neonbf16", r"bfdot\s+v\d+\.4s")])
def test_the_register_tile_uses_the_instruction_and_stays_in_registers(isa, instruction):
    cpu = Cpu(host.target_for(isa, f"{'aarch64' if 'neon' in isa else 'x86_64'}-unknown-linux-gnu"))
    graph = graph_of(lambda x: build.matmul(x, weights(512, 256)), (120, 512))
    assert not re.search(instruction, cpu.assembly(lower(graph, cpu.target).kernels[-1]))
    kernel = lower(graph, replace(cpu.target, numerics=Numerics("bf16"))).kernels[-1]
    blocks = re.split(r"\n\.LBB\w+:|\n\s*(?:j|b\.|cb)\w+\s", cpu.assembly(kernel))
    (loop,) = (block for block in blocks if re.search(instruction, block))
    assert len(re.findall(instruction, loop)) == 4 * 6 * 4
    assert not re.findall(r"mm.*\(%rsp\)|\(%rsp\).*mm|\bq\d+, \[sp", loop)


def test_an_engine_rounds_only_when_asked():
    w, x = weights(40, 24), noise((9, 40))
    graph = replace(graph_of(lambda x: build.matmul(x, w), (M, 40)), output_names=("y",))
    with mock.patch("chervil.runtime.model.expect_precision"):
        rough, exact = (chervil.compile(graph, precision=name).run({"x0": x})["y"] for name in ("bf16", "exact"))
    assert_close(rough, rounded(x) @ rounded(w.op.array), 2e-6)
    assert_close(exact, x @ w.op.array, 2e-6)
