"""The TensorFlow and TFLite examples, each run as its one command."""

import os
import re
import subprocess
import sys

import gpus
import numpy as np
import pytest
import tensorflow_oracle as oracle
from PIL import Image

PICTURES = {"cat.bmp": "Egyptian cat", "parrot.jpg": "macaw"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return oracle.made(tmp_path_factory, "networks")


def printed(name, *arguments, **environment):
    command = [sys.executable, oracle.ROOT / "examples" / f"{name}.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def picture_of(pixels, folder):
    Image.fromarray(pixels.astype(np.uint8)).save(folder / "picture.png")
    return folder / "picture.png"


def test_mobilenet_gives_tensorflows_classes_on_each_device(files, tmp_path):
    for kind in ("webgpu", "opencl"):
        gpus.driver_for(kind)
    (([x], [y]),) = oracle.answers(model := files / "mobilenet/saved_model")
    output = printed("tensorflow_mobilenet_v2", picture_of(np.rint((x[0] + 1) * 127.5), tmp_path), "--model", model)
    best = re.findall(r"(\w+): [\d.]+ ms\n +(\S+)  class (\d+)\n", output)
    assert [(device, int(number)) for device, _, number in best] == [
        (x, y.argmax()) for x in ("cpu", "webgpu", "opencl")
    ]
    np.testing.assert_allclose([float(score) for _, score, _ in best], y.max(), atol=2e-3)


@pytest.mark.parametrize("picture", PICTURES)
def test_the_trained_mobilenet_names_a_picture(files, shared, picture):
    data, model = shared / "data/tflite", files / "mobilenet/saved_model"
    flags = ["--model", model, "--labels", data / "imagenet_labels.txt", "--device", "cpu"]
    assert printed("tensorflow_mobilenet_v2", data / picture, *flags).splitlines()[1].endswith(PICTURES[picture])


def test_mobilenet_exports_the_weights_that_keras_has_fetched(files, shared, tmp_path):
    folders = {"KERAS_HOME": str(files / "keras"), "XDG_CACHE_HOME": str(tmp_path)}
    output = printed("tensorflow_mobilenet_v2", shared / "data/tflite/parrot.jpg", **folders)
    assert re.findall(r"ms\n +\S+  (.*)", output) == ["macaw"] * 3


def test_the_tflite_classifier_gives_literts_scores(files, tmp_path):
    ([x], [y]), _ = oracle.answers(model := files / "blocks/int8.tflite")
    output = printed("tflite_classifier", model, picture_of(x[0].astype(int) + 128, tmp_path))
    score, number = map(int, re.match(r" *(\S+)  class (\d+)\n", output).groups())
    assert number == y.argmax() and abs(score - int(y.max())) <= 2


def test_the_trained_tflite_model_names_a_picture(shared):
    data = shared / "data/tflite"
    output = printed("tflite_classifier", oracle.TRAINED, data / "parrot.jpg", "--labels", data / "imagenet_labels.txt")
    assert output.splitlines()[0].endswith("macaw")
