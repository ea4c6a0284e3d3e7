"""One OpenVX graph as data. The driver's process builds it, and the C export prints it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from chervil.ir.dtypes import Array

Origin = Sequence[str]

ONE = 256  # the raw Q7.8 value of 1
MAX_RAW = 2**15 - 1


class VxTensor(NamedTuple):
    dims: Sequence[int]  # the fastest first
    offset: int | None = None  # of a constant, into the weights
    is_virtual: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.dims)


class VxCall(NamedTuple):
    """A function that makes a node, and its arguments after the graph.

    One is a number, None, a constant's name, "policy" for the overflow policy, {"tensor": position},
    {"scalar": number}, or {"convolution": fields}, which stands for the structure and its size.
    """

    function: str
    arguments: Sequence[Any]


class VxPort(NamedTuple):
    """An input or an output. Its tensor holds each value times `scale`; a bool is 0 or 1."""

    tensor: int
    shape: Sequence[int]
    dtype: str
    scale: float
    origin: Origin


class OverflowLimit(NamedTuple):
    """A tensor has overflowed, or will make its reader do so, once a raw value reaches the threshold."""

    tensor: int
    threshold: int
    origin: Origin


class LayerSum(NamedTuple):
    """A layer in Q7.8. A driver may saturate a partial sum, which the result need not show.

    With its input seen as [any, channels, pixels], none exceeds `gain` times the largest norm of a pixel, plus `bias`.
    """

    input: int
    output: int
    channels: int
    pixels: int
    gain: float
    bias: float
    origin: Origin


class Network(NamedTuple):
    """Either nodes, or the files of an NNEF model whose parameters are the tensors."""

    tensors: Sequence[VxTensor]
    inputs: Sequence[VxPort]
    outputs: Sequence[VxPort]
    origin: Origin
    rules: Sequence[str]  # one for each operator that it stands for
    calls: Sequence[VxCall] = ()
    files: Sequence[tuple[str, int, int]] = ()  # each one's name, and its start and end in the weights
    is_fixed: bool = False
    limits: Sequence[OverflowLimit] = ()
    sums: Sequence[LayerSum] = ()

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Network:
        kinds = {
            "tensors": VxTensor,
            "inputs": VxPort,
            "outputs": VxPort,
            "calls": VxCall,
            "limits": OverflowLimit,
            "sums": LayerSum,
        }
        fields = fields | {name: [kind(*x) for x in fields[name]] for name, kind in kinds.items()}
        return Network(**fields)


class Piece(NamedTuple):
    """A subgraph that the driver runs in one call."""

    network: Network
    weights: Array  # bytes
