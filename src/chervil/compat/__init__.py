"""Other runtimes' interfaces. The public modules are `chervil.onnxruntime` and `chervil.onnx_backend`."""
