"""16-bit arithmetic in StableHLO and TensorFlow, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from float16_models import FEED, assert_right, noise
from formats.stablehlo_support import assert_agree, exported, results_of
from google.protobuf import text_format

import chervil
from chervil.api.engine import compiled_model
from chervil.formats.tensorflow import protos

BIG = FEED["big"]
EXACT = BIG.astype(np.float64)


def test_stablehlo_rounds_only_at_convert():
    def function(x):
        squares = jax.lax.square(x)
        total, _ = jax.lax.scan(lambda total, row: (total + row * row, None), jnp.zeros_like(x[0]), x)
        cast = jax.lax.square(x.astype(jnp.float32)).astype(jnp.float16)
        return x * jax.lax.rsqrt(squares), x @ x.T / 1000, jnp.sqrt(total), jnp.sqrt(cast), jnp.isfinite(squares)

    *got, cast, finite = results_of(chervil.compile(exported(function, BIG).serialize()), BIG)
    wanted = np.sign(EXACT), EXACT @ EXACT.T / 1000, np.sqrt((EXACT**2).sum(0))
    assert_right(dict(enumerate(got)), dict(enumerate(wanted)))
    assert np.isinf(cast).tolist() == (~finite).tolist() == (np.abs(BIG) >= 256).tolist()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_jax_layers_are_recognised(dtype):
    def function(x):
        wide = x.astype(jnp.float32)
        norm = (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(dtype)
        return norm, jax.nn.gelu(x), jax.nn.gelu(x, approximate=False), jax.nn.softmax(x @ x.T / 4) @ x

    x = noise(3, 8).astype(jnp.dtype(dtype))
    engine = chervil.compile(exported(function, x).serialize())
    rules = {name.removeprefix("recognise_") for name, _ in compiled_model(engine).explain().rules}
    assert rules >= {"rms_norm", "gelu_tanh", "softmax", "attention"}
    assert "gelu_erfc" in rules or jax.__version_info__ >= (0, 11)  # later ones write a short polynomial for 16 bits
    assert_agree(results_of(engine, x), [y.astype(dtype) for y in function(x.astype(np.float32))])


def test_xla_multiplies_16_bit_operands_into_float32():
    for x in (BIG, BIG.astype(jnp.bfloat16)):
        engine = chervil.compile(exported(lambda x: x @ x.T / 1024, x).serialize(), "xla")
        assert_agree(results_of(engine, x), [(x.astype(float) @ x.astype(float).T / 1024).astype(x.dtype)])


def test_tensorflow_rounds_only_at_cast():
    def node(name, op, *inputs, **types):
        attributes = (f'attr {{ key: "{key}" value {{ type: {kind} }} }}' for key, kind in types.items())
        return f'node {{ name: "{name}" op: "{op}" input: {list(inputs)} {" ".join(attributes)} }}'

    half, single = 19, 1
    axis = 'attr { key: "value" value { tensor { dtype: 3 tensor_shape {} int_val: 1 } } }'
    shape = 'attr { key: "shape" value { shape { dim { size: 3 } dim { size: 32 } } } }'
    nodes = [
        node("x", "Placeholder", dtype=half)[:-1] + shape + "}",
        node("axis", "Const", dtype=3)[:-1] + axis + "}",
        node("square", "Square", "x"),
        node("mean", "Mean", "square", "axis"),
        node("rms", "Sqrt", "mean"),
        node("wide", "Cast", "square", DstT=single),
        node("narrow", "Cast", "wide", DstT=half),
        node("cast", "Sqrt", "narrow"),
        node("overflowed", "IsInf", "square"),
    ]
    model = text_format.Parse("\n".join(nodes), protos.graph_def(memoryview(b"")))
    got = chervil.compile(model.SerializeToString()).run({"x": BIG})
    assert_right({"rms": got["rms"]}, {"rms": np.sqrt((EXACT**2).mean(1))})
    assert np.isinf(got["cast"]).tolist() == got["overflowed"].tolist() == (np.abs(BIG) >= 256).tolist()


def test_a_cast_rounds_in_the_models_function_but_not_in_the_standards():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 29, "own" : 1]>
    g (float16[1, 2, 2] x, float16[2, 1, 1] w) => (float16[] standard, float16[] plain, float16[] cast) {
        p, state = CausalConvWithState(x, w)  standard = Sqrt(p)
        a, b = own.Squares(x)  plain = Sqrt(a)  cast = Sqrt(b)
    }
    <domain: "own", opset_import: ["" : 29]>
    Squares (x) => (a, b) { a = Mul(x, x)  w = Cast<to=1>(a)  b = Cast<to=10>(w) }""")
    got = chervil.compile(model).run(
        {"x": np.full((1, 2, 2), 300, np.float16), "w": np.full((2, 1, 1), 300, np.float16)}
    )
    assert {name: set(y.flat) for name, y in got.items()} == {"standard": {300}, "plain": {300}, "cast": {np.inf}}
