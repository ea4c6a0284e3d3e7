"""The paths by which clients import some of ONNX Runtime's classes.

With `sys.modules["onnxruntime"]` swapped, these modules run again under that name, so they must define nothing.
"""

from chervil.onnxruntime.capi import onnxruntime_inference_collection, onnxruntime_pybind11_state

__all__ = ["onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
