"""Finds what the compiler would produce: in memory, then in a saved engine, then in the cache, else by compiling."""

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, TypeAlias

from chervil.devices.executable import Executable
from chervil.errors import ModelError, UnsupportedError
from chervil.formats.chv import Archive
from chervil.formats.model import NeedsSizes, NeedsValues, TensorInfo
from chervil.ir.dtypes import OBJECT
from chervil.ir.graph import RANK_SUFFIX, Graph, TensorType, TypeMismatch
from chervil.ir.plan import describe_cpu_fallbacks
from chervil.runtime.cache.blobs import BlobPool
from chervil.runtime.cache.digests import remember_digests
from chervil.runtime.cache.disk import Cache, Damaged
from chervil.runtime.cache.serialize import Blobs, Record, decode, encode, plan_from_record
from chervil.runtime.compile.compiler import Compiler
from chervil.runtime.options import Options
from chervil.runtime.request.growth import InPlaceGrowth, grown_outputs, growth_of
from chervil.runtime.request.signatures import Variant, show_sizes
from chervil.runtime.request.size_hints import SizeHints, size_hints

if TYPE_CHECKING:
    from chervil.runtime.compile.workers import Workers

_Maker: TypeAlias = Callable[["Workers"], tuple[Record, Blobs]]
# Of the entries that are not pinned, the least recently used is evicted beyond this many.
MAX_ENTRIES = 32


@dataclass(eq=False)
class Entry:
    """A record with its blobs, and with its executable if it is a plan."""

    record: Record
    blobs: Blobs = field(default_factory=dict)
    variant: Variant | None = None
    executable: Executable | None = None
    outputs: dict[str, TensorType] = field(default_factory=dict)
    names: tuple[str, ...] = ()  # of the results; a model may list an output twice
    growths: Sequence[InPlaceGrowth] = ()
    gives_objects: bool = False
    unranked: tuple[str, ...] = ()  # the outputs whose rank depends on data
    has_run: bool = False
    last_used: int = 0
    is_pinned: bool = False

    def size_hints(self) -> SizeHints:
        return SizeHints(*decode(self.record["hints"]))


