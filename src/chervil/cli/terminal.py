"""Everything that the commands print. Names from a model are shown as text, never as markup or control codes."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from chervil.cli.shapes import shape_text

# What a command found. --json prints it as it is, so its keys are public.
Report: TypeAlias = dict[str, Any]

_QUIET_SECONDS = 0.5


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(text: str = "", style: str = "", stderr: bool = False) -> None:
    Console(stderr=stderr, soft_wrap=True).print(Text("\n".join(map(printable, text.split("\n"))), style))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with > marks a column of numbers."""
    grid = Table(box=None, pad_edge=False)
    for header in headers:
        numeric = header.startswith(">")
        grid.add_column(header.lstrip(">"), justify="right" if numeric else "left", overflow="fold", no_wrap=numeric)
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    if sys.stdout.isatty():
        Console().print(grid)
    else:  # a row stays one line, for grep
        console = Console(width=100_000)
        for line in console.render_lines(grid, pad=False):
            print("".join(segment.text for segment in line).rstrip())
    print()


def show_feed(inputs: Sequence[Report]) -> None:
    if inputs:
        table(["Input", "Type", "From"], [(x["name"], type_text(x), x["source"]) for x in inputs])


def type_text(tensor: Report) -> str:
    return f"{tensor['dtype']}{shape_text(tensor['shape'])}"


def duration(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "us")
    )
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def few(names: Sequence[str], most: int = 2) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def print_json(report: Report) -> None:
    print(json.dumps(_strict(report), indent=2, allow_nan=False))


def _strict(item: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that Python's and JavaScript's number parsers read."""
    if isinstance(item, float) and not math.isfinite(item):
        return json.dumps(item)
    if isinstance(item, dict):
        return {key: _strict(value) for key, value in item.items()}
    return [_strict(value) for value in item] if isinstance(item, list | tuple) else item


@contextmanager
def working(label: str) -> Iterator[Callable[[int, int], None]]:
    """Shows a bar on a terminal's stderr once the work has lasted a while. Yields a callback for (done, total)."""
    start = time.monotonic()

    class LateProgress(Progress):
        def get_renderables(self) -> Iterable[Any]:
            return super().get_renderables() if time.monotonic() - start > _QUIET_SECONDS else ()

    columns = (TextColumn(label), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    with LateProgress(*columns, console=console, transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
