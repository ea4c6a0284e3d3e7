"""Finds indices out of range. XLA would clamp them, or drop their updates, and say nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from chervil.errors import InputError
from chervil.formats.writing.functions import array_of
from chervil.frozen import frozen
from chervil.ir import build, control, dims, ops
from chervil.ir.dtypes import INT64, Array
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.rewrite import rebuild

_LOWEST = np.iinfo(INT64).min


@frozen
class Site:
    origin: tuple[str, ...]
    size: int


def watching_indices(graph: Graph) -> tuple[Graph, list[Site]]:
    """For fixed sizes. If there are sites, one more output has a row for each: 1 if it met a bad index, and which."""
    graph, rows = _watched(graph)
    table = (build.concat([row for _, row in rows], 0),) if rows else ()
    return replace(graph, outputs=graph.outputs + table), [site for site, _ in rows]


def expect_no_fault(sites: Sequence[Site], table: Array) -> None:
    for site, (has_fault, index) in zip(sites, table.tolist()):
        if has_fault > 0:
            raise InputError(ops.index_fault(site.origin, index, site.size))


def _watched(graph: Graph) -> tuple[Graph, list[tuple[Site, Value]]]:
    rows: list[tuple[Site, Value]] = []

    def visit(node: Node, inputs: tuple[Value, ...]) -> Node | None:
        if not node.op.regions:
            rows.extend(_rows(node, inputs))
            return None
        watched = list(map(_watched, node.op.regions))
        sites = [site for _, found in watched for site, _ in found]
        regions = []
        for region, own in watched:
            every = (
                row if found is own else build.constant([[0, _LOWEST]]) for _, found in watched for _, row in found
            )
            regions.append(replace(region, outputs=(*region.outputs, *every)))
        op = node.op.with_regions(regions)
        if isinstance(op, control.If):
            op = replace(op, results=op.results + control.types_of(regions[0].outputs[len(op.results) :]))
        new = Node(op, inputs)
        for site, row in zip(sites, new.outputs[len(node.types) :]):  # a loop has stacked it
            rows.append((site, build.reshape(build.reduce("max", row, range(row.rank - 1)), (1, 2))))
        return new

    return rebuild(graph, visit), rows


def _rows(node: Node, inputs: tuple[Value, ...]) -> Iterator[tuple[Site, Value]]:
    if isinstance(node.op, ops.Gather):
        moved, pairs = node.output, zip(inputs[1:], inputs[0].shape[node.op.axis :])
    elif isinstance(node.op, ops.Scatter):
        moved, pairs = inputs[1], zip(inputs[2:], inputs[0].shape)
    else:
        return
    for index, length in pairs if 0 not in moved.shape else ():
        size, known = dims.evaluate(length, {}), array_of(index)
        if known is None or int(known.min()) < -size or int(known.max()) >= size:
            flat = build.reshape(build.cast(index, INT64), (1, index.type.size))
            is_bad = build.elementwise("or", build.less(flat, -size), build.less(size - 1, flat))
            columns = build.cast(is_bad, INT64), build.where(is_bad, flat, _LOWEST)
            yield Site(node.origin, size), build.concat([build.reduce("max", x, [1]) for x in columns], 1)
