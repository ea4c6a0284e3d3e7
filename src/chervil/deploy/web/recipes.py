"""Says how the browser makes each back end's packed constants from arrays that all of them share.

A recipe is a tree of steps on bytes, which chervil-weights.js follows. It is taken only from an expression whose value
has exactly the constant's bytes, so a constant that nothing explains costs space and is never wrong.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from chervil.deploy.web import quantized
from chervil.formats.files import bytes_of, digest_of
from chervil.frozen import frozen
from chervil.ir import build, dtypes, ops
from chervil.ir.dtypes import FLOAT32, Array
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.strides import row_major
from chervil.ir.target import CpuTarget
from chervil.lower.size_estimates import estimate

_MIN_BYTES = 512  # a smaller constant is shorter than its recipe
_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32")
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_ARITHMETIC = ("add", "sub", "mul", "shr")


@frozen(eq=False)
class Source:
    """Bytes that are shipped."""

    array: Array


@frozen(eq=False)
class Step:
    fields: dict[str, Any]
    operands: tuple["Recipe", ...]


Recipe = Source | Step


class Recipes:
    """`evaluated` holds the constant expressions that lowering worked out, for all back ends."""

    def __init__(self, graph: Graph, evaluated: Iterable[Value], target: CpuTarget) -> None:
        self._digests: dict[int, tuple[Array, str]] = {}  # by id; the array is kept so that its id is not reused
        self._known: dict[str, Recipe] = {}
        self._open: set[str] = set()
        self._own = {self._digest(x.op.array) for x in graph.all_nodes() if isinstance(x.op, ops.Constant)}
        self._evaluated, self._offered = _Expressions(evaluated), _Expressions(quantized.forms(graph, target))

    def of(self, array: Array) -> Recipe:
        if (digest := self._digest(array)) not in self._known:
            self._open.add(digest)
            self._known[digest] = self._derived(array, digest) or self._shipped(array)
            self._open.discard(digest)
        return self._known[digest]

    def _digest(self, array: Array) -> str:
        if id(array) not in self._digests:
            self._digests[id(array)] = array, digest_of(bytes_of(array))
        return self._digests[id(array)][1]

    def _derived(self, array: Array, digest: str) -> Recipe | None:
        for expressions in (self._offered,) if digest in self._own else (self._offered, self._evaluated):
            for value in expressions.like(array):
                constants = (x.op.array for x in Graph((), (value,)).nodes if isinstance(x.op, ops.Constant))
                if self._open.isdisjoint(map(self._digest, constants)) and expressions.digest(value) == digest:
                    return self._following(value)
        return None

    def _following(self, value: Value) -> Recipe:
        node, operands = value.node, value.node.inputs
        match node.op:
            case ops.Constant(array):
                return self.of(array)
            case ops.Reshape():
                return self._following(operands[0])
            case ops.Transpose() | ops.Slice() | ops.Broadcast():
                return Step(_copy(node), (self._following(operands[0]),))
            case ops.Pad() if not any(_value_of(operands[1]).tobytes()):
                return Step(_copy(node), (self._following(operands[0]),))
            case ops.Cast(dtype) if _can_cast(operands[0].dtype.name, dtype.name):
                return _cast(self._following(operands[0]), operands[0].dtype.name, dtype.name)
            case ops.Elementwise(function) if function in _ARITHMETIC and value.dtype.name in (
                *_INTEGERS,
                *_FLOATS[2:],
            ):
                whole = (x if x.type.size == 1 else build.broadcast(x, value.shape) for x in operands)
                return Step({"do": function, "dtype": value.dtype.name}, tuple(map(self._following, whole)))
            case quantized.PackBits(bits) | quantized.UnpackBits(bits):
                fields = {"do": node.op.label, "bits": bits, "length": value.type.size}
                return Step(fields, (self._following(operands[0]),))
        array = _value_of(value)
        return self._known.get(self._digest(array)) or self._known.setdefault(self._digest(array), self._shipped(array))

    def _shipped(self, array: Array) -> Recipe:
        """In the fewest bits that lose nothing."""
        if array.nbytes < _MIN_BYTES:
            return Source(array)
        if array.ndim > 1:  # a CPU and a GPU keep quantised weights along different axes
            self._offered.add(build.move_axis(build.constant(array), -1, -2))
        if array.dtype == FLOAT32:
            half = _halved(array)
            return Source(array) if half is None else _cast(self.of(half), half.dtype.name, "float32")
        array = array.view(np.uint8) if dtypes.is_narrow(array.dtype) else array
        return (array.dtype.name in _INTEGERS and _narrowed(array)) or Source(array)


class _Expressions:
    """Constant expressions, found by their values' first bytes."""

    def __init__(self, values: Iterable[Value]) -> None:
        self._alike: dict[tuple[int, bytes], list[Value]] = {}
        self._digests: dict[Value, str] = {}
        for value in dict.fromkeys(values):
            self.add(value)

    def add(self, value: Value) -> None:
        if estimate(value.type.nbytes) >= _MIN_BYTES:
            self._alike.setdefault(_head(_value_of(value)), []).append(value)

    def like(self, array: Array) -> list[Value]:
        return self._alike.get(_head(array), [])

    def digest(self, value: Value) -> str:
        if value not in self._digests:
            self._digests[value] = digest_of(bytes_of(_value_of(value)))
        return self._digests[value]


