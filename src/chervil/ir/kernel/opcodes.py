"""The operations of the kernel IR, each with its signature and meaning."""

from enum import StrEnum, auto
from typing import Literal, NamedTuple, Self


class OpSignature(NamedTuple):
    """A type is a dtype's name, a type variable ("T" or "U"), "index", or "literal": a constant int32 scalar."""

    operands: tuple[str, ...]
    result: str = "T"
    t_kinds: str = "biuf"  # the NumPy kinds that T may have
    scalar: Literal["operands", "result", None] = None  # all else has the same number of lanes
    targets: tuple[str, ...] = ("cpu", "gpu", "fragment")  # the kinds of target that have it


_CPU, _GPU = ("cpu",), ("gpu", "fragment")
_FLOAT_FUNCTION = OpSignature(("T",), t_kinds="f")
_ARITHMETIC = OpSignature(("T", "T"), t_kinds="iuf")
_BITWISE = OpSignature(("T", "T"), t_kinds="biu")
_SHIFT = OpSignature(("T", "T"), t_kinds="iu")
_COMPARISON = OpSignature(("T", "T"), "bool")
_PAIRWISE = OpSignature(("T", "T"), t_kinds="f", targets=_CPU)
_INTEGER_DOT = OpSignature(("int32",) * 3, "int32", targets=_CPU)
_BYTE_DOT = _INTEGER_DOT._replace(targets=("cpu", "gpu"))
_PACKING = OpSignature(("float32",) * 2, "int32", targets=("gpu",))
_GPU_FLOAT32 = OpSignature(("float32",), "float32", targets=("gpu",))
_FLOAT_DOT = OpSignature(("float32",) * 3, "float32", targets=_CPU)


