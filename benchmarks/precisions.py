"""The measure `precisions`: what the opt-in precisions gain and cost."""

import statistics
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

import chervil
from benchmarks import cases
from benchmarks.results import Row, timing
from chervil.cli.subprocess_runner import time_runs, wait_until_idle

_SAMPLES, _TURNS = 8, 5
_MEAN, _SPREAD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])  # ImageNet's


def precisions(settings: Any) -> Iterator[Row]:
    """int8, bf16 and fp16 against exact float32 on the same device. fp16 needs a GPU driver."""
    gpus = (x for x in chervil.devices() if x.name in ("cuda", "opencl", "webgpu"))
    gpu = min(gpus, key=lambda x: (x.is_software, x.name == "webgpu"), default=None)  # software WebGPU is slowest
    for name in settings.models or ("resnet50", "vit", "minilm"):
        case = settings.cases(name)[0]
        calibration, feeds = _samples(case, seed=0), _samples(case, seed=1)
        for threads in settings.threads:
            open_engine = partial(chervil.compile, case.model, threads=threads)
            exact = open_engine()
            expected = _answers(exact, feeds)
            for precision in ("int8", "bf16", "fp16"):
                device = gpu.name if precision == "fp16" and gpu else "cpu"
                try:
                    data = calibration if precision == "int8" else None
                    engine = open_engine(device, precision=precision, calibration=data)
                    found = _accuracy(_answers(engine, feeds), expected)
                except chervil.UnsupportedError as error:
                    print(f"{name} in {precision}: {error}", file=sys.stderr)
                    continue
                seconds = {}
                if device == "cpu" or not gpu.is_software:
                    engines = {"chervil": engine, "chervil exact": exact if device == "cpu" else open_engine(device)}
                    seconds = _medians(engines, feeds[0], settings.seconds)
                found |= {"precision": precision, "device": device}
                cells = {"Model": name, "Threads": threads, "Precision": precision, "Device": device}
                cells["Speed-up"] = f"{seconds['chervil exact'] / seconds['chervil']:.2f}" if seconds else "-"
                cells |= {"Difference": f"{found['difference']:.1e}", "Cosine": f"{found['cosine']:.6f}"}
                cells["Same top label"] = f"{found['same_label']} of {_SAMPLES}" if "same_label" in found else "-"
                yield Row(cells, timing(name, case.name, threads, seconds, **found))


def _samples(case: cases.Case, seed: int) -> list[dict[str, np.ndarray]]:
    """Crops of scikit-learn's two photographs, or rows of random tokens."""
    if "token_type_ids" in case.feed:
        return [cases.sentences(*case.feed["input_ids"].shape, seed * _SAMPLES + n) for n in range(_SAMPLES)]
    if list(case.feed) != ["pixel_values"]:
        raise SystemExit(f"precisions has samples only for image classifiers and BERT-like encoders, not for {case}")
    from sklearn.datasets import load_sample_images

    random, feeds = np.random.default_rng(seed), []
    for photograph in load_sample_images().images * (_SAMPLES // 2):
        side = random.integers(224, min(photograph.shape[:2]))
        top, left = (random.integers(0, size - side) for size in photograph.shape[:2])
        crop = Image.fromarray(photograph[top : top + side, left : left + side]).resize((224, 224))
        pixels = (np.asarray(crop, np.float32) / 255 - _MEAN) / _SPREAD
        feeds.append({"pixel_values": pixels.transpose(2, 0, 1)[None].copy()})
    return feeds


def _answers(engine: chervil.Engine, feeds: list[dict[str, np.ndarray]]) -> np.ndarray:
    return np.concatenate([next(iter(engine.run(feed).values())) for feed in feeds]).astype(np.float64)


def _accuracy(got: np.ndarray, expected: np.ndarray) -> dict[str, Any]:
    found = {
        "difference": np.abs(got - expected).max() / np.abs(expected).max(),
        "cosine": np.vdot(got, expected) / np.linalg.norm(got) / np.linalg.norm(expected),
    }
    if got.ndim == 2:
        found |= {"same_label": int((got.argmax(1) == expected.argmax(1)).sum()), "samples": len(got)}
    return found


def _medians(engines: dict[str, chervil.Engine], feed: dict[str, np.ndarray], seconds: float) -> dict[str, float]:
    times: dict[str, list[float]] = {title: [] for title in engines}
    for _ in range(_TURNS):
        for title, engine in engines.items():
            wait_until_idle()
            engine.run(feed)
            times[title] += time_runs(partial(engine.run, feed), seconds / _TURNS)
    return {title: statistics.median(own) for title, own in times.items()}
