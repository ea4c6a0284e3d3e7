"""Fourier transforms, which run on the host, and the complex numbers between them and a model's real outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from chervil.errors import UnsupportedError
from chervil.formats.building.arithmetic import hypot
from chervil.formats.building.common import expect_rank, full, pad_or_crop, picked
from chervil.formats.building.converters import Registry
from chervil.formats.building.hosted import fourier_transform
from chervil.formats.building.region import Region
from chervil.formats.tensorflow.program import ComplexType
from chervil.formats.tensorflow.registry import OPERATORS, Converter, Handle, Item, TfCall
from chervil.frozen import frozen
from chervil.ir import build, dtypes
from chervil.ir.build import add, div, elementwise, mul, sub
from chervil.ir.dtypes import OBJECT
from chervil.ir.graph import Value
from chervil.ir.ops import expect


@frozen
class Complex(Handle):
    real: Value
    imag: Value

    def captured(self, inner: Region) -> "Complex":
        return Complex(inner.capture(self.real), inner.capture(self.imag))


# The converters for nodes that take or give complex numbers.
ON_COMPLEX: Registry[Converter] = Registry(lambda convert: convert)
# Of those, the ones whose result is real.
GIVING_REALS = ("Angle", "ComplexAbs", "Imag", "Real", "IRFFT", "IRFFT2D", "IRFFT3D", "Rank", "Shape", "Size")


def convert(call: TfCall, *operands: Item | None) -> Item | Sequence[Item]:
    if any(isinstance(x, Value) and x.dtype == OBJECT for x in operands):  # how an unknown type is declared
        raise UnsupportedError("an input of the model cannot be complex; give its real and imaginary parts")
    if call.op not in ON_COMPLEX:
        raise UnsupportedError("it is not supported for complex numbers")
    return ON_COMPLEX[call.op](call, *operands)


def _complex(x: Complex | Value) -> Complex:
    return x if isinstance(x, Complex) else Complex(x, full(x.shape, 0, x.dtype))


@ON_COMPLEX.register("Const")
def constant(call: TfCall) -> Complex:
    array = call["value"].array
    return Complex(build.constant(array.real.copy()), build.constant(array.imag.copy()))


@ON_COMPLEX.register("Cast", "CAST")
def cast(call: TfCall, x: Complex | Value) -> Item | Sequence[Item]:
    z, wanted = _complex(x), call["DstT"]
    if not isinstance(wanted, ComplexType):
        return OPERATORS[call.op].convert(call, z.real)
    return Complex(build.cast(z.real, wanted.part), build.cast(z.imag, wanted.part))


@ON_COMPLEX.register(
    *("Add", "AddN", "AddV2", "Neg", "Sub", "Sum", "Mean", "ZerosLike", "Select", "SelectV2", "Fill", "BroadcastTo"),
    *("Concat", "ConcatV2", "ExpandDims", "Gather", "GatherV2", "MirrorPad", "Pack", "Pad", "PadV2", "Reshape"),
    *("ReverseV2", "Roll", "Slice", "Split", "SplitV", "Squeeze", "StridedSlice", "Tile", "Transpose", "Unpack"),
    *("CONCATENATION", "RESHAPE"),
)
def linear(call: TfCall, *operands: Item | None) -> list[Complex]:
    """These treat the real and the imaginary part alike."""

    def part(name: str) -> Sequence[Value]:
        found = OPERATORS[call.op].convert(call, *(getattr(x, name) if isinstance(x, Complex) else x for x in operands))
        return found if isinstance(found, Sequence) else [found]  # type: ignore[return-value, list-item]

    return list(map(Complex, part("real"), part("imag")))


@ON_COMPLEX.register("Rank", "Shape", "Size")
def measure(call: TfCall, z: Complex) -> Item | Sequence[Item]:
    return OPERATORS[call.op].convert(call, z.real)


def _conjugate(z: Complex) -> Complex:
    return Complex(z.real, elementwise("neg", z.imag))


def _product(a: Complex, b: Complex) -> Complex:
    return Complex(sub(mul(a.real, b.real), mul(a.imag, b.imag)), add(mul(a.real, b.imag), mul(a.imag, b.real)))


def _quotient(a: Complex, b: Complex) -> Complex:
    magnitude = hypot(b.real, b.imag)
    rotated = _product(a, _conjugate(Complex(div(b.real, magnitude), div(b.imag, magnitude))))
    return Complex(div(rotated.real, magnitude), div(rotated.imag, magnitude))


_FORMULAS: Mapping[str, Callable[..., Item]] = {
    "Complex": lambda real, imag: Complex(*(build.broadcast(x, add(real, imag).shape) for x in (real, imag))),
    "ComplexAbs": lambda z: hypot(z.real, z.imag),
    "Conj": _conjugate,
    "Exp": lambda z: Complex(*(mul(build.exp(z.real), elementwise(f, z.imag)) for f in ("cos", "sin"))),
    "Imag": lambda z: z.imag,
    "Mul": _product,
    "Real": lambda z: z.real,
    "Square": lambda z: _product(z, z),
    "RealDiv": _quotient,
    "Div": _quotient,
}


@ON_COMPLEX.register(*_FORMULAS)
def formula(call: TfCall, *operands: Item) -> Item:
    return _FORMULAS[call.op](*operands)


@ON_COMPLEX.register("Angle")
def angle(call: TfCall, z: Complex) -> Item | Sequence[Item]:
    return OPERATORS["Atan2"].convert(replace(call, op="Atan2"), z.imag, z.real)


@ON_COMPLEX.register(*(f"{kind}FFT{axes}" for kind in ("", "I", "R", "IR") for axes in ("", "2D", "3D")))
def fourier(call: TfCall, signal: Complex | Value, fft_length: Value | None = None) -> Item:
    kind, _, suffix = call.op.partition("FFT")
    count, inverse, is_real = int(suffix[:1] or 1), "I" in kind, "R" in kind
    parts = [signal.real, signal.imag] if isinstance(signal, Complex) else [signal]
    expect_rank(parts[0], count)
    expect(dtypes.is_float(parts[0].dtype), f"a signal must be floats, not {parts[0].type}")
    lengths = call.region.sizes(fft_length, "fft_length") if fft_length else parts[0].shape[-count:]
    expect(len(lengths) == count, f"fft_length must have {count} elements, not {len(lengths)}")
    last = parts[0].rank - 1
    x = build.concat([build.reshape(part, (*part.shape, 1)) for part in parts], last + 1)
    # A real transform halves the last axis. That step comes first, and in the inverse last.
    steps = list(enumerate(lengths, last + 1 - count))
    for axis, length in steps if inverse else reversed(steps):
        if length == 1 and axis < last:  # TFLite writes a transform along one axis so
            x = pad_or_crop(x, [(0, 1 - size if i == axis else 0) for i, size in enumerate(x.shape)])
        else:
            x = fourier_transform(call.region, x, axis, length, inverse, is_real and axis == last)
    return picked(x, last + 1, 0) if inverse and is_real else Complex(picked(x, last + 1, 0), picked(x, last + 1, 1))
