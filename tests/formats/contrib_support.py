"""Models of one of ONNX Runtime's own operators, and their comparison with it."""

from dataclasses import dataclass

import numpy as np
import onnx
from formats.onnx_support import run_onnxruntime
from onnx import helper

import chervil


@dataclass
class Free:
    """An input of the model, with names for its leading sizes; "_" leaves one fixed. Other operands are weights."""

    array: np.ndarray
    sizes: str = ""

    def declared(self, name):
        names = self.sizes.split() + ["_"] * self.array.ndim
        shape = [size if symbol == "_" else symbol for symbol, size in zip(names, self.array.shape)]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(self.array.dtype), shape)


def normal(*shape, dtype="f4", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def model_of(op, operands, outputs=(0,), domain="com.microsoft", opset=21, attributes=None, **more):
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    free = {name: x for name, x in zip(names, operands) if isinstance(x, Free)}
    results = [f"y{i}" if i in outputs else "" for i in range(max(outputs) + 1)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes or {}, **more)],
        "test",
        [x.declared(name) for name, x in free.items()],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [onnx.numpy_helper.from_array(np.asarray(x), n) for n, x in zip(names, operands) if n and n not in free],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), {name: x.array for name, x in free.items()}


def run(model, feed):
    return list(chervil.compile(model, threads=1).run(feed).values())


def assert_agrees(got, expected):
    """Floats within a share of the largest; a few quantised numbers may be rounded the other way."""
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in expected]
    for a, b in zip(got, expected):
        if b.dtype.kind == "f":
            assert np.isfinite(b).all()
            np.testing.assert_allclose(a, b, 0, (2e-3 if b.itemsize == 2 else 2e-5) * abs(b).max())
        else:
            np.testing.assert_allclose(a.astype(int), b.astype(int), 0, int(b.itemsize == 1))
            assert (a != b).mean() < 0.02


def agree(op, *operands, **options):
    model, feed = model_of(op, operands, **options)
    assert_agrees(run(model, feed), run_onnxruntime(model, feed))
