"""The examples for NNEF, PyTorch and text generation, each run as its one command."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from formats.nnef_support import in_khronos
from huggingface_hub import hf_hub_download
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]


def output_of(name, *arguments):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def needs(lacking):
    def check(repository, *packages):
        for package in packages:
            if not find_spec(package):
                lacking(f"{package} is not installed")
        try:
            hf_hub_download(repository, "config.json")
        except Exception as error:
            lacking(f"{repository} cannot be downloaded: {error}")

    return check


@pytest.fixture
def square(tmp_path):
    pixels = np.zeros((480, 640, 3), np.uint8)
    pixels[100:300, 200:400] = 60, 20, 0
    Image.fromarray(pixels).save(tmp_path / "square.png")
    return tmp_path / "square.png"


def test_nnef_edges(square, tmp_path):
    output_of("nnef_edges", square, tmp_path / "edges.png")
    edges, pixels = np.asarray(Image.open(tmp_path / "edges.png")), np.asarray(Image.open(square)) / 255
    (expected,) = in_khronos(ROOT / "examples/edges.nnef", [pixels.transpose(2, 0, 1)[None]], ["slope"])
    np.testing.assert_allclose(edges, expected[0, 0] * 255, atol=0.51)
    assert edges[100, 300] > 50 > edges[200, 300]


def test_pytorch_resnet(needs, square):
    needs("timm/resnet18.a1_in1k", "torch", "safetensors")
    parrot = ROOT.parent / "shared/data/tflite/parrot.jpg"
    best, *_, difference = output_of("pytorch_resnet", parrot if parrot.exists() else square).splitlines()[-4:]
    assert float(difference.removeprefix("Largest difference from PyTorch's logits:")) < 1e-3
    assert "macaw" in best or not parrot.exists()


def test_text_generation(needs):
    needs("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizers", "jinja2")
    # What `transformers` writes too, without sampling.
    expected = "The capital of France is Paris. Paris is the largest city in France and the capital"
    answer = "This place is about the city of Paris, France. Paris"
    assert output_of("text_generation", "--tokens", "12").splitlines() == [expected, answer]
