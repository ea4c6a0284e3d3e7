"""Runs a decoder over a sequence of tokens, reusing the prefix that its KV cache already holds."""

import threading
from collections.abc import Iterator

import numpy as np

from chervil.formats.llm.ports import IDS, LOGITS, ROWS, state_pairs
from chervil.ir.dtypes import Array
from chervil.runtime.model import CompiledModel

# A prompt runs in pieces, which bounds the memory of its activations.
CHUNK = 512


class KvCache:
    """Its newest user owns it. An earlier one that resumes moves to a cache of its own, so both stay right."""

    def __init__(self, model: CompiledModel) -> None:
        self._model, self._state = model, model.state(state_pairs(model.inputs.accepted))
        self._lock, self._owner = threading.Lock(), object()
        # Always a prefix of what the state holds. After an interrupt it may hold more, and is then not exact.
        self._tokens: list[int] = []
        self._is_exact = True

    def next_logits(self, tokens: list[int]) -> Iterator[Array]:
        """At each step, the logits that follow `tokens`, which the caller extends between the steps."""
        self._owner = owner = object()
        while (logits := self._advance(tokens, owner)) is not None:
            yield logits
        yield from KvCache(self._model).next_logits(tokens)

    def all_logits(self, tokens: list[int], logits: Array) -> None:
        """Fills a row of `logits` for each token."""
        with self._lock:
            self._truncate(0)
            for start in range(0, len(tokens), CHUNK):
                chunk = tokens[start : start + CHUNK]
                logits[start : start + CHUNK] = self._run(chunk, rows=len(chunk))

    def _advance(self, tokens: list[int], owner: object) -> Array | None:
        with self._lock:
            if self._owner is not owner:
                return None
            self._truncate(kept := min(_common_length(self._tokens, tokens), len(tokens) - 1))
            for start in range(kept, len(tokens), CHUNK):
                logits = self._run(tokens[start : start + CHUNK], rows=1)
            return logits.reshape(-1)

    def _truncate(self, length: int) -> None:
        if length < len(self._tokens) or not self._is_exact:
            self._is_exact = False
            del self._tokens[length:]
            self._state.truncate(length)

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