def sources_of(recipe: Recipe) -> Iterator[Source]:
    if isinstance(recipe, Source):
        yield recipe
    else:
        for operand in recipe.operands:
            yield from sources_of(operand)


def _value_of(value: Value) -> Array:
    return evaluate(Graph((), (value,)), [])[0]


def _head(array: Array) -> tuple[int, bytes]:
    return array.nbytes, array.flat[: 64 // array.itemsize].tobytes()


def _can_cast(old: str, new: str) -> bool:
    return new in _FLOATS and old in _FLOATS if old not in _INTEGERS else new in (*_INTEGERS, *_FLOATS)


def _cast(recipe: Recipe, old: str, new: str) -> Recipe:
    return recipe if old == new else Step({"do": "cast", "from": old, "to": new}, (recipe,))


def _halved(array: Array) -> Array | None:
    def is_exact(x: Array, name: str) -> bool:
        return np.array_equal(x.astype(dtypes.from_name(name)).astype(FLOAT32), x)

    with np.errstate(all="ignore"):
        names = (name for name in ("bfloat16", "float16") if is_exact(array.flat[:64], name) and is_exact(array, name))
        return next((array.astype(dtypes.from_name(name)) for name in names), None)


def _narrowed(array: Array) -> Recipe | None:
    """Integers as their distances from the lowest."""
    lowest, name = array.min(), array.dtype.name
    if (bits := max((int(array.max()) - int(lowest)).bit_length(), 1)) > 6 + 2 * (array.itemsize > 1):
        return None
    codes = (array - lowest).astype(np.uint8)
    recipe: Recipe = Source(codes)
    if bits < 8:
        fields = np.unpackbits(codes.reshape(-1, 1), 1, bits, "little")
        packed = Source(np.packbits(fields, bitorder="little"))
        recipe = Step({"do": quantized.UnpackBits.label, "bits": bits, "length": array.size}, (packed,))
    recipe = _cast(recipe, "uint8", name)
    return Step({"do": "add", "dtype": name}, (recipe, Source(np.array(lowest)))) if lowest else recipe


def _copy(node: Node) -> dict[str, Any]:
    """A strided copy of `shape` into `length` zeros, in words of `unit` bytes. Each side is an offset and strides."""
    itemsize = node.output.dtype.itemsize
    old, new = ((*map(estimate, x.shape), itemsize) for x in (node.inputs[0], node.output))
    shape, reads, writes, first_read, first_write = new, list(row_major(old)), row_major(new), 0, 0
    match node.op:
        case ops.Transpose(perm):
            reads[:-1] = [reads[axis] for axis in perm]
        case ops.Broadcast():
            reads = [stride * (size != 1) for stride, size in zip(reads, old)]
        case ops.Slice(starts, steps):
            first_read = sum(estimate(start) * stride for start, stride in zip(starts, reads))
            reads[:-1] = [stride * step for stride, step in zip(reads, steps)]
        case ops.Pad(pads):
            shape = old
            first_write = sum(estimate(before) * stride for (before, _), stride in zip(pads, writes))
    axes, run = [axis for axis in zip(shape, reads, writes) if axis[0] != 1], 1
    while axes and axes[-1][1:] == (run, run):  # bytes that are contiguous on both sides
        run *= axes.pop()[0]
    strides = (stride for _, *pair in axes for stride in pair)
    unit = math.gcd(4, run, first_read, first_write, math.prod(new), *strides)
    axes += [(run // unit, unit, unit)] * (run != unit)
    return {
        "do": "copy",
        "unit": unit,
        "length": math.prod(new) // unit,
        "shape": [axis[0] for axis in axes],
        "from": [first_read // unit, *(axis[1] // unit for axis in axes)],
        "to": [first_write // unit, *(axis[2] // unit for axis in axes)],
    }
