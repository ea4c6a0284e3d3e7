"""The forms in which StableHLO comes, its names, its errors, and whole networks."""

import io
import json
import os
import subprocess
import sys
from collections import Counter
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
from formats.stablehlo_support import assert_agree, check, exported, jax, module, noise, results_of, type_of

import chervil
from chervil import InputError, ModelError, UnsupportedError
from chervil.ir import dtypes

jnp = jax.numpy
X, WEIGHTS = noise(2, 3), {"w": noise(3, 4), "b": noise(4)}


def layer(weights, x):
    y = x @ weights["w"] + weights["b"]
    return {"scores": y, "best": y.argmax(-1)}


@pytest.fixture(scope="module")
def export():
    return exported(layer, WEIGHTS, X, shapes=[None, "batch, _"])


def assert_is_the_layer(engine):
    scores = X @ WEIGHTS["w"] + WEIGHTS["b"]
    assert_agree(results_of(engine, WEIGHTS, X), [scores.argmax(-1).astype(np.int32), scores])


def bytecode(text):
    from chervil.formats.stablehlo.mlir import ir, new_context

    ir.Module.parse(text, new_context()).operation.write_bytecode(file := io.BytesIO())
    return file.getvalue()


FORMS = {
    "text": lambda export: export.mlir_module().encode(),
    "windows text": lambda export: export.mlir_module().replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda export: export.mlir_module().encode("utf-16"),
    "bytecode": lambda export: bytecode(export.mlir_module()),
    "artifact": lambda export: export.mlir_module_serialized,
    "export": lambda export: export.serialize(),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_has_the_same_names_and_results(form, export, tmp_path):
    (tmp_path / "model").write_bytes(FORMS[form](export))
    engine = chervil.compile(tmp_path / "model")
    inputs = {"weights['b']": (4,), "weights['w']": (3, 4), "x": ("batch", 3)}
    assert {x.name: x.shape for x in engine.inputs} == inputs
    assert {x.name: x.shape for x in engine.outputs} == {"result['best']": ("batch",), "result['scores']": ("batch", 4)}
    assert_is_the_layer(engine)


def test_the_oldest_portable_artifact():
    from chervil.formats.stablehlo.mlir import stablehlo

    text = module("%r0 = stablehlo.negate %a : $a", ["$a"], X)
    engine = chervil.compile(stablehlo.serialize_portable_artifact_str(text, stablehlo.get_minimum_version()))
    assert_agree([engine.run({"arg0": X})["result"]], [-X])


def test_an_export_for_several_platforms():
    function = partial(jax.lax.platform_dependent, cpu=jnp.negative, default=jnp.abs)
    engine = chervil.compile(exported(function, X, platforms=["tpu", "cpu"]).serialize())
    assert_agree(results_of(engine, X), [-X])


def test_outputs_can_be_chosen(export):
    assert [x.name for x in chervil.compile(export.serialize(), outputs=["result['best']"]).outputs] == [
        "result['best']"
    ]
    with pytest.raises(InputError, match=r"no output 'best'; it has \"result\['best'\]\""):
        chervil.compile(export.serialize(), outputs=["best"])


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4", "bool", "uint64"])
def test_constants_in_each_way_that_they_are_printed(name):
    few = np.array([1, 0, -3, np.nan if "float" in name else 7]).astype(dtypes.from_name(name))
    arrays = few, noise(3, 40, dtype=name), np.full((2, 2), few[2])
    with jax.enable_x64(True):
        text = jax.jit(lambda: arrays).lower().as_text()
    got = chervil.compile(text.encode()).run({}).values()
    for ours, array in zip(got, arrays, strict=True):
        np.testing.assert_array_equal(ours.astype(float), array.astype(float))


def test_constants_in_resources():
    text = module(f"%r0 = stablehlo.constant dense_resource<w> : {type_of(X)}", [type_of(X)])
    resources = f'{{-# dialect_resources: {{builtin: {{w: "0x04000000{X.tobytes().hex()}"}}}} #-}}'
    assert_agree(results_of(chervil.compile((text + resources).encode())), [X])
    with pytest.raises(ModelError, match=r"does not hold the constant 'w'.* elided"):
        chervil.compile(text.encode())


def test_bounded_sizes():
    bounded = "tensor<?xf32, #stablehlo.bounds<4>>"
    body = f"%r0 = stablehlo.set_dimension_size %a, %b, dim = 0 : ($a, $b) -> {bounded}"
    body = f"{body.replace('%r0', '%x')}\n%r0 = stablehlo.reshape %x : ({bounded}) -> {bounded}"
    engine = chervil.compile(module(body, [bounded], noise(4), np.int32(0)).encode())
    for count in (3, 0):
        assert_agree(results_of(engine, noise(4), np.int32(count)), [noise(4)[:count]])


def test_sizes_as_tensorflow_computes_them():
    text = """func.func @f(%x: tensor<?x3xf32> {tf._user_specified_name = "x"}, %y: tensor<?xf32>) -> tensor<?x3xf32> {
        %zero = arith.constant 0 : index
        %one = arith.constant 1 : index
        %length = tensor.dim %y, %zero : tensor<?xf32>
        %tall = tensor.from_elements %length, %one : tensor<2xindex>
        %column = stablehlo.dynamic_reshape %y, %tall : (tensor<?xf32>, tensor<2xindex>) -> tensor<?x1xf32>
        %own = shape.shape_of %x : tensor<?x3xf32> -> tensor<2xindex>
        %fits = shape.cstr_broadcastable %own, %tall : tensor<2xindex>, tensor<2xindex>
        %sum = shape.assuming %fits -> (tensor<?x3xf32>) {
            %s = shape.broadcast %own, %tall : tensor<2xindex>, tensor<2xindex> -> tensor<2xindex>
            %a = stablehlo.dynamic_broadcast_in_dim %x, %s, dims = [0, 1]
                : (tensor<?x3xf32>, tensor<2xindex>) -> tensor<?x3xf32>
            %b = stablehlo.dynamic_broadcast_in_dim %column, %s, dims = [0, 1]
                : (tensor<?x1xf32>, tensor<2xindex>) -> tensor<?x3xf32>
            %c = stablehlo.add %a, %b : tensor<?x3xf32>
            shape.assuming_yield %c : tensor<?x3xf32>
        }
        return %sum : tensor<?x3xf32>
    }"""
    engine = chervil.compile(text.encode())
    for x, y in ((X, noise(2)), (X[:1], noise(4)), (X, noise(1))):
        assert_agree([engine.run({"x": x, "arg1": y})["result"]], [x + y[:, None]])
    with pytest.raises(InputError, match="broadcast"):
        engine.run({"x": X, "arg1": noise(3)})


def test_shapes_that_break_the_specification_are_named():
    model = exported(lambda a, b: a.reshape(-1, 2) + b[:, None], noise(4), noise(2), shapes=["2 * n", "n"])
    engine = chervil.compile(model.serialize())
    assert results_of(engine, noise(6), noise(3))[0].shape == (3, 2)
    for sizes, cause in (((5, 2), "remainder"), ((4, 3), "inconsistency"), ((0, 0), ">= 1")):
        with pytest.raises(InputError, match=cause):
            results_of(engine, *map(noise, sizes))


def test_all_that_is_unsupported_is_listed_at_once():
    def function(x):
        return jnp.fft.fft(x).real, jnp.linalg.cholesky(x), jax.lax.rng_uniform(0.0, 1.0, (2,))

    with pytest.raises(UnsupportedError) as caught:
        chervil.compile(jax.jit(function).lower(noise(2, 2)).as_text().encode())
    for part in ("operator fft: line", "type complex<f32>", "custom call @lapack_spotrf", "operator rng"):
        assert part in str(caught.value)


BAD_TEXTS = {
    "line 2: .*'stablehlo.frob' is unknown": module("%r0 = stablehlo.frob %a : $a", ["$a"], X),
    "line 2: .*reshape": module("%r0 = stablehlo.reshape %a : ($a) -> tensor<5xf32>", ["tensor<5xf32>"], X),
    "line 2: ": module("%r0 = stablehlo.abs %a : $a", ["$a"], X)[:80],
    "not all of it is StableHLO.*tosa": module('%r0 = "tosa.abs"(%a) : ($a) -> $a', ["$a"], X),
    "quantised types": "func.func @main(%a: tensor<!quant.uniform<i8:f32, 0.5>>) { return }",
    "no function 'main'; it has 'f', 'g'": "func.func @f() { return } func.func @g() { return }",
    "has no results": "func.func @main() { return }",
    "'main' calls itself": module("%r0 = call @main(%a) : ($a) -> $a", ["$a"], X),
    "@mhlo.topk at line 2: ": module("%r0 = stablehlo.custom_call @mhlo.topk(%a) : ($a) -> $a", ["$a"], X),
}


@pytest.mark.parametrize("cause", BAD_TEXTS)
def test_bad_text_gets_one_error_with_its_file(cause, tmp_path, capfd):
    (tmp_path / "bad.mlir").write_text(BAD_TEXTS[cause])
    with pytest.raises((ModelError, UnsupportedError), match=f"bad.mlir: .*{cause}"):
        chervil.compile(tmp_path / "bad.mlir")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("form", ["bytecode", "artifact", "export"])
def test_a_truncated_file_is_called_so(form, export, capfd):
    data = FORMS[form](export)
    for length in (len(data) // 3, len(data) // 2):
        with pytest.raises(ModelError, match="truncated or damaged"):
            chervil.compile(data[:length])
    assert capfd.readouterr().err == ""


def python(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_warm_start_and_a_saved_engine_need_no_jaxlib(export, tmp_path):
    (tmp_path / "model.jax").write_bytes(export.serialize())
    (tmp_path / "other.mlir").write_text(module("%r0 = stablehlo.sine %a : $a", ["$a"], X))
    chervil.compile(tmp_path / "model.jax").save(tmp_path / "model.chv")
    assert_is_the_layer(chervil.load(tmp_path / "model.chv"))
    script = """if True:
        import os, sys, numpy, chervil
        sys.modules["jaxlib"] = None
        os.chdir(sys.argv[1])
        for engine in chervil.compile("model.jax"), chervil.load("model.chv"):
            feed = {x.name: numpy.ones([5 if n == "batch" else n for n in x.shape], "f") for x in engine.inputs}
            print(engine.run(feed)["result['scores']"].sum())
        try:
            chervil.compile("other.mlir")
        except chervil.UnsupportedError as error:
            print(error)
    """
    first, second, error = python(script, tmp_path).splitlines()
    assert first == second == "80.0" and "pip install 'chervil[stablehlo]'" in error


def test_the_command_line(export, tmp_path):
    from typer.testing import CliRunner

    from chervil.cli.app import app

    (tmp_path / "model.jax").write_bytes(export.serialize())
    np.save(tmp_path / "x.npy", X)
    flags = [f"--input=x={tmp_path / 'x.npy'}", f"--output={tmp_path / 'out.npz'}", "--json"]
    result = CliRunner().invoke(app, ["run", str(tmp_path / "model.jax"), *flags])
    assert result.exit_code == 0 and json.loads(result.stdout)
    assert np.load(tmp_path / "out.npz")["result['scores']"].shape == (2, 4)


def test_a_program_of_tensorflow(tmp_path, lacking):
    if not find_spec("tensorflow"):
        lacking("tensorflow is not installed")
    script = """if True:
        import sys, numpy as np, tensorflow as tf
        rng = np.random.default_rng(0)
        x, w = rng.standard_normal((2, 8, 8, 3), "f"), rng.standard_normal((3, 3, 3, 4), "f")

        @tf.function(jit_compile=True)
        def function(x):
            y = tf.nn.max_pool2d(tf.nn.gelu(tf.nn.conv2d(x, w, 1, "SAME")), 2, 2, "VALID")
            y = tf.nn.softmax(tf.reshape(tf.nn.avg_pool2d(y, 3, 2, "SAME"), (2, -1)) / 9)
            _, z = tf.while_loop(lambda i, z: i < 3, lambda i, z: (i + 1, tf.math.cumsum(z, 1)), (0, y))
            return z, tf.argmax(y, 1), tf.math.top_k(y, 3).indices, tf.boolean_mask(y[0], y[0] > 0.06)

        open(sys.argv[1] + "/model.mlir", "w").write(function.experimental_get_compiler_ir(x)(stage="stablehlo"))
        np.savez(sys.argv[1] + "/arrays.npz", x, *function(x))

        dynamic = tf.function(lambda x: tf.reduce_mean(tf.nn.softmax(tf.nn.conv2d(x, w, 1, "SAME") + w[0, 0, 0]), 0))
        graph = tf.mlir.experimental.convert_function(dynamic.get_concrete_function(tf.TensorSpec([None, 8, 8, 3])))
        open(sys.argv[1] + "/dynamic.mlir", "w").write(tf.mlir.experimental.run_pass_pipeline(graph, "tf-stablehlo"))
        np.save(sys.argv[1] + "/dynamic.npy", dynamic(x))
    """
    python(script, os.fspath(tmp_path))
    x, *wanted = np.load(tmp_path / "arrays.npz").values()
    assert_agree(results_of(chervil.compile(tmp_path / "model.mlir"), x), wanted)
    assert_agree(results_of(chervil.compile(tmp_path / "dynamic.mlir"), x), [np.load(tmp_path / "dynamic.npy")])


def operators_of(model):
    return Counter(node.op.label for node in chervil.optimize(chervil.read(model)).nodes)


def test_a_convolutional_network():
    from benchmarks.jax_networks import resnet

    function, weights, image = resnet(2, 16, 4, (1,))
    check(function, weights, image)
    found = operators_of(exported(partial(function, weights), image).serialize())
    assert (found["conv"], found["pool"], found["sub"], found["transpose"]) == (5, 1, 0, 0)


def test_a_transformer():
    from benchmarks.jax_networks import transformer

    function, weights, tokens = transformer(2, 6, 16, 2, 1, 50)
    given = exported(function, weights, tokens).serialize()
    others = [(tokens[:1, :3],)]
    held = check(partial(function, weights), tokens, shapes=["b, n"], constraints=["n <= 512"], others=others)
    for found in map(operators_of, (given, held)):
        assert [found[name] for name in ("attention", "normalize", "gelu", "gather", "exp")] == [1, 3, 1, 1, 0]


def test_jaxs_own_layers_are_recognised():
    def function(q, k):
        attended = jax.nn.dot_product_attention(q, q, q) + jax.nn.dot_product_attention(q, k, k, is_causal=True)
        return jax.nn.softmax(jax.nn.gelu(jax.nn.standardize(attended)))

    assert operators_of(check(jax.nn.softmax, noise(2, 5, dtype="bfloat16")))["softmax"] == 1
    found = operators_of(check(function, noise(2, 5, 4, 8), noise(2, 5, 2, 8)))
    assert [found[name] for name in ("attention", "normalize", "gelu_tanh", "softmax", "matmul")] == [2, 1, 1, 1, 0]
