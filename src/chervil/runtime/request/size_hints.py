"""What a graph tells about the sizes of inputs that a request leaves out, such as a state's first values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from chervil.ir import dims
from chervil.ir.dims import Dim, Symbol
from chervil.ir.graph import Graph


class SizeHints(NamedTuple):
    zeros: Sequence[Dim] = ()  # expressions that every run needs to be 0
    appended: Sequence[Symbol] = ()  # the lengths of what the graph appends to, in any branch

    def solved(self, known: Mapping[Symbol, int]) -> dict[Symbol, int]:
        """These sizes, and each that is then the only unknown of a linear equation."""
        sizes = dict(known)
        while found := dict(filter(None, (_root(dims.substitute(x, sizes)) for x in self.zeros))):
            sizes |= found
        return sizes


def size_hints(graph: Graph) -> SizeHints:
    from chervil.ir import ops

    def of_inputs(sizes: Iterable[Dim]) -> list[Dim]:
        return [x for x in dict.fromkeys(sizes) if not isinstance(x, int) and x.symbols <= given]

    given = dims.symbols_of(*(size for x in graph.inputs for size in x.shape))
    checks = dict.fromkeys(x for node in graph.nodes for x in node.checks if x.relation == "equals")
    zeros = of_inputs(x.left - x.right for x in checks if not (x.assumed or x.site or x.error))
    lengths = of_inputs(x.inputs[0].shape[x.op.axis] for x in graph.all_nodes() if isinstance(x.op, ops.Concat))
    return SizeHints(zeros, [x for x in lengths if isinstance(x, Symbol)])


def _root(zero: Dim) -> tuple[Symbol, int] | None:
    if len(unknowns := dims.symbols_of(zero)) != 1:
        return None
    (symbol,) = unknowns
    slope, offset = dims.stride_of(zero, symbol), dims.substitute(zero, {symbol: 0})
    if not (slope and isinstance(slope, int) and isinstance(offset, int)) or offset % slope or offset * slope > 0:
        return None
    return symbol, -offset // slope
