"""A decoder from a transformers checkpoint: config.json, and safetensors files whose tensors stay views of them."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.detect import is_lfs_pointer
from chervil.formats.llm.builder import DecoderModel
from chervil.formats.llm.checkpoint_config import decoder_config
from chervil.formats.llm.fields import Fields, json_object, naming
from chervil.formats.llm.locations import CONFIG, WEIGHTS, WEIGHTS_INDEX
from chervil.formats.llm.tensors import decoder_tensors
from chervil.formats.llm.weights import FLOATS, Tensor
from chervil.installing import missing_extra

try:
    from safetensors import SafetensorError, safe_open
except ImportError as error:
    raise UnsupportedError(missing_extra("a checkpoint", "llm", error)) from None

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


def read(
    data: memoryview,
    read_external: Callable[[str], memoryview],
    label: str,
    path_of: Callable[[str | None], Path],
    signature: str = "",
) -> DecoderModel:
    return _model(lambda: _parse(data, path_of(None), WEIGHTS), read_external, label, signature)


def read_sharded(
    data: memoryview,
    read_external: Callable[[str], memoryview],
    label: str,
    path_of: Callable[[str | None], Path],
    signature: str = "",
) -> DecoderModel:
    def tensors() -> dict[str, Tensor]:
        places = Fields(json_object(data, WEIGHTS_INDEX)).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(x, str) for x in places.values()):
            raise ModelError(f"{WEIGHTS_INDEX} must have a weight_map from tensors to file names")
        shards = {file: _parse(read_external(file), path_of(file), file) for file in sorted(set(places.values()))}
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


def _parse(data: memoryview, path: Path, file: str) -> dict[str, Tensor]:
    """The library checks the header, and that the tensors fill the rest of the file in order. It would copy them."""
    try:
        with safe_open(path, "numpy") as opened:
            entries = {name: opened.get_slice(name) for name in opened.offset_keys()}
            table = [(name, x.get_dtype(), tuple(x.get_shape())) for name, x in entries.items()]
    except (SafetensorError, OSError) as error:
        if is_lfs_pointer(data):
            raise ModelError(f"{file}: this is not a safetensors file, but a Git LFS pointer to one") from None
        raise ModelError(f"{file}: the file is truncated, damaged or not in safetensors' format ({error})") from None
    # A type's name has its bits, as in F8_E4M3, but for BOOL.
    sizes = [math.prod(shape) * int([*re.findall(r"\d+", dtype), 8][0]) // 8 for _, dtype, shape in table]
    body = np.frombuffer(data, np.uint8)[len(data) - sum(sizes) :]
    parts = np.split(body, list(accumulate(sizes))[:-1])
    return {name: Tensor(name, dtype.lower(), shape, part) for (name, dtype, shape), part in zip(table, parts)}
