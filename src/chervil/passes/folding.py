"""Work that can be done before any run: on constants, and on sizes."""

from chervil.errors import InputError
from chervil.ir import build, composites, dims, ops
from chervil.ir.evaluate import evaluate_node
from chervil.ir.graph import CheckFailed, Value
from chervil.ir.partial import folded_sizes
from chervil.passes.constants import array_of, is_small, stored
from chervil.passes.engine import rule
from chervil.passes.patterns import AnyOf

_VIEWS = (ops.Reshape, ops.Transpose, ops.Slice, ops.Broadcast)
_ARITHMETIC = (*_VIEWS, ops.Elementwise, ops.Cast, ops.Concat, ops.Gather, ops.Reduce, ops.Pad)
_OTHERS = (ops.Sizes, ops.Iota, ops.Scatter, ops.Cumulative, ops.MatMul, ops.Conv, ops.Pool)


@rule(AnyOf(*_ARITHMETIC, *_OTHERS, composites.Softmax, composites.Normalize, composites.Attention))
def fold_constants(root: Value) -> Value | None:
    """An operator on constants is a constant, unless that is large and takes more memory than they do."""
    if not all(isinstance(x.op, ops.Constant) for x in root.node.inputs) or dims.symbols_of(*root.shape):
        return None
    held = sum(stored(array_of(x)).nbytes for x in set(root.node.inputs))
    if not is_small(root.type) and not dims.at_most(root.type.size * root.dtype.itemsize, held):
        return None
    try:
        return build.constant(evaluate_node(root.node, [array_of(x) for x in root.node.inputs], {})[0])
    except (KeyError, InputError, CheckFailed):
        return None  # An attribute holds a symbol, or the fault is for the run to report.


@rule(AnyOf(ops.Constant))
def expose_broadcast(root: Value) -> Value | None:
    """A large constant that repeats through a stride of zero is a broadcast of what it stores."""
    array = array_of(root)
    if is_small(root.type) or stored(array).shape == array.shape:
        return None
    return build.broadcast(build.constant(stored(array)), root.shape)


@rule(AnyOf(*_ARITHMETIC))
def fold_sizes(root: Value) -> Value | None:
    """Exact arithmetic on a few sizes and constants is one tensor of size expressions."""
    symbolic = any(not isinstance(x.op, ops.Constant) for x in root.node.inputs)
    return folded_sizes(root.node) if symbolic else None


RULES = (fold_constants, fold_sizes, expose_broadcast)
