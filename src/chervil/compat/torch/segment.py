"""Runs a segment on PyTorch's tensors."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from chervil.compat.torch.engines import Engines
from chervil.compat.torch.program import SegmentProgram
from chervil.compat.torch.settings import BackendOptions
from chervil.compat.torch.tensors import Port, device_wrapper, overlaps
from chervil.errors import UnsupportedError
from chervil.formats.torch.model import UPDATED


class Segment:
    def __init__(self, program: SegmentProgram, options: BackendOptions) -> None:
        self._program, self._options, self._engines = program, options, Engines(program, options)
        self._inputs = [Port(x) for x in program.inputs]
        self._weights = [Port(x) for x in program.weights]
        self._names = [x.name for x in (*program.weights, *program.floats)]
        self._outputs = [(f"output_{i}", Port(x)) for i, x in enumerate(program.outputs)]
        self._mutated = [i for i, x in enumerate(program.inputs) if x.name in program.mutated]
        self._uses_cuda = any(x.meta["val"].is_cuda for x in (*program.inputs, *program.outputs))
        self._has_warned = False

    def run(self, *operands: Any) -> list[torch.Tensor]:
        count = len(self._inputs)
        inputs, held = operands[:count], operands[count : count + len(self._names)]
        if self._mutated and overlaps(operands[: count + len(self._weights)], self._mutated):
            return self._in_pytorch(operands)
        model, varying = self._engines.find(held)
        feed = {port.name: port.to_engine(x, model.device) for port, x in zip(self._inputs, inputs)}
        for i in varying:
            feed[self._names[i]] = (
                self._weights[i].to_engine(held[i], model.device) if i < len(self._weights) else held[i]
            )
        for size, x in zip(self._program.sizes, operands[count + len(held) :]):
            number = int(x) if size.axis is None else x.shape[size.axis]
            feed[str(size.symbol)] = np.empty((number, 0), np.float32) if size.is_size else number
        results = model.run(feed, wrap=device_wrapper(model.device) if self._uses_cuda else None)
        for i in self._mutated:
            with torch.no_grad():
                inputs[i].copy_(self._inputs[i].to_torch(results[self._inputs[i].name + UPDATED]))
        return [port.to_torch(results[name]) for name, port in self._outputs]

    def _in_pytorch(self, operands: Sequence[Any]) -> list[torch.Tensor]:
        problem = f"{self._options.label} changes an input that shares memory with another"
        if self._options.strict:
            raise UnsupportedError(f"{problem}, so it cannot run in Chervil, as strict asks")
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{problem}, so PyTorch runs such calls", RuntimeWarning, stacklevel=2)
        return self._program.interpreted(operands)
