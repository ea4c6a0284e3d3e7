"""The README's chart of speed-ups, with the losses."""

import re
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any, NamedTuple

from benchmarks.publish.figures import mean_speed_up, model_title, speed_up, where

_TIMES = "\N{MULTIPLICATION SIGN}"
_WIDTH, _TOP, _PITCH, _BAR, _MARGIN = 520, 46, 20, 13, 12
_LEFT, _LONGEST = 200, 128  # where the bars begin, and the length of the longest
# It has a background of its own, so that it is readable where the page's theme is not the system's.
_STYLE = """
svg { font: 13px -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.card { fill: #fff; stroke: #d1d9e0 } .quiet { fill: #59636e; font-size: 11px } .level { stroke: #1f2328 }
.part { font-style: italic }
.win { fill: #2da44e } .loss { fill: #e16f24 } .strong { font-weight: 600 } .end { text-anchor: end }
@media (prefers-color-scheme: dark) {
  svg { fill: #f0f6fc } .card { fill: #0d1117; stroke: #3d444d } .quiet { fill: #9198a1 } .level { stroke: #f0f6fc }
}
"""


class Bar(NamedTuple):
    label: str
    peer: str
    speed_up: float


def bars(tables: Mapping[str, Any]) -> Iterator[Bar]:
    """A failure or a wrong answer gives a bar of no length."""

    def rows(table: str, **wanted: object) -> list[dict]:
        return where(tables[table]["rows"], **wanted)

    def mean(label: str, table: str, peer: str, chosen: list[dict], ours: str = "chervil") -> Bar:
        design, usual = (_design(tables[x]["machine"]) for x in (table, "cpu"))
        label += f", mean of {len(chosen)}" if design == usual else f", mean, {design}"
        return Bar(label, peer, mean_speed_up(chosen, ours) or 0)

    def worst(label: str, peer: str, chosen: list[dict]) -> Bar:
        row = min(chosen, key=lambda row: speed_up(row) or 0)
        return Bar(label.format(model_title(row["model"])), peer, speed_up(row) or 0)

    onnx, language = "ONNX Runtime, OpenVINO", "llama.cpp, ORT GenAI"
    yield mean("ONNX float32", "cpu", onnx, float32 := rows("cpu", threads=1))
    yield worst("worst: {}", onnx, float32)
    int8 = [row for row in rows("other", threads=1) if row["model"].endswith("_int8")]
    yield mean("ONNX int8", "other", onnx, int8)
    yield worst("worst: {}", onnx, int8)
    yield worst("worst on Xeon with AMX", "OpenVINO", rows("other_amx"))
    yield mean("LLM prompt", "language_speed", language, rows("language_speed", threads=1, case="prompt"))
    yield mean("LLM decoding", "language_speed", language, rows("language_speed", threads=1, case="decoding"))
    yield mean("PyTorch", "pytorch_intel_mkl", "eager, Inductor", rows("pytorch_intel_mkl", threads=1))
    yield mean("WebAssembly", "web", "onnxruntime-web", rows("web", threads=1))
    yield mean("First start", "startup", onnx, rows("startup"), "chervil cold")
    yield worst("H100, CUDA: {}", "eager PyTorch", rows("h100", device="cuda", model="resnet50"))
    yield worst("worst: {}", "eager PyTorch", rows("h100", device="cuda"))


def svg(tables: Mapping[str, Any]) -> str:
    found = list(bars(tables))
    scale, bottom = _LONGEST / max(bar.speed_up for bar in found), _TOP + _PITCH * len(found)
    level, right, height = _LEFT + scale, _WIDTH - _MARGIN, bottom + 40
    summary = "; ".join(f"{bar.label}: {bar.speed_up:.2f}{_TIMES} against {bar.peer}" for bar in found)
    parts = [
        f"<title>{escape(summary)}</title>\n<style>{_STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{_WIDTH - 1}" height="{height - 1}" rx="6"/>',
        _text("strong", _MARGIN, 21, "Speed-up over the faster peer"),
        _text("quiet", level - 6, _TOP - 7, f"1{_TIMES}"),
        _text("quiet end", right, _TOP - 7, "Against"),
    ]
    labels = []
    for number, bar in enumerate(found):
        top, length = _TOP + number * _PITCH, bar.speed_up * scale
        kind = "loss" if round(bar.speed_up, 2) < 1 else "win"
        parts.append(f'<rect class="{kind}" x="{_LEFT}" y="{top}" width="{length:.1f}" height="{_BAR}" rx="2"/>')
        value = f"{bar.speed_up:.2f}{_TIMES}" if bar.speed_up else "failed"
        is_part = bar.label.startswith("worst")  # of the group above it
        labels += [
            _text("part" if is_part else "whole", _MARGIN + 12 * is_part, top + 11, bar.label),
            _text("strong", max(_LEFT + length, level) + 5, top + 11, value),
            _text("quiet end", right, top + 11, bar.peer),
        ]
    parts += [f'<path class="level" d="M{level:.1f} {_TOP - 4}V{bottom - 3}"/>', *labels]
    processor, threads = tables["cpu"]["machine"].partition(",")[0], tables["startup"]["rows"][0]["threads"]
    notes = (
        f"Unless named: {processor}, 1 thread; a first start, which compiles, has {threads}.",
        "Means are geometric. LLMs are SmolLM2 in 4 to 8 bits. The H100 runs float32 at batch 1.",
    )
    parts += [_text("quiet", _MARGIN, bottom + 14 * line, note) for line, note in enumerate(notes, 1)]
    size = f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size}>', *parts, "</svg>\n"])


def _design(machine: str) -> str:
    return match[1] if (match := re.search(r"\((.*?)\)", machine)) else machine


def _text(classes: str, x: float, y: float, text: str) -> str:
    return f'<text class="{classes}" x="{x:.0f}" y="{y:.0f}">{escape(text, quote=False)}</text>'
