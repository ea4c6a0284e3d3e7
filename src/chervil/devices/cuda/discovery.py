"""Finds CUDA GPUs."""

from dataclasses import fields
from typing import Any

from cuda.bindings import driver as bindings

from chervil.devices.cuda import versions
from chervil.devices.cuda.api import CudaError, call
from chervil.devices.cuda.target import target_for
from chervil.errors import DeviceError
from chervil.frozen import frozen
from chervil.ir.target.gpu import GpuTarget

_MIN_CAPABILITY = 75


@frozen(kw_only=True)
class _CudaTarget(GpuTarget):
    """The cache keeps each NVRTC's code apart. A saved engine runs beside any NVRTC, or none."""

    nvrtc: tuple[int, ...] | None

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_json().items() if name != "nvrtc"}


@frozen
class GpuInfo:
    ordinal: int
    device: Any
    capability: int
    driver_version: tuple[int, int]
    description: str  # it joins the cache key, so it names all of the machine that compiled code depends on
    memory: int
    multiprocessors: int
    shared_bytes: int
    has_memory_pools: int

    def expect_support(self) -> None:
        if self.capability < _MIN_CAPABILITY:
            need = f"the device 'cuda' needs sm_{_MIN_CAPABILITY} (Turing) or newer; use 'opencl' or 'webgpu'"
            raise DeviceError(f"the GPU {self.description} is too old: {need}")

    def expect_compiler(self) -> None:
        self.expect_support()
        versions.expect_nvrtc()

    def target(self) -> GpuTarget:
        plain = target_for(self.description, self.capability, self.multiprocessors, self.shared_bytes)
        return _CudaTarget(**{x.name: getattr(plain, x.name) for x in fields(plain)}, nvrtc=versions.nvrtc_version())


def find_gpus(api: Any) -> list[GpuInfo]:
    """In CUDA's own order, so that "cuda:1" is the same GPU as in other libraries."""
    versions.expect_bindings()
    install = versions.install_driver()
    try:
        number = call(api, "cuDriverGetVersion")
        versions.expect_driver(version := (number // 1000, number % 1000 // 10))
        call(api, "cuInit", 0)
        gpus = [_query(api, ordinal, version) for ordinal in range(call(api, "cuDeviceGetCount"))]
    except (RuntimeError, OSError):  # the first call loads the driver's library
        raise DeviceError(f"no CUDA driver was found; on a machine with an NVIDIA GPU, {install}") from None
    except CudaError as error:
        if error.status != bindings.CUresult.CUDA_ERROR_NO_DEVICE:
            raise DeviceError(f"CUDA could not start: {error}; {install}, and restart the machine") from None
        gpus = []
    if not gpus:
        raise DeviceError("NVIDIA's driver found no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    max(gpus, key=lambda gpu: gpu.capability).expect_support()
    return gpus


def _query(api: Any, ordinal: int, version: tuple[int, int]) -> GpuInfo:
    device = call(api, "cuDeviceGet", ordinal)

    def attribute(name: str) -> int:
        key = getattr(bindings.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(api, "cuDeviceGetAttribute", key, device))

    name = call(api, "cuDeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace").strip()
    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    return GpuInfo(
        ordinal,
        device,
        capability,
        version,
        description=f"{name}, sm_{capability}, CUDA {versions.show(version)}",
        memory=call(api, "cuDeviceTotalMem", device),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        has_memory_pools=attribute("MEMORY_POOLS_SUPPORTED"),
    )
