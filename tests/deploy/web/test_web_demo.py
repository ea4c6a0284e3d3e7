"""The demo page as a visitor meets it, and the label files that it takes."""

import io
import json
import re

import numpy as np
import pytest
from deploy.web.exported import model_of
from kernel_harness import graph_of, weights
from PIL import Image

from chervil.deploy import web
from chervil.deploy.export_model import ExportModel
from chervil.deploy.web.demo import Demo
from chervil.deploy.web.labels import read_labels
from chervil.errors import InputError
from chervil.ir import build
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate

N = Symbol("n")
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
LABELS = [f"</script><b>kind {n}</b>" for n in range(9)]

# After each drop, once the status matches: what a phone's screen holds.
VISIT = """async (folder, steps) => {
  const frame = Object.assign(document.createElement("iframe"), { width: 390, height: 664 });
  frame.src = folder + "index.html";
  document.body.append(frame);
  const all = (selector) => [...frame.contentDocument.querySelectorAll(selector)];
  const text = (selector) => all(selector).map((x) => x.textContent);
  const seen = [];
  for (const [files, awaited] of steps) {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of Object.entries(files)) dataTransfer.items.add(new File([bytes], name));
    all("#drop")[0]?.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    do await new Promise((go) => setTimeout(go, 10));
    while (!new RegExp(awaited).test(text("#status")[0] ?? "not yet") && !text("#status.error").length);
    seen.push({
      facts: text("#backend-name, #time"), errors: text(".error"), inputs: text("#inputs li"),
      names: text(".score > :first-child"), scores: text(".score small"), captions: text("article > small"),
      isInView: all(".score").every((x) => x.getBoundingClientRect().bottom < 664),
      boxes: all("#boxes b").map((x) => [x.textContent, x.style.inset]), asksForPicture: !all("#picture")[0].hidden,
    });
  }
  frame.remove();
  return seen;
}"""


def visit(page, files, *drops):
    """What the page shows after each drop of files."""
    steps = [({name: np.frombuffer(data, np.uint8) for name, data in x.items()}, "^$") for x in drops]
    return page.call(VISIT, page.serve(files), [({}, "^$|ready for an image"), *steps], timeout=60)


def picture():
    Image.fromarray(PIXELS).save(png := io.BytesIO(), "PNG")
    return {"image.png": png.getvalue()}


def demo(tmp_path, lines, scale=None):
    (tmp_path / "labels.txt").write_text("\n".join(lines))
    return Demo(tmp_path / "labels.txt", scale)


def classifier(shape):
    return graph_of(lambda x: build.matmul(build.reshape(x, (N, 144)), weights(144, 9)), (N, *shape))


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_picture_is_scaled_and_named_on_the_first_screen(page, tmp_path, channels_last):
    mean, std = [0.2, 0.5, 0.7], [0.25]
    x = np.float32((PIXELS / 255 - mean) / std).transpose((0, 1, 2) if channels_last else (2, 0, 1))
    graph = classifier(x.shape)
    (scores,) = evaluate(graph, [x[None]])[0]
    best = np.argsort(-scores)[:5]
    files = web.bundle(graph, "model", "the model", ["wasm"], demo(tmp_path, ["background", *LABELS], (mean, std)))
    others = ({"labels.txt": "\r\n".join(lines).encode()} for lines in (LABELS[::-1], LABELS[:7]))
    _, shown, renamed, mismatched, broken = visit(page, files, picture(), *others, {"notes.pdf": b"%PDF"})
    assert shown["names"] == [LABELS[n] for n in best] and shown["isInView"]
    np.testing.assert_allclose(list(map(float, shown["scores"])), scores[best], 1e-3)
    assert re.fullmatch(r"WebAssembly [\d.]+ m?s", " ".join(shown["facts"]))
    assert renamed["names"] == [LABELS[8 - n] for n in best]
    assert mismatched["errors"] == ["There are 7 labels for 9 classes."]
    assert mismatched["names"] == [f"Class {n}" for n in best]
    assert "notes.pdf is not an image" in broken["errors"][0]


