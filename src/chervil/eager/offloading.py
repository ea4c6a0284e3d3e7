"""Eager operators on a device that takes graphs of static shapes, as OpenVX does. Each is a graph of its own."""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from chervil.devices import open_device
from chervil.devices.device import Device
from chervil.eager.handlers import HostHandler
from chervil.eager.operator_key import OperatorKey
from chervil.eager.protocol import Ints, View
from chervil.ir.dtypes import Array, DType
from chervil.ir.graph import Graph, TensorType, originating

_Function: TypeAlias = Callable[[Sequence[Array]], Array]

MAX_GRAPHS = 128


class OffloadingHandler(HostHandler):
    """Its tensors lie in the host's memory, so copies are the CPU's. Any other work of the CPU warns."""

    def __init__(self, device: Device) -> None:
        super().__init__(open_device("cpu"))
        self.name, self.accelerator = device.name, device
        self._graphs: dict[object, _Function | None] = {}
        self._reported: set[str] = set()
        self._lock = threading.Lock()

    def elementwise(self, function: str, dtype: DType, operands: Sequence[View]) -> View:
        result = self._on_driver(OperatorKey("elementwise", function, dtype, (), ()), operands)
        return result or super().elementwise(function, dtype, operands)

    def where(self, condition: View, a: View, b: View) -> View:
        result = self._on_driver(OperatorKey("where", "where", a.dtype, (), ()), (condition, a, b))
        return result or super().where(condition, a, b)

    def reduce(self, function: str, dtype: DType, operands: Sequence[View], axes: Ints) -> View:
        if (result := self._on_driver(OperatorKey("reduce", function, dtype, axes, ()), operands)) is None:
            return super().reduce(function, dtype, operands, axes)
        return self.adopt(result.storage.reshape([n for axis, n in enumerate(result.shape) if axis not in axes]))

    def softmax(self, dtype: DType, x: View, axis: int) -> View:
        result = self._on_driver(OperatorKey("softmax", "softmax", dtype, (axis,), ()), [x])
        return result or super().softmax(dtype, x, axis)

    def matmul(self, dtype: DType, a: View, b: View) -> View:
        return self._on_driver(OperatorKey("matmul", "matmul", dtype, (), ()), (a, b)) or super().matmul(dtype, a, b)

    def gather(self, x: View, axis: int, indices: Sequence[View]) -> View:
        self._report("index", "a driver does not test an index")
        return super().gather(x, axis, indices)

    def _on_driver(self, key: OperatorKey, operands: Sequence[View]) -> View | None:
        # An axis along which an operand repeats crosses once.
        arrays = [np.asarray(self.host_view(x)[*(slice(None if n else 1) for n in x.strides), ...]) for x in operands]
        types, shapes = tuple(TensorType(x.dtype, x.shape) for x in arrays), tuple(x.shape for x in operands)
        with self._lock:
            if (signature := (key, types, shapes)) not in self._graphs:
                if len(self._graphs) >= MAX_GRAPHS:  # a context holds only so many objects
                    self._graphs.clear()
                    self.accelerator.release()
                self._graphs[signature] = self._offloaded(key, types, shapes)
            function = self._graphs[signature]
        return None if function is None else self.adopt(function(arrays))

    def _offloaded(self, key: OperatorKey, types: Sequence[TensorType], shapes: Sequence[Ints]) -> _Function | None:
        from chervil.eager.graphs import FAMILIES
        from chervil.ir import build

        inputs = tuple(build.parameter("", x.dtype, x.shape) for x in types)
        with originating(key.function):
            result = FAMILIES[key.family](key, inputs, shapes)
        if result in inputs:  # as in a sum over no axis, which is only a copy
            return None
        if isinstance(found := self.accelerator.offload(Graph(inputs, (result,))), str):
            self._report(key.function, found)
            return None
        return found

    def _report(self, function: str, reason: str) -> None:
        message = f"the eager operator {function!r} runs on the CPU, not on {self.name}: {reason}"
        if message not in self._reported:
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._reported.add(message)
