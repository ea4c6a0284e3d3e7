"""Chervil's benchmarks. These three make docs/reference/performance.md and its chart:

  python -m benchmarks.models FOLDER            makes the models
  python -m benchmarks.suite FOLDER [--record]  measures the tables, and records them in benchmarks/results.json
  python -m benchmarks.publish                  rewrites the page and the chart from that file

This command takes one measure of ONNX models, and prints a Markdown table. The other benchmarks are
python -m benchmarks.NAME, each with its own --help:

  language       language models, beside llama.cpp and onnxruntime-genai
  pytorch_speed  torch.compile on the CPU, beside eager PyTorch and Inductor
  compiled       a GPU, beside torch.compile with CUDA graphs
  litert         TFLite files and SavedModels, beside LiteRT and TensorFlow
  jax_speed      JAX programs, beside XLA
  web            WebAssembly, beside onnxruntime-web
  operators      single operators, beside ONNX Runtime
  openvx         the accuracy of an OpenVX driver
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import chervil
from benchmarks import cases, gpu, results
from benchmarks.measures import MEASURES, export
from benchmarks.precisions import precisions
from benchmarks.tables import numbers, print_table
from chervil.cli import baselines
from chervil.devices.cpu import Cpu


@dataclass
class Settings:
    folder: Path | None
    models: list[str]
    threads: list[int]
    peers: list[str]
    seconds: float
    requests: int
    past: int
    nodes: list[int]
    case_names: list[str] | None
    devices: list[str] | None
    tune: bool
    scratch: Path

    def cases(self, name):
        found = self._all_cases(name)
        chosen = [case for case in found if not self.case_names or case.name in self.case_names]
        if not chosen:
            raise SystemExit(f"{name} has no such case; it has {', '.join(case.name for case in found) or 'none'}")
        return chosen

    def _all_cases(self, name):
        """A model that the user's folder lacks is made in the scratch folder."""
        if self.folder and (self.folder / name).is_dir():
            return cases.read(self.folder, name)
        if name not in cases.RECIPES:
            raise SystemExit(f"there is no model {name!r}; the benchmarks can make {', '.join(cases.RECIPES)}")
        if not (self.scratch / name).exists():
            cases.make(self.scratch, name)
        return cases.read(self.scratch, name)

    def names(self, *usual):
        """The models that were named, or else those in the folder, or else the usual ones."""
        present = sorted(path.parent.name for path in self.folder.glob("*/model.onnx")) if self.folder else []
        return self.models or present or usual

    def each(self, *usual, only=False, first_case=False):
        for name in usual if only else self.names(*usual):
            for case in self.cases(name)[: 1 if first_case else None]:
                yield from ((case, threads) for threads in self.threads)


def words(text):
    return text.split(",")


def _origin(measure, rows, options):
    """The baselines' versions, and the machine unless it is the CPU."""
    if measure is gpu.gpu:
        return gpu.origin(rows, options["devices"])
    return {} if measure in (precisions, export) else results.versions(*options["peers"]), ""


def main(arguments=None):
    measures = {measure.__name__: measure for measure in (*MEASURES, precisions, export, gpu.gpu)}
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name:10} {measure.__doc__}" for name, measure in measures.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "measure", choices=[*measures, "all"], metavar="MEASURE", help="see below, or all: up to scaling"
    )
    parser.add_argument("models", nargs="*", help=f"of {', '.join(cases.RECIPES)}, or in the folder")
    parser.add_argument("--folder", type=Path, help="your own models: NAME/model.onnx beside NAME/CASE.npz")
    parser.add_argument("--threads", type=numbers, default=[1, 2], help="as 1,2")
    parser.add_argument("--case", dest="case_names", metavar="CASES", type=words, help="only these, as b1,b1s128")
    choices = f"of {','.join(baselines.BASELINES)}, or for gpu, of {','.join(gpu.BASELINES)}"
    parser.add_argument("--against", dest="peers", type=words, help=choices)
    parser.add_argument("--device", dest="devices", type=words, help="for gpu, as webgpu,opencl; by default, all")
    parser.add_argument("--tune", action="store_true", help="for gpu: compile with tune=True")
    parser.add_argument("--seconds", type=float, default=2, help="of timing, for each runtime and case")
    parser.add_argument("--requests", type=int, default=200, help="for ragged")
    parser.add_argument("--past", type=int, default=2048, help="tokens, for decoding")
    parser.add_argument("--nodes", type=numbers, default=[10, 5000, 50000], help="for scaling")
    results.add_option(parser, "MEASURE")
    options = vars(parser.parse_intermixed_args(arguments))
    chosen, table = options.pop("measure"), options.pop("record")
    if chosen == "all" and table not in (None, "MEASURE"):
        parser.error("all records each measure under its own name")
    if options["folder"] and not any(options["folder"].glob("*/model.onnx")):
        parser.error(f"{options['folder']} holds no NAME/model.onnx")
    if chosen != "gpu" and (options["devices"] or options["tune"]):
        parser.error("--device and --tune are for the measure gpu")
    options["peers"] = options["peers"] or list(gpu.BASELINES if chosen == "gpu" else baselines.BASELINES)
    baselines.require("onnxruntime")
    for peer in options["peers"]:
        baselines.require(peer, gpu.BASELINES if chosen == "gpu" else baselines.BASELINES)
    print(f"Chervil {chervil.__version__} on {Cpu().target.description}")
    with tempfile.TemporaryDirectory() as scratch:
        for measure in MEASURES if chosen == "all" else [measures[chosen]]:
            print(f"\n{measure.__doc__}\n")
            rows = print_table(measure(Settings(**options, scratch=Path(scratch))))
            if table:
                origin = _origin(measure, rows, options)
                results.record(measure.__name__ if table == "MEASURE" else table, rows, *origin)
    if chosen == "gpu" and any(map(gpu.is_our_failure, rows)):
        sys.exit("error: Chervil failed, or gave a wrong answer")


if __name__ == "__main__":
    try:
        main()
    except chervil.ChervilError as error:
        sys.exit(f"error: {error}")
