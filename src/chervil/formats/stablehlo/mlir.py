"""MLIR's parser and verifier, from jaxlib. Nothing here imports jax, which is much slower to import."""

from typing import Any

from chervil.errors import UnsupportedError
from chervil.installing import missing_extra

try:
    from jaxlib.mlir import ir, passmanager
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext
    from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo
except ImportError as error:
    raise UnsupportedError(missing_extra("StableHLO", "stablehlo", error)) from None

__all__ = ["ir", "new_context", "passmanager", "stablehlo"]


def new_context() -> Any:
    """A context that knows the dialects in the programs of JAX and TensorFlow."""
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.enable_multithreading(False)
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    for register in (
        stablehlo.register_dialect,
        chlo.register_dialect,
        mhlo.register_mhlo_dialect,
        sdy.register_dialect,
    ):
        register(context)
    return context
