"""Runs a decoder over a sequence of tokens, reusing the prefix that its KV cache already holds."""

import threading
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from chervil.formats.llm.ports import IDS, LOGITS, ROWS, state_pairs
from chervil.ir.dtypes import Array
from chervil.runtime.model import CompiledModel

# A prompt runs in pieces, which bounds the memory of its activations.
CHUNK = 512


class KvCache:
    """Its newest user owns it. An earlier one that resumes moves to a cache of its own, so both stay right.

    With LongRoPE, a run that ends beyond `rope_switch` tokens uses other frequencies, for the whole sequence.
    """

    def __init__(self, model: CompiledModel, rope_switch: int | None) -> None:
        self._model, self._state = model, model.state(state_pairs(model.inputs.accepted))
        self._rope_switch, self._is_long = rope_switch, False
        self._lock, self._owner = threading.Lock(), object()
        # Always a prefix of what the state holds. After an interrupt it may hold more, and is then not exact.
        self._tokens: list[int] = []
        self._is_exact = True

    def next_logits(self, tokens: list[int]) -> Iterator[Array]:
        """At each step, the logits that follow `tokens`, which the caller extends between the steps."""
        self._owner = owner = object()
        while True:
            with self._lock:
                if self._owner is not owner:
                    break
                for start, end in self._rewind(min(_common_length(self._tokens, tokens), len(tokens) - 1), len(tokens)):
                    logits = self._run(tokens[start:end], rows=1)
            yield logits.reshape(-1)
        yield from KvCache(self._model, self._rope_switch).next_logits(tokens)

    def all_logits(self, tokens: list[int], logits: Array) -> None:
        """Fills a row of `logits` for each token."""
        with self._lock:
            for start, end in self._rewind(0, len(tokens)):
                logits[start:end] = self._run(tokens[start:end], rows=end - start)

    def _rewind(self, kept: int, total: int) -> Iterator[tuple[int, int]]:
        """Keeps at most `kept` tokens, and gives the chunks that remain of a sequence of `total`."""
        first_end = self._rope_switch + 1 if self._rope_switch and total > self._rope_switch else 0
        kept = kept if self._is_long == bool(first_end) else 0
        if kept < len(self._tokens) or not self._is_exact:
            self._is_exact = False
            del self._tokens[kept:]
            self._state.truncate(kept)
        self._is_long = bool(first_end)
        return pairwise([kept, *range(max(kept + CHUNK, first_end), total, CHUNK), total])

    def _run(self, tokens: list[int], rows: int) -> Array:
        self._is_exact = False
        feed = {IDS: np.array([tokens], np.int64), ROWS: np.empty((rows, 0), bool)}
        logits: Array = self._model.run(feed, self._state)[LOGITS]
        self._tokens += tokens
        self._is_exact = True
        return logits


def _common_length(held: list[int], tokens: list[int]) -> int:
    if tokens[: len(held)] == held:  # as at every step of a reply, where a loop in Python would show
        return len(held)
    return next((at for at, (a, b) in enumerate(zip(held, tokens)) if a != b), len(tokens))
