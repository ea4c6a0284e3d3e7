"""The text of a flat NNEF graph, and its tensor files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from itertools import count
from typing import Any, Literal, TypeAlias

import numpy as np

from chervil.formats.writing.names import Names
from chervil.frozen import frozen

Kind: TypeAlias = Literal["scalar", "integer", "logical"]

_KEYWORDS = (
    *("version", "extension", "graph", "fragment", "tensor", "integer", "scalar", "logical", "string", "true"),
    *("false", "for", "in", "if", "else", "yield", "length_of", "shape_of", "range_of"),
)
_TYPED = ("external", "variable", "cast")


@frozen(eq=False)
class Statement:
    """One statement. An operand is a tensor, a number, or a list of tensors."""

    operation: str
    kind: Kind
    operands: Sequence[Any] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    data: bytes | None = None  # a variable's file
    serial: int = field(default_factory=count().__next__)

    def sources(self) -> Iterator[Statement]:
        for operand in self.operands:
            yield from (x for x in (operand if isinstance(operand, list) else [operand]) if isinstance(x, Statement))


def render(inputs: Sequence[tuple[str, Statement]], outputs: Sequence[tuple[str, Statement]]) -> dict[str, bytes]:
    """The files of a model. No tensor may stand twice among the inputs and outputs."""
    free = Names(_KEYWORDS)
    names = {x: free.identifier(name) for name, x in (*inputs, *outputs)}
    parameters, results = (", ".join(names[x] for _, x in ports) for ports in (inputs, outputs))
    lines = ["version 1.0;", "", f"graph network({parameters}) -> ({results})", "{"]
    files: dict[str, bytes] = {}
    for x in _needed(list(names)):
        name = names[x] = names.get(x) or free.fresh(f"{x.operation}{len(lines) - 4}")
        attributes = dict(x.attributes)
        if x.data is not None:
            attributes["label"] = f"variable{len(files)}"  # not the name: a file system may ignore case
            files[f"{attributes['label']}.dat"] = x.data
        arguments = [_text(operand, names) for operand in x.operands]
        arguments += [f"{key} = {_text(value, names)}" for key, value in attributes.items()]
        generic = f"<{x.kind}>" if x.operation in _TYPED else ""
        lines.append(f"    {name} = {x.operation}{generic}({', '.join(arguments)});")
    return {"graph.nnef": "\n".join([*lines, "}", ""]).encode(), **files}


def _needed(roots: list[Statement]) -> list[Statement]:
    found = set(roots)
    while roots:
        fresh = set(roots.pop().sources()) - found
        found |= fresh
        roots += fresh
    return sorted(found, key=lambda x: x.serial)


def _text(value: Any, names: Mapping[Statement, str]) -> str:
    match value:
        case Statement():
            return names[value]
        case list():
            return f"[{', '.join(_text(item, names) for item in value)}]"
        case tuple():
            return f"({', '.join(_text(item, names) for item in value)})"
        case bool():
            return str(value).lower()
        case float():
            plain = value == 0 or 1e-4 <= abs(value) < 1e9
            return (np.format_float_positional if plain else np.format_float_scientific)(np.float32(value), trim="0")
        case str():
            return f"'{value}'"
    return str(value)
