"""The engine: a model, its options and its plans."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from chervil.devices import is_xla, open_device
from chervil.devices.device import Timing
from chervil.errors import InputError, UnsupportedError
from chervil.formats.chv import Archive
from chervil.formats.files import OpenFile
from chervil.formats.model import TensorInfo
from chervil.formats.source import Source
from chervil.ir.dtypes import OBJECT
from chervil.ir.graph import RANK_SUFFIX, CheckFailed
from chervil.runtime.cache import saving
from chervil.runtime.cache.disk import Cache, kept
from chervil.runtime.cache.plan_store import Entry, PlanStore
from chervil.runtime.cache.serialize import Record
from chervil.runtime.compile.compiler import Compiler, Stages
from chervil.runtime.compile.precision import Precision, Ranges, expect_precision
from chervil.runtime.options import Options, Shapes, checked_path, checked_shapes, expect_for_xla
from chervil.runtime.request.inputs import Data, Inputs, Sizes, unboxed
from chervil.runtime.request.signatures import Pairs
from chervil.runtime.run.router import Router
from chervil.runtime.run.state import RestartWarning, State, Step, checked_pairs, may_grow, variable_pairs

if TYPE_CHECKING:
    from chervil.devices.gpu.driver import Driver
    from chervil.devices.gpu.executable import GpuExecutable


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
    finds_ranges: str = ""  # the precision whose calibration the engine serves

    def keep(self, key: str, find: Callable[[], Record]) -> Record:
        return kept(Cache(self.cache_dir, 1) if self.may_compile else None, key, find)


class Engine:
    """A compiled model, made by `chervil.compile` or `chervil.load`. Any number of threads may use it at once."""

    def __init__(self, source: Source, options: Options, settings: Settings, archive: Archive | None = None) -> None:
        self._source, self._options, self._settings, self._archive = source, options, settings, archive
        self._device = open_device(options.device, options.memory_budget, options.precision, settings.keep)
        expect_precision(options.precision, self._device.target)
        if is_xla(self.device):
            expect_for_xla(options, settings.threads, self._device.default_threads())
        self._threads = settings.threads or self._device.default_threads()
        cache = Cache(settings.cache_dir, self._threads) if settings.may_compile else None
        if options.tune:
            from chervil.runtime.tuning import tuned

            self._device = tuned(self._device, cache, archive, self._threads)
        self._driver: Driver | None = getattr(self._device, "driver", None)
        precision = Precision(options.precision, Ranges(options.ranges or {}), settings.finds_ranges, options.winograd)
        self._compiler = Compiler(source, self._device, settings.skipped_rules, options.strict, precision)
        self._warmed: list[Sizes | None] = []
        self._identity = os.urandom(16)
        fits = archive is not None and saving.fits(archive, self._device, must=not settings.may_compile)
        with self._compiling():
            self._store = PlanStore(self._compiler, options, cache, archive if fits else None)
            required, optional, outputs = self._store.declared
            self._inputs = Inputs(required, optional, options.shapes, self._driver)
            self._router = Router(self._store, self._inputs, options)
            self._first = first = self._router.start()
        # The default plan, if the types of its outputs hold for every run.
        self._default = None if first is None or first.unranked or "observed" in first.record else first
        self._declared_outputs = {info.name: info for info in outputs}
        self._state_routers: dict[tuple[Pairs, Pairs], Router] = {((), ()): self._router}
        self._restarts = RestartWarning(source.label, self._inputs)

    @property
    def device(self) -> str:
        """The name of the device that it runs on, which tells what "auto" chose."""
        return self._device.name

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The inputs that a run must give. A dynamic size is its name, or None if it has none."""
        return tuple(self._inputs.accepted[name] for name in self._inputs.required)

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """The outputs. A dynamic size is an expression over the inputs' sizes, as text, or None if data decides it."""
        plans = [entry.outputs for entry in list(self._store.entries.values())]
        infos = []
        for name in self._options.outputs or self._declared_outputs:
            info = self._declared_outputs.get(name, TensorInfo(name, OBJECT, None))
            if self._first and name in self._first.unranked:
                info = replace(info, shape=None)
            elif self._first and "observed" not in self._first.record:
                info = replace(TensorInfo.of(name, self._first.outputs[name]), kind=info.kind)
            elif self._first and info.shape:  # a declared name may claim a relation that data breaks
                info = replace(info, shape=tuple(size if isinstance(size, int) else None for size in info.shape))
            infos.append(next((replace(info, dtype=types[name].dtype) for types in plans if name in types), info))
        return tuple(infos)

    @property
    def stats(self) -> Stats:
        return Stats(self._store.compilations, self._store.cache_hits, self._store.peak_bytes())

    def run(
        self,
        feed: Mapping[str, Any],
        *,
        state: State | None = None,
        timeout: float | None = None,
        as_tensors: bool = False,
    ) -> dict[str, Any]:
        """New arrays by output name, in the model's order. `timeout` is in seconds, and does not count compiling.

        With `as_tensors`, they are Tensors that stay on the engine's device.
        """
        if timeout is not None and not (isinstance(timeout, int | float | np.number) and timeout > 0):
            raise InputError(f"timeout must be a positive number of seconds or None, not {timeout!r}")
        if as_tensors and is_xla(self.device):
            raise UnsupportedError("as_tensors is not supported on XLA, which holds no Tensors; its outputs are arrays")
        if state is None:
            self._restarts.note(feed)
            if not as_tensors:
                return self._run(feed, timeout)
            return self._run_leaving(feed, timeout, None, as_tensors=True)
        if not isinstance(state, State) or state._inputs is not self._inputs:
            raise InputError("state must come from this engine's method `state`")
        if not state._busy.acquire(blocking=False):
            raise InputError("this state is in use by another run; each thread needs its own")
        try:
            if as_tensors or self._driver is not None:
                return self._run_leaving(feed, timeout, state, as_tensors)
            step = Step(state, feed)
            return step.finish(self._execute(state._router, step.names, step.arrays, timeout, None, step)[1])
        finally:
            state._busy.release()

    def state(self, pairs: Mapping[str, str] | None = None) -> State:
        """A new, empty state, through which each of these outputs is the given input of the next run.

        Without pairs, it carries the model's own variables.
        On the CPU, an output that is its input with more concatenated to it grows in place. On a GPU, the tensors stay
        on the device.
        """
        outputs, variables = {info.name: info for info in self.outputs}, variable_pairs(pairs, self._inputs)
        pairs = {} if pairs is None else checked_pairs(pairs, self._inputs, outputs, self._default)
        growing = tuple(sorted(pair for pair in pairs.items() if may_grow(*pair, self._inputs, self._default)))
        if self.device != "cpu":  # only the CPU appends in place
            growing = ()
        if (key := (growing, tuple(variables.items()))) not in self._state_routers:
            options = replace(self._options, outputs=[*outputs, *variables]) if variables else self._options
            router = Router(self._store, self._inputs, options, growing)
            with self._compiling():
                router.start()
                if variables:  # the first run takes them as constants, and later ones as inputs
                    Router(self._store, self._inputs.requiring(variables.values()), options, growing).start()
            self._state_routers[key] = router
        return State(pairs | variables, self._inputs, self._default, self._state_routers[key])

    def warmup(self, shapes: Shapes | Iterable[Shapes] | None = None) -> None:
        """Compile ahead for these input shapes: their bucket's plan if there are buckets, else a static plan.

        Without shapes, compile the plan of each listed bucket. These plans stay in memory.
        """
        requests = [shapes] if isinstance(shapes, Mapping) or not isinstance(shapes, Iterable) else shapes
        completed = [None if shapes is None else self._inputs.completed(checked_shapes(x)) for x in requests]
        with self._compiling():
            for sizes in completed:
                self._router.warm(sizes)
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
        options = asdict(self._options)
        if options["ranges"] is None:  # so that releases without int8 open the file
            del options["ranges"]
        if options["winograd"]:  # likewise
            del options["winograd"]
        saving.save(Path(checked_path(path, "the file to save")), self._store, options, self._warmed)

    def __repr__(self) -> str:
        return f"<Engine for {self._source.label} on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """For process pools. The other process opens the same files and finds the plans in the cache."""
        path = self._archive.file.path if self._archive and self._archive.file.is_at_path() else None
        settings = self._settings if path else replace(self._settings, may_compile=True)
        return _revive, (self._identity, self._source, self._options, settings, path, self._warmed)

    def _run(
        self, feed: Mapping[str, Any], timeout: float | None = None, stop: Callable[[], bool] | None = None
    ) -> dict[str, Any]:
        names, arrays = self._inputs.arrays(feed)
        return self._execute(self._router, names, arrays, timeout, stop, None)[1]

    def _run_leaving(
        self, feed: Mapping[str, Any], timeout: float | None, state: State | None, as_tensors: bool
    ) -> dict[str, Any]:
        """A run that leaves the state's outputs on the device, and with `as_tensors` the others too."""
        from chervil.eager import tensor_io

        step = None if state is None else Step(state, feed)
        names, arrays = (step.names, step.arrays) if step else self._inputs.arrays(feed)
        router, fed_back = (self._router, {}) if state is None else (state._router, state._pairs)
        stays = None if self._driver is None else lambda name: as_tensors or name in fed_back
        entry, outputs = self._execute(router, names, arrays, timeout, None, step, stays)
        if self._driver is not None and self._driver.dlpack_device:
            tensor_io.give_back(feed, self._driver)
        if step:
            outputs = step.finish(outputs)
        if not as_tensors:
            return outputs
        objects = [name for name in outputs if entry.outputs[name].dtype == OBJECT]
        return tensor_io.as_tensors(outputs, objects, self.device, self._driver)

    def _execute(
        self,
        router: Router,
        names: tuple[str, ...],
        arrays: list[Data],
        timeout: float | None,
        stop: Callable[[], bool] | None,
        step: Step | None,
        stays: Callable[[str], bool] | None = None,
    ) -> tuple[Entry, dict[str, Any]]:
        if self._archive is not None:
            self._archive.expect_unchanged()
        entry = router.find(names, arrays)
        misses: Counter[str] | None = None
        while True:
            assert entry.executable is not None
            inputs: list[Any] = step.arrange(entry) if step else arrays  # only a GPU's are ever on a device
            results: list[Any]
            try:
                if stays is None:
                    results = entry.executable.run(inputs, self._threads, timeout, stop)
                else:
                    executable, staying = cast("GpuExecutable", entry.executable), list(map(stays, entry.names))
                    results = executable.run_on_device(inputs, self._threads, timeout, staying)
            except CheckFailed as failure:
                entry = router.recover(failure, entry, names, arrays, misses := misses or Counter())
                continue
            entry.has_run, outputs = True, dict(zip(entry.names, results))
            for name in entry.unranked:
                outputs[name] = _trimmed(outputs[name], outputs.pop(name + RANK_SUFFIX).shape[0])
            return entry, {name: unboxed(x) for name, x in outputs.items()} if entry.gives_objects else outputs

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._compiler.rest()

    def _profile(self, feed: Mapping[str, Any]) -> list[Timing]:
        self._run(feed)  # finds the plan whose checks hold
        names, arrays = self._inputs.arrays(feed)
        executable = self._router.find(names, arrays).executable
        assert executable is not None
        return executable.profile(cast("list[Any]", arrays), self._threads)

    def _explain(self, feed: Mapping[str, Any] | None = None) -> Stages:
        """The compiler's stages, built afresh, for the plan that serves `feed` or else for the default one."""
        entry = self._first if feed is None else self._router.find(*self._inputs.arrays(feed))
        if entry is None or entry.variant is None or self._compiler.needs_sizes(entry.variant):
            raise InputError(f"{self._source.label} cannot be compiled until its inputs are given")
        with self._compiling():
            return self._compiler.stages(entry.variant)

    def _without(self, rules: Collection[str]) -> Engine:
        """The same engine, but these rewrite rules never fire."""
        settings = replace(self._settings, may_compile=True, skipped_rules=tuple(sorted(rules)))
        return Engine(self._source, self._options, settings)

    def _rewarm(self, warmed: Iterable[Shapes | None]) -> Engine:
        for shapes in warmed:
            self.warmup(shapes)
        return self


def _trimmed(x: Data, rank: int) -> Data:
    """Without the axes of size 1 that follow the real ones."""
    return x.reshape(x.shape[:rank]) if isinstance(x, np.ndarray) else replace(x, shape=x.shape[:rank])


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