class PlanStore:
    """Reading `entries` takes no lock, so a thread that compiles holds up only those that must compile too.

    `archive` is a saved engine whose records fit this compiler. Without a `cache`, nothing may be compiled.
    """

    def __init__(
        self, compiler: Compiler, options: Options, cache: Cache | None, archive: Archive | None, pool: BlobPool
    ) -> None:
        self.compiler, self.cache, self.archive = compiler, cache, archive
        self.entries: dict[str, Entry] = {}
        self.clock = count(1)
        self.compilations = self.cache_hits = self._peak_bytes = 0
        self._pool = pool
        self._reported: set[str] = set()
        self._locks: dict[int, threading.RLock] = {}
        # Which weight files a model has is known only from its main file, so that alone names the first record.
        source = compiler.source
        remember_digests([source.main], cache)
        self._scope = f"{source.kind} {source.main.digest}"
        declared = self._find("declared", lambda _: self._declare())
        declared.is_pinned = True
        try:
            source.attach(declared.record["external"])
        except ModelError:
            compiler.model()  # the reader says what is missing, or finds that the weights now lie in other files
        source.seal()
        remember_digests(source.external.values(), cache)
        # The other options act through the signature.
        target, precision = compiler.device.target, compiler.precision.key
        self._scope = f"{source.digest} {target} {precision} {options.strict} {options.tune} {compiler.skipped_rules}"
        self.declared: tuple[tuple[TensorInfo, ...], ...] = decode(declared.record["ports"])

    def plan(self, variant: Variant) -> Entry:
        """The plan, or a record without one that says what the signature lacks or why it does not fit."""
        return self._find(variant.key, partial(self._compile, variant), variant)

    def outline(self, variant: Variant) -> Entry:
        """Like `plan`, but it stops when the types of the outputs are known."""
        return self._find(f"outline {variant.key}", lambda _: self._outline(variant), variant)

    def check(self, outputs: Sequence[str] | None) -> None:
        """Raise the errors that no signature would cure."""

        def make(workers: object) -> tuple[Record, Blobs]:
            self.compiler.model().check(outputs)
            return {"checked": True}, {}

        self._find(f"check {outputs!a}", make).is_pinned = True

    def has(self, variant: Variant) -> bool:
        saved = self.archive.index["records"] if self.archive else ()
        return variant.key in self.entries or variant.key in saved

    def peak_bytes(self) -> int:
        if (counted := self.compiler.device.peak_bytes) is not None:
            return counted
        entries = list(self.entries.values())
        constants = {key: blob.size for x in entries for key, blob in x.blobs.items() if key != x.record["code"]}
        working = sum(entry.executable.peak_bytes for entry in entries if entry.executable)
        self._peak_bytes = max(self._peak_bytes, sum(constants.values()) + working)
        return self._peak_bytes

    def _find(self, key: str, make: _Maker, variant: Variant | None = None) -> Entry:
        entry = self.entries.get(key)
        if entry is None:
            # A lock for each process: a fork may copy one that another thread holds.
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                entry = self.entries.get(key)
                if entry is None:
                    entry = self._read(key) or self._make(key, make, variant)
                    entry.variant = variant
                    self._insert(key, entry)
        entry.last_used = next(self.clock)
        return entry

    def _read(self, key: str) -> Entry | None:
        entry = None
        if self.archive and (record := self.archive.index["records"].get(key)):
            self.archive.expect_unchanged()
            entry = Entry(record, {digest: self.archive.mapped(digest) for digest in record.get("blobs", ())})
            self._pool.share(entry.blobs)
        elif self.cache and (record := self.cache.get(f"{self._scope} {key}")):
            with suppress(Damaged):
                fill = partial(self.cache.fill, record.pop("checksums", {}))
                entry = Entry(record, self._pool.gather(record["blobs"], fill) if "blobs" in record else {})
        self.cache_hits += entry is not None and "plan" in entry.record
        return entry

    def _make(self, key: str, make: _Maker, variant: Variant | None) -> Entry:
        if self.cache is None:
            shapes = {name: x.shape for name, x in variant.signature.types.items()} if variant else {}
            problem = f"holds no plan for {show_sizes(shapes)}"
            raise UnsupportedError(f"{self.compiler.source.label} {problem}, and was loaded with compile=False")
        from chervil.devices.cpu.host import usable_cores
        from chervil.runtime.compile.workers import Workers

        blobs: Blobs = {}
        with Workers(min(self.cache.threads, usable_cores())) as workers:
            try:
                record, blobs = make(workers)
            except NeedsValues as need:
                record = {"needs_values": need.names}
            except NeedsSizes:
                record = {"needs_sizes": True}
            except TypeMismatch as error:
                # The same model may come under another name next time.
                record = {"mismatch": str(error).removeprefix(f"{self.compiler.source.label}: ")}
            self.compiler.files.expect_unchanged()
            self.cache.put(f"{self._scope} {key}", record, blobs, workers.finish)
        return Entry(record, blobs)

    def _insert(self, key: str, entry: Entry) -> None:
        if "plan" in entry.record:
            plan, code = plan_from_record(entry.record, entry.blobs)
            entry.executable = self.compiler.device.load(plan, code)
            if plan.fallbacks and (fallbacks := describe_cpu_fallbacks(plan)) not in self._reported:
                self._reported.add(fallbacks)
                where = f"{self.compiler.source.label} does not run wholly on {self.compiler.device.target.device}"
                warnings.warn(f"{where}. The CPU runs {fallbacks}", RuntimeWarning, stacklevel=2)
            for message in [x for x in plan.warnings if x not in self._reported]:
                self._reported.add(message)
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            entry.outputs = {port.name: port.type for port in plan.outputs}
            entry.names = tuple(port.name for port in plan.outputs)
            entry.gives_objects = any(x.dtype == OBJECT for x in entry.outputs.values())
            assert entry.variant is not None
            entry.growths = [growth_of(entry.variant, *group) for group in decode(entry.record["groups"])]
            entry.outputs |= grown_outputs(entry.variant, entry.growths)
        elif "outputs" in entry.record:
            entry.outputs = dict(decode(entry.record["outputs"]))
        entry.unranked = tuple(name for name in entry.outputs if name + RANK_SUFFIX in entry.outputs)
        evictable = {key: entry.last_used for key, entry in self.entries.items() if not entry.is_pinned}
        if len(evictable) >= MAX_ENTRIES:
            self.peak_bytes()
            del self.entries[min(evictable, key=evictable.__getitem__)]
        self.entries[key] = entry

    def _declare(self) -> tuple[Record, Blobs]:
        try:
            model = self.compiler.model()
        except TypeMismatch as error:  # no signature is at fault, so it is not recorded as one's
            raise ModelError(str(error)) from None
        ports = encode((model.inputs, model.optional_inputs, model.outputs))
        return {"ports": ports, "external": list(self.compiler.source.external)}, {}

    def _outline(self, variant: Variant) -> tuple[Record, Blobs]:
        graph = self.compiler.graph(variant)
        outputs = [(name, x.type) for name, x in zip(graph.output_names, graph.outputs)]
        return {"outputs": encode(outputs), "hints": encode(size_hints(graph)), **_speculation(graph, variant)}, {}

    def _compile(self, variant: Variant, workers: "Workers") -> tuple[Record, Blobs]:
        from chervil.runtime.cache.building import build_plan

        def on_graph(graph: Graph) -> None:
            if not notes:
                notes["hints"] = encode(size_hints(graph))
            notes.update(_speculation(graph, variant))

        assert self.cache is not None
        notes: Record = {}
        record, blobs = build_plan(self.compiler, variant, on_graph, self.cache, self._pool, workers)
        self.compilations += 1
        return record | notes, blobs


def _speculation(graph: Graph, variant: Variant) -> Record:
    """The field "observed" is only for a graph that speculates, or whose observations proved to be all there can be."""
    observed = variant.signature.observed
    return {"observed": observed} if observed or any(node.speculates for node in graph.effects) else {}
