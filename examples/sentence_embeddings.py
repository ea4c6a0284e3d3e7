"""Rank sentences by how near they are in meaning to a question, with MiniLM."""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import chervil

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The train to Lyon leaves at noon.",
    "Knead the dough, then let it rise for an hour.",
    "Cats sleep for most of the day.",
    "The compiler turns loops into vector instructions.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="How do I make bread?")
parser.add_argument("sentences", nargs="*", default=SENTENCES)
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()

engine = chervil.compile(f"hf:{REPOSITORY}/onnx/model.onnx", device=arguments.device)
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding()  # to the longest sentence: one plan serves every length
tokenizer.enable_truncation(256)

encoded = tokenizer.encode_batch([arguments.question, *arguments.sentences])
ids, mask = np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded])
tokens = engine.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})

embeddings = (tokens["last_hidden_state"] * mask[..., None]).sum(axis=1)
embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
print(f"Nearest in meaning to {arguments.question!r}:")
for similarity, sentence in sorted(zip(embeddings[1:] @ embeddings[0], arguments.sentences), reverse=True):
    print(f"{similarity:6.3f}  {sentence}")
