"""A model on a device, with its plans. This is the interface that `api/`, `eager/`, `compat/` and `cli/` build on."""

from __future__ import annotations

import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from chervil.devices import open_device
from chervil.devices.device import Device, OpenOptions, TuneOptions
from chervil.devices.executable import Data, RunContext, profile
from chervil.devices.timing import Timing
from chervil.errors import InputError, UnsupportedError
from chervil.formats.chv import Archive
from chervil.formats.files import OpenFile
from chervil.formats.model import TensorInfo
from chervil.formats.source import Source
from chervil.ir.dtypes import OBJECT
from chervil.ir.graph import RANK_SUFFIX, CheckFailed, Graph
from chervil.runtime.cache import saving
from chervil.runtime.cache.blobs import BlobPool
from chervil.runtime.cache.disk import Cache, memoized
from chervil.runtime.cache.plan_store import Entry, PlanStore
from chervil.runtime.compile.compiler import Compiler, Stages
from chervil.runtime.compile.precision import Precision, Ranges, expect_precision
from chervil.runtime.compile.progress import report_progress
from chervil.runtime.options import Options, Settings, Shapes, checked_path, checked_shapes
from chervil.runtime.request.inputs import Inputs, Sizes, is_borrowed
from chervil.runtime.request.objects import unboxed
from chervil.runtime.request.signatures import Pairs
from chervil.runtime.run.pairs import checked_pairs, may_grow, variable_pairs
from chervil.runtime.run.router import Router
from chervil.runtime.run.state import CarriedState, StateStep


