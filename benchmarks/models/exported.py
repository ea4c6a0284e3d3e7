"""PyTorch modules, as PyTorch's own exporters write them for ONNX."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import cases

Feeds = dict[str, dict[str, np.ndarray]]


def _export(
    module: Any, folder: Path, example: dict, outputs: list[str], sizes: Any, feeds: Feeds, **options: Any
) -> None:
    import torch

    operands = tuple(map(torch.from_numpy, example.values()))
    options = {"opset_version": 18, "external_data": False, "verbose": False, "dynamic_shapes": sizes} | options
    torch.onnx.export(
        module.eval(), operands, folder / "model.onnx", input_names=list(example), output_names=outputs, **options
    )
    cases.save_feeds(folder, feeds)


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def classifier(checkpoint: str, batches: tuple[int, ...], folder: Path) -> None:
    from transformers import AutoModelForImageClassification

    module = AutoModelForImageClassification.from_pretrained(checkpoint)
    _export(module, folder, cases.images(2), ["logits"], [{0: "batch"}], {f"b{n}": cases.images(n) for n in batches})


def decoder(checkpoint: str, folder: Path) -> None:
    """The KV cache goes in and comes out. The logits are those of the last token."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)

        def forward(self, *operands: torch.Tensor) -> list[torch.Tensor]:
            tokens, mask, positions, *held = operands
            cache = DynamicCache(config=self.model.config)
            for layer, pair in enumerate(zip(held[::2], held[1::2])):
                cache.update(*pair, layer)
            logits = self.model(tokens, mask, positions, cache, logits_to_keep=1).logits
            return [logits, *(getattr(layer, part) for layer in cache.layers for part in ("keys", "values"))]

    config = (module := Flat()).model.config
    parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]

    def request(count: int, after: int) -> dict[str, np.ndarray]:
        random, total = np.random.default_rng(count), after + count
        feed = {"input_ids": random.integers(1000, 30000, (1, count)), "attention_mask": np.ones((1, total), np.int64)}
        feed["position_ids"] = np.arange(total)[None, after:]
        shape = (1, config.num_key_value_heads, after, config.head_dim)
        return feed | {f"past_key_values.{part}": random.standard_normal(shape, np.float32) for part in parts}

    sizes = ({1: "new"}, {1: "total"}, {1: "new"}, *[{2: "past"}] * len(parts))
    outputs = ["logits", *(f"present.{part}" for part in parts)]
    _export(module, folder, request(3, 5), outputs, (sizes,), {"prompt64": request(64, 0), "past128": request(1, 128)})


def unet(folder: Path) -> None:
    import torch

    from benchmarks.pytorch_models import UNet

    torch.manual_seed(0)
    feeds = {"b1": {"x": _noise(1, 3, 256, 256)}}
    _export(UNet((16, 32, 64)), folder, {"x": _noise(2, 3, 256, 256)}, ["y"], [{0: "batch"}], feeds)


def conv3d(folder: Path) -> None:
    """A classifier of clips of 16 frames, in the manner of C3D."""
    import torch
    from torch import nn

    def stage(inputs: int, outputs: int, stride: tuple[int, ...] | int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride, 1), nn.BatchNorm3d(outputs), nn.ReLU())

    torch.manual_seed(0)
    layers = [stage(3, 32, (1, 2, 2)), nn.MaxPool3d((1, 2, 2)), stage(32, 64), nn.MaxPool3d(2), stage(64, 128)]
    module = nn.Sequential(*layers, stage(128, 128, 2), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(128, 101))
    feeds = {"b1": {"clip": _noise(1, 3, 16, 112, 112)}}
    _export(module, folder, {"clip": _noise(2, 3, 16, 112, 112)}, ["logits"], [{0: "batch"}], feeds)


def tagger(cell: str, folder: Path) -> None:
    """Two bidirectional layers. The older exporter writes it, since that one leaves the length dynamic."""
    import torch

    from benchmarks.pytorch_models import Tagger

    torch.manual_seed(0)
    feeds = {f"b{n}s40": {"input_ids": np.random.default_rng(n).integers(0, 99, (n, 40))} for n in (1, 16)}
    options = {"dynamo": False, "dynamic_axes": {"input_ids": {0: "batch", 1: "length"}}}
    _export(Tagger(256, getattr(torch.nn, cell)), folder, feeds["b1s40"], ["tags"], None, feeds, **options)
