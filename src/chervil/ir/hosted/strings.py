"""Tensors of strings: object arrays of str."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from chervil.ir import dtypes, scalars
from chervil.ir.dtypes import Array

__all__ = [
    "count_ngrams",
    "look_up",
    "string_case",
    "string_concat",
    "string_constant",
    "string_equal",
    "string_format",
    "string_normalize",
    "string_parse",
    "string_split",
    "string_strip",
    "string_words",
]

# Numbers as C writes them. Python would also take underscores, and the digits and spaces of any script.
_INTEGER = re.compile(r"\s*[-+]?\d+\s*", re.ASCII)
_REAL = re.compile(
    r"\s*(?P<number>[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?|nan"
    r"|(?P<hex>0x)(?:[\da-f]+(?:\.[\da-f]*)?|\.[\da-f]+)(?:p[-+]?\d+)?))(?:(?<=nan)\(\w*\))?\s*",
    re.ASCII | re.IGNORECASE,
)


def mapped(function: Callable[..., Any], dtype: Any, *operands: Array) -> list[Array]:
    spread = np.broadcast_arrays(*operands)
    return [np.array(list(map(function, *(x.flat for x in spread))), dtype).reshape(spread[0].shape)]


def string_constant(*, items: Sequence[str], shape: Sequence[int]) -> list[Array]:
    return [np.array(items, object).reshape(shape)]


def string_concat(a: Array, b: Array) -> list[Array]:
    return mapped(str.__add__, object, a, b)


def string_equal(a: Array, b: Array) -> list[Array]:
    return mapped(str.__eq__, bool, a, b)


def string_format(x: Array) -> list[Array]:
    """Floats get the fewest digits that tell them apart."""

    def written(number: Any) -> str:
        return str(number).removesuffix(".0").replace("nan", "NaN").replace("inf", "INF")

    return mapped(written, object, x.astype(np.uint8) if x.dtype == bool else scalars.widened(x))


def string_parse(x: Array, *, dtype: str, strict: bool = False) -> list[Array]:
    """If `strict`, an integer must be written as one and fit its type. Otherwise it is truncated, and wraps."""
    wanted = dtypes.from_name(dtype)

    def whole(text: str) -> int:
        """It does not go through a float, which would round."""
        is_integer = _INTEGER.fullmatch(text)
        if not is_integer and (strict or not np.isfinite(_real(text))):
            raise ValueError(f"{text!r} is not an integer")
        number = int(text) if is_integer else int(_real(text))
        if strict and not np.iinfo(wanted).min <= number <= np.iinfo(wanted).max:
            raise ValueError(f"{text!r} is out of range for {dtype}")
        return number % (1 << 64)

    (numbers,) = mapped(whole, np.uint64, x) if dtypes.is_integer(wanted) else mapped(_real, np.float64, x)
    return [scalars.cast(numbers, wanted)]


def _real(text: str) -> float:
    if not (found := _REAL.fullmatch(text)):
        raise ValueError(f"{text!r} is not a number")
    try:
        return float.fromhex(found["number"]) if found["hex"] else float(found["number"])
    except OverflowError:
        return -np.inf if found["number"].startswith("-") else np.inf


def string_normalize(x: Array, *, stopwords: Sequence[str], case_sensitive: bool, action: str) -> list[Array]:
    """Of a vector. One empty string stands for a result with no words."""
    key = str if case_sensitive else _simple_lower
    stopped, change = set(map(key, stopwords)), {"LOWER": _simple_lower, "UPPER": _simple_upper}.get(action, str)
    return [np.array([change(word) for word in x if key(word) not in stopped] or [""], object)]


def _simple_lower(text: str) -> str:
    """Unicode's simple case mapping, as C's towlower: one character for each, whatever its neighbours."""
    return text.lower() if text.isascii() else "".join(c.lower()[0] for c in text)


def _simple_upper(text: str) -> str:
    if text.isascii():
        return text.upper()
    return "".join(next(one for one in (c.upper(), c.title(), c) if len(one) == 1) for c in text)


def string_split(x: Array, *, delimiter: str, most: int) -> list[Array]:
    rows = [text.split(delimiter or None, most) for text in x.flat]
    width = max(map(len, rows), default=0)
    parts = np.array([row + [""] * (width - len(row)) for row in rows], object).reshape(*x.shape, width)
    return [parts, np.array(list(map(len, rows)), np.int64).reshape(x.shape)]


def string_words(x: Array, separator: Array, *, most: int) -> list[Array]:
    """Of a vector, as a sparse matrix: the words' coordinates, the words, and the shape. Only ASCII has white space."""

    def split(data: bytes) -> list[bytes]:
        words = data.split(between or None, most) if most else [data]
        # At white space, TensorFlow keeps what follows the last split even if that is nothing.
        return [*words, b""] if not between and len(words) == most > 0 else words

    between = to_utf8(separator.item())
    rows = [split(to_utf8(text)) for text in x]
    places = np.array([(i, j) for i, row in enumerate(rows) for j in range(len(row))], np.int64).reshape(-1, 2)
    words = np.array([from_utf8(word) for row in rows for word in row], object)
    return [places, words, np.array([len(rows), max(map(len, rows), default=0)], np.int64)]


def string_case(x: Array, *, upper: bool, unicode: bool) -> list[Array]:
    if unicode:
        # TensorFlow gives ICU a C string, and ICU replaces what is not UTF-8.
        change = str.upper if upper else str.lower
        return mapped(lambda text: change(to_utf8(text).partition(b"\0")[0].decode(errors="replace")), object, x)
    return mapped(lambda text: from_utf8(to_utf8(text).upper() if upper else to_utf8(text).lower()), object, x)


def string_strip(x: Array) -> list[Array]:
    return mapped(lambda text: from_utf8(to_utf8(text).strip()), object, x)


def to_utf8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def from_utf8(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def look_up(keys: Array, *, positions: Mapping[str, int]) -> list[Array]:
    """-1 for a key that is not known. Integers are known by their digits."""
    return mapped(lambda key: positions.get(str(key), -1), np.int64, keys)


def count_ngrams(rows: Array, *, grams: Sequence[Any], places: Sequence[int], width: int, skips: int) -> list[Array]:
    """How often each n-gram occurs in each row, with up to `skips` items between its members, at its place."""
    known, counts = dict(zip(map(tuple, grams), places)), np.zeros((len(rows), width), np.float32)
    lengths = set(map(len, known))
    for row, found in zip(rows.tolist(), counts):
        for length in lengths:
            for step in range(1, 2 if length == 1 else min(skips + 2, len(row))):
                for gram in zip(*(row[i * step :] for i in range(length))):
                    if gram in known:
                        found[known[gram]] += 1
    return [counts]
