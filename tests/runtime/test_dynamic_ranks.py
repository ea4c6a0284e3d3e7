"""Ranks and axes that depend on data: one engine serves them in any order, and agrees with ONNX Runtime."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from formats.onnx_support import assert_same, run_onnxruntime

import chervil
from chervil.errors import InputError, UnsupportedError

CONSTANTS = """<int64[1] a0 = {0}, int64[1] a1 = {1}, int64[1] flat = {-1}, int64[2] rows = {-1, 3},
    int64 i0 = {0}, int64 i1 = {1}, float f0 = {0}, float f1 = {1}, bool yes = {1}, float[0] nothing = {},
    float[3, 2] w = {1, 2, 3, 4, 5, 6}>"""
# `found` is [k, 1] for the k rows of x that start with a positive number. `count` is k.
FIND = """first = Gather<axis=1>(x, i0) positive = Greater(first, f0) places = NonZero(positive)
    found = Transpose(places) count = Size(found) """
PASSES = "= Loop(count, yes, {}) <body = b (int64 i, bool c, float[] s) => (bool c, {}) {{ {} }}>"


def model_of(body, outputs="float[] y", inputs="float[n, 3] x", functions=""):
    head = '<ir_version: 10, opset_import: ["": 18, "local": 1]>'
    return onnx.parser.parse_model(f"{head} g ({inputs}) => ({outputs}) {CONSTANTS} {{ {FIND} {body} }} {functions}")


def rows(count, n=5):
    x = np.arange(3 * n, dtype="f4").reshape(n, 3) + 1
    x[: n - count, 0] *= -1
    return {"x": x}


def when(condition, yes, no):
    return (
        f"If({condition}) <then_branch = t () => (float[] t) {{ {yes} }}, else_branch = e () => (float[] e) {{ {no} }}>"
    )


SOME = "keep = Squeeze(found) some = Gather(x, keep) "
MANY = "many = Greater(count, i1) "
# These need no plan but the first.
BRANCHING = {
    "squeeze as an output": f"{SOME} y = Identity(some)",
    "squeeze and a product": f"{SOME} m = MatMul(some, w) y = Softmax(m)",
    "ranks that meet again": f"{SOME} y = Reshape(some, rows)",
    "two operands": f"{SOME} score = Gather(first, keep) u = Unsqueeze(score, flat) y = Concat<axis=-1>(some, u)",
    "the shape of a squeezed tensor": f"{SOME} s = Shape(some) f = Reshape(some, flat) y = Reshape(f, s)",
    "two sizes from data": "t = Transpose(found) a = Mul(found, t) b = Squeeze(a) y = Cast<to=1>(b)",
    "squeeze twice": f"{SOME} a = ReduceSum(some, flat) y = Squeeze(a)",
    "squeeze in a branch": MANY + "y = " + when("many", "t = Neg(x)", f"{SOME} e = Neg(some)"),
    "branches and their readers": MANY + "z = " + when("many", "t = Neg(x)", "e = Gather(x, i0)") + " y = MatMul(z, w)",
    "a branch of nothing": MANY + "z = " + when("many", "t = Neg(x)", "e = Neg(nothing)") + " y = Reshape(z, rows)",
    "a squeezed condition": "p = Greater(count, i1) u = Unsqueeze(p, a0) one = Min(count, i1) size = Max(one, i1) "
    "s = Unsqueeze(size, a0) v = Expand(u, s) q = Squeeze(v) y = " + when("q", "t = Neg(x)", "e = Abs(x)"),
    "a sum that gains an axis": "z "
    + PASSES.format("f0", "float[] t", "r = Gather(x, i) t = Add(s, r)")
    + " y = Exp(z)",
    "a value that loses axes": "y " + PASSES.format("x", "float[] t", "t = ReduceSum<keepdims=0>(s)"),
    "ranks that differ between passes": "y "
    + PASSES.format(
        "f0",
        "float[] t",
        "end = Unsqueeze(i, a0) part = Slice(x, a0, end) q = Squeeze(part) m = Softmax<axis=0>(q) "
        "p = Mul(m, q) r = ReduceSum<keepdims=0>(p) t = Add(s, r)",
    ),
    "a stack of squeezed tensors": f"{SOME} z, y = Loop(i1, yes, f0) <body = b (int64 i, bool c, float s) => "
    "(bool c, float s, float[] t) { t = Neg(some) }>",
    "a function": f"{SOME} y = local.twice(some)",
    "a standard function": f"{SOME} y = HardSwish(some)",
    "many operands": "".join(f"k{i} = Squeeze(found) g{i} = Gather(x, k{i}) " for i in range(8))
    + f"y = Concat<axis=0>({', '.join(f'g{i}' for i in range(8))})",
}
ONES = "length = Unsqueeze(count, a0) ones = ConstantOfShape<value = int64[1] {1}>(length) "
AXIS = "two = Add(i1, i1) axis = Mod(count, two) axes = Unsqueeze(axis, a0) "
# These are built again for each new value.
SPECULATING = {
    "reshape": ONES + "s = Concat<axis=0>(ones, flat) z = Reshape(x, s) y = Neg(z)",
    "a sequence of two ranks": AXIS + "s = SequenceConstruct(x, first) y = SequenceAt(s, axis)",
    "a mapped sequence of two ranks": "s = SequenceConstruct(x, first) u = SequenceMap(s) "
    "<body = b (float[] a) => (float[] t) { t = Neg(a) }> y = SequenceAt(u, i1)",
    "a sequence of squeezed tensors": f"{SOME} s = SequenceConstruct(some, some) y = ConcatFromSequence<axis=0>(s)",
    "expand": ONES + "y = Expand(x, ones)",
    "constant of shape": ONES + "s = Add(ones, ones) y = ConstantOfShape(s)",
    "axes of a sum": AXIS + "y = ReduceSum<keepdims=0>(x, axes)",
    "axis of a running sum": AXIS + "y = CumSum(x, axis)",
    "a varying number of axes": "r = Range(i0, count, i1) y = Unsqueeze(x, r)",
    "a guess that fails a check": AXIS
    + "m = Mul(axes, a0) o = Add(m, a1) z = ReduceSum<keepdims=0>(x, o) y = Add(z, first)",
    "a guess that does not fit": "c = Min(count, i0) two = Add(i1, i1) d = Add(c, two) length = Unsqueeze(d, a0) "
    "s = Slice(rows, a0, length) z = Reshape(x, s) y = Gemm(z, w)",
    "a guess in a branch": AXIS
    + MANY
    + "y = "
    + when(
        "many",
        "m = Mul(axes, a0) o = Add(m, a1) z = Unsqueeze(first, o) u = Squeeze(z, a1) t = Gemm<transA=1>(z, x)",
        "e = Neg(x)",
    ),
    "axes that differ between passes": "y "
    + PASSES.format("x", "float[] t", "two = Add(i1, i1) axis = Mod(i, two) t = CumSum(s, axis)"),
    "an axis more with each pass": "y " + PASSES.format("x", "float[] t", "t = Unsqueeze(s, a1)"),
}
FUNCTIONS = '<domain: "local", opset_import: ["": 18]> twice (a) => (b) { b = Add(a, a) }'
CASES = {name: model_of(body, functions=FUNCTIONS) for name, body in (BRANCHING | SPECULATING).items()}
COUNTS = (3, 1, 0, 2, 1, 5)


def agrees(engine, model, feeds):
    for feed in feeds:
        assert_same(engine.run(feed).values(), run_onnxruntime(model, feed))


@pytest.mark.parametrize("name", CASES)
def test_one_engine_serves_every_rank(name):
    engine = chervil.compile(CASES[name])
    agrees(engine, CASES[name], map(rows, COUNTS))
    plans = engine.stats.compilations + engine.stats.cache_hits
    assert plans == 1 if name in BRANCHING else plans <= 1 + len(COUNTS)
    agrees(engine, CASES[name], [rows(count, 7) for count in reversed(COUNTS)])
    assert engine.stats.compilations + engine.stats.cache_hits == plans


def test_float16_is_not_rounded_between_the_cases_of_a_rank():
    body = f"h = Cast<to=10>(x) {SOME} a = Gather(h, keep) b = Mul(a, a) c = Sqrt(b) y = Cast<to=1>(c)"
    engine = chervil.compile(model_of(body))
    for count in (1, 2):
        x = rows(count)["x"] * 100  # its squares overflow float16
        np.testing.assert_allclose(engine.run({"x": x})["y"], x[-count:].squeeze(), 1e-3)
