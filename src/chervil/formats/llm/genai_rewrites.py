"""What an exported decoder's graph needs beyond new inputs. Its outputs are the logits, and then the KV caches."""

from dataclasses import replace

from chervil.errors import UnsupportedError
from chervil.formats.llm import ports
from chervil.ir import build, ops
from chervil.ir.composites import AlongAxis
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.rewrite import rebuild


def append_as_stored(graph: Graph) -> Graph:
    """Where a cache is widened and then extended, the new tokens are rounded and appended to the cache itself."""
    narrowed = {}
    for number, y in enumerate(graph.outputs[1:]):
        past = y.node.inputs[0] if y.op == ops.Concat(ports.CACHE_AXIS) else y
        stored = past.node.inputs[0] if isinstance(past.op, ops.Cast) else past
        if y is past or not (isinstance(stored.op, ops.Input) and stored.op.name == ports.past(number)):
            raise UnsupportedError(f"layer {number // 2} does not extend its KV cache by appending to its own past")
        if stored is not past:
            narrowed[y.node] = stored

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if (stored := narrowed.get(node)) is None:
            return None
        parts = [stored, *(build.cast(x, stored.dtype) for x in inputs[1:])]
        return build.cast(build.concat(parts, ports.CACHE_AXIS), node.output.dtype)

    result = rebuild(graph, visit) if narrowed else graph
    outputs = (new.node.inputs[0] if old.node in narrowed else new for old, new in zip(graph.outputs, result.outputs))
    return replace(result, outputs=tuple(outputs))


def last_rows(graph: Graph, rows: Dim) -> Graph:
    """The logits [1, tokens, vocabulary] become float32 [rows, vocabulary]. No other row's are computed."""
    logits, *presents = graph.outputs
    tokens, shortened = logits.shape[1], set[Node]()
    for node in reversed(graph.nodes):
        if _is_by_row(node, tokens) and node.output not in presents and shortened.issuperset(graph.users[node.output]):
            shortened.add(node)

    def last(x: Value) -> Value:
        is_long = x.rank == 3 and x.shape[1] == tokens
        return short.get(x) or (build.slice_axis(x, 1, tokens - rows, rows) if is_long else x)

    short: dict[Value, Value] = {}
    for node in filter(shortened.__contains__, graph.nodes):
        op = replace(node.op, shape=(1, rows, node.op.shape[2])) if isinstance(node.op, ops.Slice) else node.op
        short[node.output] = Node(op, map(last, node.inputs), node.origin).output
    result = build.reshape(build.cast(last(logits), FLOAT32), (rows, logits.shape[2]))
    return replace(graph, outputs=(result, *presents))


def _is_by_row(node: Node, tokens: Dim) -> bool:
    """Whether each token's result depends only on that token's operands."""
    if node.op.is_effect or node.output.rank != 3 or node.output.shape[:2] != (1, tokens):
        return False
    match node.op:
        case ops.MatMul():
            return node.inputs[1].rank == 2
        case ops.Slice(starts, steps):
            return starts[1] == 0 and steps[1] == 1 and node.inputs[0].shape[:2] == (1, tokens)
        case AlongAxis(2) | ops.Reduce(_, (2,)) | ops.Elementwise() | ops.Cast():
            return True
    return False
