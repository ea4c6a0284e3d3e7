"""MatMul, Gemm and Einsum."""

from chervil.formats.building.common import expect_rank, onto
from chervil.formats.building.matmul import einsum, matmul
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build, dtypes
from chervil.ir.graph import Value


@operator("MatMul")
def matmul_(call: OnnxCall, a: Value, b: Value) -> Value:
    return matmul(a, b)


@operator("Gemm")
def gemm(call: OnnxCall, a: Value, b: Value, c: Value | None = None) -> Value:
    expect_rank(a, *((1, None) if call.version >= 29 else (2, 2)))
    expect_rank(b, 2, 2)
    a = build.move_axis(a, -1, -2) if call["transA"] and a.rank > 1 else a
    y = matmul(a, build.move_axis(b, 1, 0) if call["transB"] else b)
    alpha, beta = call["alpha"], call["beta"]
    dtype = a.dtype if dtypes.is_float(a.dtype) or (alpha.is_integer() and beta.is_integer()) else dtypes.FLOAT64

    def scaled(x: Value, factor: float) -> Value:
        return build.cast(x, dtype) if factor == 1 else build.mul(build.cast(x, dtype), factor)

    y = build.add(scaled(y, alpha), onto(scaled(c, beta), y.shape)) if c and beta else scaled(y, alpha)
    return build.cast(y, a.dtype)


@operator("Einsum")
def einsum_(call: OnnxCall, *operands: Value) -> Value:
    return einsum(call.region, call["equation"], operands)