class CompiledModel:
    """Any number of threads may use it at once: what belongs to one run is in a `RunContext` and a `CarriedState`.

    `state` maps the declared outputs' names to the pairs of a state. That state's plan is then the default one.
    Models with one `pool` share the packed weights that they have in common.
    """

    def __init__(
        self,
        source: Source,
        options: Options,
        settings: Settings,
        archive: Archive | None = None,
        state: Callable[[list[str]], Mapping[str, str]] | None = None,
        pool: BlobPool | None = None,
    ) -> None:
        self.source, self.options, self._settings, self.archive = source, options, settings, archive
        self.device = _open(options, settings)
        self.threads = settings.threads or self.device.default_threads()
        cache = Cache(settings.cache_dir, self.threads) if settings.may_compile else None
        if options.tune:
            progress, saved = partial(report_progress, "tuning"), saving.saved_target(archive) if archive else None
            tuning = TuneOptions(self.threads, partial(memoized, cache), progress, bool(cache), saved)
            self.device = self.device.tuned(tuning)
        precision = Precision(options.precision, Ranges(options.ranges or {}), settings.finds_ranges, options.winograd)
        self._compiler = Compiler(source, self.device, settings.skipped_rules, options.strict, precision)
        self._warmed: list[Sizes | None] = []
        self._identity, self._plain_context = os.urandom(16), RunContext(self.threads)
        fits = archive is not None and saving.fits(archive, self.device, must=not settings.may_compile)
        with self._compiling():
            self.store = PlanStore(
                self._compiler, options, cache, archive if fits else None, BlobPool() if pool is None else pool
            )
            required, optional, outputs = self.store.declared
            self.inputs = Inputs(required, optional, options.shapes, self.device)
            self._router = router = Router(self.store, self.inputs, options)
            pairs = state([info.name for info in outputs]) if state else {}
            if growing := self._growing(pairs, None):
                router = Router(self.store, self.inputs, options, growing)
            self._first = first = router.start()
        # The default plan, if the types of its outputs hold for every run.
        self.default = None if first is None or first.unranked or "observed" in first.record else first
        self._declared_outputs = {info.name: info for info in outputs}
        self._state_routers: dict[tuple[Pairs, Pairs], Router] = {((), ()): self._router}
        self._state_routers[self._growing(pairs, self.default), ()] = router

    def outputs(self) -> tuple[TensorInfo, ...]:
        plans = [entry.outputs for entry in list(self.store.entries.values())]
        infos = []
        for name in self.options.outputs or self._declared_outputs:
            info = self._declared_outputs.get(name, TensorInfo(name, OBJECT, None))
            if self._first and name in self._first.unranked:
                info = replace(info, shape=None)
            elif self._first and "observed" not in self._first.record:
                info = replace(TensorInfo.of(name, self._first.outputs[name]), kind=info.kind)
            elif self._first and info.shape:  # a declared name may claim a relation that data breaks
                info = replace(info, shape=tuple(size if isinstance(size, int) else None for size in info.shape))
            infos.append(next((replace(info, dtype=types[name].dtype) for types in plans if name in types), info))
        return tuple(infos)

    def run(
        self,
        feed: Mapping[str, Any],
        state: CarriedState | None = None,
        timeout: float | None = None,
        stop: Callable[[], bool] | None = None,
        wrap: Callable[[Data], Any] | None = None,
        stops_between_launches: bool = True,
        timings: list[Timing] | None = None,
    ) -> dict[str, Any]:
        """`stop` cancels the run. With `wrap`, numeric outputs stay on the device, and go through it.

        Without `stops_between_launches`, a GPU keeps its launches in batches, and stops only at the start and in loops.
        The run is profiled if it has `timings` to add to.
        """
        if state is None and wrap is None and timings is None:
            return self._execute(self._router, *self.inputs.arrays(feed), timeout, stop, stops_between_launches)[1]
        with state.lock() if state else nullcontext():
            step = None if state is None else StateStep(state, feed)
            names, arrays = (step.names, []) if step else self.inputs.arrays(feed)
            router, fed_back = (self._router, {}) if state is None else (state.router, state.pairs)
            has_memory = self.device.capabilities.tensors == "device"
            keeps_on_device = (lambda name: wrap is not None or name in fed_back) if has_memory else None
            entry, outputs = self._execute(
                router, names, arrays, timeout, stop, stops_between_launches, step, keeps_on_device, timings
            )
            if self.device.dlpack_device and any(map(is_borrowed, feed.values())):
                self.device.synchronize()  # it may have yet to read another library's memory
            outputs = step.finish(outputs) if step else outputs
        if wrap is None:
            return outputs
        return {name: x if entry.outputs[name].dtype == OBJECT else wrap(x) for name, x in outputs.items()}

    def state(self, pairs: Mapping[str, str] | None = None) -> CarriedState:
        outputs, variables = {info.name: info for info in self.outputs()}, variable_pairs(pairs, self.inputs)
        pairs = {} if pairs is None else checked_pairs(pairs, self.inputs, outputs, self.default)
        growing = self._growing(pairs, self.default)
        if (key := (growing, tuple(variables.items()))) not in self._state_routers:
            options = replace(self.options, outputs=[*outputs, *variables]) if variables else self.options
            router = Router(self.store, self.inputs, options, growing)
            with self._compiling():
                router.start()
                if variables:  # the first run takes them as constants, and later ones as inputs
                    Router(self.store, self.inputs.requiring(variables.values()), options, growing).start()
            self._state_routers[key] = router
        return CarriedState(pairs | variables, self.inputs, self.default, self._state_routers[key], self.device)

    def warmup(self, shapes: Shapes | Iterable[Shapes] | None = None) -> None:
        requests = [shapes] if isinstance(shapes, Mapping) or not isinstance(shapes, Iterable) else shapes
        completed = [None if shapes is None else self.inputs.completed(checked_shapes(x)) for x in requests]
        with self._compiling():
            for sizes in completed:
                self._router.warm(sizes)
                if sizes not in self._warmed:
                    self._warmed.append(sizes)

    def rewarm(self, warmed: Iterable[Sizes | None]) -> Self:
        for shapes in warmed:
            if shapes not in self._warmed:
                self.warmup(shapes)
        return self

    def release(self) -> None:
        self.store.peak_bytes()
        for entry in list(self.store.entries.values()):
            if entry.executable:
                entry.executable.release()

    def save(self, path: str | os.PathLike[str]) -> None:
        if self.archive:
            self.archive.expect_unchanged()
        options = asdict(self.options)
        if options["ranges"] is None:  # `load` refuses an option that it does not know, so defaults are left out
            del options["ranges"]
        if options["winograd"]:
            del options["winograd"]
        saving.save(Path(checked_path(path, "the file to save")), self.store, options, self._warmed)

    def profile(self, feed: Mapping[str, Any]) -> list[Timing]:
        self.run(feed)  # finds the plan whose checks hold
        names, arrays = self.inputs.arrays(feed)
        executable = self._find(names, arrays).executable
        assert executable is not None
        return profile(executable, arrays, self.threads)

    def explain(self, feed: Mapping[str, Any] | None = None) -> Stages:
        """The compiler's stages, built afresh, for the plan that serves `feed` or else for the default one."""
        entry = self._first if feed is None else self._find(*self.inputs.arrays(feed))
        if entry is None or entry.variant is None or self._compiler.needs_sizes(entry.variant):
            raise InputError(f"{self.source.label} cannot be compiled until its inputs are given")
        with self._compiling():
            return self._compiler.stages(entry.variant)

    def source_graph(self, feed: Mapping[str, Any]) -> Graph | None:
        """As the front end reads it, for the plan that serves `feed`."""
        variant = self._find(*self.inputs.arrays(feed)).variant
        with self._compiling():
            return None if variant is None else self._compiler.source_graph(variant)

    def without(self, rules: Collection[str]) -> CompiledModel:
        """The same model, but these rewrite rules never fire."""
        settings = replace(self._settings, may_compile=True, skipped_rules=tuple(sorted(rules)))
        return CompiledModel(self.source, self.options, settings)

    def __reduce__(self) -> tuple[Any, ...]:
        """For process pools. The other process opens the same files and finds the plans in the cache."""
        path = self.archive.file.path if self.archive and self.archive.file.is_at_path() else None
        settings = self._settings if path else replace(self._settings, may_compile=True)
        return _unpickle, (self._identity, self.source, self.options, settings, path, self._warmed)

    def _growing(self, pairs: Mapping[str, str], default: Entry | None) -> Pairs:
        if not self.device.capabilities.appends_in_place:
            return ()
        return tuple(sorted(pair for pair in pairs.items() if may_grow(*pair, self.inputs, default)))

    def _find(self, names: tuple[str, ...], arrays: list[Data]) -> Entry:
        return self._router.find(names, [x.shape for x in arrays], arrays.__getitem__)

    def _execute(
        self,
        router: Router,
        names: tuple[str, ...],
        arrays: list[Data],
        timeout: float | None,
        stop: Callable[[], bool] | None,
        stops_between_launches: bool,
        step: StateStep | None = None,
        keeps_on_device: Callable[[str], bool] | None = None,
        timings: list[Timing] | None = None,
    ) -> tuple[Entry, dict[str, Any]]:
        """With a `step`, the inputs are its own."""
        if self.archive is not None:
            self.archive.expect_unchanged()
        shapes, read = (step.shapes, step.value) if step else ([x.shape for x in arrays], arrays.__getitem__)
        entry = router.find(names, shapes, read)
        if step and step.is_cautious and entry.growths and entry.variant:
            entry = router.cautious(entry.variant, dict(zip(names, shapes)), read)
        misses: Counter[str] | None = None
        while True:
            assert entry.executable is not None
            inputs, context = step.arrange(entry) if step else arrays, self._plain_context
            if timeout is not None or stop or keeps_on_device or timings is not None:
                kept = list(map(keeps_on_device, entry.names)) if keeps_on_device else ()
                context = RunContext(self.threads, timeout, stop, kept, profile=timings is not None)
                context.is_cancellable &= stops_between_launches
            try:
                results = entry.executable.run(inputs, context)
            except CheckFailed as failure:
                entry = router.recover(failure, entry, dict(zip(names, shapes)), read, misses := misses or Counter())
                if step and not failure.check.site:
                    step.is_cautious = True
                continue
            if timings is not None and context.timings:
                timings += context.timings.values()
            entry.has_run, outputs = True, dict(zip(entry.names, results))
            for name in entry.unranked:  # axes of size 1 follow the real ones
                outputs[name] = outputs[name].reshape(outputs[name].shape[: outputs.pop(name + RANK_SUFFIX).shape[0]])
            return entry, {name: unboxed(x) for name, x in outputs.items()} if entry.gives_objects else outputs

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._compiler.release()


