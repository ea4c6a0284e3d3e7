"""What the runtime needs from a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from chervil.ir.dtypes import Array
from chervil.ir.plan import Launch, Plan
from chervil.ir.target import Target

if TYPE_CHECKING:
    from chervil.ir.kernel import Kernel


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

    def default_threads(self) -> int: ...

    def can_run(self, target: Target) -> bool:
        """Whether code that was compiled for `target` runs here."""

    def render(self, kernel: "Kernel") -> str:
        """The source that the device's compiler is given."""

    def assembly(self, kernel: "Kernel") -> str: ...

    def compile(self, kernels: Sequence["Kernel"], progress: Callable[[int, int], None] | None = None) -> bytes:
        """Machine code for the kernels. `progress` gets the number done and the total."""

    def load(self, plan: Plan, code: bytes) -> Executable:
        """The executable reads the plan's constants where they lie, and keeps them alive."""

    def peak_flops(self, threads: int) -> float:
        """The measured float32 multiply-add rate, in operations a second."""
