"""A JAX program in Chervil beside `jax.jit` on the CPU: python -m benchmarks.jax_speed [--threads 1,2] [NETWORK]..."""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import chervil
from benchmarks import results
from benchmarks.tables import numbers, print_table
from chervil.cli.subprocess_runner import wait_until_idle

CASES = {
    "resnet50": ("resnet", {}),
    "resnet50x8": ("resnet", {"batch": 8}),
    "transformer16": ("transformer", {"length": 16}),
    "transformer128": ("transformer", {}),
    "transformer8x128": ("transformer", {"batch": 8}),
}


def race(function, weights, x, as_arguments, threads, seconds, clock=time.perf_counter):
    """Chervil's times, XLA's times, and the largest difference relative to the largest output."""
    import jax

    jitted = jax.jit(function if as_arguments else partial(function, weights))
    arguments = (weights, x) if as_arguments else (x,)
    engine = chervil.compile(jax.export.export(jitted)(*arguments).serialize(), threads=threads)
    feed = dict(zip((info.name for info in engine.inputs), jax.tree.leaves(arguments), strict=True))
    held = jax.device_put(arguments)  # so that XLA copies nothing
    runs = lambda: next(iter(engine.run(feed).values())), lambda: np.asarray(jitted(*held))
    ours, theirs = (run() for run in runs)
    times, end = ([], []), time.perf_counter() + seconds
    while time.perf_counter() < end or not times[0]:
        for run, own in zip(runs, times):
            wait_until_idle()
            run()  # the other runtime has evicted our data from the CPU caches
            for _ in range(3):
                start = clock()
                run()
                own.append(clock() - start)
    return *times, np.abs(ours - theirs).max() / np.abs(theirs).max()


def rows(settings, threads):
    # XLA sizes its pools by the cores that the process has when JAX starts.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
    os.environ["JAX_PLATFORMS"] = "cpu"
    from benchmarks import jax_networks

    clock = time.process_time if settings.cpu_time else time.perf_counter
    for name in settings.names or CASES:
        maker, options = CASES[name]
        network = getattr(jax_networks, maker)(**options)
        for weights in ("constants", "arguments"):
            *times, difference = race(*network, weights == "arguments", threads, settings.seconds, clock)
            ours, theirs = map(statistics.median, times)
            cells = {"Network": name, "Weights": weights, "Threads": threads}
            cells |= {"Chervil, ms": f"{1e3 * ours:.1f}", "XLA, ms": f"{1e3 * theirs:.1f}"}
            cells |= {"Speed-up": f"{theirs / ours:.2f}", "Difference": f"{difference:.0e}"}
            seconds, verdict = {"chervil": ours, "xla": theirs}, results.agreement(difference, 1e-4)
            yield results.Row(cells, results.timing(name, weights, threads, seconds, **verdict))


def _table(settings, threads):
    print(flush=True)
    return print_table(rows(settings, threads))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NETWORK", help=", ".join(CASES))
    parser.add_argument("--threads", type=numbers, default=[1], help="as 1,2")
    parser.add_argument("--seconds", type=float, default=5, help="for each row")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    results.add_option(parser, "jax")
    settings, found = parser.parse_args(), []
    for threads in settings.threads:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found += process.submit(_table, settings, threads).result()
    results.record(settings.record, found, results.versions("jax"))


if __name__ == "__main__":
    main()
