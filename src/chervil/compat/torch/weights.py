"""Notices a change to weights that an engine holds a packed copy of."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import torch

from chervil.formats.torch.capture import array_of, as_real

# Reading every weight at each call would take as long as a decoder's whole step.
_COMPARED_BYTES = 1 << 18
_MIN_RUN = 64
_MAX_UNCOUNTED_BYTES = 1 << 16

_version, _address = attrgetter("_version"), torch.Tensor.data_ptr


def is_watchable(weight: torch.Tensor) -> bool:
    """A large buffer that was made in inference mode is not: a write to one row of it would leave no trace."""
    return not _needs_every_byte(weight) or (weight.is_cpu and weight.nbytes <= _MAX_UNCOUNTED_BYTES)


def _needs_every_byte(weight: torch.Tensor) -> bool:
    return bool(weight.is_inference()) and not isinstance(weight, torch.nn.Parameter)


class Snapshot:
    """PyTorch counts a tensor's changes, but not those through `.data` or NumPy. So some bytes are compared too."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._held = [x.detach() for x in weights]  # so that no other tensor gets one's address
        self._counted = [i for i, x in enumerate(weights) if not x.is_inference()]
        self._stamps = self._stamps_of(weights)
        self._runs, budget = list[list[memoryview]]([] for _ in weights), _COMPARED_BYTES
        for done, i in enumerate(sorted(range(len(weights)), key=lambda i: weights[i].nbytes)):
            self._runs[i] = _runs(weights[i], budget // (len(weights) - done))
            budget = max(budget - sum(map(len, self._runs[i])), 0)
        self._all_runs = [run for runs in self._runs for run in runs]
        self._samples = [b"".join(runs) for runs in self._runs]
        self._sample = b"".join(self._samples)

    def changed(self, weights: Sequence[torch.Tensor]) -> set[int]:
        """The positions of those that differ."""
        stamps = self._stamps_of(weights)
        # Only at the same addresses is the sampled memory sure to be there.
        if stamps == self._stamps and b"".join(self._all_runs) == self._sample:
            return set()
        positions = [*range(len(weights)), *self._counted]
        found = {i for i, old, new in zip(positions, self._stamps, stamps) if old != new}
        return found | {i for i, runs in enumerate(self._runs) if i not in found and b"".join(runs) != self._samples[i]}

    def _stamps_of(self, weights: Sequence[torch.Tensor]) -> list[int]:
        counted = weights if len(self._counted) == len(weights) else map(weights.__getitem__, self._counted)
        return [*map(_address, weights), *map(_version, counted)]


def _runs(weight: torch.Tensor, allowance: int) -> list[memoryview]:
    """All of a small weight, and the start, middle and end of a large one. Reading a GPU's would make it wait."""
    if not weight.is_cpu:
        return []
    data = array_of(as_real(weight)).ravel("K").view(np.uint8).data
    length = max(allowance // 3, _MIN_RUN)
    if len(data) <= max(allowance, 3 * length) or _needs_every_byte(weight):
        return [data]
    return [data[start : start + length] for start in (0, (len(data) - length) // 2, len(data) - length)]
