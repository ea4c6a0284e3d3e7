"""A loaded plan, the context of one run of it, and what the devices' interpreters share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from time import perf_counter
from typing import Any, Protocol, Self, TypeAlias

import numpy as np

from chervil.devices.timing import Span, Timing
from chervil.errors import DeviceError, InputError
from chervil.ir import dims
from chervil.ir.dims import Shape, Symbol
from chervil.ir.dtypes import INT64, OBJECT, Array, DType
from chervil.ir.graph import TensorType
from chervil.ir.plan import DRAWN_BITS, Launch, Port


class OnDevice(ABC):
    """A row-major tensor in a device's own memory. `np.asarray` downloads it."""

    dtype: DType
    shape: tuple[int, ...]

    @abstractmethod
    def reshape(self, shape: tuple[int, ...]) -> "OnDevice": ...


# An input or an output.
Data: TypeAlias = Array | OnDevice


class RunContext:
    """What belongs to one run. The timeout counts from when this is made.

    `keep_on_device` has a flag for each output, or none. A profiled run fills `timings`.
    """

    __slots__ = ("began", "is_cancellable", "keep_on_device", "stop", "threads", "timeout", "timings")

    def __init__(
        self,
        threads: int = 1,
        timeout: float | None = None,
        stop: Callable[[], bool] | None = None,
        keep_on_device: Sequence[bool] = (),
        profile: bool = False,
    ) -> None:
        self.threads, self.timeout, self.stop, self.keep_on_device = threads, timeout, stop, keep_on_device
        self.is_cancellable, self.began = timeout is not None or stop is not None, perf_counter()
        self.timings: dict[Hashable, Timing] | None = {} if profile else None

    def check(self) -> None:
        """Raises once the run must end. An executable calls it between launches and inside loops."""
        if self.timeout is not None and perf_counter() - self.began > self.timeout:
            raise DeviceError(f"the run passed its timeout of {self.timeout} s")
        if self.stop is not None and self.stop():
            raise DeviceError("the run was told to stop")

    def record(self, key: Hashable, launch: Launch, span: Span, read: Callable[[Port], Array] | None = None) -> None:
        """`read` gives a buffer's contents, for work that depends on them."""
        assert self.timings is not None
        if key not in self.timings:
            self.timings[key] = Timing(launch)
        self.timings[key].add(span, read)


class Executable(Protocol):
    """A loaded plan. Any number of threads may run it at once, so it holds no state of a run."""

    @property
    def peak_bytes(self) -> int:
        """The most working memory that it has held, constants aside."""

    def run(self, inputs: Sequence[Any], context: RunContext) -> list[Any]:
        """The inputs are `Data`: C-contiguous, aligned, and of the types of the plan's ports. The caller checks that.

        Raises CheckFailed, InputError for an index out of range, and DeviceError for memory or time that ran out.
        """

    def release(self) -> None:
        """Give back the working memory that no run is using."""


def profile(executable: Executable, inputs: Sequence[Data], threads: int) -> list[Timing]:
    executable.run(inputs, context := RunContext(threads, profile=True))
    return list((context.timings or {}).values())


def drawn_bits() -> int:
    """From the system, so that forked processes differ."""
    return int.from_bytes(os.urandom(4)) >> 32 - DRAWN_BITS


class Objects(list[Any]):
    """The strings, sequences and optionals of one run. Kernels see each as its position here."""

    def handles(self, array: Array) -> Array:
        self.extend(array.flat)
        return np.arange(len(self) - array.size, len(self), dtype=INT64).reshape(array.shape)

    def of(self, handles: Array) -> Array:
        return np.fromiter((self[handle] for handle in handles.flat), OBJECT, handles.size).reshape(handles.shape)


class InputTypes:
    """Binds the symbols of a plan's inputs. The kernels' safety rests on this check, so the caller's is not enough."""

    def __init__(self, types: Iterable[tuple[str, TensorType]]) -> None:
        self._types = list(types)
        # A decoder has dozens of inputs of one type. Only the first is checked in Python, and the rest against it.
        firsts: dict[Shape, int] = {}
        self._firsts = [firsts.setdefault(x.shape, position) for position, (_, x) in enumerate(self._types)]
        self._axes = [(position, [(x, *dims.bounds(x)) for x in shape]) for shape, position in firsts.items()]

    @classmethod
    def of(cls, ports: Iterable[Port]) -> Self:
        return cls((port.name, port.type) for port in ports)

    def sizes(self, shapes: list[tuple[int, ...]]) -> dict[Symbol, int]:
        sizes: dict[Symbol, int] = {}
        for position, axes in self._axes:
            if len(shape := shapes[position]) != len(axes):
                raise self._misfit(position, shape)
            for (size, low, high), given in zip(axes, shape):
                if not low <= given <= high or (isinstance(size, Symbol) and sizes.setdefault(size, given) != given):
                    raise self._misfit(position, shape)
        if (wanted := list(map(shapes.__getitem__, self._firsts))) != shapes:
            raise next(self._misfit(n, x) for n, (x, y) in enumerate(zip(shapes, wanted, strict=True)) if x != y)
        return sizes

    def _misfit(self, position: int, shape: tuple[int, ...]) -> InputError:
        name, tensor = self._types[position]
        return InputError(f"input {name!r} must be {tensor}, not {list(shape)}")
