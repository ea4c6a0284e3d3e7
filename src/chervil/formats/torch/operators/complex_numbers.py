"""Complex tensors, as far as rotary embeddings and spectrograms use them, and Fourier transforms."""

from collections.abc import Sequence

from chervil.errors import UnsupportedError
from chervil.formats.building.arithmetic import atan2
from chervil.formats.building.common import axis_of, full, pad_or_crop, picked, unsqueezed
from chervil.formats.building.hosted import fourier_transform
from chervil.formats.building.windows import split_padding
from chervil.formats.torch.formulas import Number
from chervil.formats.torch.registry import AtenCall, Complex, operator
from chervil.ir import build, dims
from chervil.ir.build import add, div, elementwise, mul, sub
from chervil.ir.dims import Dim
from chervil.ir.graph import Value


def pair_of(call: AtenCall, x: Number | Complex) -> Complex:
    real, imag = (x.real, x.imag) if isinstance(x, Complex) else (x, 0)
    return Complex(call.lift(real), call.lift(imag))


def product(call: AtenCall, x: Number | Complex, other: Number | Complex) -> Complex:
    a, b = pair_of(call, x), pair_of(call, other)
    return Complex(sub(mul(a.real, b.real), mul(a.imag, b.imag)), add(mul(a.real, b.imag), mul(a.imag, b.real)))


@operator("view_as_complex", shares="always", complex="pairs")
def view_as_complex(call: AtenCall, x: Value) -> Value:
    return x


@operator("view_as_real", shares="always", complex="stored")
def view_as_real(call: AtenCall, x: Value) -> Value:
    return x


@operator("real", "imag", shares="always", complex="stored")
def part(call: AtenCall, x: Value) -> Value:
    return picked(x, x.rank - 1, int(call.op == "imag")) if call.operand and call.operand.is_complex else x


@operator("complex", complex="pairs")
def complex_(call: AtenCall, real: Value, imag: Value) -> Complex:
    return Complex(real, imag)


@operator("polar", complex="pairs")
def polar(call: AtenCall, radius: Value, angle: Value) -> Complex:
    return Complex(mul(radius, elementwise("cos", angle)), mul(radius, elementwise("sin", angle)))


@operator("angle", complex="pairs")
def angle_(call: AtenCall, x: Value | Complex) -> Value:
    pair = pair_of(call, x)
    return atan2(pair.imag, pair.real if isinstance(x, Complex) else add(pair.real, 0.0))


@operator("conj_physical", "_conj_physical", shares="untracked", complex="pairs")
def conjugate(call: AtenCall, x: Value | Complex) -> Value | Complex:
    return Complex(x.real, elementwise("neg", x.imag)) if isinstance(x, Complex) else x


def _transformed(call: AtenCall, x: Value, dim: int, length: Dim, inverse: bool, onesided: bool) -> Value:
    """Along an axis of x, which has a last axis of 1 or 2 for its parts. Nothing is divided by the length."""
    y = fourier_transform(call.region, x, axis_of(dim, x.rank - 1), length, inverse, onesided)
    return mul(y, length) if inverse else y


def _normalized(x: Value, count: Dim, normalization: int) -> Value:
    """By nothing, by the root of the count, or by the count."""
    size = build.scalar(count, x.dtype)
    return div(x, build.sqrt(size) if normalization == 1 else size) if normalization else x


@operator("_fft_r2c", complex="stored")
def real_to_complex(call: AtenCall, x: Value, dim: Sequence[int], normalization: int, onesided: bool) -> Value:
    y = _transformed(call, unsqueezed(x, -1), dim[-1], x.shape[dim[-1]], False, onesided)
    for axis in dim[:-1]:
        y = _transformed(call, y, axis, x.shape[axis], False, False)
    return _normalized(y, dims.product(x.shape[axis] for axis in dim), normalization)


@operator("_fft_c2c", complex="stored")
def complex_to_complex(call: AtenCall, x: Value, dim: Sequence[int], normalization: int, forward: bool) -> Value:
    for axis in dim:
        x = _transformed(call, x, axis, call.shape[axis], not forward, False)
    return _normalized(x, dims.product(call.shape[axis] for axis in dim), normalization)


@operator("_fft_c2r", complex="stored")
def complex_to_real(call: AtenCall, x: Value, dim: Sequence[int], normalization: int, last_dim_size: Dim) -> Value:
    for axis in dim[:-1]:
        x = _transformed(call, x, axis, call.shape[axis], True, False)
    y = build.reshape(_transformed(call, x, dim[-1], last_dim_size, True, True), call.shape)
    return _normalized(y, dims.product(call.shape[axis] for axis in dim), normalization)


@operator("fft_fft", "fft_ifft", "fft_rfft", "fft_irfft", complex="stored")
def fft(call: AtenCall, x: Value, n: Dim | None = None, dim: int = -1, norm: str | None = None) -> Value:
    parts = call.lift(x if call.operand and call.operand.is_complex else unsqueezed(x, -1))
    axis, inverse, onesided = axis_of(dim, parts.rank - 1), "_i" in call.op, "rfft" in call.op
    length = call.shape[axis] if inverse else n or parts.shape[axis]
    kept = length // 2 + 1 if inverse and onesided else length
    parts = pad_or_crop(parts, [(0, kept - size if i == axis else 0) for i, size in enumerate(parts.shape)])
    y = _transformed(call, parts, axis, length, inverse, onesided)
    y = _normalized(y, length, 1 if norm == "ortho" else 2 * (inverse != (norm == "forward")))
    return build.reshape(y, call.shape) if inverse and onesided else y


@operator("stft", complex="stored")
def stft(
    call: AtenCall,
    x: Value,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Value:
    if (call.operand and call.operand.is_complex) or (window and window.rank > 1) or align_to_window:
        raise UnsupportedError("a complex signal or window, or align_to_window, is not supported")
    hop, width = hop_length or n_fft // 4, win_length or n_fft
    starts = mul(build.iota((x.shape[-1] - n_fft) // hop + 1, 0, 2), hop)
    frames = build.gather(call.lift(x), [add(starts, build.iota(n_fft, 1, 2))], x.rank - 1)
    weights = call.lift(window) if window else full([width], 1, frames.dtype)
    frames = mul(frames, build.pad(weights, [split_padding(n_fft - width, is_upper=True)]))
    y = _transformed(call, unsqueezed(frames, -1), -1, n_fft, False, onesided is not False)
    return build.move_axis(_normalized(y, n_fft, int(normalized)), -2, -3)
