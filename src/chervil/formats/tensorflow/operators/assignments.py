"""The operators that change a variable. By now each takes the old value and gives the new one."""

from dataclasses import replace

from chervil.formats.building.common import merged
from chervil.formats.tensorflow.operators.indexing import tensor_scatter
from chervil.formats.tensorflow.operators.shapes import strided_slice
from chervil.formats.tensorflow.registry import TfCall, operator
from chervil.ir import build
from chervil.ir.graph import Value

PREFIX = "result of "

_SUMS = {"AssignAddVariableOp": "add", "AssignSubVariableOp": "sub"}
_SCATTERS = [f"ResourceScatter{nd}{kind}" for nd in ("", "Nd") for kind in ("Update", "Add", "Sub", "Min", "Max")]
_SLICE = "ResourceStridedSliceAssign"
ASSIGNMENTS = ("AssignVariableOp", *_SUMS, *_SCATTERS, _SLICE)


@operator(*(PREFIX + name for name in _SUMS))
def accumulate(call: TfCall, old: Value, x: Value) -> Value:
    return build.elementwise(_SUMS[call.op.removeprefix(PREFIX)], old, call.region.conform(x, old.shape, "the value"))


@operator(*(PREFIX + name for name in _SCATTERS))
def scatter(call: TfCall, old: Value, indices: Value, updates: Value) -> Value:
    kind = call.op.removeprefix(f"{PREFIX}ResourceScatter")
    if not kind.startswith("Nd"):
        updates = build.broadcast(updates, (*indices.shape, *old.shape[1:]))
        indices = build.reshape(indices, (*indices.shape, 1))
    return tensor_scatter(replace(call, op=f"TensorScatter{kind.removeprefix('Nd')}"), old, indices, updates)


@operator(PREFIX + _SLICE)
def assign_slice(call: TfCall, old: Value, begin: Value, end: Value, strides: Value, x: Value) -> Value:
    places = strided_slice(call, build.reshape(build.iota(old.type.size), old.shape), begin, end, strides)
    new = build.scatter(merged(old, 0), merged(build.broadcast(x, places.shape), 0), [merged(places, 0)])
    return build.reshape(new, old.shape)
