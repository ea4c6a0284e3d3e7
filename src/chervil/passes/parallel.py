"""Matrix products that share their left operand, as queries, keys and values do, become one.

Products merge when their weights and epilogues have the same form: they differ only in constants, whose columns are
then laid side by side.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import is_code
from chervil.ir.graph import Graph, Node, Value, originating
from chervil.ir.rewrite import rebuild
from chervil.passes.engine import Origin, joined_origin

_DEEPEST_OPERAND = 5
_MAX_EPILOGUE_LENGTH = 12


class _Branch(NamedTuple):
    steps: Sequence[Node]  # the product, and its epilogue up to a last bias
    bias: Value | None
    last: Node
    form: Hashable

    @property
    def width(self) -> Dim:
        return self.last.output.shape[-1]


def merge_parallel_matmuls(graph: Graph, fired: Callable[[Origin], None]) -> Graph:
    """Products of one operand with constant matrices are slices of one product, with one epilogue."""
    groups: dict[Hashable, list[_Branch]] = {}
    outputs = set(graph.outputs)
    for node in graph.nodes:
        if isinstance(node.op, ops.MatMul) and (branch := _branch(graph, outputs, node)):
            groups.setdefault(branch.form, []).append(branch)
    group_of = {branch.last: group for group in groups.values() if len(group) > 1 for branch in group}
    renamed: dict[Value, Value] = {}
    slices: dict[Node, Value] = {}

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        renamed.update(zip(node.inputs, inputs))
        if node in group_of and node not in slices:
            group = group_of[node]
            origin = joined_origin(part for branch in group for part in (*branch.steps, branch.last))
            with originating(*origin):
                slices.update(_merged(group, renamed))
            fired(origin)
        return slices.get(node)

    return rebuild(graph, visit) if group_of else graph


def _branch(graph: Graph, outputs: set[Value], product: Node) -> _Branch | None:
    (x, weights), shape = product.inputs, product.output.shape
    if weights.rank != 2 or not isinstance(shape[-1], int) or (form := _form(weights, shape[-1])) is None:
        return None
    steps = [product]
    forms: list[Hashable] = [(x, weights.shape[0], form)]
    while (value := steps[-1].output) not in outputs and not is_code(value.dtype) and len(steps) < _MAX_EPILOGUE_LENGTH:
        step, *others = graph.users[value]
        if others or not isinstance(step.op, ops.Elementwise | ops.Cast) or step.output.shape != shape:
            break
        operands = tuple("running" if y == value else _form(y, shape[-1]) for y in step.inputs)
        if None in operands:
            break
        steps.append(step)
        forms.append((step.op, operands))
    last, bias = steps[-1], None
    # An activation is cheaper in its own product's epilogue than after a slice of a larger one.
    if any(isinstance(reader.op, ops.Elementwise) for reader in graph.users[last.output]):
        return None
    for y in last.inputs if last.op == ops.Elementwise("add") else ():
        if isinstance(y.op, ops.Constant) and not _rows(y):
            bias, steps, forms = y, steps[:-1], forms[:-1]
    return _Branch(steps, bias, last, tuple(forms))


def _rows(value: Value) -> dims.Shape:
    ones = len(list(takewhile(lambda size: size == 1, value.shape[:-1])))
    return value.shape[ones:-1]


def _form(value: Value, width: Dim, depth: int = _DEEPEST_OPERAND) -> Hashable | None:
    """How a value's columns are made of constants, and of values that all columns share. Those stand for themselves."""
    has_columns = value.shape[-1:] == (width,)
    if isinstance(value.op, ops.Constant):
        return (value.dtype, _rows(value)) if has_columns or not _rows(value) else None
    if not has_columns:
        return value
    keeps_columns = isinstance(value.op, ops.Reshape) and value.node.inputs[0].shape[-1:] == (width,)
    if not depth or not (keeps_columns or isinstance(value.op, ops.Elementwise | ops.Cast)):
        return None
    operands = tuple(_form(y, width, depth - 1) for y in value.node.inputs)
    return None if None in operands else (value.op.label, value.dtype, value.shape[:-1], operands)


def _merged(group: Sequence[_Branch], renamed: Mapping[Value, Value]) -> dict[Node, Value]:
    widths = [branch.width for branch in group]
    joined = partial(_joined, widths, renamed)
    products = [branch.steps[0] for branch in group]
    whole = build.matmul(renamed[products[0].inputs[0]], joined([product.inputs[1] for product in products]))
    for position, step in enumerate(group[0].steps[1:], 1):
        running = group[0].steps[position - 1].output
        columns = zip(*(branch.steps[position].inputs for branch in group))
        whole = build.apply(step.op, *build.line_up(*(whole if y[0] == running else joined(y) for y in columns)))
    if any(branch.bias for branch in group):
        nothing = build.constant(np.array(-0.0).astype(whole.dtype))  # adding it keeps even the sign of a zero
        whole = build.add(whole, joined([branch.bias or nothing for branch in group]))
    slices = {}
    for position, branch in enumerate(group):
        with originating(*branch.last.origin):
            slices[branch.last] = build.slice_axis(whole, whole.rank - 1, dims.total(widths[:position]), branch.width)
    return slices


def _joined(widths: Sequence[Dim], renamed: Mapping[Value, Value], values: Sequence[Value]) -> Value:
    """Values of one form, side by side."""
    first = values[0]
    if isinstance(first.op, ops.Constant):
        if len(set(values)) == 1 and not first.rank:
            return first
        rank = max(1, *(y.rank for y in values))
        parts = [build.with_rank(y, rank) for y in values]
        return build.concat([build.broadcast(y, (*y.shape[:-1], n)) for y, n in zip(parts, widths)], rank - 1)
    if first.shape[-1:] != (widths[0],):
        return renamed[first]
    operands = [_joined(widths, renamed, column) for column in zip(*(y.node.inputs for y in values))]
    if isinstance(first.op, ops.Reshape):
        return build.reshape(operands[0], (*first.shape[:-1], dims.total(widths)))
    return build.apply(first.op, *build.line_up(*operands))
