"""Running reductions, and scatters that reduce, in parallel."""

import gpus
import numpy as np
import pytest
from kernel_harness import compile_for, graph_of, noise

from chervil.errors import InputError
from chervil.ir import build, ops
from chervil.ir.dims import Symbol
from chervil.ir.graph import Graph

M, N = Symbol("m"), Symbol("n")
pytestmark = pytest.mark.gpu


@gpus.rotate
@pytest.mark.parametrize("on", gpus.MACHINES)
@pytest.mark.parametrize(
    ("function", "dtype", "axis"),
    [("add", np.int64, 1), ("add", np.float32, 0), ("mul", np.int32, 1), ("max", np.float16, 1)],
)
def test_every_length(on, function, dtype, axis):
    graph = graph_of(lambda x: build.add(build.apply(ops.Cumulative(function, axis), x), x), (M, N), dtype=dtype)
    compiled = compile_for(graph, on)
    for shape in [(0, 5), (5, 0), (1, 1), (300, 33), (3, 2048), (3, 2049), (1, 300_007)]:
        x = noise(shape[:: 1 if axis else -1], np.int8)
        x = (x | 1) if function == "mul" else x + np.arange(shape[1]) // 200 if function == "max" else x
        compiled.check([x.astype(dtype)], tolerance=0)


@gpus.rotate
@pytest.mark.parametrize("on", gpus.MACHINES)
@pytest.mark.parametrize(("shape", "axis"), [((100_000,), 0), ((2, 3000, 40), 1), ((9, 50), 1)])
def test_a_long_line_takes_many_threads(on, shape, axis):
    compiled = compile_for(graph_of(lambda x: build.apply(ops.Cumulative("add", axis), x), shape), on)
    compiled.check([noise(shape)])
    launch = compiled.lowered.plan.launches[-1]
    size = next(x.workgroup_size for x in compiled.lowered.kernels if x.name == launch.kernel)
    assert np.prod(shape) / (launch.tasks * size) <= 4096


@pytest.mark.parametrize("on", ["opencl-discrete", "cuda"])
@gpus.rotate
@pytest.mark.parametrize("function", ["add", "min"])
def test_a_scatter_that_reduces_keeps_the_order_of_its_updates(on, function):
    x, updates = build.parameter("x", np.float32, (M, 6, 3)), build.parameter("updates", np.float32, (N, 3))
    places = [build.parameter("places", np.int64, (N,)) for _ in range(2)]
    compiled = compile_for(Graph((x, updates, *places), (build.scatter(x, updates, places, function),)), on)
    assert any("sortedscatter" in label for label in compiled.labels)
    for count in (0, 1, 5000):
        indices = [noise((count,), np.int64, seed) for seed in range(2)]
        compiled.check([noise((7, 6, 3)), noise((count, 3)), *indices], tolerance=0)
    for rows in (7, 0):
        with pytest.raises(InputError, match="index 7 is out of range"):
            compiled.run([noise((rows, 6, 3)), noise((1, 3)), np.array([7]), np.array([0])])
