"""The page that `bench --report` writes."""

import math
import os
import re
from html.parser import HTMLParser
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from chervil import InputError
from chervil.cli import page
from chervil.cli.profile.roofline import FONT_SIZE

HOSTILE = '</title></svg><script>alert(1)</script>"\' onload="x" &lt; <!--'


class Parsed(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.elements, self.text = [], ""
        page.write(report, "page.html")
        self.feed(Path("page.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        """Without the second plot, which is for phones."""
        end = [position for position, (tag, _) in enumerate(self.elements) if tag == "svg"][1]
        return [attributes for tag, attributes in self.elements[:end] if tag == name]


def layer(seconds, operations, nbytes, name="dense"):
    rates = {"gops": operations / seconds / 1e9, "gbytes_per_second": nbytes / seconds / 1e9, "of_peak": 0.5}
    counts = {"calls": 1, "seconds": seconds, "operations": operations, "bytes": nbytes, "instruction": "float32"}
    shapes = {"kind": "matmul", "shape": [3, 5], "input_shapes": [[3, 4], [4, 5]]}
    return {"name": name, "operators": name, "nodes": [name], "kernels": [name]} | shapes | counts | rates


def sample(layers, name="m"):
    times = {"p99_seconds": 1.0, "runs": 3, "start_seconds": 1.0}
    return {
        "model": name,
        "device": {"name": "cpu", "description": name, "software": False},
        "inputs": [{"name": name, "dtype": "float32", "shape": [1], "source": name}],
        "runtimes": [
            {"name": "chervil", "device": "cpu", "median_seconds": 0.2, "error": None} | times,
            {"name": "onnxruntime", "device": "cpu", "median_seconds": 0.5, "error": math.inf} | times,
        ],
        "layers": layers,
        "kinds": [x | {"name": "matmul", "layers": len(layers)} for x in layers[:1]],
    } | {
        "threads": 1,
        "cold_start_seconds": 2.0,
        "peak_device_bytes": 1,
        "instruction_peak_gops": {"float32": 100.0},
        "cache_gbytes_per_second": None,
        "peak_gbytes_per_second": 10.0,
    }


def test_a_real_report_is_drawn_and_needs_nothing_else(model, report):
    model()
    result = report("bench", "m.onnx", "--seconds", "0.02", "--threads", "1", "--shape", "n=64")
    (only,) = result["kernels"]
    assert only["flops"] == 2 * 64 * 4 * 2 and only["bytes"] >= 4 * 64 * (4 + 2)
    parsed = Parsed(result)
    assert len(parsed.all("circle")) == 1
    assert all(x in parsed.text for x in ("m.onnx", "product", "64x2", f"{result['peak_gbytes_per_second']:,.0f} GB/s"))
    assert not re.search(r"<script|<link|src=|href=|url\(|@import", Path("page.html").read_text("utf-8"))


def test_points_lie_where_their_rates_put_them():
    at_the_ridge, on_the_slope, past_the_peak = layer(4, 4e11, 4e10), layer(1, 1e10, 1e10), layer(1, 1e12, 1e10)
    parsed = Parsed(sample([at_the_ridge, on_the_slope, past_the_peak, layer(2, 0, 8), layer(2, 0, 0, "cpu")]))
    flat, rising = parsed.all("line")
    foot, corner = (complex(float(rising[f"x{n}"]), float(rising[f"y{n}"])) for n in (1, 2))
    assert (flat["x1"], flat["y1"]) == (rising["x2"], rising["y2"])
    ridge, slope, past = (complex(float(x["cx"]), float(x["cy"])) for x in parsed.all("circle"))
    assert ridge == corner
    assert ((slope - foot) / (corner - foot)).imag == pytest.approx(0, abs=1e-3)
    assert past - ridge == pytest.approx(ridge - slope, abs=0.3)  # a decade each way
    assert past.imag > 0 and past.imag < ridge.imag
    large, small, _ = (float(x["r"]) for x in parsed.all("circle"))
    assert large == pytest.approx(2 * small, abs=0.15)
    assert "2 of 5 layers, with 40.0% of the time" in parsed.text and "2.50x" in parsed.text


@pytest.mark.parametrize("seed", range(6))
def test_labels_neither_overlap_nor_leave_the_plot(seed):
    """Crowds of points, from all in one place to spread over many decades, under roofs that nearly coincide."""
    rng, spread = np.random.default_rng(seed), (0, 0.02, 0.3, 1, 3, 6)[seed]
    operations, nbytes = 1e11 / 10 ** (spread * rng.random(40)), 1e9 * 10 ** (spread * rng.uniform(-1, 1, 40))
    report = sample([layer(1, *pair) for pair in zip(operations, nbytes)])
    report["instruction_peak_gops"] |= {"dot_bfloat16": 101.0, "tdpbusd": 1600.0}
    page.write(report | {"cache_gbytes_per_second": 11.0}, "page.html")
    plots = re.findall(r"<svg.*?</svg>", Path("page.html").read_text("utf-8"), re.DOTALL)
    assert len(plots) == 2
    for plot in map(ElementTree.fromstring, plots):
        width, height = map(float, plot.get("viewBox").split()[2:])
        texts, boxes = [x for x in plot.iter("text") if x.get("x")], [(2, height / 2 - 50, 14, height / 2 + 10)]
        for text in texts:  # a monospaced letter is 0.6 em wide, and reaches 0.8 em up and 0.25 em down
            x, y, half = float(text.get("x")), float(text.get("y")), len(text.text) * 0.3 * FONT_SIZE
            boxes.append((x - half, y - 0.8 * FONT_SIZE, x + half, y + 0.25 * FONT_SIZE))
        assert all(x0 >= 0 and y0 >= 0 and x1 <= width and y1 <= height for x0, y0, x1, y1 in boxes)
        assert all(a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1] for a, b in combinations(boxes, 2))
        roofs = {"float32 100", "bfloat16 101", "AMX int8 1,600", "memory 10 GB/s", "cache 11 GB/s"}
        assert roofs <= {x.text for x in texts}
        leaders = sum(x.get("class") == "leader" for x in plot.iter("path"))  # their labels come last
        ranges = [part.split("-") for x in texts[-leaders:] for part in x.text.split(",")]
        assert sorted(n for x in ranges for n in range(int(x[0]), int(x[-1]) + 1)) == list(range(1, 16))


@pytest.mark.parametrize("layers", [[], [layer(1, 0, 0)]])
def test_a_model_without_counted_operations_still_has_a_roof(layers):
    parsed = Parsed(sample(layers))
    assert parsed.all("line") and not parsed.all("circle")


def test_names_stay_text():
    def drawn(name):
        return Parsed(sample([layer(1, 1e9, 1e9, name)], name))

    plain, hostile = drawn("harmless"), drawn(HOSTILE + "\x1b\u202e\udc80")
    shown = HOSTILE + r"\x1b\u202e\udc80"
    assert hostile.text == plain.text.replace("harmless", shown)
    assert [x for x in hostile.elements if x[0] != "wbr"] == [
        (tag, {key: value.replace("harmless", shown) for key, value in attributes.items()})
        for tag, attributes in plain.elements
        if tag != "wbr"
    ]


@pytest.mark.parametrize(
    ("path", "reason"), [("absent/page.html", "No such file"), (".", "not a regular file"), ("a\0", "null")]
)
def test_an_unwritable_path_is_one_error(path, reason):
    with pytest.raises(InputError, match=f"^cannot write {re.escape(repr(str(Path(path))))}: .*{reason}"):
        page.write(sample([]), path)
    assert not os.listdir()
