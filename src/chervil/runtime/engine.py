"""The engine: a model, its options and its plans."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from chervil.devices import open_device
from chervil.devices.device import Executable, Timing
from chervil.errors import InputError
from chervil.formats.chv import Archive
from chervil.formats.files import OpenFile
from chervil.formats.model import TensorInfo
from chervil.formats.source import Source
from chervil.ir.dtypes import Array
from chervil.ir.graph import CheckFailed
from chervil.runtime import saving
from chervil.runtime.cache import Cache
from chervil.runtime.compiler import Compiler, Stages
from chervil.runtime.inputs import Inputs, Sizes
from chervil.runtime.options import Options, Shapes, checked_path, checked_shapes
from chervil.runtime.router import Router
from chervil.runtime.store import Entry, Store

T = TypeVar("T")

MOST_ROUTES = 1024


@dataclass(frozen=True)
class Stats:
    compilations: int  # plans built
    cache_hits: int  # plans read from the cache or from a saved engine
    peak_device_bytes: int  # constants and working memory


@dataclass(frozen=True)
class Settings:
    """What belongs to this process and machine, and is not saved."""

    threads: int | None = None
    cache_dir: str | None = None
    may_compile: bool = True
    skipped_rules: tuple[str, ...] = ()


class _Route(NamedTuple):
    """Where the last request with some shapes went. It names its plan by key, so it keeps no plan alive."""

    key: str
    contents: tuple[tuple[int, bytes], ...]  # the position and bytes of each input that the plan is built on


class Engine:
    """A compiled model, made by `chervil.compile` or `chervil.load`. Any number of threads may use it at once."""

    def __init__(self, source: Source, options: Options, settings: Settings, archive: Archive | None = None) -> None:
        self._source, self._options, self._settings, self._archive = source, options, settings, archive
        self._device = open_device(options.device)
        self._threads = settings.threads or self._device.default_threads()
        self._compiler = Compiler(source, self._device, settings.skipped_rules)
        self._routes: dict[tuple[Any, ...], _Route] = {}
        self._warmed: list[Sizes | None] = []
        self._identity = os.urandom(16)
        fits = archive is not None and saving.fits(archive, self._device, must=not settings.may_compile)
        cache = Cache(settings.cache_dir, self._threads) if settings.may_compile else None
        try:
            self._store = Store(self._compiler, options, cache, archive if fits else None)
            required, optional, declared_outputs = self._store.declared
            self._inputs = Inputs(required, optional, options.shapes)
            self._router = Router(self._store, self._inputs, options)
            start = self._router.start(outline_only=options.buckets is not None)
        finally:
            self._compiler.rest()
        declared = {info.name: info for info in declared_outputs}
        unknown = (declared.get(name, TensorInfo(name, np.dtype(object), None)) for name in options.outputs or ())
        self._default = start.variant if start and start.outputs else None
        self._outputs = (start and start.outputs) or tuple(unknown) or declared_outputs
        self._output_names = tuple(info.name for info in self._outputs)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The inputs that a run must give. A dynamic size is its name, or None if it has none."""
        return tuple(self._inputs.accepted[name] for name in self._inputs.required)

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """The outputs. A dynamic size is an expression over the inputs' sizes, as text."""
        return self._outputs

    @property
    def stats(self) -> Stats:
        return Stats(self._store.compilations, self._store.cache_hits, self._store.peak_bytes())

    def run(self, feed: Mapping[str, Any], *, timeout: float | None = None) -> dict[str, Array]:
        """New arrays by output name, in the model's order. `timeout` is in seconds, and does not count compiling."""
        if timeout is not None and not (isinstance(timeout, int | float | np.number) and timeout > 0):
            raise InputError(f"timeout must be a positive number of seconds or None, not {timeout!r}")
        results = self._execute(feed, lambda executable, arrays: executable.run(arrays, self._threads, timeout))
        return dict(zip(self._output_names, results))

    def warmup(self, shapes: Shapes | Iterable[Shapes] | None = None) -> None:
        """Compile ahead for these input shapes: their bucket's plan if there are buckets, else a static plan.

        Without shapes, compile the plan of each listed bucket. These plans stay in memory.
        """
        requests = [shapes] if isinstance(shapes, Mapping) or not isinstance(shapes, Iterable) else shapes
        completed = [None if shapes is None else self._inputs.completed(checked_shapes(x)) for x in requests]
        with self._compiling():
            for sizes in completed:
                self._router.warm(sizes)
                self._routes.clear()
                if sizes not in self._warmed:
                    self._warmed.append(sizes)

    def release(self) -> None:
        """Give back the working memory that no run is using. The next run allocates it again."""
        self._store.peak_bytes()
        for entry in list(self._store.entries.values()):
            if entry.executable:
                entry.executable.release()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and the plans in hand to one file, which `chervil.load` opens."""
        if self._archive:
            self._archive.expect_unchanged()
        saving.save(Path(checked_path(path, "the file to save")), self._store, asdict(self._options), self._warmed)

    def __repr__(self) -> str:
        return f"<Engine for {self._source.label} on {self._options.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """For process pools. The other process opens the same files and finds the plans in the cache."""
        path = self._archive.file.path if self._archive and self._archive.file.is_at_path() else None
        settings = self._settings if path else replace(self._settings, may_compile=True)
        return _revive, (self._identity, self._source, self._options, settings, path, self._warmed)

    def _execute(self, feed: Mapping[str, Any], action: Callable[[Executable, list[Array]], T]) -> T:
        if self._archive is not None:
            self._archive.expect_unchanged()
        names, arrays = self._inputs.arrays(feed)
        request = (names, *[array.shape for array in arrays])
        entry = None
        if route := self._routes.get(request):
            key, contents = route
            if not contents or all(arrays[position].tobytes() == data for position, data in contents):
                entry = self._store.entries.get(key)
        if entry is None:
            entry = self._route(request, arrays, self._router.serve)
        while True:
            entry.last_used = next(self._store.clock)
            assert entry.executable is not None
            try:
                return action(entry.executable, arrays)
            except CheckFailed as failure:
                entry = self._route(request, arrays, partial(self._router.recover, failure, entry))

    def _route(
        self, request: tuple[Any, ...], arrays: list[Array], find: Callable[[Sizes, Mapping[str, Array]], Entry]
    ) -> Entry:
        names, *shapes = request
        for name, shape in zip(names, shapes):
            self._inputs.narrowed(name, shape)
        with self._compiling():
            entry = find(dict(zip(names, shapes)), dict(zip(names, arrays)))
        variant = entry.variant
        assert variant is not None
        if len(self._routes) >= MOST_ROUTES:
            self._routes.clear()
        contents = tuple((names.index(name), array.tobytes()) for name, array in variant.signature.values.items())
        self._routes[request] = _Route(variant.key, contents)
        if self._default is None:
            self._outputs = tuple(replace(old, dtype=new.dtype) for old, new in zip(self._outputs, entry.outputs))
        return entry

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._compiler.rest()

    def _profile(self, feed: Mapping[str, Any]) -> list[Timing]:
        return self._execute(feed, lambda executable, arrays: executable.profile(arrays, self._threads))

    def _explain(self, feed: Mapping[str, Any] | None = None) -> Stages:
        """The compiler's stages, built afresh, for the plan that serves `feed` or else for the default one."""
        variant = self._default
        if feed is not None:
            names, arrays = self._inputs.arrays(feed)
            variant = self._route((names, *(array.shape for array in arrays)), arrays, self._router.serve).variant
        if variant is None:
            raise InputError(f"{self._source.label} cannot be compiled until its inputs are given")
        with self._compiling():
            return self._compiler.stages(variant)

    def _without(self, rules: Collection[str]) -> Engine:
        """The same engine, but these rewrite rules never fire."""
        settings = replace(self._settings, may_compile=True, skipped_rules=tuple(sorted(rules)))
        return Engine(self._source, self._options, settings)

    def _rewarm(self, warmed: Iterable[Shapes | None]) -> Engine:
        for shapes in warmed:
            self.warmup(shapes)
        return self


_revived: dict[bytes, Engine] = {}


def _revive(
    identity: bytes, source: Source, options: Options, settings: Settings, path: Path | None, warmed: list[Sizes | None]
) -> Engine:
    engine = _revived.get(identity) or Engine(source, options, settings, Archive(OpenFile.open(path)) if path else None)
    # A pool sends the engine along with every task, so a worker keeps the last few.
    if "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process():
        _revived[identity] = engine
        if len(_revived) > 4:
            del _revived[next(iter(_revived))]
    return engine._rewarm(x for x in warmed if x not in engine._warmed)
