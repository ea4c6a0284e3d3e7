"""Whole TensorFlow and TFLite models: their answers, their kernels, their signatures, and files that are at fault."""

import json
import re
import shutil
import subprocess
import sys
import warnings
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow_oracle as oracle
from tensorflow_oracle.cases import FROZEN, LITE, SAVED
from typer.testing import CliRunner

import chervil
from benchmarks.keras_models import APPLICATIONS
from chervil.api.engine import compiled_model
from chervil.cli.app import app
from chervil.passes import optimize

FORMS = SAVED, FROZEN, LITE
X = {"x": np.array([[1, 2, 3]], np.float32)}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return oracle.made(tmp_path_factory, "networks")


def operators_in(engine, model):
    """After optimisation, with the type of each one's result."""
    graph = optimize(chervil.read(model), compiled_model(engine).device.target)
    return Counter((node.op.label, x.dtype.name) for node in graph.nodes for x in node.types)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["blocks", *APPLICATIONS])
def test_a_convolutional_network_agrees_and_needs_no_transpose(files, name, form):
    model = files / name / form
    _, (logits,) = oracle.answers(model)[1]
    assert np.abs(logits[0] - logits[1]).max() > 0.05 * np.abs(logits).max()
    engine = oracle.assert_agrees(model, 1e-4)
    assert engine.inputs[0].shape[0] == engine.outputs[0].shape[0] == "batch"
    assert engine.stats.compilations <= 1
    found = operators_in(engine, model)
    # A transposed convolution interleaves its phases. Batch norms have joined the weights.
    assert (found["transpose", "float32"], found["sqrt", "float32"]) == (name == "blocks", 0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["lstm", "sequences"])
def test_a_recurrent_network_agrees(files, name, form):
    (_, (first,)), (_, (second,)) = oracle.answers(files / name / form)
    assert np.abs(first[0] - second[0]).max() > 0.05 * np.abs(first).max()
    found = operators_in(oracle.assert_agrees(files / name / form), files / name / form)
    assert found["gelu", "float32"] == (name == "sequences")


# LiteRT rounds a dynamic-range model's activations to 8 bits, which Chervil does not.
@pytest.mark.parametrize(("name", "tolerance"), [("float16", 1e-4), ("dynamic", 2e-2), ("int16", 2e-3), ("int8", 2)])
def test_a_quantised_network_agrees(files, name, tolerance):
    model = files / "blocks" / f"{name}.tflite"
    found = operators_in(oracle.assert_agrees(model, tolerance), model)
    assert (found["conv", "float32"] + found["matmul", "float32"] == 0) == (name == "int8")


@pytest.mark.parametrize("form", [SAVED, "text_model", FROZEN, "frozen.pbtxt"])
def test_a_model_of_tensorflow_1_agrees(files, form):
    oracle.assert_agrees(files / "version1" / form)


@pytest.mark.parametrize("name", ["text/saved_model", "several#tables"])
def test_strings_and_tables_agree(files, name):
    oracle.assert_agrees(files / name)


def test_a_function_of_jax_in_a_saved_model_agrees(files):
    assert oracle.assert_agrees(files / "jax").stats.compilations <= 1
    with pytest.raises(chervil.InputError, match="has no variables"):  # though it assigns one its own value
        chervil.compile(files / "jax").state()
    engine = chervil.compile(files / "jax#stateful")
    state, held = engine.state(), []
    for _ in range(2):
        engine.run(X, state=state)
        held += state.values()
    np.testing.assert_allclose(held[1], held[0] + 1, atol=1e-6)


def test_a_placeholder_with_a_default_may_be_given(files):
    (([x], [y]), _), engine = oracle.answers(files / "version1" / FROZEN), chervil.compile(files / "version1" / FROZEN)
    np.testing.assert_allclose(engine.run({"x": x, "training": np.array(False)})["y"], y, atol=1e-6)
    assert np.abs(engine.run({"x": x, "training": np.array(True)})["y"] - y).max() > 0.01


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_reads_the_same_with_crlf_and_a_byte_order_mark(files, tmp_path, encoding):
    text = "# a comment\n" + (files / "version1/frozen.pbtxt").read_text()
    (tmp_path / "graph").write_text(text, encoding, newline="\r\n")
    shutil.copy(files / "version1/frozen.pbtxt.npz", tmp_path / "graph.npz")
    oracle.assert_agrees(tmp_path / "graph")


