"""Tensor lists, and the TensorArrays of TensorFlow 1. All elements of a list have one shape, so it is one tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from chervil.errors import UnsupportedError
from chervil.formats.building.common import expect_rank, full, merged
from chervil.formats.building.region import Region
from chervil.formats.tensorflow.registry import Handle, TfCall, operator
from chervil.frozen import frozen
from chervil.ir import build, dims
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT32, INT64, DType
from chervil.ir.graph import Value

# What is known of the shape of the elements: None for a size, or for the rank, that is not.
Hint: TypeAlias = Sequence[Dim | None] | None


class Write(NamedTuple):
    places: Value | None  # an int64 vector, or None to append
    items: Value


class WasRead(Exception):
    """The elements of a list that is `hidden` were needed."""

    def __init__(self, hidden: object, hint: Hint) -> None:
        super().__init__()
        self.hidden, self.hint = hidden, hint


@frozen(eq=False)
class TensorList(Handle):
    """Writes wait until the list is read. A loop can so collect them, and need not copy the list on each iteration."""

    dtype: DType
    length: Dim  # before the writes
    hint: Hint = None
    items: Value | None = None  # before the writes; None is all zeros
    writes: Sequence[Write] = ()
    grows: bool = False  # whether a write past the end makes it longer
    hidden: object = None  # set inside a loop that is built on the assumption that its body only writes

    @classmethod
    def of(cls, items: Value, grows: bool = False) -> TensorList:
        expect_rank(items, 1)
        return cls(items.dtype, items.shape[0], items.shape[1:], items, grows=grows)

    def written(self, places: Value | None, items: Value) -> TensorList:
        vector = places and merged(build.cast(places, INT64), 0)
        return replace(self, writes=(*self.writes, Write(vector, items)))

    def captured(self, inner: Region) -> TensorList:
        if self.writes or self.hidden:
            assert inner.parent
            return TensorList.of(self.tensor(inner.parent), self.grows).captured(inner)
        return replace(self, items=self.items and inner.capture(self.items))

    def tensor(self, region: Region, hint: Hint = None) -> Value:
        if self.hidden:
            raise WasRead(self.hidden, self.writes[0].items.shape[1:] if self.writes else hint)
        items = self.items
        if items is None or (self.writes and items.shape[0] == 0):
            items = full((self.length, *self._element_shape(hint)), 0, self.dtype)
        for places, new in self.writes:
            if places is None:
                items = build.concat([items, new], 0)
                continue
            if self.grows:
                last = build.maximum(build.reduce("max", places, [0]), -1)
                extra = dims.maximum(region.size(build.add(last, 1), "a list's length") - items.shape[0], 0)
                items = build.pad(items, [(0, extra), *[(0, 0)] * (items.rank - 1)])
            items = build.scatter(items, new, [places])
        return items

    def _element_shape(self, hint: Hint) -> Sequence[Dim]:
        if self.writes:
            return self.writes[0].items.shape[1:]
        hints = [x for x in (self.hint, hint) if x is not None]
        sizes = [next((size for size in sizes if size is not None), None) for sizes in zip(*hints)]
        if not hints or None in sizes:
            raise UnsupportedError("a list is read before the shape of its elements is known; give it `element_shape`")
        return [size for size in sizes if size is not None]


def _hint(call: TfCall, shape: Value | None) -> Hint:
    """From an operand, or from the attribute of a TensorArray. -1 means unknown."""
    if shape is None:
        sizes = call.get("element_shape")
    else:
        known = call.region.folder.symbolic(shape) if shape.rank else None
        sizes = None if known is None else known.tolist()
    return None if sizes is None else [size if dims.at_most(0, size) else None for size in sizes]


@operator("TensorListReserve", "EmptyTensorList")
def reserve(call: TfCall, shape: Value, count: Value) -> TensorList:
    length = call.region.size(count, "a list's length") if call.op == "TensorListReserve" else 0
    return TensorList(call["element_dtype"], length, _hint(call, shape))


@operator("TensorArrayV3", results=["handle", "flow"])
def tensor_array(call: TfCall, count: Value) -> list[TensorList]:
    """Its operators take a handle and a flow, and give a new flow. Here the flow is the list."""
    length = call.region.size(count, "a list's length")
    return [TensorList(call["dtype"], length, _hint(call, None), grows=call.get("dynamic_size", False))] * 2


@operator("TensorListFromTensor")
def from_tensor(call: TfCall, x: Value, shape: Value) -> TensorList:
    return TensorList.of(x)


@operator("TensorListSetItem", takes_handles=True)
def set_item(call: TfCall, items: TensorList, index: Value, item: Value) -> TensorList:
    grows = items.grows or call.get("resize_if_index_out_of_bounds", False)
    return replace(items, grows=grows).written(index, build.with_rank(item, item.rank + 1))


@operator("TensorArrayWriteV3", takes_handles=True)
def write(call: TfCall, handle: Handle, index: Value, item: Value, items: TensorList) -> TensorList:
    return set_item(call, items, index, item)


@operator("TensorListPushBack", takes_handles=True)
def push_back(call: TfCall, items: TensorList, item: Value) -> TensorList:
    return items.written(None, build.with_rank(item, item.rank + 1))


@operator("TensorListScatterIntoExistingList", takes_handles=True)
def scatter(call: TfCall, items: TensorList, new: Value, indices: Value) -> TensorList:
    return replace(items, grows=True).written(indices, new)


@operator("TensorArrayScatterV3", takes_handles=True)
def scatter_array(call: TfCall, handle: Handle, indices: Value, new: Value, items: TensorList) -> TensorList:
    return items.written(indices, new)


@operator("TensorListStack", takes_handles=True)
def stack(call: TfCall, items: TensorList, shape: Value) -> Value:
    whole, count = items.tensor(call.region, _hint(call, shape)), call.get("num_elements", -1)
    return whole if count < 0 else call.region.conform(whole, (count, *whole.shape[1:]), "the stacked list")


@operator("TensorListGetItem", "TensorListGather", takes_handles=True)
def get_items(call: TfCall, items: TensorList, indices: Value, shape: Value | None = None) -> Value:
    return build.gather(items.tensor(call.region, _hint(call, shape)), [indices])


@operator("TensorArrayReadV3", "TensorArrayGatherV3", takes_handles=True)
def read(call: TfCall, handle: Handle, indices: Value, items: TensorList) -> Value:
    return get_items(call, items, indices)


@operator("TensorListLength", "TensorArraySizeV3", takes_handles=True)
def length(call: TfCall, *operands: TensorList) -> Value:
    items = operands[-1]
    return build.scalar(items.tensor(call.region).shape[0] if items.writes or items.hidden else items.length, INT32)


@operator("TensorListConcatV2", results=["tensor", "lengths"], takes_handles=True)
def concat(call: TfCall, items: TensorList, shape: Value, leading: Value) -> list[Value]:
    whole = items.tensor(call.region, _hint(call, shape))
    expect_rank(whole, 2)
    return [merged(whole, 0, 2), build.broadcast(build.scalar(whole.shape[1], INT64), whole.shape[:1])]
