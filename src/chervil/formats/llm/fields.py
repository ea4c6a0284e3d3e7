"""A model's hyperparameters as its file states them, checked as they are read."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from chervil.errors import ChervilError, ModelError

# Far above any real model's, so that a damaged file takes neither memory nor time.
MAX_SIZE, MAX_LAYERS, MAX_HEAD_DIM, MAX_CONTEXT = 1 << 24, 1 << 12, 1 << 14, 1 << 40


class Fields:
    """A field that is null counts as absent, and one without a default must be there."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values, self.prefix = values, prefix
        self.unread = dict(values)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.pop(key, None)
        return default if self.values.get(key) is None else self.values[key]

    def count(self, key: str, default: int | None = None, high: int = MAX_SIZE, low: int = 1) -> int:
        value = self.get(key, default)
        self.expect(type(value) is int and low <= value <= high, key, f"an integer from {low} to {high:,}")
        return int(value)

    def number(self, key: str, default: float | None = None, above: float = 0) -> float:
        value = self.get(key, default)
        self.expect(type(value) in (int, float) and above < value < 1e30, key, f"a number above {above}")
        return float(value)

    def items(self, key: str, length: int, *types: type) -> list[Any]:
        value = self.get(key)
        fits = isinstance(value, list) and len(value) == length and all(type(x) in types for x in value)
        self.expect(fits, key, f"a list of {length} of type {types[0].__name__}")
        return list(value)

    def ids(self, key: str) -> tuple[int, ...]:
        """One token's id, or a list of them."""
        value = self.get(key, [])
        return tuple(x for x in (value if isinstance(value, list) else [value]) if type(x) is int and x >= 0)

    def table(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        self.expect(isinstance(value, dict), key, "an object")
        return dict(value)

    def expect(self, condition: object, key: str, wanted: str) -> None:
        if not condition:
            found = "missing" if self.values.get(key) is None else f"{self.values[key]!r:.60}"
            raise ModelError(f"{self.prefix}{key} must be {wanted}, but it is {found}")


def json_object(data: bytes | memoryview, what: str) -> dict[str, Any]:
    try:
        document = json.loads(bytes(data))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{what} is not valid JSON ({error})") from None
    if not isinstance(document, dict):
        raise ModelError(f"{what} must hold a JSON object")
    return document


@contextmanager
def naming(label: str) -> Iterator[None]:
    """Errors that are raised inside start with the label."""
    try:
        yield
    except ChervilError as error:
        raise type(error)(f"{label}: {str(error).removeprefix(f'{label}: ')}") from None
