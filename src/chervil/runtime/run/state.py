"""Tensors that each run hands to the next."""

import threading
import warnings
from collections.abc import Mapping
from copy import deepcopy
from itertools import count, filterfalse
from typing import Any, NamedTuple

import numpy as np

from chervil.devices.device import Device
from chervil.devices.executable import Data, OnDevice
from chervil.errors import InputError, UnsupportedError, listed
from chervil.ir import dims
from chervil.runtime.cache.plan_store import Entry
from chervil.runtime.request.growth import CacheAxes
from chervil.runtime.request.inputs import Inputs
from chervil.runtime.run.kv_caches import KvCaches, prefix
from chervil.runtime.run.pairs import appended_axis, first_values
from chervil.runtime.run.router import Router


class StateContents(NamedTuple):
    """It is replaced as a whole, so an interrupt leaves the state as it was before a run or after it."""

    values: dict[str, Any]  # those that are fed back as they are
    caches: dict[CacheAxes, tuple[KvCaches, int]]  # those that grow in place, with their length
    retries: int = 0  # how many runs in a row fell back to a cautious plan


class CarriedState:
    """The tensors behind a `chervil.State`, by input name."""

    def __init__(
        self, pairs: Mapping[str, str], inputs: Inputs, default: Entry | None, router: Router, device: Device
    ) -> None:
        self.pairs, self.inputs, self.default, self.router, self.device = dict(pairs), inputs, default, router, device
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        self.contents = StateContents({}, {})

    def lock(self) -> threading.Lock:
        """For a `with` statement, which unlike `acquire` and `finally` leaves no gap for an interrupt."""
        if self._lock.locked():
            raise InputError("this state is in use by another run; each thread needs its own")
        return self._lock

    def names(self) -> list[str]:
        values, groups, _ = self.contents
        return [*(name for caches, _ in groups.values() for name in caches.axes), *values]

    def copy_of(self, name: str) -> Any:
        values, groups, _ = self.contents
        for caches, length in groups.values():
            if name in caches.axes:
                return caches.read(name, length).copy()
        return np.asarray(values[name]) if isinstance(values[name], OnDevice) else deepcopy(values[name])

    def truncate(self, length: int) -> None:
        """Keep at most the first `length` positions. Raises UnsupportedError unless runs only append to the state."""
        with self.lock():
            values, groups, _ = self.contents
            if values and not length:
                self.reset()
                return
            outputs, cut = {name: output for output, name in self.pairs.items()}, {}
            for name, value in values.items():
                if (axis := appended_axis(outputs[name], name, self.inputs, self.default)) is None:
                    raise UnsupportedError(f"the state {name!r} cannot be truncated: runs do not just append to it")
                cut[name] = prefix(np.asarray(value), axis, length)
            self.contents = StateContents(
                cut, {key: (caches, min(old, length)) for key, (caches, old) in groups.items()}
            )


class StateStep:
    """One run with a state, which changes only in `finish`. A plan writes to a KV cache only beyond its length.

    A decoder has dozens of caches. They were checked when they were made, so no loop in Python visits them here.
    """

    def __init__(self, state: CarriedState, feed: Mapping[str, Any]) -> None:
        self._state, inputs = state, state.inputs
        if not isinstance(feed, Mapping):
            inputs.arrays(feed)  # raises
        values, groups, self._retries = state.contents
        # A padded batch breaks the assumption behind growing in place at every step, and each try copies the caches.
        self.is_cautious = self._retries >= 2
        given = dict(values) if values or groups else first_values(state.pairs, inputs, state.default, feed)
        shapes: dict[str, tuple[int, ...]] = {}
        self._groups = {}
        for key, (caches, length) in groups.items():
            if caches.axes.keys().isdisjoint(feed):
                self._groups[key] = caches, length
                shapes |= caches.shapes(length)
            else:
                given |= {name: caches.read(name, length) for name in caches.axes if name not in feed}
        given.update(feed)
        self.names = inputs.names({**shapes, **given})
        others = list(filterfalse(shapes.__contains__, self.names))
        self._given = dict(zip(others, inputs.checked(others, given)))
        for name, array in self._given.items():
            shapes[name] = array.shape
        self.shapes = list(map(shapes.__getitem__, self.names))

    def value(self, position: int) -> Data:
        name = self.names[position]
        for caches, length in () if name in self._given else self._groups.values():
            if name in caches.axes:
                return np.ascontiguousarray(caches.read(name, length))
        return self._given[name]

    def arrange(self, entry: Entry) -> list[Data]:
        """The plan's inputs: a cache with enough capacity for each tensor that it grows, then the groups' lengths."""
        arrays, lengths = dict(self._given), []
        self._grown: dict[CacheAxes, tuple[KvCaches, int]] = {}
        for growth in entry.growths:
            position, axis = growth.first
            before = self.shapes[position][axis]
            sizes = {symbol: self.shapes[at][axis] for symbol, at, axis in growth.symbols}
            length = max(dims.evaluate(growth.length, sizes), before)  # less would fail one of the plan's checks
            if group := self._groups.get(growth.axes):
                (caches := group[0]).reserve(length, keep=before)
            else:
                caches = KvCaches(self._state.device, dict(sorted(growth.axes)), self._by_name, length)
            self._grown[growth.axes] = caches, length
            arrays |= caches.buffers
            lengths.append(np.empty((before, 0), bool))
        if len(arrays) < len(self.names):  # this plan does not grow what the last one did
            arrays |= {name: self._by_name(name) for name in self.names if name not in arrays}
        return [*map(arrays.__getitem__, self.names), *lengths]

    def finish(self, outputs: dict[str, Any]) -> dict[str, Any]:
        pairs, retries = self._state.pairs, self._retries + 1 if self.is_cautious else 0
        self._state.contents = StateContents(
            {pairs[x]: outputs.pop(x) for x in list(outputs) if x in pairs}, self._grown, retries
        )
        return outputs

    def _by_name(self, name: str) -> Data:
        return self.value(self.names.index(name))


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
