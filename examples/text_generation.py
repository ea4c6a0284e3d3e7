"""Continue a text with a language model, and then ask it about the text."""

import argparse

import chervil

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="The capital of France is")
parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=40, help="the maximum number of tokens to generate")
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()

model = chervil.language_model(arguments.model, arguments.device)

# A string is continued as it is.
text = arguments.prompt + "".join(model.generate(arguments.prompt, arguments.tokens, temperature=0))
print(text)

# Messages go through the model's chat template.
messages = [{"role": "user", "content": f"{text}\n\nWhich place is this about?"}]
for piece in model.generate(messages, arguments.tokens, temperature=0):
    print(piece, end="", flush=True)
print()
