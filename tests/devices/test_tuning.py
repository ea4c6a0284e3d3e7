"""Tuning on the CPU: every choice gives the right answer, and what a search finds is kept."""

import numpy as np
import pytest
from kernel_harness import assert_close, check, graph_of, noise, weights

import chervil
from chervil.api.engine import compiled_model
from chervil.devices.cpu import search
from chervil.ir import build, ops
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.lower.schedules.cpu.choices import Choice, Chosen

N = Symbol("n")
CONV = ops.Conv(ops.Window((1, 1), (1, 1), ((1, 1), (1, 1))), 1, True)


@pytest.mark.parametrize(
    ("on", "choice", "label"),
    [
        ("avx2", Choice(3, 1, 1), "conv"),
        ("avx2", Choice(2, 4, 2), "conv_winograd2"),
        ("avx2", Choice(3, 0, 4), "conv_winograd4"),
        ("avx512", Choice(2, 1, 2), "conv_winograd2"),
        ("avx512", Choice(3, 4, 1), "conv"),
    ],
)
def test_every_choice_is_right(on, choice, label):
    def layers(x):
        y = build.apply(Chosen(CONV, choice), x, weights(100, 20, 3, 3))
        return build.apply(Chosen(ops.MatMul(), choice), y, weights(100, 530))

    assert label in check(layers, (N, 9, 7, 20), on=on, sizes=[{N: 1}, {N: 3}]).labels


def network(x):
    for _ in range(2):
        x = build.elementwise("tanh", build.mul(build.apply(CONV, x, weights(32, 32, 3, 3)), 0.05))
    return x


def test_a_search_takes_the_fastest_once_for_each_kind_of_layer_and_is_kept(tmp_path, monkeypatch):
    asked = []

    def ratio(timer, candidate, best):
        """The clock is a model of a processor that likes small patches."""
        asked.append(candidate)
        return 0.5 if candidate == Choice(patch=2) else 1.0

    def labels(engine):
        return {timing.launch.label.split()[0] for timing in compiled_model(engine).profile(feed)}

    monkeypatch.setattr(search._Timer, "ratio", ratio)
    graph, feed = graph_of(network, (N, 16, 16, 32)), {"x0": noise((2, 16, 16, 32))}
    engine = chervil.compile(graph, tune=True, cache_dir=tmp_path)
    assert_close(engine.run(feed)["output_0"], evaluate(graph, [feed["x0"]])[0], 1e-4)
    assert labels(engine) == {"conv_winograd2"} and len(asked) == len(set(asked)) > 5
    assert labels(chervil.compile(graph, cache_dir=tmp_path)) == {"conv_winograd4"}

    monkeypatch.setattr(search, "search", None)
    engine.save(tmp_path / "model.chv")
    assert labels(chervil.load(tmp_path / "model.chv", cache_dir=tmp_path / "empty")) == {"conv_winograd2"}
    other = chervil.compile(graph_of(lambda x: build.exp(network(x)), (N, 16, 16, 32)), tune=True, cache_dir=tmp_path)
    assert labels(other) == {"conv_winograd2"} and other.stats.compilations == 1


def test_a_real_search_gives_the_right_answer():
    graph, x = graph_of(lambda x: build.matmul(x, weights(128, 200)), (N, 128)), noise((70, 128))
    assert search.sizes_to_time(graph.outputs[0].node) == (64, 128)
    np.testing.assert_allclose(
        chervil.compile(graph, tune=True).run({"x0": x})["output_0"], evaluate(graph, [x])[0], atol=1e-4
    )
