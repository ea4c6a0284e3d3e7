"""Runs a TFLite file for several steps, in LiteRT and in Chervil."""

import numpy as np
import pytest
from formats.test_tflite import RANDOM, File, quantized, reals

import chervil

__all__ = ["File", "check_steps", "litert_steps", "quantized", "reals", "seeded", "subgraph_of"]


@pytest.fixture(autouse=True)
def seeded():
    RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


def subgraph_of(file):
    inner = File()
    inner.model = file.model
    file.model.subgraphs.append(inner.graph)
    return inner


def litert_steps(file, feeds, delegated=False):
    """The outputs of one interpreter for each feed in turn. Feeds and outputs are lists, in the file's order."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.AUTO if delegated else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=bytes(file), experimental_op_resolver_type=kernels, num_threads=1)
    for index, x in zip(file.graph.inputs, feeds[0], strict=True):
        interpreter.resize_tensor_input(index, x.shape)
    interpreter.allocate_tensors()
    steps = []
    for feed in feeds:
        for index, x in zip(file.graph.inputs, feed):
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        steps.append([interpreter.get_tensor(index) for index in file.graph.outputs])
    return steps


def check_steps(file, tolerance=1e-5, steps=4, device="cpu", delegated=False):
    """The first step has the file's own feed. Integers may differ by `tolerance` steps."""
    others = [
        [reals(*x.shape) if x.dtype.kind == "f" else quantized(x.dtype, *x.shape) for x in file.feed]
        for _ in range(steps - 1)
    ]
    feeds, engine = [file.feed, *others], chervil.compile(bytes(file), device)
    state = engine.state() if steps > 1 else None
    for step, (feed, expected) in enumerate(zip(feeds, litert_steps(file, feeds, delegated))):
        outputs = engine.run({x.name: y for x, y in zip(engine.inputs, feed)}, state=state)
        for (name, got), wanted in zip(outputs.items(), expected, strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
            assert wanted.size == 1 or np.ptp(wanted.astype(float)) > 0, name
            np.testing.assert_allclose(got.astype(float), wanted, 0, tolerance, err_msg=f"{name} at step {step}")
    return engine
