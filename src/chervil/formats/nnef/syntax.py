"""The grammar of graph.nnef and graph.quant, with fragments, operator expressions and tract's additions."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

from chervil.errors import ModelError, UnsupportedError
from chervil.frozen import frozen

T = TypeVar("T")

Form: TypeAlias = Literal["literal", "name", "array", "tuple", "unary", "binary", "item", "slice", "if", "for", "call"]

TYPES = ("scalar", "integer", "logical", "string")
_QUOTED = r""" '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" """
_TOKEN = re.compile(
    rf"""(?P<space> \s+ | \#[^\n\r]* ) | (?P<extension> extension\s[^;]*; ) | (?P<escaped> i(?:{_QUOTED}) )
    | (?P<string> {_QUOTED} ) | (?P<name> [A-Za-z_]\w* ) | (?P<number> \d+ (?:\.\d*)? (?:[eE][-+]?\d+)? )
    | (?P<mark> -> | [<>=!]= | && | \|\| | . )""",
    re.VERBOSE | re.ASCII,
)
_LEVELS = (("in",), ("&&", "||"), ("<", ">", "<=", ">=", "==", "!="), ("+", "-"), ("*", "/"), ("^",))
_PRECEDENCE = {mark: level for level, marks in enumerate(_LEVELS) for mark in marks}


@frozen
class Expression:
    """`head` is a literal's value, a name, an operator, the names that a "for" binds, or what a call calls.

    The parts of a "for" are its arrays, its condition and its item. The last parts of a call have `keywords`.
    """

    form: Form
    head: Any = None
    parts: Sequence[Expression] = ()
    keywords: Sequence[str] = ()
    generic: str | None = None

    def walk(self) -> Iterator[Expression]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def names(self) -> list[str]:
        return [x.head for x in self.walk() if x.form == "name"]


@frozen
class Assignment:
    target: Expression
    value: Expression
    line: int

    def __str__(self) -> str:
        return f"line {self.line} ({', '.join(map(repr, self.target.names()))})"


@frozen
class FragmentParameter:
    default: Expression | None = None
    tensor_depth: int | None = None  # for a tensor, how many arrays lie around it


@frozen
class Fragment:
    parameters: Mapping[str, FragmentParameter]
    results: Sequence[str]
    body: Sequence[Assignment] | None
    generic: str | None = None  # the default for its "?"


@frozen
class Document:
    extensions: Sequence[Sequence[str]]  # the words of each
    fragments: Mapping[str, Fragment]
    inputs: Sequence[str]
    outputs: Sequence[str]
    body: Sequence[Assignment]


def parse_document(text: str) -> Document:
    return _NnefParser(text).document()


def parse_quantization(text: str) -> dict[str, Expression]:
    """For each tensor's name, a call that lacks its first argument."""
    return _NnefParser(text).quantization()


