"""The report of `chervil bench` as one HTML file, which needs no script and fetches nothing."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat

from chervil.cli.profile import files
from chervil.cli.profile.markup import Markup, lines, tag
from chervil.cli.profile.roofline import FONT_SIZE, Roofline, plotted
from chervil.cli.profile.text import RATE_HEADERS, instruction_text, peaks_text, rates, shape_text
from chervil.cli.terminal import Report, duration, short_name, size, type_text
from chervil.devices import capabilities_of
from chervil.errors import listed

_MAX_NODES, _FIRST_LAYERS = 6, 15
_PLOT_SIZES = {"wide": (960, 460), "narrow": (358, 380)}  # a phone gets its own, so that the text is not scaled down
_COLOURS = ("#2f6fb5", "#d9822b", "#3d9a6c", "#b5508f", "#7a62c9", "#a08a1e")
_GREY = "#8a929b"
# The columns that a phone leaves out. A layer's shape moves under its name there.
_WIDE_ONLY = ("", "Device", ">99th", ">Runs", ">Difference", ">GFLOP/s", ">GB/s", ">Calls", "Output")
_STYLE = (
    f"""
body {{ font: 15px/1.45 system-ui, sans-serif; color: #1f2429; background: #fff; max-width: 1000px; margin: 2em auto;
  padding: 0 1em }}
