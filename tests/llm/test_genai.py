"""Folders in onnxruntime-genai's layout, against ONNX Runtime on the same ONNX file."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from formats.contrib_support import normal
from formats.onnx_support import run_onnxruntime

import chervil
from chervil.formats.llm import ports
from chervil.formats.llm.genai import describe_genai, open_genai
from chervil.formats.llm.locations import locate
from chervil.formats.model import Signature
from chervil.ir import ops
from chervil.ir.composites import Attention
from chervil.ir.dims import Symbol
from chervil.ir.graph import TensorType

VOCABULARY, WIDTH, LAYERS, CONTEXT, SWITCH = 50, 64, 2, 40, 12
CACHES = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
IDS = np.random.default_rng(0).integers(0, VOCABULARY, 18).tolist()


def decoder(real="float", attributes="", has_positions=False, has_long_rope=False, head="MatMul(normed, head)"):
    rng, dtype = np.random.default_rng(0), {"float": "f4", "float16": "f2"}[real]
    weights = {"table": normal(VOCABULARY, WIDTH), "head": normal(WIDTH, VOCABULARY), "gain": normal(WIDTH)}
    for name, rows in (("short", SWITCH if has_long_rope else CONTEXT), ("long", CONTEXT)):
        angles = np.arange(rows)[:, None] * rng.random(8)
        weights |= {f"cos_{name}": np.cos(angles), f"sin_{name}": np.sin(angles)}
    body = "cos = Identity(cos_short) sin = Identity(sin_short)"
    if has_long_rope:
        arms = [
            f"g () => ({real}[] c, {real}[] s) {{ c = Identity(cos_{x}) s = Identity(sin_{x}) }}"
            for x in ("long", "short")
        ]
        body = (
            f"is_long = Greater(total, switch) cos, sin = If<then_branch = {arms[0]}, else_branch = {arms[1]}>(is_long)"
        )
    for i in range(LAYERS):
        for name, n in (("q", WIDTH), ("k", 32), ("v", 32)):
            weights |= {f"w{name}{i}": rng.integers(0, 256, (n, 2, 16), "u1"), f"s{name}{i}": rng.random((n, 2)) / 30}
            body += f" {name}{i} = com.microsoft.MatMulNBits<K = 64, N = {n}, block_size = 32>"
            body += f"(x{i}, w{name}{i}, s{name}{i})"
        q, k, tables = f"q{i}", f"k{i}", "cos, sin"
        if has_positions:
            body += "".join(f" r{x} = com.microsoft.RotaryEmbedding({x}, position_ids, cos, sin)" for x in (q, k))
            q, k, tables = f"r{q}", f"r{k}", ","
        body += f"""
            a{i}, "present.{i}.key", "present.{i}.value" = com.microsoft.GroupQueryAttention
                <num_heads = 4, kv_num_heads = 2, do_rotary = {int(not has_positions)} {attributes}>
                ({q}, {k}, v{i}, "cache.{i}.key", "cache.{i}.value", last, n{"" if has_positions else f", {tables}"})
            x{i + 1} = com.microsoft.SkipSimplifiedLayerNormalization(a{i}, x{i}, gain)"""
    pasts, presents = (
        ", ".join(f'{real}[b, 2, {length}, kv_cache_dim] "{stem}.{x}"' for x in CACHES)
        for stem, length in (("cache", "p"), ("present", "t"))
    )
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        decoder (int64[b, s] input_ids, int64[b, t] mask, {"int64[b, s] position_ids," * has_positions} {pasts})
            => ({real}[b, ?, {VOCABULARY}] logits, {presents})
            <int64[1] axis = {{1}}, int64 one = {{1}}, int64[1] end = {{-1}}, int64 switch = {{{SWITCH}}}> {{
            count = ReduceSum(mask, axis) less = Sub(count, one) last = Cast<to = 6>(less)
            shape = Shape(mask) total = Gather(shape, one) n = Cast<to = 6>(total)
            x0 = Gather(table, input_ids)
            {body}
            normed = Identity(x{LAYERS}) newest = Gather<axis = 1>(normed, end)
            logits = {head}
        }}""")
    arrays = {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in weights.items()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items())
    return model


