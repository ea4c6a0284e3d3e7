"""ONNX Runtime's Python interface, run by Chervil: `import chervil.onnxruntime as ort`."""

from chervil.compat.binding import IOBinding
from chervil.compat.environment import VERSION as __version__
from chervil.compat.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from chervil.compat.interface import ModelMetadata, NodeArg
from chervil.compat.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from chervil.compat.providers import get_all_providers, get_available_providers, get_device
from chervil.compat.session import InferenceSession
from chervil.compat.values import OrtValue
from chervil.onnxruntime import capi

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
