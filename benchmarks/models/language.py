"""A Llama-like checkpoint, quantised by onnxruntime-genai and by llama.cpp."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

_FILES = ("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
_GGUF_TYPES = ("Q4_0", "Q4_K_M", "Q8_0")


def quantized(repository: str, folder: Path) -> None:
    """Writes checkpoint/, the default int4 export for the CPU as int4/, and a file TYPE.gguf of each type."""
    import llama_cpp

    checkpoint = folder / "checkpoint"
    for file in _FILES:
        hf_hub_download(repository, file, local_dir=checkpoint)
    with tempfile.TemporaryDirectory() as scratch:
        flags = {"input": checkpoint, "output": folder / "int4", "cache_dir": Path(scratch, "cache")}
        flags |= {"precision": "int4", "execution_provider": "cpu", "extra_options": "hf_token=false"}
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        subprocess.run([*builder, *(f"--{flag}={value}" for flag, value in flags.items())], check=True)
        _write_gguf(checkpoint, unquantized := Path(scratch, "F16.gguf"))
        for kind in _GGUF_TYPES:
            parameters = llama_cpp.llama_model_quantize_default_params()
            parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
            if llama_cpp.llama_model_quantize(bytes(unquantized), bytes(folder / f"{kind}.gguf"), parameters):
                raise SystemExit(f"error: llama.cpp could not quantise {repository} to {kind}")


def _write_gguf(checkpoint: Path, path: Path) -> None:
    import gguf
    from safetensors import safe_open
    from tokenizers import Tokenizer

    config = json.loads((checkpoint / "config.json").read_bytes())
    depth = config["hidden_size"] // config["num_attention_heads"]
    out = gguf.GGUFWriter(path, "llama")
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_dimension_count(depth)
    out.add_rope_freq_base(config["rope_theta"])

    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    ids, added = range(config["vocab_size"]), tokenizer.get_added_tokens_decoder()
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list([tokenizer.id_to_token(x) for x in ids])
    out.add_token_types([gguf.TokenType.CONTROL if x in added else gguf.TokenType.NORMAL for x in ids])
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(out, quiet=True)

    renaming = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with safe_open(checkpoint / "model.safetensors", "pt") as file:
        for key in file.offset_keys():
            name, weights = renaming.get_name(key, (".weight",)), file.get_tensor(key).float().numpy()
            if name.endswith(("attn_q.weight", "attn_k.weight")):  # GGUF interleaves the two halves of a rotary head
                weights = weights.reshape(-1, 2, depth // 2, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
            out.add_tensor(name, weights.astype(np.float16) if weights.ndim > 1 else weights)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
