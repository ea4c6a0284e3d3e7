"""A handler that runs each operator as a small model, through the same compiler, kernels and cache as any other."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from chervil.devices.device import Device
from chervil.devices.executable import Executable
from chervil.eager.operator_key import OperatorKey, layout_of
from chervil.eager.protocol import Handler, Ints, View
from chervil.eager.views import merged_axes
from chervil.formats.files import Blob
from chervil.formats.model import Model, Signature, TensorInfo
from chervil.formats.source import Source
from chervil.ir.dtypes import BOOL, Array, DType
from chervil.ir.graph import Graph
from chervil.ir.strides import row_major
from chervil.runtime.cache.blobs import BlobPool
from chervil.runtime.cache.disk import Cache
from chervil.runtime.cache.plan_store import PlanStore
from chervil.runtime.compile.compiler import Compiler
from chervil.runtime.options import Options
from chervil.runtime.request.signatures import Variant

MAX_LOADED_OPERATORS = 256
# Only the last operator that needed more working memory than this keeps it.
MAX_IDLE_BYTES = 1 << 18

_COMPARISONS = ("eq", "ne", "lt", "le")
# Operators that only move elements take them as these, so that types of one size share their kernels.
_BITS: dict[int, DType] = {size: np.dtype(f"uint{8 * size}") for size in (1, 2, 4, 8)}


class CompiledHandler(Handler):
    def __init__(self, device: Device) -> None:
        self.device, self.name, self._threads = device, device.name, device.default_threads()
        self.compilations = self.cache_hits = 0
        self._loaded = lru_cache(MAX_LOADED_OPERATORS)(self._load)

    def _open(self) -> Device:
        """The device of one operator key."""
        return self.device

    @abstractmethod
    def _execute(self, device: Any, executable: Any, inputs: list[Any], work: int) -> Any:
        """The only output, as flat storage. `work` is about the number of elements that the kernels visit."""

    def copy(self, x: View) -> View:
        bits = _BITS[x.dtype.itemsize]
        return self._over_axes("elementwise", "cast", bits, [x._replace(dtype=bits)], (), x.dtype, x.shape)

    def elementwise(self, function: str, dtype: DType, operands: Sequence[View]) -> View:
        result = BOOL if function in _COMPARISONS else dtype
        return self._over_axes("elementwise", function, dtype, operands, (), result, operands[0].shape)

    def where(self, condition: View, a: View, b: View) -> View:
        bits = _BITS[a.dtype.itemsize]
        operands = [condition, a._replace(dtype=bits), b._replace(dtype=bits)]
        return self._over_axes("where", "where", bits, operands, (), a.dtype, a.shape)

    def reduce(self, function: str, dtype: DType, operands: Sequence[View], axes: Ints) -> View:
        shape = tuple(size for axis, size in enumerate(operands[0].shape) if axis not in axes)
        return self._over_axes("reduce", function, dtype, operands, axes, dtype, shape)

    def softmax(self, dtype: DType, x: View, axis: int) -> View:
        return self._over_axes("softmax", "softmax", dtype, [x], (axis,), dtype, x.shape)

    def matmul(self, dtype: DType, a: View, b: View) -> View:
        (m, k), n = a.shape[-2:], b.shape[-1]
        # Leading axes along which only `a` moves may be more of its rows.
        *batch, last = merged_axes(a.shape[:-1], (a.strides[:-1], (*b.strides[:-2], 0))) or [(False, 1, (1, 0))]
        if last[2][1]:
            batch, last = [*batch, last], (False, 1, (1, 0))
        arguments, first = [*(size for _, size, _ in batch), last[1], k, n], len(batch)
        a_strides = [*(steps[0] for *_, steps in (*batch, last)), a.strides[-1] if k > 1 else 1]
        b_strides = [*(steps[1] for *_, steps in batch), b.strides[-2] if k > 1 else 1]
        b_strides.append(b.strides[-1] if n > 1 else 1)
        layouts = (
            layout_of(a.dtype, range(first + 2), a_strides, arguments),
            layout_of(b.dtype, (*range(first), first + 1, first + 2), b_strides, arguments),
        )
        key, shape = OperatorKey("matmul", "matmul", dtype, (), layouts), (*a.shape[:-2], m, n)
        return self._run(key, (a, b), arguments, a.size * n // 8, dtype, shape)

    def gather(self, x: View, axis: int, indices: Sequence[View]) -> View:
        end, bits = axis + len(indices), _BITS[x.dtype.itemsize]
        before, after = (merged_axes(x.shape[part], (x.strides[part],)) for part in (slice(axis), slice(end, None)))
        indexed = [(True, size, (stride if size > 1 else 1,)) for size, stride in zip(x.shape, x.strides)][axis:end]
        own = [*before, *indexed, *after]
        picked = merged_axes(indices[0].shape, [i.strides for i in indices]) or [(False, 1, (1,) * len(indices))]
        arguments, places = [size for _, size, _ in (*own, *picked)], range(len(own), len(own) + len(picked))
        layouts = [layout_of(bits, range(len(own)), [stride for _, _, (stride,) in own], arguments)]
        for index, strides in zip(indices, zip(*(steps for *_, steps in picked))):
            layouts.append(layout_of(index.dtype, places, strides, arguments))
        key = OperatorKey("gather", "index", bits, (len(before),), tuple(layouts))
        shape = (*x.shape[:axis], *indices[0].shape, *x.shape[end:])
        return self._run(key, (x, *indices), arguments, math.prod(shape), x.dtype, shape)

    def _over_axes(
        self, family: str, function: str, dtype: DType, operands: Sequence[View], axes: Ints, result: DType, shape: Ints
    ) -> View:
        """For operands of one shape."""
        whole = operands[0].shape
        key, arguments = _merged_key(family, function, dtype, whole, axes, *[(x.dtype, x.strides) for x in operands])
        return self._run(key, operands, arguments, math.prod(whole), result, shape)

    def _run(
        self, key: OperatorKey, operands: Sequence[View], arguments: Sequence[int], work: int, dtype: DType, shape: Ints
    ) -> View:
        inputs = [x.storage for x in operands]
        inputs += map(_size_as_input, arguments)
        inputs += [_size_as_input(x.offset) for x in operands]
        return View(self, self._execute(*self._loaded(key), inputs, work), dtype, shape, row_major(shape))

    def _load(self, key: OperatorKey) -> tuple[Device, Executable]:
        device = self._open()
        compiler = Compiler(_OperatorSource(key), device, skipped_rules=(), strict=False, is_quiet=True)
        store = PlanStore(compiler, Options(self.name), Cache(None, self._threads), None, BlobPool())
        entry = store.plan(Variant(Signature({})))
        assert entry.executable is not None, entry.record
        self.compilations += store.compilations
        self.cache_hits += store.cache_hits
        return device, entry.executable


class _OperatorSource(Source):
    """A key as a model's source and as the model. The cache knows it by its text, so a hit builds no graph."""

    inputs: Sequence[TensorInfo] = ()
    optional_inputs: Sequence[TensorInfo] = ()
    outputs: Sequence[TensorInfo] = ()

    def __init__(self, key: OperatorKey) -> None:
        super().__init__("operator", f"the eager operator {key.function!r}", Blob.of_bytes(repr(key).encode()))
        self._key = key

    def model(self, read: object = None) -> Model:
        return self

    def check(self, outputs: Sequence[str] | None = None) -> None:
        """Its operands were checked."""

    def graph(self, signature: Signature) -> Graph:
        from chervil.eager.graphs import graph_of

        return graph_of(self._key)


@lru_cache(maxsize=1024)
def _merged_key(
    family: str, function: str, dtype: DType, shape: Ints, axes: Ints, *operands: tuple[DType, Ints]
) -> tuple[OperatorKey, Ints]:
    merged = merged_axes(shape, [strides for _, strides in operands], axes)
    works_on_axes = family in ("reduce", "softmax")
    if not any(is_marked == works_on_axes for is_marked, _, _ in merged):
        # An axis of size 1 stands in, with the steps that a longer one would have.
        merged.append((works_on_axes, 1, tuple(int(not strides or any(strides)) for _, strides in operands)))
    marks, sizes, steps = zip(*merged)
    arguments = list(sizes)
    layouts = [
        layout_of(own, range(len(sizes)), strides, arguments) for (own, _), strides in zip(operands, zip(*steps))
    ]
    marked = tuple(axis for axis, is_marked in enumerate(marks) if is_marked)
    return OperatorKey(family, function, dtype, marked, tuple(layouts)), tuple(arguments)


@lru_cache(maxsize=1024)
def _size_as_input(argument: int) -> Array:
    """A plan learns its symbols from the shapes of its inputs."""
    return np.empty((argument, 0), bool)
