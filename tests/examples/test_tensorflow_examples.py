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
from selection import exhaustive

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


def best_classes(model, x, folder, *flags):
    """Each device that the example ran on, with its best score and class."""
    picture = picture_of(np.rint((x[0].clip(-1, 1) + 1) * 127.5), folder)
    output = printed("tensorflow_mobilenet_v2", picture, "--model", model, *flags)
    return re.findall(r"(\w+): [\d.]+ ms\n +(\S+)  class (\d+)\n", output)


@pytest.mark.parametrize("device", ["cpu", exhaustive("webgpu"), exhaustive("opencl")])
def test_mobilenet_gives_tensorflows_classes(files, tmp_path, device):
    if device != "cpu":
        gpus.driver_for(device)
    (([x], [y]),) = oracle.answers(model := files / "mobilenet/saved_model")
    ((_, score, number),) = best_classes(model, x, tmp_path, "--device", device)
    assert (float(score), int(number)) == (pytest.approx(y.max(), abs=2e-3), y.argmax())


def test_the_example_runs_on_each_device_by_default(files, tmp_path):
    for kind in ("webgpu", "opencl"):
        gpus.driver_for(kind)
    ([x], _), *_ = oracle.answers(model := files / "blocks/saved_model")
    devices, scores, numbers = zip(*best_classes(model, x, tmp_path))
    assert devices == ("cpu", "webgpu", "opencl") and len(set(numbers)) == 1
    assert np.ptp(np.array(scores, float)) < 2e-3


@pytest.mark.parametrize("picture", PICTURES)
def test_the_trained_mobilenet_names_a_picture(files, shared, picture):
    data, model = shared / "data/tflite", files / "mobilenet/saved_model"
    flags = ["--model", model, "--labels", data / "imagenet_labels.txt", "--device", "cpu"]
    assert printed("tensorflow_mobilenet_v2", data / picture, *flags).splitlines()[1].endswith(PICTURES[picture])


def test_mobilenet_exports_the_weights_that_keras_has_fetched(files, shared, tmp_path):
    folders = {"KERAS_HOME": str(files / "keras"), "XDG_CACHE_HOME": str(tmp_path)}
    output = printed("tensorflow_mobilenet_v2", shared / "data/tflite/parrot.jpg", "--device", "cpu", **folders)
    assert re.findall(r"ms\n +\S+  (.*)", output) == ["macaw"]


def test_the_tflite_classifier_gives_literts_scores(files, tmp_path):
    ([x], [y]), _ = oracle.answers(model := files / "blocks/int8.tflite")
    output = printed("tflite_classifier", model, picture_of(x[0].astype(int) + 128, tmp_path))
    score, number = map(int, re.match(r" *(\S+)  class (\d+)\n", output).groups())
    assert number == y.argmax() and abs(score - int(y.max())) <= 2


def test_the_trained_tflite_model_names_a_picture(shared):
    data = shared / "data/tflite"
    output = printed("tflite_classifier", oracle.TRAINED, data / "parrot.jpg", "--labels", data / "imagenet_labels.txt")
    assert output.splitlines()[0].endswith("macaw")
