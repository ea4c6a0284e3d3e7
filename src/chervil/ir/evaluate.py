"""The meaning of every operator, in NumPy. It folds constants, and is the oracle for rules and kernels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from chervil.errors import InputError, UnsupportedError
from chervil.ir import build, control, dims, dtypes, ops, scalars
from chervil.ir.composites import Composite
from chervil.ir.dims import Dim, Symbol
from chervil.ir.dtypes import Array
from chervil.ir.graph import Check, CheckFailed, Graph, Node, TensorType, Value, describe_origin
from chervil.ir.host import Host
from chervil.ir.launch import RunKernel

Sizes = dict[Symbol, int]
Runner = Callable[[Graph, Sequence[Array], Sizes], list[Array]]

_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def evaluate(graph: Graph, inputs: Sequence[Array], sizes: Mapping[Symbol, int] | None = None) -> list[Array]:
    """Run a graph. Symbols that stand alone in an input's shape take their values from the arrays."""
    known = dict(sizes or {})
    for value, array in zip(graph.inputs, inputs, strict=True):
        known.update((size, n) for size, n in zip(value.shape, array.shape) if isinstance(size, Symbol))
    return _run(graph, inputs, known)


def evaluate_node(node: Node, inputs: Sequence[Array], sizes: Sizes, run: Runner | None = None) -> list[Array]:
    """Run one node. Symbols that it binds are added to `sizes`. Results may be views of the inputs.

    `run` is another way to run its regions.
    """
    run = run or _run
    for check in node.checks:
        _verify(check, sizes)
    match node.op:
        case ops.Require() | ops.Keep():
            return []
        case RunKernel():
            raise UnsupportedError(f"{describe_origin(node.origin)} is a CUDA kernel, which only a device can run")
        case Host() as host:
            return host.call(inputs, sizes, node.origin)
        case ops.ReadSize(symbol):
            for check in ops.bounds_checks(int(inputs[0]), symbol):
                _verify(replace(check, origin=node.origin), sizes)
            sizes[symbol] = int(inputs[0])
            return []
        case control.If(then_branch, else_branch, types, free):
            results = run(then_branch if inputs[0] else else_branch, inputs[1:], dict(sizes))
            _bind(free, types, results, sizes)
            return results
        case control.Loop() as loop:
            return _loop(loop, node.types, inputs, sizes, run)
    with np.errstate(all="ignore"):
        return [np.asarray(_compute(node, inputs, sizes)).astype(node.types[0].dtype, copy=False)]


