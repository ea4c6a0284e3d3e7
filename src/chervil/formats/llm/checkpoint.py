"""A decoder from a transformers checkpoint: config.json, and safetensors files whose tensors stay views of them.

The safetensors package either opens a path, not the checked bytes that a model is cached by, or copies every tensor.
"""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.llm.builder import DecoderModel
from chervil.formats.llm.checkpoint_config import decoder_config
from chervil.formats.llm.fields import Fields, json_object, naming
from chervil.formats.llm.locations import CONFIG, WEIGHTS, WEIGHTS_INDEX
from chervil.formats.llm.tensors import decoder_tensors
from chervil.formats.llm.weights import FLOATS, Tensor
from chervil.ir.dtypes import Array

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# transformers' names for GGUF's.
_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "qkv")},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "gate_up", "down")},
    "post_ffw_norm": "post_feedforward_layernorm",
}
_WRAPPERS = re.compile(r"^(?:(?:language_)?model\.)*")
# The parts of a multimodal model that text does not reach, and a table that older releases saved.
_UNUSED = re.compile(r"(?:vision_tower|multi_modal_projector)\..*|.*\brotary_emb\.inv_freq")


def read(data: memoryview, read_external: Callable[[str], memoryview], label: str, signature: str = "") -> DecoderModel:
    return _model(lambda: _parse(data, WEIGHTS), read_external, label, signature)


def read_sharded(
    data: memoryview, read_external: Callable[[str], memoryview], label: str, signature: str = ""
) -> DecoderModel:
    def tensors() -> dict[str, Tensor]:
        places = Fields(json_object(data, WEIGHTS_INDEX)).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(x, str) for x in places.values()):
            raise ModelError(f"{WEIGHTS_INDEX} must have a weight_map from tensors to file names")
        shards = {file: _parse(read_external(file), file) for file in sorted(set(places.values()))}
        if lacking := [(name, file) for name, file in places.items() if name not in shards[file]]:
            raise ModelError("the tensor {!r:.80} is missing from {}, where the index has it".format(*lacking[0]))
        return {name: shards[file][name] for name, file in places.items()}

    return _model(tensors, read_external, label, signature)


def _model(
    tensors: Callable[[], Mapping[str, Tensor]], read_external: Callable[[str], memoryview], label: str, weights: str
) -> DecoderModel:
    with naming(label):
        document = json_object(read_external(CONFIG), CONFIG)
        with naming(CONFIG):  # before any shard is fetched
            config = decoder_config(document)
        found = {_WRAPPERS.sub("", name): x for name, x in tensors().items()}
        stored = {name: x for name, x in found.items() if not _UNUSED.fullmatch(name)}
        if other := next((x for x in stored.values() if x.kind not in FLOATS), None):
            problem = f"the tensor {other.name!r:.80} has the type {other.kind.upper()}"
            raise UnsupportedError(f"{problem}; a checkpoint's weights must be F32, F16 or BF16")
        modules = _MODULES | ({"ffn_norm": "pre_feedforward_layernorm"} if config.post_norms else {})
        return DecoderModel(config, decoder_tensors(config, stored, partial(_spelling, modules)), weights, label)


def _spelling(modules: Mapping[str, str], name: str) -> str:
    *block, module, suffix = name.replace("blk", "layers").split(".")
    return ".".join([*block, modules[module], suffix])


def _parse(data: memoryview, file: str) -> dict[str, Tensor]:
    with naming(file):
        size = int.from_bytes(data[:8], "little")
        if bytes(data[8:9]) != b"{" or size > _MAX_HEADER_BYTES:
            is_pointer = bytes(data[:23]) == b"version https://git-lfs"
            raise ModelError("this is not a safetensors file" + ", but a Git LFS pointer to one" * is_pointer)
        if 8 + size > len(data):
            raise ModelError(f"the file is truncated: its header goes beyond its {len(data):,} bytes")
        header, body = json_object(data[8 : 8 + size], "the header"), np.frombuffer(data, np.uint8)[8 + size :]
        return {name: _tensor(body, name, entry) for name, entry in header.items() if name != "__metadata__"}


def _tensor(body: Array, name: str, entry: Any) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]} if (
            len(shape) <= 8 and all(type(x) is int and x >= 0 for x in shape) and 0 <= start <= end
        ):
            kind = dtype.lower()
        case _:
            raise ModelError(f"the header's entry for the tensor {name!r:.80} is damaged")
    if end > len(body):
        raise ModelError(f"the file is truncated: the tensor {name!r:.80} ends {end - len(body):,} bytes after it")
    if kind in FLOATS and end - start != math.prod(shape) * (4 if kind == "f32" else 2):
        raise ModelError(f"the tensor {name!r:.80} has {end - start:,} bytes, which do not fit its shape {shape}")
    return Tensor(name, kind, tuple(shape), body[start:end])
