"""Downloads, builds or exports the models of the published tables, with their inputs, as FOLDER/GROUP/NAME.

What is there already is kept. It needs the extra `bench`, and npm for onnxruntime-web.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from benchmarks import cases, keras_models, networks
from benchmarks.models import converted, exported, language, tabular


def built(name: str, folder: Path) -> None:
    get_model, get_feeds = cases.RECIPES[name]
    cases.save(folder, get_model(), get_feeds())


def silero_vad(folder: Path) -> None:
    model = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    sound = np.random.default_rng(0).uniform(-0.2, 0.2, (1, 576)).astype(np.float32)
    feed = {"input": sound, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    cases.save(folder, str(model), {"chunk": feed})


def detector(folder: Path) -> None:
    features = np.random.default_rng(0).standard_normal((1, 64, 80, 80), np.float32)
    cases.save(folder, networks.detector(), {"b1": {"features": features}})


def keras_mobilenetv2(folder: Path) -> None:
    keras_models.export(keras_models.application("MobileNetV2"), folder, ["model.tflite"])
    (folder / "int8.tflite").write_bytes(keras_models.int8_tflite(folder / "saved_model"))
    (folder / "model.tflite").rename(folder / "float32.tflite")


def npm_package(name: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as prefix:
        npm = shutil.which("npm") or "npm"  # on Windows it is npm.cmd
        subprocess.run([npm, "install", "--ignore-scripts", "--prefix", prefix, name], check=True)
        shutil.copytree(Path(prefix, "node_modules", name), folder, dirs_exist_ok=True)


def derived(source: str, convert: Callable[[Path, Path], None], folder: Path) -> None:
    """The source's inputs serve its converted form too."""
    original = make(folder.parent.parent, source)
    for file in original.glob("*.npz"):
        shutil.copy(file, folder)
    convert(original / "model.onnx", folder / "model.onnx")


# Each recipe fills an empty folder.
GROUPS: dict[str, dict[str, Callable[[Path], None]]] = {
    "float32": {
        "resnet50": partial(exported.classifier, "microsoft/resnet-50", (1, 8)),
        "mobilenetv2": partial(built, "mobilenetv2"),
        "vit": partial(exported.classifier, "google/vit-base-patch16-224", (1,)),
        "minilm": partial(built, "minilm"),
        "smollm2": partial(exported.decoder, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        "piper": partial(built, "piper"),
        "silero_vad": silero_vad,
    },
    "other": {
        "resnet50_int8": partial(derived, "resnet50", converted.static_int8),
        "mobilenetv2_int8": partial(derived, "mobilenetv2", converted.static_int8),
        "minilm_int8": partial(built, "minilm_int8"),
        "lstm_int8": partial(derived, "lstm", converted.dynamic_int8),
        "minilm_fp16": partial(derived, "minilm", converted.float16),
        "unet": exported.unet,
        "conv3d": exported.conv3d,
        "detector": detector,
        "lstm": partial(exported.tagger, "LSTM"),
        "gru": partial(exported.tagger, "GRU"),
        "lightgbm": tabular.lightgbm,
        "logistic": tabular.logistic,
    },
    "language": {
        f"SmolLM2-{size}": partial(language.quantized, f"HuggingFaceTB/SmolLM2-{size}-Instruct")
        for size in ("135M", "360M")
    },
    "tensorflow": {"keras_mobilenetv2": keras_mobilenetv2},
    "npm": {"onnxruntime-web": partial(npm_package, "onnxruntime-web")},
}
_GROUP_OF = {name: group for group, recipes in GROUPS.items() for name in recipes}


def make(root: Path, name: str) -> Path:
    """The model's folder. It appears only once it is whole."""
    group = _GROUP_OF[name]
    if not (folder := root / group / name).exists():
        unfinished = root / "unfinished" / name
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        GROUPS[group][name](unfinished)
        folder.parent.mkdir(exist_ok=True)
        unfinished.rename(folder)
    return folder


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.models",
        description=__doc__,
        epilog="\n".join(f"{group:11} {', '.join(recipes)}" for group, recipes in GROUPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("names", nargs="*", metavar="NAME", help="models or groups; by default, all")
    options = parser.parse_args(arguments)
    names = [name for x in options.names or GROUPS for name in GROUPS.get(x, [x])]
    if unknown := [name for name in names if name not in _GROUP_OF]:
        parser.error(f"there is no model or group {unknown[0]!r}; --help lists them")
    for name in names:
        try:
            print(make(options.folder.absolute(), name), flush=True)
        except ModuleNotFoundError as error:
            sys.exit(f"error: making {name} needs {error.name}, which the extra `bench` installs")


if __name__ == "__main__":
    main()
