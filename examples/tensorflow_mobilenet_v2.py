"""Classify an image with TensorFlow's MobileNetV2, on the CPU, WebGPU and OpenCL.

Without --model, Keras fetches its trained weights and exports a SavedModel, once. Only that step needs TensorFlow.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from platformdirs import user_cache_path

import chervil

LABELS = "https://storage.googleapis.com/download.tensorflow.org/data/ImageNetLabels.txt"


def fetch_into(folder):
    import keras

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # so that a failed download leaves nothing
        keras.applications.MobileNetV2(weights="imagenet").export(made := Path(scratch, "model"), verbose=False)
        shutil.copy(keras.utils.get_file(origin=LABELS), made / "labels.txt")
        made.rename(folder)


def pixels_of(path, size):
    image = ImageOps.fit(ImageOps.exif_transpose(Image.open(path)).convert("RGB"), (size, size))
    return np.asarray(image, np.float32)[None] / 127.5 - 1


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image")
parser.add_argument("--model", help="a SavedModel, a frozen graph or a float TFLite file, for pixels from -1 to 1")
parser.add_argument("--labels", type=Path, help="a text file with a line for each class")
parser.add_argument("--device", action="append", help="may be repeated; default: cpu, webgpu and opencl, where present")
arguments = parser.parse_args()

if not arguments.model:
    arguments.model = user_cache_path("chervil-examples") / "mobilenet_v2"
    arguments.labels = arguments.labels or arguments.model / "labels.txt"
    if not arguments.model.exists():
        fetch_into(arguments.model)

for device in arguments.device or ("cpu", "webgpu", "opencl"):
    try:
        engine = chervil.compile(arguments.model, device=device, strict=True)
    except chervil.DeviceError as error:
        if arguments.device:
            raise
        print(f"{device}: left out ({error})")
        continue
    (pixels,) = engine.inputs
    feed = {pixels.name: pixels_of(arguments.image, pixels.shape[1] or 224)}
    engine.run(feed)  # a driver finishes compiling in the first run
    start = time.perf_counter()
    ((scores,),) = engine.run(feed).values()
    print(f"{device}: {1000 * (time.perf_counter() - start):.1f} ms")

    # Some models have a class for the background in front, and so do some lists.
    labels = arguments.labels.read_text("utf-8-sig").splitlines()[-len(scores) :] if arguments.labels else []
    labels = [f"class {number}" for number in range(len(scores) - len(labels))] + labels
    for number in np.argsort(-scores)[:3]:
        print(f"  {scores[number]:6.3f}  {labels[number]}")
