"""What the runtime needs from a device. A subclass overrides what differs from a plain device on host memory."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeAlias

from chervil.devices.executable import Data, Executable, OnDevice
from chervil.errors import UnsupportedError
from chervil.frozen import frozen
from chervil.ir.dtypes import Array
from chervil.ir.graph import Graph
from chervil.ir.plan import CallHost, Plan
from chervil.ir.target import Target

if TYPE_CHECKING:
    from chervil.ir.kernel import Kernel
    from chervil.lower import Lowered

# Gives the JSON that a function finds, or found earlier under the same key.
Memoize: TypeAlias = Callable[[str, Callable[[], dict[str, Any]]], dict[str, Any]]
# Gets the work done and the total.
Progress: TypeAlias = Callable[[int, int], None]
OnKernel: TypeAlias = Callable[["Kernel"], None]


@frozen
class Capabilities:
    """What the runtime may ask of a device. What generated code may use is in its `Target`."""

    precisions: tuple[str, ...] = ("exact",)
    is_host: bool = False  # the CPU itself, so nothing is a fallback
    needs_static_shapes: bool = False
    has_buckets: bool = True
    has_memory_budget: bool = False
    sets_threads: bool = True
    appends_in_place: bool = False  # to a KV cache
    has_own_compiler: bool = False  # it takes no kernel IR, so a CUDA kernel must be lifted to graph operators
    # Where eager tensors live. "offloaded" ones are the host's, and `Device.offload` gets each operator.
    tensors: Literal["host", "device", "offloaded"] | None = None


class Hardware(NamedTuple):
    description: str
    is_software: bool = False  # a driver that emulates its device on the CPU


def unmemoized(key: str, find: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    return find()


class OpenOptions(NamedTuple):
    memory_budget: int | None = None
    precision: str = "exact"
    memoize: Memoize = unmemoized  # for what is slow to find out about a driver


class TuneOptions(NamedTuple):
    """A search may end elsewhere each time and sum in another order, so its result is memoised."""

    threads: int
    memoize: Memoize
    progress: Progress
    may_search: bool
    saved_target: dict[str, Any] | None  # of the saved engine that is being loaded


class Device(ABC):
    title: ClassVar[str]  # for messages, as in "not supported on XLA"
    capabilities = Capabilities()
    name: str  # canonical
    target: Target
    # DLPack's (device type, number) of its memory. None means that other libraries reach it only through the host.
    dlpack_device: tuple[int, int] | None = None

    @classmethod
    @abstractmethod
    def discover(cls, kind: str) -> list[Hardware]:
        """At least one, in the order of their numbers. Otherwise a DeviceError says what to install."""

    @classmethod
    @abstractmethod
    def open(cls, name: str, options: OpenOptions) -> Device: ...

    @classmethod
    def connection(cls, name: str) -> Hashable:
        """Equal for devices that can share tensors."""
        return name

    @property
    def hardware(self) -> Hardware:
        kind, _, number = self.name.partition(":")
        return self.discover(kind)[int(number or 0)]

    @property
    def peak_bytes(self) -> int | None:
        """The most memory that its executables have held together, if the device counts that itself."""
        return None

    @property
    def max_tensor_bytes(self) -> int:
        return sys.maxsize

    def default_threads(self) -> int:
        from chervil.devices.cpu.host import usable_cores

        return usable_cores()

    def tuned(self, options: TuneOptions) -> Device:
        raise UnsupportedError(f"tune is not supported on {self.name!r}, whose kernels are not Chervil's")

    def lower(self, graph: Graph, target: Target, on_kernel: OnKernel) -> Lowered:
        """`target` is the device's own, with the user's numerics. A device that takes graphs whole overrides this.

        `on_kernel` may be given each kernel early, so that its code is generated meanwhile. The plan's constants may
        be strided views of the graph's.
        """
        from chervil.lower import lower

        return lower(graph, target, on_kernel=on_kernel, copies_constants=False)

    @abstractmethod
    def generate(self, kernel: Kernel) -> Callable[[], bytes]:
        """Does the part that needs the GIL, and returns the rest, which gives the kernel's code on any thread."""

    @abstractmethod
    def link(self, parts: Sequence[tuple[Kernel, bytes]]) -> bytes:
        """The code that `load` takes."""

    def start_compiler(self) -> None:  # noqa: B027
        """Work for `link` that no kernel decides, which a thread does while the model is optimised."""

    def compile(self, kernels: Sequence[Kernel]) -> bytes:
        return self.link([(kernel, self.generate(kernel)()) for kernel in kernels])

    @abstractmethod
    def load(self, plan: Plan, code: bytes) -> Executable:
        """The executable reads the plan's constants where they lie, and keeps them alive."""

    def upload(self, array: Array, is_blank: bool) -> Data:
        """The array in the device's memory, for plans to append to. The contents of a blank one do not matter."""
        return array

    # For tensors

    def shares_memory(self, other: Device) -> bool:
        return self.name == other.name

    def from_dlpack(self, producer: Any) -> OnDevice:
        """The memory of an object on `dlpack_device`."""
        raise NotImplementedError

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the work that runs have queued."""

    def offload(self, graph: Graph) -> Callable[[Sequence[Array]], Array] | str:
        """A function that runs one eager operator's graph, or the reason why the CPU must."""
        raise NotImplementedError

    def release(self) -> None:  # noqa: B027
        """Free what the functions from `offload` hold. They set it up again on their next call."""

    # For `inspect` and `bench`

    def render(self, kernel: Kernel) -> str:
        """The source that the device's compiler is given."""
        raise UnsupportedError(f"the device {self.name!r} does not show its code")

    def assembly(self, kernel: Kernel) -> str:
        raise UnsupportedError(f"the device {self.name!r} does not show its machine code")

    def subgraphs(self, plan: Plan) -> Mapping[CallHost, dict[str, Any]]:
        """The host steps that are calls of the device's driver, each described as JSON."""
        return {}

    def peak_flops(self, threads: int, instruction: str = "float32") -> float:
        """The measured rate of an instruction, named as in `Work`, in operations a second."""
        raise UnsupportedError(f"the device {self.name!r} does not measure its peak")

    def cache_bandwidth(self, threads: int) -> float | None:
        """The measured rate of reading what stays in each core's own cache, if the device can tell."""
        return None

    def peak_bandwidth(self, threads: int) -> float:
        """The measured rate of reading its memory, in bytes a second."""
        raise UnsupportedError(f"the device {self.name!r} does not measure its peak")
