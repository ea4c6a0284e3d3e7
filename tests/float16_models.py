"""float16 models whose intermediate results do not fit float16. ONNX Runtime runs their float32 twins as the oracle."""

import re

import numpy as np
import onnx
import onnxruntime


def noise(*shape, scale=1, seed=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float16)


def model_of(text, weights, dtype=np.float16):
    """`T` is the float type and `$T` its number. Weights that are float16, or Python floats, take that type."""
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    text = re.sub(r"\bT\b", onnx.TensorProto.DataType.Name(code).lower(), text.replace("$T", str(code)))
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]> g {text}')
    for name, x in weights.items():
        x = np.asarray(x, np.float16 if type(x) is float else None)
        model.graph.initializer.append(onnx.numpy_helper.from_array(x.astype(dtype) if x.dtype == "f2" else x, name))
    return model


def expected(text, weights, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model_of(text, weights, np.float32).SerializeToString(), options)
    results = session.run(None, {name: x.astype(np.float32) if x.dtype == "f2" else x for name, x in feed.items()})
    return {info.name: x for info, x in zip(session.get_outputs(), results)}


def assert_right(got, wanted, floor=1e-5):
    """Within a rounding to float16, and a share of the largest element for sums that cancel."""
    assert list(got) == list(wanted)
    wrong = []
    for name, x in wanted.items():
        assert (got[name].dtype, got[name].shape) == (np.float16, x.shape), name
        assert 0 < np.abs(x).max() < 65504, name
        if not np.allclose(got[name], x, 2**-10, floor * np.abs(x).max() + 2**-24):
            wrong.append(name)
    assert not wrong


