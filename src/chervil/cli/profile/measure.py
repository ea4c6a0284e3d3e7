"""Profiles runs of a model, and sums their launches by layer, by kind of operator and by kernel."""

import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from time import perf_counter
from typing import NamedTuple, TypeVar

from chervil.cli.profile.layers import Layer, SourceLayers
from chervil.cli.terminal import Report
from chervil.devices.timing import Timing
from chervil.ir.dtypes import Array
from chervil.runtime.model import CompiledModel

_MIN_RUNS, _MAX_RUNS = 3, 100
_MAX_READINGS = 4  # of a peak, after the runs
_T = TypeVar("_T")


class Run(NamedTuple):
    began: float
    seconds: float
    timings: list[Timing]


class Profile(NamedTuple):
    report: Report  # its part of `bench`'s
    typical: Run  # that of the median time
    layers: list[Layer]  # one for each of that run's timings
    source: SourceLayers


class _Launch(NamedTuple):
    timing: Timing
    seconds: float  # the median over the runs
    layer: Layer


def measure(model: CompiledModel, feed: Mapping[str, Array], seconds: float) -> Profile:
    device, threads = model.device, model.threads
    source = SourceLayers(model.source_graph(feed), feed)
    names = sorted({"float32", *(x.launch.work.instruction for x in model.profile(feed))} - {""})
    peaks = {name: device.peak_flops(threads, name) for name in names}
    model.run(feed)  # which brings its weights back into the caches
    runs, end = list[Run](), perf_counter() + seconds
    while len(runs) < _MIN_RUNS or (len(runs) < _MAX_RUNS and perf_counter() < end):
        began, timings = perf_counter(), list[Timing]()
        model.run(feed, timings=timings)
        runs.append(Run(began, perf_counter() - began, timings))
    typical = sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
    layers = [source.find(x.launch, x.spans[-1].sizes) for x in typical.timings]
    launches = list(map(_Launch, typical.timings, _medians(typical, runs), layers))
    # Other work, or a slower clock, lowers a reading of a peak. One that a layer has beaten is taken again.
    for attempt in range(_MAX_READINGS):
        for name, rate in peaks.items():
            if not attempt or any(x.timing.operations > rate * x.seconds for x in _using(name, launches)):
                peaks[name] = max(rate, device.peak_flops(threads, name))
    cache = device.cache_bandwidth(threads)
    report = {
        "peak_gflops": peaks["float32"] / 1e9,
        "peak_gbytes_per_second": device.peak_bandwidth(threads) / 1e9,
        "cache_gbytes_per_second": cache and cache / 1e9,
        "instruction_peak_gops": {name: rate / 1e9 for name, rate in peaks.items()},
        "kinds": _kinds(launches, peaks),
        "layers": _slowest_first(_layer(x, peaks) for x in _grouped(launches, _group_of).values()),
        "kernels": _kernels(launches, peaks["float32"]),
    }
    return Profile(report, typical, layers, source)


def _medians(typical: Run, runs: Sequence[Run]) -> list[float]:
    """Each launch's, over the runs that made the same calls. With random numbers, a model may branch otherwise."""

    def calls(run: Run) -> list[tuple[str, int, int]]:
        return [(x.launch.label, x.launch.group, x.calls) for x in run.timings]

    alike = (run.timings for run in runs if calls(run) == calls(typical))
    return [statistics.median(x.seconds for x in samples) for samples in zip(*alike)]


def _using(instruction: str, launches: Sequence[_Launch]) -> list[_Launch]:
    return [x for x in launches if x.timing.launch.work.instruction == instruction]


def _grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> dict[Hashable, list[_T]]:
    groups: dict[Hashable, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _group_of(x: _Launch) -> int:
    return x.timing.launch.group or id(x.timing)


def _slowest_first(rows: Iterable[Report]) -> list[Report]:
    return sorted(rows, key=lambda row: -row["seconds"])


def _nodes(launches: Sequence[_Launch]) -> list[str]:
    return list(dict.fromkeys(node for x in launches for node in x.timing.launch.origin))


def _rates(launches: Sequence[_Launch], peaks: Mapping[str, float]) -> Report:
    """`of_peak` is the time that the operations would take at their instructions' peaks, over the time they took."""
    seconds, timings = sum(x.seconds for x in launches), [x.timing for x in launches]
    operations, nbytes = sum(x.operations for x in timings), sum(x.nbytes for x in timings)
    least = sum(x.operations / peaks[name] for x in timings if (name := x.launch.work.instruction) in peaks)
    return {
        "seconds": seconds,
        "operations": operations,
        "bytes": nbytes,
        "gops": operations / seconds / 1e9 if operations else None,
        "of_peak": least / seconds if least else None,
        "gbytes_per_second": nbytes / seconds / 1e9 if nbytes else None,
    }


def _layer(launches: Sequence[_Launch], peaks: Mapping[str, float]) -> Report:
    main = max(launches, key=lambda x: (x.timing.operations, x.seconds))
    return {
        **main.layer._asdict(),
        "nodes": _nodes(launches),
        "operators": main.timing.launch.label,
        "kernels": list(dict.fromkeys(name for x in launches if (name := x.timing.launch.kernel))),
        "instruction": main.timing.launch.work.instruction or None,
        "calls": main.timing.calls,
        **_rates(launches, peaks),
    }


def _kinds(launches: Sequence[_Launch], peaks: Mapping[str, float]) -> list[Report]:
    return _slowest_first(
        {"name": kind, "layers": len(set(map(_group_of, members))), **_rates(members, peaks)}
        for kind, members in _grouped(launches, lambda x: x.layer.kind).items()
    )


def _kernels(launches: Sequence[_Launch], peak: float) -> list[Report]:
    """By the operations that the model states and the sizes of whole buffers. A host step has only a label."""
    rows = []
    for name, members in _grouped(launches, lambda x: x.timing.launch.kernel or x.timing.launch.label).items():
        seconds = sum(x.seconds for x in members)
        flops, traffic = sum(x.timing.flops for x in members), sum(x.timing.traffic for x in members)
        row = {"name": name, "operators": members[0].timing.launch.label, "nodes": _nodes(members)}
        counts = {"launches": len(members), "seconds": seconds, "flops": flops, "bytes": traffic}
        if seconds:
            rates = {"gflops": flops / seconds / 1e9, "share_of_peak": flops / seconds / peak}
            rows.append(row | counts | rates | {"gbytes_per_second": traffic / seconds / 1e9})
    return _slowest_first(rows)
