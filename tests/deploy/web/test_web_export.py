"""What an export holds, and what it refuses."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from deploy.web.exported import every_backend, files_of, model_of, results, run, tensors
from kernel_harness import assert_close, graph_of, noise, weights
from onnx import helper
from onnx.reference import ReferenceEvaluator

import chervil
from chervil.deploy import web
from chervil.deploy.export_model import ExportModel
from chervil.devices.cpu import llvm, wasm
from chervil.errors import UnsupportedError
from chervil.ir import build, dtypes
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import originating
from chervil.lower import lower


def test_the_command_needs_no_gpu_package(tmp_path):
    onnx.save(model_of("g (float[n] x) => (float[n] y) { y = Relu(x) }"), tmp_path / "My Net.onnx")
    start = "import sys; sys.modules.update(wgpu=None, pyopencl=None, cuda=None); from chervil.cli import main; main()"
    arguments = ["export", tmp_path / "My Net.onnx", "--target", "web", "--output", tmp_path / "site", "--json"]
    done = subprocess.run([sys.executable, "-c", start, *arguments], capture_output=True, text=True, check=True)
    names = {x["name"] for x in json.loads(done.stdout)["files"]}
    assert names >= {"my_net.js", "my_net.d.ts", "index.html", "plan-webgpu.json", "plan-webgl.json", "plan-wasm.json"}
    assert names <= set(os.listdir(tmp_path / "site"))
    texts = [(tmp_path / "site" / name).read_text("utf-8") for name in names if not name.endswith((".wasm", ".py"))]
    assert not [text for text in texts if re.search("https?://", text)]
    assert {name for text in texts for name in re.findall(r'"(?:\./)?([\w-]+\.(?:js|css))"', text)} <= names


def test_all_that_needs_python_is_refused_by_name():
    model = model_of("""g (float[2, 2] x, string[1] s) => (string[2, 2] y, string[n] z, string[1] t) {
        y = Cast<to = 8>(x)  z = Unique(s)  t = Identity(s) }""")
    with pytest.raises(UnsupportedError) as caught:
        web.export(ExportModel(model))
    assert all(name in str(caught.value) for name in ("'Cast'", "'Unique'", "'s' (a string", "'t' (a string"))


def test_a_back_end_that_lacks_a_type_is_reported_and_left_out(page):
    def double(x):
        with originating("precise"):
            return build.exp(x)

    with pytest.warns(RuntimeWarning, match=r"'web(gpu|gl)' is left out.*'precise'.*float64") as caught:
        files = files_of(graph_of(double, (3,), dtype=np.float64))
    assert len(caught) == 2 and not [name for name in files if "webg" in name]
    script = """async (folder) => {
      const { load } = await import(folder + "model.js");
      return [(await load()).backend, await load({ backend: "webgl" }).catch(String)];
    }"""
    backend, error = page.call(script, page.serve(files))
    assert backend == "wasm" and re.match("DeviceError: .*webgl: it cannot run node 'precise'.*float64", error)


@every_backend
def test_weights_are_shipped_once_whatever_their_layouts(page, backend):
    table = weights(70, 37)

    def tied(i):
        x = build.matmul(build.gather(table, [i]), build.transpose(table, (1, 0)))
        return build.matmul(x, build.slice_axis(table, 1, 36, 18, -2))

    graph, inputs = graph_of(tied, (5,), dtype=np.int64), [noise((5,), np.int64)]
    files = web.bundle(graph, "model", "the model")
    assert [len(data) for name, data in files.items() if name.endswith(".bin")] == [70 * 37 * 4]
    (outputs,) = run(page, files, backend, [tensors({"x0": inputs[0]})])
    assert_close(outputs["output0"], evaluate(graph, inputs)[0])


@every_backend
def test_types_that_javascript_lacks_cross_widened(page, backend):
    def casts(x):
        return build.mul(x, x), *(build.cast(x, dtypes.from_name(name)) for name in ("bfloat16", "int4", "bool"))

    graph, inputs = graph_of(casts, (7,), dtype=np.float16), [noise((7,), np.float16) * 3]
    for got, wanted in zip(*results(page, graph, backend, [inputs]), evaluate(graph, inputs), strict=True):
        assert got.tobytes() == wanted.tobytes()


@every_backend
def test_sorting_and_suppression_run_between_kernels(page, backend):
    model = model_of("""g (float[2, n, 4] boxes, float[2, 3, n] raw)
        => (int64[k, 3] kept, float[2, 3, 4] top, int64[2, 3, 4] at)
        <int64[1] max_boxes = {5}, float[1] overlap = {0.2}, float[1] min_score = {0.1}, int64[1] four = {4}> {
        scores = Relu(raw)
        kept = NonMaxSuppression(boxes, scores, max_boxes, overlap, min_score)
        top, at = TopK<largest = 0>(scores, four) }""")
    feed = {"boxes": noise((2, 30, 4)), "raw": noise((2, 3, 30))}
    (outputs,) = run(page, files_of(chervil.read(model), backend), backend, [tensors(feed)])
    for name, wanted in chervil.compile(model).run(feed).items():
        np.testing.assert_array_equal(outputs[name], wanted, strict=True)


def test_moves_between_two_host_functions_stay_on_webgl(page):
    model = model_of("""g (float[1, 9, 4] boxes, float[1, 1, 9] raw) => (int64[k, 3] kept)
        <int64[1] six = {6}, float[1] overlap = {0.2}> {
        scores, at = TopK(raw, six)
        flat = Reshape(at, six)
        best = Gather<axis = 1>(boxes, flat)
        kept = NonMaxSuppression(best, scores, six, overlap) }""")
    feed = {"boxes": noise((1, 9, 4)), "raw": noise((1, 1, 9))}
    (outputs,) = run(page, files_of(chervil.read(model), "webgl"), "webgl", [tensors(feed)])
    np.testing.assert_array_equal(outputs["kept"], ReferenceEvaluator(model).run(None, feed)[0], strict=True)


def test_a_loop_with_many_choices_compiles_on_webgl(page):
    """With a branch for each choice, SwiftShader would never finish."""
    model = model_of("g (float[1, 1, 3, 2] x, float[1, 2, 4, 2] at) => (float[1, 1, 2, 4] y) { y = GridSample(x, at) }")
    feed = {"x": noise((1, 1, 3, 2)), "at": noise((1, 2, 4, 2))}
    (outputs,) = run(page, files_of(chervil.read(model), "webgl"), "webgl", [tensors(feed)])
    assert_close(outputs["y"], chervil.compile(model).run(feed)["y"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_the_multiply_add_is_relaxed(dtype):
    """The other relaxed instructions give other results on other machines, as for NaN."""

    def choices(x, y):
        single = build.cast(x, np.float32)
        mixed = build.add(build.cast(build.minimum(single, 2.0), dtype), build.maximum(x, 1.0))
        return build.where(build.less(x, y), x, y), mixed, build.cast(build.elementwise("erf", single), np.int32)

    target = wasm.wasm_target(relaxed=True)
    kernels = lower(graph_of(choices, (64,), (64,), dtype=dtype), target).kernels
    assert set(re.findall(r"\.relaxed_\w+", llvm.assembly(wasm.render(kernels, target), target))) == {".relaxed_madd"}


def test_names_stay_text(page):
    names = ['"</script><img src=x onerror=alert(1)>`${x}` */ \\\u2028', "__proto__", "constructor"]
    tensor = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [names[0]]) for name in names]
    nodes = [helper.make_node(op, names[:1], [name], names[0]) for op, name in zip(("Neg", "Abs"), names[1:])]
    model = helper.make_model(helper.make_graph(nodes, names[0], tensor[:1], tensor[1:]))
    files = web.export(ExportModel(model))
    (outputs,) = run(page, files, "wasm", [tensors({names[0]: np.float32([-2, 3])})])
    assert {name: x.tolist() for name, x in outputs.items()} == {"__proto__": [2, -3], "constructor": [2, 3]}
    assert not [name for name in ("model.js", "model.d.ts", "index.html") if b"<img src=x" in files[name]]
    script = """async (folder) => {
      const frame = Object.assign(document.createElement("iframe"), { src: folder + "index.html" });
      document.body.append(frame);
      while (!frame.contentDocument.querySelector("article, .error")) await new Promise((go) => setTimeout(go, 20));
      const found = [frame.contentDocument.body.textContent, frame.contentDocument.images.length];
      frame.remove();
      return found;
    }"""
    text, images = page.call(script, page.serve(files))
    assert all(name in text for name in names) and images == 1  # the page's own
