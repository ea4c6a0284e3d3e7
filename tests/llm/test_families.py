"""Each family of decoders and each RoPE scaling, against transformers, from a checkpoint and from a GGUF file."""

import numpy as np
import pytest
from llm_models import (
    FAMILIES,
    PROMPT,
    assert_close,
    empty_caches,
    evaluated_logits,
    feed_for,
    graph_for,
    read_decoder,
    reference_logits,
    save_checkpoint,
    save_gguf,
    tiny_model,
    torch,
)

from chervil.errors import InputError
from chervil.formats.llm import ports
from chervil.formats.llm.decoders import describe, open_decoder
from chervil.formats.llm.locations import locate
from chervil.ir.evaluate import evaluate
from chervil.runtime.model import CompiledModel
from chervil.runtime.options import Options, Settings

SAVERS = {"checkpoint": save_checkpoint, "gguf": save_gguf}
ORIGINAL = {"original_max_position_embeddings": 16}
LONGROPE = {"short_factor": [1, 1.1, 1.3, 1.6, 2, 3], "long_factor": [1.5, 2, 4, 7, 11, 16]}
SCALINGS = {
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0, **ORIGINAL},
    "yarn": {"factor": 4.0, "beta_fast": 2.0, **ORIGINAL},
}
# The first two end inside the original context of 16 tokens.
PIECES = PROMPT, [7, 8, 9, 10, 11], [12], PROMPT[::-1]


def compiled(path):
    pairs = ports.state_pairs(x.name for x in read_decoder(path).inputs)
    model = CompiledModel(open_decoder(locate(path)), Options(), Settings(threads=1), state=lambda outputs: pairs)
    return model, model.state(pairs)


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_logits_and_tokens_of_transformers(tmp_path, family, saver):
    original = tiny_model(family)
    model, state = compiled(SAVERS[saver](original, tmp_path / "model"))
    logits = [model.run(feed_for(PROMPT[:8]), state)[ports.LOGITS], model.run(feed_for(PROMPT[8:], 2), state)["logits"]]
    tokens = []
    for _ in range(6):
        tokens.append(int(logits[-1][-1].argmax()))
        logits.append(model.run(feed_for(tokens[-1:]), state)[ports.LOGITS])
    expected = np.delete(reference_logits(original, PROMPT + tokens), 8, 0)
    assert_close(np.concatenate(logits), expected)
    assert tokens == expected[-7:-1].argmax(1).tolist()
    assert model.store.compilations + model.store.cache_hits == 1


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("kind", SCALINGS)
def test_a_rope_scaling(tmp_path, kind, saver):
    model = tiny_model(rope_parameters={"rope_type": kind, "rope_theta": 500.0, **SCALINGS[kind]})
    assert_close(evaluated_logits(SAVERS[saver](model, tmp_path / "model"), *PIECES), reference_logits(model, *PIECES))


@pytest.mark.parametrize(
    "parameters",
    [
        {"rope_type": "yarn", "factor": 4.0, "truncate": False, "beta_slow": 0.5, "attention_factor": 1.5, **ORIGINAL},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5},
        {"rope_type": "dynamic", "factor": 3.0},
    ],
)
def test_a_scaling_that_only_checkpoints_have(tmp_path, parameters):
    model = tiny_model(rope_parameters=parameters, max_position_embeddings=16)
    assert_close(evaluated_logits(save_checkpoint(model, tmp_path), *PIECES), reference_logits(model, *PIECES))


@pytest.mark.parametrize("saver", SAVERS)
def test_longrope_takes_its_long_factors_beyond_the_original_context(tmp_path, saver):
    model = tiny_model("phi3", rope_parameters={"rope_type": "longrope", **LONGROPE}, **ORIGINAL)
    path = SAVERS[saver](model, tmp_path / "model")
    assert describe(locate(path), open_decoder(locate(path)))["rope_switch"] == 16
    decoder, state = compiled(path)
    logits = [decoder.run(feed_for(ids), state)[ports.LOGITS] for ids in PIECES]
    assert_close(np.concatenate(logits), reference_logits(model, *PIECES))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 4, "no_rope_layers": [0, 1, 1, 0]}),
        ("gemma3_text", {"query_pre_attn_scalar": 12, "final_logit_softcapping": None}),
        ("llama", {"hidden_act": "gelu", "num_key_value_heads": 4, "num_hidden_layers": 1}),
    ],
)
def test_other_settings(tmp_path, family, settings):
    model = tiny_model(family, **settings)
    assert_close(evaluated_logits(save_checkpoint(model, tmp_path), *PIECES), reference_logits(model, *PIECES))


def test_keys_and_values_beyond_float16_saturate(tmp_path):
    model = tiny_model()
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.bias[:2] = torch.tensor([1e6, -1e6])
        model.model.layers[0].self_attn.k_proj.bias[7] = 1e6
    decoder = read_decoder(save_checkpoint(model, tmp_path))
    feed = feed_for(PROMPT) | empty_caches(decoder)
    logits, keys, values, *_ = evaluate(graph_for(decoder, feed), list(feed.values()))
    assert np.isfinite(logits).all()
    assert (keys.max(), values.max(), values.min()) == (65504, 65504, -65504)


def test_a_request_that_does_not_fit_is_refused(tmp_path):
    model, state = compiled(save_checkpoint(tiny_model(), tmp_path))
    for feed in (feed_for([1, 96]), feed_for([1, 2], rows=3)):
        with pytest.raises(InputError):
            model.run(feed, state)
