"""Prints arithmetic for WGSL and GLSL, which have only 32-bit types. It uses WGSL's names, which GLSL defines.

A small integer lives in a 32-bit register. A 64-bit one is two words, and so is a float64, which is only moved.
"""

import math
import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from importlib import resources

import numpy as np

from chervil.devices.gpu.printer import ARITHMETIC, BITWISE, COMPARISONS, SourcePrinter
from chervil.ir.dtypes import BOOL, FLOAT32, DType
from chervil.ir.kernel import Opcode, Register

_UINT32: DType = np.dtype(np.uint32)
_OPERATORS = ARITHMETIC | BITWISE
_FLOAT_BUILTINS = (Opcode.NEG, Opcode.ABS, Opcode.FLOOR, Opcode.CEIL, Opcode.ROUND, Opcode.SQRT, Opcode.FMA)
_ZEROS = ("tasks >> 31u", "first_site >> 31u")
_HUGE = 8e37  # just below 2^126
_INT64_FORMS = {
    **{name: f"{name}64({{0}}, {{1}})" for name in (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.SHL)},
    **{name: f"{name}_{{sign}}64({{0}}, {{1}})" for name in (Opcode.DIV, Opcode.SHR, Opcode.LT)},
    **{name: f"{{0}} {operator} {{1}}" for name, operator in BITWISE.items()},
    Opcode.REM: "sub64({0}, mul64(div_{sign}64({0}, {1}), {1}))",
    Opcode.FMA: "add64(mul64({0}, {1}), {2})",
    Opcode.NEG: "neg64({0})",
    Opcode.ABS: "abs64({0})",
    Opcode.NOT: "~{0}",
    Opcode.EQ: "(({0}.x ^ {1}.x) | ({0}.y ^ {1}.y)) == 0u",
    Opcode.LE: "!lt_{sign}64({1}, {0})",
    Opcode.MIN: "select({1}, {0}, lt_{sign}64({0}, {1}))",
    Opcode.MAX: "select({1}, {0}, lt_{sign}64({1}, {0}))",
}


def with_helpers(text: str, package: str, file: str) -> str:
    """The text, after those functions of a file that it needs."""
    helpers, needed = _helpers(package, file), [text]
    for part in needed:
        needed += [x for name, x in helpers.items() if f"{name}(" in part and x not in needed]
    return "\n".join([*(x for x in helpers.values() if x in needed), text])


@cache
def _helpers(package: str, file: str) -> dict[str, str]:
    text = resources.files(package).joinpath(file).read_text("utf-8")
    return {match[1]: match[0] for match in re.finditer(r"(?ms)^\w+ (\w+)\(.*?^}\n", text)}


def scalar_type(dtype: DType) -> str:
    return "bool" if dtype == BOOL else "vec2u" if dtype.itemsize == 8 else f"{dtype.kind}32"


def literal_bits(number: float, dtype: DType) -> int:
    return int(np.array(number, dtype).view(f"uint{8 * dtype.itemsize}")) if dtype.kind == "f" else int(number) % 2**64


def wrapped(expression: str, dtype: DType) -> str:
    """A 32-bit result, wrapped to a small type's range."""
    if dtype == BOOL or (spare := 32 - 8 * dtype.itemsize) <= 0:
        return expression
    return f"((({expression}) << {spare}u) >> {spare}u)"


