"""precision="q7.8": what calibration watches, and the names by which lowering finds it again.

Both see the graph after the rules. Values that share a name share a magnitude, which is then only larger.
"""

import hashlib
from collections.abc import Callable, Iterator

from chervil.ir import build, ops
from chervil.ir.dtypes import FLOAT32
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.rewrite import with_inputs


def name_of(x: Value) -> str:
    """The name of a value's maximum magnitude. A change of layout keeps it."""
    while isinstance(x.op, ops.Transpose | ops.Reshape):
        x = x.node.inputs[0]
    identity = x.op.name if isinstance(x.op, ops.Input) else (x.node.origin, x.op.label)
    return hashlib.blake2s(ascii(identity).encode(), digest_size=12).hexdigest()


def name_of_norm(layer: Value) -> str:
    """The name of the maximum norm, along the channels, of the input of a convolution or a matmul."""
    return f"norm-{name_of(layer)}"


def watcher(graph: Graph) -> Callable[[Node, tuple[Value, ...]], Iterator[tuple[str, Value, int]]]:
    def watched(node: Node, inputs: tuple[Value, ...]) -> Iterator[tuple[str, Value, int]]:
        values = dict(zip(node.inputs, inputs))
        if not node.op.is_effect and node.output in graph.outputs:
            values[node.output] = with_inputs(node, inputs).output
        for old, new in values.items():
            if old.dtype == FLOAT32 and not isinstance(old.op, ops.Constant) and old not in seen:
                seen.add(old)
                yield name_of(old), _column(new), 1
        if isinstance(node.op, ops.Conv | ops.MatMul) and (x := inputs[0]).dtype == FLOAT32:
            axis = 1 if isinstance(node.op, ops.Conv) and not node.op.channels_last else x.rank - 1
            yield name_of_norm(node.output), _column(build.sqrt(build.reduce("add", build.mul(x, x), [axis]))), 1

    seen: set[Value] = set()
    return watched


def _column(x: Value) -> Value:
    """A mask's infinities never reach a driver."""
    flat = build.reshape(x, (x.type.size, 1))
    return build.where(build.less(build.absolute(flat), 2.0**64), flat, 0)