class _NnefParser:
    def __init__(self, text: str) -> None:
        self._tokens: list[tuple[str, str, int]] = []
        self._at, line = 0, 1
        for match in _TOKEN.finditer(text):
            if match.lastgroup != "space":
                self._tokens.append((str(match.lastgroup), match[0], line))
            line += match[0].count("\n")
        self._tokens += [("end", "", line)] * 4

    def document(self) -> Document:
        self._expect("version")
        if not (version := self._take("number", "a version")).startswith("1."):
            raise UnsupportedError(f"this is NNEF {version}, and Chervil reads version 1")
        self._expect(";")
        extensions, fragments = [], {}
        while self._kind() == "extension":
            extensions.append(re.findall(r"\w+", self._take("extension", ""))[1:])
        while self._accept("fragment"):
            name = self._name()
            fragments[name] = self._fragment()
        self._expect("graph")
        self._name()
        inputs = self._list("(", self._name, ")")
        self._expect("->")
        document = Document(extensions, fragments, inputs, self._list("(", self._name, ")"), self._body())
        self._take("end", "the end of the file")
        return document

    def quantization(self) -> dict[str, Expression]:
        calls = {}
        while self._kind() != "end":
            name = _unquoted(self._take("string", "")) if self._kind() == "string" else self._name()
            self._expect(":")
            calls[name] = self._call(self._name())
            self._expect(";")
        return calls

    def _kind(self) -> str:
        return self._tokens[self._at][0]

    def _text(self, ahead: int = 0) -> str:
        return self._tokens[self._at + ahead][1]

    def _fail(self, wanted: str) -> NoReturn:
        found = repr(self._text()[:40]) if self._text() else "the end of the file"
        raise ModelError(f"line {self._tokens[self._at][2]}: expected {wanted}, but found {found}")

    def _accept(self, text: str) -> bool:
        self._at += (found := self._text() == text)
        return found

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            self._fail(repr(text))

    def _take(self, kind: str, wanted: str) -> str:
        if self._kind() != kind:
            self._fail(wanted)
        self._at += 1
        return self._text(-1)

    def _name(self) -> str:
        return _unquoted(self._take("escaped", "")[1:]) if self._kind() == "escaped" else self._take("name", "a name")

    def _separated(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self._accept(","):
            items.append(item())
        return items

    def _list(self, opening: str, item: Callable[[], T], closing: str) -> list[T]:
        self._expect(opening)
        items = [] if self._text() == closing else self._separated(item)
        self._expect(closing)
        return items

    def _fragment(self) -> Fragment:
        generic = None
        if self._accept("<"):
            self._expect("?")
            generic = self._name() if self._accept("=") else None
            self._expect(">")
        parameters = dict(self._list("(", self._parameter, ")"))
        self._expect("->")
        results = [name for name, _ in self._list("(", self._parameter, ")")]
        return Fragment(parameters, results, None if self._accept(";") else self._body(), generic)

    def _parameter(self) -> tuple[str, FragmentParameter]:
        name = self._name()
        self._expect(":")
        depth = self._type()
        return name, FragmentParameter(self._expression() if self._accept("=") else None, depth)

    def _type(self) -> int | None:
        depth = None
        if self._text() == "(":
            self._list("(", self._type, ")")
        elif not self._accept("?") and self._name() == "tensor":
            depth = 0
            self._expect("<")
            self._at += self._text() in (*TYPES, "?")
            if self._text() == ">=":  # the end of the type, and the start of a default
                self._tokens[self._at] = ("mark", "=", self._tokens[self._at][2])
            else:
                self._expect(">")
        while self._accept("["):
            self._expect("]")
            depth = None if depth is None else depth + 1
        return depth

    def _body(self) -> list[Assignment]:
        self._expect("{")
        body = []
        while not self._accept("}"):
            line, target = self._tokens[self._at][2], _tupled(self._separated(self._target))
            self._expect("=")
            body.append(Assignment(target, _tupled(self._separated(self._expression)), line))
            self._expect(";")
        return body

    def _target(self) -> Expression:
        if self._text() == "[":
            return Expression("array", parts=self._list("[", self._target, "]"))
        return _tupled(self._list("(", self._target, ")")) if self._text() == "(" else Expression("name", self._name())

    def _expression(self) -> Expression:
        value = self._binary(0)
        if not self._accept("if"):
            return value
        condition = self._binary(0)
        self._expect("else")
        return Expression("if", parts=(condition, value, self._expression()))

    def _binary(self, level: int) -> Expression:
        if (sign := self._text()) in ("-", "+", "!"):
            self._at += 1
            left = Expression("unary", sign, [self._binary(max(level, _PRECEDENCE["^"]))])
        else:
            left = self._subscripted(self._atom())
        while _PRECEDENCE.get(mark := self._text(), -1) >= level:
            self._at += 1
            left = Expression("binary", mark, (left, self._binary(_PRECEDENCE[mark] + 1)))
        return left

    def _subscripted(self, value: Expression) -> Expression:
        while self._accept("["):
            first = Expression("literal") if self._text() == ":" else self._expression()
            if self._accept(":"):
                last = Expression("literal") if self._text() == "]" else self._expression()
                value = Expression("slice", parts=(value, first, last))
            else:
                value = Expression("item", parts=(value, first))
            self._expect("]")
        return value

    def _atom(self) -> Expression:
        kind, text = self._kind(), self._text()
        if kind in ("number", "string") or text in ("true", "false"):
            self._at += 1
            if kind == "number":
                return Expression("literal", int(text) if text.isdigit() and len(text) < 20 else float(text))
            return Expression("literal", _unquoted(text) if kind == "string" else text == "true")
        if text == "(":
            return _tupled(self._list("(", self._expression, ")"))
        if text == "[" and self._text(1) == "for":
            return self._comprehension()
        if text == "[":
            return Expression("array", parts=self._list("[", self._expression, "]"))
        if kind not in ("name", "escaped"):
            self._fail("a value")
        name = self._name()
        is_generic = self._text() == "<" and self._text(1) in (*TYPES, "?") and self._text(2) == ">"
        return self._call(name) if is_generic or self._text() == "(" else Expression("name", name)

    def _call(self, name: str) -> Expression:
        generic, keywords = None, []
        if self._accept("<"):
            generic = self._text()
            self._at += 2

        def argument() -> Expression:
            if self._text(1) == "=":
                keywords.append(self._name())
                self._expect("=")
            elif keywords:
                self._fail("a named argument")
            return self._expression()

        return Expression("call", name, self._list("(", argument, ")"), keywords, generic)

    def _comprehension(self) -> Expression:
        def loop() -> tuple[str, Expression]:
            name = self._name()
            self._expect("in")
            return name, self._binary(0)

        self._at += 2
        names, arrays = zip(*self._separated(loop))
        condition = self._binary(0) if self._accept("if") else Expression("literal", True)
        self._expect("yield")
        result = Expression("for", names, (*arrays, condition, self._expression()))
        self._expect("]")
        return result


def _tupled(parts: Sequence[Expression]) -> Expression:
    return parts[0] if len(parts) == 1 else Expression("tuple", parts=parts)


def _unquoted(text: str) -> str:
    return re.sub(r"""\\(['"\\])""", r"\1", text[1:-1])
