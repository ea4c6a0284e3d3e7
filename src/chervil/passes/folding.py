"""Work that can be done before any run: on constants, and on sizes."""

from chervil.errors import InputError
from chervil.ir import build, composites, dims, dtypes, ops
from chervil.ir.dtypes import is_code
from chervil.ir.evaluate import evaluate_node
from chervil.ir.graph import CheckFailed, Value
from chervil.ir.partial import folded_sizes
from chervil.passes.constants import array_of, as_given, is_implicit_upcast, is_small, stored
from chervil.passes.engine import rule
from chervil.passes.patterns import CONSTANTS, AnyOf, Cast, Const, Upcast, names

(x,) = names("x")

_ARITHMETIC = (*ops.VIEWS, ops.Elementwise, ops.Cast, ops.Concat, ops.Gather, ops.Reduce, ops.Pad)
_OTHERS = (ops.Sizes, ops.Iota, ops.Bitcast, ops.Scatter, ops.Cumulative, ops.MatMul, ops.Conv, ops.Pool)


@rule(AnyOf(*_ARITHMETIC, *_OTHERS, composites.Softmax, composites.Normalize, composites.Attention, only=CONSTANTS))
def fold_constants(root: Value) -> Value | None:
    """An operator on constants is a constant, unless that is large and takes more memory than they do."""
    if not all(isinstance(as_given(x).op, ops.Constant) for x in root.node.inputs):
        return None
    return None if root.dtype == dtypes.OBJECT or _widens_weights(root) or is_implicit_upcast(root) else _folded(root)


@rule(Cast(Const(x)))
def widen_small_weights(root: Value) -> Value | None:
    """A cast of small quantised weights is a constant. It waits until integer matmuls have been found."""
    return _folded(root) if _widens_weights(root) and is_small(root.type) else None


@rule(Upcast(Const(x)))
def widen_small_vectors(root: Value) -> Value | None:
    """A 16-bit scalar or bias becomes a float32 constant. It waits for recognition, which must know its precision."""
    return None if _is_matrix(root) else _folded(root)


def _widens_weights(root: Value) -> bool:
    return isinstance(root.op, ops.Cast) and is_code(root.node.inputs[0].dtype) and _is_matrix(root)


def _is_matrix(root: Value) -> bool:
    """A scale, a zero point or a bias for each channel has only one axis."""
    return sum(size != 1 for size in root.shape) > 1


def _folded(root: Value) -> Value | None:
    # A view of 16-bit weights would be a float32 copy of them.
    moves_weights = isinstance(root.op, ops.VIEWS) and _is_matrix(root)
    operands = [x if moves_weights else as_given(x) for x in root.node.inputs]
    if not all(isinstance(x.op, ops.Constant) for x in operands) or dims.symbols_of(*root.shape):
        return None
    held = sum(stored(array_of(as_given(x))).size * x.dtype.itemsize for x in set(root.node.inputs))
    if not is_small(root.type) and not dims.at_most(root.type.nbytes, held):
        return None
    try:
        arrays = [array_of(x).astype(y.dtype, copy=False) for x, y in zip(operands, root.node.inputs)]
        return build.constant(evaluate_node(root.node, arrays, {})[0])
    except (KeyError, InputError, CheckFailed):
        return None  # An attribute holds a symbol, or the fault is for the run to report.


@rule(AnyOf(ops.Constant))
def expose_broadcast(root: Value) -> Value | None:
    """A large constant that repeats through a stride of zero is a broadcast of what it stores."""
    array = array_of(root)
    if is_small(root.type) or stored(array).shape == array.shape:
        return None
    return build.broadcast(build.constant(stored(array)), root.shape)


@rule(AnyOf(*_ARITHMETIC, reading=(ops.Sizes, ops.Cast), only=(ops.Sizes, *CONSTANTS)))
def fold_sizes(root: Value) -> Value | None:
    """Exact arithmetic on a few sizes and constants is one tensor of size expressions."""
    sources = (x.node.inputs[0] if isinstance(x.op, ops.Cast) else x for x in root.node.inputs)
    if not any(isinstance(x.op, ops.Sizes) for x in sources):
        return None
    plain = all(dtypes.name_of(x.dtype) in dtypes.NAMES for x in (root, *root.node.inputs))
    return folded_sizes(root.node) if plain else None


RULES = (fold_constants, fold_sizes, expose_broadcast)
LATE_RULES = (widen_small_weights,)
LAST_RULES = (widen_small_vectors,)
