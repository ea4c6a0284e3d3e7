"""Sequences and optionals. A sequence whose members are known stays a list of values, and costs nothing in a run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import flow
from chervil.formats.building.common import axis_of, reshape_axis
from chervil.formats.building.contents import Contents
from chervil.formats.building.dispatch import dispatch
from chervil.formats.building.region import HOLDER, Region
from chervil.formats.onnx.parse import supported_type
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import BOOL, INT64, DType
from chervil.ir.graph import Value
from chervil.ir.ops import expect
from chervil.ir.partial import SMALL

_NOTE = "On the host, unless the members are known before a run."
_RANK_NOTE = f"{_NOTE} The members of an input must have the rank that it declares, if any."


def _contents(region: Region, sequence: Value) -> Contents:
    found = region.sources.contents.get(sequence)
    expect(found and found.is_sequence, f"expected a sequence, not {sequence.type}")
    return region.sources.contents[sequence]


def _member_type(region: Region, holder: Value, position: Value | None = None) -> tuple[DType, list[Dim | None]]:
    """Of the first member, unless a position is given."""
    contents = region.sources.contents[holder]
    if contents.shape is not None:
        return contents.dtype, list(contents.shape)
    if region.sources.observed is None:
        raise UnsupportedError("the rank of the tensors inside must be declared, or be the same for all")
    (rank,) = region.host("member_rank", [holder, position or build.constant(0)], [(INT64, ())])
    return contents.dtype, [None] * region.fixed([region.size(rank, "a rank")], "the rank of a member")[0]


def _with_members(region: Region, contents: Contents, members: Sequence[Value]) -> Contents:
    return reduce(Contents.joined, (region.contents_of(x, is_sequence=True) for x in members), contents)


def _listed(region: Region, dtype: DType, members: Sequence[Value]) -> Value:
    placeholder = build.parameter("sequence", *HOLDER)
    region.members[placeholder] = members
    return region.holding(placeholder, _with_members(region, Contents(True, dtype, None, is_empty=True), members))


def _known(region: Region, sequence: Value, position: Value, spare: int = 0) -> tuple[list[Value], int] | None:
    """The members and a position among them, when both are known."""
    members, found = region.members.get(sequence), region.folder.symbolic(position)
    if members is None or found is None or not isinstance(index := found.item(), int):
        return None
    count = len(members)
    expect(-count <= index < count + spare, f"position {index} is out of range for a sequence of length {count}")
    return list(members), index


def _position(position: Value) -> Value:
    expect(position.dtype.kind == "i", f"a position must be a signed integer, not {position.type}")
    return build.reshape(position, ())


@operator("SequenceEmpty")
def sequence_empty(call: OnnxCall) -> Value:
    return _listed(call.region, supported_type(call.get("dtype", 1)), [])


@operator("SequenceConstruct", note=_NOTE)
def sequence_construct(call: OnnxCall, *members: Value) -> Value:
    return _listed(call.region, members[0].dtype, members)


@operator("SequenceLength", note=_NOTE)
def sequence_length(call: OnnxCall, sequence: Value) -> Value:
    _contents(call.region, sequence)
    if sequence in call.region.members:
        return build.sizes([len(call.region.members[sequence])], ())
    return call.region.host("sequence_length", [sequence], [(INT64, ())])[0]


@operator("SequenceAt", note=_RANK_NOTE)
def sequence_at(call: OnnxCall, sequence: Value, position: Value) -> Value:
    region, position = call.region, _position(position)
    if known := _known(region, sequence, position):
        return known[0][known[1]]
    _contents(region, sequence)
    return region.host("sequence_at", [sequence, position], [_member_type(region, sequence, position)])[0]


def _inserted(region: Region, sequence: Value, member: Value, *position: Value) -> Value:
    (result,) = region.host("sequence_insert", [sequence, member, *position], [HOLDER])
    return region.holding(result, _with_members(region, _contents(region, sequence), [member]))


@operator("SequenceInsert", note=_NOTE)
def sequence_insert(call: OnnxCall, sequence: Value, member: Value, position: Value | None = None) -> Value:
    region, position = call.region, position and _position(position)
    count = len(region.members.get(sequence, ()))
    # Each longer list is a copy, so a long chain of inserts is left to the run.
    if count < SMALL and (known := _known(region, sequence, position or build.constant(count), spare=1)):
        known[0].insert(known[1], member)
        return _listed(region, _contents(region, sequence).dtype, known[0])
    return _inserted(region, sequence, member, *([position] if position else []))


@operator("SequenceErase", note=_NOTE)
def sequence_erase(call: OnnxCall, sequence: Value, position: Value | None = None) -> Value:
    region, position = call.region, _position(position or build.constant(-1))
    contents = _contents(region, sequence)
    if known := _known(region, sequence, position):
        del known[0][known[1]]
        return _listed(region, contents.dtype, known[0])
    return region.holding(region.host("sequence_erase", [sequence, position], [HOLDER])[0], contents)


@operator("ConcatFromSequence", note=_RANK_NOTE)
def concat_from_sequence(call: OnnxCall, sequence: Value) -> Value:
    region, stack = call.region, call.choice("new_axis", (0, 1))
    _contents(region, sequence)
    dtype, shape = _member_type(region, sequence)
    axis = axis_of(call["axis"], len(shape) + stack)
    if members := region.members.get(sequence):
        return build.concat(
            [reshape_axis(x, axis, 1, *x.shape[axis : axis + 1]) if stack else x for x in members], axis
        )
    shape[axis : axis + 1 - stack] = [None]
    return region.host("sequence_concat", [sequence], [(dtype, shape)], axis=axis, stack=bool(stack))[0]


def _common_length(region: Region, lengths: Value) -> Dim | None:
    """The number that fills a vector of any length, as in PyTorch's `repeat_interleave`."""
    found = region.folder.static(lengths.node.inputs[0]) if isinstance(lengths.op, ops.Broadcast) else None
    return int(found.item()) if found is not None and found.size == 1 else None


