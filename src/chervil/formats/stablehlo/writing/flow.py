"""Branches and loops in StableHLO."""

from collections.abc import Sequence
from functools import partial

from chervil.formats.building.common import full
from chervil.formats.writing.loops import is_counted
from chervil.formats.writing.translation import Body, Native, Scope, native
from chervil.ir import build, control
from chervil.ir.dtypes import BOOL, INT64
from chervil.ir.graph import Graph, Node, TensorType, Value


def branch(scope: Scope, node: Node, op: control.If) -> Sequence[Value]:
    condition, *captured = node.inputs
    scope.write_all(captured)

    def fill(graph: Graph, inner: Scope) -> list[Value]:
        return list(map(_as_declared, inner.inline(graph, captured), op.results))

    bodies = {name: Body((), partial(fill, graph)) for name, graph in zip(("true", "false"), op.regions)}
    results = Node(Native("if", op.results, {}, bodies), [condition]).outputs
    scope.bind(results, op.free)
    return results


def loop(scope: Scope, node: Node, op: control.Loop) -> Sequence[Value]:
    """It carries (condition, iteration, *carried, *stacks). Where the count is known, the stacks have their whole
    size from the start. Otherwise they grow, which only a consumer with dynamic shapes can do.
    """
    going, initial, captured = node.inputs[0], node.inputs[1 : 1 + op.carried], node.inputs[1 + op.carried :]
    scope.write_all(captured)
    types, has_count = (TensorType(BOOL, ()), TensorType(INT64, ()), *node.types), is_counted(node)
    empty = [full((op.trips if has_count else 0, *x.shape[1:]), 0, x.dtype) for x in node.types[op.carried :]]
    tested, state = ([build.parameter("", x.dtype, x.shape) for x in types] for _ in range(2))
    iteration, carried, stacks = state[1], state[2 : 2 + op.carried], state[2 + op.carried :]

    def test(inner: Scope) -> list[Value]:
        return [build.less(tested[1], op.trips) if has_count else tested[0]]

    def fill(inner: Scope) -> list[Value]:
        inner.bind(carried, op.free)
        again, *results = inner.inline(op.body, [*carried, *captured])
        rows = [build.reshape(x, (1, *x.shape)) for x in results[op.carried :]]
        grown = map(partial(_stored, iteration) if has_count else _appended, stacks, rows)
        return list(map(_as_declared, [again, build.add(iteration, 1), *results[: op.carried], *grown], types))

    start = map(_as_declared, [going, build.constant(0, INT64), *initial, *empty], types)
    whole = Native("while", types, {}, {"": Body(tested, test), "do": Body(state, fill)})
    _, trips, *results = Node(whole, start).outputs
    scope.bind(results, op.free)
    if not has_count:
        scope.assign(op.trips, trips)
    return results


def _stored(position: Value, stack: Value, row: Value) -> Value:
    if stack.shape[0] == 0:
        return stack
    zeros = [build.constant(0, INT64)] * (row.rank - 1)
    return native("dynamic_update_slice", stack.type, stack, row, position, *zeros)


def _appended(stack: Value, row: Value) -> Value:
    return native("concatenate", stack.type, stack, row, dimension="0 : i64")


def _as_declared(x: Value, declared: TensorType) -> Value:
    """MLIR wants the very same type where control flow joins, so a size that is known here is forgotten."""
    if all(isinstance(own, int) == isinstance(size, int) for own, size in zip(x.shape, declared.shape)):
        return x
    return native("dynamic_reshape", declared, x, build.sizes(x.shape))
