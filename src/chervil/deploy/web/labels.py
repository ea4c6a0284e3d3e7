"""Reads the names of a model's classes, in the forms that they are published in."""

import ast
import codecs
import json
import re
from collections.abc import Sequence
from pathlib import Path

from chervil.errors import InputError, ModelError
from chervil.formats.files import Blob, OpenFile

# chervil-results.js applies the same rule where only a run tells the number of classes.
_BACKGROUND = re.compile(r"[\W_]*(background|bg|dummy|unlabell?ed|none|void|n/a)?[\W_]*", re.IGNORECASE)
_NUMBERED = re.compile(r"(\d+)(?:\s*[:,=]\s*|\.?\s+)(\S.*)")
_SYNSET = re.compile(r"^n\d{8}[\s:,]+")
_MAX_NUMBER = 1 << 20


def read_labels(path: Path) -> list[str]:
    """A name for each class. It is empty where the file skips a number."""
    try:
        data = bytes(Blob.of_file(OpenFile.open(path)).read())
    except ModelError as error:
        raise InputError(f"--labels: {error}") from None
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        is_literal = path.suffix.lower() == ".json" or re.match(r"""\s*(\{\s*["'\d]|\[\s*["'])""", text)
        labels = _of_literal(_parsed(text)) if is_literal else _of_lines(text)
        if not any(labels):
            raise ValueError("it names no class")
    except ValueError as error:
        problem = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
        raise InputError(f"cannot read labels from {str(path)!r}: {problem}") from None
    return [_SYNSET.sub("", label.strip()) for label in labels]


def fitted(labels: Sequence[str], classes: int) -> Sequence[str] | None:
    """The labels for so many classes. A spare first or last one is dropped if it stands for the background."""
    if len(labels) == classes + 1 and _BACKGROUND.fullmatch(labels[0]):
        return labels[1:]
    if len(labels) == classes + 1 and _BACKGROUND.fullmatch(labels[-1]):
        return labels[:-1]
    return labels if len(labels) == classes else None


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(text.strip())  # as Python prints a list or a dict
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise ValueError(f"it is not valid JSON ({error})") from None


def _of_literal(data: object) -> list[str]:
    if isinstance(data, dict):
        data = data.get("id2label", data)
    if isinstance(data, list):
        data = dict(enumerate(data))
    if isinstance(data, dict) and all(str(number).isdecimal() for number in data):
        # Keras gives a synset and a name for each.
        names = {int(number): x[-1] if isinstance(x, list) and x else x for number, x in data.items()}
        if all(isinstance(name, str) for name in names.values()):
            return _by_number(names)
    raise ValueError("it holds neither a list of names, nor names by number, nor an 'id2label'")


def _of_lines(text: str) -> list[str]:
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text.rstrip())]
    matches = [_NUMBERED.fullmatch(line) for line in lines if line]
    names = {int(match[1]): match[2] for match in matches if match}
    is_numbered = len(names) == len(matches) and min(names, default=2) < 2  # and not like "30 km/h", "50 km/h"
    return _by_number(names) if is_numbered else lines


def _by_number(names: dict[int, str]) -> list[str]:
    if (last := max(names, default=0)) > _MAX_NUMBER:
        raise ValueError(f"{last} is too large for the number of a class")
    return [names.get(number, "") for number in range(last + 1)]
