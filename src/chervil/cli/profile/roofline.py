"""The roofline plot, as SVG. Its text is monospaced, so that each label's box is known and none overlaps another."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple, Self

from chervil.cli.profile.markup import Markup, lines, tag
from chervil.cli.profile.text import instruction_text, shape_text
from chervil.cli.terminal import Report, duration
from chervil.frozen import frozen

FONT_SIZE = 12
_LETTER, _LINE = 0.62 * FONT_SIZE, 1.3 * FONT_SIZE
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 6, 6, 42  # the margins
_MAX_NUMBERED, _CROWD_RADIUS = 15, 8


class _Box(NamedTuple):
    """Around a centre."""

    x: float
    y: float
    width: float
    height: float

    def meets(self, other: "_Box") -> bool:
        is_level = 2 * abs(self.y - other.y) < self.height + other.height
        return is_level and 2 * abs(self.x - other.x) < self.width + other.width


@frozen
class _Axis:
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
        """Whole powers first, so that they get their labels where not all fit."""
        steps = (1, 2, 5) if abs(self.end - self.start) / (self.high - self.low) > 140 else (1,)
        ticks = (step * 10.0**power for step in steps for power in range(math.floor(self.low), math.ceil(self.high)))
        return [tick for tick in ticks if self.low <= math.log10(tick) <= self.high]


class _Labels:
    def __init__(self) -> None:
        self.elements: list[Markup] = []
        self._taken: list[_Box] = []

    def add(
        self, text: str, centres: Iterable[tuple[float, float]], within: _Box, avoided: Sequence[_Box] = ()
    ) -> _Box | None:
        """At the first free place that covers the fewest of `avoided`, or nowhere."""
        boxes = [_Box(x, y, len(text) * _LETTER + 3, _LINE) for x, y in centres]
        inside = _Box(within.x, within.y, within.width - boxes[0].width, within.height - _LINE)
        free = [box for box in boxes if inside.meets(_Box(box.x, box.y, 0, 0)) and not any(map(box.meets, self._taken))]
        box = min(free, key=lambda box: sum(map(box.meets, avoided)), default=None)
        if box:
            self._taken.append(box)
            self.elements.append(tag("text", text, x=box.x, y=box.y + 0.35 * FONT_SIZE, class_="label"))
        return box


class Roofline:
    def __init__(self, report: Report, width: int, height: int) -> None:
        self._width, self._height, self._labels = width, height, _Labels()
        self._layers, self._total = plotted(report), sum(x["seconds"] for x in report["layers"])
        self._peaks: Mapping[str, float] = report["instruction_peak_gops"]
        slopes = {"memory": report["peak_gbytes_per_second"], "cache": report["cache_gbytes_per_second"]}
        self._slopes = {name: rate for name, rate in slopes.items() if rate}
        ridges = [peak / slope for peak in self._peaks.values() for slope in self._slopes.values()]
        intensities = [*map(_intensity, self._layers.values()), min(ridges) / 3, max(ridges) * 3]
        self._across = _Axis.around(intensities, _LEFT, width - _RIGHT)
        rates = [*(x["gops"] for x in self._layers.values()), *self._peaks.values()]
        self._up = _Axis.around([*rates, min(self._peaks.values()) / 10], height - _BOTTOM, _TOP)
        inner = width - _LEFT - _RIGHT, height - _TOP - _BOTTOM
        self._area = _Box(_LEFT + inner[0] / 2, _TOP + inner[1] / 2, *inner)
        slowest = max((x["seconds"] for x in self._layers.values()), default=0)
        self._points = {number: self._point(x, slowest) for number, x in self._layers.items()}

    def svg(self, colours: Mapping[str, str], **attributes: object) -> Markup:
        parts = [*self._grid(), *self._roofs(), *self._circles(colours), *self._numbers(), *self._labels.elements]
        size = f"0 0 {self._width} {self._height}"
        return tag("svg", *parts, viewBox=size, role="img", aria_label="Roofline plot", **attributes)

    def _point(self, layer: Report, slowest: float) -> _Box:
        diameter = max(self._height / 22 * math.sqrt(layer["seconds"] / slowest), 5.0)
        return _Box(self._across.place(_intensity(layer)), self._up.place(layer["gops"]), diameter, diameter)

    def _grid(self) -> Iterator[Markup]:
        right, bottom, labels = self._across.end, self._up.start, self._labels
        whole = _Box(self._width / 2, self._height / 2, self._width, self._height)
        labels.add("Operations for each byte", [(self._area.x, self._height - 10.0)], whole)
        for tick in self._up.ticks():
            y, text = self._up.place(tick), _number(tick)
            yield tag("path", d=f"M{_LEFT} {y:.1f}H{right}", class_="grid")
            labels.add(text, [(_LEFT - 4 - len(text) * _LETTER / 2, y)], whole)
        for tick in self._across.ticks():
            x = self._across.place(tick)
            yield tag("path", d=f"M{x:.1f} {_TOP}V{bottom}", class_="grid")
            labels.add(_number(tick), [(x, bottom + 12.0)], whole)
        yield tag("text", "GFLOP/s", transform=f"translate(11 {self._area.y:.1f}) rotate(-90)")

    def _roofs(self) -> Iterator[Markup]:
        across, up, points = self._across, self._up, list(self._points.values())
        top, steepest = max(self._peaks.values()), max(self._slopes.values())
        for slope in self._slopes.values():  # so that labels keep off the slopes too
            corners = (top * 0.9**n for n in range(100))
            points += [_Box(across.place(rate / slope), up.place(rate), 2, 2) for rate in corners]
        for name, peak in sorted(self._peaks.items(), key=lambda pair: -pair[1]):
            left, y, text = across.place(peak / steepest), up.place(peak), f"{instruction_text(name)} {peak:,.0f}"
            yield tag("line", x1=left, y1=y, x2=across.end, y2=y, class_="roof")
            first = int(left + len(text) * _LETTER / 2)  # near the corner, where points are rare
            places = product((y - 10, y + 10), (*range(first, self._width, 12), *range(first, _LEFT, -12)))
            self._labels.add(text, [(float(x), y) for y, x in places], self._area, points)
        for name, slope in self._slopes.items():
            start = max(10**across.low, 10**up.low / slope)
            (x1, y1), (x2, y2) = ((across.place(x), up.place(slope * x)) for x in (start, top / slope))
            yield tag("line", x1=x1, y1=y1, x2=x2, y2=y2, class_=f"roof {name}")
            text = f"{name} {slope:,.0f} GB/s"
            # Beside the line: to its right and below, or to its left and above.
            dx, shares = len(text) * _LETTER / 2 + 5, [n / 20 for n in range(1, 20)]
            sides = (1, -1) if name == "memory" else (-1, 1)
            centres = [(x1 + (x2 - x1) * t + s * dx, y1 + (y2 - y1) * t + s * 11) for s in sides for t in shares]
            self._labels.add(text, centres, self._area, points)

    def _circles(self, colours: Mapping[str, str]) -> Iterator[Markup]:
        """The slowest come first, so a small point is never under a large one."""
        for number, x in self._layers.items():
            title = lines(
                f"{number}. {x['name']}: {x['kind']} {shape_text(x['shape'])}",
                f"{duration(x['seconds'])}, {x['seconds'] / self._total:.1%} of the time",
                f"{x['gops']:.1f} GFLOP/s at {_intensity(x):.3g} operations a byte",
            )
            point = self._points[number]
            yield tag("circle", tag("title", title), cx=point.x, cy=point.y, r=point.width / 2, fill=colours[x["kind"]])

    def _numbers(self) -> Iterator[Markup]:
        """Each beside its point, with a line to it. Points in one place, as of a repeated layer, share a label."""
        points, crowds = list(self._points.values()), dict[_Box, list[int]]()
        for number, point in self._points.items():
            if number <= _MAX_NUMBERED:
                first = next((x for x in crowds if math.dist(x[:2], point[:2]) < _CROWD_RADIUS), point)
                crowds.setdefault(first, []).append(number)
        turns = [(math.sin(n * math.pi / 8), math.cos(n * math.pi / 8)) for n in sorted(range(-7, 9), key=abs)]
        for point, numbers in crowds.items():
            text, distances = _ranges(numbers), (point.width / 2 + gap for gap in (12, 24, 38, 54, 72, 92))
            half = (len(text) - 1) * _LETTER / 2
            centres = [(point.x + (r + half) * dx, point.y + r * dy) for r in distances for dx, dy in turns]
            if box := self._labels.add(text, centres, self._area, points):
                yield tag("path", d=f"M{point.x:.1f} {point.y:.1f}L{box.x:.1f} {box.y:.1f}", class_="leader")


def plotted(report: Report) -> dict[int, Report]:
    """The layers that have a place in the plot, by their rows in the profile."""
    return {number: x for number, x in enumerate(report["layers"], 1) if x["operations"] and x["bytes"]}


def _ranges(numbers: Sequence[int]) -> str:
    """Such as "1-3,7"."""
    starts, ends = ([n for n in numbers if n + step not in numbers] for step in (-1, 1))
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends))


def _intensity(layer: Report) -> float:
    return float(layer["operations"] / layer["bytes"])


def _number(tick: float) -> str:
    """Of at most five letters."""
    return f"{tick:g}" if 0.001 <= tick < 1e5 else f"{tick:.0e}".replace("+", "").replace("-0", "-").replace("e0", "e")
