"""Tests AMX against known answers before the first model that would use it, since few test machines have it."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from chervil.devices.device import Device
from chervil.devices.executable import RunContext
from chervil.ir import build, ops
from chervil.ir.dtypes import FLOAT32, INT32
from chervil.ir.graph import Graph
from chervil.ir.target import CpuTarget, Numerics
from chervil.lower import lower

_M, _K, _N = 45, 200, 70  # none is a whole number of tiles


def checked(graph: Graph, target: CpuTarget, device: Callable[[CpuTarget], Device]) -> tuple[CpuTarget, list[str]]:
    """The target for this graph, and any warning."""
    layers = {x.output.dtype for x in graph.all_nodes() if isinstance(x.op, ops.MatMul | ops.Conv)}
    if INT32 not in layers and target.numerics.precision != "bf16":
        return target, []
    if wrong := _wrong_results(device, target.with_numerics(Numerics("bf16"))):
        return replace(target, matrix_units=()), [f"AMX gave {wrong:,} wrong results in its test, so it is not used"]
    return target, []


@functools.cache
def _wrong_results(device: Callable[[CpuTarget], Device], target: CpuTarget) -> int:
    """The operands are bytes, which bfloat16 holds exactly, as float32 does their sums."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (_M, _K), np.uint8), rng.integers(-128, 128, (_K, _N), np.int8)
    x = build.parameter("", a.dtype, a.shape)
    products = [build.matmul(build.cast(x, dtype), build.constant(b.astype(dtype))) for dtype in (INT32, FLOAT32)]
    lowered, cpu = lower(Graph((x,), tuple(products)), target), device(target)
    results = cpu.load(lowered.plan, cpu.compile(lowered.kernels)).run([a], RunContext())
    return int(np.count_nonzero(np.stack(results) != a.astype(INT32) @ b))
