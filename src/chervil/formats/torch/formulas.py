"""The values of PyTorch's symbolic numbers. SymPy's text, and a guard's Python, are parsed and never run."""

import ast
import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial, reduce
from typing import Any, TypeAlias

from chervil.errors import InputError, ModelError, UnsupportedError
from chervil.formats.building.region import Region
from chervil.formats.torch.program import Formula
from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim, Expr, Symbol
from chervil.ir.dtypes import FLOAT64, INT64
from chervil.ir.graph import Value

# A truth value is 0 or 1. A float that depends on symbols is a float64 scalar.
Number: TypeAlias = Dim | float | Value

_MAX_TEXT = 1 << 20
_MAX_EXPONENT = 8
_MAX_INTEGER = 1 << 64
# PyTorch traces with sizes of at least 2, and lets 0 and 1 through.
_ASSUMED_MINIMUM = 2

# Each function on integers, and its name for floats.
_FUNCTIONS: Mapping[str, tuple[Callable[..., Dim], str]] = {
    "Add": (lambda a, b: a + b, "add"),
    "Sub": (lambda a, b: a - b, "sub"),
    "Mul": (lambda a, b: a * b, "mul"),
    "Max": (dims.maximum, "max"),
    "Min": (dims.minimum, "min"),
    "And": (dims.minimum, ""),
    "Or": (dims.maximum, ""),
    "FloorDiv": (dims.floordiv, ""),
    "CeilDiv": (dims.ceildiv, ""),
    "Mod": (dims.mod, ""),
    "Eq": (dims.equal, "eq"),
    "Lt": (dims.less, "lt"),
}
_SYNONYMS = {
    "Mult": "Mul",
    "CleanDiv": "FloorDiv",
    "PythonMod": "Mod",
    "max": "Max",
    "min": "Min",
    "abs": "Abs",
    "sym_max": "Max",
    "sym_min": "Min",
    "BitAnd": "And",
    "BitOr": "Or",
    "sym_not": "Not",
    "Equality": "Eq",
    "Unequality": "NotEq",
    "StrictLessThan": "Lt",
    "LessThan": "LtE",
    "StrictGreaterThan": "Gt",
    "GreaterThan": "GtE",
    "PowByNatural": "Pow",
    "FloatPow": "Pow",
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv", "Rational"), "Div"),
    **dict.fromkeys(("ToFloat", "sym_float"), "float"),
    **dict.fromkeys(("TruncToInt", "sym_int", "int"), "trunc"),
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "ceiling": "ceil",
    "RoundToInt": "round",
    "_sym_sqrt": "sqrt",
}


