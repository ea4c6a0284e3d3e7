"""The formulas of a custom operator, such as "ceildiv(x.size, 256)". They are data: nothing here runs Python code."""

import ast
import keyword
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from chervil.errors import InputError
from chervil.formats.model import NeedsSizes
from chervil.ir import dims
from chervil.ir.dims import Expr
from chervil.ir.graph import TensorType

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Div: operator.truediv,
    ast.Pow: lambda a, b: float(a) ** b,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": dims.minimum, "max": dims.maximum, "ceildiv": dims.ceildiv}
_ESCAPE = "_keyword_"  # for parameters with names such as `in`
_PROPERTIES = {"shape": "shape", "size": "size", "ndim": "rank"}
_SYNTAX = (
    *(ast.Constant, ast.Name, ast.Load, ast.Tuple, ast.Starred, ast.BinOp, ast.UnaryOp, ast.USub, ast.Attribute),
    *(ast.Subscript, ast.Slice, ast.Call, *_OPERATORS),
)


def _parsed(formula: str) -> ast.expr:
    return ast.parse(re.sub(rf"\b({'|'.join(keyword.kwlist)})\b", rf"{_ESCAPE}\1", formula), mode="eval").body


def formula_of(given: Any) -> str:
    """A formula, a number, or a tuple of these, as one checked formula."""
    text = (
        f"({''.join(f'{formula_of(x)}, ' for x in given)})" if isinstance(given, tuple | list) else str(given).strip()
    )
    try:
        nodes = list(ast.walk(_parsed(text)))
    except (SyntaxError, ValueError, RecursionError):
        raise InputError(f"{text!r:.80} is not a formula") from None
    for node in nodes:
        is_fine = isinstance(node, _SYNTAX) and getattr(node, "attr", "size") in _PROPERTIES
        if not is_fine or (isinstance(node, ast.Call) and getattr(node.func, "id", "") not in _FUNCTIONS):
            known = "numbers, tuples, arithmetic, min, max, ceildiv, and a tensor's shape, size and ndim"
            raise InputError(f"the formula {text!r:.80} may hold only {known}")
    return text


def value_of(formula: str, names: Mapping[str, Any]) -> Any:
    def visit(node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(escaped):
                if (name := escaped.removeprefix(_ESCAPE)) not in names:
                    raise ValueError(f"the node has no input or attribute {name!r}")
                return names[name]
            case ast.Tuple(items):
                return tuple(y for x in items for y in (visit(x.value) if isinstance(x, ast.Starred) else [visit(x)]))
            case ast.UnaryOp(_, operand):
                return -visit(operand)
            case ast.Attribute(owner, name) if isinstance(tensor := visit(owner), TensorType):
                return getattr(tensor, _PROPERTIES[name])
            case ast.Subscript(items, ast.Slice(lower, upper, step)):
                return visit(items)[visit(lower) : visit(upper) : visit(step)]
            case ast.Subscript(items, position):
                return visit(items)[visit(position)]
            case ast.Call(ast.Name(name), arguments):
                return _FUNCTIONS[name](*map(visit, arguments))
            case ast.BinOp(left, symbol, right):
                a, b = visit(left), visit(right)
                is_real = isinstance(symbol, ast.Div | ast.Pow) or any(isinstance(x, float) for x in (a, b))
                if is_real and any(isinstance(x, Expr) for x in (a, b)):
                    raise NeedsSizes(formula)
                return _OPERATORS[type(symbol)](a, b)
            case None:
                return None
        raise ValueError(f"{ast.unparse(node)} has no value")

    try:
        return visit(_parsed(formula))
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise InputError(f"the formula {formula!r} fails: {error}") from None