def test_boxes_are_drawn(page, tmp_path):
    model = model_of("""g (float[1, 3, 6, 8] x) => (float[3, 4] boxes, int64[3] kinds, float[3] scores)
        <float[3, 4] corners = {0, 0, 1, 1, 2, 3, 4, 6, 0, 0, 8, 3}, float[3] likely = {0.1, 0.9, 0.5}> {
        boxes = Identity(corners)  scores = Identity(likely)  kinds = Constant<value = int64[3] {0, 1, 2}>() }""")
    files = web.export(ExportModel(model), ["wasm"], demo(tmp_path, ["cat", "dog"]))
    _, shown = visit(page, files, picture())
    assert shown["boxes"] == [["dog", "50% 50% 0% 25%"], ["Class 2", "0% 0% 50%"]]
    assert shown["errors"] == ["There are 2 labels, but the model gives class 2."]


@pytest.mark.parametrize(("past", "present"), [("past_key_values", "present"), ("a", "b")])
def test_a_cache_with_three_heads_is_no_picture(page, past, present):
    model = model_of(f"""g (float[1, 3, t, 64] {past}, float[1, n] x) => (float[1, 3, all, 64] {present}, float[1, n] y)
        <int64[4] heads = {{1, 3, 1, 64}}> {{
        new = ConstantOfShape(heads)  {present} = Concat<axis = 2>({past}, new)  y = Neg(x) }}""")
    (shown,) = visit(page, web.export(ExportModel(model), ["wasm"]))
    assert not shown["asksForPicture"] and not shown["errors"] and shown["captions"] == ["y: float32 [1, 16]"]


@pytest.mark.parametrize(
    ("lines", "scale", "problem"),
    [
        (LABELS[1:], None, "has 8 labels, but output 'output0' has 9 classes"),
        ([*LABELS, "more"], None, "neither the first label nor the last stands for the background"),
        (LABELS, ([0.5, 0.5], [1]), "one for each of 3 channels"),
    ],
)
def test_options_that_do_not_suit_the_model(tmp_path, lines, scale, problem):
    with pytest.raises(InputError, match=problem):
        web.bundle(classifier((3, 6, 8)), "model", "the model", demo=demo(tmp_path, lines, scale))


NAMES = ["tench", "50 km/h", "red fox, Vulpes"]


@pytest.mark.parametrize(
    "data",
    [
        "\n".join(NAMES).encode(),
        "\r\n".join([*NAMES, "", ""]).encode("utf-8-sig"),
        "\n".join(NAMES).encode("utf-16"),
        "".join(f"{n}  {name}\n" for n, name in enumerate(NAMES)).encode(),
        "".join(f"{n}:{NAMES[n]}\n" for n in (2, 0, 1)).encode(),
        "".join(f"n0144076{n} {name}\n" for n, name in enumerate(NAMES)).encode(),
        json.dumps(NAMES).encode(),
        json.dumps({"model_type": "vit", "id2label": {n: NAMES[n] for n in (1, 2, 0)}}).encode("utf-8-sig"),
        json.dumps({n: ["n01440764", name] for n, name in enumerate(NAMES)}).encode(),
        repr(dict(enumerate(NAMES))).encode(),
    ],
    ids=["plain", "bom", "utf16", "numbered", "colons", "synsets", "list", "config", "keras", "python"],
)
def test_label_files(tmp_path, data):
    (tmp_path / "labels").write_bytes(data)
    assert read_labels(tmp_path / "labels") == NAMES


def test_numbers_that_skip_and_numbers_that_are_names(tmp_path):
    assert read_labels(demo(tmp_path, ["1 cat", "3 dog"]).labels) == ["", "cat", "", "dog"]
    assert read_labels(demo(tmp_path, ["30 km/h", "50 km/h"]).labels) == ["30 km/h", "50 km/h"]


@pytest.mark.parametrize(
    ("data", "problem"),
    [(b"\n", "names no class"), (b"\x89PNG", "not UTF-8"), (b'["a", ', "not valid JSON"), (b'{"a": 1}', "id2label")],
)
def test_bad_label_files(tmp_path, data, problem):
    (tmp_path / "labels").write_bytes(data)
    with pytest.raises(InputError, match=f"labels'.*{problem}"):
        read_labels(tmp_path / "labels")
