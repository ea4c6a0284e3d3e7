"""XLA's client, as jax hands it out. This is the one module that imports jax."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from chervil.errors import ChervilError, DeviceError, UnsupportedError
from chervil.frozen import frozen
from chervil.installing import missing_extra
from chervil.ir.dtypes import Array

_MAX_MESSAGE_LENGTH = 400


@frozen(eq=False)
class XlaWeight:
    array: Array  # held, so that no other array comes to have its address
    buffer: Any


class XlaBackend:
    """One of XLA's devices."""

    def __init__(self, jax: Any, device: Any) -> None:
        self._jax, self._device, self._client = jax, device, device.client
        self._process, self._lock = os.getpid(), threading.Lock()
        self._weights: WeakValueDictionary[object, XlaWeight] = WeakValueDictionary()
        self.is_cpu: bool = device.platform == "cpu"
        self.description = f"XLA on {'the CPU' if self.is_cpu else device.device_kind}, jaxlib {jax.lib.__version__}"
        # What else decides whether a compiled program may be used again.
        self.identity = f"{self._client.platform_version} {device.id} {os.environ.get('XLA_FLAGS', '')}"

    def compile(self, text: str) -> Any:
        with self._failing(UnsupportedError, "compile the model"):
            return self._client.compile_and_load(text, [self._device], self._options())

    def serialize(self, program: Any) -> bytes:
        with self._failing(DeviceError, "store a program"):
            return bytes(self._client.serialize_executable(program))

    def deserialize(self, data: bytes) -> Any:
        with self._failing(DeviceError, "load a stored program"):
            return self._client.deserialize_executable(data, [self._device], self._options())

    def upload(self, array: Any) -> Any:
        """What is on the device already stays as it is."""
        if not isinstance(array, np.ndarray):
            return array
        # Otherwise jax narrows 64-bit types without a word.
        with self._failing(DeviceError, "take an array"), self._jax.enable_x64(True):
            return self._jax.device_put(np.asarray(array, order="C"), self._device)

    def weight(self, array: Array) -> XlaWeight:
        """One copy on the device, for as long as some program holds it."""
        key = array.ctypes.data, array.dtype, array.shape, array.strides
        with self._lock:
            if (weight := self._weights.get(key)) is None:
                weight = self._weights[key] = XlaWeight(array, self.upload(array))
        return weight

    def execute(self, program: Any, buffers: Sequence[Any]) -> list[Any]:
        """It waits, so that a failure shows here and the caller may change its arrays afterwards."""
        with self._failing(DeviceError, "run the model"):
            return [result.block_until_ready() for result in program.execute(list(buffers))]

    def working_bytes(self, program: Any) -> int:
        """0 where XLA does not tell."""
        with suppress(self._jax.errors.JaxRuntimeError):
            memory = program.get_compiled_memory_stats()
            return int(memory.temp_size_in_bytes + memory.output_size_in_bytes)
        return 0

    def cost(self, program: Any) -> tuple[int, int]:
        """XLA's estimates of the operations and the bytes of one run; 0 where it has none."""
        found = {}
        with suppress(self._jax.errors.JaxRuntimeError):
            found = program.cost_analysis()
        return max(int(found.get("flops", 0)), 0), max(int(found.get("bytes accessed", 0)), 0)

    def _options(self) -> Any:
        # With excess precision, XLA may leave out a cast to a narrower float.
        return self._jax.extend.backend.get_compile_options(
            1, 1, np.array([[self._device.id]]), {"xla_allow_excess_precision": False}, detailed_logging=False
        )

    @contextmanager
    def _failing(self, kind: type[ChervilError], action: str) -> Iterator[None]:
        if os.getpid() != self._process:
            raise DeviceError("XLA's threads do not survive a fork; start the process with the 'spawn' method")
        try:
            yield
        except self._jax.errors.JaxRuntimeError as error:
            message = " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH]
            kind = DeviceError if "RESOURCE_EXHAUSTED" in message else kind
            raise kind(f"{self.description} cannot {action}: {message}") from None


@cache
def backends() -> list[XlaBackend]:
    """The devices of jax's default platform, which JAX_PLATFORMS chooses."""
    try:
        import jax
        import jax.extend.backend
    except ImportError as error:
        raise DeviceError(missing_extra("the device 'xla'", "xla", error)) from None
    try:
        return [XlaBackend(jax, device) for device in jax.local_devices()]
    except (RuntimeError, AssertionError) as error:  # jax asserts when no platform that it was asked for is there
        raise DeviceError(f"XLA cannot start: {error or 'JAX_PLATFORMS names no platform that is here'}") from None


def open_backend(name: str) -> XlaBackend:
    """For a resolved name."""
    found, number = backends(), int(name.partition(":")[2] or 0)
    if number >= len(found):
        known = ", ".join(f"'xla:{position}' ({backend.description})" for position, backend in enumerate(found))
        raise DeviceError(f"there is no device {name!r}; this machine has {known}")
    return found[number]
