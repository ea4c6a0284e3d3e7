"""The ratios that follow from measurements, and the names under which they are published."""

import re
import statistics
from collections.abc import Iterable

from benchmarks.results import Measurement

_TITLES = {
    "resnet50": "ResNet-50",
    "resnet": "ResNet-50",
    "resnet50x8": "ResNet-50, batch 8",
    "mobilenetv2": "MobileNetV2",
    "mobilenet": "MobileNetV2",
    "keras_mobilenetv2": "MobileNetV2",
    "convnext": "ConvNeXt-T",
    "vit": "ViT-base",
    "swin": "Swin-T",
    "bert": "BERT-base",
    "t5": "T5-small",
    "whisper": "Whisper-tiny",
    "llama": "Llama 135M, `generate`",
    "minilm": "MiniLM",
    "smollm2": "SmolLM2-135M",
    "piper": "Piper",
    "silero_vad": "Silero VAD",
    "unet": "U-Net",
    "conv3d": "3-D convolutions",
    "detector": "Detector head with NMS",
    "lstm": "LSTM",
    "gru": "GRU",
    "lightgbm": "LightGBM",
    "logistic": "Logistic regression",
    "transformer": "`nn.TransformerEncoder`",
    "transformer16": "Transformer, 16 tokens",
    "transformer128": "Transformer, 128 tokens",
    "transformer8x128": "Transformer, 8 \N{MULTIPLICATION SIGN} 128 tokens",
}
_CASES = {
    r"b1s(\d+)": r"\1 tokens",
    r"b(\d+)s(\d+)": "\\1 \N{MULTIPLICATION SIGN} \\2 tokens",
    r"b(\d+)": r"batch \1",
    r"p(\d+)": r"\1 phonemes",
    r"prompt(\d+)": r"\1-token prompt",
    r"past(\d+)": r"one token after \1",
    r"rows1": "1 row",
    r"rows(\d+)": r"\1 rows",
    r"chunk": "one chunk",
    r"(constants|arguments)": r"weights as \1",
    r"(\w+)\.tflite": r"TFLite, \1",
    r"saved_model": "SavedModel",
}


def model_title(model: str) -> str:
    """A model without a title goes by its name."""
    if match := re.fullmatch(r"(\w+)_(int8|fp16)", model):
        return f"{model_title(match[1])} {match[2]}"
    return _TITLES.get(model, model.removesuffix(".gguf").replace("/", " "))


def title(row: Measurement) -> str:
    matches = ((re.fullmatch(pattern, row["case"]), text) for pattern, text in _CASES.items())
    case = next((match.expand(text) for match, text in matches if match), row["case"])
    return ", ".join(filter(None, [model_title(row["model"]), case]))


def rank(row: Measurement) -> tuple:
    """Models in the order of their titles above, and cases by their sizes."""
    known, base = list(_TITLES), re.sub(r"_(int8|fp16)$", "", row["model"])
    place = known.index(base) if base in known else len(known)
    return base == row["model"], place, row["model"], [int(x) for x in re.findall(r"\d+", row.get("case", ""))]


def speed_up(row: Measurement, ours: str = "chervil") -> float | None:
    """The fastest peer's time over Chervil's. A failure or a wrong answer has none."""
    if "seconds" not in row:  # only the ratio was kept
        return row["speed_up"]
    peers = [seconds for name, seconds in row["seconds"].items() if not name.startswith("chervil")]
    return min(peers) / row["seconds"][ours] if peers and ours in row["seconds"] and row.get("agrees", True) else None


def mean_speed_up(rows: Iterable[Measurement], ours: str = "chervil") -> float | None:
    """There is none if any row has none, since leaving that row out would flatter."""
    ratios = [speed_up(row, ours) for row in rows]
    return statistics.geometric_mean(ratios) if ratios and all(ratios) else None


def where(rows: Iterable[Measurement], **wanted: object) -> list[Measurement]:
    return [row for row in rows if all(row.get(key) == value for key, value in wanted.items())]