def configuration():
    inputs = {"attention_mask": "mask", "past_key_names": "cache.%d.key", "past_value_names": "cache.%d.value"}
    sizes = {"head_size": 16, "num_hidden_layers": LAYERS, "num_key_value_heads": 2}
    decoder = {"filename": "model.onnx", "inputs": inputs, **sizes}
    return {"model": {"context_length": CONTEXT, "vocab_size": VOCABULARY, "eos_token_id": 2, "decoder": decoder}}


def saved(folder, model, config=None):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    (folder / "genai_config.json").write_text(json.dumps(config or configuration()))
    return folder


def reference(model, ids):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(model.graph.output[0].type.tensor_type.elem_type)
    feed = {
        "input_ids": np.array([ids]),
        "mask": np.ones((1, len(ids)), "i8"),
        "position_ids": np.arange(len(ids))[None],
    }
    feed |= {f"cache.{x}": np.zeros((1, 2, 0, 16), dtype) for x in CACHES}
    return run_onnxruntime(model, {x.name: feed[x.name] for x in model.graph.input})[0][0].astype("f4")


def assert_same_model(folder, model, tolerance=3e-3):
    """The tolerance allows for keys and values in float16."""
    ours = chervil.language_model(folder, threads=1)
    for ids in (IDS[:7], IDS):
        expected = reference(model, ids)
        np.testing.assert_allclose(ours.logits(ids), expected, 0, tolerance * abs(expected).max())
    ids = IDS[:9]  # the cache is cut back to this prefix
    for token in list(ours.generate_ids(ids, max_tokens=7, stop_ids=())):
        scores = reference(model, ids)[-1]
        assert scores[token] >= scores.max() - 2 * tolerance * abs(scores).max()
        ids = [*ids, token]
    assert len(ids) == 16


@pytest.mark.parametrize(
    "options", [{}, {"has_positions": True}, {"real": "float16"}, {"has_long_rope": True}], ids=str
)
def test_a_folder_answers_as_its_onnx_file(tmp_path, options):
    model = decoder(**options)
    assert_same_model(saved(tmp_path, model), model, 1e-2 if "real" in options else 3e-3)
    switch = {"rope_switch": SWITCH} if "has_long_rope" in options else {}
    assert describe_genai(locate(tmp_path)) == {"context": CONTEXT, "vocabulary": VOCABULARY, "eos_ids": [2], **switch}


def test_a_sliding_cache_grows_and_keeps_its_window(tmp_path):
    window = ", local_window_size = 4"
    assert_same_model(
        saved(tmp_path, decoder(attributes=f"{window}, sliding_window_cache = 1")), decoder(attributes=window)
    )


@pytest.mark.parametrize("sizes", [{}, {"tokens": 3, "rows": 1, "past": 11}], ids=["symbolic", "static"])
def test_a_step_reads_no_size_and_computes_only_the_last_logits(tmp_path, sizes):
    model = open_genai(locate(saved(tmp_path, decoder(has_long_rope=True)))).model()
    shapes = ([sizes.get(n, Symbol(n)) if isinstance(n, str) else n for n in x.shape] for x in model.inputs)
    types = {x.name: TensorType(x.dtype, tuple(shape)) for x, shape in zip(model.inputs, shapes)}
    graph = chervil.optimize(model.graph(Signature(types)))
    assert all(isinstance(x.op, ops.Require) for x in graph.effects)
    layers = [(x.op, len(x.inputs)) for x in graph.nodes if isinstance(x.op, Attention)]
    assert layers == [(Attention(0.25, groups=2, causal=True), 3)] * LAYERS
    (head,) = (x.output for x in graph.nodes if isinstance(x.op, ops.MatMul) and x.output.shape[-1] == VOCABULARY)
    assert head.shape == (1, types[ports.ROWS].shape[0], VOCABULARY)
    caches = [(y.op, y.node.inputs[0], y.dtype) for y in graph.outputs[1:]]
    assert caches == [(ops.Concat(2), x, np.float16) for x in graph.inputs[2:]]


