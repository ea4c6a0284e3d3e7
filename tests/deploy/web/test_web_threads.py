"""WebAssembly's threads."""

import re
import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from deploy.web.exported import files_of, tensors
from kernel_harness import assert_close, graph_of, weights

from benchmarks.browser import PageError, open_page
from chervil.deploy.folder import write_folder
from chervil.ir import build, composites
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate

RUN = """async (folder, threads, feeds) => {
  const [made, Real] = [new Set(), Worker];
  globalThis.Worker = class extends Real {
    constructor(...operands) { made.add(super(...operands)); }
    terminate() { made.delete(this); super.terminate(); }
  };
  try {
    const model = await (await import(folder + "model.js")).load({ backend: "wasm", threads: threads ?? undefined });
    const answers = await Promise.all(feeds.map((feed) => model.run(feed).then((x) => x.output0.data, String)));
    const workers = made.size;
    await model.dispose();
    return { threads: model.threads, cores: navigator.hardwareConcurrency, workers: [workers, made.size], answers };
  } finally {
    globalThis.Worker = Real;
  }
}"""
IN_WORKER = """(folder, ...operands) => new Promise((answer, fail) => {
  const worker = new Worker(folder + "worker.js", { type: "module" });
  [worker.onmessage, worker.onerror] = [({ data }) => answer(data), ({ message }) => fail(message)];
  worker.postMessage([folder, ...operands]);
})"""


def layers(ids):
    x = build.matmul(build.gather(weights(50, 96), [ids]), weights(96, 200))
    return build.matmul(build.apply(composites.Softmax(1), x), weights(200, 5))


GRAPH = graph_of(layers, (Symbol("n"),), dtype=np.int64)
IDS = [np.arange(count) * 7 % 50 for count in (1, 300, 9000, 37)]  # the memory grows while the threads run
FEEDS = [tensors({"x0": x}) for x in (np.append(IDS[1], 50), *IDS)]


@pytest.fixture(scope="module")
def files():
    return files_of(GRAPH, "wasm") | {"worker.js": f"onmessage = (x) => ({RUN})(...x.data).then(postMessage)".encode()}


@pytest.fixture(scope="module")
def isolated(tool):
    with open_page(tool("chromium"), isolated=True) as page:
        yield page


@pytest.mark.parametrize("script", [RUN, IN_WORKER], ids=["page", "worker"])
def test_threads_change_no_bit(isolated, files, script):
    one, three, default = (isolated.call(script, isolated.serve(files), n, FEEDS, timeout=60) for n in (1, 3, None))
    assert [x["threads"] for x in (one, three, default)] == [1, 3, default["cores"]]
    assert (one["workers"], three["workers"]) == ([0, 0], [2, 0])
    assert re.match("InputError: .*index 50 is out of range", three["answers"][0])
    for ids, expected, got in zip(IDS, one["answers"][1:], three["answers"][1:], strict=True):
        assert got.tobytes() == expected.tobytes()
        assert_close(got.reshape(-1, 5), evaluate(GRAPH, [ids])[0])


def test_workers_that_do_not_start_fail_only_a_request_for_them(isolated, files):
    folder = isolated.serve(files | {"chervil-worker.js": None})
    assert isolated.call(RUN, folder, None, [])["threads"] == 1
    with pytest.raises(PageError, match=r"DeviceError: .*chervil-worker\.js"):
        isolated.call(RUN, folder, 2, [])


def test_a_page_that_is_not_isolated_has_one_thread(page, files):
    assert page.call(RUN, page.serve(files), None, [])["threads"] == 1
    for threads, problem in ((2, "Cross-Origin-Embedder-Policy"), (0, "whole number")):
        with pytest.raises(PageError, match=f"InputError: .*{problem}"):
            page.call(RUN, page.serve(files), threads, [])


def test_the_folders_server_isolates(files, tmp_path):
    write_folder(tmp_path, files)
    command = [sys.executable, tmp_path / "chervil-serve.py", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            with build_opener(ProxyHandler({})).open(server.stdout.readline().split()[-1] + "model.js") as response:
                assert response.read() == files["model.js"]
                policies = [response.headers[f"Cross-Origin-{x}-Policy"] for x in ("Opener", "Embedder")]
        finally:
            server.terminate()
    assert policies == ["same-origin", "require-corp"]
