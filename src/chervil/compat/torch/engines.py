"""A segment's engines: one for each set of weights that it meets, built again when those change."""

import threading
import weakref
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

from torch.utils._sympy.symbol import SymT, symbol_is_type
from torch.utils.weak import WeakIdKeyDictionary

from chervil.compat.torch.program import SegmentProgram
from chervil.compat.torch.settings import BackendOptions
from chervil.compat.torch.weights import Snapshot
from chervil.runtime.cache.blobs import BlobPool
from chervil.runtime.compile.workers import fewer_collections
from chervil.runtime.model import CompiledModel

# The identities of the parameters. Dynamo gives one graph to all modules of a class.
Key: TypeAlias = tuple[int, ...]

# A parameter that changes again within this many calls is not worth packing.
_MIN_CALLS = 16
# By a module's largest parameter, so that its graphs, such as a decoder's for prompts and for tokens, share weights.
_pools = WeakIdKeyDictionary()


class _Packed(NamedTuple):
    model: CompiledModel
    snapshot: Snapshot
    floats: list[str]  # as text, which tells -0.0 from 0.0 and has NaN equal itself


class _Engines(dict[Key, _Packed]):
    """A plain dict cannot be held weakly."""


class Engines:
    """Weights and floats are constants. One that changes becomes an input, though a parameter only if it does so often.

    Positions count the weights, and then the floats.
    """

    def __init__(self, program: SegmentProgram, options: BackendOptions) -> None:
        self._program, self._options, self._lock = program, options, threading.Lock()
        self._is_parameter = [*program.weights.values(), *[False] * len(program.floats)]
        self._calls, self._last_reload, self._last_key = 0, -_MIN_CALLS, Key()
        floats = enumerate(program.floats, len(program.weights))
        self._make_inputs({i for i, x in floats if _is_data_dependent(x.meta["val"])})

    def find(self, held: Sequence[Any]) -> tuple[CompiledModel, Collection[int]]:
        """The engine for these weights and floats, and the positions of those that it takes as inputs."""
        with self._lock:
            self._calls += 1
            key, changed = tuple(map(id, compress(held, self._is_key))), set[int]()
            if packed := self._engines.get(key):
                found = packed.snapshot.changed(list(map(held.__getitem__, self._weights)))
                changed = {self._weights[i] for i in found}
                changed.update(i for i, old in zip(self._floats, packed.floats) if repr(held[i]) != old)
            elif self._last_key and self._last_key not in self._engines:  # a parameter was replaced
                positions = compress(range(len(held)), self._is_key)
                changed = {i for i, old, new in zip(positions, self._last_key, key) if old != new}
            if changed or not packed:
                self._record_changes(changed)
                key = tuple(map(id, compress(held, self._is_key)))
                packed = self._pack(held, key)
            self._last_key = key
            return packed.model, self._varying

    def _record_changes(self, changed: set[int]) -> None:
        is_reload = any(self._is_parameter[i] for i in changed)
        if changed and (not is_reload or self._calls - self._last_reload < _MIN_CALLS):
            self._make_inputs({*self._varying, *changed})
        self._last_reload = self._calls if is_reload else self._last_reload

    def _make_inputs(self, positions: Collection[int]) -> None:
        count, constants = len(self._program.weights), [i for i in range(len(self._is_parameter)) if i not in positions]
        self._varying, self._engines = positions, _Engines()
        self._weights, self._floats = [i for i in constants if i < count], [i for i in constants if i >= count]
        self._is_key = [is_parameter and i not in positions for i, is_parameter in enumerate(self._is_parameter)]

    @fewer_collections()
    def _pack(self, held: Sequence[Any], key: Key) -> _Packed:
        if self._engines.pop(key, None) is None:
            for parameter in compress(held, self._is_key):
                weakref.finalize(parameter, _forget, weakref.ref(self._engines), key).atexit = False
        nodes, snapshot = [*self._program.weights, *self._program.floats], Snapshot([held[i] for i in self._weights])
        source = self._program.source({nodes[i]: held[i] for i in self._weights + self._floats}, self._options.label)
        largest = max(compress(held, self._is_key), key=lambda x: x.nbytes, default=None)
        pool = None if largest is None else _pools.setdefault(largest, BlobPool())
        model = CompiledModel(source, self._options.engine, self._options.settings, pool=pool)
        self._engines[key] = _Packed(model, snapshot, [repr(held[i]) for i in self._floats])
        return self._engines[key]


def _is_data_dependent(number: Any) -> bool:
    """Whether a float comes from sizes or from a tensor, and not from a setting."""
    return not all(symbol_is_type(symbol, SymT.FLOAT) for symbol in number.node.expr.free_symbols)


def _forget(engines: weakref.ref[_Engines], key: Key) -> None:
    if found := engines():
        found.pop(key, None)
