"""Kernels inside graphs: lifted into operators, on XLA, and as the custom nodes of ONNX models."""

import pickle
import sys
from importlib.util import find_spec

import numpy as np
import onnx.parser
import pytest
from cuda_kernels.cases import TWELVE, gelu, kernel_named
from kernel_harness import assert_close, noise
from selection import seeds

import chervil
from chervil import InputError, UnsupportedError
from chervil.api.engine import compiled_model
from chervil.formats.cuda.lifting import NotLifted, lift
from chervil.ir import build
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph
from chervil.ir.launch import RunKernel


@pytest.fixture
def xla(lacking):
    return "xla" if find_spec("jax") else lacking("the extra 'xla' is not installed")


@pytest.mark.parametrize("name", ["saxpy", "bias_gelu", "stencil", "embedding"])
def test_on_xla(xla, name):
    case = TWELVE[name]
    given = [x.copy() if isinstance(x, np.ndarray) else x for x in case.arguments]
    kernel_named(name).launch(case.grid, case.block, *given, device=xla)
    for position, wanted in case.expected.items():
        assert_close(given[position], wanted.astype(np.float32))


def test_xla_says_what_it_cannot_do(xla):
    y = np.zeros(64, np.int32)
    with pytest.raises(UnsupportedError, match=r"scan: XLA runs only .* but it has a barrier"):
        kernel_named("scan").launch(1, 64, y, y, device=xla)
    for row in (-1, 2):
        with pytest.raises(InputError, match="out of range"):
            kernel_named("embedding").launch(1, 4, np.array([row]), noise((2, 4)), noise((4,)), 4, device=xla)


def lifted_and_launched(body, grid=(3, 2), block=(8, 2), n=21):
    """What a kernel leaves in y and z as operators, and as a kernel."""
    source = f"""__global__ void k(const float* x, const int* ids, float* y, float* z, int n) {{
      int i = blockIdx.x * blockDim.x + threadIdx.x, j = blockIdx.y * blockDim.y + threadIdx.y; {body} }}"""
    kernel = chervil.cuda_kernel(source, "k")
    arrays = [noise((200,)), noise((100,), np.int32) + 5, noise((120,), seed=1), noise((97,), seed=2)]
    op = kernel._bound(grid, block, 0, [*arrays, n])[0]
    inputs = tuple(build.parameter("", x.dtype, x.shape) for x in arrays)
    lifted = evaluate(Graph(inputs, tuple(lift(op, inputs)[0])), arrays)
    kernel.launch(grid, block, *(launched := [x.copy() for x in arrays]), n)
    return lifted, [launched[position] for position in op.written]


@pytest.mark.parametrize(
    "body",
    [
        # A matmul, a transpose by division, and vectors.
        "if (i < n) { float s = 1; for (int k = 0; k < 7; k++) s += x[j * 7 + k] * x[k * n + i]; y[j * n + i] = s; }",
        "if (j == 0 && i < n) y[i % 7 * 3 + i / 7] = x[i]; if (j == 1) ((float4*)z)[i] = ((float4*)x)[23 - i];",
        """float* p = y + i;
           if (!j && i < 10) for (int a = 0; a < 3; a++) for (int b = 0; b++ < 4; p += 10) *p = a * b;""",
        # Edges, a table of weights, and a window that only unrolls.
        """if (j >= 3 || i >= n) return; const float w[3] = {1, -2, 4}; float s = 0, top = -9;
           for (int k = -1; k <= 1; k++) if (i + k >= 0 && i + k < n) {
             s += w[k + 1] * x[i + k]; top = fmaxf(top, x[i + k]); }
           if (i == 0 || i == n - 1) y[j * 30 + i] = top; else y[j * 30 + i] = s;""",
        # A thread reads its own stores, walks a pointer and stores backwards, and an unsigned index wraps.
        """if (j) return; y[i] = x[ids[i]]; if (y[i] < 0) y[i] *= -2; const float* p = x + i;
           for (unsigned k = i; k < 40; k += 24, p += 3)
             z[95 - 2 * k] += y[i] + *p + (k - 5 < 9u) + (k * 2654435761u >> 28);""",
    ],
)
def test_a_lifted_kernel_does_the_same(body):
    for got, wanted in zip(*lifted_and_launched(body), strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y[ids[i]] = 1;", "not affine"),
        ("y[i] = j;", "several threads"),
        ("if (!i && !j) for (int k = 1; k < 99; k++) y[k] = y[k - 1] + 1;", "one step of a loop may touch"),
        ("float s = 0; if (!i && !j) for (int k = 0; k < 99; k++) y[k] = s += x[k];", "before it is complete"),
        ("if (!j) y[i + 100] = 1;", "out of range"),
        ("if (!j) for (unsigned char k = 0; k < 300; k++) y[i] = k;", "may wrap|not a bound"),
    ],
)
def test_what_would_be_wrong_is_not_lifted(body, reason):
    with pytest.raises(NotLifted, match=reason):
        lifted_and_launched(body)