def _run(graph: Graph, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
    arrays: dict[Value, Array] = dict(zip(graph.inputs, inputs))
    kept = set(graph.outputs)
    for node in graph.nodes:
        if not isinstance(node.op, ops.Input):
            arrays.update(zip(node.outputs, evaluate_node(node, [arrays[x] for x in node.inputs], sizes)))
            for value in set(node.inputs) - kept:
                if graph.users[value][-1] is node:
                    del arrays[value]
    return [arrays[value] for value in graph.outputs]


def _verify(check: Check, sizes: Sizes) -> None:
    left, right = dims.evaluate(check.left, sizes), dims.evaluate(check.right, sizes)
    if not replace(check, left=left, right=right).decided():
        raise CheckFailed(check, left, right)


def _bind(free: Sequence[Symbol], types: Sequence[TensorType], arrays: Sequence[Array], sizes: Sizes) -> None:
    for declared, array in zip(types, arrays):
        sizes.update((n, size) for n, size in zip(declared.shape, array.shape) if isinstance(n, Symbol) and n in free)


def _loop(
    loop: control.Loop, types: Sequence[TensorType], inputs: Sequence[Array], sizes: Sizes, run: Runner
) -> list[Array]:
    going, *carried = inputs[: 1 + loop.carried]
    history: list[list[Array]] = []
    _bind(loop.free, types, carried, sizes)
    while going:
        going, *results = run(loop.body, [*carried, *inputs[1 + loop.carried :]], dict(sizes))
        carried = results[: loop.carried]
        history.append(results[loop.carried :])
        _bind(loop.free, types, carried, sizes)
    sizes[loop.trips] = len(history)
    for position, stacked in enumerate(types[loop.carried :]):
        shape = [dims.evaluate(size, sizes) for size in stacked.shape]
        carried.append(np.array([step[position] for step in history], stacked.dtype).reshape(shape))
    return carried


def _compute(node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
    def concrete(expressions: Sequence[Dim]) -> list[int]:
        return [dims.evaluate(dim, sizes) for dim in expressions]

    shape = concrete(node.types[0].shape)
    match node.op:
        case ops.Constant(array):
            return array
        case ops.Sizes(elements):
            return np.array(concrete(elements), np.int64).reshape(shape)
        case ops.Iota():
            return np.arange(shape[0])
        case ops.Elementwise(function):
            return scalars.elementwise(function, *inputs)
        case ops.Cast(dtype):
            return scalars.cast(inputs[0], dtype)
        case ops.Bitcast(dtype):
            return np.asarray(inputs[0]).view(dtype)
        case ops.Reshape():
            return inputs[0].reshape(shape)
        case ops.Transpose(perm):
            return inputs[0].transpose(perm)
        case ops.Broadcast():
            return np.broadcast_to(inputs[0], shape)
        case ops.Slice(starts, steps):
            return _strided(inputs[0], concrete(starts), steps, shape)
        case ops.Pad(pads):
            return _padded(inputs[0], [concrete(pair) for pair in pads], inputs[1])
        case ops.Concat(axis):
            return np.concatenate(inputs, axis)
        case ops.Append(axis, start):
            (first,), cache = concrete([start]), inputs[0].copy()
            cache.swapaxes(0, axis)[first : first + inputs[1].shape[axis]] = inputs[1].swapaxes(0, axis)
            return cache
        case ops.Gather(axis):
            if 0 in shape:
                return np.empty(shape)
            indices = _in_range(node, inputs[0].shape[axis:], [np.atleast_1d(index) for index in inputs[1:]])
            return np.reshape(inputs[0][(slice(None),) * axis + indices], shape)
        case ops.Scatter(function):
            return _scatter(node, function, *inputs)
        case ops.Reduce(function, axes):
            x = scalars.widened(inputs[0])
            initial = dtypes.identity_of(function, x.dtype)
            return np.asarray(_UFUNCS[function].reduce(x, axes, x.dtype, keepdims=True, initial=initial))
        case ops.Cumulative(function, axis):
            x = scalars.widened(inputs[0])
            return np.asarray(_UFUNCS[function].accumulate(x, axis, x.dtype))
        case ops.MatMul():
            return np.asarray(np.matmul(*map(scalars.widened, inputs)))
        case ops.Conv() as conv:
            return _convolve(conv, scalars.widened(inputs[0]), scalars.widened(inputs[1]), shape, sizes)
        case ops.Pool(function) as pool:
            x = scalars.widened(inputs[0])
            kept, window = pool.clipped(x.shape)
            taps = [dims.evaluate(count, {}) for count in kept]
            result = np.full(shape, dtypes.identity_of(function, x.dtype), x.dtype)
            for _, part in _taps(x, taps, window, shape, dtypes.identity_of(function, x.dtype), sizes):
                result = _UFUNCS[function](result, part)
            return result
        case Composite() as composite:
            operands = tuple(build.parameter("", x.dtype, x.shape) for x in inputs)
            return _run(Graph(operands, (composite.decompose(*operands),)), inputs, sizes)[0]
    raise NotImplementedError(node.op.label)


def _strided(x: Array, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Array:
    if not x.ndim:
        return x
    open_ended = x[tuple(slice(start, None, step) for start, step in zip(starts, steps))]
    return np.asarray(open_ended[tuple(map(slice, shape))])


def _padded(x: Array, pads: Sequence[Sequence[int]], fill: Array | float) -> Array:
    result = np.full([size + sum(pair) for size, pair in zip(x.shape, pads)], fill, x.dtype)
    result[tuple(slice(before, before + size) for size, (before, _) in zip(x.shape, pads))] = x
    return result


def _in_range(node: Node, shape: Sequence[int], indices: Sequence[Array]) -> tuple[Array, ...]:
    for size, index in zip(shape, indices):
        if (bad := index[(index < -size) | (index >= size)]).size:
            raise InputError(ops.index_fault(node.origin, int(bad[0]), size))
    return tuple(indices)


def _scatter(node: Node, function: str | None, x: Array, updates: Array, *indices: Array) -> Array:
    result = x.copy()
    if updates.size and function:
        _UFUNCS[function].at(result, _in_range(node, x.shape, indices), updates)
    elif updates.size:
        result[_in_range(node, x.shape, indices)] = updates
    return result


def _taps(
    x: Array, taps: Sequence[int], window: ops.Window, positions: Sequence[int], fill: float, sizes: Sizes
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Each tap of a window over the last axes of `x`, with the elements that it sees."""
    lead = x.ndim - len(taps)
    x = _padded(x, [[0, 0]] * lead + [[dims.evaluate(n, sizes) for n in pair] for pair in window.pads], fill)
    for tap in product(*map(range, taps)):
        starts = [0] * lead + [t * dilation for t, dilation in zip(tap, window.dilations)]
        yield tap, _strided(x, starts, (1,) * lead + window.strides, (*x.shape[:lead], *positions))


def _convolve(conv: ops.Conv, x: Array, w: Array, shape: Sequence[int], sizes: Sizes) -> Array:
    if conv.channels_last:
        x, shape = np.moveaxis(x, -1, 1), [shape[0], shape[-1], *shape[1:-1]]
    w = w.reshape(conv.groups, w.shape[0] // conv.groups, *w.shape[1:])
    by_tap = np.moveaxis(w, (0, 1, 2), (-3, -2, -1))
    pixels = int(np.prod(shape[2:]))
    result = np.zeros((shape[0], *w.shape[:2], pixels), x.dtype)
    for tap, part in _taps(x, w.shape[3:], conv.window, shape[2:], 0, sizes):
        result += np.ascontiguousarray(by_tap[tap]) @ part.reshape(shape[0], conv.groups, w.shape[2], pixels)
    return np.moveaxis(result.reshape(shape), 1, -1) if conv.channels_last else result.reshape(shape)
