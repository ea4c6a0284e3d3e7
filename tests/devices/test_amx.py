"""AMX kernels, with each tile instruction played by a model that follows the pseudocode of Intel's manual."""

import ctypes
import re
import threading
from dataclasses import replace
from unittest import mock

import kernel_harness
import ml_dtypes
import numpy as np
import pytest
from kernel_harness import Compiled, assert_close, cpu_for, graph_of, inputs_for, noise, weights
from lower.test_bfloat16 import rounded
from lower.test_quantized import centred, quantized

from chervil.devices import cpu as cpu_package
from chervil.devices.cpu import Cpu, amx, host, peak, render, system
from chervil.devices.executable import RunContext, profile
from chervil.ir import build, ops
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph
from chervil.ir.target import Numerics
from chervil.lower import lower

M = Symbol("m")
TARGET = host.target_for("amx", "x86_64-unknown-linux-gnu", "sapphirerapids")


def memory(address, nbytes):
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))


class Tiles(threading.local):
    """One thread's registers. There are none until they are configured."""

    registers = None

    def ldtilecfg(self, address):
        block = memory(address, 64)
        widths, heights = block[16:48].view(np.uint16), block[48:]
        assert block[0] == 1 and not block[1:16].any() and not widths[8:].any() and not heights[8:].any()
        assert widths.max() <= 64 and heights.max() <= 16
        self.registers = [np.zeros(shape, np.uint8) for shape in zip(heights[:8], widths[:8])]

    def tilerelease(self):
        self.registers = None

    def tilezero(self, tile):
        self.registers[tile][:] = 0

    def tileloadd64(self, tile, address, stride):
        for number, row in enumerate(self.registers[tile]):
            row[:] = memory(address + number * stride, len(row))

    def tilestored64(self, tile, address, stride):
        for number, row in enumerate(self.registers[tile]):
            memory(address + number * stride, len(row))[:] = row

    def tdpbusd(self, *tiles):
        self._multiply(tiles, np.int32, np.uint8, np.int8)

    def tdpbf16ps(self, *tiles):
        self._multiply(tiles, np.float32, ml_dtypes.bfloat16, ml_dtypes.bfloat16)

    def _multiply(self, tiles, *types):
        assert len(set(tiles)) == 3
        sums, a, b = (self.registers[tile].view(dtype) for tile, dtype in zip(tiles, types))
        a, b = (x.astype(sums.dtype).reshape(len(x), -1, 4 // x.itemsize) for x in (a, b))
        with np.errstate(all="ignore"):
            sums += np.einsum("mki,kni->mn", a, b)


@pytest.fixture
def modelled(monkeypatch):
    """A CPU with AMX. The model runs in callbacks, whose exceptions pytest reports."""
    tiles, callbacks = Tiles(), {}

    def call(match):
        kinds = [{"i8": ctypes.c_int8}.get(x, ctypes.c_int64) for x in re.findall(r"(?:^|, )(\w+) ", match[2])]
        callback = ctypes.CFUNCTYPE(None, *kinds)(lambda *operands: getattr(tiles, match[1])(*operands))
        address = ctypes.cast(callbacks.setdefault(match[1], callback), ctypes.c_void_p).value
        return f"call void inttoptr (i64 {address} to ptr)({match[2]})"

    def rendered(self, kernel):
        text = render.render([kernel], replace(self.target, features=self.target.features + ",+amx-tile"))
        return re.sub(r"call void @llvm\.x86\.((?:ldtile|tile|tdp)\w+)\((.*)\)", call, text)

    monkeypatch.setattr(Cpu, "render", rendered)
    cpu = Cpu(replace(cpu_for("amx").target, numerics=Numerics("bf16"), isa="amx"))
    monkeypatch.setattr(kernel_harness, "cpu_for", lambda isa: cpu)
    amx._wrong_results.cache_clear()
    yield cpu
    amx._wrong_results.cache_clear()


pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


def uses_amx(lowered):
    return any("TileMatMul" in repr(kernel.body) for kernel in lowered.kernels)


@pytest.mark.parametrize(("k", "n"), [(37, 70), (256, 32)])
def test_int8_matmul(modelled, k, n):
    x = build.parameter("x", np.int8, (M, k))
    sums = build.matmul(centred(x, build.constant(5, np.int8)), centred(build.constant(quantized((k, n), np.int8))))
    compiled = Compiled(Graph((x,), (build.add(sums, weights(n, dtype=np.int32)),)))
    assert uses_amx(compiled.lowered)
    for rows in (0, 1, 8, 9, 32, 77):
        compiled.check([quantized((rows, k), np.int8, 1)])


@pytest.mark.parametrize(("channels", "groups"), [(40, 1), (128, 2)])
def test_int8_convolution(modelled, channels, groups):
    x = build.parameter("x", np.uint8, (2, 5, M, channels))
    op = ops.Conv(ops.Window((2, 1), (1, 1), ((1, 1), (2, 0))), groups, True)
    w = centred(build.constant(quantized((36, channels // groups, 3, 3), np.int8)))
    compiled = Compiled(Graph((x,), (build.apply(op, centred(x, build.constant(7, np.uint8)), w),)))
    assert uses_amx(compiled.lowered)
    compiled.check([quantized((2, 5, 7, channels), np.uint8)])


def test_a_profile_counts_against_the_peak_of_amx(modelled, monkeypatch):
    w = centred(build.constant(quantized((64, 32), np.int8)))
    compiled = Compiled(graph_of(lambda x: build.matmul(centred(x), w), (M, 64), dtype=np.uint8))
    for rows, instruction in ((1, "dot_uint8"), (40, "tdpbusd")):
        x = max(profile(compiled.executable, [quantized((rows, 64), np.uint8)], 1), key=lambda x: x.operations)
        assert (x.launch.work.instruction, x.operations) == (instruction, 2 * rows * 64 * 32)
    monkeypatch.setattr(peak, "render", lambda kernels, target: modelled.render(*kernels))
    loop, operations = peak._multiplying.__wrapped__(modelled.target, "tdpbusd")
    loop.seconds(data := np.full(1 << 14, 0x01010101, np.int32), 1)
    assert 2 * data[: 32 * 32].sum() == operations  # each product is 1


def test_bfloat16_layers_that_share_a_kernel(modelled):
    matrices = [noise(shape, seed=3) for shape in ((38, 64), (52, 96))]

    def layers(convert):
        return lambda *inputs: tuple(build.matmul(x, build.constant(convert(w))) for x, w in zip(inputs, matrices))

    graph, oracle = (graph_of(layers(f), (M, 38), (M, 52)) for f in (np.copy, rounded))
    compiled = Compiled(graph)
    assert sum(kernel.name.startswith("matmul_bf16") for kernel in compiled.lowered.kernels) == 2  # small M and large
    for rows in (3, 50):
        inputs = inputs_for(graph, {M: rows})
        for got, wanted in zip(compiled.run_fenced(inputs, 1, 2), evaluate(oracle, list(map(rounded, inputs)))):
            assert_close(got, wanted, 2e-6)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_unit_that_fails_its_first_test_is_not_used(modelled, monkeypatch, is_faulty):
    if is_faulty:
        monkeypatch.setattr(Tiles, "tdpbusd", lambda self, *tiles: self._multiply(tiles, np.int32, np.int8, np.int8))
    w, x = quantized((64, 32), np.int8), quantized((40, 64), np.uint8)
    graph = graph_of(lambda x: build.matmul(centred(x), centred(build.constant(w))), x.shape, dtype=np.uint8)
    lowered = modelled.lower(graph, modelled.target, lambda kernel: None)
    assert (uses_amx(lowered), "AMX gave" in "".join(lowered.plan.warnings)) == (not is_faulty, is_faulty)
    plan = replace(lowered.plan, constants=tuple(map(np.ascontiguousarray, lowered.plan.constants)))
    (got,) = modelled.load(plan, modelled.compile(lowered.kernels)).run([x], RunContext())
    np.testing.assert_array_equal(got, x.astype(int) @ w)


@pytest.mark.parametrize(("dtype", "instruction"), [(np.int32, "tdpbusd"), (np.float32, "tdpbf16ps")])
def test_the_real_assembly(dtype, instruction):
    graph = graph_of(lambda x: build.matmul(build.cast(x, dtype), weights(512, 64, dtype=dtype)), (99, 512), dtype="u1")
    text = Cpu(TARGET).assembly(lower(graph, TARGET.with_numerics(Numerics("bf16"))).kernels[-1])
    found = re.findall(r"\t(ldtilecfg|tile\w+|tdp\w+)", text)
    loop = ["tileloadd"] * 2 + [instruction, "tileloadd"] * 2 + [instruction] * 2
    assert found == ["ldtilecfg", *["tilezero"] * 4, *loop, *["tilestored"] * 4, "tilerelease"]


@pytest.mark.parametrize("is_granted", [False, True])
def test_it_needs_the_leave_of_the_system(is_granted):
    processor = "x86_64-unknown-linux-gnu", "sapphirerapids", {*TARGET.features.replace("+", "").split(",")}
    with (
        mock.patch.object(cpu_package.llvm, "host", return_value=processor),
        mock.patch.object(system, "enable_amx", return_value=is_granted),
    ):
        assert host.instruction_sets.__wrapped__()[0] == ("amx" if is_granted else "avx512bf16")
