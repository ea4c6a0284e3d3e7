"""Runs a document's expressions. Attributes are Python values, and tensors are values of the graph."""

import math
import operator
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from chervil.errors import ModelError
from chervil.formats.building import limits
from chervil.formats.building.messages import blaming
from chervil.formats.building.region import Region
from chervil.formats.nnef.registry import DTYPES, OPERATIONS, NnefCall, bound, describe, tensor
from chervil.formats.nnef.syntax import Expression, Fragment
from chervil.ir import build, dims
from chervil.ir.dims import Dim, Expr
from chervil.ir.graph import Value

# The key "?" holds the type that a generic fragment was called with.
Scope: TypeAlias = MutableMapping[str, Any]

_ON_TENSORS = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "div",
    "^": "pow",
    "&&": "and",
    "||": "or",
    "<": "lt",
    ">": "gt",
    "<=": "le",
    ">=": "ge",
    "==": "eq",
    "!=": "ne",
}
_VARIABLE = ("shape", "label")
_NOT_FINITE = {"inf": math.inf, "NaN": math.nan}  # as tract writes them


def _divide(a: Any, b: Any) -> Any:
    return a / b if isinstance(a, float) or isinstance(b, float) else dims.truncdiv(a, b) if b != 0 else a // b


def _multiply(a: Any, b: Any) -> Any:
    for items, count in ((a, b), (b, a)):
        if isinstance(items, list | str):
            limits.check_nodes(len(items) * count)
    return a * b


def _power(a: Any, b: Any) -> Any:
    real = math.pow(a, b)  # it fails on overflow, before an integer takes long
    return real if isinstance(a, float) or isinstance(b, float) else int(a**b)


def _text(x: Any) -> str:
    return x if isinstance(x, str) else f"{x:f}" if isinstance(x, float) else str(int(x))


_ON_ATTRIBUTES: Mapping[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": _multiply,
    "/": _divide,
    "^": _power,
    "&&": operator.and_,
    "||": operator.or_,
    "in": lambda item, items: item in items,
    **{mark: getattr(operator, _ON_TENSORS[mark]) for mark in ("<", ">", "<=", ">=", "==", "!=")},
}
BUILT_IN: Mapping[str, Callable[[Any], Any]] = {
    "length_of": len,
    "range_of": lambda items: list(range(len(items))),
    "shape_of": lambda x: list(tensor(x).shape),
    "scalar": float,
    "integer": int,
    "logical": bool,
    "string": _text,
}


