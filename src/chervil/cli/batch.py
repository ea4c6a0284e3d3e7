"""`chervil run --batch`."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from chervil.cli import terminal
from chervil.cli.feeds import FeedOptions, make_feed, split_argument
from chervil.cli.placement import Placement, describe_device
from chervil.cli.terminal import Report
from chervil.compat.batches.rows import Ports, RowRunner, Wiring
from chervil.errors import InputError
from chervil.formats.building.messages import blaming
from chervil.frozen import frozen

if TYPE_CHECKING:
    from chervil.compat.batches.parquet import Mapper, Table


@frozen
class Request:
    model: str
    table: Path
    output: Path
    columns: Sequence[str]
    batch_size: int
    address: str | None
    feed: FeedOptions
    tensors: Sequence[str] | None


def report(request: Request, placement: Placement) -> Report:
    from chervil.compat.batches.parquet import Table

    table = Table(request.table)
    table.expect_apart(request.output)
    return (_run_locally if request.address is None else _run_on_ray)(request, placement, table)


def show(report: Report) -> None:
    terminal.table(["New column", "Type"], [(x["name"], x["type"]) for x in report["columns"]])
    if report["device"]:
        terminal.show_device(report["device"])
    else:
        terminal.say(f"Ray: {report['workers']} workers, {report['compilations']} plans built")
    terminal.say(f"Wrote {report['rows']:,} rows to {report['file']} in {terminal.duration(report['seconds'])}")


def _run_locally(request: Request, placement: Placement, table: "Table") -> Report:
    engine = placement.open(request.model, outputs=request.tensors)
    wiring = _wiring(request, Ports.of(engine))
    written = _transform(request, table, wiring, partial(map, RowRunner(engine, wiring, request.batch_size)))
    return written | {"device": describe_device(engine), "workers": 1, "compilations": engine.stats.compilations}


def _run_on_ray(request: Request, placement: Placement, table: "Table") -> Report:
    from chervil.compat.batches.cluster import ClusterMapper, connected
    from chervil.compat.batches.workers import Job

    given = asdict(placement) | {"outputs": request.tensors, "threads": None}
    options = {name: x for name, x in given.items() if x is not None}
    with connected(str(request.address)):
        job = Job(request.model, options)
        wiring = _wiring(request, job.ports)
        mapper = ClusterMapper(job, wiring, request.batch_size, placement.threads or 1)
        written = _transform(request, table, wiring, mapper)
    counts = mapper.compilations
    return written | {"device": None, "workers": len(counts), "compilations": sum(counts.values())}


def _wiring(request: Request, ports: Ports) -> Wiring:
    columns = {}
    for argument in request.columns:
        name, column = split_argument(argument, ports.names)
        if name is None and len(ports.required) != 1:
            raise InputError(f"--column {argument}: say which input it feeds, as in NAME={argument}")
        columns[name or ports.required[0].name] = column
    return Wiring(ports, columns, make_feed([], [*ports.required, *ports.optional], request.feed).arrays)


def _transform(request: Request, table: "Table", wiring: Wiring, mapper: "Mapper") -> Report:
    from chervil.compat.batches.parquet import transform

    with blaming(request.table):
        columns = wiring.fed_from(table.schema.names)
    started, progress = time.perf_counter(), partial(terminal.stage, "rows", total=table.rows)
    progress(0)
    schema = transform(table, request.output, columns, request.batch_size, mapper, progress)
    added = [{"name": x.name, "type": str(x.type)} for x in list(schema)[len(table.schema) :]]
    return {"rows": table.rows, "columns": added, "file": str(request.output), "seconds": time.perf_counter() - started}
