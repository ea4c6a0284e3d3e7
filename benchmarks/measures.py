"""The measurements. Each yields the rows of one table, as dicts from a column's title to its text."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import onnx

import chervil
from benchmarks import cases, native, networks
from benchmarks.results import Row, agreement, timing
from chervil.cli.agreement import max_error
from chervil.cli.baselines import Runner, RuntimeFailed, take_turns
from chervil.cli.subprocess_runner import RUNTIMES, open_onnxruntime, time_runs, wait_until_idle
from chervil.devices import open_device

_PAST = "past_key_values"


def speed(settings):
    """Median time of a run beside the baselines. Speed-up is the fastest baseline's time over Chervil's."""
    for case, threads in settings.each("resnet50", "mobilenetv2", "vit", "minilm", "minilm_int8", "piper"):
        runtimes = {name: (name, {}) for name in ("chervil", *settings.peers)}
        times, error = _race(runtimes, case.model, [case.feed], threads, settings.seconds)
        fastest = min((times[name] for name in settings.peers if name in times), default=None)
        row = {f"{name}, ms": _ms(times.get(name)) for name in runtimes}
        row |= {"Speed-up": _ratio(fastest, times.get("chervil")), "Difference": _difference(error, case.model)}
        verdict = agreement(error, cases.tolerance(case.model.parent.name))
        yield Row(_row(case, threads) | row, _timing(case, threads, times, **verdict))


def export(settings):
    """A native export, called from C, beside the Python engine for the same shapes. It needs a C compiler."""
    for name in settings.names("resnet50", "mobilenetv2", "minilm"):
        case = settings.cases(name)[0]
        shapes = {name: array.shape for name, array in case.feed.items()}
        for threads, seconds in native.times(case.model, case.feed, settings.threads, settings.seconds).items():
            engine = {"chervil": ("chervil", {"shapes": shapes})}
            times = _race(engine, case.model, [case.feed], threads, settings.seconds)[0] | {"chervil export": seconds}
            row = {"Export, ms": _ms(seconds), "Engine, ms": _ms(times.get("chervil"))}
            yield Row(_row(case, threads) | row, _timing(case, threads, times))


def matmul(settings):
    """A large matmul against the measured multiply-add peak."""
    for case, threads in settings.each("matmul", only=True):
        runtimes = {name: (name, {}) for name in ("chervil", *settings.peers)}
        before = open_device("cpu").peak_flops(threads)
        times, error = _race(runtimes, case.model, [case.feed], threads, settings.seconds)
        peak = max(before, open_device("cpu").peak_flops(threads))  # a low reading would inflate every share
        rates = {name: 2 * len(case.feed["x"]) ** 3 / seconds for name, seconds in times.items()}
        row = {
            f"{name}, GFLOP/s": f"{rates[name] / 1e9:.0f} ({rates[name] / peak:.0%})" if name in rates else "failed"
            for name in runtimes
        }
        row["Difference"] = _difference(error, case.model)
        yield _row(case, threads) | {"Peak, GFLOP/s": f"{peak / 1e9:.0f}"} | row


def generic(settings):
    """Kernels that take sizes as arguments, against those compiled for one shape."""
    for case, threads in settings.each("resnet50", "mobilenetv2", "vit", "minilm"):
        shapes = {name: array.shape for name, array in case.feed.items()}
        yield _against_generic(case, threads, settings, "Static", shapes=shapes)


def singleton(settings):
    """Singleton specialisation against generic kernels, for the cases with a batch of 1."""
    for case, threads in settings.each("resnet50", "mobilenetv2", "minilm", "decoder"):
        if any(array.shape[:1] == (1,) for array in case.feed.values()):
            yield _against_generic(case, threads, settings, "Specialised", specialize_singletons=True)


def ragged(settings):
    """MiniLM over random requests of 1 to 8 sentences and 1 to 256 tokens, with ragged masks."""
    random = np.random.default_rng(0)
    sizes = [(random.integers(1, 9), random.integers(1, 257)) for _ in range(settings.requests)]
    feeds = [cases.sentences(batch, length, seed) for seed, (batch, length) in enumerate(sizes)]
    model = settings.cases("minilm")[0].model
    with tempfile.TemporaryDirectory() as cache:
        engine = chervil.compile(model, cache_dir=cache)
        for feed in feeds:
            engine.run(feed)
    for threads in settings.threads:
        runtimes = {name: (name, {}) for name in ("chervil", "onnxruntime")}
        times, error = _race(runtimes, model, feeds, threads, settings.seconds)
        row = {"Requests": len(feeds), "Threads": threads, "Compilations": engine.stats.compilations}
        row |= {f"{name}, total ms": _ms(times.get(name)) for name in runtimes}
        row["Speed-up"] = _ratio(times.get("onnxruntime"), times.get("chervil"))
        yield row | {"Difference": _difference(error, model)}


def startup(settings):
    """From process start to first answer, and the peak memory. Cold is with an empty cache. The best of three."""
    for case, threads in settings.each("resnet50", "mobilenetv2", "vit", "minilm", first_case=True):
        starts = {title: [] for title in ("Cold", "Warm", *settings.peers)}
        for _ in range(3):
            with tempfile.TemporaryDirectory() as cache:
                for title, found in starts.items():
                    runtime, options = (title, {}) if title in settings.peers else ("chervil", {"cache_dir": cache})
                    with Runner(runtime, case.model, [case.feed], threads=threads, **options) as runner:
                        found.append((runner.start_seconds, runner.memory()[1]))
        best = {title: min(found) for title, found in starts.items()}
        row = {title: f"{s:.2f} s, {size / 1e6:.0f} MB" for title, (s, size) in best.items()}
        seconds, sizes = (dict(zip(("chervil cold", "chervil warm", *settings.peers), x)) for x in zip(*best.values()))
        yield Row(_row(case, threads) | row, _timing(case, threads, seconds, bytes=sizes))


def memory(settings):
    """Resident memory after a run, in the process that compiled the model and in one that found it in the cache."""
    for case, threads in settings.each("resnet50", "mobilenetv2", "vit", "minilm"):
        with tempfile.TemporaryDirectory() as cache:
            resident = list(_resident(case, threads, cache))
            engine = chervil.compile(case.model, threads=threads, cache_dir=cache)
            engine.run(case.feed)
        planned = engine.stats.peak_device_bytes
        titles = ("Weights and arena", "Cold", "Warm", "onnxruntime", "Most above the plan")
        sizes = (planned, *resident, max(resident[:2]) - planned)
        yield _row(case, threads) | {f"{title}, MB": f"{size / 1e6:.0f}" for title, size in zip(titles, sizes)}


def decoding(settings):
    """One token after a long context: with engine.state, and with the KV cache fed back in Chervil and ONNX Runtime."""
    for case, threads in settings.each("decoder", first_case=True):
        pasts = {name.replace(_PAST, "present"): name for name in case.feed if name.startswith(_PAST)}
        if not pasts:
            continue
        engine, peer = chervil.compile(case.model, threads=threads), open_onnxruntime(str(case.model), threads)
        ways = {
            "State": lambda engine=engine, pasts=pasts: partial(engine.run, state=engine.state(pasts)),
            "Fed back": partial(_feeding_back, engine.run, pasts),
            "onnxruntime": partial(_feeding_back, peer, pasts),
        }
        feeds = cases.generation(case.feed, list(pasts.values()), settings.past, steps=16)
        times, last = {title: [] for title in ways}, {}
        while min(map(sum, times.values())) < settings.seconds:
            for title, begin in ways.items():
                wait_until_idle()
                step = begin()
                step(feeds[0])
                for feed in feeds[1:]:
                    start = time.perf_counter()
                    last[title] = step(feed)
                    times[title].append(time.perf_counter() - start)
        medians = {title: statistics.median(own) for title, own in times.items()}
        row = {"Model": case.model.parent.name, "Threads": threads, "Past": settings.past}
        row |= {f"{title}, ms": _ms(seconds) for title, seconds in medians.items()}
        error = _difference(max_error(last["State"], last["onnxruntime"]), case.model)
        yield row | {"Speed-up": _ratio(medians["onnxruntime"], medians["State"]), "Difference": error}


def callers(settings):
    """Runs per second when one Python thread, or two at once, call a model that was opened with one thread."""
    for name in settings.names("mobilenetv2", "minilm"):
        case = settings.cases(name)[0]
        row = {"Model, case": case}
        for runtime in ("chervil", "onnxruntime"):
            run = partial(RUNTIMES[runtime](str(case.model), threads=1), case.feed)
            rounds = [[_throughput(run, count, settings.seconds / 5) for count in (1, 2)] for _ in range(5)]
            one, two = map(statistics.median, zip(*rounds))
            row |= {f"{runtime}, one": f"{one:.1f}", f"{runtime}, two": f"{two:.1f} ({two / one:.2f}x)"}
        yield row


def crowded(settings):
    """Mean time of a run on two cores with too many threads or too little CPU, and the CPU used after the last run."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    for name, threads in product(settings.names("mobilenetv2", "minilm"), (1, 2, 4, 8, 32)):
        case = settings.cases(name)[0]
        with _group_with_quota() as group, ExitStack() as stack:
            runners = [
                stack.enter_context(Runner(runtime, case.model, [case.feed], threads=threads))
                for runtime in ("chervil", "onnxruntime")
            ]
            row = partial(_crowded_row, _row(case, threads), runners, settings.seconds)
            _confine(runners, cores)
            yield row(f"{len(cores)} cores", idles=True)
            if threads > 2:
                continue
            with _kept_busy(cores[0]):
                yield row("One kept busy")
            _confine(runners, cores[:1])
            yield row("Held to one")
            _confine(runners, cores)
            yield row("Quota of half a core", is_possible=_join(runners, group))


