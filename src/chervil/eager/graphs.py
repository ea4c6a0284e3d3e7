"""The graph of an eager operator's key."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

from chervil.eager.operator_key import Layout, OperatorKey
from chervil.ir import build, composites, dtypes, ops
from chervil.ir.build import add, div, elementwise, equal, less, mul, sub, where
from chervil.ir.dims import Dim, Shape, Symbol
from chervil.ir.dtypes import BOOL, INT64
from chervil.ir.graph import Graph, Value, originating
from chervil.lower.select.views import Windows


def graph_of(key: OperatorKey) -> Graph:
    """Its inputs are each operand's storage, and then for each argument an empty tensor of the shape [argument, 0].

    The arguments are the sizes, each operand's open strides, and each operand's offset.
    """
    count = 1 + max(axis for layout in key.operands for axis in layout.axes)
    sizes, strides = [Symbol(f"size{axis}", low=1) for axis in range(count)], list[Symbol]()
    offsets = [Symbol(f"offset{n}") for n in range(len(key.operands))]
    storages = [build.parameter(f"x{n}", x.dtype, [Symbol(f"length{n}")]) for n, x in enumerate(key.operands)]
    shapes = [tuple(sizes[axis] for axis in layout.axes) for layout in key.operands]
    with originating(key.function):
        operands = [_strided(*each, strides) for each in zip(storages, key.operands, shapes, offsets)]
        result = FAMILIES[key.family](key, operands, shapes)
    arguments = [build.parameter(symbol.name, BOOL, (symbol, 0)) for symbol in (*sizes, *strides, *offsets)]
    return Graph((*storages, *arguments), (result,), ("result",))


def _strided(x: Value, layout: Layout, shape: Shape, offset: Symbol, strides: list[Symbol]) -> Value:
    """The operand as a view of its storage, with size 1 where it repeats. Its open strides join `strides`."""
    for size, step in zip(shape, layout.steps):
        if step in "+-":
            strides.append(Symbol(f"stride{len(strides)}"))
            # Windows as long as the storage, one at each stride: the only view whose steps may be symbols.
            *outer, length = x.shape
            ones = (1,) * len(outer)
            stride = strides[-1] if step == "+" else -strides[-1]
            windows = build.apply(Windows((*outer, size), (*ones, length), (*ones, stride), (*ones, 1)), x)
            x = build.reshape(windows, (*outer, size, length))
    x = build.slice_axis(x, x.rank - 1, offset, shape[-1] if layout.steps[-1] == "1" else 1)
    return build.reshape(x, [1 if step == "0" else size for size, step in zip(shape, layout.steps)])


def _widened(key: OperatorKey, operands: Sequence[Value]) -> list[Value]:
    return [build.cast(build.cast(x, key.dtype), dtypes.compute_type(key.dtype)) for x in operands]


def _elementwise(key: OperatorKey, operands: Sequence[Value], shapes: Sequence[Shape]) -> Value:
    result = ELEMENTWISE[key.function](*_widened(key, operands))
    return build.broadcast(result if result.dtype == BOOL else build.cast(result, key.dtype), shapes[0])


def _where(key: OperatorKey, operands: Sequence[Value], shapes: Sequence[Shape]) -> Value:
    return build.broadcast(where(*operands), shapes[0])


def _reduce(key: OperatorKey, operands: Sequence[Value], shapes: Sequence[Shape]) -> Value:
    x = build.broadcast(reduce(mul, _widened(key, operands)), shapes[0])
    result = build.mean(x, key.axes) if key.function == "mean" else build.reduce(_REDUCE[key.function], x, key.axes)
    return build.cast(result, key.dtype)


def _softmax(key: OperatorKey, operands: Sequence[Value], shapes: Sequence[Shape]) -> Value:
    return build.apply(composites.Softmax(*key.axes), build.broadcast(build.cast(operands[0], key.dtype), shapes[0]))


def _matmul(key: OperatorKey, operands: Sequence[Value], shapes: Sequence[Shape]) -> Value:
    a, b = (build.broadcast(build.cast(x, key.dtype), x.shape[:-2] + s[-2:]) for x, s in zip(operands, shapes))
    product = build.matmul(a, b)
    return build.broadcast(product, shapes[0][:-2] + product.shape[-2:])


def _gather(key: OperatorKey, operands: Sequence[Value], shapes: Sequence[Shape]) -> Value:
    x, *indices = map(build.broadcast, operands, shapes)
    return build.gather(x, [i if i.dtype.kind == "i" else build.cast(i, INT64) for i in indices], *key.axes)


def _differs(a: Value, b: Value | Dim) -> Value:
    return build.logical_not(equal(a, b))


def _rounded_up(rest: Value, b: Value) -> Value:
    """Whether the division toward zero that left this remainder went past the floor."""
    return elementwise("and", _differs(rest, 0), elementwise("xor", less(rest, 0), less(b, 0)))


def _floor_divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "u":
        return div(a, b)
    rest = elementwise("rem", a, b)
    excess = build.cast(_rounded_up(rest, b), a.dtype)
    if dtypes.is_integer(a.dtype):
        return sub(div(a, b), excess)
    # floor(a / b) would be one too high where the quotient rounds up to a whole number, as in 1 // 0.1.
    near, quotient = sub(div(sub(a, rest), b), excess), div(a, b)
    whole = elementwise("floor", near)
    whole = where(less(0.5, sub(near, whole)), add(whole, 1), whole)
    zero = where(less(0, quotient), 0, quotient)  # with the quotient's sign
    return where(equal(b, 0), quotient, where(equal(near, 0), zero, whole))


def _modulo(a: Value, b: Value) -> Value:
    rest = elementwise("rem", a, b)
    if a.dtype.kind == "u":
        return rest
    moved = where(_rounded_up(rest, b), add(rest, b), rest)
    if dtypes.is_integer(a.dtype):
        return moved
    return where(equal(rest, 0), where(less(b, 0), build.constant(-0.0, a.dtype), 0), moved)


def _integer_power(bits: int, x: Value, exponent: Value) -> Value:
    """By squaring, for exponents of so many bits."""
    result = build.constant(1, x.dtype)
    for bit in range(min(bits, dtypes.bits_of(x.dtype) - (x.dtype.kind == "i"))):
        result = where(equal(elementwise("and", exponent, 1 << bit), 0), result, mul(result, x))
        x = mul(x, x)
    return result


ELEMENTWISE: Mapping[str, Callable[..., Value]] = {
    **{name: partial(elementwise, name) for name in ops.SIGNATURES if name != "where"},
    "cast": lambda x: x,
    "ne": _differs,
    "floordiv": _floor_divide,
    "mod": _modulo,
    "pow_below_64": partial(_integer_power, 6),
    "pow_of_integers": partial(_integer_power, 64),
}
_REDUCE: Mapping[str, ops.Reduction] = {"sum": "add", "max": "max", "min": "min"}
FAMILIES = {
    "elementwise": _elementwise,
    "where": _where,
    "reduce": _reduce,
    "softmax": _softmax,
    "matmul": _matmul,
    "gather": _gather,
}