@operator("SplitToSequence", note=_NOTE)
def split_to_sequence(call: OnnxCall, x: Value, split: Value | None = None) -> Value:
    region, axis, squeeze = call.region, axis_of(call["axis"], x.rank), not split and not call["keepdims"]
    lengths, size = split or build.constant(1), x.shape[axis]
    expect(lengths.rank <= 1 and lengths.dtype.kind == "i", f"cannot split by {lengths.type}")
    known, sizes = region.folder.symbolic(lengths), None
    if known is not None and known.ndim:
        sizes = list(known)
        region.require(dims.total(sizes), "equals", size, "the sum of the sizes of a split")
    elif known is not None and isinstance(step := known.item(), int) and isinstance(size, int) and size < step * SMALL:
        sizes = [min(step, size - start) for start in range(0, size, step)]
    if sizes is not None:
        parts = [build.slice_axis(x, axis, dims.total(sizes[:i]), length) for i, length in enumerate(sizes)]
        return _listed(region, x.dtype, [reshape_axis(part, axis) if squeeze else part for part in parts])
    (result,) = region.host("sequence_split", [x, lengths], [HOLDER], axis=axis, squeeze=squeeze)
    contents = region.contents_of(x, is_sequence=True)
    shape = list(contents.shape or ())
    shape[axis : axis + 1] = [] if squeeze else [_common_length(region, lengths) if split else 1]
    return region.holding(result, replace(contents, shape=tuple(shape)))


@operator("SequenceMap", note="A loop, with host steps to take and give the members.")
def sequence_map(call: OnnxCall, *operands: Value) -> list[Value]:
    region, graph = call.region, call["body"]
    is_mapped = [x in region.sources.contents for x in operands]
    length = region.size(sequence_length(call, operands[0]), "the length of a sequence")
    for other in (x for x, mapped in zip(operands[1:], is_mapped[1:]) if mapped):
        region.require(region.size(sequence_length(call, other), "a length"), "equals", length, "sequences' lengths")

    def member(inner: Region, *given: Value) -> Value:
        return dispatch(inner, given, lambda at, own: [sequence_at(replace(call, region=at), *filter(None, own))])[0]

    def inserted(inner: Region, *given: Value) -> Value:
        return dispatch(inner, given, lambda at, own: [_inserted(at, *filter(None, own))])[0]

    def results(inner: Region, position: Value) -> list[Value]:
        captured = map(inner.capture, operands)
        members = [member(inner, x, position) if mapped else x for x, mapped in zip(captured, is_mapped)]
        return call.inline(graph, inner, members)

    def body(inner: Region, carried: list[Value]) -> list[Value]:
        return [inserted(inner, *pair) for pair in zip(carried[1:], results(inner, carried[0]))]

    trial = results(Region(region), build.parameter("position", INT64, ()))  # only for the element types
    return flow.scan(region, length, [region.stored(_listed(region, x.dtype, [])) for x in trial], body)


@operator("Optional", note="On the host.")
def optional(call: OnnxCall, x: Value | None = None) -> Value:
    region = call.region
    if x in region.sources.contents and x:
        return x
    if not x and not isinstance(call["type"], Contents):
        raise ModelError("attribute 'type' must be that of a tensor or a sequence")
    contents = region.contents_of(x, is_sequence=False) if x else replace(call["type"], is_empty=True)
    return region.holding(region.host("optional", [x] if x else [], [HOLDER])[0], contents)


@operator("OptionalHasElement", note="On the host.")
def optional_has_element(call: OnnxCall, x: Value | None = None) -> Value:
    if x is None or x not in call.region.sources.contents:
        return build.constant(x is not None)
    return call.region.host("optional_has", [x], [(BOOL, ())])[0]


@operator("OptionalGetElement", note="On the host.")
def optional_get_element(call: OnnxCall, x: Value) -> Value:
    if (contents := call.region.sources.contents.get(x)) is None:
        return x
    kind = HOLDER if contents.is_sequence else _member_type(call.region, x)
    (result,) = call.region.host("optional_get", [x], [kind])
    return call.region.holding(result, contents) if contents.is_sequence else result