@pytest.mark.parametrize("name", ["several", "several.tflite"])
def test_a_signature_is_chosen_by_its_name(files, tmp_path, name):
    with pytest.raises(chervil.InputError, match=rf"'double', .*'rows', .*choose one, as in .*{name}#double"):
        chervil.compile(files / name)
    with pytest.raises(chervil.InputError, match=r"no signature 'triple'; the model has 'double', "):
        chervil.compile(files / f"{name}#triple")
    assert chervil.compile(files / f"{name}#double").run(X)["y"].tolist() == [[2, 4, 6]]
    chervil.compile(files / f"{name}#rows").save(tmp_path / "rows.chv")
    for engine in (
        chervil.load(tmp_path / "rows.chv", compile=False),
        chervil.compile(tmp_path / "rows.chv", tune=True),
    ):
        assert engine.run(X)["y"].tolist() == [[0, 0, 2]]
    engine = chervil.compile(files / f"{name}#stateful")
    state = engine.state()
    assert [engine.run(X, state=state)["output_0"].tolist() for _ in range(2)] == [[[1, 2, 3]], [[2, 4, 6]]]


def test_a_signature_that_changes_a_table_is_refused(files):
    with pytest.raises(
        chervil.UnsupportedError, match="LookupTableInsertV2, which keeps state from one run to the next"
    ):
        chervil.compile(files / "several#inserting")


def test_inner_tensors_can_be_outputs(files):
    assert chervil.compile(files / "several#double", outputs=["product"]).run(X)["product"].tolist() == [[2, 4, 6]]
    with pytest.raises(chervil.InputError, match="no tensor is named 'produkt'; there is 'product'"):
        chervil.compile(files / "several#double", outputs=["produkt"])


def test_changed_variables_change_the_cache_key(files, tmp_path):
    model = shutil.copytree(files / "several", tmp_path / "model")
    for scale, compilations in ((2, 1), (2, 0), (10, 1)):
        if scale == 10:
            shutil.copytree(files / "retrained/variables", model / "variables", dirs_exist_ok=True)
        engine = chervil.compile(f"{model}#double", cache_dir=tmp_path / "cache")
        assert (engine.run(X)["y"][0, 0], engine.stats.compilations) == (scale, compilations)


