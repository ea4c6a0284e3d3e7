"""The paths by which clients import some of ONNX Runtime's names.

With only `sys.modules["onnxruntime"]` swapped, these modules run again under that name, so they must define no class.
"""

from chervil.onnxruntime.capi import (
    _pybind_state,
    build_and_package_info,
    onnxruntime_inference_collection,
    onnxruntime_pybind11_state,
)

__all__ = ["_pybind_state", "build_and_package_info", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
