"""Ships each weight once. The browser repacks it into its back end's layout on loading."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from chervil.formats.files import bytes_of, digest_of
from chervil.frozen import frozen
from chervil.ir import ops
from chervil.ir.dtypes import Array
from chervil.ir.graph import Node, Value
from chervil.ir.strides import row_major
from chervil.lower.select import weights
from chervil.lower.size_estimates import estimate

_ALIGNMENT = 16
_FILE_BYTES = 64 << 20  # a file takes no further weight beyond this; hosts and browsers limit their sizes

Move = dict[str, Any]


@frozen
class _Recipe:
    packed: Array  # kept alive, so that its id is not reused
    source: Array
    moves: tuple[Move, ...]


class Packer:
    """Packs weights for `prepare`, and remembers how."""

    def __init__(self) -> None:
        self._recipes: dict[int, _Recipe] = {}

    def __call__(self, value: Value) -> Array | None:
        if (array := weights.constant_of(value)) is None:
            return None
        packed, moves = np.require(array, requirements=["C", "A"]).view(), list[Move]()
        while isinstance(value.op, ops.VIEWS) or _pads_with_zeros(value.node):
            moves[:0] = [] if isinstance(value.op, ops.Reshape) else [_move(value.node)]
            value = value.node.inputs[0]
        source = value.op.array if isinstance(value.op, ops.Constant) else weights.constant_of(value)
        assert source is not None
        earlier = self.recipe(source)
        self._recipes[id(packed)] = _Recipe(packed, earlier.source, (*earlier.moves, *moves))
        return packed

    def recipe(self, array: Array) -> _Recipe:
        return self._recipes.get(id(array)) or _Recipe(array, array, ())


def _pads_with_zeros(node: Node) -> bool:
    fill = weights.constant_of(node.inputs[1]) if isinstance(node.op, ops.Pad) else None
    return fill is not None and not any(fill.tobytes())


def _move(node: Node) -> Move:
    """A strided copy of `shape` into `length` zeros. Each side is an offset, then the strides."""
    old, new = (tuple(map(estimate, x.shape)) for x in (node.inputs[0], node.output))
    shape, source, destination = new, [0, *row_major(old)], [0, *row_major(new)]
    match node.op:
        case ops.Transpose(perm):
            source[1:] = [source[1 + axis] for axis in perm]
        case ops.Broadcast():
            source[1:] = [stride * (size != 1) for stride, size in zip(source[1:], old)]
        case ops.Slice(starts, steps):
            source[0] = sum(estimate(start) * stride for start, stride in zip(starts, source[1:]))
            source[1:] = [stride * step for stride, step in zip(source[1:], steps)]
        case ops.Pad(pads):
            shape = old
            destination[0] = sum(estimate(before) * stride for (before, _), stride in zip(pads, destination[1:]))
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    source, destination = ([side[0], *(side[1 + axis] for axis in axes)] for side in (source, destination))
    return {"length": math.prod(new), "shape": [shape[axis] for axis in axes], "from": source, "to": destination}


def ship(constants: Mapping[str, Sequence[Array]], packer: Packer) -> tuple[dict[str, bytes], dict[str, list[Any]]]:
    """The files, and for each back end where its constants are. A file has only what the same back ends need."""
    sources: dict[str, Array] = {}
    users: dict[str, dict[str, None]] = {}
    wanted: dict[str, list[tuple[str, _Recipe]]] = {backend: [] for backend in constants}
    for backend, arrays in constants.items():
        for recipe in map(packer.recipe, arrays):
            digest = digest_of(bytes_of(recipe.source))
            sources[digest] = recipe.source
            users.setdefault(digest, {})[backend] = None
            wanted[backend].append((digest, recipe))

    files: dict[str, bytearray] = {}
    counts: dict[str, int] = {}
    locations: dict[str, dict[str, Any]] = {}
    for digest, source in sources.items():
        stem = "weights" if len(users[digest]) == len(constants) else "-".join(["weights", *users[digest]])
        if len(files.get(f"{stem}-{counts.setdefault(stem, 1)}.bin", b"")) >= _FILE_BYTES:
            counts[stem] += 1
        content = files.setdefault(file := f"{stem}-{counts[stem]}.bin", bytearray())
        content += bytes(-len(content) % _ALIGNMENT)
        locations[digest] = {"file": file, "offset": len(content), "bytes": source.nbytes}
        content += memoryview(bytes_of(source))
    tables = {
        backend: [{**locations[digest], "itemsize": x.packed.itemsize, "moves": x.moves} for digest, x in recipes]
        for backend, recipes in wanted.items()
    }
    return {name: bytes(content) for name, content in files.items()}, tables
