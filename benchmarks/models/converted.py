"""Quantised and 16-bit forms of an ONNX model, as ONNX Runtime's tools write them."""

from pathlib import Path
from types import SimpleNamespace

import onnx

from benchmarks import cases


def static_int8(source: Path, target: Path) -> None:
    """QDQ with a scale for each channel. The activations are unsigned, which suits the baselines best on x86."""
    from onnxruntime.quantization import QuantType, quantize_static

    feeds = (cases.images(batch) for batch in (1, 2))
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static(source, target, reader, per_channel=True, activation_type=QuantType.QUInt8)


def dynamic_int8(source: Path, target: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, target)


def float16(source: Path, target: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(source), keep_io_types=True))
    model.save_model_to_file(str(target))  # this sorts the casts that were appended
