"""The GGUF container, files in several parts, and files that are damaged or ask for what is not implemented."""

import json
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from llm_models import (
    PROMPT,
    Type,
    assert_close,
    evaluated_logits,
    read_decoder,
    reference_logits,
    save_checkpoint,
    save_gguf,
    tiny_model,
)

from chervil.errors import ChervilError, ModelError, UnsupportedError
from chervil.formats.llm import gguf_file
from chervil.formats.llm.decoders import describe, open_decoder
from chervil.formats.llm.locations import locate


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def add_vocabulary(writer, tensors):
    writer.add_name("tiny ✓")
    writer.add_token_list([*map(str, range(94)), "<|im_end|>", "é"])
    writer.add_token_scores([0.5] * 96)
    writer.add_eot_token_id(7)


def test_the_container_reads_as_the_gguf_package_reads_it(tmp_path, model):
    def edit(writer, tensors):
        add_vocabulary(writer, tensors)
        writer.add_custom_alignment(256)
        for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float64", "bool"):
            getattr(writer, f"add_{kind}")(f"test.{kind}", -2 if kind.startswith("int") else 200)
        writer.add_array("test.flags", [True, False])

    path = save_gguf(model, tmp_path / "model.gguf", lambda name: Type.Q5_0, edit)
    (metadata, tensors), oracle = gguf_file.parse(memoryview(path.read_bytes())), gguf.GGUFReader(path)
    assert metadata == {key: x.contents() for key, x in oracle.fields.items() if not key.startswith("GGUF.")}
    assert [(x.name, x.kind.upper(), x.shape, x.data.tobytes()) for x in tensors] == [
        (x.name, x.tensor_type.name, tuple(x.shape[::-1]), x.data.tobytes()) for x in oracle.tensors
    ]


def test_a_description_is_plain_json(tmp_path, model):
    files = locate(save_gguf(model, tmp_path / "model", edit=add_vocabulary))
    facts = describe(files, open_decoder(files))
    assert json.loads(json.dumps(facts)) == facts
    metadata = facts.pop("metadata")
    assert facts == {"context": 64, "vocabulary": 96, "eos_ids": [2, 7, 94]}
    assert (metadata["general.name"], metadata["tokenizer.ggml.tokens"][-1]) == ("tiny ✓", "é")
    assert "llama.block_count" not in metadata


def test_a_split_file(tmp_path, model):
    save_gguf(model, tmp_path / "m.gguf", split_max_tensors=12)
    first, second, third = sorted(tmp_path.iterdir())
    assert locate(tmp_path).main == locate(third).main == first
    assert_close(evaluated_logits(first, PROMPT), reference_logits(model, PROMPT))
    third.write_bytes(third.read_bytes()[:-40])
    with pytest.raises(ModelError, match="part 3 of 3: the file is truncated"):
        read_decoder(first)
    with pytest.raises(ModelError, match="a later part of a GGUF file in 3 parts"):
        read_decoder(second.rename(tmp_path / "second.gguf"))
    with pytest.raises(ModelError, match=r"cannot read .*m-00002-of-00003.gguf"):
        read_decoder(first)
    with pytest.raises(ModelError, match=r"its name must end in -00001-of-00003\.gguf"):
        read_decoder(first.rename(tmp_path / "first.gguf"))


def test_the_attention_scale_of_the_deepest_gemma(tmp_path):
    model = tiny_model("gemma3_text", num_hidden_layers=62, query_pre_attn_scalar=16, sliding_window_pattern=6)
    config = read_decoder(save_gguf(model, tmp_path / "model.gguf")).config
    assert config.attention_scale == model.model.layers[0].self_attn.scaling


def test_gemma_slides_in_five_layers_of_six_unless_the_file_says(tmp_path):
    model = tiny_model("gemma3_text", num_hidden_layers=7, sliding_window_pattern=6)
    path = save_gguf(model, tmp_path / "model.gguf", edit=removing("gemma3.attention.sliding_window_pattern"))
    assert_close(evaluated_logits(path, PROMPT), reference_logits(model, PROMPT))


def removing(key):
    return lambda writer, tensors: (tensors if key in tensors else writer.kv_data[0]).pop(key)


