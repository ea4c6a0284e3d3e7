"""Notices a change to weights that an engine holds a packed copy of."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import torch

from chervil.formats.torch.capture import array_of, as_real

# Reading every weight at each call would take as long as a decoder's whole step.
_COMPARED_BYTES = 1 << 18
_MIN_SPAN = 64
_MAX_UNVERSIONED_BYTES = 1 << 16

_version, _address = attrgetter("_version"), torch.Tensor.data_ptr


def is_watchable(weight: torch.Tensor) -> bool:
    """A large buffer that was made in inference mode is not: a write to one row of it would leave no trace."""
    return not _needs_every_byte(weight) or (weight.is_cpu and weight.nbytes <= _MAX_UNVERSIONED_BYTES)


def _needs_every_byte(weight: torch.Tensor) -> bool:
    return bool(weight.is_inference()) and not isinstance(weight, torch.nn.Parameter)


class Snapshot:
    """A tensor's version counter misses writes through `.data` or NumPy, so a sample of its bytes is compared too."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._held = [x.detach() for x in weights]  # so that no other tensor gets one's address
        self._versioned = [i for i, x in enumerate(weights) if not x.is_inference()]
        self._fingerprint = self._fingerprint_of(weights)
        self._spans, budget = list[list[memoryview]]([] for _ in weights), _COMPARED_BYTES
        for done, i in enumerate(sorted(range(len(weights)), key=lambda i: weights[i].nbytes)):
            self._spans[i] = _spans(weights[i], budget // (len(weights) - done))
            budget = max(budget - sum(map(len, self._spans[i])), 0)
        self._all_spans = [span for spans in self._spans for span in spans]
        self._samples = [b"".join(spans) for spans in self._spans]
        self._sample = b"".join(self._samples)

    def changed(self, weights: Sequence[torch.Tensor]) -> set[int]:
        """The positions of those that differ."""
        fingerprint = self._fingerprint_of(weights)
        # Only at the same addresses is the sampled memory sure to be there.
        if fingerprint == self._fingerprint and b"".join(self._all_spans) == self._sample:
            return set()
        positions = [*range(len(weights)), *self._versioned]
        found = {i for i, old, new in zip(positions, self._fingerprint, fingerprint) if old != new}
        return found | {
            i for i, spans in enumerate(self._spans) if i not in found and b"".join(spans) != self._samples[i]
        }

    def _fingerprint_of(self, weights: Sequence[torch.Tensor]) -> list[int]:
        versioned = weights if len(self._versioned) == len(weights) else map(weights.__getitem__, self._versioned)
        return [*map(_address, weights), *map(_version, versioned)]


def _spans(weight: torch.Tensor, allowance: int) -> list[memoryview]:
    """All of a small weight, and the start, middle and end of a large one. Reading a GPU's would make it wait."""
    if not weight.is_cpu:
        return []
    data = array_of(as_real(weight)).ravel("K").view(np.uint8).data
    length = max(allowance // 3, _MIN_SPAN)
    if len(data) <= max(allowance, 3 * length) or _needs_every_byte(weight):
        return [data]
    return [data[start : start + length] for start in (0, (len(data) - length) // 2, len(data) - length)]