text {{ font: {FONT_SIZE}px ui-monospace, monospace; fill: #1f2429; text-anchor: middle; pointer-events: none }}
"""
    + """h1 { font-size: 1.35em; margin: 0; overflow-wrap: anywhere }
h2 { font-size: 1.15em; margin: 1.6em 0 .4em }
p, ul, summary { color: #4d555e; margin: .5em 0; overflow-wrap: anywhere }
ul { padding-left: 1.2em }
summary { cursor: pointer }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 4px 7px; border-bottom: 1px solid #e3e6ea; white-space: nowrap }
.name { white-space: normal; overflow-wrap: anywhere; min-width: 9em }
.name small { color: #636c76; font-size: 11.5px }
.number { text-align: right }
.scroll { overflow-x: auto }
.track { width: 80px }
.bar { height: 11px; min-width: 1px }
.key { display: inline-block; margin-right: 1em }
svg { width: 100% }
.grid { stroke: #e3e6ea }
.roof { stroke: #1f2429; stroke-width: 1.5 }
.cache { stroke-dasharray: 5 4 }
.leader { stroke: #636c76; stroke-width: .7; pointer-events: none }
.label { paint-order: stroke; stroke: #fff; stroke-width: 5px; stroke-linejoin: round }
circle { fill-opacity: .6; stroke: #fff }
circle:hover { fill-opacity: 1 }
@media (min-width: 701px) { .narrow { display: none } }
@media (max-width: 700px) { .wide { display: none } th, td { padding: 4px } body { margin: 1em auto } }
"""
)
_NOTES = (
    "Operations are the multiplications and additions that the kernel's algorithm does: fewer than the model states"
    " in a Winograd convolution, or in attention that skips masked keys. Each flat roof is one instruction's peak.",
    "Bytes are those that a layer reads or writes, each counted once. They are not measured traffic: a layer whose"
    " data is in a cache can lie above the slope of the memory.",
    "The roofs were measured around the profiled runs, on the same device with the same threads. Other work on the"
    " machine lowers them.",
)


def write(report: Report, path: str | os.PathLike[str]) -> None:
    files.write(path, _page(report))


def _page(report: Report) -> str:
    colours = dict(zip((x["name"] for x in report["kinds"]), chain(_COLOURS, repeat(_GREY))))
    head = (
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Markup(
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        ),
        tag("title", f"chervil bench {report['model']}"),
        tag("style", Markup(_STYLE)),
    )
    body = (
        *_summary(report),
        *_runtimes(report),
        *_kinds(report, colours),
        *_layers(report, colours),
        *_roofline(report, colours),
    )
    return f"<!DOCTYPE html>\n{tag('html', tag('head', *head), tag('body', *body), lang='en')}\n"


def _summary(report: Report) -> Iterator[Markup]:
    device = report["device"]
    yield tag("h1", *_breakable(report["model"]))
    yield tag(
        "p",
        f"Device: {device['name']} ({device['description']}){', a software driver' * device['software']}. ",
        f"{'Threads' if capabilities_of(device['name']).is_host else 'Threads on the CPU'}: {report['threads']}. ",
        f"Peak device memory: {size(report['peak_device_bytes'])}.",
    )
    sources: dict[str, list[str]] = {}
    for x in report["inputs"]:
        sources.setdefault(x["source"], []).append(f"{x['name']} {type_text(x)}")
    if inputs := [f"{listed(names, _MAX_NODES)} ({source})" for source, names in sources.items()]:
        yield tag("p", f"Inputs: {listed(inputs, _MAX_NODES)}.")


def _runtimes(report: Report) -> Iterator[Markup]:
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
    yield tag("h2", "Runtimes")
    yield _table(headers + [">Speed-up", ">Difference"] * bool(baselines), rows)
    cold = duration(report["cold_start_seconds"])
    yield tag("p", f"Start is from process start to first answer. Chervil's has a warm cache; a cold one takes {cold}.")
    if baselines and not capabilities_of(ours["device"]).is_host:
        yield tag("p", f"Only Chervil ran on {ours['device']}. The speed-up is over a baseline on the CPU.")


def _kinds(report: Report, colours: Mapping[str, str]) -> Iterator[Markup]:
    total = sum(x["seconds"] for x in report["kinds"])
    rows = [
        [_key(x["name"], colours), x["layers"], _bar(x["seconds"] / total, colours[x["name"]]), *_times(x, total)]
        for x in report["kinds"]
    ]
    yield tag("h2", "Time by kind of operator")
    yield _table(["Kind", ">Layers", "", ">Time", ">Share", *RATE_HEADERS], rows)
    yield tag("p", f"The layers take {duration(total)}. Each launch is timed alone, so that can exceed a run's time.")


def _layers(report: Report, colours: Mapping[str, str]) -> Iterator[Markup]:
    layers = report["layers"]
    total, slowest = sum(x["seconds"] for x in layers), max((x["seconds"] for x in layers), default=0)
    rows = [
        [
            *(number, _name(x), x["kind"], shape_text(x["shape"])),
            *(_bar(x["seconds"] / slowest, colours[x["kind"]]), *_times(x, total), x["calls"]),
        ]
        for number, x in enumerate(layers, 1)
    ]
    headers = [">#", "Layer", "Kind", "Output", "", ">Time", ">Share", *RATE_HEADERS, ">Calls"]
    yield tag("h2", "Layers")
    yield tag("p", "Slowest first. Hover over a name for the nodes that are fused with it.")
    yield _table(headers, rows[:_FIRST_LAYERS], "Kind")
    if rest := layers[_FIRST_LAYERS:]:
        title = f"{len(rest)} more, with {sum(x['seconds'] for x in rest) / total:.1%} of the time"
        yield tag("details", tag("summary", title), _table(headers, rows[_FIRST_LAYERS:], "Kind"))


def _name(layer: Report) -> Markup:
    """With what else there is to say of the layer in small print, and in a tooltip."""
    others, instruction = len({*layer["nodes"]} - {layer["name"]}), layer["instruction"] or "float32"
    facts = [instruction_text(instruction)] * (instruction != "float32")
    facts += ["Winograd"] * ("winograd" in layer["operators"])
    inputs = [f"from {', '.join(map(shape_text, layer['input_shapes']))}"] * bool(layer["input_shapes"])
    wide = tag("small", " · ".join(inputs + facts + [f"+{others} fused"] * bool(others)), class_="wide")
    narrow = tag("small", " · ".join([f"{layer['kind']} {shape_text(layer['shape'])}", *facts]), class_="narrow")
    title = lines(
        f"Nodes: {listed(layer['nodes'], 4 * _MAX_NODES)}",
        f"Operators: {layer['operators']}",
        f"Kernels: {listed(map(short_name, layer['kernels']), _MAX_NODES) or 'none'}",
    )
    return tag("div", tag("div", *_breakable(layer["name"])), wide, narrow, class_="name", title=title)


def _breakable(path: str) -> list[str]:
    """A line may end after each of its parts."""
    return [x for part in re.split(r"(?<=[/.;])(?!\d)", path) for x in (part, Markup("<wbr>"))]


def _roofline(report: Report, colours: Mapping[str, str]) -> Iterator[Markup]:
    layers, shown, notes = report["layers"], plotted(report), list(_NOTES)
    yield tag("h2", "Roofline")
    for name, (width, height) in _PLOT_SIZES.items():
        yield Roofline(report, width, height).svg(colours, class_=name)
    yield tag("p", *(_key(kind, colours) for kind in dict.fromkeys(x["kind"] for x in shown.values())))
    yield tag(
        "p", f"A point is a layer. Its area shows its time, and its number is its row above. {peaks_text(report)}"
    )
    if absent := [x["seconds"] for number, x in enumerate(layers, 1) if number not in shown]:
        share = sum(absent) / sum(x["seconds"] for x in layers)
        count = f"{len(absent)} of {len(layers)} layers, with {share:.1%} of the time"
        notes.insert(0, f"Not drawn: {count}. Operations are counted only in matmuls, convolutions and attention.")
    yield tag("ul", *(tag("li", note) for note in notes))


def _times(row: Report, total: float) -> list[str]:
    return [duration(row["seconds"]), f"{row['seconds'] / total:.1%}", *rates(row)]


def _key(kind: str, colours: Mapping[str, str]) -> Markup:
    return tag("span", tag("span", "● ", style=f"color: {colours[kind]}"), kind, class_="key")


def _bar(share: float, colour: str) -> Markup:
    return tag("div", tag("div", class_="bar", style=f"width: {share:.1%}; background: {colour}"), class_="track")


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]], *wide_only: str) -> Markup:
    """A header that starts with > marks a column of numbers. Cells past the last header are left out."""
    classes = [" ".join(["number"] * x.startswith(">") + ["wide"] * (x in (*_WIDE_ONLY, *wide_only))) for x in headers]
    styles = [{"class_": names} if names else {} for names in classes]

    def row(name: str, cells: Iterable[object]) -> Markup:
        return tag("tr", *(tag(name, cell, **style) for cell, style in zip(cells, styles)))

    every = row("th", (header.lstrip(">") for header in headers)), *(row("td", cells) for cells in rows)
    return tag("div", tag("table", *every), class_="scroll")
