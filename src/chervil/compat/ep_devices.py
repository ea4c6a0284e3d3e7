"""The providers' devices as objects, by which newer clients choose one."""

from dataclasses import dataclass, field
from enum import IntEnum

from chervil.compat import providers
from chervil.compat.allocators import OrtDeviceMemoryType, OrtDeviceVendorId, OrtMemoryInfo, memory_info_of
from chervil.compat.environment import VERSION


class OrtHardwareDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


class OrtExecutionProviderDevicePolicy(IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


@dataclass(frozen=True)
class OrtHardwareDevice:
    """The vendor is known only where the provider implies it."""

    type: OrtHardwareDeviceType
    device_id: int = 0
    vendor: str = ""
    vendor_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class OrtEpDevice:
    ep_name: str
    device: OrtHardwareDevice
    ep_options: dict[str, str] = field(default_factory=dict, hash=False)
    ep_vendor: str = "Chervil"
    ep_metadata: dict[str, str] = field(default_factory=lambda: {"version": VERSION}, hash=False)

    def memory_info(self, memory_type: OrtDeviceMemoryType, /) -> OrtMemoryInfo:
        is_own = memory_type == OrtDeviceMemoryType.DEFAULT
        return memory_info_of(providers.memory_of(self.ep_name) if is_own else "cpu", self.device.device_id)


def ep_device(provider: str, number: int) -> OrtEpDevice:
    if provider == providers.CPU:
        return OrtEpDevice(provider, OrtHardwareDevice(OrtHardwareDeviceType.CPU))
    vendor = {providers.CUDA: "NVIDIA", providers.TENSORRT: "NVIDIA", providers.ROCM: "AMD"}.get(provider, "")
    device = OrtHardwareDevice(OrtHardwareDeviceType.GPU, number, vendor, OrtDeviceVendorId[vendor or "NONE"])
    return OrtEpDevice(provider, device, {"device_id": str(number)})


def get_ep_devices() -> list[OrtEpDevice]:
    cards = [ep_device(name, number) for name in providers.get_all_providers() for number in providers.cards(name)]
    return [ep_device(providers.CPU, 0), *cards]


def get_hardware_devices() -> list[OrtHardwareDevice]:
    """A card that several providers serve is listed once."""
    devices = {providers.cards(x.ep_name).get(x.device.device_id): x.device for x in reversed(get_ep_devices())}
    return sorted(devices.values(), key=lambda device: (device.type, device.device_id))


def devices_by_policy(policy: OrtExecutionProviderDevicePolicy) -> list[OrtEpDevice]:
    """Chervil has no NPU, so only the policies that want a GPU leave the CPU."""
    cpu, *cards = get_ep_devices()
    wants_card = policy in (
        OrtExecutionProviderDevicePolicy.PREFER_GPU,
        OrtExecutionProviderDevicePolicy.MAX_PERFORMANCE,
    )
    return [*cards[:1], cpu] if wants_card else [cpu]
