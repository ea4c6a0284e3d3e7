"""transformers checkpoints: their layouts and spellings, and those that are damaged or cannot be run."""

import json

import numpy as np
import pytest
import safetensors.numpy
import transformers
from llm_models import (
    FAMILIES,
    PROMPT,
    SIZES,
    assert_close,
    evaluated_logits,
    feed_for,
    read_decoder,
    reference_logits,
    save_checkpoint,
    seeded,
    tiny_model,
    torch,
)

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.llm import ports
from chervil.formats.llm.decoders import describe, open_decoder
from chervil.formats.llm.locations import locate
from chervil.runtime.model import CompiledModel
from chervil.runtime.options import Options, Settings

LONG = PROMPT * 2


@pytest.fixture
def folder(tmp_path):
    return save_checkpoint(tiny_model(), tmp_path / "tiny")


def edit_json(path, drop=(), **changes):
    kept = {key: x for key, x in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | changes))


def edit_tensors(folder, changes):
    tensors = safetensors.numpy.load((folder / "model.safetensors").read_bytes()) | changes
    safetensors.numpy.save_file({k: x for k, x in tensors.items() if x is not None}, folder / "model.safetensors")


def reloaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_shards_of_16_bit_weights(tmp_path, dtype):
    save_checkpoint(tiny_model("qwen3").to(dtype), tmp_path, max_shard_size=50_000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_close(evaluated_logits(tmp_path, PROMPT), reference_logits(reloaded(tmp_path), PROMPT))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_theta": 300, "rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("llama", {"rope_scaling": None, "sliding_window": 3}),
        ("qwen2", {"rope_theta": 1e3, "rope_scaling": {"type": "yarn", "factor": 4.0}, "sliding_window": 3}),
        ("smollm3", {}),
        ("gemma3_text", {"rope_theta": 5e3, "rope_local_base_freq": 50, "sliding_window_pattern": 2}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2}),
        (
            "phi3",
            {
                "partial_rotary_factor": 0.5,
                "original_max_position_embeddings": 16,
                "rope_scaling": {"type": "su", "short_factor": [1, 1, 2, 2], "long_factor": [1, 3, 5, 9]},
            },
        ),
    ],
)
def test_the_spellings_of_transformers_4(tmp_path, family, settings):
    save_checkpoint(tiny_model(family), tmp_path)
    edit_json(tmp_path / "config.json", ["rope_parameters", "layer_types", "no_rope_layers"], **settings)
    assert_close(evaluated_logits(tmp_path, LONG), reference_logits(reloaded(tmp_path), LONG))


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_configuration_leaves_out_is_the_default_of_transformers(tmp_path, family):
    needed = {key: SIZES[key] for key in list(SIZES)[:6]} | {"pad_token_id": 0}
    model = seeded(transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **needed)))
    (save_checkpoint(model, tmp_path) / "config.json").write_text(json.dumps(needed | {"model_type": family}))
    assert_close(evaluated_logits(tmp_path, LONG), reference_logits(model, LONG))
    config = read_decoder(tmp_path).config
    assert (config.context, config.epsilon) == (model.config.max_position_embeddings, model.config.rms_norm_eps)
    assert config.layers[0].window == (getattr(model.config, "sliding_window", None) or 0)


