"""The inputs and outputs of a decoder's graph, whichever format it came from.

    ids        int64 [1, tokens]
    rows       bool [rows, 0]; only its shape matters, and rows <= tokens
    past.N     float16 [1, kv_heads, past, head_dim]: the keys and then the values of each layer in turn
    logits     float32 [rows, vocabulary], for the last `rows` tokens
    present.N  past.N and the tokens' own keys or values, concatenated on axis 2

The tokens' positions start at `past`.
"""

from collections.abc import Iterable

IDS, ROWS, LOGITS = "ids", "rows", "logits"
CACHE_AXIS = 2


def past(number: int) -> str:
    return f"past.{number}"


def present(number: int) -> str:
    return f"present.{number}"


def state_pairs(inputs: Iterable[str]) -> dict[str, str]:
    """The output that feeds each cache among a decoder's inputs, as `engine.state` takes them."""
    return {present(number): past(number) for number in range(sum(name.startswith("past.") for name in inputs))}
