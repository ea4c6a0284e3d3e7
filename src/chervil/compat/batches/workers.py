"""Brings a model to Ray's workers. The first of each kind compiles it, and the others load what that one saved."""

import os
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from chervil.api.engine import Engine, compiled_model
from chervil.compat.batches.rows import Ports
from chervil.devices import open_device
from chervil.devices.device import OpenOptions
from chervil.errors import DeviceError, InputError, UnsupportedError
from chervil.formats.chv import Archive, is_chv
from chervil.formats.files import Blob, OpenFile
from chervil.formats.source import ModelLike, Source, open_source
from chervil.installing import missing_extra
from chervil.ir.dtypes import Array
from chervil.runtime.calibration import ranges_for
from chervil.runtime.model import CompiledModel
from chervil.runtime.options import Options, Settings
from chervil.version import __version__

try:
    import ray
except ImportError as error:
    raise UnsupportedError(missing_extra("Ray", "ray", error)) from None

# A worker that has not been heard from for this long is taken for dead, and another compiles in its place.
_LEASE_SECONDS = 10.0


class Coordinator:
    """An actor that knows, for each kind of worker, who is compiling or what was compiled."""

    def __init__(self) -> None:
        self._leases: dict[str, tuple[bytes, float]] = {}
        self._saved: dict[str, Array] = {}

    def claim(self, kind: str, worker: bytes) -> Array | bool:
        """The saved engine, or else whether this worker is the one to compile. Asking again renews that."""
        if kind in self._saved:
            return self._saved[kind]
        holder, until = self._leases.get(kind, (worker, 0.0))
        if is_free := holder == worker or time.monotonic() > until:
            self._leases[kind] = worker, time.monotonic() + _LEASE_SECONDS
        return is_free

    def finish(self, kind: str, saved: Array | None) -> None:
        self._leases.pop(kind, None)
        if saved is not None:
            self._saved[kind] = saved


class Job:
    """A model and its options. The files go through Ray's object store, so workers need no shared disk."""

    def __init__(self, model: "ModelLike | Engine", options: Mapping[str, Any]) -> None:
        source, self.options = _resolved(model, dict(options))
        parsed = source.model()  # it also finds the weights' files
        parsed.check(self.options.outputs)
        outputs = self.options.outputs or [info.name for info in parsed.outputs]
        self.ports = Ports(parsed.inputs, parsed.optional_inputs, outputs)
        self.identity = os.urandom(16)
        self._format, self._label, self._locations = source.format, source.label, list(source.external)
        self._version = __version__
        self._files = ray.put([np.frombuffer(blob.read(), np.uint8) for blob in source.blobs])
        self._coordinator: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Coordinator).remote()

    def engine(self) -> Engine:
        """In a worker. It has as many threads as Ray granted CPUs."""
        if self._version != __version__:
            raise DeviceError(f"a worker has Chervil {__version__}, but the driver has {self._version}")
        settings = Settings(threads=max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1))))
        kind = str(open_device(self.options.device, OpenOptions(self.options.memory_budget)).target)
        worker = os.urandom(16)
        while (answer := ray.get(self._coordinator.claim.remote(kind, worker))) is False:
            time.sleep(0.2)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path, saved = Path(folder, "engine.chv"), None
            if answer is not True:
                answer.tofile(path)
                archive = Archive(OpenFile.open(path))  # it stays open when its name is gone
                source = replace(Source.from_archive(archive), label=self._label)
                return Engine(CompiledModel(source, self.options, settings, archive))
            try:
                with self._renewing(kind, worker):
                    main, *external = (Blob.of_bytes(data.data) for data in ray.get(self._files))
                    source = Source(self._format, self._label, main, dict(zip(self._locations, external)))
                    engine = Engine(CompiledModel(source, self.options, settings))
                    engine.save(path)
                    saved = np.fromfile(path, np.uint8)
            finally:
                ray.get(self._coordinator.finish.remote(kind, saved))
        return engine

    @contextmanager
    def _renewing(self, kind: str, worker: bytes) -> Iterator[None]:
        is_done = threading.Event()

        def renew() -> None:
            while not is_done.wait(_LEASE_SECONDS / 10):
                self._coordinator.claim.remote(kind, worker)

        (thread := threading.Thread(target=renew, daemon=True)).start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()


def _resolved(model: "ModelLike | Engine", options: dict[str, Any]) -> tuple[Source, Options]:
    """Nothing is compiled here, since the driver may lack the workers' device."""
    calibration, kept = options.pop("calibration", None), {}
    if unknown := options.keys() - (Options.__dataclass_fields__.keys() - {"ranges"}):
        raise InputError(f"{min(unknown)!r} is not an option for Ray's workers; their threads follow num_cpus")
    if isinstance(model, Engine):
        source, kept = compiled_model(model).source, asdict(compiled_model(model).options)
    else:
        source = open_source(model)
        if source.path and is_chv(source.path):
            kept = Archive(OpenFile.open(source.path)).index["options"]
    chosen = Options(**kept | options)
    if calibration is not None or chosen.precision != kept.get("precision"):
        chosen.ranges = ranges_for(source, calibration, chosen, Settings())
    return source, chosen