class Unbound(Exception):
    """A formula has a symbol whose value is not known yet."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


class Symbols:
    """The value of each symbol in a region. `ranges` are those that the program was exported for."""

    def __init__(self, region: Region, ranges: Mapping[str, tuple[int | None, int | None]]) -> None:
        self._region, self._ranges = region, ranges
        self._values: dict[str, Number] = {}
        self._memo: dict[str, Number] = {}
        self._inputs: Mapping[tuple[str, ...], Value | Number] = {}

    def inside(self, region: Region) -> "Symbols":
        inner = Symbols(region, self._ranges)
        inner._values = {name: x for name, x in self._values.items() if not isinstance(x, Value)}
        return inner

    def number(self, item: int | Formula) -> Number:
        """Raises Unbound."""
        if not isinstance(item, Formula):
            return item
        if item.text not in self._memo:
            self._memo[item.text] = self._evaluated(item.text)
        return self._memo[item.text]

    def size(self, item: int | Formula) -> Dim | None:
        """None if only the node that it is for can tell."""
        try:
            return self._integer("trunc", self.number(item))
        except Unbound:
            return None

    def bind(self, item: int | Formula, value: Number, what: str) -> None:
        """Solves the formula for its new symbol. With none, the value must be the formula's."""
        try:
            self.number(item)
        except Unbound as unbound:
            assert isinstance(item, Formula)
            self._values[unbound.name] = solved = self._solved(item, unbound.name, value)
            low, high = self._ranges.get(unbound.name, (None, None))
            if isinstance(solved, int | Expr) and low is not None and low > _ASSUMED_MINIMUM:
                self._region.require(low, "at_most", solved, f"the exported range of {what}")
            if isinstance(solved, int | Expr) and high is not None and high < 1 << 48:
                self._region.require(solved, "at_most", high, f"the exported range of {what}")
        if isinstance(value, int | Expr):
            self._region.require(value, "equals", self._integer("trunc", self.number(item)), what)

    def guard(self, code: str, inputs: Mapping[tuple[str, ...], Value | Number]) -> None:
        """Refuses the runs for which tracing would have taken another path."""
        if ".stride()" not in code and ".storage_offset()" not in code:  # an engine's inputs have no layout
            self._inputs = inputs
            try:
                holds = self._integer("trunc", self._evaluated(code))
            except Unbound as unbound:
                raise UnsupportedError(f"the guard {code!r:.200} reads the unknown {unbound.name}") from None
            self._region.forbid(1 - holds, InputError(f"the program was exported for inputs where {code}"), False)

    def _solved(self, formula: Formula, name: str, value: Number) -> Number:
        if not isinstance(value, int | Expr) or formula.kind == "as_sym_bool":  # a new truth value is Eq(u0, 1)
            return value
        self._values[name] = unknown = Symbol("$$unknown", None)
        try:
            form = self._integer("trunc", self._evaluated(formula.text))
        finally:
            del self._values[name]
        if not isinstance(slope := dims.stride_of(form, unknown), int) or not slope:
            raise Unbound(name)
        return (value - dims.substitute(form, {unknown: 0})) // slope

    def _evaluated(self, text: str) -> Number:
        try:
            return self._value(_parsed(text))
        except (SyntaxError, ValueError, TypeError, IndexError, OverflowError, RecursionError, MemoryError) as error:
            raise ModelError(f"the size {text!r:.200} is not valid ({type(error).__name__})") from None

    def _value(self, node: ast.expr) -> Number:
        match node:
            case ast.Constant(int() | float() as number):
                return int(number) if isinstance(number, bool) else number
            case ast.Name("true" | "false" as truth):
                return int(truth == "true")
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
                if name not in self._values:
                    raise Unbound(name)
                return self._values[name]
            case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))]):
                return float(digits)
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
                found = self._input(tensor)
                return found.shape[axis] if isinstance(found, Value) else found
            case ast.Subscript():
                return self._input(node)
            case ast.Call(ast.Name("Piecewise"), pairs):
                cases = [list(map(self._value, pair.args)) for pair in pairs if isinstance(pair, ast.Call)]
                return reduce(lambda rest, case: self._apply("If", case[1], case[0], rest), cases[-2::-1], cases[-1][0])
            case ast.Call(ast.Name(function) | ast.Attribute(_, function), operands):
                return self._apply(function.removeprefix("OpaqueUnaryFn_"), *map(self._value, operands))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._apply(type(op).__name__, self._value(left), self._value(right))
            case ast.Compare(left, [first, *others], [middle, *rest]):
                parts = ast.Compare(left, [first], [middle]), ast.Compare(middle, others, rest)
                return self._apply("And", *map(self._value, parts))
            case ast.UnaryOp(unary, operand):
                return self._apply(type(unary).__name__, self._value(operand))
            case ast.BoolOp(logical, operands):
                return self._apply(type(logical).__name__, *map(self._value, operands))
            case ast.IfExp(test, body, otherwise):
                return self._apply("If", *map(self._value, (test, body, otherwise)))
        raise UnsupportedError(f"a size cannot hold {ast.unparse(node)!r:.80}")

    def _input(self, node: ast.expr) -> Value | Number:
        """A guard names one as in L['batch']['ids']. The parts of *args are the parameters args_0, args_1, ..."""
        path, text = list[str](), ast.unparse(node)
        while isinstance(node, ast.Subscript | ast.Attribute):
            path.insert(0, node.attr if isinstance(node, ast.Attribute) else str(getattr(node.slice, "value", "")))
            node = node.value
        for candidate in (path, ["_".join(path[:2]), *path[2:]], path[1:]):
            if tuple(candidate) in self._inputs:
                return self._inputs[tuple(candidate)]
        raise Unbound(text)

    def _apply(self, function: str, *operands: Any) -> Number:
        function, a = _SYNONYMS.get(function, function), operands[0]
        apply, b = self._apply, operands[-1]
        match function:
            case _ if function in _FUNCTIONS:
                return reduce(partial(self._binary, function), operands)  # type: ignore[no-any-return]
            case "Integer" | "Identity" | "UAdd":
                return apply("Add", a, 0)
            case "USub" | "Not":
                return apply("Sub", int(function == "Not"), a)
            case "Abs":
                return apply("Max", a, apply("USub", a))
            case "Gt":
                return apply("Lt", b, a)
            case "NotEq" | "GtE" | "LtE":
                return apply("Not", apply({"NotEq": "Eq", "GtE": "Lt", "LtE": "Gt"}[function], a, b))
            case "ModularIndexing":
                return apply("Mod", apply("FloorDiv", *operands[:2]), b)
            case "If" | "Where" | "sym_ite":
                return apply("Add", b, apply("Mul", a, apply("Sub", operands[1], b)))
            case "Pow" if isinstance(b, int) and 0 <= b <= _MAX_EXPONENT:
                return apply("Mul", 1, *[a] * b)
            case "floor" | "ceil" | "trunc" | "round":
                return self._integer(function, a)
            case "float":
                return self._folded(_real(a))
            case "Div" | "Pow":
                return self._folded(build.elementwise(function.lower(), _real(a), _real(b)))
            case _ if function in ops.FLOAT_FUNCTIONS:
                return self._folded(build.elementwise(function, _real(a)))
        raise UnsupportedError(f"the function {function} is not supported in a size")

    def _binary(self, function: str, a: Number, b: Number) -> Number:
        on_integers, on_floats = _FUNCTIONS[function]
        if isinstance(a, int | Expr) and isinstance(b, int | Expr):
            result = on_integers(a, b)
            if max(map(abs, dims.terms_of(result).values()), default=0) > _MAX_INTEGER:
                raise OverflowError
            return result if dims.is_short(result) else self._region.named(result + _MARGIN) - _MARGIN
        if not on_floats:
            raise UnsupportedError(f"the function {function} is not supported for floats in a size")
        real = build.elementwise(on_floats, _real(a), _real(b))
        return self._integer("trunc", real) if on_floats in ops.COMPARISONS else self._folded(real)

    def _folded(self, x: Value) -> float | Value:
        known = self._region.folder.static(x)
        return x if known is None else float(known)

    def _integer(self, rounding: str, x: Number) -> Dim:
        if isinstance(x, float):
            return int(round(x) if rounding == "round" else getattr(math, rounding)(x))
        if not isinstance(x, Value):
            return x
        whole = x if rounding == "trunc" else build.elementwise(rounding, x)
        return self._region.size(build.cast(whole, INT64), "a size", signed=True)


# A long part of a formula gets a symbol, which cannot be negative.
_MARGIN = 1 << 40


def _real(x: Number) -> Value:
    return build.cast(x, FLOAT64) if isinstance(x, Value) else build.scalar(x, FLOAT64)


@lru_cache(maxsize=1024)
def _parsed(text: str) -> ast.expr:
    if len(text) > _MAX_TEXT:
        raise UnsupportedError(f"a size's formula has {len(text):,} characters, and the limit is {_MAX_TEXT:,}")
    return ast.parse(text.strip(), mode="eval").body
