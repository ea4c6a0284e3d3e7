"""The base of the check that each front end makes before it converts, so that one error lists all that is missing."""

from collections.abc import Callable, Hashable

from chervil.errors import UnsupportedError, listed
from chervil.formats.building import limits
from chervil.frozen import frozen

_MAX_PLACES_SHOWN = 5


@frozen
class Opaque:
    """Stands for a tensor, type or attribute that the IR cannot hold. It is an error only where an output needs it."""

    what: str


class Validator:
    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}
        self._node_counts: dict[Hashable, int | None] = {}

    def note(self, what: str, place: str) -> None:
        """Record something unsupported."""
        self._places.setdefault(what, []).append(place)

    def node_count(self, function: Hashable, visit: Callable[[], int]) -> int | None:
        """A function's number of nodes with its calls inlined, which `visit` finds once. None if it calls itself."""
        if function not in self._node_counts:
            self._node_counts[function] = None
            self._node_counts[function] = visit()
        return self._node_counts[function]

    def finish(self, node_count: int = 0) -> None:
        if self._places:
            lines = (f"\n  {what}: {listed(places, _MAX_PLACES_SHOWN)}" for what, places in self._places.items())
            raise UnsupportedError(f"the model needs what Chervil does not support:{''.join(lines)}")
        limits.check_nodes(node_count)
