"""The exported module, as a page's author meets it."""

import re

import numpy as np
import pytest
from deploy.web.exported import every_backend, files_of, run
from kernel_harness import graph_of, weights

from benchmarks.browser import PageError, open_page
from chervil.ir import build
from chervil.ir.dims import Symbol
from chervil.ir.graph import Graph

N = Symbol("n")
LOAD = """async (folder, options) => {
  const model = await (await import(folder + "model.js")).load(options);
  await model.dispose();
  return { ...model };
}"""


@pytest.fixture(scope="module")
def files():
    x, ids = build.parameter("x", np.float32, (N, 2)), build.parameter("ids", np.int8, (N, 1))
    return files_of(Graph((x, ids), (build.mul(build.add(x, weights(1, 2)), build.cast(ids, np.float32)),), ("y",)))


def test_software_gpus_are_passed_over_and_nothing_of_them_is_downloaded(page, files):
    folder = page.serve(files)
    model = page.call(LOAD, folder, {})
    assert (model["backend"], model["device"]) == ("wasm", "relaxed SIMD") and "software" in model["passedOver"][
        "webgpu"
    ]
    fetched = " ".join(path for path in page.requested if path.startswith(folder))
    assert "kernels-relaxed-simd.wasm" in fetched and not re.search("webg|simd128|demo", fetched)
    assert page.call(LOAD, folder, {"relaxedSimd": False})["device"] == "SIMD"


@pytest.mark.parametrize(
    ("change", "backend", "passed_over"),
    [
        ("replace(GPUAdapter.prototype, 'info', { get: () => ({ vendor: 'a GPU' }) })", "webgpu", []),
        ("replace(WebAssembly, 'validate', { value: () => false })", "webgpu", ["wasm", "webgl"]),
        (
            "replace(WebAssembly, 'compile', { value: () => Promise.reject(Error()) });"
            "replace(GPUAdapter.prototype, 'requestDevice', { value: () => Promise.reject(Error()) })",
            "webgl",
            ["webgpu", "wasm"],
        ),
    ],
)
def test_the_choice_in_other_browsers(page, files, change, backend, passed_over):
    script = f"""async (folder) => {{
      const undo = [];
      const replace = (owner, name, stand_in) => {{
        undo.push([owner, name, Object.getOwnPropertyDescriptor(owner, name)]);
        Object.defineProperty(owner, name, stand_in);
      }};
      {change};
      return ({LOAD})(folder).finally(() => undo.forEach((old) => Object.defineProperty(...old)));
    }}"""
    model = page.call(script, page.serve(files))
    assert (model["backend"], list(model["passedOver"])) == (backend, passed_over)


@every_backend
def test_runs_in_a_worker(page, files, backend):
    worker = b"""import { load } from "./model.js";
      const model = await load({ backend: self.name });
      const { y } = await model.run({ x: { data: [1, 2], shape: [1, 2] }, ids: { data: [3], shape: [1, 1] } });
      await model.dispose();
      postMessage(y.data);"""
    script = """(folder, name) => new Promise((answer, fail) => {
      const worker = new Worker(folder + "worker.js", { type: "module", name });
      [worker.onmessage, worker.onerror] = [({ data }) => answer(data), ({ message }) => fail(message)];
    })"""
    y = page.call(script, page.serve({**files, "worker.js": worker}), backend, timeout=60)
    np.testing.assert_allclose(y, 3 * (weights(1, 2).op.array[0] + np.array([1, 2])), 1e-6)


def test_a_forced_back_end_never_falls_back(tool, files):
    with open_page(tool("chromium"), flags=()) as plain:
        folder = plain.serve(files)
        assert plain.call(LOAD, folder, {"backend": ["webgpu", "wasm"]})["backend"] == "wasm"
        with pytest.raises(PageError, match=r"DeviceError: .*webgpu: the browser offers no adapter"):
            plain.call(LOAD, folder, {"backend": "webgpu"})
        with pytest.raises(PageError, match=r"InputError: .*'webgl', not 'cuda'"):
            plain.call(LOAD, folder, {"backend": "cuda"})


