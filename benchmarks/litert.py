"""TFLite files in Chervil and in LiteRT, timed alternately. Without files, Keras's MobileNetV2 in float32.

python -m benchmarks.litert [FILE.tflite ...] [--threads 1,2] [--seconds 3]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import chervil
from benchmarks import keras_models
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--threads", default="1,2")
    parser.add_argument("--seconds", type=float, default=3, help="for each runtime")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not arguments.files:
            keras_models.export(keras_models.application("MobileNetV2"), Path(scratch), ["model.tflite"])
            arguments.files = [Path(scratch, "model.tflite").rename(Path(scratch, "mobilenet_v2.tflite"))]
        print("| Model | Threads | Chervil, ms | LiteRT, ms | Speed-up | Of the best runs | Difference |")
        print("|---" * 7 + "|")
        for path in arguments.files:
            for threads in map(int, arguments.threads.split(",")):
                (ours, theirs), error = race(path, threads, arguments.seconds)
                a, b = 1000 * np.median(ours), 1000 * np.median(theirs)
                ratios = f"{b / a:.2f} | {min(theirs) / min(ours):.2f}"
                print(f"| {path.stem} | {threads} | {a:.3g} | {b:.3g} | {ratios} | {error:.1e} |")


if __name__ == "__main__":
    main()
