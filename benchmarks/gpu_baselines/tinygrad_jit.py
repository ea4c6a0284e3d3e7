"""tinygrad's ONNX runner under its JIT. Its own variables, such as JITBEAM, are passed on."""

import os
import platform
import sys
from importlib.util import find_spec
from pathlib import Path


def open_model(path, back_end, description):
    os.environ |= {"DEV": back_end, "ALLOW_TF32": "0"}
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"  # its pool of compilers is not closed, only ended
    if back_end == "WEBGPU":
        os.environ.setdefault("WEBGPU_PATH", str(_dawn_library()))
    if back_end == "CL":  # pyopencl's wheel may hold the only OpenCL loader on the machine
        for loader in Path(find_spec("pyopencl").origin).parent.glob(".libs/libOpenCL*"):
            os.environ.setdefault("OPENCL_PATH", str(loader))
    from tinygrad import Device, Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    if back_end == "CL":
        found = Device["CL"]
        if not all(part.strip() in description for part in (found.device_name, found.driver_version)):
            raise RuntimeError(f"it chose another device, {found.device_name}")
    runner = OnnxRunner(path)

    @TinyJit
    def replay(**tensors):
        outputs = runner({name: tensor.to(Device.DEFAULT) for name, tensor in tensors.items()})
        outputs = {name: tensor.contiguous() for name, tensor in outputs.items()}
        Tensor.realize(*outputs.values())
        return outputs

    def run(feed):
        tensors = {name: Tensor(array, device="NPY").realize() for name, array in feed.items()}
        while replay.cnt < 2:  # it replays only from the third call on
            replay(**tensors)
        return {name: tensor.numpy() for name, tensor in replay(**tensors).items()}

    return run


def _dawn_library():
    folder = Path(find_spec("pydawn").origin).parent / "lib"
    if sys.platform == "win32":
        return folder / "libwebgpu_dawn.dll"
    return folder / f"libwebgpu_dawn_{platform.machine()}.{'dylib' if sys.platform == 'darwin' else 'so'}"
