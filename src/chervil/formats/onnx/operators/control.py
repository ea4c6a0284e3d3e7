"""If, Loop and Scan."""

from collections.abc import Sequence

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.onnx import flow
from chervil.formats.onnx.operators.common import axis_of, both, flipped
from chervil.formats.onnx.region import Region
from chervil.formats.onnx.registry import Call, operator
from chervil.ir import build
from chervil.ir.dtypes import BOOL, INT64, DType
from chervil.ir.graph import TypeMismatch, Value
from chervil.ir.ops import expect


def _scalar(x: Value, dtype: DType) -> Value:
    expect(x.dtype == dtype, f"expected one {dtype.name}, not {x.type}")
    return build.reshape(x, ())


@operator("If", note="Where the branches differ in rank, the condition must follow from sizes or small inputs.")
def if_(call: Call, condition: Value) -> list[Value]:
    region, condition = call.region, _scalar(condition, BOOL)
    graphs = call["then_branch"], call["else_branch"]
    if any(len(graph.outputs) != len(call.outputs) for graph in graphs):
        raise ModelError(f"each branch must have {len(call.outputs)} outputs")
    known = region.folder.symbolic(condition)
    if known is not None and isinstance(known.item(), int):
        return call.inline(graphs[not known.item()], region, [])
    try:
        arms = [(inner, call.inline(graph, inner, [])) for graph in graphs for inner in [Region(region)]]
    except TypeMismatch as error:
        # The branch that does not fit these sizes may be the one that is not taken.
        try:
            region.demand([condition], "the condition")
        except UnsupportedError:
            raise error from None
    for a, b in zip(arms[0][1], arms[1][1]):
        expect(a.dtype == b.dtype, f"the branches give {a.type} and {b.type}")
        if a.rank != b.rank:
            region.demand([condition], "the condition of branches that differ in rank")
    return flow.branch(region, condition, arms)


@operator("Loop", note="Carried values keep their rank. The body's condition always counts, as in ONNX Runtime.")
def loop(call: Call, limit: Value | None = None, condition: Value | None = None, *initial: Value) -> list[Value]:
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


@operator("Scan", note="From opset 9.")
def scan(call: Call, *operands: Value) -> list[Value]:
    if call.version < 9:
        raise UnsupportedError("Scan of opset 8 is not supported; convert the model to a later opset")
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
    stacks = [build.move_axis(flipped(x, 0) if back else x, 0, i) for x, i, back in layout("output", results[states:])]
    return results[:states] + stacks
