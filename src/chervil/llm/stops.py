"""Stop strings, which may span the pieces of a stream."""

from collections.abc import Generator, Iterable, Sequence
from typing import Any

from chervil.errors import InputError


def checked_stops(stop: Any) -> list[str]:
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(x, str) and x for x in stops):
        raise InputError(f"stop must be a string or a list of strings, none of them empty, not {stop!r:.80}")
    return stops


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Generator[str, None, bool]:
    """The text before the first stop string, and whether there was one. What may begin one is held back."""
    held, longest = "", max(map(len, stops), default=0)
    for piece in pieces:
        held += piece
        if found := [at for stop in stops if (at := held.find(stop)) >= 0]:
            if min(found):
                yield held[: min(found)]
            return True
        starts = range(max(len(held) - longest + 1, 0), len(held))
        safe = next((at for at in starts if any(stop.startswith(held[at:]) for stop in stops)), len(held))
        if safe:
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
    return False
