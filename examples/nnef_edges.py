"""Draw an image's edges with a model that is written by hand in NNEF."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import chervil

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image")
parser.add_argument("output", help="the image to write, such as edges.png")
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()

engine = chervil.compile(Path(__file__).with_name("edges.nnef"), device=arguments.device)
_, _, height, width = engine.inputs[0].shape

image = ImageOps.exif_transpose(Image.open(arguments.image)).convert("RGB")
pixels = np.asarray(image.resize((width, height)), np.float32) / 255
edges = engine.run({"image": pixels.transpose(2, 0, 1)[None]})["edges"][0, 0]

Image.fromarray(np.rint(edges * 255).astype(np.uint8)).resize(image.size).save(arguments.output)
print(f"Wrote {arguments.output}")
