"""The models and inputs that the benchmarks run, kept as NAME/model.onnx beside NAME/CASE.npz."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from benchmarks import networks


@dataclass(frozen=True)
class Case:
    model: Path
    name: str
    feed: dict[str, np.ndarray]

    def __str__(self):
        return f"{self.model.parent.name}, {self.name}"


def images(batch):
    return {"pixel_values": np.random.default_rng(batch).standard_normal((batch, *networks.IMAGES[1:]), np.float32)}


def sentences(batch, length, seed=0):
    """Tokens for MiniLM. Every row but the first is padded after a random length."""
    random = np.random.default_rng(seed)
    lengths = np.append(length, random.integers(1, length, batch - 1, endpoint=True))
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    tokens = random.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def next_token(past):
    random = np.random.default_rng(past)
    names = [f"past_key_values.{layer}.{part}" for layer in range(4) for part in ("key", "value")]
    cache = {name: random.standard_normal((1, 4, past, 64), np.float32) for name in names}
    return {"input_ids": np.array([[7]], np.int64), **cache}


def download_minilm():
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def _image_cases(*batches):
    return lambda: {f"b{batch}": images(batch) for batch in batches}


def _sentence_cases():
    return {f"b{batch}s{length}": sentences(batch, length) for batch, length in ((1, 16), (1, 128), (8, 128))}


# How to get each model, and its cases.
RECIPES = {
    "resnet50": (networks.resnet50, _image_cases(1, 8)),
    "mobilenetv2": (networks.mobilenetv2, _image_cases(1, 8)),
    "vit": (networks.vit, _image_cases(1)),
    "minilm": (download_minilm, _sentence_cases),
    "decoder": (networks.decoder, lambda: {"past128": next_token(128)}),
    "matmul": (networks.matmul, lambda: {"2048": {"x": np.random.default_rng(1).random((2048, 2048), np.float32)}}),
}


def make(folder, name):
    get_model, get_feeds = RECIPES[name]
    (folder / name).mkdir()
    model = get_model()
    (shutil.copyfile if isinstance(model, Path) else onnx.save)(model, folder / name / "model.onnx")
    for case, feed in get_feeds().items():
        np.savez(folder / name / f"{case}.npz", **feed)


def read(folder, name):
    files = sorted((folder / name).glob("*.npz"))
    return [Case(folder / name / "model.onnx", file.stem, dict(np.load(file))) for file in files]
