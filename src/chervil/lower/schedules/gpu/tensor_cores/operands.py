"""What matmuls and attention both ask when they choose tensor cores."""

from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dtypes import DType
from chervil.ir.graph import Value
from chervil.ir.target.gpu import GpuTarget
from chervil.ir.target.matrix import MatrixInstruction, Path
from chervil.lower.schedules.gpu.tensor_cores.shared_tiles import has_aligned_chunks
from chervil.lower.select import im2col, views, weights


def instruction_for(schedule: str, dtype: DType, target: GpuTarget, products: int = 1) -> MatrixInstruction | None:
    """TF32's is the one for float32."""
    cores, name = target.tensor_cores, dtypes.name_of(dtype)
    if cores is None or Path(schedule, name, products) in cores.excluded:
        return None
    return next((x for x in cores.instructions if (x.a_type, x.products) == (name, products)), None)


def may_round(target: GpuTarget, operand: Value) -> bool:
    """Whether float32 may be rounded to TF32: if the precision says so, or the model's operand had 16 bits."""
    source, _ = ops.under_views(operand)
    is_widened = isinstance(source.op, ops.Cast) and source.op.implicit and views.is_upcast(source)
    return target.numerics.precision != "exact" or is_widened


def padded_to_chunks(x: Value, axis: int, count: int) -> Value:
    """With zeros, to a multiple of `count` elements."""
    shape = list(x.shape)
    shape[axis] = dims.ceildiv(shape[axis], count) * count
    return build.reshape(im2col.filled(x, axis, count), shape)


def aligned(x: Value) -> Value:
    """`x`, copied unless its chunks can be read where they are. A part of a weight gets a buffer of its own."""
    source, _ = ops.under_views(x)
    is_whole = isinstance(source.op, ops.Constant) and source.type.size == x.type.size
    return x if has_aligned_chunks(x) and (is_whole or not weights.is_constant(x)) else views.stored(x)
