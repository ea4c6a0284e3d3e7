"""Elementwise functions and casts, and the broadcasts that StableHLO wants before them."""

from collections.abc import Sequence

from chervil.errors import UnsupportedError
from chervil.formats.stablehlo.writing.syntax import integers
from chervil.formats.writing import functions
from chervil.formats.writing.expansions import computed_as
from chervil.formats.writing.translation import native, shaped, typed
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Dim
from chervil.ir.graph import Graph, Node, TensorType, Value

_NAMES = (
    {name: name for name in ("floor", "ceil", "sqrt", "log", "tan", "tanh", "abs", "add", "and", "or", "xor", "not")}
    | {"round": "round_nearest_even", "exp": "exponential", "log1p": "log_plus_one", "sigmoid": "logistic"}
    | {"sin": "sine", "cos": "cosine", "neg": "negate", "sub": "subtract", "mul": "multiply", "shl": "shift_left"}
    | {"div": "divide", "rem": "remainder", "pow": "power", "min": "minimum", "max": "maximum", "where": "select"}
)
_POINTWISE = (ops.Elementwise, ops.Cast, *ops.VIEWS)
_MAX_STEPS = 6


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    """For a scalar, or a value of the shape's rank."""
    if x.shape == tuple(shape):
        return x
    result, axes = shaped(x, shape), integers(range(x.rank))
    if not dims.symbols_of(*x.shape, *shape):
        return native("broadcast_in_dim", result, x, broadcast_dimensions=axes)
    same = integers(axis for axis, size in enumerate(x.shape) if size == shape[axis])
    attributes = {"broadcast_dimensions": axes, "known_nonexpanding_dimensions": same}
    return native("dynamic_broadcast_in_dim", result, x, build.sizes(shape), **attributes)


def is_decisive_division(graph: Graph, node: Node) -> bool:
    """Whether a float quotient is soon rounded or compared, so that its last bit can change a result altogether."""
    if node.op != ops.Elementwise("div") or not dtypes.is_float(node.output.dtype):
        return False
    nodes = {node}
    for _ in range(_MAX_STEPS):
        nodes = {y for x in nodes for y in graph.users.get(x.output, ()) if isinstance(y.op, _POINTWISE)}
        if any(x.op.label in ("floor", "ceil", "round") or x.output.dtype.kind in "biu" for x in nodes):
            return True
    return False


def elementwise(graph: Graph, node: Node, function: str) -> Value:
    x, kind = node.inputs[0], node.types[0]
    if is_decisive_division(graph, node):
        # XLA would multiply by the reciprocal of a divisor that repeats, and 41 / 41 would be less than 1.
        return _pointwise("divide", x, native("optimization_barrier", kind, broadcast_to(node.inputs[1], kind.shape)))
    if function in ops.COMPARISONS:
        direction = f"#stablehlo<comparison_direction {function.upper()}>"
        return native(
            "compare", kind, *(broadcast_to(y, kind.shape) for y in node.inputs), comparison_direction=direction
        )
    if dtypes.is_integer(kind.dtype):
        if function in ("div", "rem"):
            return functions.integer_division(
                function, x, node.inputs[1], lambda a, b: _pointwise(_NAMES[function], a, b)
            )
        if function in ("shl", "shr"):
            name = _NAMES.get(function) or f"shift_right_{'arithmetic' if kind.dtype.kind == 'i' else 'logical'}"
            return functions.shift(function, x, node.inputs[1], lambda a, b: _pointwise(name, a, b))
        if function == "abs" and kind.dtype.kind == "u":
            return x
    if function in _NAMES:
        return _pointwise(_NAMES[function], *node.inputs)
    if kind.dtype != dtypes.compute_type(kind.dtype):
        return computed_as(node, dtypes.FLOAT32)
    if function == "atan":
        return _pointwise("atan2", x, build.constant(1, x.dtype))
    if function == "erf" and not dims.symbols_of(*x.shape):  # a consumer that knows the name has a faster way
        formula = functions.FORMULAS["erf"]
        return native("composite", kind, x, name='"chlo.erf"', version="1 : i32", decomposition=formula)
    return functions.FORMULAS[function](x)


def cast(x: Value, dtype: dtypes.DType) -> Value:
    if dtypes.name_of(dtype) == "float8_e8m0fnu":
        raise UnsupportedError("a cast to float8_e8m0fnu, whose minimum XLA turns into NaN")
    return functions.cast(x, dtype, lambda y, to: native("convert", typed(y, to), y))


def _pointwise(name: str, *operands: Value) -> Value:
    shape = ops.lined_up(*(x.shape for x in operands))
    return native(name, TensorType(operands[-1].dtype, shape), *(broadcast_to(x, shape) for x in operands))
