"""Chervil: an inference compiler and runtime. Whatever is not exported here is private."""

from typing import TYPE_CHECKING

from chervil.api.engine import Engine, State

# The runtime imports the subpackage `devices`, so the function is bound after it and keeps the name.
from chervil.api.functions import compile, devices, load, optimize, read, write
from chervil.errors import ChervilError, DeviceError, InputError, ModelError, UnsupportedError
from chervil.ir.graph import Graph
from chervil.version import __version__

if TYPE_CHECKING:
    from chervil.eager.cuda_kernel import CudaKernel, cuda_kernel
    from chervil.eager.tensor import Tensor, tensor, where
    from chervil.llm.model import LanguageModel, language_model
else:

    def __getattr__(name: str) -> object:
        """Eager mode and language models are imported on first use, so that other programs start sooner."""
        if name in ("LanguageModel", "language_model"):
            import chervil.llm.model

            return getattr(chervil.llm.model, name)
        if name in ("CudaKernel", "cuda_kernel"):
            import chervil.eager.cuda_kernel

            return getattr(chervil.eager.cuda_kernel, name)
        if name not in ("Tensor", "tensor", "where"):
            raise AttributeError(f"module 'chervil' has no attribute {name!r}")
        import chervil.eager.tensor

        return globals().setdefault(name, getattr(chervil.eager.tensor, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "ChervilError",
    "CudaKernel",
    "DeviceError",
    "Engine",
    "Graph",
    "InputError",
    "LanguageModel",
    "ModelError",
    "State",
    "Tensor",
    "UnsupportedError",
    "__version__",
    "compile",
    "cuda_kernel",
    "devices",
    "language_model",
    "load",
    "optimize",
    "read",
    "tensor",
    "where",
    "write",
]
