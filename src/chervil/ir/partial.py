"""Partial evaluation: what is known of a value before a run, as a constant or as elements that are dims."""

from collections.abc import Callable, Container, Iterator, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from chervil.errors import InputError
from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, ops, scalars
from chervil.ir.dims import Dim, Expr
from chervil.ir.dtypes import BOOL, INT64, Array, DType
from chervil.ir.evaluate import evaluate_node
from chervil.ir.graph import Check, Node, TensorType, Value, sorted_nodes

# The maximum size of a tensor of dims, and of one that is computed from constants.
SMALL = 128
_MAX_FOLDED = 1 << 24
# Only a range at least this wide is assumed, since each size outside it costs a compilation.
_ASSUMABLE = 1 << 24


@frozen
class Unknown:
    """An element that only a run can tell, by the first value that holds it and its row-major position there."""

    value: Value
    position: int


@frozen
class _Ratio:
    """A float. A `rounded` one is only the float nearest to the ratio, which still has its floor and its ceiling."""

    numerator: Dim
    denominator: int = 1
    rounded: bool = False


_Element: TypeAlias = int | Expr | _Ratio | Unknown | None

_INTEGER: dict[str, Callable[..., Dim]] = {
    "neg": lambda a: -a,
    "abs": lambda a: dims.maximum(a, -a),
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": dims.truncdiv,
    "rem": lambda a, b: a - b * dims.truncdiv(a, b),
    "min": dims.minimum,
    "max": dims.maximum,
    "eq": dims.equal,
    "lt": dims.less,
    "le": lambda a, b: 1 - dims.less(b, a),
}
_LOGICAL: dict[str, Callable[..., Dim]] = {
    **_INTEGER,
    "and": dims.minimum,
    "or": dims.maximum,
    "xor": lambda a, b: 1 - dims.equal(a, b),
    "not": lambda a: 1 - a,
}


def symbolic_value(value: Value) -> Array | None:
    """A small integer or bool tensor as an object array of dims. For many values, use one `Folder`."""
    return Folder().symbolic(value)


def folded_sizes(node: Node) -> Value | None:
    """The result of a node as one `Sizes` or `Constant`, cast if it is not int64, when its operands have that form."""

    def is_folded(x: Value) -> bool:
        return isinstance(x.node.inputs[0].op if isinstance(x.op, ops.Cast) else x.op, ops.Sizes | ops.Constant)

    if node.op.is_effect or node.checks or not node.inputs or not all(map(is_folded, node.inputs)):
        return None
    if isinstance(node.op, ops.Cast) and isinstance(node.inputs[0].op, ops.Sizes):
        return None
    found = symbolic_value(node.output)
    return None if found is None else build.cast(build.sizes(list(found.flat), found.shape), node.output.dtype)