def scaling(settings):
    """From process start to first answer with an empty cache, and the peak memory, as a graph grows."""
    feed = {"x": np.ones((2, 32), np.float32)}
    for network, nodes in product((networks.layers, networks.tangle, networks.crops), settings.nodes):
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(network(nodes), f"{folder}/model.onnx")
            with Runner("chervil", f"{folder}/model.onnx", [feed], threads=1, cache_dir=f"{folder}/cache") as runner:
                cost = {"Time, s": f"{runner.start_seconds:.2f}", "Memory, MB": f"{runner.memory()[1] / 1e6:.0f}"}
        yield {"Graph": network.__name__, "Nodes": nodes} | cost


MEASURES = (speed, matmul, generic, singleton, ragged, decoding, callers, crowded, startup, memory, scaling)


def _feeding_back(run, pasts):
    held = {}

    def step(feed):
        outputs = run(held | feed)
        held.update({past: outputs.pop(present) for present, past in pasts.items()})
        return outputs

    return step


def _throughput(run, count, seconds):
    with ThreadPoolExecutor(count) as pool:
        start = time.perf_counter()
        turns = [pool.submit(time_runs, run, seconds) for _ in range(count)]
        return sum(len(turn.result()) for turn in turns) / (time.perf_counter() - start)


def _crowded_row(row, runners, seconds, condition, idles=False, is_possible=True):
    """Means, since a median would hide the few runs that wait for a core."""
    times = [[] for _ in runners]
    for _, (runner, own) in product(range(2 * is_possible), zip(runners, times)):
        own += runner.times(seconds / 2)
        runner.rest()
    row = row | {"Cores": condition}
    for runner, own in zip(runners, times):
        row[f"{runner.runtime}, ms"] = _ms(statistics.mean(own)) if own else "not allowed"
        row[f"{runner.runtime}, 99th"] = _ms(np.percentile(own, 99)) if own else "-"
    row["Speed-up"] = _ratio(*(own and statistics.mean(own) for own in reversed(times)))
    rest = min(seconds, 1)
    return row | {
        f"{x.runtime}, CPU ms in {rest:g} s idle": _ms(_idle_cost(x, rest)) if idles else "-" for x in runners
    }


