"""Chooses the next token. The steps and their order are those of transformers, and none sorts the vocabulary."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from chervil.errors import InputError, ModelError
from chervil.frozen import frozen
from chervil.ir.dtypes import Array

_FIRST_NUCLEUS = 256

_RANGES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "temperature": (Real, lambda x: 0 <= x < math.inf, "a number from 0 up"),
    "top_k": (Integral, lambda x: x >= 0, "an integer from 0 up"),
    "top_p": (Real, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "min_p": (Real, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "repetition_penalty": (Real, lambda x: 0 < x < math.inf, "a positive number"),
    "max_tokens": (Integral, lambda x: x >= 0, "an integer from 0 up"),
    "seed": (Integral, lambda x: x >= 0, "an integer from 0 up"),
    "context": (Integral, lambda x: x > 0, "a positive integer"),
}


@frozen
class Sampling:
    """The defaults are llama.cpp's."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repetition_penalty: float = 1.0


def checked_options(**options: Any) -> dict[str, Any]:
    """Those that are not None, as Python's own numbers."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if not _is_valid(name, value):
            raise InputError(f"{name} must be {_RANGES[name][2]}, not {value!r:.80}")
    return {name: int(x) if _RANGES[name][0] is Integral else float(x) for name, x in given.items()}


def recommended(config: Mapping[str, Any]) -> dict[str, Any]:
    """What a model's generation config sets, but for any value that is out of range."""
    config = {**config, "top_k": 0} if config.get("top_k") == -1 else config  # as vLLM writes "all"
    found = {name: config[name] for name in Sampling.__dataclass_fields__ if _is_valid(name, config.get(name))}
    return found | ({"temperature": 0.0} if config.get("do_sample") is False else {})


def _is_valid(name: str, value: Any) -> bool:
    kind, is_in_range, _ = _RANGES[name]
    return isinstance(value, kind) and not isinstance(value, bool) and bool(is_in_range(value))


class Sampler:
    """For one reply. The repetition penalty applies to the tokens of the prompt and to those that were chosen."""

    def __init__(self, sampling: Sampling, seed: int | None, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._seen = np.array(list(set(prompt))) if sampling.repetition_penalty != 1 else None
        if sampling.temperature:
            from random import Random  # numpy.random takes longer to import than a token to decode

            self._random = Random(seed)

    def __call__(self, logits: Array) -> int:
        expect_numbers(logits[token := int(logits.argmax())])  # argmax finds a NaN first
        if self._seen is not None:
            logits = penalized(logits, self._seen, self._sampling.repetition_penalty)
            token = int(logits.argmax())
        if self._sampling.temperature:
            ids, weights = candidates(logits, self._sampling)
            totals = weights.cumsum(dtype=np.float64)
            token = int(ids[totals.searchsorted(self._random.random() * totals[-1], "right")])
        if self._seen is not None and token not in self._seen:
            self._seen = np.append(self._seen, token)
        return token


def expect_numbers(largest_logit: float) -> None:
    if not math.isfinite(largest_logit):
        raise ModelError(f"the model's logits hold {largest_logit}: its weights are damaged, or a value overflowed")


def penalized(logits: Array, seen: Array, penalty: float) -> Array:
    logits, old, limit = logits.copy(), logits[seen].astype(np.float64), np.finfo(logits.dtype).max
    with np.errstate(over="ignore"):
        logits[seen] = np.where(old > 0, old / penalty, old * penalty).clip(-limit, limit)
    return logits


def candidates(logits: Array, sampling: Sampling) -> tuple[Array, Array]:
    """The tokens that top-k, top-p and min-p leave, and their probabilities relative to the likeliest."""
    ids = None
    if 0 < sampling.top_k < len(logits):
        logits = logits[ids := _largest(logits, sampling.top_k)]
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((logits - logits.max()) * np.float32(1 / min(max(sampling.temperature, 1e-30), 1e30)))
    floor = _nucleus_floor(weights, sampling.top_p) if sampling.top_p < 1 else 0
    kept = np.flatnonzero(weights >= max(floor, sampling.min_p))
    return kept if ids is None else ids[kept], weights[kept]


def _nucleus_floor(weights: Array, top_p: float) -> float:
    """The least weight among the fewest tokens that hold `top_p` of the total. Most often they are few."""
    wanted, count = top_p * float(weights.sum()), _FIRST_NUCLEUS
    while True:
        best = np.sort(weights[_largest(weights, count)] if count < len(weights) else weights)[::-1]
        totals = best.cumsum(dtype=np.float64)
        if totals[-1] >= wanted or count >= len(weights):
            return float(best[min(int(totals.searchsorted(wanted)), len(best) - 1)])
        count *= 16


def _largest(values: Array, count: int) -> Array:
    """The indices, in order, of the `count` largest values and of any that equal the last of them."""
    # The largest of each group gives a lower bound in one vectorised pass, and leaves few values to partition.
    groups = min(len(values), max(1024, 4 * count))
    peaks = values[: len(values) // groups * groups].reshape(-1, groups).max(axis=0)
    ids = np.flatnonzero(values >= np.partition(peaks, -count)[-count])
    found = values[ids]
    largest: Array = ids[found >= np.partition(found, -count)[-count]]
    return largest
