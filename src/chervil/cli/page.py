"""The report of `chervil bench` as one HTML file, which needs no script and fetches nothing."""

import html
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from chervil.cli.terminal import Report, duration, printable, short_name, size, type_text
from chervil.devices import capabilities_of
from chervil.errors import InputError, listed
from chervil.formats.files import write_atomically
from chervil.frozen import frozen

_WIDTH, _HEIGHT = 1000, 480
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 984, 12, 428
_MAX_NUMBERED, _MAX_NODES = 12, 6
_COLOURS = ("#2f6fb5", "#d9822b", "#3d9a6c", "#b5508f", "#7a62c9", "#a08a1e")
_GREY = "#8a929b"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2429; background: #fff; max-width: 1000px; margin: 2em auto;
  padding: 0 1em }
h1 { font-size: 1.5em; margin: 0; overflow-wrap: anywhere }
h2 { font-size: 1.15em; margin: 1.6em 0 .4em }
p, ul { color: #4d555e; margin: .5em 0; overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 4px 7px; border-bottom: 1px solid #e3e6ea; white-space: nowrap }
td:last-child { white-space: normal; overflow-wrap: anywhere }
.number { text-align: right }
.scroll { overflow-x: auto }
.track { width: 130px }
.bar { height: 11px; min-width: 1px }
.key { display: inline-block; margin-right: 1em }
svg { width: 100%; font-size: 13px }
text { fill: #1f2429; text-anchor: middle; pointer-events: none }
.grid { stroke: #e3e6ea }
.roof { fill: none; stroke: #1f2429; stroke-width: 2 }
.label { paint-order: stroke; stroke: #fff; stroke-width: 3px }
circle { fill-opacity: .6; stroke: #fff }
circle:hover { fill-opacity: 1 }
"""
_NOTES = (
    "Operations are counted as the model states them, so a Winograd convolution, which does fewer, can pass the peak."
    " So can a matmul of integers, since the peak is that of float32.",
    "Bytes are the sizes of a kernel's buffers, not measured traffic. Data that is in a cache, or a buffer of which"
    " only a part is read, can put a kernel above the slope; data that is read twice counts once.",
    "Both limits were measured just after the runs, on the same device with the same threads: the peak by a loop of"
    " multiply-adds, and the bandwidth by reading one large buffer. Other work on the machine lowers them.",
)


class _Markup(str):
    """HTML that this module built. Any other string is text, and is escaped where it enters an element."""


def write(report: Report, path: str | os.PathLike[str]) -> None:
    page, file = _page(report).encode(), Path(path)
    try:
        if file.exists() and not file.is_file():
            raise InputError(f"cannot write {str(file)!r}: it is not a regular file")
        write_atomically(Path(os.path.realpath(file)), [page])
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {str(file)!r}: {getattr(error, 'strerror', error)}") from None


def _page(report: Report) -> str:
    colours = dict(zip(dict.fromkeys(map(_kind, report["kernels"])), _COLOURS))
    head = (
        _Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        _Markup(
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        ),
        _tag("title", f"chervil bench {report['model']}"),
        _tag("style", _Markup(_STYLE)),
    )
    body = (*_summary(report), *_runtimes(report), *_roofline(report, colours), *_profile(report, colours))
    return f"<!DOCTYPE html>\n{_tag('html', _tag('head', *head), _tag('body', *body), lang='en')}\n"


def _summary(report: Report) -> Iterator[_Markup]:
    device = report["device"]
    yield _tag("h1", report["model"])
    yield _tag(
        "p",
        f"Device: {device['name']} ({device['description']}){', a software driver' * device['software']}. ",
        f"{'Threads' if capabilities_of(device['name']).is_host else 'Threads on the CPU'}: {report['threads']}. ",
        f"Peak device memory: {size(report['peak_device_bytes'])}.",
    )
    if inputs := [f"{x['name']} {type_text(x)} ({x['source']})" for x in report["inputs"]]:
        yield _tag("p", f"Inputs: {listed(inputs, _MAX_NODES)}.")


def _runtimes(report: Report) -> Iterator[_Markup]:
    ours, *baselines = report["runtimes"]
    slowest = max(x["median_seconds"] for x in report["runtimes"])
    rows = [
        [
            *(x["name"], x["device"], _bar(x["median_seconds"] / slowest, _COLOURS[0] if x is ours else _GREY)),
            *(duration(x["median_seconds"]), duration(x["p99_seconds"]), x["runs"], duration(x["start_seconds"])),
            *(["", ""] if x is ours else [f"{x['median_seconds'] / ours['median_seconds']:.2f}x", f"{x['error']:.1e}"]),
        ]
        for x in report["runtimes"]
    ]
    headers = ["Runtime", "Device", "", ">Median", ">99th", ">Runs", ">Start"]
    yield _tag("h2", "Runtimes")
    yield _table(headers + [">Chervil's speed-up", ">Difference"] * bool(baselines), rows)
    cold = duration(report["cold_start_seconds"])
    yield _tag(
        "p", f"Start is from process start to first answer. Chervil's has a warm cache; a cold one takes {cold}."
    )
    if baselines and not capabilities_of(ours["device"]).is_host:
        yield _tag("p", f"Only Chervil ran on {ours['device']}. The speed-up is over a baseline on the CPU.")


def _profile(report: Report, colours: dict[str, str]) -> Iterator[_Markup]:
    kernels = report["kernels"]
    total, slowest = sum(x["seconds"] for x in kernels), max((x["seconds"] for x in kernels), default=0)
    rows = [
        [
            *(number, short_name(x["name"]), _bar(x["seconds"] / slowest, colours.get(_kind(x), _GREY))),
            *(duration(x["seconds"]), f"{x['seconds'] / total:.1%}", x["launches"]),
            *([f"{x['gflops']:.1f}", f"{x['share_of_peak']:.0%}"] if x["flops"] else ["-", "-"]),
            f"{x['gbytes_per_second']:.1f}" if x["bytes"] else "-",
            _tag("span", x["operators"], title=f"Nodes: {listed(x['nodes'], _MAX_NODES)}"),
        ]
        for number, x in enumerate(kernels, 1)
    ]
    yield _tag("h2", "Profile")
    yield _tag("p", f"The kernels take {duration(total)}. Each launch is timed alone, so that can exceed a run's time.")
    yield _table([">#", "Kernel", "", ">Time", ">Share", ">Calls", ">GFLOP/s", ">Of peak", ">GB/s", "Operators"], rows)


def _roofline(report: Report, colours: dict[str, str]) -> Iterator[_Markup]:
    kernels = report["kernels"]
    total = sum(x["seconds"] for x in kernels)
    placed = {number: x for number, x in enumerate(kernels, 1) if x["flops"] and x["bytes"]}
    yield _tag("h2", "Roofline")
    yield _plot(placed, total, report["peak_gflops"], report["peak_gbytes_per_second"], colours)
    kinds = dict.fromkeys(map(_kind, placed.values()))
    keys = [_tag("span", _tag("span", "● ", style=f"color: {colours.get(x, _GREY)}"), x, class_="key") for x in kinds]
    yield _tag("p", *keys)
    yield _tag("p", "A point's area shows its time, and its number is its row in the profile. Hover for more.")
    notes = list(_NOTES)
    if absent := [x["seconds"] for number, x in enumerate(kernels, 1) if number not in placed]:
        count = f"{len(absent)} of {len(kernels)} kernels, with {sum(absent) / total:.1%} of the time"
        notes.insert(0, f"Not drawn: {count}. Operations are counted only in matmuls, convolutions and attention.")
    yield _tag("ul", *(_tag("li", note) for note in notes))


@frozen
class _PlotAxis:
    """Logarithmic, from 10**low at the pixel `start` to 10**high at `end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> Self:
        low, high = math.log10(min(values)), math.log10(max(values))
        margin = max((high - low) / 10, 0.15)
        return cls(min(low - margin, high - 1), high + margin, start, end)

    def place(self, value: float) -> float:
        return self.start + (self.end - self.start) * (math.log10(value) - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        steps = (1, 2, 5) if self.high - self.low < 4 else (1,)
        ticks = (step * 10.0**power for power in range(math.floor(self.low), math.ceil(self.high)) for step in steps)
        return [tick for tick in ticks if self.low <= math.log10(tick) <= self.high]


def _plot(kernels: dict[int, Report], total: float, peak: float, bandwidth: float, colours: dict[str, str]) -> _Markup:
    ridge = peak / bandwidth
    intensities = [x["flops"] / x["bytes"] for x in kernels.values()]
    across = _PlotAxis.around([*intensities, ridge / 8, ridge * 4], _LEFT, _RIGHT)
    up = _PlotAxis.around([*(x["gflops"] for x in kernels.values()), peak, bandwidth * 10**across.low], _BOTTOM, _TOP)
    parts = [*_grid(across, up), *_roof(across, up, peak, bandwidth)]
    numbers: dict[tuple[float, float], int] = {}
    slowest = max((x["seconds"] for x in kernels.values()), default=0)
    # The slowest come first, so a small point is never under a large one.
    for (number, kernel), intensity in zip(kernels.items(), intensities):
        x, y = across.place(intensity), up.place(kernel["gflops"])
        title = _lines(
            f"{number}. {short_name(kernel['name'])}: {kernel['operators']}",
            f"{duration(kernel['seconds'])}, {kernel['seconds'] / total:.1%} of the time",
            f"{kernel['gflops']:.3g} GFLOP/s at {intensity:.3g} operations a byte",
            f"Nodes: {listed(kernel['nodes'], _MAX_NODES)}",
        )
        radius, colour = max(20 * math.sqrt(kernel["seconds"] / slowest), 3), colours.get(_kind(kernel), _GREY)
        parts.append(_tag("circle", _tag("title", title), cx=x, cy=y, r=radius, fill=colour))
        if number <= _MAX_NUMBERED and all(math.dist((x, y), other) > 16 for other in numbers):
            numbers[x, y] = number
    parts += [_tag("text", number, x=x, y=y + 4, class_="label") for (x, y), number in numbers.items()]
    return _tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label="Roofline plot")


def _grid(across: _PlotAxis, up: _PlotAxis) -> Iterator[_Markup]:
    for tick in across.ticks():
        yield _tag("path", d=f"M{across.place(tick):.1f} {_TOP}V{_BOTTOM}", class_="grid")
        yield _tag("text", f"{tick:g}", x=across.place(tick), y=_BOTTOM + 18)
    for tick in up.ticks():
        yield _tag("path", d=f"M{_LEFT} {up.place(tick):.1f}H{_RIGHT}", class_="grid")
        yield _tag("text", f"{tick:g}", x=_LEFT - 6, y=up.place(tick) + 4, style="text-anchor: end")
    yield _tag("text", "Arithmetic intensity: operations for each byte", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 8)
    yield _tag("text", "GFLOP/s", transform=f"translate(14 {(_TOP + _BOTTOM) / 2}) rotate(-90)")


def _roof(across: _PlotAxis, up: _PlotAxis, peak: float, bandwidth: float) -> Iterator[_Markup]:
    foot, corner, top = up.place(bandwidth * 10**across.low), across.place(peak / bandwidth), up.place(peak)
    yield _tag("polyline", points=f"{_LEFT},{foot:.1f} {corner:.1f},{top:.1f} {_RIGHT},{top:.1f}", class_="roof")
    angle = math.degrees(math.atan2(top - foot, corner - _LEFT))
    along = f"translate({(_LEFT + corner) / 2:.1f} {(foot + top) / 2:.1f}) rotate({angle:.1f})"
    yield _tag("text", f"Memory: {bandwidth:,.1f} GB/s", y=-8, transform=along, class_="label")
    text = f"Multiply-add peak: {peak:,.1f} GFLOP/s"
    # Left of the corner, where points are rare.
    yield _tag("text", text, x=corner - 8, y=top - 4, style="text-anchor: end", class_="label")


def _kind(kernel: Report) -> str:
    return str(kernel["name"]).rpartition("_")[0] or str(kernel["name"])


def _bar(share: float, colour: str) -> _Markup:
    return _tag("div", _tag("div", class_="bar", style=f"width: {share:.1%}; background: {colour}"), class_="track")


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> _Markup:
    """A header that starts with > marks a column of numbers. Cells past the last header are left out."""
    styles = [{"class_": "number"} if header.startswith(">") else {} for header in headers]

    def row(name: str, cells: Iterable[object]) -> _Markup:
        return _tag("tr", *(_tag(name, cell, **style) for cell, style in zip(cells, styles)))

    lines = row("th", (header.lstrip(">") for header in headers)), *(row("td", cells) for cells in rows)
    return _tag("div", _tag("table", *lines), class_="scroll")


def _tag(name: str, *children: object, **attributes: object) -> _Markup:
    pairs = "".join(f' {key.strip("_").replace("_", "-")}="{_escaped(value)}"' for key, value in attributes.items())
    return _Markup(f"<{name}{pairs}>{''.join(map(_escaped, children))}</{name}>")


def _lines(*lines: str) -> _Markup:
    return _Markup("\n".join(map(_escaped, lines)))


def _escaped(item: object) -> str:
    if isinstance(item, _Markup):
        return item
    return html.escape(printable(f"{item:.1f}" if isinstance(item, float) else str(item)))