# Each computes %y. Names with a % are the case's own.
CASES = {
    "rms_norm": "%p = Pow(big, two) %m = ReduceMean(%p, last) %e = Add(%m, eps) %s = Sqrt(%e) %y = Div(big, %s)",
    "tiny_squares": "%p = Mul(tiny, tiny) %m = ReduceSum(%p, last) %s = Sqrt(%m) %y = Div(tiny, %s)",
    "layer_norm": """%m = ReduceMean(big, last) %d = Sub(big, %m) %p = Pow(%d, int_two) %v = ReduceMean(%p, last)
        %e = Add(%v, eps) %s = Sqrt(%e) %y = Div(%d, %s)""",
    "group_norm": """%g = Reshape(big, groups) %m = ReduceMean(%g, inner) %d = Sub(%g, %m) %p = Mul(%d, %d)
        %v = ReduceMean(%p, inner) %s = Sqrt(%v) %r = Reciprocal(%s) %y = Mul(%d, %r)""",
    "clipped_l2_norm": "%s = ReduceSumSquare(big, last) %c = Clip(%s, eps) %n = Sqrt(%c) %y = Div(big, %n)",
    "norm_after_overflow": "%p = Mul(big, big) %y = LayerNormalization(%p, gain)",
    "variance": """%p = Mul(big, big) %a = ReduceMean(%p, last) %m = ReduceMean(big, last) %b = Mul(%m, %m)
        %v = Sub(%a, %b) %y = Sqrt(%v)""",
    "sum": "%a = Abs(big) %b = Sum(%a, %a, %a, %a) %s = ReduceSum(%b, last) %y = Div(%s, thousand)",
    "running_sum": "%a = Mul(big, big) %s = CumSum(%a, int_one) %y = Sqrt(%s)",
    "softmax": "%e = Exp(logits) %s = ReduceSum(%e, last) %y = Div(%e, %s)",
    "log_sum_exp": "%e = Exp(logits) %s = ReduceSum(%e, last) %y = Log(%s)",
    "log_of_softmax": "%p = Softmax(logits) %y = Log(%p)",
    "softplus": "%e = Exp(logits) %a = Add(%e, one) %y = Log(%a)",
    "cube": "%c = Pow(big, three) %t = Transpose(%c) %m = Mul(%t, eps) %y = Div(%m, thousand)",
    "scores": "%k = Transpose(big) %s = MatMul(big, %k) %y = Div(%s, thousand)",
    "gemm": "%y = Gemm<transB=1, alpha=1e-8>(big, big)",
    "einsum": '%y = Einsum<equation="ik,jk,jl->il">(big, big, tiny)',
    "conv": "%i = Reshape(big, image) %c = Conv<pads=[1, 1]>(%i, filter) %r = Relu(%c) %y = Div(%r, thousand)",
    "batch_norm": "%b = BatchNormalization(big, gain, gain, gain, faint) %y = Div(%b, thousand)",
    "masks": """%k = Transpose(logits) %s = MatMul(logits, %k) %t = Div(%s, thousand) %m = Add(lowest, lowest)
        %a = Add(%t, %m) %y = Softmax(%a)""",
    "moved": """%p = Mul(big, big) %c = Concat<axis=0>(big, %p) %g = Gather(%c, rows) %w = Pad(%g, pads)
        %a = Abs(%w) %y = Sqrt(%a)""",
    "top_k": """%p = Mul(big, big) %v, %i = TopK(%p, int_threes) %least = ReduceMin(%v, last)
        %kept = GreaterOrEqual(%p, %least) %y = Where(%kept, big, one)""",
    "scattered_sum": '%p = Mul(big, big) %s = ScatterElements<reduction="add">(%p, places, %p) %y = Sqrt(%s)',
    "constants": "%a = Mul(thousand, thousand) %b = Mul(%a, gain) %c = Mul(%b, eps) %y = Mul(logits, %c)",
    "branch": """%p = Mul(big, big) %q = If(flag) <
        then_branch = a () => (T[] %t) { %t = Add(%p, %p) }, else_branch = b () => (T[] %e) { %e = Abs(big) }>
        %y = Sqrt(%q)""",
    "loop": """%start = Abs(big) %total, %steps = Loop(int_two, "", %start) <
        body = a (int64 %i, bool %going, T[] %s) => (bool %again, T[] %more, T[] %step) {
            %again = Identity(%going) %step = Mul(big, big) %more = Add(%s, %step) }>
        %sum = Add(%total, %steps) %y = Sqrt(%sum)""",
    "upcast": "%p = Mul(big, big) %w = Cast<to=1>(%p) %s = Sqrt(%w) %y = Cast<to=$T>(%s)",
}
WEIGHTS = {"one": 1.0, "two": 2.0, "three": 3.0, "thousand": 1000.0, "eps": 1e-5}
WEIGHTS |= {"int_one": 1, "int_two": 2, "int_threes": [3], "last": [-1], "inner": [2, 3], "rows": [5, 0, 4]}
WEIGHTS |= {"groups": [-1, 2, 2, 8], "image": [-1, 4, 8], "pads": [0, 1, 0, 2], "places": np.zeros((3, 32), np.int64)}
WEIGHTS |= {"gain": 2 + noise(32) / 4, "faint": np.full(32, 1e-6, np.float16), "filter": noise(4, 4, 3, scale=100)}
FEED = {
    "big": noise(3, 32, scale=700),
    "tiny": noise(3, 32, scale=1e-4, seed=1),
    "logits": noise(3, 32, scale=10, seed=2),
    "lowest": np.float16([[0, 0, 0], [0, 1, 0], [1, 1, 1]]) * np.float16(-65504),
    "flag": np.array(True),
}


def pieces(cases):
    """One model with an output for each case."""
    outputs = ", ".join(f"T[] {name}" for name in cases)
    nodes = " ".join(body.replace("%y", name).replace("%", f"{name}_") for name, body in cases.items())
    return f"(T[n, 32] big, T[n, 32] tiny, T[n, 32] logits, T[n, n] lowest, bool flag) => ({outputs}) {{ {nodes} }}"
