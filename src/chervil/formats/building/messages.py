"""How errors name a place in a model."""

from collections.abc import Iterable, Sequence

from chervil.errors import ChervilError, InputError


class blaming:
    """Prefixes the message of any error inside with a place in the model. The error keeps its class."""

    def __init__(self, place: object) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ChervilError):
            error.args = (f"{self._place}: {error}",)


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def unknown_tensor(name: str, known: Iterable[str], outputs: Sequence[str]) -> InputError:
    """It suggests similar names, or else the model's outputs."""
    import difflib

    close = difflib.get_close_matches(name, known, 3) or outputs
    return InputError(f"no tensor is named {name!r}; there is {', '.join(map(repr, close))}")
