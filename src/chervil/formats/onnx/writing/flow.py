"""If and Loop."""

from collections.abc import Sequence
from functools import partial

from chervil.formats.onnx.writing.movement import reshape_literally
from chervil.formats.writing.loops import is_counted
from chervil.formats.writing.translation import Body, Native, Scope
from chervil.ir import build, control
from chervil.ir.dtypes import BOOL, INT64
from chervil.ir.graph import Graph, Node, Value

_ENDLESS = 2**63 - 1


def branch(scope: Scope, node: Node, op: control.If) -> Sequence[Value]:
    condition, *captured = node.inputs
    if not op.results:  # ONNX has no such branch, and nothing could read it
        return ()
    scope.write_all(captured)

    def fill(graph: Graph, inner: Scope) -> Sequence[Value]:
        return inner.inline(graph, captured)

    bodies = {f"{name}_branch": Body((), partial(fill, graph)) for name, graph in zip(("then", "else"), op.regions)}
    results = Node(Native("If", op.results, {}, bodies), [condition]).outputs
    scope.bind(results, op.free)
    return results


def loop(scope: Scope, node: Node, op: control.Loop) -> Sequence[Value]:
    """It also carries the number of iterations so far, which a Loop does not give back."""
    going, initial, captured = node.inputs[0], node.inputs[1 : 1 + op.carried], node.inputs[1 + op.carried :]
    scope.write_all(captured)
    has_count = is_counted(node)
    number, holds, iteration = (build.parameter("", dtype, ()) for dtype in (INT64, BOOL, INT64))
    carried = [build.parameter("", x.dtype, x.shape) for x in node.types[: op.carried]]

    def fill(inner: Scope) -> list[Value]:
        inner.bind(carried, op.free)
        again, *results = inner.inline(op.body, [*carried, *captured])
        return [holds if has_count else again, build.add(iteration, 1), *results]

    whole = Native(
        "Loop", (iteration.type, *node.types), {}, {"body": Body([number, holds, iteration, *carried], fill)}
    )
    limits = (build.sizes([op.trips], ()), build.constant(True)) if has_count else (build.constant(_ENDLESS), going)
    trips, *results = Node(whole, [*limits, build.constant(0, INT64), *initial]).outputs
    scope.bind(results, op.free)
    if not has_count:
        scope.assign(op.trips, trips)
    # After zero iterations, a runtime does not know the other sizes of a stack.
    return [*results[: op.carried], *(reshape_literally(x, x.shape) for x in results[op.carried :])]