class ShaderPrinter(SourcePrinter):
    """The launch's arguments `tasks` and `first_site` are in scope, and neither is negative."""

    conjunction: str

    @abstractmethod
    def bitcast(self, name: str, old: DType, new: DType) -> str: ...

    def compute(self, result: Register, opcode: Opcode, operands: Sequence[Register]) -> str:
        if opcode == Opcode.EXTRACT:
            return f"{self.name(operands[0])}[{operands[1].literal}]"
        names, dtype = [self.name(x) for x in operands], operands[-1].dtype
        match opcode:
            case Opcode.WHERE:
                return f"select({names[2]}, {names[1]}, {names[0]})"
            case Opcode.BITCAST:
                return self.bitcast(names[0], dtype, result.dtype)
            case Opcode.WIDEN_FLOAT16:
                return f"widen_float16({names[0]})"
            case Opcode.TRUNCATE:
                return f"i32({names[0]})"
            case Opcode.CAST:
                return self._cast(names[0], dtype, result.dtype)
            case Opcode.ABS if dtype.kind == "u":
                return names[0]
        if dtype.itemsize == 8:
            assert dtype.kind != "f"
            return _INT64_FORMS[opcode].format(*names, sign=dtype.kind)
        if dtype == FLOAT32:
            return self._float_operation(opcode, operands)
        return self._integer_operation(opcode, names, dtype)

    def opaque(self, x: Register, position: int = 0) -> str:
        """A float that the compiler knows nothing about."""
        return f"opaque({self.name(x)}, {_ZEROS[position % 2]})"

    def _float_operation(self, opcode: Opcode, operands: Sequence[Register]) -> str:
        def compare(operator: str, left: Register, right: Register) -> str:
            """A compiler may assume that there is no NaN, but not that it knows the bits."""
            unknown = dict.fromkeys(self.name(x) for x in (left, right) if x.literal is None or math.isnan(x.literal))
            tests = [] if left is right and operator != "<" else [f"({self.name(left)} {operator} {self.name(right)})"]
            return self.conjunction.join(tests + [f"!is_nan({name})" for name in unknown]) or "true"

        first, last = operands[0], operands[-1]
        if opcode in COMPARISONS:
            return compare(COMPARISONS[opcode], first, last)
        if opcode in (Opcode.MIN, Opcode.MAX):
            wins = compare("<", first, last) if opcode == Opcode.MIN else compare("<", last, first)
            return f"select({self.name(last)}, {self.name(first)}, {wins})"
        # WGSL lets a compiler regroup sums and take x * 0 or x - x for 0, which it cannot with unknown operands.
        opaque = [self.opaque(x, position) for position, x in enumerate(operands)]
        if opcode == Opcode.DIV and (last.literal is None or abs(last.literal) > _HUGE):
            # A discrete GPU multiplies by the reciprocal, and takes one that is subnormal for 0.
            return " / ".join(f"select({x}, {x} * 0.25, abs({opaque[1]}) > {_HUGE})" for x in opaque)
        if opcode in _OPERATORS:
            return f" {_OPERATORS[opcode]} ".join(opaque)
        if opcode == Opcode.FMA and any(x.literal is not None for x in operands[:2]):
            return f"fma({', '.join(opaque)})"
        assert opcode in _FLOAT_BUILTINS, opcode
        return f"{'-' if opcode == Opcode.NEG else opcode}({', '.join(map(self.name, operands))})"

    def _integer_operation(self, opcode: Opcode, names: Sequence[str], dtype: DType) -> str:
        a, b = names[0], names[-1]
        if opcode in COMPARISONS or (dtype == BOOL and opcode == Opcode.XOR):
            return f"{a} {COMPARISONS.get(opcode, '!=')} {b}"
        forms = {
            **{name: f"{a} {operator} {b}" for name, operator in _OPERATORS.items()},
            **{name: f"{name}({', '.join(names)})" for name in (Opcode.MIN, Opcode.MAX, Opcode.ABS)},
            Opcode.REM: f"{a} - {a} / {b} * {b}",  # some drivers get the sign of % wrong
            Opcode.SHL: f"{a} << u32({b})",
            Opcode.SHR: f"{a} >> u32({b})",
            Opcode.NEG: f"{scalar_type(dtype)}(0) - {a}",
            Opcode.NOT: f"{'!' if dtype == BOOL else '~'}{a}",
            Opcode.FMA: f"{a} * {names[len(names) // 2]} + {b}",
        }
        return wrapped(forms[opcode], dtype)

    def _cast(self, name: str, old: DType, new: DType) -> str:
        if new == BOOL:
            if old == FLOAT32:
                return f"({self.bitcast(name, old, _UINT32)} << 1u) != 0u"
            return f"({name}.x | {name}.y) != 0u" if old.itemsize == 8 else f"{name} != {scalar_type(old)}(0)"
        if old == FLOAT32:
            return f"f32_to_{new.kind}{8 * new.itemsize}({name})"
        if old.itemsize == 8:
            low = wrapped(f"{scalar_type(new)}({name}.x)", new)
            return f"{old.kind}64_to_f32({name})" if new == FLOAT32 else name if new.itemsize == 8 else low
        if new.itemsize == 8:
            return f"vec2u(u32({name}), {f'u32({name} >> 31u)' if old.kind == 'i' else '0u'})"
        return wrapped(f"{scalar_type(new)}({name})", new)