def random_statement(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    place = pick("j * 24 + i", "i * 4 + j", "95 - i - 24 * j", "i / 4 * 16 + j * 4 + i % 4")
    test = pick("i < n", "i > 2 && j < 3", "i % 3", "x[i] > 0", "i + j < n", "i / 5 < 3", "j == 1 || i == 4", "true")
    read = pick("x[i * 5 + j]", "x[i % 5]", "x[ids[j] + i]", "x[max(i - 3, 0)]", "i - 7 >> 1", "(i - 9) / 4", "x[n]")
    target = f"{pick('y', 'z')}[{place}]"
    if rng.random() < 0.5:
        return target, f"if ({test}) TARGET {pick('=', '+=', '*=')} {read};"
    loop = f"for (int k = {pick('0', 'j', 'i')}; k {pick('<', '<=')} {pick('n', '5', 'i')}; k += {pick('1', '3')})"
    return target, f"{{ float s = 2; {loop} if ({test}) s {pick('+=', '-=')} x[k + j] * ({read}); TARGET = s; }}"


@pytest.mark.parametrize("seed", seeds(3))
def test_random_kernels_lift_to_the_same(seed):
    rng = np.random.default_rng(seed)
    target = random_statement(rng)[0]  # one for all, or threads would race
    body = " ".join(random_statement(rng)[1] for _ in range(3)).replace("TARGET", target)
    for got, wanted in zip(*lifted_and_launched(body), strict=True):
        assert_close(got, wanted, 1e-4)


MODEL = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18, "example": 1]>
    m (float[batch, 8] x, float[8] bias) => (float[batch, 8] y) {
      doubled = Add(x, x)
      [activation] active = example.BiasGelu(doubled, bias)
      [norm] normal = example.Norm <epsilon = 0.5> (active, bias)
      y = Neg(normal)
    }""")


def operators(**changes):
    sizes = {"arguments": {"n": "x.size", "columns": "x.shape[-1]"}, "grid": "ceildiv(n, 64)", "block": 64} | changes
    first = kernel_named("bias_gelu").as_operator(
        "example", "BiasGelu", inputs=["x", "bias"], outputs={"y": "x.shape"}, **sizes
    )
    sizes = {"arguments": {"columns": "x.shape[1]"}, "grid": ("x.shape[0]", 1), "block": 32}
    return [
        first,
        kernel_named("layer_norm").as_operator(
            "example", "Norm", inputs=["x", "scale"], outputs={"y": "x.shape"}, **sizes
        ),
    ]


def check_model(engine, batch, first=None):
    x, bias = noise((batch, 8)), noise((8,))
    y = gelu(2 * x + bias) if batch else x
    y.reshape(-1)[y.size if first is None else first :] = 0
    wanted = -(y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 0.5) * bias
    assert_close(engine.run({"x": x, "bias": bias})["y"], wanted.astype(np.float32))


def test_custom_operators_in_a_model(tmp_path, monkeypatch):
    engine = chervil.compile(MODEL, operators=operators(), cache_dir=tmp_path)
    for batch in (1, 3, 50):
        check_model(engine, batch)
    assert engine.stats.compilations == 1
    labels = [x.label for x in compiled_model(engine).explain().lowered.plan.launches]
    assert labels[0] == "add add gelu" and labels.count("cuda_kernel") == 1
    check_model(engine, 0)

    again = chervil.compile(MODEL, operators=operators(), cache_dir=tmp_path)
    assert (again.stats.compilations, again.stats.cache_hits) == (0, 1)
    check_model(chervil.compile(MODEL, operators=operators(grid=1), cache_dir=tmp_path), 50, first=64)
    with pytest.raises(UnsupportedError, match=r"example\.BiasGelu"):
        chervil.compile(MODEL, cache_dir=tmp_path)

    check_model(chervil.compile(chervil.read(MODEL, operators=operators())), 3)
    engine.save(tmp_path / "model.chv")
    monkeypatch.setitem(sys.modules, "chervil.formats.cuda.translate", None)  # the file holds all that is needed
    check_model(chervil.load(tmp_path / "model.chv", compile=False), 3)
    check_model(chervil.compile(tmp_path / "model.chv", shapes={"x": (2, 8)}), 2)
    check_model(pickle.loads(pickle.dumps(engine)), 3)


def test_a_lifted_operator_serves_dynamic_sizes():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18, "example": 1]>
        m (float[h, w] x) => (float[h, w] y) { y = example.Smooth(x) }""")
    sizes = {"arguments": {"height": "in.shape[0]", "width": "in.shape[1]"}, "block": (8, 4)}
    sizes["grid"] = "ceildiv(width, 8)", "ceildiv(height, 4)"
    smooth = kernel_named("stencil").as_operator(
        "example", "Smooth", inputs=["in"], outputs={"out": "in.shape"}, **sizes
    )
    engine = chervil.compile(model, operators=[smooth])
    assert len(compiled_model(engine).explain().lowered.plan.launches) == 1
    for shape, plans in (((19, 21), 1), ((3, 3), 1), ((2, 5), 2), ((0, 4), 2)):
        x, y = noise(shape), np.zeros(shape, np.float32)
        y[1:-1, 1:-1] = (x[1:-1, :-2] + x[1:-1, 2:] + x[:-2, 1:-1] + x[2:, 1:-1]) / 4
        assert_close(engine.run({"x": x})["y"], y)
        assert engine.stats.compilations == plans  # what the lifting assumed fails where there is no interior