def test_a_pruned_head_generates_but_has_no_earlier_logits(tmp_path):
    model = decoder(head="MatMul(newest, head)")
    ours = chervil.language_model(saved(tmp_path, model), threads=1)
    assert list(ours.generate_ids(IDS, max_tokens=1, stop_ids=())) == [reference(model, IDS).argmax()]
    with pytest.raises(chervil.UnsupportedError, match="only for the last token"):
        ours.logits(IDS)


def test_the_digest_covers_what_decides_the_graph(tmp_path):
    def digest(config):
        (tmp_path / "genai_config.json").write_text(json.dumps(config))
        return open_genai(locate(tmp_path)).digest

    saved(tmp_path, decoder())
    sampling, swapped = configuration() | {"search": {"top_k": 3}}, configuration()
    swapped["model"]["decoder"]["outputs"] = {"present_key_names": "present.%d.value"}
    assert digest(configuration()) == digest(sampling) != digest(swapped)


def test_opening_imports_no_parser(tmp_path):
    script = """if True:
        import sys
        from chervil.formats.llm import genai, locations
        genai.open_genai(files := locations.locate(sys.argv[1])), genai.describe_genai(files)
        heavy = "onnx", "chervil.passes", "chervil.lower", "chervil.formats.onnx."
        print([x for x in sys.modules if x.startswith(heavy)])
    """
    done = subprocess.run([sys.executable, "-c", script, saved(tmp_path, decoder())], capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr


@pytest.mark.parametrize(
    ("path", "value", "error", "cause"),
    [
        ("vision", {"filename": "eyes.onnx"}, chervil.UnsupportedError, "also has the vision model"),
        ("encoder", {"filename": "encoder.onnx"}, chervil.UnsupportedError, "not a plain decoder"),
        ("decoder.pipeline", [{"first": {}}], chervil.UnsupportedError, "pipeline"),
        ("decoder.inputs.attention_mask", "other", chervil.UnsupportedError, "also takes 'mask'"),
        ("decoder.outputs", {"present_key_names": "present.%d.k"}, chervil.ModelError, "output 'present.0.k'"),
        ("decoder.outputs", {"present_key_names": "present.%d.value"}, chervil.UnsupportedError, "by appending"),
        ("decoder.filename", "absent.onnx", chervil.ModelError, "lacks 'absent.onnx'"),
        ("decoder.filename", "../model.onnx", chervil.ModelError, "outside"),
        ("decoder.num_hidden_layers", 10**12, chervil.ModelError, "input 'cache.2.key'"),
        ("decoder.head_size", 8, chervil.ModelError, "the past"),
        ("decoder.head_size", "16", chervil.ModelError, "'head_size' .* must be an integer"),
        ("decoder", None, chervil.ModelError, "'decoder' .* must be an object"),
        ("decoder.inputs.past_key_names", "cache.0.key", chervil.ModelError, "must have a %d"),
        ("vocab_size", 49, chervil.ModelError, r"must be \[1, tokens, 49\]"),
        ("context_length", 0, chervil.ModelError, "must be positive"),
        ("eos_token_id", "two", chervil.ModelError, "eos_token_id"),
    ],
)
def test_a_configuration_that_does_not_fit(tmp_path, path, value, error, cause):
    config, (*sections, key) = configuration(), path.split(".")
    section = config["model"]
    for name in sections:
        section = section[name]
    section[key] = value
    with pytest.raises(error, match=cause):
        chervil.language_model(saved(tmp_path, decoder(), config), threads=1).logits([1])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("genai_config.json", "not valid JSON"), ("model.onnx", "truncated"), ("model.onnx.data", "has only")],
)
def test_a_truncated_file(tmp_path, name, cause):
    path = saved(tmp_path, decoder()) / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(chervil.ModelError, match=cause):
        chervil.language_model(tmp_path, threads=1)
