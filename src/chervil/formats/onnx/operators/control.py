"""If, Loop and Scan."""

from collections.abc import Sequence
from dataclasses import replace

from chervil.errors import ModelError
from chervil.formats.building import flow
from chervil.formats.building.branches import if_else
from chervil.formats.building.common import axis_of, expect_rank, flipped
from chervil.formats.building.dispatch import ranked
from chervil.formats.building.region import Region
from chervil.formats.building.unranked import elements_of
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build
from chervil.ir.build import both
from chervil.ir.dtypes import BOOL, INT64, DType
from chervil.ir.graph import Value
from chervil.ir.ops import expect


def _scalar(x: Value, dtype: DType) -> Value:
    x = elements_of(x)
    expect(x.dtype == dtype, f"expected one {dtype.name}, not {x.type}")
    return build.reshape(x, ())


@operator("If")
def if_(call: OnnxCall, condition: Value) -> list[Value]:
    region, condition = call.region, _scalar(condition, BOOL)
    graphs = call["then_branch"], call["else_branch"]
    if any(len(graph.outputs) != len(call.outputs) for graph in graphs):
        raise ModelError(f"each branch must have {len(call.outputs)} outputs")
    return if_else(region, condition, lambda outcome, inner: call.inline(graphs[not outcome], inner, []))


@operator("Loop", note="The body's condition always counts, as in ONNX Runtime.")
def loop(call: OnnxCall, limit: Value | None = None, condition: Value | None = None, *initial: Value) -> list[Value]:
    graph = call["body"]
    if len(graph.outputs) < 1 + len(initial):
        raise ModelError(f"the body must have at least {1 + len(initial)} outputs")
    trips = limit and _scalar(limit, INT64)

    def body(inner: Region, carried: list[Value]) -> list[Value]:
        going, *results = call.inline(graph, inner, [carried[0], build.constant(True), *carried[1:]])
        going, following = _scalar(going, BOOL), build.add(carried[0], 1)
        return [both(going, build.less(following, inner.capture(trips))) if trips else going, following, *results]

    going = _scalar(condition, BOOL) if condition else build.constant(True)
    going = both(going, build.less(0, trips)) if trips else going
    return flow.loop(call.region, going, [build.constant(0, INT64), *map(call.region.stored, initial)], body)[1:]


@operator("Scan")
def scan(call: OnnxCall, *operands: Value) -> list[Value]:
    return _batched_scan(call, *operands) if call.version < 9 else _scan(call, operands)


def _batched_scan(call: OnnxCall, lengths: Value | None, *operands: Value) -> list[Value]:
    """Opset 8 scans each item of a batch, up to a length of its own. Zeros fill the rest of the stacks."""
    states = len(operands) - call.positive("num_scan_inputs")
    expect_rank(operands[-1], 2)
    batch, max_length = operands[-1].shape[:2]
    for i, x in enumerate(operands):
        expected = (batch,) if i < states else (batch, max_length)
        call.region.conform(x, expected + x.shape[len(expected) :], "a batched input")
    lengths = lengths and call.region.conform(lengths, [batch], "sequence_lens")
    attributes = {name.replace("directions", "scan_input_directions"): x for name, x in call.attributes.items()}

    def item(inner: Region, carried: list[Value]) -> list[Value]:
        own = [build.gather(inner.capture(x), carried) for x in operands]
        length = inner.size(build.gather(inner.capture(lengths), carried), "a length") if lengths else max_length
        own[states:] = [build.slice_axis(x, 0, 0, length) for x in own[states:]]
        results = _scan(replace(call, region=inner, attributes=attributes), own)
        filled = [build.pad(x, [(0, max_length - length), *[(0, 0)] * (x.rank - 1)]) for x in results[states:]]
        return results[:states] + filled

    return flow.scan(call.region, batch, [], item)


def _scan(call: OnnxCall, operands: Sequence[Value]) -> list[Value]:
    graph, states = call["body"], len(operands) - call.positive("num_scan_inputs")
    if not 0 <= states <= len(graph.outputs):
        raise ModelError(f"num_scan_inputs does not fit {len(operands)} inputs and {len(graph.outputs)} outputs")

    def layout(side: str, values: Sequence[Value]) -> list[tuple[Value, int, int]]:
        axes, directions = (call.get(f"scan_{side}_{name}", [0] * len(values)) for name in ("axes", "directions"))
        return [(x, axis_of(axis, x.rank), back) for x, axis, back in zip(values, axes, directions, strict=True)]

    sequences = [
        build.move_axis(flipped(x, i) if back else x, i, 0) for x, i, back in layout("input", operands[states:])
    ]
    length = sequences[0].shape[0]
    for sequence in sequences:
        call.region.require(sequence.shape[0], "equals", length, "the lengths of scanned inputs")

    def body(inner: Region, carried: list[Value]) -> list[Value]:
        return call.inline(graph, inner, carried[1:] + [build.gather(inner.capture(x), carried[:1]) for x in sequences])

    results = flow.scan(call.region, length, operands[:states], body)
    stacks = results[states:]
    if any(any(call.get(f"scan_output_{name}", ())) for name in ("axes", "directions")):
        stacks = [ranked(call.region, x) for x in stacks]
        stacks = [build.move_axis(flipped(x, 0) if back else x, 0, i) for x, i, back in layout("output", stacks)]
    return results[:states] + stacks