def setting(key, value):
    def edit(writer, tensors):
        if isinstance(value, np.ndarray):
            tensors[key] = value
        else:
            writer.kv_data[0].pop(key, None)
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    return edit


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (setting("general.architecture", "mamba"), UnsupportedError, "the architecture 'mamba' is not supported"),
        (setting("general.type", "adapter"), UnsupportedError, "not a whole model"),
        (setting("llama.expert_count", 8), UnsupportedError, "llama.expert_count = 8 is not supported"),
        (setting("llama.attn_logit_softcapping", 50.0), UnsupportedError, "attn_logit_softcapping = 50.0"),
        (setting("llama.attention.causal", False), UnsupportedError, "causal = False"),
        (setting("llama.attention.value_length", 8), UnsupportedError, "value_length = 8"),
        (setting("llama.rope.dimension_count", 8), UnsupportedError, "RoPE on 8 of a head's 16"),
        (setting("llama.rope.scaling.type", "new"), UnsupportedError, "RoPE scaling 'new'"),
        (setting("llama.rope.scaling.type", "longrope"), ModelError, "'rope_factors_short.weight' must hold 8"),
        (setting("llama.block_count", 2**31 - 1), ModelError, "block_count must be an integer from 1 to 4,096"),
        (setting("llama.block_count", 3), ModelError, "the tensor 'blk.2.attn_norm.weight' is missing"),
        (setting("llama.block_count", 1), UnsupportedError, "does not use: 'blk.1."),
        (setting("llama.attention.head_count", [4, 4]), ModelError, r"head_count must be an integer.*\[4, 4\]"),
        (setting("llama.attention.head_count_kv", 3), ModelError, "4 attention heads cannot share 3"),
        (setting("llama.rope.freq_base", np.nan), ModelError, "freq_base must be a number above 1"),
        (removing("llama.embedding_length"), ModelError, "llama.embedding_length must be .* but it is missing"),
        (removing("token_embd.weight"), ModelError, "the tensor 'token_embd.weight' is missing"),
        (removing("blk.1.attn_v.bias"), ModelError, "the tensor 'blk.1.attn_v.bias' is missing"),
        (setting("blk.1.ffn_down.weight", np.ones((96, 64), "f")), ModelError, r"\[96, 64\], but .* \[64, 96\]"),
        (setting("rope_freqs.weight", np.zeros(8, "f")), ModelError, "factors must be positive"),
    ],
)
def test_a_model_that_cannot_be_run_is_refused(tmp_path, model, edit, error, message):
    with pytest.raises(error, match=f"model.gguf: .*{message}"):
        read_decoder(save_gguf(model, tmp_path / "model.gguf", edit=edit))


@pytest.mark.parametrize(
    ("after", "skip", "data", "message"),
    [
        (b"GGUF", 0, struct.pack("<I", 9), "version 9 of GGUF is not supported"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian GGUF is not supported"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "claims 1,152,921,504,606,846,976 tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**40), "metadata keys"),
        (b"GGUF", 20, struct.pack("<Q", 2**63), "truncated or damaged"),
        (b"general.architecture", 0, struct.pack("<I", 77), "a value of type 77"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**50), "elements of an array"),
        (b"token_embd.weight", 0, struct.pack("<I", 1000), "1,000 axes"),
        (b"token_embd.weight", 4, struct.pack("<Q", 2**62), "truncated: the tensor 'token_embd.weight'"),
        (b"token_embd.weight", 20, struct.pack("<I", Type.IQ2_XS), "has the type IQ2_XS; Chervil reads F32"),
        (b"token_embd.weight", 20, struct.pack("<I", 999), "has the type number 999"),
        (b"token_embd.weight", 20, struct.pack("<I", Type.Q4_K), "not rows of whole Q4_K blocks"),
    ],
)
def test_a_damaged_header_is_refused(tmp_path, model, after, skip, data, message):
    path = save_gguf(model, tmp_path / "model.gguf", edit=add_vocabulary)
    whole = path.read_bytes()
    start = whole.index(after) + len(after) + skip
    path.write_bytes(whole[:start] + data + whole[start + len(data) :])
    with pytest.raises((ModelError, UnsupportedError), match=f"model.gguf: .*{message}"):
        read_decoder(path)


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path, model):
    path = save_gguf(model, tmp_path / "model.gguf", edit=add_vocabulary)
    whole = path.read_bytes()
    for size in (*range(4, 5000, 37), len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ModelError, match=r"model\.gguf: the file is truncated"):
            read_decoder(path)


def test_a_changed_byte_of_the_header_raises_only_chervil_errors(tmp_path):
    path = save_gguf(tiny_model("gemma3_text"), tmp_path / "model.gguf", lambda name: Type.Q4_0)
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for place, byte in zip(random.integers(4, 1500, 300), random.choice([0, 1, 2, 9, 127, 255], 300)):
        path.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
        try:
            read_decoder(path)
        except ChervilError:
            refused += 1
    assert refused > 150


def run_python(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    return done.stdout + done.stderr


def test_a_missing_extra_is_named(tmp_path, model):
    script = "import sys, chervil; sys.modules['gguf'] = None; chervil.language_model(sys.argv[1])"
    assert "pip install 'chervil[llm]'" in run_python(script, save_gguf(model, tmp_path / "model.gguf"))


def test_a_warm_start_parses_nothing(tmp_path, model):
    script = """
import sys
from chervil.formats.llm.decoders import open_decoder
from chervil.formats.llm.locations import locate
from chervil.runtime.model import CompiledModel
from chervil.runtime.options import Options, Settings
for path in sys.argv[1:]:
    CompiledModel(open_decoder(locate(path), "int8"), Options(), Settings())
slow = "gguf safetensors onnx ml_dtypes torch chervil.lower chervil.passes chervil.formats.llm.builder"
print([name for name in slow.split() if name in sys.modules])
"""
    save_gguf(model, tmp_path / "m.gguf", split_max_tensors=20)
    paths = tmp_path / "m-00001-of-00002.gguf", save_checkpoint(model, tmp_path / "saved", max_shard_size=200_000)
    cold = run_python(script, *paths)
    assert "'gguf'" in cold and "torch" not in cold
    assert run_python(script, *paths) == "[]\n"
