"""Views and in-place operators, which an exported program keeps and our graph lacks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import mul

from chervil.errors import UnsupportedError
from chervil.formats.building.common import full, inverse_transpose
from chervil.formats.torch.program import AtenNode, Block, Meta, Ref
from chervil.formats.torch.registry import Form, find
from chervil.ir import build, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import BOOL
from chervil.ir.graph import Node, Value


def first_tensor(node: AtenNode) -> Ref | None:
    first = next(iter(node.arguments.values()), None)
    return first if isinstance(first, Ref) else None


def written_by(node: AtenNode, form: Form) -> Ref | None:
    out = node.arguments.get("out")
    return out if isinstance(out, Ref) else first_tensor(node) if form.is_in_place else None


def is_view(node: AtenNode, form: Form, block: Block) -> bool:
    """Whether its results share the memory of its first argument, as PyTorch ran it."""
    shares, source = form.operator.shares, first_tensor(node)
    if shares in ("never", "untracked") or form.is_copy or source is None or not node.outputs:
        return False
    if shares == "always":
        return True
    old, new = block.metas[source.name], block.metas[node.outputs[0].name]
    if shares == "reshape":
        return _can_view(old, new)
    is_copied = node.arguments.get("copy") or (node.arguments.get("train") and node.arguments.get("p"))
    return not is_copied and _layout(old) == _layout(new)


def mutated_inputs(block: Block) -> set[str]:
    roots, mutated = dict[str, str](), set[str]()
    for node in block.nodes:
        if form := find(node.op):
            written = written_by(node, form)
            if source := written or (first_tensor(node) if is_view(node, form, block) else None):
                root = roots.get(source.name, source.name)
                roots |= {x.name: root for x in node.outputs if isinstance(x, Ref)}
                mutated |= {root} if written else set()
    return mutated & {x.name for x in block.inputs if isinstance(x, Ref)}


def _layout(meta: Meta) -> tuple[object, ...]:
    return meta.dtype, meta.is_complex, meta.device, [pair for pair in meta.traced if pair[0] != 1]


def _can_view(old: Meta, new: Meta) -> bool:
    """A reshape copies only if it merges two axes that are not adjacent in memory."""
    axes = [pair for pair in old.traced if pair[0] != 1]
    ends = accumulate((size for size, _ in axes), mul)
    gaps = {end for end, ((_, outer), inner) in zip(ends, pairwise(axes)) if outer != math.prod(inner)}
    return gaps <= {0, *accumulate((size for size, _ in new.traced), mul)}


@dataclass
class _Storage:
    value: Value
    untracked_by: str = ""  # an operator that may have made views of it which are not followed


class Variable:
    """A tensor of the program: the contents of a storage, through the views that lead from there to it."""

    def __init__(self, value: Value, parent: "Variable | None" = None) -> None:
        """`value` is a view of the parent's, if there is one."""
        self.storage: _Storage = parent.storage if parent else _Storage(value)
        self._value, self._base = value, self.storage.value

    def read(self) -> Value:
        if self._base is not self.storage.value:
            chain, self._base = self._chain(), self.storage.value
            self._value = self._base
            for node in chain:
                self._value = node.on((self._value, *node.inputs[1:])).output
        return self._value

    def write(self, value: Value) -> None:
        if self.storage.untracked_by:
            raise UnsupportedError(f"it writes in place to memory that {self.storage.untracked_by} may have shared")
        self.read()
        for node in reversed(self._chain()):
            value = _written_through(node, value)
        self.storage.value = value

    def _chain(self) -> list[Node]:
        chain, value = list[Node](), self._value
        while value is not self._base:
            if not value.node.inputs or isinstance(value.op, ops.Concat | ops.Elementwise):
                raise UnsupportedError("it reads or writes, after a change in place, a view that Chervil cannot follow")
            chain.insert(0, value.node)
            value = value.node.inputs[0]
        return chain


def with_view_replaced(x: Value, view: Value, new: Value) -> Value:
    """`x` with new contents for a view of it."""
    whole = Variable(x)
    Variable(view, whole).write(new)
    return whole.read()


def _written_through(view: Node, new: Value) -> Value:
    """The view's operand, when the view holds `new`."""
    old, *indices = view.inputs
    match view.op:
        case ops.Reshape():
            return build.reshape(new, old.shape)
        case ops.Transpose(perm):
            return inverse_transpose(new, perm)
        case ops.Slice(starts, steps):
            return _with_slice(old, new, starts, steps)
        case ops.Gather(0):
            return build.scatter(old, new, indices)
        case ops.Bitcast():
            return build.apply(ops.Bitcast(old.dtype), new)
    raise UnsupportedError("it writes in place to a broadcast or converted view")


def _with_slice(old: Value, new: Value, starts: Sequence[Dim], steps: Sequence[int]) -> Value:
    """A view in ATen slices one axis, with a positive step."""
    for axis, (start, step, count, size) in enumerate(zip(starts, steps, new.shape, old.shape)):
        if (start, step, count) == (0, 1, size):
            continue
        if step == 1:
            end = start + count
            parts = [build.slice_axis(old, axis, 0, start), new, build.slice_axis(old, axis, end, size - end)]
            return build.concat([x for x in parts if x.shape[axis] != 0] or [old], axis)
        if count == 0:
            return old
        places = build.add(build.mul(build.iota(count), step), start)
        is_new = build.scatter(full([size], 0, BOOL), full([count], 1, BOOL), [places])
        source = build.clamp(build.div(build.sub(build.iota(size), start), step), 0, count - 1)
        is_new = build.reshape(is_new, [size if i == axis else 1 for i in range(old.rank)])
        return build.where(is_new, build.gather(new, [source], axis), old)
    return new
