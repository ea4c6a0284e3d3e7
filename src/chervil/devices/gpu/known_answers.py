"""Tests a tensor-core path against the plain kernels, since a GPU or a driver may be one that was never tried."""

import math
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter

import numpy as np

from chervil.devices.device import Device
from chervil.devices.executable import Data, Executable, RunContext
from chervil.errors import DeviceError
from chervil.ir import build, composites, dtypes, ops
from chervil.ir.dtypes import FLOAT32, FLOAT64, INT32, Array, DType
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph
from chervil.ir.target import Numerics
from chervil.ir.target.gpu import GpuTarget
from chervil.ir.target.matrix import Path
from chervil.lower import lower
from chervil.lower.schedules.gpu.tensor_cores import paths_of
from chervil.lower.size_estimates import estimate

_MULTIPROCESSORS = 2  # so that small sizes reach both split-K and the large blocks
_TOLERANCE = 1e-4  # of the largest result
_TYPICAL: dict[str, list[tuple[int, ...]]] = {"matmul": [(4096, 768), (768, 768)], "attention": [(96, 256, 64)] * 3}
_REPEATS, _RUNS, _MIN_GAIN = 3, 40, 1.1


def find_fault(device: Device, target: GpuTarget, path: Path) -> str:
    """What is wrong, or nothing. The operands are small integers, and attention's weights powers of 2: both exact."""
    assert target.tensor_cores
    graph = _GRAPHS[path.schedule](dtypes.from_name(path.a_type))
    feed = [_integers(tuple(map(estimate, x.shape)), x.dtype) for x in graph.inputs]
    expected = _loaded(device, target, graph, None).run(feed, RunContext())
    small = replace(target, tensor_cores=replace(target.tensor_cores, multiprocessors=_MULTIPROCESSORS))
    try:
        found = _loaded(device, small, graph, path).run(feed, RunContext())
    except DeviceError as error:
        return str(error)
    agreements = [abs(x - y) <= _TOLERANCE * abs(y).max() * (y.dtype != INT32) for x, y in zip(found, expected)]
    wrong = sum(np.count_nonzero(~x) for x in agreements)
    return f"{wrong:,} of {sum(x.size for x in expected):,} results differ from the plain kernel's" * bool(wrong)


def is_better(device: Device, target: GpuTarget, path: Path) -> bool:
    """Whether three TF32 products are as accurate as the plain kernels, and clearly faster, on a typical layer."""
    shapes, op = _TYPICAL[path.schedule], ops.MatMul() if path.schedule == "matmul" else composites.Attention(1 / 8)
    feed = [np.random.default_rng(n).standard_normal(shape, FLOAT32) for n, shape in enumerate(shapes)]

    def layer(dtype: DType) -> Graph:
        inputs = tuple(build.parameter("", dtype, shape) for shape in shapes)
        return Graph(inputs, (build.apply(op, *inputs),))

    (exact,) = evaluate(layer(FLOAT64), [x.astype(FLOAT64) for x in feed])
    executables = [_loaded(device, target, layer(FLOAT32), x) for x in (path, None)]
    error, plain_error = (np.linalg.norm(x.run(feed, RunContext())[0] - exact) for x in executables)
    resident = [device.upload(x, is_blank=False) for x in feed]
    seconds, plain_seconds = np.min([[_seconds(device, x, resident) for x in executables] for _ in range(_REPEATS)], 0)
    return bool(error <= plain_error and seconds * _MIN_GAIN <= plain_seconds)


def _seconds(device: Device, executable: Executable, feed: Sequence[Data]) -> float:
    """Of many runs, so that another process's turns on the GPU slow both candidates alike."""
    began = perf_counter()
    for _ in range(_RUNS):
        executable.run(feed, RunContext(keep_on_device=[True]))
    device.synchronize()
    return perf_counter() - began


def _loaded(device: Device, target: GpuTarget, graph: Graph, path: Path | None) -> Executable:
    numerics = Numerics("tf32" if path and path.products == 1 else "exact")
    lowered = lower(graph, replace(target, tensor_cores=target.tensor_cores if path else None, numerics=numerics))
    assert paths_of(lowered.graph) == {path} - {None}
    return device.load(lowered.plan, device.compile(lowered.kernels))


def _integers(shape: tuple[int, ...], dtype: DType) -> Array:
    low, high = (-2, 2) if dtypes.is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng(shape).integers(low, high, shape, endpoint=True).astype(dtype)


def _layers(dtype: DType) -> Graph:
    """A padded convolution in large blocks, and a matmul with split-K. Neither fills its blocks exactly."""
    channels, k, is_float = 80 // dtype.itemsize, 2096 // dtype.itemsize, dtypes.is_float(dtype)
    inputs = build.parameter("images", dtype, (2, 11, 11, channels)), build.parameter("rows", dtype, (13, k))
    x, a = (build.cast(y, FLOAT32) if is_float else build.sub(build.cast(y, INT32), 3) for y in inputs)
    arrays = (_integers(shape, dtype if is_float else np.dtype(np.int8)) for shape in ((104, channels, 3, 3), (k, 24)))
    w, b = (build.cast(build.constant(array), x.dtype) for array in arrays)
    conv = ops.Conv(ops.Window((1, 1), (1, 1), ((1, 1), (1, 1))), 1, channels_last=True)
    return Graph(inputs, (build.apply(conv, x, w), build.matmul(a, b)))


def _dequantizing(dtype: DType) -> Graph:
    a = build.parameter("rows", dtype, (37, 224))
    codes, scales = build.constant(_integers((40, 112), np.dtype(np.uint8))), build.constant(_integers((40, 7), dtype))
    return Graph(
        (a,), (build.matmul(a, build.transpose(build.apply(composites.Dequantize(4, 32, 8), codes, scales), (1, 0))),)
    )


def _attention(dtype: DType) -> Graph:
    inputs = tuple(build.parameter(name, dtype, (2, n, 40)) for name, n in zip("qkv", (75, 150, 150)))
    operands = [build.cast(x, FLOAT32) for x in inputs]
    return Graph(inputs, (build.apply(composites.Attention(math.log(2), causal=True), *operands),))


_GRAPHS = {"matmul": _layers, "dequantizing matmul": _dequantizing, "attention": _attention}
