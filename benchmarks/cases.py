"""The models and inputs that the benchmarks run, kept as NAME/model.onnx beside NAME/CASE.npz."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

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


def generation(example, pasts, length, steps):
    """Feeds for single tokens. The first has a random KV cache. The other inputs are those that `example` has."""
    random, feeds = np.random.default_rng(0), []
    for position in range(length, length + steps):
        feed = {
            "input_ids": random.integers(0, 1000, (1, 1)),
            "attention_mask": np.ones((1, position + 1), np.int64),
            "position_ids": np.array([[position]]),
        }
        feeds.append({name: array for name, array in feed.items() if name in example})
    for name in pasts:
        _, heads, _, depth = example[name].shape
        feeds[0][name] = random.standard_normal((1, heads, length, depth), np.float32)
    return feeds


def phonemes(count):
    """For a Piper voice. The first and last scales are those of its noise, so the speech is the same each time."""
    spoken = np.random.default_rng(count).integers(3, 100, (1, count))
    return {"input": spoken, "input_lengths": np.array([count]), "scales": np.array([0, 1, 0], np.float32)}


download_minilm = partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
download_minilm_int8 = partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
download_piper = partial(hf_hub_download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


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
    "minilm_int8": (download_minilm_int8, _sentence_cases),
    "piper": (download_piper, lambda: {"p64": phonemes(64)}),
    "decoder": (networks.decoder, lambda: {"past128": next_token(128)}),
    "matmul": (networks.matmul, lambda: {"2048": {"x": np.random.default_rng(1).random((2048, 2048), np.float32)}}),
}

# These models amplify rounding errors, so the baselines differ more from each other too.
_TOLERANCES = {"minilm_int8": 5e-2, "lstm_int8": 5e-2, "minilm_fp16": 1e-2, "piper": 2e-3}
_TOLERANCES |= {"resnet50_int8": 1e-1, "mobilenetv2_int8": 1e-1}


def tolerance(name):
    return _TOLERANCES.get(name, 1e-4)


def make(folder, name):
    get_model, get_feeds = RECIPES[name]
    (folder / name).mkdir()
    save(folder / name, get_model(), get_feeds())


def save(folder, model, feeds):
    """The model is a ModelProto, or the path of a file."""
    (shutil.copyfile if isinstance(model, str) else onnx.save)(model, folder / "model.onnx")
    save_feeds(folder, feeds)


def save_feeds(folder, feeds):
    for case, feed in feeds.items():
        np.savez(folder / f"{case}.npz", **feed)


def read(folder, name):
    files = sorted((folder / name).glob("*.npz"))
    return [Case(folder / name / "model.onnx", file.stem, dict(np.load(file))) for file in files]
