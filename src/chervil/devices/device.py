"""What the runtime needs from a device, and what the devices' executables have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from chervil.errors import DeviceError, InputError
from chervil.ir import dims
from chervil.ir.dims import Dim, Symbol
from chervil.ir.dtypes import INT64, OBJECT, Array
from chervil.ir.plan import Launch, Plan, Port
from chervil.ir.target import Target

if TYPE_CHECKING:
    from chervil.ir.graph import Graph
    from chervil.ir.kernel import Kernel
    from chervil.lower import Lowered


@dataclass(frozen=True)
class Timing:
    """One launch in one run, summed over the passes of a loop."""

    launch: Launch
    seconds: float
    flops: int
    traffic: int


class Executable(Protocol):
    """A loaded plan. Any number of threads may run it at once."""

    @property
    def peak_bytes(self) -> int:
        """The most working memory that it has held, constants aside."""

    def run(
        self,
        inputs: Sequence[Array],
        threads: int,
        timeout: float | None = None,
        stop: Callable[[], bool] | None = None,
    ) -> list[Array]:
        """The inputs are C-contiguous, aligned, and have the types of the plan's ports: the caller checks that.

        Raises CheckFailed, InputError for an index out of range, and DeviceError for memory or time that ran out.
        It looks at the clock and asks `stop`, whose yes is a DeviceError too, between launches and within loops.
        """

    def profile(self, inputs: Sequence[Array], threads: int) -> list[Timing]: ...

    def release(self) -> None:
        """Give back the working memory that no run is using."""


class Device(Protocol):
    @property
    def target(self) -> Target: ...

    @property
    def name(self) -> str:
        """What `open_device` takes."""

    @property
    def peak_bytes(self) -> int | None:
        """The most memory that its executables have held together, if the device counts that itself."""

    def default_threads(self) -> int: ...

    def lower(self, graph: "Graph", target: Target) -> "Lowered":
        """The plan and its kernels. A device that takes a graph whole, or tunes it, does that here.

        `target` is the device's own, as the precision has changed it.
        """

    def render(self, kernel: "Kernel") -> str:
        """The source that the device's compiler is given."""

    def assembly(self, kernel: "Kernel") -> str: ...

    def compile(self, kernels: Sequence["Kernel"], progress: Callable[[int, int], None] | None = None) -> bytes:
        """Machine code for the kernels. `progress` gets the number done and the total."""

    def load(self, plan: Plan, code: bytes) -> Executable:
        """The executable reads the plan's constants where they lie, and keeps them alive."""

    def peak_flops(self, threads: int) -> float:
        """The measured float32 multiply-add rate, in operations a second."""

    def peak_bandwidth(self, threads: int) -> float:
        """The measured rate of reading its memory, in bytes a second."""


class Objects(list[Any]):
    """The strings, sequences and optionals of one run. Kernels see each as its position here."""

    def handles(self, array: Array) -> Array:
        self.extend(array.flat)
        return np.arange(len(self) - array.size, len(self), dtype=INT64).reshape(array.shape)

    def of(self, handles: Array) -> Array:
        return np.fromiter((self[handle] for handle in handles.flat), OBJECT, handles.size).reshape(handles.shape)


def sizes_of(ports: Sequence[Port], shapes: Sequence[tuple[int, ...]]) -> dict[Symbol, int]:
    """The symbols' values. The kernels' safety rests on this check, so it is not left to the caller alone."""
    sizes: dict[Dim, int] = {}
    for port, shape in zip(ports, shapes, strict=True):
        fits = len(shape) == port.type.rank
        for size, given in zip(port.type.shape, shape):
            low, high = dims.bounds(size)
            fits = fits and sizes.setdefault(size, given) == given and low <= given <= high
        if not fits:
            raise InputError(f"input {port.name!r} must be {port.type}, not {list(shape)}")
    return {symbol: size for symbol, size in sizes.items() if isinstance(symbol, Symbol)}


def watcher(
    timeout: float | None, stop: Callable[[], bool] | None, clock: Callable[[], float] = perf_counter
) -> Callable[..., None]:
    """A function that raises once a run that starts now must end."""
    began = clock()

    def watch(*_: object) -> None:
        if timeout is not None and clock() - began > timeout:
            raise DeviceError(f"the run passed its timeout of {timeout} s")
        if stop is not None and stop():
            raise DeviceError("the run was told to stop")

    watch()
    return watch
