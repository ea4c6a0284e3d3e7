"""How errors name a place in a model."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from chervil.errors import ChervilError, InputError


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Prefix the message of any error inside with a place in the model. The error keeps its class."""
    try:
        yield
    except ChervilError as error:
        error.args = (f"{place}: {error}",)
        raise


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def unknown_tensor(name: str, known: Iterable[str], outputs: Sequence[str]) -> InputError:
    """It suggests similar names, or else the model's outputs."""
    close = difflib.get_close_matches(name, known, 3) or outputs
    return InputError(f"no tensor is named {name!r}; there is {', '.join(map(repr, close))}")
