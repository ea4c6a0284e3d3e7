"""Runs a segment on PyTorch's tensors, with an engine for each set of weights that it meets."""

import threading
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from chervil.compat.torch.program import SegmentProgram
from chervil.compat.torch.settings import BackendOptions
from chervil.compat.torch.tensors import Port, overlaps
from chervil.compat.torch.weights import Snapshot
from chervil.errors import UnsupportedError
from chervil.formats.torch.model import UPDATED
from chervil.runtime.model import CompiledModel

# A parameter that changes again within this many calls is not worth packing.
_MIN_CALLS = 16


@dataclass
class _Packed:
    """An engine, and the weights and floats that are its constants."""

    model: CompiledModel
    is_constant: list[bool]
    snapshot: Snapshot
    floats: list[str]


class Segment:
    """Dynamo gives one graph to all modules of a class, so the parameters' identities choose the engine.

    A buffer or a float that changes becomes an input. So does a parameter that keeps changing.
    """

    def __init__(self, program: SegmentProgram, options: BackendOptions) -> None:
        self._program, self._options, self._lock = program, options, threading.Lock()
        self._held = [*program.weights, *program.floats]
        self._is_parameter = list(program.weights.values())
        self._inputs = [Port(x) for x in program.inputs]
        self._weights = [Port(x) for x in program.weights]
        self._outputs = [(f"output_{i}", Port(x)) for i, x in enumerate(program.outputs)]
        self._mutated = [i for i, x in enumerate(program.inputs) if x.name in program.mutated]
        self._engines: dict[tuple[int, ...], _Packed] = {}
        self._varying, self._last_key = set[Node](), tuple[int, ...]()
        self._calls, self._last_change = 0, -_MIN_CALLS
        self._has_warned = False

    def run(self, *operands: Any) -> list[torch.Tensor]:
        count = len(self._inputs)
        inputs, held = operands[:count], operands[count : count + len(self._held)]
        if self._mutated and overlaps(operands[: count + len(self._weights)], self._mutated):
            return self._in_pytorch(operands)
        packed = self._packed(held)
        model = packed.model
        feed = {port.name: port.given(x, model.device) for port, x in zip(self._inputs, inputs)}
        if not all(packed.is_constant):
            for i in (i for i, is_constant in enumerate(packed.is_constant) if not is_constant):
                is_tensor = i < len(self._weights)
                feed[self._held[i].name] = self._weights[i].given(held[i], model.device) if is_tensor else held[i]
        for size, x in zip(self._program.sizes, operands[count + len(held) :]):
            number = x if size.axis is None else x.shape[size.axis]
            feed[str(size.symbol)] = np.empty((number, 0), np.float32) if size.is_size else number
        results = model.run(feed, wrap=Port.wrapper(model.device))
        for i in self._mutated:
            with torch.no_grad():
                inputs[i].copy_(self._inputs[i].taken(results[self._inputs[i].name + UPDATED]))
        return [port.taken(results[name]) for name, port in self._outputs]

    def _packed(self, held: Sequence[Any]) -> _Packed:
        weights, count = held[: len(self._weights)], len(self._weights)
        key = tuple(map(id, compress(weights, self._is_parameter)))
        with self._lock:
            self._calls += 1
            if packed := self._engines.get(key):
                changed = packed.snapshot.changed(list(compress(weights, packed.is_constant)))
                floats = list(map(repr, compress(held[count:], packed.is_constant[count:])))  # 0.0 is not -0.0
                if not changed and floats == packed.floats:
                    self._last_key = key
                    return packed
                nodes = list(compress(self._held, packed.is_constant))
                moved = {
                    x for x, old, new in zip(nodes[len(nodes) - len(floats) :], packed.floats, floats) if old != new
                }
                self._note({nodes[i] for i in changed} | moved)
            elif self._last_key and self._last_key not in self._engines:  # a parameter was replaced
                parameters = compress(self._held, self._is_parameter)
                self._note({x for x, old, new in zip(parameters, self._last_key, key) if old != new})
            if key not in self._engines:
                for parameter in compress(weights, self._is_parameter):
                    weakref.finalize(parameter, _forget, weakref.ref(self), key).atexit = False
            self._last_key = key
            self._engines[key] = packed = self._pack(held)
            return packed

    def _note(self, changed: set[Node]) -> None:
        is_reload = any(self._program.weights.get(x) for x in changed)
        if not is_reload or self._calls - self._last_change < _MIN_CALLS:
            self._varying |= changed
        self._last_change = self._calls if is_reload else self._last_change

    def _pack(self, held: Sequence[Any]) -> _Packed:
        is_constant, count = [x not in self._varying for x in self._held], len(self._weights)
        snapshot = Snapshot(list(compress(held[:count], is_constant)))
        source = self._program.source(dict(compress(zip(self._held, held), is_constant)), self._options.label)
        floats = list(map(repr, compress(held[count:], is_constant[count:])))
        return _Packed(self._options.compiled(source), is_constant, snapshot, floats)

    def forget(self, key: tuple[int, ...]) -> None:
        self._engines.pop(key, None)

    def _in_pytorch(self, operands: Sequence[Any]) -> list[torch.Tensor]:
        problem = f"{self._options.label} changes an input that shares memory with another"
        if self._options.strict:
            raise UnsupportedError(f"{problem}, so it cannot run in Chervil, as strict asks")
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{problem}, so PyTorch runs such calls", RuntimeWarning, stacklevel=2)
        return self._program.interpreted(operands)


def _forget(segment: weakref.ref[Segment], key: tuple[int, ...]) -> None:
    if found := segment():
        found.forget(key)