class Folder:
    """Evaluates values and remembers them, so that the cost over a whole graph is linear.

    int64 arithmetic on sizes is taken not to overflow. Arithmetic in a narrower type or a float folds only where it
    is exact; with `assume`, also where it is exact for all but rare sizes, and the callback gets that condition.
    """

    def __init__(self, assume: Callable[[Check], None] | None = None) -> None:
        self._assume = assume
        self._is_static: dict[Node, bool] = {}
        self._arrays: dict[Node, Array | None] = {}
        self._elements: dict[Value, Array] = {}

    def static(self, value: Value) -> Array | None:
        if not self.is_static(value):
            return None
        for node in sorted_nodes([value.node], skip=self._arrays):
            self._arrays[node] = _evaluated(node, [self._arrays[x.node] for x in node.inputs])
        return self._arrays[value.node]

    def symbolic(self, value: Value) -> Array | None:
        found = None if dtypes.is_float(value.dtype) else self.elements(value)
        return None if found is None or any(isinstance(x, Unknown) for x in found.flat) else found

    def elements(self, value: Value) -> Array | None:
        """Like `symbolic`, with an `Unknown` for each element that is not a dim. None when the value is not small."""
        if not _is_small(value.type):
            return None
        for x in _pending(value, self._elements, self._operands):
            found = self._fold(x)
            for position, element in enumerate(found.flat):
                if element is None:
                    found.flat[position] = Unknown(x, position)
            self._elements[x] = found
        return self._elements[value]

    def is_static(self, value: Value) -> bool:
        for node in sorted_nodes([value.node], skip=self._is_static):
            may_vary = node.op.is_effect or isinstance(node.op, ops.Input) or node.checks
            elements = node.op.elements if isinstance(node.op, ops.Sizes) else ()
            closed = not may_vary and not dims.symbols_of(*node.output.shape, *elements)
            self._is_static[node] = closed and all(self._is_static[x.node] for x in node.inputs)
        return self._is_static[value.node]

    def _operands(self, x: Value) -> Sequence[Value]:
        followed = not x.op.is_effect and not x.node.checks and all(_is_small(a.type) for a in x.node.inputs)
        return x.node.inputs if followed and not self.is_static(x) else ()

    def _fold(self, x: Value) -> Array:
        shape = [dims.evaluate(size, {}) for size in x.shape]
        if dtypes.is_narrow(x.dtype):
            return np.full(shape, None)
        if (array := self.static(x)) is not None:
            return _mapped(_ratio_of if dtypes.is_float(x.dtype) else int, scalars.widened(array).astype(object))
        if (total := self._uniform_sum(x)) is not None:
            return np.full(shape, total, object)
        operands = [self._elements[operand] for operand in self._operands(x)]
        match x.op:
            case ops.Sizes(elements):
                return np.array(elements, object).reshape(shape)
            case _ if not operands:
                pass
            case ops.Elementwise(function):
                return _mapped(lambda *items: self._apply(function, x.node.inputs[-1].dtype, items), *operands)
            case ops.Cast(dtype):
                return _mapped(lambda item: self._cast(item, x.node.inputs[0].dtype, dtype), *operands)
            case ops.Reduce(function, axes) if operands[0].size:
                rows = np.moveaxis(operands[0], axes, range(len(axes))).reshape(-1, *shape)
                combined = partial(_mapped, lambda *two: self._apply(function, x.dtype, two))
                return np.array(reduce(combined, rows), object)
            case ops.Gather():
                if all(isinstance(index, int) for indices in operands[1:] for index in indices.flat):
                    return _moved(x, operands[:1], [indices.astype(INT64) for indices in operands[1:]])
            case ops.Reshape() | ops.Transpose() | ops.Broadcast() | ops.Slice() | ops.Concat() | ops.Pad():
                return _moved(x, operands, [])
        return np.full(shape, None)

    def _uniform_sum(self, x: Value) -> Dim | None:
        """Of an integer that is broadcast to any size, as in a mask of ones."""
        if not isinstance(x.op, ops.Reduce) or x.op.function != "add" or not dtypes.is_integer(x.dtype):
            return None
        (summed,) = x.node.inputs
        source = ops.under_views(summed)[0]
        if source.type.size != 1 or (array := self.static(source)) is None:
            return None
        return self._integer(array.item() * dims.product(summed.shape[axis] for axis in x.op.axes), x.dtype)

    def _apply(self, function: str, dtype: DType, items: Sequence[Any]) -> _Element:
        if function == "where" and isinstance(items[0], int):
            chosen: _Element = items[1] if items[0] else items[2]
            return chosen
        if all(isinstance(item, _Ratio) for item in items):
            return self._apply_to_floats(function, dtype, items)
        if not all(isinstance(item, int | Expr) for item in items):
            return None
        if all(isinstance(item, int) for item in items):
            return int(scalars.elementwise(function, *(np.array(item, dtype) for item in items)))
        # Dims cancel n / n to 1, where a run gives 0 for n = 0.
        if function in ("div", "rem") and not self._holds(1, _INTEGER["abs"](items[1])):
            return None
        rule = dims.select if function == "where" else (_LOGICAL if dtype == BOOL else _INTEGER).get(function)
        return None if rule is None else self._integer(rule(*items), dtype)

    def _apply_to_floats(self, function: str, dtype: DType, items: Sequence[_Ratio]) -> _Element:
        a, b = items[0], items[-1]
        if function in ("floor", "ceil"):
            return _Ratio((dims.floordiv if function == "floor" else dims.ceildiv)(a.numerator, a.denominator))
        if a.rounded or b.rounded:
            return None
        left, right = a.numerator * b.denominator, b.numerator * a.denominator
        if function in ops.COMPARISONS:
            return _INTEGER[function](left, right)
        if function in ("neg", "abs"):
            return _Ratio(_INTEGER[function](a.numerator), a.denominator)
        if function == "mul":
            return self._float(a.numerator * b.numerator, a.denominator * b.denominator, dtype)
        if function in ("add", "sub", "min", "max"):
            return self._float(_INTEGER[function](left, right), a.denominator * b.denominator, dtype)
        if function == "div" and isinstance(right, int) and right > 0:
            return self._float(left, right, dtype)
        return None

    def _cast(self, item: Any, source: DType, dtype: DType) -> _Element:
        if isinstance(item, Unknown):
            widens = dtypes.is_integer(source) and dtypes.is_integer(dtype) and np.can_cast(source, dtype)
            return item if widens else None
        ratio = item if isinstance(item, _Ratio) else _Ratio(item)
        if dtypes.is_float(dtype):
            return None if ratio.rounded else self._float(ratio.numerator, ratio.denominator, dtype)
        if dtype == BOOL:
            return 1 - dims.equal(ratio.numerator, 0)
        whole = ratio.numerator if ratio.denominator == 1 else dims.truncdiv(ratio.numerator, ratio.denominator)
        return self._integer(whole, dtype)

    def _integer(self, dim: Dim, dtype: DType) -> Dim | None:
        if not _is_simple(dim):
            return None
        if dtype == BOOL or (dtype == INT64 and isinstance(dim, Expr)):
            return dim
        return dim if self._within(dim, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) else None

    def _float(self, numerator: Dim, denominator: int, dtype: DType) -> _Ratio | None:
        if dtype.itemsize < 4 or denominator > _ASSUMABLE or not _is_simple(numerator):
            return None
        limit = 2 << np.finfo(dtype).nmant
        # Times 0.3, whose numerator has 24 bits, hardly any size would be exact.
        if isinstance(numerator, Expr) and max(map(abs, numerator.terms.values())) > limit >> 14:
            return None
        is_dyadic = denominator & (denominator - 1) == 0
        return _Ratio(numerator, denominator, not is_dyadic) if self._within(numerator, -limit, limit) else None

    def _within(self, dim: Dim, low: int, high: int) -> bool:
        if low <= -_ASSUMABLE:
            return self._holds(low, dim) and self._holds(dim, high)
        return dims.at_most(low, dim) and dims.at_most(dim, high)

    def _holds(self, low: Dim, high: Dim) -> bool:
        check = Check(low, "at_most", high, "a size in shape arithmetic", assumed=True)
        verdict = check.decided()
        if verdict is None and self._assume:
            self._assume(check)
            return True
        return bool(verdict)