def _idle_cost(runner, seconds):
    def used():
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in _threads_of(runner)) / 1e9

    runner.times(0)
    before = used()
    time.sleep(seconds)
    return used() - before


def _threads_of(runner):
    return Path(f"/proc/{runner._process.pid}/task").iterdir()


def _confine(runners, cores):
    for runner in runners:
        for thread in _threads_of(runner):
            os.sched_setaffinity(int(thread.name), cores)


@contextmanager
def _kept_busy(core):
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"  # it never outlives this process
    with subprocess.Popen([sys.executable, "-c", spin]) as process:
        try:
            os.sched_setaffinity(process.pid, [core])
            yield
        finally:
            process.kill()


@contextmanager
def _group_with_quota():
    """A new cgroup with half a core, inside this process's own, or None where the system does not allow one."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    controllers = next((x for x in groups if "cpu" in x.split(",")), "")  # cgroup v2 names no controller
    folder = Path("/sys/fs/cgroup", controllers, groups.get(controllers, "").lstrip("/"), f"chervil-{os.getpid()}")
    with ExitStack() as stack:
        try:
            folder.mkdir()
            stack.callback(folder.rmdir)
            with open(folder / ("cpu.cfs_quota_us" if controllers else "cpu.max"), "r+") as file:
                file.write("50000")  # microseconds in each tenth of a second
        except OSError:
            folder = None
        yield folder


def _join(runners, group):
    if group:
        with suppress(OSError):
            for runner in runners:
                (group / "cgroup.procs").write_text(str(runner._process.pid))
            return True
    return False


def _resident(case, threads, cache):
    """The memory after a first answer: from cold, from warm, and with ONNX Runtime."""
    ours = ("chervil", {"cache_dir": cache})
    for runtime, options in [ours, ours, ("onnxruntime", {})]:
        with Runner(runtime, case.model, [case.feed], threads=threads, **options) as runner:
            yield runner.memory()[0]


def _against_generic(case, threads, settings, title, **options):
    runtimes = {"Generic": ("chervil", {"specialize_singletons": False}), title: ("chervil", options)}
    times, error = _race(runtimes, case.model, [case.feed], threads, settings.seconds)
    row = {f"{name}, ms": _ms(times.get(name)) for name in runtimes}
    ratio = _ratio(times.get("Generic"), times.get(title))
    return (
        _row(case, threads) | row | {f"Generic / {title.lower()}": ratio, "Difference": _difference(error, case.model)}
    )


def _race(runtimes, model, feeds, threads, seconds):
    """The median time of each runtime that can run the feeds, and how far the first's outputs are from the second's."""
    with ExitStack() as stack:
        runners = {}
        for title, (runtime, options) in runtimes.items():
            try:
                runners[title] = stack.enter_context(Runner(runtime, model, feeds, threads=threads, **options))
            except RuntimeFailed as failure:
                print(failure, file=sys.stderr)
        pair = [runners.get(title) for title in runtimes][:2]
        error = None
        if len(pair) == 2 and all(pair):
            errors = (max_error(*(x.outputs(index) for x in pair)) for index in range(len(feeds)))
            error = max(errors)
        latencies = take_turns(list(runners.values()), seconds) if runners else []
    return {title: latency.median for title, latency in zip(runners, latencies)}, error


def _timing(case, threads, seconds, **more):
    return timing(case.model.parent.name, case.name, threads, seconds, **more)


def _difference(error, model):
    if error is None:
        return "-"
    return f"{error:.0e}" + ("" if error <= cases.tolerance(model.parent.name) else " DISAGREES")


def _row(case, threads):
    return {"Model, case": case, "Threads": threads}


def _ms(seconds):
    return "failed" if seconds is None else f"{seconds * 1e3:.{1 if seconds > 0.01 else 3}f}"


def _ratio(a, b):
    return f"{a / b:.2f}" if a and b else "-"
