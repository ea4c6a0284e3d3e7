"""What generated code may use on each generation of NVIDIA's GPUs."""

from chervil.devices.cpu.host import host_target
from chervil.devices.gpu.driver import MAX_BUFFER_BYTES
from chervil.ir.target.gpu import DISCRETE_GPU_TUNING, GpuTarget

MAX_STATIC_SHARED_BYTES = 48 << 10  # a kernel with more gets all of its shared memory from the launch


def target_for(description: str, capability: int, multiprocessors: int, shared_bytes: int) -> GpuTarget:
    """`shared_bytes` is the most that a workgroup can ask for."""
    return GpuTarget(
        device="cuda",
        description=description,
        tuning=DISCRETE_GPU_TUNING,
        host=host_target(),
        max_buffers=32,
        max_workgroup_size=1024,
        shared_bytes=1 << 15,
        max_buffer_bytes=MAX_BUFFER_BYTES,
        max_weight_bytes=MAX_BUFFER_BYTES // 2,
        has_float64=True,
        has_math_library=True,
        has_float_atomics=True,
        subgroup_size=32,
    )
