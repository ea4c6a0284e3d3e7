"""Which outputs a state feeds to which inputs, how their sizes relate, and what it holds at first."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from chervil.errors import InputError, listed
from chervil.ir import dims, dtypes
from chervil.ir.dims import Call, Dim, Symbol
from chervil.runtime.cache.plan_store import Entry
from chervil.runtime.request.inputs import Inputs, describe
from chervil.runtime.request.size_hints import SizeHints


def variable_pairs(pairs: Any, inputs: Inputs) -> dict[str, str]:
    """The model's own variables that a state carries: all of them, or beside the caller's pairs those that stream."""
    fed = list(pairs.values()) if isinstance(pairs, Mapping) else []
    found = {x.update: x.name for x in inputs.variables if pairs is None or (x.is_streaming and x.name not in fed)}
    if pairs is None and not found:
        raise InputError("the model has no variables, so its state needs pairs, as in {'present': 'past'}")
    return found


def checked_pairs(pairs: Any, inputs: Inputs, outputs: Mapping[str, Any], default: Entry | None) -> dict[str, str]:
    if not isinstance(pairs, Mapping) or not pairs or not all(isinstance(name, str) for name in pairs.values()):
        raise InputError(f"a state maps outputs to inputs, as in {{'present': 'past'}}, but got {pairs!r:.80}")
    inputs.expect_known(pairs.values())
    fed: set[str] = set()
    for output, name in pairs.items():
        if output not in outputs:
            raise InputError(f"the model has no output {output!r}; it gives {listed(map(repr, outputs))}")
        if name in fed:
            raise InputError(f"input {name!r} cannot take two outputs")
        fed.add(name)
        x, y = inputs.accepted[name], outputs[output]
        if default and (x.dtype != y.dtype or (x.shape is not None and len(x.shape) != len(y.shape))):
            raise InputError(f"output {describe(y)} cannot be fed to input {describe(x)}")
    return dict(pairs)


def may_grow(output: str, name: str, inputs: Inputs, default: Entry | None) -> bool:
    """False for a pair that the plan without a state serves as well."""
    if default is None:
        return True
    return any(map(_grows, _symbolic_shape(name, inputs, default) or (), default.outputs[output].shape))


def appended_axis(output: str, name: str, inputs: Inputs, default: Entry | None) -> int | None:
    """The only axis along which every run adds to the input's length, and drops nothing."""
    if default is None:
        return None
    sizes = enumerate(zip(_symbolic_shape(name, inputs, default) or (), default.outputs[output].shape))
    axes = [n for n, (old, new) in sizes if isinstance(old, Symbol) and new != old and dims.stride_of(new, old) == 1]
    return axes[0] if len(axes) == 1 else None


def first_values(
    pairs: Mapping[str, str], inputs: Inputs, default: Entry | None, feed: Mapping[str, Any]
) -> dict[str, Any]:
    """Empty along an axis that grows, and otherwise zeros of the size that the feed and the graph imply."""
    lacking = {output: name for output, name in pairs.items() if name not in feed}
    given = dict(zip(*inputs.arrays(feed, without=lacking.values())))
    shapes = {name: inputs.narrowed(name, array.shape).shape or () for name, array in given.items()}
    known = {
        symbol: size
        for name, shape in shapes.items()
        for symbol, size in zip(_symbolic_shape(name, inputs, default) or (), shape)
        if isinstance(symbol, Symbol) and isinstance(size, int)
    }
    values: dict[str, Any] = {}
    sizes: dict[str, list[Dim | None]] = {}  # a size that is still unknown is its symbol
    for output, name in lacking.items():
        info, before = inputs.accepted[name], _symbolic_shape(name, inputs, default)
        if info.kind != "tensor":
            values[name] = [] if info.kind == "sequence" else None
        elif name in inputs.required_set:  # otherwise the model's default serves
            after = default.outputs[output].shape if default else before
            found = [_first_size(old, new, known) for old, new in zip(before or (), after or ())]
            sizes[name] = [None] if before is None else found
    if any(isinstance(size, Symbol) for shape in sizes.values() for size in shape):
        known = _inferred(sizes, known, inputs, default)
    for name, found in sizes.items():
        info, shape = inputs.accepted[name], [known.get(x) if isinstance(x, Symbol) else x for x in found]
        if None in shape:
            raise InputError(f"the size of the state {describe(info)} is unknown, so the first feed must give it")
        values[name] = np.full(np.array(shape, int), "" if info.dtype == dtypes.OBJECT else 0, info.dtype)
    return values


def _inferred(
    sizes: Mapping[str, list[Dim | None]], known: Mapping[Symbol, int], inputs: Inputs, default: Entry | None
) -> dict[Symbol, int]:
    """Adds the sizes that the graph's checks fix, and 0 for a length to which only a branch appends."""
    hints = default.size_hints() if default else SizeHints()
    pairs = (pair for name in sizes for pair in zip(_symbolic_shape(name, inputs, default) or (), sizes[name]))
    settled = {symbol: size for symbol, size in pairs if isinstance(symbol, Symbol) and isinstance(size, int)}
    return hints.solved(dict.fromkeys(hints.appended, 0) | hints.solved({**settled, **known}))


def _symbolic_shape(name: str, inputs: Inputs, default: Entry | None) -> list[Dim | None] | None:
    if default and default.variant and name in default.variant.signature.types:
        return list(default.variant.signature.types[name].shape)
    shape = inputs.accepted[name].shape
    return None if shape is None else [Symbol(size) if isinstance(size, str) else size for size in shape]


def _grows(before: Dim | None, after: Dim) -> bool:
    is_broadcast = isinstance(after, Call) and after.function == "broadcast"
    return before != after and before in dims.symbols_of(after) and not is_broadcast


def _first_size(before: Dim | None, after: Dim | None, sizes: Mapping[Symbol, int]) -> Dim | None:
    if not isinstance(before, Symbol):
        return before if isinstance(before, int) else None
    if before in sizes or after is None or after == before:
        return sizes.get(before, before)
    size = 0 if _grows(before, after) else dims.substitute(after, {**sizes, before: 1})
    return size if isinstance(size, int) and size >= 0 else before
