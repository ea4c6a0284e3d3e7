"""Collects all that a format cannot express, so that the user hears of it at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from chervil.errors import UnsupportedError, listed
from chervil.ir.graph import Node

_MAX_NAMED = 3


class Refusals:
    def __init__(self) -> None:
        self._origins: dict[str, dict[str, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._origins)

    def add(self, what: str, node: Node | None = None) -> None:
        """`what` is a noun phrase, such as "a loop"."""
        self._origins.setdefault(what, {}).update(dict.fromkeys(node.origin[:1] if node else ()))

    @contextmanager
    def catching(self, node: Node | None) -> Iterator[None]:
        """An UnsupportedError inside, whose message is such a phrase, is noted against the node and goes no further."""
        try:
            yield
        except UnsupportedError as error:
            self.add(str(error), node)

    def expect_none(self, target: str) -> None:
        if self._origins:
            lines = "".join(f"\n  {what}{_places(list(origins))}" for what, origins in self._origins.items())
            raise UnsupportedError(f"{target} cannot express:{lines}")


def _places(names: list[str]) -> str:
    return f" (node{'s' * (len(names) > 1)} {listed(map(repr, names), _MAX_NAMED)})" if names else ""
