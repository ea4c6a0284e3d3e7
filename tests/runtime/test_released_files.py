"""Engines that releases saved still open. The files stand for those in the wild, so they are never made again."""

from pathlib import Path

import numpy as np
import pytest
from runtime.models import random

import chervil
from chervil.api.engine import compiled_model
from chervil.formats import source
from chervil.formats.chv import Archive
from chervil.formats.files import OpenFile

DATA = Path(__file__).parent / "data"
# Each holds relu(x @ W + B).
DENSE = sorted(path for path in DATA.glob("**/*.chv") if not path.name.startswith("int8"))
W, B = np.arange(20, dtype="f").reshape(4, 5) / 8 - 1, np.arange(5, dtype="f")


@pytest.mark.parametrize("path", DENSE, ids=lambda path: path.relative_to(DATA).as_posix())
def test_a_file_gives_its_answer_and_can_be_saved_again(path, tmp_path):
    x = random(2, 4)
    for source_path in (path, tmp_path / "again.chv"):
        engine = chervil.load(source_path, compile=source_path == path)
        (y,) = engine.run({engine.inputs[0].name: x}).values()
        engine.save(tmp_path / "again.chv")
        np.testing.assert_allclose(y, np.maximum(x @ W + B, 0), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("name", ["version1_onnx", "version1_graph", "875e906/onnx", "875e906/graph"])
def test_a_file_keeps_its_names(name):
    engine = chervil.load(DATA / f"{name}.chv")
    assert [(x.name, x.shape) for x in (*engine.inputs, *engine.outputs)] == [("x", ("n", 4)), ("y", ("n", 5))]


def test_every_format_has_a_file():
    formats = {Archive(OpenFile.open(path)).index["source"]["format"].partition("#")[0] for path in DENSE}
    # A language model cannot be saved.
    assert formats == {
        "graph",
        *(name for name, (module, _) in source._READERS.items() if not module.startswith("llm.")),
    }


@pytest.mark.parametrize("name", ["int8", "int8_float16"])
def test_int8_ranges_still_find_their_layers(name):
    """A convolution and two matmuls. A layer whose key changed would silently stay in floats."""
    engine, stored = chervil.load(DATA / "875e906" / f"{name}.chv"), np.load(DATA / "875e906" / f"{name}.npz")
    feed = {"x": stored["x"]}
    # The weights' grid depends on the instruction set, so the answers agree only to the quantisation error.
    np.testing.assert_allclose(engine.run(feed)["y"], stored["y"], 0, 0.08, strict=True)
    assert sum("int8" in launch.label for launch in compiled_model(engine).explain(feed).lowered.plan.launches) == 3