@pytest.mark.parametrize(("content", "problem"), [(None, "answered 404"), (b"<html>", "has 6 bytes, but .* wrote 8")])
def test_a_missing_or_damaged_file_is_named(page, files, content, problem):
    with pytest.raises(PageError, match=rf"ModelError: .*weights-1\.bin.*{problem}"):
        page.call(LOAD, page.serve({**files, "weights-1.bin": content}), {})


def test_wrong_inputs_are_named(page, files):
    x, ids = {"data": [1, 2.5], "shape": [1, 2]}, {"data": [0], "shape": [1, 1]}
    wrong = [
        ([x, ids], "run takes an object .* 'x', 'ids'"),
        ({"x": x, "id": ids}, "missing 'ids', and unknown 'id'"),
        ({"x": np.float32([1, 2]), "ids": ids}, r"input 'x' \(float32 \[n, 2\]\) must be \{data, shape\}"),
        ({"x": {"data": [1, 2]}, "ids": ids}, "'x' .* needs a shape"),
        ({"x": {**x, "shape": [2, 1]}, "ids": ids}, r"'x' .* cannot have the shape \[2, 1\]"),
        ({"x": {**x, "shape": [-1, 2]}, "ids": ids}, "'x' .* no array of whole numbers"),
        ({"x": {**x, "shape": [3, 2]}, "ids": ids}, r"'x' .* has 2 elements, but \[3, 2\] holds 6"),
        ({"x": x, "ids": {"data": [1, 2], "shape": [2, 1]}}, "'ids' .* has 2 for n, where axis 0 of 'x' has 1"),
        ({"x": {**x, "data": np.uint8([1, 2])}, "ids": ids}, "takes a Float32Array, not a Uint8Array"),
        ({"x": {**x, "data": [1, "2"]}, "ids": ids}, "cannot hold element 1"),
        ({"x": x, "ids": {**ids, "data": [128]}}, "cannot hold element 0, '128'"),
        ({"x": x, "ids": {**ids, "data": [0.5]}}, "cannot hold element 0, '0.5'"),
    ]
    right = {"x": {**x, "data": np.float64([1, 2.5])}, "ids": {**ids, "data": np.int64([-128])}}
    *errors, outputs = run(page, files, "wasm", [*(feed for feed, _ in wrong), right])
    for error, (_, pattern) in zip(errors, wrong, strict=True):
        assert re.search(f"^InputError: .*{pattern}", error)
    np.testing.assert_allclose(outputs["y"], (weights(1, 2).op.array + x["data"]) * -128, 1e-6)


@every_backend
def test_a_tensor_that_is_too_large_fails_only_its_run(page, backend):
    graph = graph_of(lambda x: build.mul(build.reshape(x, (N, 1)), build.reshape(x, (1, N))), (N,))
    feeds = [{"x0": {"data": np.ones(size, np.float32) * 3, "shape": [size]}} for size in (1 << 17, 2)]
    error, outputs = run(page, files_of(graph, backend), backend, feeds)
    assert re.match(r"DeviceError: .* needs \d{11} bytes", error) and outputs["output0"].tolist() == [[9, 9], [9, 9]]


@pytest.mark.parametrize(
    ("backend", "owner", "method", "lose"),
    [
        ("webgpu", "GPUAdapter", "requestDevice", "made.destroy()"),
        ("webgl", "HTMLCanvasElement", "getContext", "made.getExtension('WEBGL_lose_context').loseContext()"),
    ],
)
def test_a_lost_gpu_gives_an_error_and_no_answer(page, files, backend, owner, method, lose):
    script = f"""async (folder, backend) => {{
      let made;
      const real = {owner}.prototype.{method};
      {owner}.prototype.{method} = function (...operands) {{ return (made = real.apply(this, operands)); }};
      const model = await (await import(folder + "model.js")).load({{ backend }});
      {owner}.prototype.{method} = real;
      made = await made;
      {lose};
      const feed = {{ x: {{ data: [1, 2], shape: [1, 2] }}, ids: {{ data: [1], shape: [1, 1] }} }};
      const run = () => model.run(feed).catch(String);
      return [await run(), await run(), await model.dispose().then(run)];
    }}"""
    first, second, disposed = page.call(script, page.serve(files), backend)
    assert (
        first.startswith("DeviceError") and re.match("DeviceError: the GPU was lost", second) and "disposed" in disposed
    )