def test_the_text_part_of_a_multimodal_gemma(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = tiny_model("gemma3_text", final_logit_softcapping=None).config
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    model = seeded(transformers.Gemma3ForConditionalGeneration(config))
    assert_close(evaluated_logits(save_checkpoint(model, tmp_path), PROMPT), reference_logits(model, PROMPT))


def test_a_description(folder):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    edit_json(folder / "config.json", rope_scaling=yarn, auto_map={"AutoModelForCausalLM": "remote.Model"})
    edit_json(folder / "generation_config.json", eos_token_id=[9, 2])
    (folder / "remote.py").write_text("raise SystemExit")
    files = locate(folder)
    assert describe(files, open_decoder(files)) == {"context": 256, "vocabulary": 96, "eos_ids": [2, 9]}


def test_the_cache_follows_the_configuration_and_the_weights(folder):
    def expect_current():
        model = CompiledModel(open_decoder(locate(folder)), Options(), Settings())
        logits = model.run(feed_for(PROMPT), model.state(ports.state_pairs(model.inputs.accepted)))[ports.LOGITS]
        assert_close(logits, reference_logits(reloaded(folder), PROMPT))

    expect_current()
    edit_json(folder / "config.json", rope_parameters={"rope_theta": 20.0})
    expect_current()
    edit_tensors(folder, {"model.norm.weight": np.full(64, 3, np.float32)})
    expect_current()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"model_type": "gpt2"}, UnsupportedError, "the model_type 'gpt2' is not supported; Chervil has llama"),
        ({"model_type": "own", "auto_map": {}}, UnsupportedError, "runs no code that comes with a model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, UnsupportedError, "not llama's causal language model"),
        ({"quantization_config": {"quant_method": "awq"}}, UnsupportedError, "quantization_config is set"),
        ({"num_local_experts": 8}, UnsupportedError, "a mixture of experts"),
        ({"attn_logit_softcapping": 50}, UnsupportedError, "soft-capping"),
        ({"is_causal": False}, UnsupportedError, "not causal"),
        ({"hidden_act": "relu2"}, UnsupportedError, "the activation 'relu2'"),
        ({"partial_rotary_factor": 0.5}, UnsupportedError, "partial_rotary_factor of 0.5"),
        ({"rope_scaling": {"rope_type": "new"}}, UnsupportedError, "the RoPE scaling 'new'"),
        ({"rope_scaling": {"rope_type": "linear"}}, ModelError, "RoPE's factor must be a number above 0"),
        ({"rope_scaling": [1]}, ModelError, "rope_scaling must be an object"),
        ({"model_type": "mistral", "architectures": None, "layer_types": ["x", "y"]}, UnsupportedError, "type 'x'"),
        ({"num_hidden_layers": 10**12}, ModelError, "num_hidden_layers must be an integer from 1 to 4,096"),
        ({"hidden_size": "64"}, ModelError, "hidden_size must be an integer"),
        ({"vocab_size": 97}, ModelError, r"'model.embed_tokens.weight' has the shape \[96, 64\], but .* \[97, 64\]"),
        ({"mlp_bias": False}, UnsupportedError, "tensors that its architecture does not use"),
    ],
)
def test_a_configuration_that_cannot_be_run_is_refused(folder, settings, error, message):
    edit_json(folder / "config.json", **settings)
    with pytest.raises(error, match=f"tiny: .*{message}"):
        read_decoder(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm_head.weight": None}, "the tensor 'lm_head.weight' is missing"),
        ({"model.layers.1.mlp.up_proj.weight": None}, "layers.1.mlp.up_proj.weight' is missing"),
        ({"model.norm.weight": np.ones(64, np.int8)}, "'model.norm.weight' has the type I8"),
    ],
)
def test_wrong_tensors_are_refused(folder, changes, message):
    edit_tensors(folder, changes)
    with pytest.raises((ModelError, UnsupportedError), match=f"tiny: .*{message}"):
        read_decoder(folder)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", lambda x: x[:-9], "config.json is not valid JSON"),
        ("config.json", lambda x: b"[]", "config.json must hold a JSON object"),
        ("model.safetensors", lambda x: x[:-1], "model.safetensors: the file is truncated.*not fully covered"),
        ("model.safetensors", lambda x: x[:100], "model.safetensors: the file is truncated.*header length"),
        ("model.safetensors", lambda x: b"", "not in safetensors' format"),
        ("model.safetensors", lambda x: b"\xff" * 8 + x[8:], "not in safetensors' format"),
        ("model.safetensors", lambda x: b"version https://git-lfs.github.com/spec/v1", "a Git LFS pointer"),
        ("model.safetensors", lambda x: x.replace(b"[96,64]", b"[96,-4]"), "damaged.*-4"),
        ("model.safetensors", lambda x: x.replace(b'"F32"', b'"F16"'), "damaged.*invalid shape"),
    ],
)
def test_a_damaged_file_is_refused(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ModelError, match=f"tiny: .*{message}"):
        read_decoder(folder)


def test_shards_that_do_not_fit_the_index_are_refused(tmp_path):
    index = save_checkpoint(tiny_model(), tmp_path, max_shard_size=200_000) / "model.safetensors.index.json"
    first, second = sorted(tmp_path.glob("*.safetensors"))
    places = json.loads(index.read_text())["weight_map"]
    second.unlink()
    for weight_map, message in [
        (places, f"cannot read .*{second.name}"),
        (dict.fromkeys(places, first.name), f"is missing from {first.name}"),
        (dict.fromkeys(places, "../other.safetensors"), "outside the model's folder"),
        (None, "must have a weight_map"),
    ]:
        edit_json(index, weight_map=weight_map)
        with pytest.raises(ModelError, match=message):
            read_decoder(tmp_path)