def _open(options: Options, settings: Settings) -> Device:
    """The device, once the options are known to suit it."""
    memoize = partial(memoized, Cache(settings.cache_dir, 1) if settings.may_compile else None)
    device = open_device(options.device, OpenOptions(options.memory_budget, options.precision, memoize))
    capabilities = device.capabilities
    expect_precision(options.precision, capabilities.precisions, f"{device.title} ({device.target.description})")
    if options.buckets and not capabilities.has_buckets:
        problem = f"buckets are not supported on {device.title}, which compiles for each shape"
        raise UnsupportedError(f"{problem}; warmup takes shapes")
    if not capabilities.sets_threads and settings.threads not in (None, device.default_threads()):
        problem = f"threads={settings.threads} does not reach {device.title}"
        warnings.warn(f"{problem}: it takes every core in the process's affinity mask", RuntimeWarning, stacklevel=4)
    return device


_unpickled: dict[bytes, CompiledModel] = {}


def _unpickle(
    identity: bytes, source: Source, options: Options, settings: Settings, path: Path | None, warmed: list[Sizes | None]
) -> CompiledModel:
    if (model := _unpickled.get(identity)) is None:
        model = CompiledModel(source, options, settings, Archive(OpenFile.open(path)) if path else None)
    # A process pool sends the model along with every task, so a worker process keeps the last few.
    if "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process():
        _unpickled[identity] = model
        if len(_unpickled) > 4:
            del _unpickled[next(iter(_unpickled))]
    return model.rewarm(warmed)
