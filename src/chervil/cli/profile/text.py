"""The profile in the terminal, and the words and numbers that the page shares."""

import re
import sys
from collections import Counter
from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console

from chervil.cli import terminal
from chervil.cli.terminal import Report, duration, printable

RATE_HEADERS = (">Of peak", ">GFLOP/s", ">GB/s")
_MAX_LAYERS = 20
_MIN_NAME_WIDTH, _GOOD_NAME_WIDTH = 12, 30
_INSTRUCTIONS = {
    **dict.fromkeys(("dot_uint8", "dot_int8", "dot_uint8_small"), "int8"),
    "dot_uint8_pairs": "int8 pairs",
    "dot_int16": "int16",
    "dot_bfloat16": "bfloat16",
    "mmla_int8": "i8mm",
    "tdpbusd": "AMX int8",
    "tdpbf16ps": "AMX bfloat16",
}


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def instruction_text(name: str) -> str:
    return f"tensor cores {name.split('.')[-3]}" if name.startswith("mma.") else _INSTRUCTIONS.get(name, name)


def rates(row: Report) -> list[str]:
    """Under `RATE_HEADERS`."""
    forms = {"of_peak": ".0%", "gops": ".1f", "gbytes_per_second": ".1f"}
    return ["-" if row[key] is None else format(row[key], form) for key, form in forms.items()]


def peaks_text(report: Report) -> str:
    peaks = [f"{instruction_text(name)} {rate:,.0f}" for name, rate in report["instruction_peak_gops"].items()]
    return f"Measured peaks in GFLOP/s: {', '.join(peaks)}. Memory: {report['peak_gbytes_per_second']:,.0f} GB/s."


def show(report: Report) -> None:
    layers = report["layers"]
    total = sum(x["seconds"] for x in layers) or 1

    def time(seconds: float) -> list[str]:
        return [duration(seconds), f"{seconds / total:.1%}"]

    kinds = [[x["name"], x["layers"], *time(x["seconds"]), *rates(x)] for x in report["kinds"]]
    terminal.table(["Kind", ">Layers", ">Time", ">Share", *RATE_HEADERS], kinds)
    headers = ["Layer", "Kind", "Output", ">Time", ">Share", *RATE_HEADERS, ">Calls"]
    rows = [
        [x["name"], x["kind"], shape_text(x["shape"]), *time(x["seconds"]), *rates(x), str(x["calls"])]
        for x in layers[:_MAX_LAYERS]
    ]
    if rest := layers[_MAX_LAYERS:]:
        rows.append([f"{len(rest)} more", "", "", *time(sum(x["seconds"] for x in rest)), *[""] * 4])
    if sys.stdout.isatty():
        headers, rows = _fitted(headers, rows, len(rows) - bool(rest), Console().width)
    terminal.table(headers, rows)


def _fitted(headers: list[str], rows: list[list[str]], named: int, width: int) -> tuple[list[str], list[list[str]]]:
    """One line a row. The columns after "Of peak" give way first, and then the middles of the names."""
    widths = [max(map(len, column)) + 2 for column in zip([x.lstrip(">") for x in headers], *rows)]
    count, names = len(headers), [printable(row[0]) for row in rows[:named]]
    while count > headers.index(RATE_HEADERS[0]) + 1 and width - sum(widths[1:count]) < min(
        widths[0], _GOOD_NAME_WIDTH
    ):
        count -= 1
    names = _shortened(names, max(width - sum(widths[1:count]), _MIN_NAME_WIDTH)) + [row[0] for row in rows[named:]]
    return headers[:count], [[name, *row[1:count]] for name, row in zip(names, rows)]


def _shortened(names: Sequence[str], width: int) -> list[str]:
    """A long name loses the scopes that most names have, but not those with numbers, which tell layers apart."""
    split = [re.findall(r"[^/.;]*(?:\.\d+)*(?:[/.;]|$)", name)[:-1] for name in names]
    counts, results = Counter(scope for scopes in split for scope in set(scopes)), []
    for name, scopes in zip(names, split):
        spare = [n for n, scope in enumerate(scopes) if not re.search(r"\d", scope)]
        for n in sorted(spare, key=lambda n: -counts[scopes[n]])[:-1]:
            if cell_len(name) > width:
                scopes[n] = "…"
                name = re.sub("…+", "…", "".join(scopes))
        head, tail = name[: width // 3], name[width // 3 :][-width:]
        while cell_len(name) > width:
            head, tail = (head, tail[1:]) if len(tail) > len(head) else (head[:-1], tail)
            name = f"{head}…{tail}"
        results.append(name)
    return results
