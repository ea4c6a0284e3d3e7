"""ONNX Runtime's Python interface, run by Chervil: `import chervil.onnxruntime as ort`."""

import sys as _sys

from chervil.compat import substitution as _substitution
from chervil.compat.allocators import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtMemoryInfo,
    OrtMemoryInfoDeviceType,
    OrtMemType,
    create_and_register_allocator,
    create_and_register_allocator_v2,
)
from chervil.compat.binding import IOBinding
from chervil.compat.binding import IOBinding as SessionIOBinding
from chervil.compat.environment import VERSION as __version__
from chervil.compat.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    set_default_logger_callback,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from chervil.compat.ep_devices import (
    OrtEpDevice,
    OrtExecutionProviderDevicePolicy,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    get_ep_devices,
)
from chervil.compat.interface import ModelMetadata, NodeArg
from chervil.compat.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from chervil.compat.providers import get_all_providers, get_available_providers, get_device
from chervil.compat.session import InferenceSession
from chervil.compat.unsupported import (
    AdapterFormat,
    LoraAdapter,
    ModelCompiler,
    OrtCompileApiFlags,
    OrtEpAssignedNode,
    OrtEpAssignedSubgraph,
    OrtExternalInitializerInfo,
    OrtSparseFormat,
    OrtSyncStream,
    SparseTensor,
    register_execution_provider_library,
    unregister_execution_provider_library,
)
from chervil.compat.values import OrtValue, copy_tensors
from chervil.onnxruntime import capi

__all__ = [
    "AdapterFormat",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "LoraAdapter",
    "ModelCompiler",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtCompileApiFlags",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "OrtEpDevice",
    "OrtExecutionProviderDevicePolicy",
    "OrtExternalInitializerInfo",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtSparseFormat",
    "OrtSyncStream",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "SparseTensor",
    "__version__",
    "capi",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "cuda_version",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "has_collective_ops",
    "install",
    "package_name",
    "preload_dlls",
    "print_debug_info",
    "register_execution_provider_library",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
    "unregister_execution_provider_library",
    "version",
]

package_name, version, cuda_version = _substitution.NAME, __version__, ""


def install() -> None:
    """From now on `import onnxruntime` gives this module, in this process and in those that it starts.

    Call it before the libraries that use ONNX Runtime are imported.
    """
    _substitution.substitute(_sys.modules[__name__])
