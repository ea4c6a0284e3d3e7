"""Tensors that each run hands to the next."""

import math
import threading
import warnings
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np

from chervil.devices.executable import Data
from chervil.errors import DeviceError, InputError, listed
from chervil.ir import dims, dtypes
from chervil.ir.dims import Call, Dim, Symbol
from chervil.ir.dtypes import Array
from chervil.ir.plan import allocate
from chervil.runtime.cache.plan_store import Entry
from chervil.runtime.request.inputs import Inputs, describe
from chervil.runtime.run.router import Router

_MIN_CAPACITY = 64


class CarriedState:
    """The tensors behind a `chervil.State`, by input name."""

    def __init__(self, pairs: Mapping[str, str], inputs: Inputs, default: Entry | None, router: Router) -> None:
        self.pairs, self.inputs, self.default, self.router = dict(pairs), inputs, default, router
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        # Each input's value, and for one that grows in place, its axis and the KV cache of which the value is a view.
        self.held: tuple[dict[str, Any], dict[str, tuple[int, Array]]] = {}, {}

    def lock(self) -> threading.Lock:
        """For a `with` statement, which unlike `acquire` and `finally` leaves no gap for an interrupt."""
        if self._lock.locked():
            raise InputError("this state is in use by another run; each thread needs its own")
        return self._lock

    def truncate(self, length: int) -> None:
        """Keep at most the first `length` positions of each tensor that grows."""
        with self.lock():
            values, caches = dict(self.held[0]), self.held[1]
            for output, name in self.pairs.items():
                if name in caches:
                    values[name] = values[name][(slice(None),) * caches[name][0] + (slice(length),)]
                elif name in values and self.default:
                    before = _symbolic_shape(name, self.inputs, self.default) or ()
                    grows = map(_grows, before, self.default.outputs[output].shape)
                    values[name] = np.asarray(values[name])[tuple(slice(length if x else None) for x in grows)]
            self.held = values, caches

    def first_values(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Empty along an axis that grows, and otherwise zeros of the size that the feed implies."""
        lacking = {output: name for output, name in self.pairs.items() if name not in feed}
        given = dict(zip(*self.inputs.arrays(feed, without=lacking.values())))
        shapes = {name: self.inputs.narrowed(name, array.shape).shape or () for name, array in given.items()}
        sizes = {
            symbol: size
            for name, shape in shapes.items()
            for symbol, size in zip(_symbolic_shape(name, self.inputs, self.default) or (), shape)
            if isinstance(symbol, Symbol) and isinstance(size, int)
        }
        values: dict[str, Any] = {}
        for output, name in lacking.items():
            info, before = self.inputs.accepted[name], _symbolic_shape(name, self.inputs, self.default)
            if info.kind == "tensor" and name not in self.inputs.required:
                continue  # the model's default serves
            after = self.default.outputs[output].shape if self.default else before
            shape = [_first_size(old, new, sizes) for old, new in zip(before or (), after or ())]
            if info.kind != "tensor":
                values[name] = [] if info.kind == "sequence" else None
            elif before is None or None in shape:
                raise InputError(f"the size of the state {describe(info)} is unknown, so the first feed must give it")
            else:
                values[name] = np.full(np.array(shape, int), "" if info.dtype == dtypes.OBJECT else 0, info.dtype)
        return values


class StateStep:
    """One run with a state, which changes only in `finish`. A plan writes to a KV cache only beyond its length."""

    def __init__(self, state: CarriedState, feed: Mapping[str, Any]) -> None:
        self._state = state
        if not isinstance(feed, Mapping):
            state.inputs.arrays(feed)  # raises
        values, caches = state.held
        values = values or state.first_values(feed)
        self._caches = {name: cache for name, cache in caches.items() if name not in feed} if caches else caches
        # A view of a cache is not contiguous, and would be copied.
        whole = {name: cache for name, (_, cache) in self._caches.items()}
        self.names, self.arrays = state.inputs.arrays({**values, **whole, **feed})
        if whole:
            self.arrays = [values[name] if name in whole else x for name, x in zip(self.names, self.arrays)]

    def arrange(self, entry: Entry) -> list[Data]:
        """The plan's inputs: a cache with enough capacity for each tensor that it grows, then the groups' lengths."""
        arrays: list[Any] = list(self.arrays)  # only a plan for the host grows any
        self._values: dict[str, Any] = {}
        self._grown: dict[str, tuple[int, Array]] = {}
        for growth in entry.growths:
            first, axis = growth.caches[0]
            before = self.arrays[first].shape[axis]
            sizes = {symbol: self.arrays[at].shape[axis] for symbol, at, axis in growth.symbols}
            length = max(dims.evaluate(growth.length, sizes), before)  # less would fail one of the plan's checks
            held = [self._caches.get(self.names[at], (None, arrays[at])) for at, _ in growth.caches]
            capacities = {x.shape[axis] if own == axis else -1 for (own, x), (_, axis) in zip(held, growth.caches)}
            fits = len(capacities) == 1 and min(capacities) >= length
            for (at, axis), (_, cache) in zip(growth.caches, held):
                arrays[at] = cache if fits else _with_capacity(arrays[at], axis, max(2 * length, _MIN_CAPACITY))
                self._grown[self.names[at]] = axis, arrays[at]
                self._values[self.names[at]] = arrays[at][(slice(None),) * axis + (slice(length),)]
            arrays.append(np.empty((before, 0), bool))
        for name in self._caches.keys() - self._grown.keys():
            at = self.names.index(name)
            arrays[at] = arrays[at].copy()
        return arrays

    def finish(self, outputs: dict[str, Any]) -> dict[str, Any]:
        for output, name in self._state.pairs.items():
            if output in outputs:
                self._values[name] = outputs.pop(output)
        self._state.held = self._values, self._grown
        return outputs


class RestartWarning:
    """Warns once, at the second run of a streaming model that starts from its variables' initial values."""

    def __init__(self, label: str, inputs: Inputs) -> None:
        self._label, self._runs = label, count(1)
        self._names = [info.name for info in inputs.variables if info.is_streaming]

    def note(self, feed: object) -> None:
        is_restart = self._names and isinstance(feed, Mapping) and not any(name in feed for name in self._names)
        if is_restart and next(self._runs) == 2:
            problem = f"{self._label} keeps state in {listed(map(repr, self._names), 3)}, which each run starts anew"
            advice = "To carry it over, make `state = engine.state()` and call `engine.run(feed, state=state)`"
            warnings.warn(f"{problem}. {advice}", RuntimeWarning, stacklevel=3)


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


def _symbolic_shape(name: str, inputs: Inputs, default: Entry | None) -> list[Dim | None] | None:
    if default and default.variant and name in default.variant.signature.types:
        return list(default.variant.signature.types[name].shape)
    shape = inputs.accepted[name].shape
    return None if shape is None else [Symbol(size) if isinstance(size, str) else size for size in shape]


def _grows(before: Dim | None, after: Dim) -> bool:
    is_broadcast = isinstance(after, Call) and after.function == "broadcast"
    return before != after and before in dims.symbols_of(after) and not is_broadcast


def _first_size(before: Dim | None, after: Dim | None, sizes: Mapping[Symbol, int]) -> int | None:
    if not isinstance(before, Symbol):
        return before if isinstance(before, int) else None
    if before in sizes or after is None or after == before:
        return sizes.get(before)
    size = 0 if _grows(before, after) else dims.substitute(after, {**sizes, before: 1})
    return size if isinstance(size, int) and size >= 0 else None


def _with_capacity(array: Array, axis: int, capacity: int) -> Array:
    shape = (*array.shape[:axis], capacity, *array.shape[axis + 1 :])
    try:
        block = allocate(math.prod(shape) * array.itemsize)
    except (MemoryError, ValueError) as error:
        raise DeviceError(f"the state needs more memory than there is: {error}") from None
    cache: Array = np.ndarray(shape, array.dtype, block)
    cache[(slice(None),) * axis + (slice(array.shape[axis]),)] = array
    return cache