class Opcode(StrEnum):
    """The function of a `Compute`. One with no meaning of its own is the graph's elementwise function of that name."""

    signature: OpSignature
    meaning: str

    def __new__(cls, value: str, signature: OpSignature = _ARITHMETIC, meaning: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_, member.signature, member.meaning = value, signature, meaning
        return member

    __repr__ = str.__repr__  # Enum's is slow, and a kernel's name is a hash of its repr

    ADD = "add", _ARITHMETIC
    SUB = "sub", _ARITHMETIC
    MUL = "mul", _ARITHMETIC
    DIV = "div", _ARITHMETIC, "On integers, undefined for a zero divisor or an overflow."
    REM = "rem", _ARITHMETIC, "On integers, undefined where `div` is."
    MIN = "min", _ARITHMETIC, "The second operand when either is NaN."
    MAX = "max", _ARITHMETIC, "The second operand when either is NaN."
    FMA = "fma", OpSignature(("T",) * 3, t_kinds="iuf"), "a * b + c, rounded once or twice."
    NEG = "neg", OpSignature(("T",), t_kinds="iuf")
    ABS = "abs", OpSignature(("T",), t_kinds="iuf")
    AND = "and", _BITWISE
    OR = "or", _BITWISE
    XOR = "xor", _BITWISE
    NOT = "not", OpSignature(("T",), t_kinds="biu")
    SHL = "shl", _SHIFT, "Undefined unless the count is from 0 to below the width."
    SHR = "shr", _SHIFT, "Undefined where `shl` is."
    EQ = "eq", _COMPARISON
    LT = "lt", _COMPARISON
    LE = "le", _COMPARISON
    WHERE = "where", OpSignature(("bool", "T", "T"))

    POW = "pow", OpSignature(("T", "T"), t_kinds="f")
    FLOOR = "floor", _FLOAT_FUNCTION
    CEIL = "ceil", _FLOAT_FUNCTION
    ROUND = "round", _FLOAT_FUNCTION
    SQRT = "sqrt", _FLOAT_FUNCTION
    EXP = "exp", _FLOAT_FUNCTION
    LOG = "log", _FLOAT_FUNCTION
    LOG1P = "log1p", _FLOAT_FUNCTION
    ERF = "erf", _FLOAT_FUNCTION
    TANH = "tanh", _FLOAT_FUNCTION
    SIN = "sin", _FLOAT_FUNCTION
    COS = "cos", _FLOAT_FUNCTION
    TAN = "tan", _FLOAT_FUNCTION
    ASIN = "asin", _FLOAT_FUNCTION
    ACOS = "acos", _FLOAT_FUNCTION
    ATAN = "atan", _FLOAT_FUNCTION
    SINH = "sinh", _FLOAT_FUNCTION
    COSH = "cosh", _FLOAT_FUNCTION
    ASINH = "asinh", _FLOAT_FUNCTION
    ACOSH = "acosh", _FLOAT_FUNCTION
    ATANH = "atanh", _FLOAT_FUNCTION

    CAST = "cast", OpSignature(("T",), "U"), "The graph's Cast."
    BITCAST = "bitcast", OpSignature(("T",), "U", "iuf"), "The same bits as another type of their size."
    TRUNCATE = "truncate", OpSignature(("float32",), "int32"), "A cast that is undefined out of range."
    WIDEN_FLOAT16 = "widen_float16", OpSignature(("uint16",), "float32", targets=_GPU), "From a float16's bits."
    PACK_FLOAT16 = "pack_float16", _PACKING, "The bits of both as float16, the first in the low half. Ties go to even."
    PACK_BFLOAT16 = "pack_bfloat16", _PACKING, "Likewise, as bfloat16."
    ROUND_TF32 = (
        "round_tf32",
        OpSignature(("float32",), "int32", targets=("gpu",)),
        "Its bits, with 10 bits of fraction. Ties go away from 0.",
    )
    EXP2 = "exp2", _GPU_FLOAT32, "Within 2 units in the last place. A subnormal result is 0."

    LANE = "lane", OpSignature((), "index"), "Each lane's number, from 0."
    SPLAT = "splat", OpSignature(("T",), scalar="operands"), "The operand in every lane."
    PACK = "pack", OpSignature(("T",), scalar="operands", targets=_GPU), "Takes an operand for each lane."
    ROTATE = "rotate", OpSignature(("T", "literal")), "Moves each lane down by the literal, cyclically."
    INTERLEAVE = (
        "interleave",
        OpSignature(("T", "T", "literal"), targets=_CPU),
        "Their low halves, or with 1 their high.",
    )
    ADD_PAIRS = "add_pairs", _PAIRWISE, "In each four lanes, or two: the sums of neighbours of a, then those of b."
    EXTRACT = "extract", OpSignature(("T", "literal"), scalar="result", targets=_GPU), "The lane of that number."
    FIRST = "first", OpSignature(("T",), scalar="result"), "Lane 0."
    ANY = "any", OpSignature(("bool",), "bool", scalar="result"), "Whether any lane is true."

    # A dot takes (a, b, sum), where each lane of a and b packs several numbers, and adds their products to the sum.
    DOT_UINT8 = "dot_uint8", _BYTE_DOT, "Four uint8 by four int8."
    DOT_UINT8_SMALL = "dot_uint8_small", _INTEGER_DOT, "Four uint8 by four int8 that must be from -64 to 64."
    DOT_UINT8_PAIRS = "dot_uint8_pairs", _INTEGER_DOT, "Four uint8 below 128 by four int8, into two int16 that wrap."
    DOT_INT8 = "dot_int8", _BYTE_DOT, "Four int8 by four int8."
    DOT_INT16 = "dot_int16", _INTEGER_DOT, "Two int16 by two int16."
    DOT_BFLOAT16 = "dot_bfloat16", _FLOAT_DOT, "Two bfloat16 by two. It may flush subnormals, and round sums to odd."
    MMLA_INT8 = "mmla_int8", _INTEGER_DOT, "Lane 2i + j of four sums takes half i of a by half j of b, as eight int8."
    WIDEN_BYTES = "widen_bytes", OpSignature(("int16",), "int32", targets=_CPU), "Two packed int8 as two int16."


class AtomicOp(StrEnum):
    """The function of an `Atomic`. COMPARE_EXCHANGE takes (expected, new), and the others one operand."""

    ADD = auto()
    MIN = auto()
    MAX = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    EXCHANGE = auto()
    COMPARE_EXCHANGE = auto()
