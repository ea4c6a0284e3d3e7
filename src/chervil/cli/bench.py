"""`chervil bench`."""

import math
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from chervil.api.engine import compiled_model
from chervil.cli import baselines, terminal
from chervil.cli.agreement import max_error
from chervil.cli.baselines import Runner
from chervil.cli.engines import first_run, model_path, open_resized, start_baseline
from chervil.cli.feeds import FeedOptions
from chervil.cli.placement import Placement, describe_device
from chervil.cli.profile import files, text, trace
from chervil.cli.profile.measure import measure
from chervil.cli.terminal import Report, duration
from chervil.devices import capabilities_of
from chervil.errors import InputError

_MAX_PROFILE_SECONDS = 1.0


def report(
    model: str,
    options: FeedOptions,
    against: Sequence[str],
    seconds: float,
    placement: Placement,
    timeline: Path | None,
) -> Report:
    if not 0 < seconds < math.inf:
        raise InputError(f"--seconds must be a positive number, not {seconds}")
    if timeline:
        files.check_writable(timeline)
    engine = open_resized(placement, model, options.shapes)
    compiled = compiled_model(engine)
    for baseline in against:
        baselines.require(baseline, baselines.READERS.get(compiled.source.format, ()))
    threads = compiled.threads
    feed, outputs = first_run(engine, options)
    peak_bytes = engine.stats.peak_device_bytes
    engine.release()  # the timed process needs the device's memory
    terminal.stage("starting each runtime")
    with ExitStack() as stack:
        others = [stack.enter_context(start_baseline(baseline, engine, feed, threads=threads)) for baseline in against]
        ours = asdict(placement)  # with the same threads as every other runtime
        ours |= {"threads": threads, "quiet": True, "cache_dir": stack.enter_context(tempfile.TemporaryDirectory())}
        ours["shapes"] = compiled.options.shapes and {name: list(x) for name, x in compiled.options.shapes.items()}
        cold = Runner("chervil", model_path(engine), [feed.arrays], **ours)
        cold.close()
        runners = [stack.enter_context(Runner("chervil", model_path(engine), [feed.arrays], **ours)), *others]
        errors = [None, *(max_error(outputs, runner.outputs()) for runner in runners[1:])]
        terminal.stage("timing")
        latencies = baselines.take_turns(runners, seconds)
    terminal.stage("profiling")
    profile = measure(compiled, feed.arrays, min(seconds / 4, _MAX_PROFILE_SECONDS))
    if timeline:
        trace.write(profile, model, engine.device, timeline)
    return {
        "model": model,
        "device": describe_device(engine),
        "peak_device_bytes": peak_bytes,
        "inputs": feed.describe(),
        "threads": threads,
        "cold_start_seconds": cold.start_seconds,
        "runtimes": [
            {
                "name": runner.runtime,
                "device": engine.device if runner.runtime == "chervil" else "cpu",
                "median_seconds": latency.median,
                "p99_seconds": latency.p99,
                "runs": latency.runs,
                "start_seconds": runner.start_seconds,
                "error": error,
            }
            for runner, latency, error in zip(runners, latencies, errors)
        ],
        **profile.report,
    }


def show(report: Report) -> None:
    terminal.show_feed(report["inputs"])
    ours, *others = report["runtimes"]
    headers = ["Runtime", "Device", ">Median", ">99th", ">Runs", ">Start", ">Speed-up", ">Difference"]
    rows = [
        [
            *(x["name"], x["device"], duration(x["median_seconds"]), duration(x["p99_seconds"])),
            *(x["runs"], duration(x["start_seconds"])),
        ]
        for x in report["runtimes"]
    ]
    for row, x in zip(rows[1:], others):
        row += [f"{x['median_seconds'] / ours['median_seconds']:.2f}x", f"{x['error']:.1e}"]
    terminal.table(headers[: len(rows[-1])], rows)
    on_gpu = not capabilities_of(ours["device"]).is_host
    if on_gpu and others:
        terminal.say(f"Only Chervil ran on {ours['device']}. The speed-up is over a baseline on the CPU.\n", "yellow")
    text.show(report)
    terminal.show_device(report["device"])
    threads = f"{'Threads on the CPU' if on_gpu else 'Threads'}: {report['threads']}"
    memory = f"Peak device memory: {terminal.size(report['peak_device_bytes'])}"
    terminal.say(f"{threads}. {memory}.")
    terminal.say(text.peaks_text(report))
    cold, warm = duration(report["cold_start_seconds"]), duration(ours["start_seconds"])
    terminal.say(f"From process start to first answer: {cold} with a cold cache, {warm} warm.")