def _pending(root: Value, done: Container[Value], operands: Callable[[Value], Sequence[Value]]) -> Iterator[Value]:
    """The values not yet done, operands first. The caller adds each to `done` before it asks for the next."""
    stack = [root]
    while stack:
        if stack[-1] in done:
            stack.pop()
        elif missing := [x for x in operands(stack[-1]) if x not in done]:
            stack += missing
        else:
            yield stack.pop()


def _is_small(x: TensorType) -> bool:
    return all(isinstance(size, int) and size <= SMALL for size in (*x.shape, x.size))


def _is_simple(dim: Dim) -> bool:
    """Far from overflow, and short: repeated products would otherwise grow without end."""
    terms = dim.terms if isinstance(dim, Expr) else {}
    return dims.is_short(dim) and all(len(monomial) <= 8 and abs(c) < 1 << 48 for monomial, c in terms.items())


def _ratio_of(number: float) -> _Ratio | None:
    return _Ratio(*Fraction(number).as_integer_ratio()) if np.isfinite(number) else None


def _mapped(function: Callable[..., _Element], *operands: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.array(np.frompyfunc(function, len(operands), 1)(*operands), object)


def _evaluated(node: Node, operands: Sequence[Array | None]) -> Array | None:
    arrays = [array for array in operands if array is not None]
    is_view = isinstance(node.op, ops.Constant | ops.Reshape | ops.Transpose | ops.Slice)
    too_large = not is_view and not dims.at_most(node.output.type.size, _MAX_FOLDED)
    if too_large or len(arrays) < len(operands):
        return None
    try:
        return evaluate_node(node, arrays, {})[0]
    except (InputError, KeyError):  # an index out of range is for the run to report; a KeyError names a symbol
        return None


def _moved(x: Value, sources: Sequence[Array], indices: Sequence[Array]) -> Array:
    """The elements of an operator that only moves them, found by running it on their positions."""
    pool = np.concatenate([source.ravel() for source in sources])
    starts = np.cumsum([0, *(source.size for source in sources)])
    positions = [start + np.arange(source.size).reshape(source.shape) for start, source in zip(starts, sources)]
    operands = [*positions, *indices]
    picked = _evaluated(Node(x.op, map(build.constant, operands)), operands)
    if picked is None:
        return np.full([dims.evaluate(size, {}) for size in x.shape], None)
    return pool[picked.ravel()].reshape(picked.shape)
