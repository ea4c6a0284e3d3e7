"""Times the WebAssembly back end beside onnxruntime-web, alternately on one thread of one page, and sizes their code.

npm install --prefix baseline onnxruntime-web
python -m benchmarks.web baseline/node_modules/onnxruntime-web
"""

import argparse
import gzip
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import cases
from benchmarks.browser import open_page
from chervil.deploy import web
from chervil.deploy.export_model import ExportModel

PEER_FILES = ("ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm")
CASES = {"mobilenetv2": ("b1",), "minilm": ("b1s16", "b1s128")}

RACE = """async (peerFolder, folder, feed, rounds) => {
  const ort = await import(peerFolder + "ort.wasm.min.mjs");
  Object.assign(ort.env.wasm, { numThreads: 1, wasmPaths: peerFolder });
  const session = await ort.InferenceSession.create(folder + "model.onnx", { executionProviders: ["wasm"] });
  const tensors = Object.fromEntries(Object.entries(feed).map(([name, x]) => [name, new ort.Tensor(x.data, x.shape)]));
  const { load } = await import(folder + "model.js");
  const models = [await load({ backend: "wasm" }), await load({ backend: "wasm", relaxedSimd: false })];
  const runs = [() => session.run(tensors), ...models.map((model) => () => model.run(feed))];
  const [times, answers] = [runs.map(() => []), []];
  for (let round = 0; round < rounds; round++) {
    for (const [number, run] of runs.entries()) {
      const start = performance.now();
      answers[number] = Object.values(await run())[0].data;
      times[number].push(performance.now() - start);
    }
  }
  await Promise.all([session.release(), ...models.map((model) => model.dispose())]);
  return { times, answers, device: models[0].device };
}"""


def gzipped_code(files):
    """The bytes of everything but the weights, with each file compressed by itself as a server would."""
    return sum(len(gzip.compress(data)) for name, data in files.items() if not name.endswith(".bin"))


def race(page, peer, files, case, rounds):
    folder = page.serve({**files, "model.onnx": case.model.read_bytes()})
    feed = {name: {"data": x, "shape": x.shape} for name, x in case.feed.items()}
    result = page.call(RACE, peer, folder, feed, rounds)
    (expected, *answers), times = result["answers"], np.array(result["times"])[:, rounds // 4 :]  # once warm
    error = max(np.abs(x - expected).max() for x in answers) / np.abs(expected).max()
    print(f"{case}: differs from the peer by {error:.1e}")
    for label, own in zip(("onnxruntime-web", result["device"], "plain SIMD"), times):
        ratios = f"{times[0].min() / own.min():.2f} by the best, {np.median(times[0] / own):.2f} by the median"
        print(f"  {label:16} best {own.min():6.1f} ms, median {np.median(own):6.1f} ms; speed {ratios}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path, help="the folder of the npm package onnxruntime-web")
    parser.add_argument("models", nargs="*", default=list(CASES), help=f"some of {', '.join(CASES)}")
    parser.add_argument("--folder", type=Path, help="where the models are kept; default: a temporary one")
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    peer_files = {name: (options.peer / "dist" / name).read_bytes() for name in PEER_FILES}
    version = json.loads((options.peer / "package.json").read_text())["version"]
    print(f"onnxruntime-web {version}: {gzipped_code(peer_files):,} bytes of code, gzipped")
    with tempfile.TemporaryDirectory() as temporary, open_page() as page:
        folder, peer = options.folder or Path(temporary), page.serve(peer_files)
        for name in options.models:
            if not (folder / name).exists():
                cases.make(folder, name)
            files = web.export(ExportModel(folder / name / "model.onnx"))
            print(f"{name}: {gzipped_code(files):,} bytes of code for all back ends, gzipped")
            for case in cases.read(folder, name):
                if case.name in CASES[name]:
                    race(page, peer, files, case, options.rounds)


if __name__ == "__main__":
    main()