@dataclass
class Evaluator:
    fragments: Mapping[str, Fragment]
    region: Region
    sizes: Mapping[str, Dim]  # tract's symbols, which every scope sees
    variable: Callable[..., Value]  # the operation of that name, which needs the model's files
    is_tract: bool
    steps: int = 0

    def value(self, x: Expression, scope: Scope) -> Any:
        match x.form:
            case "literal":
                return x.head
            case "name":
                for names in (scope, self.sizes, _NOT_FINITE):
                    if x.head in names:
                        return names[x.head]
                raise ModelError(f"{x.head!r} is not defined")
            case "if":
                return self.value(x.parts[1 if self._holds(x.parts[0], scope) else 2], scope)
            case "for":
                return self._comprehension(x, scope)
            case "call":
                return self.called(x, scope)
        parts = [self.value(part, scope) for part in x.parts]
        if x.form in ("array", "tuple"):
            return parts if x.form == "array" else tuple(parts)
        try:
            return self._operator(x.form, x.head, parts)
        except (TypeError, ValueError, ArithmeticError, IndexError) as error:
            operands = " and ".join(map(describe, parts))
            raise ModelError(f"cannot apply {x.head or '[]'} to {operands}: {error}") from None

    def called(self, x: Expression, scope: Scope, *first: Any) -> Any:
        """The result of a call, with `first` before its own arguments."""
        self._step()
        arguments = [*first, *(self.value(part, scope) for part in x.parts)]
        count = len(arguments) - len(x.keywords)
        positional, named = arguments[:count], dict(zip(x.keywords, arguments[count:]))
        generic = scope.get("?") if x.generic == "?" else x.generic
        if (fragment := self.fragments.get(x.head)) and fragment.body is not None:
            results = tuple(self.expanded(x.head, generic, positional, named).values())
            return results[0] if len(results) == 1 else results
        with blaming(x.head):
            if x.head in BUILT_IN:
                return _built_in(x.head, **bound(["x"], ["x"], positional, named))
            if x.head == "variable":
                return self.variable(generic or "scalar", **bound(_VARIABLE, _VARIABLE, positional, named))
            return self._apply(x.head, positional, named, generic)

    def _step(self) -> None:
        self.steps += 1
        limits.check_nodes(self.steps)

    def _holds(self, x: Expression, scope: Scope) -> bool:
        if not isinstance(condition := self.value(x, scope), bool):
            raise ModelError(f"a condition must be true or false, not {describe(condition)}")
        return condition

    def _comprehension(self, x: Expression, scope: Scope) -> list[Any]:
        *sources, condition, item = x.parts
        arrays = [self.value(source, scope) for source in sources]
        if not all(isinstance(array, list) and len(array) == len(arrays[0]) for array in arrays):
            raise ModelError(f"a loop needs arrays of one length, not {' and '.join(map(describe, arrays))}")
        inner, results = dict(scope), []
        for values in zip(*arrays):
            self._step()
            inner.update(zip(x.head, values))
            results += [self.value(item, inner)] if self._holds(condition, inner) else []
        return results

    def _operator(self, form: str, mark: str, parts: Sequence[Any]) -> Any:
        if form == "item":
            return parts[0][parts[1]]
        if form == "slice":
            return parts[0][parts[1] : parts[2]]
        kinds = {type(part) for part in parts}
        if mark != "in" and (Value in kinds or (float in kinds and any(isinstance(x, Expr) for x in parts))):
            name = _ON_TENSORS[mark] if form == "binary" else {"-": "neg", "+": "copy", "!": "not"}[mark]
            return self._apply(name, parts, {})
        if form == "binary":
            return _ON_ATTRIBUTES[mark](*parts)
        return not parts[0] if mark == "!" else -parts[0] if mark == "-" else parts[0]

    def _apply(self, op: str, positional: Sequence[Any], named: Mapping[str, Any], generic: str | None = None) -> Any:
        return OPERATIONS[op](NnefCall(op, named, self.region, generic, self.is_tract, self._inline), positional)

    def _inline(self, region: Region, name: str, argument: Callable[[str], Any]) -> dict[str, Any]:
        if name not in self.fragments:
            raise ModelError(f"there is no fragment {name!r}")
        named = {key: argument(key) for key in self.fragments[name].parameters}
        return replace(self, region=region).expanded(name, None, [], named)

    def expanded(
        self, name: str, generic: str | None, positional: Sequence[Any], named: Mapping[str, Any]
    ) -> dict[str, Any]:
        fragment = self.fragments[name]
        parameters = fragment.parameters
        with blaming(name):
            given = {key: self.value(x.default, {}) for key, x in parameters.items() if x.default}
            given |= bound(list(parameters), [key for key in parameters if key not in given], positional, named)
            scope = {key: _as_tensors(given[key], x.tensor_depth) for key, x in parameters.items()}
        dtype = next((x.dtype for x in scope.values() if isinstance(x, Value)), None)
        scope["?"] = generic or fragment.generic or next((key for key in DTYPES if DTYPES[key] == dtype), None)
        for statement in fragment.body or ():
            with blaming(f"{name}, line {statement.line}"):
                scope.update(assigned(statement.target, self.value(statement.value, scope)))
        with blaming(name):
            return {result: self.value(Expression("name", result), scope) for result in fragment.results}


def assigned(target: Expression, value: Any) -> dict[str, Any]:
    if target.form == "name":
        return {target.head: value}
    if not isinstance(value, list | tuple) or len(value) != len(target.parts):
        raise ModelError(f"cannot assign {describe(value)} to {len(target.parts)} names")
    return {name: x for part, item in zip(target.parts, value) for name, x in assigned(part, item).items()}


def _as_tensors(given: Any, depth: int | None) -> Any:
    """Otherwise an array of numbers that stands for a tensor would be joined by +, and not added."""
    if depth is None:
        return given
    return [_as_tensors(item, depth - 1) for item in given] if depth and isinstance(given, list) else tensor(given)


def _built_in(name: str, x: Any) -> Any:
    if name in DTYPES and isinstance(x, Value | Expr):
        return build.cast(tensor(x), DTYPES[name])
    try:
        return BUILT_IN[name](x)
    except (TypeError, ValueError, OverflowError):
        raise ModelError(f"it does not take {describe(x)}") from None
