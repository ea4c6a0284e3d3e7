"""NNEF 1.0, the exchange format of Khronos and OpenVX."""

from collections.abc import Callable

from chervil.formats.model import Model


def read_model(data: memoryview, open_external: Callable[[str], memoryview], label: str) -> Model:
    """From the bytes of a graph.nnef."""
    from chervil.formats.nnef.model import NnefModel

    return NnefModel(data, None, open_external, label)


def read_quantized_model(data: memoryview, open_external: Callable[[str], memoryview], label: str) -> Model:
    """From the bytes of a graph.nnef that has a graph.quant beside it."""
    from chervil.formats.nnef.model import NnefModel

    return NnefModel(data, open_external("graph.quant"), open_external, label)


def read_archive(data: memoryview, open_external: Callable[[str], memoryview], label: str) -> Model:
    """From a tar archive of a model's folder, which may be compressed."""
    from chervil.formats.nnef.archive import TarArchive
    from chervil.formats.nnef.model import NnefModel

    archive = TarArchive(data, label)
    quantization = archive.read("graph.quant") if "graph.quant" in archive else None
    return NnefModel(archive.read("graph.nnef"), quantization, archive.read, label)
