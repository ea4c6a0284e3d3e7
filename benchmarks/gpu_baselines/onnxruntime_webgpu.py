"""ONNX Runtime's WebGPU provider, which is not allowed to leave any node to the CPU."""

import os


def open_model(path, sizes, is_software):
    """With its named `sizes` fixed, a model's shape arithmetic folds away instead of needing the CPU."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = str(int(is_software))
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    devices = [x for x in onnxruntime.get_ep_devices() if x.ep_name == plugin.get_ep_name()]
    if not devices:
        raise RuntimeError("its WebGPU provider found no device")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    options.add_provider_for_devices(devices[:1], {"enableInt64": "1", "powerPreference": "high-performance"})
    session = onnxruntime.InferenceSession(path, options, enable_fallback=False)
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed)))
