"""Matmuls that share their left operand, as queries, keys and values do, become one.

They merge when their weights and epilogues differ only in constants, which are then concatenated along N.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from chervil.ir import build, dims, ops
from chervil.ir.composites import Dequantize
from chervil.ir.dims import Dim
from chervil.ir.dtypes import is_code
from chervil.ir.graph import Graph, Node, Value, originating
from chervil.ir.rewrite import rebuild
from chervil.passes.engine import Origin, joined_origin

_MAX_OPERAND_DEPTH = 5
_MAX_EPILOGUE_LENGTH = 12


class _MatmulChain(NamedTuple):
    steps: Sequence[Node]  # the matmul, and its epilogue up to a last bias
    bias: Value | None
    last: Node
    key: Hashable

    @property
    def width(self) -> Dim:
        return self.last.output.shape[-1]


def merge_parallel_matmuls(graph: Graph, fired: Callable[[Origin], None]) -> Graph:
    """Matmuls of one operand with constant matrices are slices of one matmul, with one epilogue."""
    groups: dict[Hashable, list[_MatmulChain]] = {}
    outputs = set(graph.outputs)
    for node in graph.nodes:
        if isinstance(node.op, ops.MatMul) and (chain := _chain(graph, outputs, node)):
            groups.setdefault(chain.key, []).append(chain)
    group_of = {chain.last: group for group in groups.values() if len(group) > 1 for chain in group}
    renamed: dict[Value, Value] = {}
    slices: dict[Node, Value] = {}

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        renamed.update(zip(node.inputs, inputs))
        if node in group_of and node not in slices:
            group = group_of[node]
            origin = joined_origin(part for chain in group for part in (*chain.steps, chain.last))
            with originating(*origin):
                slices.update(_merged(group, renamed))
            fired(origin)
        return slices.get(node)

    return rebuild(graph, visit) if group_of else graph


def _chain(graph: Graph, outputs: set[Value], matmul: Node) -> _MatmulChain | None:
    (x, weights), shape = matmul.inputs, matmul.output.shape
    if weights.rank != 2 or not isinstance(shape[-1], int) or (key := _key(weights, shape[-1])) is None:
        return None
    steps = [matmul]
    keys: list[Hashable] = [(x, weights.shape[0], key)]
    while (value := steps[-1].output) not in outputs and not is_code(value.dtype) and len(steps) < _MAX_EPILOGUE_LENGTH:
        step, *others = graph.users[value]
        if others or not isinstance(step.op, ops.Elementwise | ops.Cast) or step.output.shape != shape:
            break
        operands = tuple("running" if y == value else _key(y, shape[-1]) for y in step.inputs)
        if None in operands:
            break
        steps.append(step)
        keys.append((step.op, operands))
    last, bias = steps[-1], None
    # An activation is cheaper in its own matmul's epilogue than after a slice of a larger one.
    if any(isinstance(reader.op, ops.Elementwise) for reader in graph.users[last.output]):
        return None
    for y in last.inputs if last.op == ops.Elementwise("add") else ():
        if isinstance(y.op, ops.Constant) and not _rows(y):
            bias, steps, keys = y, steps[:-1], keys[:-1]
    return _MatmulChain(steps, bias, last, tuple(keys))


def _rows(value: Value) -> dims.Shape:
    ones = len(list(takewhile(lambda size: size == 1, value.shape[:-1])))
    return value.shape[ones:-1]


def _key(value: Value, width: Dim, depth: int = _MAX_OPERAND_DEPTH) -> Hashable | None:
    """How a value's columns are made of constants, and of values that all columns share. Those stand for themselves."""
    has_columns = value.shape[-1:] == (width,)
    if isinstance(value.op, ops.Constant):
        return (value.dtype, _rows(value)) if has_columns or not _rows(value) else None
    if not has_columns:
        return value
    if table := _packed_table(value):
        return table.op, table.shape[1], tuple(y.dtype for y in table.node.inputs)
    keeps_columns = isinstance(value.op, ops.Reshape) and value.node.inputs[0].shape[-1:] == (width,)
    if not depth or not (keeps_columns or isinstance(value.op, ops.Elementwise | ops.Cast)):
        return None
    operands = tuple(_key(y, width, depth - 1) for y in value.node.inputs)
    return None if None in operands else (value.op.label, value.dtype, value.shape[:-1], operands)


def _packed_table(value: Value) -> Value | None:
    """The `Dequantize` of constants whose rows are the value's columns."""
    table = value.node.inputs[0] if value.op == ops.Transpose((1, 0)) else value
    is_packed = table is not value and isinstance(table.op, Dequantize)
    return table if is_packed and all(isinstance(y.op, ops.Constant) for y in table.node.inputs) else None


def _merged(group: Sequence[_MatmulChain], renamed: Mapping[Value, Value]) -> dict[Node, Value]:
    widths = [chain.width for chain in group]
    joined = partial(_joined, widths, renamed)
    matmuls = [chain.steps[0] for chain in group]
    whole = build.matmul(renamed[matmuls[0].inputs[0]], joined([matmul.inputs[1] for matmul in matmuls]))
    for position, step in enumerate(group[0].steps[1:], 1):
        running = group[0].steps[position - 1].output
        columns = zip(*(chain.steps[position].inputs for chain in group))
        whole = build.apply(step.op, *build.line_up(*(whole if y[0] == running else joined(y) for y in columns)))
    if any(chain.bias for chain in group):
        nothing = build.constant(np.array(-0.0).astype(whole.dtype))  # adding it keeps even the sign of a zero
        whole = build.add(whole, joined([chain.bias or nothing for chain in group]))
    slices = {}
    for position, chain in enumerate(group):
        with originating(*chain.last.origin):
            slices[chain.last] = build.slice_axis(whole, whole.rank - 1, dims.total(widths[:position]), chain.width)
    return slices


def _joined(widths: Sequence[Dim], renamed: Mapping[Value, Value], values: Sequence[Value]) -> Value:
    """Values with equal keys, concatenated along N."""
    first = values[0]
    if isinstance(first.op, ops.Constant):
        if len(set(values)) == 1 and not first.rank:
            return first
        rank = max(1, *(y.rank for y in values))
        parts = [build.with_rank(y, rank) for y in values]
        return build.concat([build.broadcast(y, (*y.shape[:-1], n)) for y, n in zip(parts, widths)], rank - 1)
    if first.shape[-1:] != (widths[0],):
        return renamed[first]
    if table := _packed_table(first):
        columns = zip(*(y.node.inputs[0].node.inputs for y in values))
        return build.transpose(build.apply(table.op, *(build.concat(parts, 0) for parts in columns)), (1, 0))
    operands = [_joined(widths, renamed, column) for column in zip(*(y.node.inputs for y in values))]
    if isinstance(first.op, ops.Reshape):
        return build.reshape(operands[0], (*first.shape[:-1], dims.total(widths)))
    return build.apply(first.op, *build.line_up(*operands))
