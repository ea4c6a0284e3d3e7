"""Derives the positions at which a mask is set, as inequalities between an element's indices."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from chervil.ir import dims, ops, scalars
from chervil.ir.dims import Dim, Shape, Symbol
from chervil.ir.dtypes import BOOL, INT32, INT64, Array
from chervil.ir.graph import Value
from chervil.ir.strides import broadcast_index, unpermuted

# Of a tensor's elements, in NumPy.
Test: TypeAlias = Callable[[Array], Array]
# Conditions that all hold: each Dim is at least 0, and None stands for one that is not understood.
Conditions: TypeAlias = list[Dim | None]

_NEVER: Conditions = [-1]
_MAX_STEPS = 200
_MAX_OFFSET = 1 << 24  # so that no sum with a position wraps
_SUMS: dict[str, Callable[..., Dim]] = {"add": lambda a, b: a + b, "sub": lambda a, b: a - b, "neg": lambda a: -a}


class MaskReader:
    """An index has a Dim for each axis. Positions are taken to fit int32."""

    def __init__(self) -> None:
        self._steps = 0
        self._unknowns: dict[tuple[Value, Shape], Symbol] = {}

    def conditions(self, x: Value, index: Shape, test: Test) -> Conditions:
        """The element passes the test exactly when all these hold."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            return [None]
        if (inner := _source_index(x, index)) is not None:
            return self.conditions(x.node.inputs[0], inner, test)
        if isinstance(x.op, ops.Constant):
            return _band(np.asarray(test(x.op.array)), index)
        if isinstance(x.op, ops.Cast):
            return self.conditions(x.node.inputs[0], index, lambda array: test(scalars.cast(array, x.dtype)))
        return self._of_function(x, index, test) if isinstance(x.op, ops.Elementwise) else [None]

    def _of_function(self, x: Value, index: Shape, test: Test) -> Conditions:
        def of(operand: Value, test: Test) -> Conditions:
            return self.conditions(operand, broadcast_index(index, operand.shape), test)

        function, operands = x.op.label, x.node.inputs
        if function == "where":
            first, second = (of(y, test) for y in operands[1:])
            if first == _NEVER:
                return of(operands[0], np.logical_not) + second
            return of(operands[0], np.asarray) + first if second == _NEVER else [None]
        if x.dtype == BOOL:
            if_false, if_true = map(bool, test(np.array([False, True])))
            if if_false == if_true:
                return [] if if_true else _NEVER
            if function == ("and" if if_true else "or"):
                return of(operands[0], test) + of(operands[1], test)
            is_choice = any(ops.under_views(y)[0].op.label in ("where", "cast") for y in operands) and function == "eq"
            if function in ops.COMPARISONS and operands[0].dtype in (INT32, INT64) and not is_choice:
                a, b = (self._number(y, broadcast_index(index, y.shape)) for y in operands)
                if function == "eq":
                    return [a - b, b - a] if if_true else [None]
                margin = b - a - (function == "lt")
                return [margin if if_true else -1 - margin]
        numbers = {y: y.op.array.reshape(()) for y in operands if isinstance(y.op, ops.Constant) and y.type.size == 1}
        if len(free := [y for y in operands if y not in numbers]) != 1:
            return [None]

        def composed(array: Array) -> Array:
            result = scalars.elementwise(function, *(numbers.get(y, array) for y in operands))
            return test(np.asarray(result, x.dtype))

        return of(free[0], composed)

    def _number(self, x: Value, index: Shape) -> Dim:
        """An integer element. One that depends on data is an opaque symbol."""
        self._steps += 1
        found = self._position(x, index) if self._steps <= _MAX_STEPS and x.dtype in (INT32, INT64) else None
        if found is not None:
            return found
        return self._unknowns.setdefault((x, index), Symbol(f"$element{len(self._unknowns)}", None))

    def _position(self, x: Value, index: Shape) -> Dim | None:
        if (inner := _source_index(x, index)) is not None:
            return self._number(x.node.inputs[0], inner)
        match x.op:
            case ops.Iota():
                return index[0]
            case ops.Sizes((size,)):
                return size
            case ops.Constant(array):
                return _progression(array, index)
            case ops.Gather(axis):
                source, *indices = x.node.inputs
                end = axis + x.rank - source.rank + len(indices)
                chosen = [self._number(y, broadcast_index(index[axis:end], y.shape)) for y in indices]
                is_forward = all(dims.at_most(0, number) for number in chosen)
                return self._number(source, (*index[:axis], *chosen, *index[end:])) if is_forward else None
            case ops.Cast() | ops.Elementwise("add" | "sub" | "neg"):
                terms = [self._number(y, broadcast_index(index, y.shape)) for y in x.node.inputs]
                if dims.symbols_of(*terms).isdisjoint(self._unknowns.values()):
                    return terms[0] if isinstance(x.op, ops.Cast) else _SUMS[x.op.label](*terms)
        return None


def _source_index(x: Value, index: Shape) -> Shape | None:
    """Where an element of a view lies in its operand, unless the view splits or merges axes."""
    old = x.node.inputs[0].shape if isinstance(x.op, ops.VIEWS) else ()
    match x.op:
        case ops.Broadcast() if all(size in (1, new) for size, new in zip(old, x.shape)):
            return broadcast_index(index, old)
        case ops.Transpose(perm):
            return unpermuted(index, perm)
        case ops.Slice(starts, steps):
            return tuple(start + step * at for start, step, at in zip(starts, steps, index))
        case ops.Reshape() if [size for size in old if size != 1] == [size for size in x.shape if size != 1]:
            places = (at for size, at in zip(x.shape, index) if size != 1)
            return tuple(0 if size == 1 else next(places) for size in old)
    return None


def _progression(array: Array, index: Shape) -> Dim | None:
    """The element of a scalar, or of a vector that is evenly spaced."""
    places = [at for size, at in zip(array.shape, index) if size != 1]
    if len(places) > 1 or not array.size or not -_MAX_OFFSET < array.min() <= array.max() < _MAX_OFFSET:
        return None
    first, steps = int(array.item(0)), np.diff(array.ravel())
    return first if not places else first + int(steps[0]) * places[0] if (steps == steps[0]).all() else None


def _band(passes: Array, index: Shape) -> Conditions:
    """For a constant: the diagonals between which it passes, if it is a band matrix."""
    if passes.all() or not passes.any():
        return [] if passes.all() else _NEVER
    matrix = passes.reshape(-1, passes.shape[-1])
    rows, columns = matrix.shape
    if (passes.ndim > 2 and rows != passes.shape[-2]) or not np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):
        return [None]
    diagonals = np.flatnonzero(np.concatenate([matrix[:0:-1, 0], matrix[0]])) - (rows - 1)
    low, high = int(diagonals[0]), int(diagonals[-1])
    if high - low + 1 != len(diagonals):
        return [None]
    diagonal = index[-1] - (index[-2] if rows > 1 else 0)
    return [*[diagonal - low] * (low > 1 - rows), *[high - diagonal] * (high < columns - 1)]
