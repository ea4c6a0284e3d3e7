"""TFLite files beside LiteRT, and SavedModels beside TensorFlow. Without files, Keras's MobileNetV2 in float32.

python -m benchmarks.litert [FILE.tflite or FOLDER]... [--threads 1,2] [--seconds 3]
"""

import argparse
import tempfile
import time
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import chervil
from benchmarks import keras_models, results
from benchmarks.tables import numbers, print_table
from chervil.cli.agreement import max_error
from chervil.cli.baselines import Runner, take_turns
from chervil.cli.subprocess_runner import time_runs, wait_until_idle

TURN_SECONDS = 0.1


def race(path, threads, seconds):
    """The times of each runtime, from an array in to an array out, and how far apart their results are."""
    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    (source,), (result, *_) = interpreter.get_input_details(), interpreter.get_output_details()
    x = np.random.default_rng(0).uniform(0, 1 if source["dtype"] == np.float32 else 99, source["shape"])
    x, engine = x.astype(source["dtype"]), chervil.compile(path, threads=threads)
    feed = {engine.inputs[0].name: x}

    def litert():
        interpreter.set_tensor(source["index"], x)
        interpreter.invoke()
        return interpreter.get_tensor(result["index"])

    runs, times = (lambda: next(iter(engine.run(feed).values())), litert), ([], [])
    ours, theirs = (run().astype(float) for run in runs)
    end = time.perf_counter() + 2 * seconds
    while time.perf_counter() < end:
        for run, own in zip(runs, times):
            run()  # wakes the threads and fills the caches
            own += time_runs(run, TURN_SECONDS)
            wait_until_idle()
    return times, np.abs(ours - theirs).max() / np.abs(theirs).max()


def race_saved_model(path, threads, seconds):
    """Each runtime has a process, since TensorFlow's number of threads can be set only once."""
    (source,) = chervil.compile(path).inputs
    shape = [size if isinstance(size, int) else 1 for size in source.shape]
    feeds = [{source.name: np.random.default_rng(0).uniform(0, 1, shape).astype(source.dtype)}]
    with (
        Runner("chervil", path, feeds, threads=threads) as ours,
        Runner("tensorflow", path / "saved_model.pb", feeds, threads=threads) as theirs,
    ):
        return [x.median for x in take_turns([ours, theirs], seconds)], max_error(ours.outputs(), theirs.outputs())


def row(path, threads, seconds):
    peer = "tensorflow" if path.is_dir() else "litert"
    times, error = (race_saved_model if path.is_dir() else race)(path, threads, seconds)
    ours, theirs = map(np.median, times)
    cells = {"Model": path.stem, "Threads": threads, "Peer": peer, "Chervil, ms": f"{1e3 * ours:.3g}"}
    cells |= {"Peer, ms": f"{1e3 * theirs:.3g}", "Speed-up": f"{theirs / ours:.2f}", "Difference": f"{error:.1e}"}
    verdict = results.agreement(error, _tolerance(path))
    measurement = results.timing(path.parent.name, path.name, threads, {"chervil": ours, peer: theirs}, **verdict)
    return results.Row(cells, measurement)


def _tolerance(path):
    """Quantised layers amplify one flipped rounding, so that LiteRT's own kernels differ this much from each other."""
    tensors = [] if path.is_dir() else Interpreter(str(path)).get_tensor_details()
    return 1e-1 if any(x["quantization_parameters"]["scales"].size for x in tensors) else 1e-4


def _models_in(path):
    return sorted([*path.glob("*.tflite"), *(x.parent for x in path.glob("*/saved_model.pb"))]) or [path]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="models with one input, or folders of them")
    parser.add_argument("--threads", type=numbers, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=3, help="for each runtime")
    results.add_option(parser, "tensorflow")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not arguments.files:
            keras_models.export(keras_models.application("MobileNetV2"), Path(scratch), ["model.tflite"])
            arguments.files = [Path(scratch, "model.tflite").rename(Path(scratch, "mobilenet_v2.tflite"))]
        paths = [model for path in arguments.files for model in _models_in(path)]
        rows = print_table(row(path, threads, arguments.seconds) for path in paths for threads in arguments.threads)
    packages = ["ai-edge-litert"]
    if any(row["Peer"] == "tensorflow" for row in rows):
        packages += packages_distributions()["tensorflow"][:1]  # it goes by several names
    results.record(arguments.record, rows, results.versions(*packages))


if __name__ == "__main__":
    main()
