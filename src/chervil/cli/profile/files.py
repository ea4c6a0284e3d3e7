"""Writes the report and the trace, or says why it cannot."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from chervil.errors import InputError
from chervil.formats.files import write_atomically


def check_writable(path: str | os.PathLike[str]) -> None:
    """So that a wrong path shows before the measuring, and not after it."""
    with _destination(path) as file:
        tempfile.TemporaryFile(dir=file.parent).close()


def write(path: str | os.PathLike[str], text: str) -> None:
    with _destination(path) as file:
        write_atomically(file, [text.encode()])


@contextmanager
def _destination(path: str | os.PathLike[str]) -> Iterator[Path]:
    file = Path(path)
    try:
        if file.exists() and not file.is_file():
            raise InputError(f"cannot write {str(file)!r}: it is not a regular file")
        yield Path(os.path.realpath(file))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {str(file)!r}: {getattr(error, 'strerror', error)}") from None