def test_custom_operators_on_a_gpu(gpu):
    check_model(chervil.compile(MODEL, gpu, operators=operators(), strict=True), 3)


def test_a_lifted_operator_exports_and_runs_on_xla(xla, tmp_path):
    feed = {"x": noise((3, 8)), "bias": noise((8,))}
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    del model.graph.node[2:]
    model.graph.output[0].name = "active"
    graph = chervil.read(model, {"x": (3, 8)}, operators=operators())
    assert not any(isinstance(node.op, RunKernel) for node in graph.nodes)
    chervil.write(graph, tmp_path / "model.mlir")
    exported = chervil.compile(tmp_path / "model.mlir")
    results = [exported.run(dict(zip((x.name for x in exported.inputs), feed.values())))]
    for (got,) in (x.values() for x in (*results, chervil.compile(model, xla, operators=operators()).run(feed))):
        assert_close(got, gelu(2 * feed["x"] + feed["bias"]).astype(np.float32))
    with pytest.raises(UnsupportedError, match=r"cuda_kernel \(node 'norm'"):
        chervil.write(chervil.read(MODEL, {"x": (3, 8)}, operators=operators()), tmp_path / "whole.mlir")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": "__import__('os')"}, "may hold only numbers"),
        ({"grid": "n //"}, "is not a formula"),
        ({"arguments": {"m": 1}}, "it has no number 'm'"),
        ({"arguments": {"n": "x.size"}}, "node 'activation' .*no input or attribute 'columns'"),
        ({"block": "x.shape[2]"}, r"node 'activation' .*'x.shape\[2\]' fails"),
        ({"arguments": {"n": "x.size + 1", "columns": 8}}, "node 'activation': twelve.cu:16: index 24 is out of range"),
    ],
)
def test_a_bad_operator(changes, message):
    with pytest.raises(InputError, match=message):
        check_model(chervil.compile(MODEL, operators=operators(**changes)), 3)
