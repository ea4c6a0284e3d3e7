"""ONNX Runtime's descriptions of memory. Chervil plans its own, so they only name a place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from chervil.compat.errors import InvalidCall


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtMemoryInfoDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceVendorId(IntEnum):
    """PCI's."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


class ArenaExtendStrategy(IntEnum):
    kNextPowerOfTwo = 0
    kSameAsRequested = 1


_Kind, _Vendor = OrtMemoryInfoDeviceType, OrtDeviceVendorId
_DEVICE_TYPES = {
    "cpu": (_Kind.CPU, _Vendor.NONE),
    "cuda": (_Kind.GPU, _Vendor.NVIDIA),
    "dml": (_Kind.GPU, _Vendor.MICROSOFT),
    "webgpu": (_Kind.GPU, _Vendor.NONE),
    "gpu": (_Kind.GPU, _Vendor.NONE),
    "npu": (_Kind.NPU, _Vendor.NONE),
    "cann": (_Kind.NPU, _Vendor.HUAWEI),
}
_ALLOCATORS = {"Cpu": "cpu", "CudaPinned": "cpu", "Cuda": "cuda", "DML": "dml", "WebGPU_Buffer": "webgpu"}
_ARENA_SETTINGS = (
    *("max_mem", "arena_extend_strategy", "initial_chunk_size_bytes", "max_dead_bytes_per_chunk"),
    *("initial_growth_chunk_size_bytes", "max_power_of_two_extend_bytes"),
)


def get_ort_device_type(device_type: str) -> int:
    if device_type not in _DEVICE_TYPES:
        raise InvalidCall(f"there is no device type {device_type!r}; there are {', '.join(_DEVICE_TYPES)}")
    return int(_DEVICE_TYPES[device_type][0])


@dataclass(frozen=True)
class OrtDevice:
    _type: int
    _id: int
    _vendor: int

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        kind = get_ort_device_type(ort_device_name)
        return OrtDevice(kind, device_id, int(_DEVICE_TYPES[ort_device_name][1] if vendor_id < 0 else vendor_id))

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        return self._type

    def device_vendor_id(self) -> int:
        return self._vendor

    def device_mem_type(self) -> int:
        return int(OrtDeviceMemoryType.DEFAULT)


class OrtMemoryInfo:
    def __init__(self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType, /) -> None:
        if name not in _ALLOCATORS:
            raise InvalidCall(f"there is no allocator {name!r}; there are {', '.join(_ALLOCATORS)}")
        self.name, self.allocator_type, self.device_id, self.mem_type = name, allocator_type, device_id, mem_type
        self.device_mem_type = OrtDeviceMemoryType.DEFAULT
        self._type, self.device_vendor_id = _DEVICE_TYPES[_ALLOCATORS[name]]

    @classmethod
    def create_v2(
        cls,
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
        /,
    ) -> OrtMemoryInfo:
        info = cls("Cpu", allocator_type, device_id, OrtMemType.DEFAULT)
        info.name, info.device_mem_type = name, device_mem_type
        info._type, info.device_vendor_id = device_type, vendor_id  # type: ignore[assignment]
        return info


def memory_info_of(device_type: str, device_id: int) -> OrtMemoryInfo:
    name = next((name for name, known in _ALLOCATORS.items() if known == device_type), "Cpu")
    return OrtMemoryInfo(name, OrtAllocatorType.ORT_ARENA_ALLOCATOR, device_id, OrtMemType.DEFAULT)


def device_of(info: OrtMemoryInfo) -> tuple[str, int]:
    """As a value's `device_type` and `device_id`."""
    kind = info._type  # noqa: SLF001
    if kind == _Kind.CPU or info.device_mem_type == OrtDeviceMemoryType.HOST_ACCESSIBLE:
        return "cpu", 0
    names = (name for name, known in _DEVICE_TYPES.items() if known == (kind, info.device_vendor_id))
    return next(names, info.name), info.device_id


class OrtArenaCfg:
    def __init__(self, *settings: int | Mapping[str, int]) -> None:
        """Takes a mapping, or the first four settings in order."""
        given = settings[0] if settings and isinstance(settings[0], Mapping) else dict(zip(_ARENA_SETTINGS, settings))
        if unknown := given.keys() - set(_ARENA_SETTINGS):
            raise InvalidCall(f"an arena has no setting {min(unknown)!r}")
        vars(self).update(dict.fromkeys(_ARENA_SETTINGS, -1) | {"max_mem": 0} | dict(given))


def create_and_register_allocator(info: OrtMemoryInfo, arena: OrtArenaCfg | None, /) -> None:
    """Each plan has its own arena."""


def create_and_register_allocator_v2(
    provider: str, info: OrtMemoryInfo, options: Mapping[str, str], arena: OrtArenaCfg | None, /
) -> None:
    """Each plan has its own arena."""
