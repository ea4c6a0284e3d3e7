"""Compares an image classifier on OpenVX with the CPU, by each route, and prints a Markdown table."""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

import chervil
from benchmarks import results
from benchmarks.tables import print_table
from chervil.api.engine import compiled_model
from chervil.devices.openvx.steps import pieces_of
from chervil.runtime.cache.serialize import plan_from_record

SETTINGS = ("float32", "q7.8", "calibrated")  # the last is Q7.8, calibrated on the other images


def image(path):
    """As Keras's MobileNets take it."""
    pixels = np.asarray(Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR), np.float32)
    return pixels[None] / 127.5 - 1


def rows(model, paths, logits, settings):
    cpu = chervil.compile(model, outputs=logits)
    feeds = [{cpu.inputs[0].name: image(path)} for path in paths]
    options = {"shapes": {cpu.inputs[0].name: (1, 224, 224, 3)}, "outputs": logits}
    for setting in settings:
        for path, feed in zip(paths, feeds):
            precision, others = "exact" if setting == "float32" else "q7.8", [x for x in feeds if x is not feed]
            calibration = others if setting == "calibrated" else None
            engine = chervil.compile(model, "openvx", precision=precision, calibration=calibration, **options)
            began, (got,) = time.perf_counter(), engine.run(feed).values()
            seconds, (right,) = time.perf_counter() - began, cpu.run(feed).values()
            plan, _ = plan_from_record(compiled_model(engine).default.record, compiled_model(engine).default.blobs)
            networks = [piece.network for _, piece in pieces_of(plan)]
            yield {
                "Setting": setting,
                "Image": Path(path).name,
                "OpenVX graphs": len(networks),
                "Run twice": compiled_model(engine).default.executable.session.verifications - len(networks),
                "Convolutions in them": sum(rule.endswith("convolution") for x in networks for rule in x.rules),
                "CPU fallbacks": len(plan.fallbacks),
                "Top label, and the CPU's": f"{got.argmax()}, {right.argmax()}",
                "Cosine": f"{(got * right).sum() / np.linalg.norm(got) / np.linalg.norm(right):.4f}",
                "Largest error": f"{np.abs(got - right).max():.2g} of {np.abs(right).max():.2g}",
                "Seconds": f"{seconds:.1f}",
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.openvx", description=__doc__)
    parser.add_argument("model", help="it takes [1, 224, 224, 3], from -1 to 1")
    parser.add_argument("images", nargs="+")
    parser.add_argument("--logits", metavar="TENSOR", help="the tensor before the softmax, if the model ends in one")
    parser.add_argument("--setting", action="append", choices=SETTINGS, help="by default, all")
    results.add_option(parser, "openvx")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*does not run wholly")
    found = print_table(rows(arguments.model, arguments.images, arguments.logits, arguments.setting or SETTINGS))
    results.record(arguments.record, found, {})