def test_only_the_operators_that_the_signature_needs_are_listed_and_all_at_once(files):
    with pytest.raises(chervil.UnsupportedError) as refusal:
        chervil.compile(files / "several#foreign")
    listed = {line.split(":")[0].strip() for line in str(refusal.value).splitlines()[1:]}
    assert listed == {f"operator {name}" for name in ("Cholesky", "Digamma")}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.keras", r"a \.keras file; load it in Keras and call `model\.export"),
        ("model.h5", r"HDF5 file, such as a Keras model; load it"),
        ("checkpoints", "a TensorFlow checkpoint; restore it"),
        ("checkpoints/checkpoint", "a TensorFlow checkpoint; restore it"),
        ("checkpoints/step-1.index", "a TensorFlow checkpoint; restore it"),
        ("checkpoints/step-1.data-00000-of-00001", "a TensorFlow checkpoint; restore it"),
        ("version1/model.ckpt.meta", "a TensorFlow checkpoint; restore it"),
        ("version1/unfrozen.pb", "not frozen: it lacks the value of the variable 'Variable"),
        ("several/fingerprint.pb", "a part of a SavedModel; give the folder"),
        ("several/variables/variables.index", "a part of a SavedModel; give the folder"),
        ("lstm", "give one of its folders, such as 'saved_model'"),
        ("lstm/frozen.pb#serve", "has no signatures"),
    ],
)
def test_what_is_no_model_is_named(files, name, message):
    with pytest.raises(chervil.ModelError, match=message):
        chervil.compile(files / name)


@pytest.mark.parametrize("missing", ["variables.index", "variables.data-00000-of-00001"])
def test_a_saved_model_without_its_variables_says_so(files, tmp_path, missing):
    model = shutil.copytree(files / "lstm" / SAVED, tmp_path / "model")
    chervil.compile(model)  # so that the cache knows it
    (model / "variables" / missing).unlink()
    for source in (model, (model / "saved_model.pb").read_bytes()):
        with pytest.raises(chervil.ModelError, match=r"a SavedModel without its variables.*give the whole folder"):
            chervil.compile(source)


def test_variables_of_another_save_are_refused(files, tmp_path):
    model = shutil.copytree(files / "several", tmp_path / "model")
    shutil.copy(files / "retrained/variables/variables.data-00000-of-00001", model / "variables")
    with pytest.raises(chervil.ModelError, match=r"from another save \(a checksum does not match, at 'w/"):
        chervil.compile(f"{model}#double")


@pytest.mark.parametrize("part", [LITE, *(f"{SAVED}/{name}" for name in ("*.pb", "*/*.index", "*/*.data*"))])
def test_a_truncated_file_is_refused(files, tmp_path, part):
    folder = shutil.copytree(files / "lstm", tmp_path / "lstm")
    file = max(folder.glob(part), key=lambda path: path.stat().st_size)
    whole = file.read_bytes()
    for share in (0.02, 0.1, 0.3, 0.6, 0.9):
        file.write_bytes(whole[: int(len(whole) * share)])
        with pytest.raises(chervil.ModelError, match=r"lstm.*truncated"):
            chervil.compile(folder / part.split("/")[0])


def graph_def(file):
    from tensorboard.compat.proto.graph_pb2 import GraphDef

    return GraphDef.FromString(file.read_bytes())


def test_a_frozen_graph_that_ends_inside_a_node_is_refused(files):
    whole, graph = (files / "lstm" / FROZEN).read_bytes(), graph_def(files / "lstm" / FROZEN)
    for count in range(1, len(graph.node), 20):
        with pytest.raises(chervil.ModelError, match="truncated or damaged"):
            chervil.compile(whole[: type(graph)(node=graph.node[:count]).ByteSize() + 5])


@pytest.mark.parametrize(
    ("kept", "error", "symptom"),
    [
        ("x:Placeholder w:Const a:Neg(x)", None, "nothing reads node 'w'.*its outputs are 'a'"),
        ("x:Placeholder done:NoOp(^b) a:Neg(x)", None, "the node 'b' is missing.*its outputs are 'a'"),
        ("x:Placeholder a:Mul(x,w)", chervil.ModelError, "the node 'w' is missing"),
        ("x:Placeholder a:Enter(x)", chervil.UnsupportedError, "nothing reads node 'a'"),
    ],
)
def test_a_frozen_graph_that_ends_between_nodes_is_called_truncated(tmp_path, kept, error, symptom):
    attributes = {
        "Placeholder": 'attr { key: "dtype" value { type: DT_FLOAT } }',
        "Const": 'attr { key: "value" value { tensor { dtype: DT_FLOAT float_val: 2 } } }',
    }
    text = ""
    for name, op, inputs in re.findall(r"(\w+):(\w+)(?:\((\S+)\))?", kept):
        reads = " ".join(f'input: "{x}"' for x in inputs.split(",") if x)
        text += f'node {{ name: "{name}" op: "{op}" {reads} {attributes.get(op, "")} }}\n'
    (tmp_path / "cut.pbtxt").write_text(text)
    (tmp_path / "whole.pbtxt").write_text(text + "versions { producer: 27 }")

    def told(name):
        with warnings.catch_warnings(record=True) as caught, pytest.raises(error) if error else nullcontext() as raised:
            warnings.simplefilter("always")
            assert chervil.compile(tmp_path / name).run(X)["a"].tolist() == [[-1, -2, -3]]
        return str(raised.value) if error else "".join(str(x.message) for x in caught)

    assert re.search(f"cut.pbtxt .it may be truncated.*{symptom}", told("cut.pbtxt"))
    assert "truncated" not in told("whole.pbtxt")


@pytest.mark.filterwarnings("error:.*truncated")
def test_a_whole_frozen_graph_needs_no_versions(files, tmp_path):
    """`remove_training_nodes` drops them."""
    graph = graph_def(files / "blocks" / FROZEN)
    graph.ClearField("versions")
    (tmp_path / FROZEN).write_bytes(graph.SerializeToString())
    shutil.copy(files / "blocks" / f"{FROZEN}.npz", tmp_path)
    oracle.assert_agrees(tmp_path / FROZEN, 1e-4)


def test_running_needs_no_tensorflow_and_a_missing_extra_says_what_to_install(files):
    script = f"""
import sys, chervil
for name, extra in (("tflite", "{LITE}"), ("tensorboard", "{SAVED}")):
    sys.modules[name] = None
    try:
        chervil.read("{files}/lstm/" + extra)
    except chervil.UnsupportedError as error:
        print(error)
    del sys.modules[name]
    chervil.read("{files}/lstm/" + extra)
assert not {{"tensorflow", "keras", "ai_edge_litert", "onnx"}} & set(sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "pip install 'chervil[tflite]'" in printed and "pip install 'chervil[tensorflow]'" in printed


def report(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_commands_take_these_formats_and_images_with_channels_last(files, tmp_path):
    from PIL import Image

    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save(image := tmp_path / "picture.png")
    report("run", files / "blocks" / SAVED, "--input", image, "--output", tmp_path / "out.npz")
    (expected,) = oracle.litert(files / "blocks" / LITE, [pixels[None] / np.float32(255)])
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["output_0"], expected, atol=1e-4)
    assert report("inspect", files / "blocks" / FROZEN)["operators"]["after"]["conv"] == 6
    assert report("verify", files / "blocks" / LITE, "--input", image)["against"] == "litert"
    assert report("verify", files / "several#rows", "--against", "evaluator")["agrees"]
    runtimes = report("bench", files / "several.tflite#rows", "--against=litert", "--seconds=0.01")["runtimes"]
    assert [(x["name"], x["error"]) for x in runtimes] == [("chervil", None), ("litert", 0)]


@pytest.mark.parametrize("name", ["several#rows", "lstm/frozen.pb", "version1/frozen.pbtxt"])
def test_verify_asks_tensorflow(files, name):
    assert report("verify", files / name)["against"] == "tensorflow"
