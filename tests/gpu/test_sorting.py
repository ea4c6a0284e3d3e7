"""Top-k, unique and non-maximum suppression as kernels give just what their functions in NumPy give."""

from itertools import product

import gpus
import ml_dtypes
import numpy as np
import pytest
from gpu import host_graphs
from gpu.host_graphs import awkward, boxes_and_scores
from gpu.test_checkers import ERRORS
from kernel_harness import compile_for, noise, on_each
from selection import exhaustive

from benchmarks.browser import open_page
from chervil.ir import plan
from chervil.ir.dims import Symbol
from chervil.ir.graph import CheckFailed
from chervil.lower import lower
from chervil.lower.schedules.gpu.sort import _network

B, K, M, N = map(Symbol, "bkmn")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:invalid value")]
everywhere = on_each("avx512", "avx2", "sse2")


def on_device(graph, on, reads=0):
    """Compiled with no fallback, and with so many waits for the device. A CPU's tuning may add one."""
    compiled = compile_for(graph, on)
    assert not any(isinstance(x, plan.CallHost | plan.CallCpu) for x in plan.walk(compiled.lowered.plan.steps))
    found = sum(isinstance(x, plan.Read) for x in plan.walk(compiled.lowered.plan.steps))
    is_software = on in gpus.MACHINES and compiled.gpu.target.tuning.threads_per_row == 1
    counts_boxes = is_software and any("suppress" in x for x in compiled.labels)
    assert reads <= found <= reads + counts_boxes
    return compiled


@pytest.mark.parametrize("count", range(1, 17))
def test_the_network_sorts_all_zeros_and_ones(count):
    wires = list(np.arange(2**count) >> np.arange(count)[:, None] & 1)
    for low, high in _network(count):
        wires[low], wires[high] = wires[low] & wires[high], wires[low] | wires[high]
    assert (np.diff(wires, axis=0) >= 0).all()


@everywhere
def test_top_k_of_any_size(on):
    compiled = on_device(host_graphs.top_k((M, N), K), on)
    sizes = [
        (0, 5, 2),
        (2, 0, 0),
        (3, 9, 0),
        (1, 1, 1),
        (70, 17, 17),
        (3, 449, 448),
        (2, 3000, 33),
        (1, 70_001, 70_001),
    ]
    for rows, length, count in sizes:
        compiled.check([awkward((rows, length), np.float32), np.zeros(count, bool)])
    for x in (np.arange(5000), -np.arange(5000), np.zeros(5000)):
        compiled.check([x[None].astype(np.float32), np.zeros(40, bool)])


@everywhere
@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [
        ((1, 150_001), 50, np.float32),
        ((3, 100, 64), 8, np.float16),
        ((2, 5000), 5000, np.int32),
        ((2, 4100), 300, np.uint32),
        ((2, 4100), 7, np.int64),
        ((3, 40), 40, np.uint64),
        ((2, 2100), 20, np.float64),
        ((5,), 3, ml_dtypes.bfloat16),
        ((4, 1), 1, np.int8),
        ((4, 0), 0, np.float32),
        ((2, 30), 9, bool),
    ],
)
def test_top_k_of_each_type(on, shape, count, dtype):
    on_device(host_graphs.top_k(shape, count, dtype, largest=count % 2 == 0), on).check([awkward(shape, dtype)])


@everywhere
@pytest.mark.parametrize(
    ("width", "dtype", "ascending"), [(1, np.float32, True), (1, np.int64, False), (3, np.int8, False)]
)
def test_unique(on, width, dtype, ascending):
    compiled = on_device(host_graphs.unique((N, width), dtype, ascending), on, reads=1)
    for length in (0, 1, 7, 3000):
        compiled.check([awkward((length,), dtype)[:, None] if width == 1 else noise((length, width), dtype)])


def limits(*numbers, dtype=np.float32):
    return [np.array(numbers[0]), *(np.array(x, dtype) for x in numbers[1:])]


@everywhere
def test_suppression_of_any_size(on):
    compiled = on_device(host_graphs.suppression(B, M, N), on, reads=1)
    for shape in [(0, 2, 3), (2, 0, 3), (2, 3, 0), (1, 1, 1), (2, 3, 70), (1, 2, 1300)]:
        for given in [(2**62, 0.5, 0), (150, 1 / 3, -np.inf), (3, 0, 0.9), (-1, 1, 0), (5, 0.5, np.nan)]:
            compiled.check([*boxes_and_scores(*shape), *limits(*given)])
    for overlap in (-0.1, 1.5, np.nan):
        with pytest.raises(CheckFailed, match="the threshold of overlap must be from 0 to 1"):
            compiled.run([*boxes_and_scores(1, 1, 5), *limits(3, overlap, 0)])


@everywhere
@pytest.mark.parametrize(("dtype", "centred", "length"), [(np.float32, True, 700), (np.float16, False, 20)])
def test_suppression_without_a_least_score(on, dtype, centred, length):
    compiled = on_device(host_graphs.suppression(2, 2, length, dtype, centred, has_floor=False), on, reads=1)
    compiled.check([*boxes_and_scores(2, 2, length, dtype), *limits(length, 0.25, dtype=dtype)])


@pytest.mark.parametrize("on", [exhaustive("opencl"), "webgpu"])
def test_suppression_in_float64_needs_float64(on):
    compiled = compile_for(host_graphs.suppression(1, 2, 150, np.float64), on)
    assert bool(compiled.lowered.plan.fallbacks) != compiled.gpu.target.has_float64
    compiled.check([*boxes_and_scores(1, 2, 150, np.float64), *limits(99, 1 / 3, 0.5, dtype=np.float64)])


@everywhere
def test_an_overlap_at_the_threshold_is_rounded_as_on_the_host(on):
    compiled, rng = on_device(host_graphs.suppression(1, 1, 2, has_floor=False), on, reads=1), np.random.default_rng(0)
    for height, step in product(rng.random(20, np.float32), (0, 1)):
        boxes = np.array([[[0, 0, 1, 0.7], [0, 0, height, 0.7]]], np.float32)
        small, large = boxes[0, 1, 2] * boxes[0, 1, 3], boxes[0, 0, 3]
        overlap = ((small / (large + small - small)).view(np.int32) - np.int32(step)).view(np.float32)
        (rows,) = compiled.run([boxes, np.ones((1, 1, 2), np.float32), *limits(2, overlap)])
        assert len(rows) == 2 - step


@everywhere
def test_the_best_detections_need_no_wait(on):
    compiled = on_device(host_graphs.detections(2, 3, N, per_class=9, total=20), on)
    for count in (0, 2, 300):
        boxes, scores = boxes_and_scores(6, 1, count)
        compiled.check([boxes, scores.reshape(2, count, 3)])


def test_chromium_accepts_barriers_in_loops_that_data_ends(tool):
    devices = [gpus.gpu_for(machine) for machine in ("webgpu", "browser")]
    graphs = [graph for graph, _ in host_graphs.samples()]
    shaders = [gpu.render(x) for gpu in devices for graph in graphs for x in lower(graph, gpu.target).kernels]
    with open_page(tool("chromium")) as page:
        assert page.call(ERRORS, shaders) == [""] * len(shaders)


@gpus.rotate
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_detection_of_tflite_stays_on_the_device(gpu):
    from formats.test_tflite import detection
    from formats.tflite_steps import check_steps

    check_steps(detection(regular=True), steps=1, device=gpu)
