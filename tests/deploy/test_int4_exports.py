"""Exports keep a model's 4-bit weights at 4 bits."""

import json

import numpy as np
import pytest
from deploy.web.exported import BACKENDS, OPTIONS, run, tensors
from kernel_harness import assert_close, noise
from native_programs import Export, Machine
from onnx import numpy_helper, parser
from selection import exhaustive

from chervil.deploy import native, web
from chervil.deploy.export_model import ExportModel

N, K, BLOCK = 128, 256, 32
BITS_STORED = 6.1  # for each weight, with a float32 scale for each block, and on a CPU perhaps an offset
CODES = np.random.default_rng(0).integers(0, 16, (N, K // BLOCK, BLOCK), np.uint8)
SCALES = noise((N, K // BLOCK))
WEIGHTS = ((CODES - 8.0) * SCALES[..., None]).reshape(N, K)
INPUTS = [noise((1, rows, K)) for rows in (1, 11)]
# Level 4 lets a CPU round the activations to int8.
every_level = pytest.mark.parametrize(("level", "tolerance"), [(0, 2e-5), (4, 1e-2)])


def int4_model(level):
    model = parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        linear (float[1, rows, {K}] x) => (float[1, rows, {N}] y) {{
            y = com.microsoft.MatMulNBits<K={K}, N={N}, bits=4, block_size={BLOCK}, accuracy_level={level}>(x, w, s)
        }}""")
    arrays = {"w": CODES[..., ::2] | CODES[..., 1::2] << 4, "s": SCALES.ravel()}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items())
    return ExportModel(model, name="model")


def assert_right(answers, tolerance):
    for got, x in zip(answers, INPUTS, strict=True):
        assert_close(np.asarray(got), (x @ WEIGHTS.T).astype(np.float32), tolerance)


def loaded_bytes(recipe):
    if recipe["do"] == "cast":
        return loaded_bytes(recipe["of"][0]) * np.dtype(recipe["to"]).itemsize // np.dtype(recipe["from"]).itemsize
    return recipe["bytes"] if recipe["do"] == "read" else recipe["length"] * recipe["unit"]


@every_level
def test_web(page, level, tolerance):
    files = web.export(int4_model(level))
    assert sum(len(data) for name, data in files.items() if name.endswith(".bin")) < N * K * 5.01 / 8
    for backend in BACKENDS:
        constants = json.loads(files[f"plan-{backend}.json"])["weights"]
        assert N * K / 2 < sum(map(loaded_bytes, constants)) < N * K * BITS_STORED / 8, backend
    for backend in OPTIONS:
        answers = run(page, files, backend, [tensors({"x": x}) for x in INPUTS])
        assert_right([x["y"] for x in answers], tolerance if "wasm" in OPTIONS[backend].values() else 2e-5)


@every_level
@pytest.mark.parametrize("name", ["host", "aarch64", exhaustive("armv7")])
def test_native(tool, tmp_path, name, level, tolerance):
    machine, subject = Machine(name, tool, tmp_path), int4_model(level)
    files, graph = native.export(subject, machine.triple), subject.optimized()
    assert N * K / 2 < len(files["model.weights"]) < N * K * BITS_STORED / 8
    ports = [("x", graph.inputs[0].type)], [("y", graph.outputs[0].type)]
    (answers,) = machine.run([(Export("model", files, *ports), [[x] for x in INPUTS])])
    assert_right([y for (y,) in answers], tolerance)
