"""Everything that the commands print. Names from a model are shown as text, never as markup or control codes."""

import json
import math
import re
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import Any, TypeAlias

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from chervil.runtime.compile.progress import reporting
from chervil.runtime.request.inputs import show

# What a command found. --json prints it as it is, so its keys are public.
Report: TypeAlias = dict[str, Any]

_QUIET_SECONDS = 0.5
_WIDEST_UNFOLDED = 28


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(text: str = "", style: str = "", stderr: bool = False) -> None:
    Console(stderr=stderr, soft_wrap=True).print(Text("\n".join(map(printable, text.split("\n"))), style))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with > marks a column of numbers."""
    grid = Table(box=None, pad_edge=False)
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    for column, header in enumerate(headers):
        numeric = header.startswith(">")
        whole = numeric or (column == 0 and all(len(row[0]) <= _WIDEST_UNFOLDED for row in cells))
        grid.add_column(header.lstrip(">"), justify="right" if numeric else "left", overflow="fold", no_wrap=whole)
    for row in cells:
        grid.add_row(*map(Text, row))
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


def show_device(device: Report) -> None:
    say(f"Device: {device['name']} ({device['description']}){', a software driver' * device['software']}")


def type_text(tensor: Report) -> str:
    if tensor["dtype"] in (None, "sequence", "optional", "map"):
        return tensor["dtype"] or "empty"
    return f"{tensor['dtype']}{' of any shape' if tensor['shape'] is None else show(tensor['shape'])}"


def short_name(kernel: str) -> str:
    """A kernel's name ends in a digest, of which a few digits tell it from the others."""
    return re.sub(r"(_[0-9a-f]{6})[0-9a-f]+$", r"\1", kernel)


def duration(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "us")
    )
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def size(nbytes: int) -> str:
    return f"{nbytes / 1e6:.1f} MB" if nbytes >= 1e5 else f"{nbytes / 1e3:.1f} kB"


def print_json(report: Report) -> None:
    print(json.dumps(_strict(report), indent=2, allow_nan=False))


def _strict(item: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that Python's and JavaScript's number parsers read."""
    if isinstance(item, float) and not math.isfinite(item):
        return json.dumps(item)
    if isinstance(item, dict):
        return {key: _strict(value) for key, value in item.items()}
    return [_strict(value) for value in item] if isinstance(item, list | tuple) else item


class _LateProgress(Progress):
    """Shows nothing while the work is still short."""

    shown_from = math.inf

    def get_renderables(self) -> Iterable[Any]:
        return super().get_renderables() if time.monotonic() > self.shown_from else ()


_bar: ContextVar[Progress] = ContextVar("bar")


@contextmanager
def working() -> Iterator[None]:
    """Keeps stdout clean, shows the current stage on stderr if that is a terminal, and any warnings afterwards."""
    columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    # Redirected, each update of a download's own bar would become a line.
    bar = _LateProgress(*columns, console=Console(stderr=True), transient=True, redirect_stderr=False)
    bar.shown_from = time.monotonic() + _QUIET_SECONDS
    _bar.set(bar)
    with redirect_stdout(sys.stderr), reporting(stage), warnings.catch_warnings(record=True) as caught:
        try:
            yield
        finally:
            if bar.live.is_started:
                bar.stop()
            for warning in caught:
                say(f"warning: {warning.message}", "yellow", stderr=True)


def stage(name: str, done: int = 0, total: int = 0) -> None:
    if not sys.stderr.isatty():
        return
    bar, title = _bar.get(), name.capitalize()
    bar.start()
    if [task.description for task in bar.tasks] != [title]:
        for task in bar.task_ids:
            bar.remove_task(task)
        bar.add_task(title, total=total or None, visible=name != "done")
    bar.update(bar.task_ids[0], completed=done)
