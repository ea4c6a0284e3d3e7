"""Eager operators on OpenVX. Each is a graph of its own, which is verified once for its shapes."""

import threading
import warnings
from collections.abc import Sequence

import numpy as np

from chervil.api.engine import Settings
from chervil.devices.openvx.builder import Declined
from chervil.devices.openvx.device import OpenVx
from chervil.devices.openvx.network import Piece
from chervil.devices.openvx.partition import whole
from chervil.devices.openvx.process import Library, find_library
from chervil.devices.openvx.session import Session
from chervil.eager.graphs import FAMILIES
from chervil.eager.handlers import CpuHandler
from chervil.eager.operator_key import Form
from chervil.eager.views import Ints, View
from chervil.ir import build
from chervil.ir.dtypes import DType
from chervil.ir.graph import Graph, TensorType, originating

MAX_GRAPHS = 128

_handlers: dict[Library, "OpenVxHandler"] = {}


def open_openvx() -> "OpenVxHandler":
    library = find_library()
    return _handlers.get(library) or _handlers.setdefault(library, OpenVxHandler())


class OpenVxHandler(CpuHandler):
    """Its tensors lie in the host's memory, so copies are the CPU's. Any other work of the CPU warns."""

    def __init__(self) -> None:
        super().__init__()
        device = OpenVx(is_fixed=False, keep=Settings().keep)
        self.name, self.session, self._route = device.name, Session(device.library), device.route()
        self._graphs: dict[object, tuple[Piece, list[int]] | None] = {}
        self._reported: set[str] = set()
        self._lock = threading.Lock()

    def elementwise(self, function: str, dtype: DType, operands: Sequence[View]) -> View:
        result = self._on_driver(Form("elementwise", function, dtype, (), ()), operands)
        return result or super().elementwise(function, dtype, operands)

    def where(self, condition: View, a: View, b: View) -> View:
        result = self._on_driver(Form("where", "where", a.dtype, (), ()), (condition, a, b))
        return result or super().where(condition, a, b)

    def reduce(self, function: str, dtype: DType, operands: Sequence[View], axes: Ints) -> View:
        if (result := self._on_driver(Form("reduce", function, dtype, axes, ()), operands)) is None:
            return super().reduce(function, dtype, operands, axes)
        return self.adopt(result.storage.reshape([n for axis, n in enumerate(result.shape) if axis not in axes]))

    def softmax(self, dtype: DType, x: View, axis: int) -> View:
        return self._on_driver(Form("softmax", "softmax", dtype, (axis,), ()), [x]) or super().softmax(dtype, x, axis)

    def matmul(self, dtype: DType, a: View, b: View) -> View:
        return self._on_driver(Form("matmul", "matmul", dtype, (), ()), (a, b)) or super().matmul(dtype, a, b)

    def gather(self, x: View, axis: int, indices: Sequence[View]) -> View:
        self._report("index", "a driver does not test an index")
        return super().gather(x, axis, indices)

    def _on_driver(self, form: Form, operands: Sequence[View]) -> View | None:
        # An axis along which an operand repeats crosses once.
        arrays = [np.asarray(self.host_view(x)[*(slice(None if n else 1) for n in x.strides), ...]) for x in operands]
        types, shapes = tuple(TensorType(x.dtype, x.shape) for x in arrays), tuple(x.shape for x in operands)
        with self._lock:
            if (key := (form, types, shapes)) not in self._graphs:
                if len(self._graphs) >= MAX_GRAPHS:  # a context holds only so many objects
                    self._graphs.clear()
                    self.session.close()
                self._graphs[key] = self._lowered(form, types, shapes)
            lowered = self._graphs[key]
        if lowered is None:
            return None
        piece, order = lowered
        return self.adopt(*self.session.run(piece, [arrays[n] for n in order], lambda: None))

    def _lowered(
        self, form: Form, types: Sequence[TensorType], shapes: Sequence[Ints]
    ) -> tuple[Piece, list[int]] | None:
        inputs = tuple(build.parameter("", x.dtype, x.shape) for x in types)
        with originating(form.function):
            result = FAMILIES[form.family](form, inputs, shapes)
        if result in inputs:  # as in a sum over no axis, which is only a copy
            return None
        try:
            return whole(Graph(inputs, (result,)), self._route)
        except Declined as declined:
            self._report(form.function, str(declined))
            return None

    def _report(self, function: str, reason: str) -> None:
        if (
            message := f"the eager operator {function!r} runs on the CPU, not on openvx: {reason}"
        ) not in self._reported:
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._reported.add(message)
