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
else:

    def __getattr__(name: str) -> object:
        """Eager mode is imported on first use, so that a program that only runs models starts sooner."""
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
    "ModelError",
    "State",
    "Tensor",
    "UnsupportedError",
    "__version__",
    "compile",
    "cuda_kernel",
    "devices",
    "load",
    "optimize",
    "read",
    "tensor",
    "where",
    "write",
]
