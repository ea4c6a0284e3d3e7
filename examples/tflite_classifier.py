"""Classify an image with a quantised TFLite model. Its convolutions run in integers, and give LiteRT's results."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import chervil

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "model", help="a .tflite file with a uint8 or int8 input, such as mobilenet_v2_1.0_224_quant.tflite"
)
parser.add_argument("image")
parser.add_argument("--labels", type=Path, help="a text file with a line for each class")
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()

engine = chervil.compile(arguments.model, device=arguments.device)
(pixels,) = engine.inputs
if pixels.dtype not in (np.uint8, np.int8):
    parser.error(f"the model takes {pixels.dtype}; tensorflow_mobilenet_v2.py runs float models")

# A quantised model's inputs and outputs are quantised values, as in LiteRT. Pixels span the type's range.
_, height, width, _ = pixels.shape
image = ImageOps.fit(ImageOps.exif_transpose(Image.open(arguments.image)).convert("RGB"), (width, height))
quantized = np.asarray(image, np.int16)[None] + np.iinfo(pixels.dtype).min
((scores,),) = engine.run({pixels.name: quantized.astype(pixels.dtype)}).values()

labels = arguments.labels.read_text("utf-8-sig").splitlines() if arguments.labels else None
for number in np.argsort(-scores.astype(float), kind="stable")[:3]:
    print(f"{scores[number]:4}  {labels[number - len(scores)] if labels else f'class {number}'}")
