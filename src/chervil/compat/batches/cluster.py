"""Runs chunks of rows as Ray tasks. The driver reads and writes, so order is kept and no row is written twice."""

import logging
import socket
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from chervil.compat.batches.rows import Result, RowRunner, Rows, Wiring
from chervil.compat.batches.workers import Job
from chervil.devices import capabilities_of
from chervil.errors import ChervilError, DeviceError, InputError

# isort: split
import ray

_RETRIES = 5
_CHUNKS_A_WORKER = 2  # one runs while the next travels

# In a worker, the runner of the job that it last served.
_runners: dict[bytes, RowRunner] = {}


@contextmanager
def connected(address: str) -> Iterator[None]:
    """To a cluster that is already running."""
    if ray.is_initialized():
        yield
        return
    try:
        if address != "auto":  # Ray would retry for minutes
            place = urlsplit(address if "://" in address else f"//{address}")
            if not place.hostname or not place.port:
                raise ValueError("expected HOST:PORT, ray://HOST:PORT or auto")
            socket.create_connection((place.hostname, place.port), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot connect to Ray at {address!r}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def run_rows(
    job: Job, wiring: Wiring, batch_size: int, columns: Mapping[str, Rows]
) -> tuple[Mapping[str, Result] | ChervilError, str, int]:
    """The task. It also tells which worker it ran on, and how many plans that has built."""
    worker = ray.get_runtime_context().get_worker_id()
    try:
        if job.identity not in _runners:
            _runners.clear()
            _runners[job.identity] = RowRunner(job.engine(), wiring, batch_size)
        runner = _runners[job.identity]
        return runner(columns), worker, runner.engine.stats.compilations
    except ChervilError as error:
        return error, worker, 0  # raised, it would come back inside Ray's own class, with a traceback


class ClusterMapper:
    """Ray runs a task again if its worker or its machine dies."""

    def __init__(self, job: Job, wiring: Wiring, batch_size: int, threads: int) -> None:
        self.compilations: dict[str, int] = {}  # by worker
        self._arguments = ray.put(job), ray.put(wiring), batch_size
        self._needs = {"CPU": threads}
        device = job.options.device  # each worker resolves "auto" for itself
        if device != "auto" and not capabilities_of(device).is_host and ray.cluster_resources().get("GPU"):
            self._needs["GPU"] = 1
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if 0 < (max_cpus := max(machine.get("CPU", 0) for machine in machines)) < threads:
            raise InputError(
                f"each worker is to have {threads} threads, but no machine has more than {max_cpus:.0f} CPUs"
            )
        resources = {"num_cpus": threads, "num_gpus": self._needs.get("GPU", 0)}
        self._task: Any = ray.remote(**resources, max_calls=0, max_retries=_RETRIES)(run_rows)

    def __call__(self, chunks: Iterator[Mapping[str, Rows]]) -> Iterator[Mapping[str, Result]]:
        running: deque[Any] = deque()
        try:
            for chunk in chunks:
                running.append(self._task.remote(*self._arguments, chunk))
                while len(running) > _CHUNKS_A_WORKER * self._workers():
                    yield self._result(running.popleft())
            while running:
                yield self._result(running.popleft())
        finally:
            for task in running if ray.is_initialized() else ():
                ray.cancel(task)

    def _workers(self) -> int:
        """Asked anew, since a cluster may grow."""
        resources = ray.cluster_resources()
        return int(max(1, min(resources.get(name, 0) // amount for name, amount in self._needs.items())))

    def _result(self, task: Any) -> Mapping[str, Result]:
        try:
            results, worker, self.compilations[worker] = ray.get(task)
        except ray.exceptions.RayError as error:
            cause = str(getattr(error, "cause", None) or error).strip().splitlines()
            advice = "; install chervil[ray] on every machine" * ("No module named" in str(error))
            raise DeviceError(f"a Ray worker failed: {cause[-1 if advice else 0]}{advice}") from None
        if isinstance(results, ChervilError):
            raise results
        return dict(results)
