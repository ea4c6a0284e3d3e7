"""`chervil bench`."""

import math
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict

from chervil.api.engine import Engine, compiled_model
from chervil.cli import baselines, subprocess_runner, terminal
from chervil.cli.agreement import max_error
from chervil.cli.baselines import Runner
from chervil.cli.engines import first_run, model_path, open_resized, start_baseline
from chervil.cli.feeds import FeedOptions
from chervil.cli.placement import Placement, describe_device
from chervil.cli.terminal import Report, duration
from chervil.devices import capabilities_of
from chervil.devices.executable import Timing
from chervil.errors import InputError
from chervil.ir.dtypes import Array

_MAX_KERNELS = 20


def report(model: str, options: FeedOptions, against: Sequence[str], seconds: float, placement: Placement) -> Report:
    if not 0 < seconds < math.inf:
        raise InputError(f"--seconds must be a positive number, not {seconds}")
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
    peak = compiled.device.peak_flops(threads)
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
        "peak_gflops": peak / 1e9,
        "peak_gbytes_per_second": compiled.device.peak_bandwidth(threads) / 1e9,
        "kernels": _profile(engine, feed.arrays, seconds / 4, peak),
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
    kernels = report["kernels"]
    total = sum(x["seconds"] for x in kernels) or 1
    profile: list[Sequence[object]] = [
        (
            *(terminal.short_name(x["name"]), x["launches"], duration(x["seconds"]), f"{x['seconds'] / total:.0%}"),
            *(f"{x['gflops']:.1f}", f"{x['share_of_peak']:.0%}", f"{x['gbytes_per_second']:.1f}", x["operators"]),
        )
        for x in kernels[:_MAX_KERNELS]
    ]
    if rest := sum(x["seconds"] for x in kernels[_MAX_KERNELS:]):
        profile.append((f"{len(kernels) - _MAX_KERNELS} more", "", duration(rest), f"{rest / total:.0%}", *[""] * 4))
    terminal.table(["Kernel", ">Calls", ">Time", ">Share", ">GFLOP/s", ">Of peak", ">GB/s", "Operators"], profile)
    terminal.show_device(report["device"])
    threads = f"{'Threads on the CPU' if on_gpu else 'Threads'}: {report['threads']}"
    memory = f"Peak device memory: {terminal.size(report['peak_device_bytes'])}"
    limits = f"{report['peak_gflops']:.0f} GFLOP/s and {report['peak_gbytes_per_second']:.0f} GB/s"
    terminal.say(f"{threads}. Measured peak: {limits}. {memory}.")
    cold, warm = duration(report["cold_start_seconds"]), duration(ours["start_seconds"])
    terminal.say(f"From process start to first answer: {cold} with a cold cache, {warm} with a warm one.")


def _profile(engine: Engine, feed: Mapping[str, Array], seconds: float, peak: float) -> list[Report]:
    """Each kernel's median over several runs, slowest first."""
    runs: list[list[Timing]] = []
    engine.run(feed)
    subprocess_runner.time_runs(lambda: runs.append(compiled_model(engine).profile(feed)), min(seconds, 0.5))
    by_kernel: dict[str, list[tuple[Timing, float]]] = {}
    for samples in zip(*runs):
        median = statistics.median(sample.seconds for sample in samples)
        launch = samples[0].launch  # a CPU fallback has only a label
        by_kernel.setdefault(launch.kernel or launch.label, []).append((samples[0], median))
    kernels: list[Report] = []
    for name, launches in by_kernel.items():
        if spent := sum(median for _, median in launches):  # a branch that was not taken has no time
            flops, traffic = sum(x.flops for x, _ in launches), sum(x.traffic for x, _ in launches)
            kernels.append(
                {
                    "name": name,
                    "operators": launches[0][0].launch.label,
                    "nodes": list(dict.fromkeys(node for x, _ in launches for node in x.launch.origin)),
                    "launches": len(launches),
                    "seconds": spent,
                    "flops": flops,
                    "bytes": traffic,
                    "gflops": flops / spent / 1e9,
                    "share_of_peak": flops / spent / peak,
                    "gbytes_per_second": traffic / spent / 1e9,
                }
            )
    return sorted(kernels, key=lambda kernel: -kernel["seconds"])
