"""Continue a text with SmolLM2, a token at a time. A state holds the KV cache."""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from llama import as_onnx
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import chervil

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="The capital of France is")
parser.add_argument("--tokens", type=int, default=40, help="the maximum number of tokens to generate")
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()

tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
ends = {tokenizer.token_to_id(name) for name in ("<|im_end|>", "<|endoftext|>")}
engine = chervil.compile(as_onnx(REPOSITORY), device=arguments.device)

# Each output present.N.key is the next run's input past_key_values.N.key, and so are the values. They start empty.
presents = [output.name for output in engine.outputs if output.name.startswith("present.")]
state = engine.state({name: name.replace("present", "past_key_values") for name in presents})

new, seen, text = tokenizer.encode(arguments.prompt).ids, 0, DecodeStream(skip_special_tokens=True)
print(arguments.prompt, end="", flush=True)
for _ in range(arguments.tokens):
    feed = {"input_ids": np.array([new]), "position_ids": seen + np.arange(len(new))[None]}
    token = int(engine.run(feed, state=state)["logits"][0, -1].argmax())
    if token in ends:
        break
    print(text.step(tokenizer, token) or "", end="", flush=True)
    new, seen = [token], seen + len(new)
print()
