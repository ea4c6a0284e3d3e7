"""OrtValue and IOBinding. All their memory is the host's, so they hold NumPy arrays."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from chervil.compat import elements
from chervil.compat.errors import InvalidCall
from chervil.errors import ChervilError
from chervil.ir.dtypes import Array


class OrtValue:
    """A tensor, a sequence of them, or an empty optional. A tensor shares the memory of the array that it is from."""

    def __init__(self, content: Array | list[Array] | None, declared_type: str = "") -> None:
        self._content, self._declared_type = content, declared_type

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        _expect_cpu(device_type)
        if not isinstance(array, np.ndarray):
            raise InvalidCall(f"expected a NumPy array, but got {type(array).__name__}")
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, array: Array, /, onnx_element_type: int) -> OrtValue:
        """The array's bits, read as a type that NumPy may lack."""
        dtype = elements.memory_type(onnx_element_type)
        if dtype.itemsize != array.itemsize:
            raise InvalidCall(f"an array of {array.dtype} cannot be read as {dtype}: their sizes differ")
        return cls.ortvalue_from_numpy(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, elements.memory_type(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, tensor: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(tensor))

    def numpy(self) -> Array:
        if not isinstance(self._content, np.ndarray):
            raise InvalidCall(f"this value is {'a sequence' if self.has_value() else 'empty'}, not a tensor")
        return self._content

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def element_type(self) -> int:
        return elements.number_of(self.numpy().dtype)

    def data_type(self) -> str:
        return elements.tensor_type(self.element_type()) if self.is_tensor() else self._declared_type

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: Array | OrtValue) -> None:
        target, source = self.numpy(), np.asarray(data)
        if (source.dtype, source.size) != (target.dtype, target.size) or not target.flags.writeable:
            raise InvalidCall(f"{_describe(source)} cannot be written to {_describe(target)}")
        target[...] = source.reshape(target.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **arguments: Any) -> Any:
        return self.numpy().__dlpack__(**arguments)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


def content_of(value: OrtValue) -> Array | list[Array] | None:
    return value._content  # noqa: SLF001


class IOBinding:
    """Bound inputs are read where they lie at each run, and results are copied into the outputs' bound memory."""

    def __init__(self, session: Any) -> None:
        self._input_names: Collection[str] = session._model.inputs.declared  # noqa: SLF001
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | None] = {}  # None leaves the memory to the run
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names:
            raise InvalidCall(f"the model has no input {name!r}")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _expect_cpu(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = self._results[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _expect_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name], self._results[name] = None, OrtValue(None)
        elif element_type is None or shape is None:
            raise ValueError(f"output {name!r} is bound to an address, so it needs an element_type and a shape")
        else:
            self.bind_ortvalue_output(name, OrtValue(_array_at(buffer_ptr, element_type, shape)))

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return list(self._results.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [deepcopy(content_of(value)) for value in self._results.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Host memory needs no waiting."""

    synchronize_outputs = synchronize_inputs

    def _run(self, run: Callable[[list[str], dict[str, Any]], list[OrtValue]]) -> None:
        """Nothing is written unless every result fits its place."""
        if not self._outputs:
            raise InvalidCall("no output is bound")
        try:
            results = dict(zip(self._outputs, run(list(self._outputs), self._inputs)))
        except ChervilError as error:
            raise InvalidCall(str(error)) from error
        placed = {name: target for name, target in self._outputs.items() if target is not None}
        for name, target in placed.items():
            array, place = results[name].numpy(), target.numpy()
            if (array.dtype, array.shape) != (place.dtype, place.shape) or not place.flags.writeable:
                raise InvalidCall(f"output {name!r} is {_describe(array)}, but is bound to {_describe(place)}")
        for name, target in placed.items():
            target.numpy()[...] = results[name].numpy()
        self._results = results | placed


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """The caller keeps this memory alive, as ONNX Runtime requires too."""
    dtype, count = elements.memory_type(element_type), math.prod(map(int, shape))
    if min(shape, default=0) < 0 or (count and address <= 0):
        raise InvalidCall(f"there is no tensor of the shape {list(shape)} at the address {address:#x}")
    if not count:
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(int(address))
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


def _expect_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise InvalidCall(f"there is no memory on the device {device_type!r}; the only device is 'cpu'")


def _describe(array: Array) -> str:
    return f"{'' if array.flags.writeable else 'read-only '}{array.dtype}{list(array.shape)}"
