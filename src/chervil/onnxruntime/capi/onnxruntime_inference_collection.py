"""Where ONNX Runtime defines its session."""

from chervil.compat.allocators import OrtDevice, OrtDeviceVendorId, get_ort_device_type
from chervil.compat.binding import IOBinding
from chervil.compat.session import InferenceSession
from chervil.compat.session import InferenceSession as Session
from chervil.compat.unsupported import AdapterFormat, ModelCompiler, SparseTensor
from chervil.compat.values import OrtValue, copy_tensors

__all__ = [
    "AdapterFormat",
    "IOBinding",
    "InferenceSession",
    "ModelCompiler",
    "OrtDevice",
    "OrtDeviceVendorId",
    "OrtValue",
    "Session",
    "SparseTensor",
    "copy_tensors",
    "get_ort_device_type",
]
