"""Constants, ranges and random numbers."""

from collections.abc import Sequence
from typing import Any

from chervil.errors import UnsupportedError
from chervil.formats.building.hosted import random_numbers
from chervil.formats.building.indexing import top_k_of
from chervil.formats.torch.formulas import Number
from chervil.formats.torch.registry import AtenCall, lifted, operator
from chervil.ir import build, dtypes
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT64, INT64
from chervil.ir.graph import Value

_FORMS = ("{}", "{}_like", "new_{}")


@operator(*(form.format(name) for name in ("zeros", "ones", "empty") for form in _FORMS), "zero")
@operator("empty_strided", "new_empty_strided", "empty_permuted")
def constant(call: AtenCall, like: Any, **sizes: Any) -> Value:
    """An empty tensor holds zeros."""
    return build.broadcast(lifted(int("ones" in call.op), call.dtype), call.shape)


@operator(*(form.format("full") for form in _FORMS), "fill")
def full(
    call: AtenCall, like: Any, size: Sequence[Dim] = (), fill_value: Number | None = None, value: Number = 0
) -> Value:
    return build.broadcast(lifted(value if fill_value is None else fill_value, call.dtype), call.shape)


@operator("scalar_tensor")
def scalar_tensor(call: AtenCall, number: Number) -> Value:
    return lifted(number, call.dtype)


@operator("arange")
def arange(call: AtenCall, first: Number, end: Number | None = None, step: Number = 1) -> Value:
    start = 0 if end is None else first
    is_whole = not any(isinstance(x, float | Value) for x in (start, step))
    dtype = INT64 if is_whole or not dtypes.is_float(call.dtype) else FLOAT64
    positions = build.cast(build.iota(call.shape[0]), dtype)
    positions = positions if step == 1 else build.mul(positions, lifted(step, dtype))
    return positions if start == 0 else build.add(positions, lifted(start, dtype))


@operator("linspace")
def linspace(call: AtenCall, start: Number, end: Number, steps: Dim) -> Value:
    """Each half is counted from its own end, as in PyTorch."""
    if not dtypes.is_float(call.dtype):
        raise UnsupportedError("integers are not supported")
    low, high, places = call.lift(start), call.lift(end), build.iota(steps)
    step = build.div(build.sub(high, low), build.maximum(call.lift(steps - 1), 1))
    rising = build.add(low, build.mul(step, call.lift(places)))
    falling = build.sub(high, build.mul(step, call.lift(build.sub(steps - 1, places))))
    return build.where(build.less(places, build.maximum(build.sizes([steps // 2], ()), 1)), rising, falling)


@operator("eye")
def eye(call: AtenCall, n: Dim, m: Dim | None = None) -> Value:
    return build.broadcast(build.equal(build.iota(n, 0, 2), build.iota(n if m is None else m, 1, 2)), call.shape)


@operator("rand", "rand_like", "randn", "randn_like", is_random=True)
def random(call: AtenCall, like: Any, generator: None = None) -> Value:
    return random_numbers(call.region, "normal" if "randn" in call.op else "uniform", call.shape, call.dtype)


@operator("randperm", is_random=True)
def randperm(call: AtenCall, n: Dim, generator: None = None) -> Value:
    return top_k_of(call.region, random_numbers(call.region, "uniform", [n], call.compute_type), 0, n)[1]


@operator("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", shares="no_op")
@operator("native_dropout")
def dropout(call: AtenCall, x: Value, p: float, train: bool | None) -> list[Value]:
    if train is not False and p:
        raise UnsupportedError("dropout in training mode is not supported; call the module's `eval()`")
    return [x, build.broadcast(build.constant(True), x.shape)]
