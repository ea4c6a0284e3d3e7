"""The ONNX front end."""

from collections.abc import Callable

from chervil.formats.model import Model


def read_model(data: bytes | bytearray | memoryview, open_external: Callable[[str], memoryview], label: str) -> Model:
    """Parse the bytes of a .onnx file. Large weights stay views of `data`, or of what `open_external` returns."""
    from chervil.formats.onnx.model import OnnxModel  # a warm start needs no converters

    return OnnxModel(memoryview(data).cast("B"), open_external, label)
