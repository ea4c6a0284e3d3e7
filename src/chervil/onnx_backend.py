"""Chervil as an ONNX backend. The class or this module itself can be given to `onnx.backend.test.BackendTest`."""

from chervil.compat.backend import Backend, BackendRep

is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]
