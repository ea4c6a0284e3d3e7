"""Times the WebAssembly back end beside onnxruntime-web, in turns on one page, and sizes their code.

npm install --prefix baseline onnxruntime-web
python -m benchmarks.web baseline/node_modules/onnxruntime-web
"""

import argparse
import gzip
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import cases, results
from benchmarks.browser import open_page
from benchmarks.tables import numbers, print_table
from chervil.deploy import web
from chervil.deploy.export_model import ExportModel

PEER_FILES = ("ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm")
CASES = {"mobilenetv2": ("b1",), "minilm": ("b1s16", "b1s128")}

RACE = """async (peerFolder, folder, feed, rounds, threads) => {
  const ort = await import(peerFolder + "ort.wasm.min.mjs");
  Object.assign(ort.env.wasm, { numThreads: threads, wasmPaths: peerFolder });
  const session = await ort.InferenceSession.create(folder + "model.onnx", { executionProviders: ["wasm"] });
  const tensors = Object.fromEntries(Object.entries(feed).map(([name, x]) => [name, new ort.Tensor(x.data, x.shape)]));
  const { load } = await import(folder + "model.js");
  const options = { backend: "wasm", threads };
  const models = [await load(options), await load({ ...options, relaxedSimd: false })];
  const counts = [ort.env.wasm.numThreads, ...models.map((model) => model.threads)];
  if (counts.some((count) => count !== threads)) throw new Error(`asked for ${threads} threads, and got ${counts}`);
  const runs = [() => session.run(tensors), ...models.map((model) => () => model.run(feed))];
  const [times, answers] = [runs.map(() => []), []];
  while (times[0].length < rounds) {
    for (const [number, run] of runs.entries()) {
      await new Promise((resume) => setTimeout(resume, 100)); // until the last one's threads have stopped spinning
      answers[number] = Object.values(await run())[0].data; // wakes the threads and fills the caches
      for (let turn = 0; turn < 5; turn++) {
        const start = performance.now();
        await run();
        times[number].push(performance.now() - start);
      }
    }
  }
  await Promise.all([session.release(), ...models.map((model) => model.dispose())]);
  return { times, answers };
}"""


def gzipped_code(files):
    """The bytes of everything but the weights, with each file compressed by itself as a server would."""
    return sum(len(gzip.compress(data)) for name, data in files.items() if not name.endswith(".bin"))


def race(page, peer_files, files, case, threads, rounds):
    folder = page.serve({**files, "model.onnx": case.model.read_bytes()})
    feed = {name: {"data": x, "shape": x.shape} for name, x in case.feed.items()}
    result = page.call(RACE, page.serve(peer_files), folder, feed, rounds, threads)
    (expected, *answers), times = result["answers"], np.array(result["times"])[:, rounds // 4 :]  # once warm
    error = max(np.abs(x - expected).max() for x in answers) / np.abs(expected).max()
    seconds = dict(zip(("onnxruntime-web", "chervil", "chervil plain SIMD"), np.median(times, 1) / 1e3))
    sizes = {"chervil": gzipped_code(files), "onnxruntime-web": gzipped_code(peer_files)}
    cells = {"Model, case": case, "Threads": threads} | {f"{x}, ms": f"{1e3 * seconds[x]:.1f}" for x in seconds}
    cells |= {"Speed-up": f"{seconds['onnxruntime-web'] / seconds['chervil']:.2f}", "Difference": f"{error:.0e}"}
    cells["Gzipped code, kB"] = " / ".join(f"{size / 1e3:,.0f}" for size in sizes.values())
    more = {"code_bytes": sizes, **results.agreement(error, 1e-4)}
    return results.Row(cells, results.timing(case.model.parent.name, case.name, threads, seconds, **more))


def rows(options, folder):
    peer_files = {name: (options.peer / "dist" / name).read_bytes() for name in PEER_FILES}
    for name in options.models:
        if not (folder / name).exists():
            cases.make(folder, name)
        files = web.export(ExportModel(folder / name / "model.onnx"))
        chosen = [case for case in cases.read(folder, name) if case.name in CASES[name]]
        for threads in options.threads:
            with open_page(isolated=True) as page:  # the peer's number of threads is fixed for a page
                yield from (race(page, peer_files, files, case, threads, options.rounds) for case in chosen)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path, help="the folder of the npm package onnxruntime-web")
    parser.add_argument("models", nargs="*", default=list(CASES), help=f"some of {', '.join(CASES)}")
    parser.add_argument("--folder", type=Path, help="where the models are kept; default: a temporary one")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--threads", type=numbers, default=[1], help="as 1,2")
    results.add_option(parser, "web")
    options = parser.parse_intermixed_args()
    peers = {"onnxruntime-web": json.loads((options.peer / "package.json").read_text())["version"]}
    peers["chromium"] = subprocess.run(["chromium", "--version"], capture_output=True, text=True).stdout.split()[1]
    print(", ".join(map(" ".join, peers.items())), end="\n\n")
    with tempfile.TemporaryDirectory() as temporary:
        results.record(options.record, print_table(rows(options, options.folder or Path(temporary))), peers)


if __name__ == "__main__":
    main()
