"""CUDA, through NVRTC and the driver API. It uses no cuDNN or cuBLAS."""
