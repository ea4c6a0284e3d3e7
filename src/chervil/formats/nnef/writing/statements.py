"""A graph's nodes as NNEF operations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.nnef.tensors import encode
from chervil.formats.nnef.writing import integers
from chervil.formats.nnef.writing.document import Kind, Statement
from chervil.formats.nnef.writing.expansions import expanded
from chervil.formats.nnef.writing.integers import EXACT, Bounds, within
from chervil.ir import composites, control, dims, dtypes, ops, scalars
from chervil.ir.dims import Dim
from chervil.ir.dtypes import Array, DType, name_of
from chervil.ir.evaluate import evaluate_node
from chervil.ir.graph import Node, TensorType, Value, sorted_nodes
from chervil.ir.host import Host

_TYPES: dict[Kind, DType] = {"scalar": dtypes.FLOAT32, "integer": dtypes.INT32, "logical": dtypes.BOOL}
_UNSUPPORTED: dict[type, str] = {
    control.If: "a branch",
    control.Loop: "a loop",
    ops.Scatter: "a scatter",
    ops.Append: "a state",
    ops.ReadSize: "a size that comes from data",
    ops.Require: "a check of sizes at run time",
}
_REDUCTIONS = {"add": "sum_reduce", "min": "min_reduce", "max": "max_reduce"}


class Statements:
    """Takes nodes in order. An integer is held as `integer`, or as `scalar` once it has been computed with."""

    def __init__(self, users: Mapping[Value, Sequence[Node]]) -> None:
        self._users = users
        self._done: set[Node] = set()
        self._arrays: dict[Value, Array] = {}
        self._tensors: dict[Value, Statement] = {}
        self._converted: dict[tuple[Value, Kind], Statement] = {}
        self._bounds: dict[Value, Bounds] = {}

    def add(self, node: Node) -> None:
        """Raises an UnsupportedError that names what NNEF lacks. Later nodes may still be added."""
        try:
            self._add(node)
        except UnsupportedError:
            for x in node.outputs:
                self._tensors[x], self._bounds[x] = Statement("", "scalar"), (0, 0)
            raise
        finally:
            self._done.add(node)

    def port(self, x: Value) -> Statement:
        """An input or output, in its own kind."""
        if x in self._arrays:
            _expect_type(x.type)
        if integers.is_integer(x.dtype) and self._kind(x) == "scalar" and not within(self._range(x), EXACT):
            raise UnsupportedError(f"an output of {name_of(x.dtype)} that float32 might not hold exactly")
        return self._tensor(x, _kind_of(x.dtype))

    def _add(self, node: Node) -> None:
        if isinstance(node.op, Host):
            raise UnsupportedError(f"the operation {node.op.label}")
        if type(node.op) in _UNSUPPORTED and (node.op.is_effect or not all(x in self._arrays for x in node.inputs)):
            raise UnsupportedError(_UNSUPPORTED[type(node.op)])
        if isinstance(node.op, ops.Keep):
            return
        result = node.output
        if dims.symbols_of(*result.shape, *getattr(node.op, "elements", ())) or node.checks:
            raise UnsupportedError("sizes that are not fixed; give the inputs' shapes")
        if not isinstance(node.op, ops.Input) and all(x in self._arrays for x in node.inputs):
            self._arrays[result] = evaluate_node(node, [self._arrays[x] for x in node.inputs], {})[0]
            return
        for x in (*node.inputs, result):
            if not (x in self._arrays and isinstance(node.op, ops.Concat) and x.type.size == 0):
                _expect_type(x.type)
        if isinstance(node.op, ops.Input):
            self._tensors[result] = Statement("external", _kind_of(result.dtype), (), {"shape": list(result.shape)})
        elif (replacement := expanded(node)) is not None:
            self._replace(result, replacement)
        else:
            if integers.is_integer(result.dtype):
                self._bounds[result] = self._result_bounds(node)
            self._tensors[result] = self._operation(node)

    def _replace(self, old: Value, new: Value) -> None:
        for node in sorted_nodes([new.node], self._done):
            self.add(node)
        if new in self._arrays:
            self._arrays[old] = self._arrays[new]
        else:
            self._tensors[old] = self._tensors[new]
        if new in self._bounds:
            self._bounds[old] = self._bounds[new]

    def _range(self, x: Value) -> Bounds:
        if x in self._arrays:
            return integers.bounds_of(self._arrays[x])
        return self._bounds.get(x) or dtypes.integer_range(x.dtype)

    def _result_bounds(self, node: Node) -> Bounds:
        operands = [None if dtypes.is_float(x.dtype) else self._range(x) for x in node.inputs if x.type.size != 0]
        if (bounds := integers.result_bounds(node, operands)) is None:
            raise UnsupportedError(f"{node.op.label} of {name_of(node.output.dtype)}, since it computes only on floats")
        return bounds

    def _kind(self, x: Value) -> Kind:
        if x in self._arrays:
            fits = not integers.is_integer(x.dtype) or within(self._range(x), dtypes.integer_range(dtypes.INT32))
            return _kind_of(x.dtype) if fits else "scalar"
        return self._tensors[x].kind

    def _tensor(self, x: Value, kind: Kind | None = None) -> Statement:
        kind = kind or self._kind(x)
        if x in self._tensors and self._tensors[x].kind == kind:
            return self._tensors[x]
        if (x, kind) not in self._converted:
            made = _variable(self._arrays[x], kind) if x in self._arrays else _cast(self._tensors[x], kind)
            self._converted[x, kind] = made
        return self._converted[x, kind]

    def _number(self, x: Value) -> Statement | float:
        """A scalar operand, as a literal if it can be one."""
        if x in self._arrays and not x.rank and np.isfinite(number := scalars.cast(self._arrays[x], dtypes.FLOAT32)):
            return float(number)
        return self._tensor(x, "scalar")

    def _common_kind(self, values: Sequence[Value]) -> Kind:
        kinds = {self._kind(x) for x in values}
        return kinds.pop() if len(kinds) == 1 else "scalar"

    def _operation(self, node: Node) -> Statement:
        x, shape = node.inputs[0], node.output.shape
        match node.op:
            case ops.Elementwise(function):
                return self._elementwise(function, node.inputs)
            case ops.Cast(dtype):
                return self._cast(x, dtype)
            case ops.Reshape():
                return _moved("reshape", self._tensor(x), shape=list(shape))
            case ops.Transpose(perm):
                return _moved("transpose", self._tensor(x), axes=list(perm))
            case ops.Broadcast():
                repeats = [size if own == 1 else 1 for own, size in zip(x.shape, shape)]
                return _moved("tile", self._tensor(x), repeats=repeats) if x.rank else self._tensor(x)
            case ops.Slice() as op:
                return _sliced(self._tensor(x), x.shape, op)
            case ops.Pad(pads):
                return _moved("pad", self._tensor(x), padding=list(pads), value=self._number(node.inputs[1]))
            case ops.Concat(axis):
                parts = [part for part in node.inputs if part.type.size != 0]
                kind = self._common_kind(parts)
                return Statement("concat", kind, [[self._tensor(part, kind) for part in parts]], {"axis": axis})
            case ops.Gather(axis):
                return self._gather(x, node.inputs[1:], axis)
            case ops.Reduce(function, axes) if x.dtype == dtypes.BOOL:
                return _moved("all_reduce" if function == "min" else "any_reduce", self._tensor(x), axes=list(axes))
            case ops.Reduce(function, axes):
                return _moved(_REDUCTIONS[function], self._tensor(x, "scalar"), axes=list(axes))
            case composites.Softmax(axis):
                return _moved("softmax", self._tensor(x), axes=[axis])
            case ops.MatMul():
                return Statement("matmul", "scalar", [self._tensor(operand, "scalar") for operand in node.inputs])
            case ops.Conv(window, groups):
                operands = [self._tensor(operand, "scalar") for operand in node.inputs]
                return Statement("conv", "scalar", operands, {**_window(window), "groups": groups})
            case ops.Pool("add" | "max" as function, taps, window):
                name, border = ("box", "constant") if function == "add" else ("max_pool", "ignore")
                return _moved(name, self._tensor(x, "scalar"), size=list(taps), border=border, **_window(window))
        raise UnsupportedError(f"the operator {node.op.label}")

    def _elementwise(self, function: str, inputs: Sequence[Value]) -> Statement:
        if function == "where":
            kind = self._common_kind(inputs[1:])
            choices = [self._number(x) if kind == "scalar" else self._tensor(x, kind) for x in inputs[1:]]
            return Statement("select", kind, [self._tensor(inputs[0]), *choices])
        if inputs[0].dtype == dtypes.BOOL:
            return Statement(function, "logical", [self._tensor(x) for x in inputs])
        if function == "rem":
            raise UnsupportedError("a remainder")
        if function in ops.COMPARISONS:
            if integers.is_integer(inputs[0].dtype) and not any(within(self._range(x), EXACT) for x in inputs):
                raise UnsupportedError(f"a comparison of {name_of(inputs[0].dtype)}, since it compares only floats")
            return Statement(function, "logical", [self._number(x) for x in inputs])
        if function in ("add", "min", "max"):  # the interpreter's min and max pass on a NaN only from the first
            inputs = sorted(inputs, key=lambda x: x in self._arrays)
        if function == "add" and (biased := self._with_bias(*inputs)):
            return biased
        operands = [self._number(x) for x in inputs]
        if function == "max" and operands[1] == 0:
            return Statement("relu", "scalar", operands[:1])
        return Statement(function, "scalar", operands)

    def _with_bias(self, x: Value, bias: Value) -> Statement | None:
        conv = self._tensors[x]
        if conv.operation != "conv" or len(conv.operands) > 2 or len(self._users.get(x, ())) != 1:
            return None
        if bias not in self._arrays or bias.shape != (1, x.shape[1], *[1] * (x.rank - 2)):
            return None
        row = _variable(self._arrays[bias].reshape(1, -1), "scalar")
        return Statement("conv", "scalar", [*conv.operands, row], conv.attributes)

    def _cast(self, x: Value, dtype: DType) -> Statement:
        if integers.is_integer(x.dtype) and integers.is_integer(dtype):
            return self._tensor(x)
        held = self._tensor(x, "scalar")
        if dtype == dtypes.BOOL:
            return _cast(held, "logical")
        if not (dtypes.is_float(x.dtype) and integers.is_integer(dtype)):
            return held
        if dtypes.is_narrow(dtype):
            raise UnsupportedError(f"a cast to {name_of(dtype)}")
        low, high = map(float, dtypes.integer_range(dtype))
        upward = _select(Statement("lt", "logical", [held, 0.0]), _scalar("ceil", held), 0.0)
        whole = _select(Statement("gt", "logical", [held, 0.0]), _scalar("floor", held), upward)
        return _scalar("min", _scalar("max", whole, low), high)

    def _gather(self, x: Value, indices: Sequence[Value], axis: int) -> Statement:
        """NNEF has one index, which is never negative."""
        sizes = [dims.evaluate(size, {}) for size in x.shape[axis : axis + len(indices)]]
        source, total = self._tensor(x), dims.evaluate(dims.product(sizes), {})
        if len(indices) > 1:
            source = _moved("reshape", source, shape=[*x.shape[:axis], total, *x.shape[axis + len(indices) :]])
        if all(index in self._arrays for index in indices):
            arrays = [self._arrays[index] for index in indices]
            if not all(within(integers.bounds_of(array), (-size, size - 1)) for array, size in zip(arrays, sizes)):
                raise UnsupportedError("a gather whose constant indices are out of range")
            flat = _variable(np.asarray(np.ravel_multi_index(arrays, sizes, mode="wrap")), "integer")
        elif total > EXACT[1]:
            raise UnsupportedError(f"a gather from over {EXACT[1]:,} places")
        else:
            flat = self._from_start(indices[0], sizes[0])
            for index, size in zip(indices[1:], sizes[1:]):
                flat = _scalar("add", _scalar("mul", flat, float(size)), self._from_start(index, size))
            flat = _cast(flat, "integer")
        return Statement("gather", source.kind, [source, flat], {"axis": axis})

    def _from_start(self, index: Value, size: int) -> Statement:
        held = self._tensor(index, "scalar")
        if self._range(index)[0] >= 0:
            return held
        return _select(Statement("lt", "logical", [held, 0.0]), _scalar("add", held, float(size)), held)


def _kind_of(dtype: DType) -> Kind:
    return "logical" if dtype == dtypes.BOOL else "integer" if integers.is_integer(dtype) else "scalar"


def _expect_type(x: TensorType) -> None:
    if _kind_of(x.dtype) == "scalar" and (not dtypes.is_float(x.dtype) or x.dtype == dtypes.FLOAT64):
        what = "strings and sequences" if x.dtype == dtypes.OBJECT else f"tensors of {name_of(x.dtype)}"
        raise UnsupportedError(what)
    if x.size == 0:
        raise UnsupportedError("an empty tensor")


def _variable(array: Array, kind: Kind) -> Statement:
    return Statement("variable", kind, (), {"shape": list(array.shape)}, encode(scalars.cast(array, _TYPES[kind])))


def _scalar(operation: str, *operands: Statement | float) -> Statement:
    return Statement(operation, "scalar", operands)


def _select(*operands: Statement | float) -> Statement:
    return _scalar("select", *operands)


def _moved(operation: str, x: Statement, **attributes: Any) -> Statement:
    return Statement(operation, x.kind, [x], attributes)


def _cast(x: Statement, kind: Kind) -> Statement:
    """`cast` came late to NNEF, so it is used only where nothing else will do."""
    if x.kind == "logical":
        return _select(x, 1.0, 0.0)
    return Statement("ne", kind, [x, 0.0]) if kind == "logical" else Statement("cast", kind, [x])


def _window(window: ops.Window) -> dict[str, Any]:
    return {"padding": list(window.pads), "stride": list(window.strides), "dilation": list(window.dilations)}


def _sliced(x: Statement, sizes: Sequence[Dim], op: ops.Slice) -> Statement:
    axes = [axis for axis, size in enumerate(sizes) if size != 1 and (op.shape[axis], op.steps[axis]) != (size, 1)]
    steps = [op.steps[axis] if op.shape[axis] != 1 else 1 for axis in axes]
    ends = [op.starts[axis] + step * (op.shape[axis] - 1) + (1 if step > 0 else -1) for axis, step in zip(axes, steps)]
    # An end of -1 would count from the far side.
    ends = [-sizes[axis] - 1 if end == -1 else end for axis, end in zip(axes, ends)]
    result = _moved("slice", x, axes=axes, begin=[op.starts[axis] for axis in axes], end=ends)
    if set(steps) - {1}:
        return replace(result, attributes={**result.attributes, "stride": steps})
    return result if axes else x
