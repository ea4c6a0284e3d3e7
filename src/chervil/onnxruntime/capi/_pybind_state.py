"""The name by which clients and ONNX Runtime's offline tools import the extension module."""

from chervil.compat.substitution import native_tool
from chervil.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403

get_all_operator_schema = native_tool("get_all_operator_schema")
get_all_opkernel_def = native_tool("get_all_opkernel_def")
quantize_matmul_2bits = native_tool("quantize_matmul_2bits")
quantize_matmul_4bits = native_tool("quantize_matmul_4bits")
quantize_matmul_8bits = native_tool("quantize_matmul_8bits")
quantize_matmul_bnb4 = native_tool("quantize_matmul_bnb4")
quantize_qdq_matmul_2bits = native_tool("quantize_qdq_matmul_2bits")
quantize_qdq_matmul_4bits = native_tool("quantize_qdq_matmul_4bits")
