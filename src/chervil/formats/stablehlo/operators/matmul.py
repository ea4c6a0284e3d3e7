"""dot_general, dot and einsum."""

from collections.abc import Sequence
from typing import TypeAlias

from chervil.formats.building.common import merged
from chervil.formats.building.matmul import einsum
from chervil.formats.stablehlo.convert import HloCall, operator
from chervil.formats.stablehlo.operators.bits import is_real
from chervil.ir import build, dtypes
from chervil.ir.dtypes import BOOL, FLOAT32, INT32, DType
from chervil.ir.graph import Value

_Axes: TypeAlias = Sequence[int]


def promoted(a: Value, b: Value, result: DType) -> tuple[Value, Value]:
    """Both operands in the accumulator's type, which is then cast to the result's."""
    types = {a.dtype, b.dtype, result}
    if len(types) == 1 and not dtypes.is_narrow(result) and result != BOOL:
        return a, b
    wide = [dtypes.compute_type(dtype) for dtype in types]
    reals = [dtype for dtype in wide if is_real(dtype)]
    dtype = max([FLOAT32, *reals] if reals else [INT32, *wide], key=lambda dtype: dtype.itemsize)
    return build.cast(a, dtype), build.cast(b, dtype)


@operator("dot_general")
def dot_general(call: HloCall, a: Value, b: Value) -> Value:
    numbers = call["dot_dimension_numbers"]
    left = numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions
    right = numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions

    def suits_the_left(x: Value, inner: _Axes) -> tuple[bool, bool]:
        return not call.region.folder.is_static(x), x.rank - 1 in inner

    # `jnp.einsum` orders operands as it likes. Weights belong on the right, where they are packed once.
    if suits_the_left(a, left[1]) >= suits_the_left(b, right[1]):
        return _contract(call, a, b, *left, *right)
    y = _contract(call, b, a, *right, *left)
    shared, middle = len(left[0]), b.rank - len(right[1])
    return build.transpose(y, [*range(shared), *range(middle, y.rank), *range(shared, middle)])


@operator("dot")
def dot(call: HloCall, a: Value, b: Value) -> Value:
    return _contract(call, a, b, [], [a.rank - 1], [], [0])


def _contract(
    call: HloCall, a: Value, b: Value, a_batch: _Axes, a_inner: _Axes, b_batch: _Axes, b_inner: _Axes
) -> Value:
    """[*batch, *M, *N]. The axes of M stay separate, as they do in a model that uses `matmul`."""
    m_axes = [axis for axis in range(a.rank) if axis not in (*a_batch, *a_inner)]
    n_axes = [axis for axis in range(b.rank) if axis not in (*b_batch, *b_inner)]
    batch, m, k = ([a.shape[axis] for axis in axes] for axes in (a_batch, m_axes, a_inner))
    n, start = [b.shape[axis] for axis in n_axes], len(batch)
    a, b = promoted(a, b, call.dtype)
    a = merged(build.transpose(a, [*a_batch, *m_axes, *a_inner]), start + len(m_axes))
    b = call.region.conform(build.transpose(b, [*b_batch, *b_inner, *n_axes]), (*batch, *k, *n), "an operand")
    b = merged(merged(b, start + len(k)), start, start + len(k))
    a = a if m_axes else build.reshape(a, (*batch, 1, a.shape[-1]))
    b = build.reshape(b, (*batch, *[1] * (a.rank - b.rank), *b.shape[-2:])) if batch else b
    y = build.matmul(a, b) if k else build.mul(a, build.with_rank(b, a.rank))
    return build.cast(build.reshape(y, (*batch, *m, *n)), call.dtype)


@operator("einsum", "unary_einsum", widened=True)
def einsum_(call: HloCall, *operands: Value) -> Value:
    return einsum(call.region, call["einsum_config"], operands)
