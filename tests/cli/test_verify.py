import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from chervil import passes
from chervil.formats.source import Source
from chervil.ir import build

# The negations cancel only while nothing else reads between them, so exposing every tensor would hide that rule.
CHAIN = """(float[n, 4] x) => (float[n, 4] y, float[n, 4] z) <float[4] w = {1, 2, 3, 4}> {
    [scale] a = Mul(x, w)
    [other] z = Sqrt(a)
    [negate] b = Neg(a)
    [again] c = Neg(b)
    [wave] d = Sin(c)
    [join] y = Add(d, a)
}"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    """Plans built with a planted fault must not reach other tests."""
    monkeypatch.setenv("CHERVIL_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def broken_rule(monkeypatch):
    def broken(rule):
        return replace(rule, replacement=lambda x: build.add(x, 0.25)) if rule.name == "drop_double_negation" else rule

    for phase in ("_SIMPLIFY", "_RECOGNISE", "_FINISH"):
        monkeypatch.setattr(passes, phase, tuple(map(broken, getattr(passes, phase))))


@pytest.mark.parametrize("oracle", ["onnxruntime", "reference"])
def test_agreement(model, cli, oracle):
    model(CHAIN)
    assert f"agrees with {oracle}" in cli("verify", "m.onnx", "--against", oracle).stdout


def test_the_reference_stands_in_for_a_missing_onnxruntime(model, report, monkeypatch):
    model(CHAIN)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert report("verify", "m.onnx")["against"] == "reference"


@pytest.mark.parametrize("oracle", ["onnxruntime", "reference"])
def test_a_faulty_rule_and_its_node_are_named(model, report, broken_rule, oracle):
    model(CHAIN, save_as_external_data=True, location="weights", size_threshold=0)
    report("run", "m.onnx")
    cached = sorted(Path("cache").rglob("*"))
    result = report("verify", "m.onnx", "--against", oracle, status=3)
    assert [x["agrees"] for x in result["outputs"]] == [False, True]
    assert (result["node"]["name"], result["rules"], result["notes"]) == ("again", ["drop_double_negation"], [])
    assert sorted(Path("cache").rglob("*")) == cached
    assert "CHERVIL_CACHE_LIMIT" not in os.environ


def test_a_rule_that_opens_the_way_is_named_too(model, cli, broken_rule):
    model("""(float[4] x) => (float[4] y) <float one = {1}, float zero = {0}> {
        a = Add(x, zero)  b = Neg(a)  c = Mul(b, one)  y = Neg(c)
    }""")
    assert "rules drop_times_one, drop_double_negation change" in cli("verify", "m.onnx", status=3).stdout
    cli("verify", "m.onnx", "--tolerance", "10")


def test_a_faulty_operator_is_not_blamed_on_a_rule(model, cli, monkeypatch):
    from chervil.formats import onnx

    def misread(source, read=None):
        return onnx.read_model(bytes(source.main.read()).replace(b"Sin", b"Cos"), lambda location: b"", source.label)

    model(CHAIN)
    monkeypatch.setattr(Source, "model", misread)
    text = cli("verify", "m.onnx", status=3).stdout
    assert "first node that differs is 'wave' (Sin)" in text
    assert "no rewrite rule is the cause" in text
