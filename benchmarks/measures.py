"""The measurements. Each yields the rows of one table, as dicts from a column's title to its text."""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import product

import numpy as np
import onnx

import chervil
from benchmarks import cases, networks
from chervil.cli.agreement import largest_error
from chervil.cli.peers import Runner, RuntimeFailed, take_turns
from chervil.cli.worker import RUNTIMES, open_onnxruntime, time_runs, wait_until_idle
from chervil.devices import open_device

_PAST = "past_key_values"


def speed(settings):
    """Median time of a run beside the peers. Speed-up is the fastest peer's time over Chervil's."""
    for case, threads in settings.each("resnet50", "mobilenetv2", "vit", "minilm", "minilm_int8", "piper"):
        runtimes = {name: (name, {}) for name in ("chervil", *settings.peers)}
        times, error = _race(runtimes, case.model, [case.feed], threads, settings.seconds)
        fastest = min((times[name] for name in settings.peers if name in times), default=None)
        row = {f"{name}, ms": _ms(times.get(name)) for name in runtimes}
        yield _row(case, threads) | row | {"Speed-up": _ratio(fastest, times.get("chervil")), "Difference": error}


def matmul(settings):
    """A large matrix product against the measured multiply-add peak."""
    for case, threads in settings.each("matmul", only=True):
        runtimes = {name: (name, {}) for name in ("chervil", *settings.peers)}
        before = open_device("cpu").peak_flops(threads)
        times, error = _race(runtimes, case.model, [case.feed], threads, settings.seconds)
        peak = max(before, open_device("cpu").peak_flops(threads))  # a disturbed reading would flatter everyone
        rates = {name: 2 * len(case.feed["x"]) ** 3 / seconds for name, seconds in times.items()}
        row = {
            f"{name}, GFLOP/s": f"{rates[name] / 1e9:.0f} ({rates[name] / peak:.0%})" if name in rates else "failed"
            for name in runtimes
        }
        yield _row(case, threads) | {"Peak, GFLOP/s": f"{peak / 1e9:.0f}"} | row | {"Difference": error}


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
        yield row | {"Speed-up": _ratio(times.get("onnxruntime"), times.get("chervil")), "Difference": error}


def startup(settings):
    """From process start to first answer: with an empty cache, with a warm one, and with ONNX Runtime."""
    for case, threads in settings.each("resnet50", "mobilenetv2", "vit", "minilm", first_case=True):
        with tempfile.TemporaryDirectory() as cache:
            cold, *later = (seconds for seconds, _ in _starts(case, threads, cache, rounds=5))
        warm, peer = statistics.median(later[::2]), statistics.median(later[1::2])
        yield _row(case, threads) | {
            "Cold, s": f"{cold:.2f}",
            "Warm, s": f"{warm:.3f}",
            "onnxruntime, s": f"{peer:.3f}",
        }


def memory(settings):
    """Resident memory after a run, in the process that compiled the model and in one that found it in the cache."""
    for case, threads in settings.each("resnet50", "mobilenetv2", "vit", "minilm"):
        with tempfile.TemporaryDirectory() as cache:
            resident = [size for _, size in _starts(case, threads, cache, rounds=1)]
            engine = chervil.compile(case.model, threads=threads, cache_dir=cache)
            engine.run(case.feed)
        planned = engine.stats.peak_device_bytes
        titles = ("Weights and arena", "Cold", "Warm", "onnxruntime", "Most above the plan")
        sizes = (planned, *resident, max(resident[:2]) - planned)
        yield _row(case, threads) | {f"{title}, MB": f"{size / 1e6:.0f}" for title, size in zip(titles, sizes)}


def decoding(settings):
    """One token after a long past: with engine.state, and with the cache fed back, in Chervil and in ONNX Runtime."""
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
        error = _difference(largest_error(last["State"], last["onnxruntime"]), case.model)
        yield row | {"Speed-up": _ratio(medians["onnxruntime"], medians["State"]), "Difference": error}


def callers(settings):
    """Runs a second when one Python thread, or two at once, call a model that was opened with one thread."""
    for name in settings.names("mobilenetv2", "minilm"):
        case = settings.cases(name)[0]
        row = {"Model, case": case}
        for runtime in ("chervil", "onnxruntime"):
            run = partial(RUNTIMES[runtime](str(case.model), threads=1), case.feed)
            rounds = [[_throughput(run, count, settings.seconds / 5) for count in (1, 2)] for _ in range(5)]
            one, two = map(statistics.median, zip(*rounds))
            row |= {f"{runtime}, one": f"{one:.1f}", f"{runtime}, two": f"{two:.1f} ({two / one:.2f}x)"}
        yield row


def scaling(settings):
    """From process start to first answer with an empty cache, and the most memory, as a graph grows."""
    feed = {"x": np.ones((2, 32), np.float32)}
    for network, nodes in product((networks.layers, networks.tangle), settings.nodes):
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(network(nodes), f"{folder}/model.onnx")
            with Runner("chervil", f"{folder}/model.onnx", [feed], threads=1, cache_dir=f"{folder}/cache") as runner:
                cost = {"Time, s": f"{runner.start_seconds:.2f}", "Memory, MB": f"{runner.memory()[1] / 1e6:.0f}"}
        yield {"Graph": network.__name__, "Nodes": nodes} | cost


MEASURES = (speed, matmul, generic, singleton, ragged, decoding, callers, startup, memory, scaling)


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


def _starts(case, threads, cache, rounds):
    """The time to a first answer, and the memory then: from cold, then warm and ONNX Runtime in turn."""
    ours = ("chervil", {"cache_dir": cache})
    for runtime, options in [ours] + [ours, ("onnxruntime", {})] * rounds:
        with Runner(runtime, case.model, [case.feed], threads=threads, **options) as runner:
            yield runner.start_seconds, runner.memory()[0]


def _against_generic(case, threads, settings, title, **options):
    runtimes = {"Generic": ("chervil", {"specialize_singletons": False}), title: ("chervil", options)}
    times, error = _race(runtimes, case.model, [case.feed], threads, settings.seconds)
    row = {f"{name}, ms": _ms(times.get(name)) for name in runtimes}
    ratio = _ratio(times.get("Generic"), times.get(title))
    return _row(case, threads) | row | {f"Generic / {title.lower()}": ratio, "Difference": error}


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
        error = "-"
        if len(pair) == 2 and all(pair):
            errors = (largest_error(*(x.outputs(index) for x in pair)) for index in range(len(feeds)))
            error = _difference(max(errors), model)
        latencies = take_turns(list(runners.values()), seconds) if runners else []
    return {title: latency.median for title, latency in zip(runners, latencies)}, error


def _difference(error, model):
    return f"{error:.0e}" + ("" if error <= cases.tolerance(model.parent.name) else " DISAGREES")


def _row(case, threads):
    return {"Model, case": case, "Threads": threads}


def _ms(seconds):
    return "failed" if seconds is None else f"{seconds * 1e3:.{1 if seconds > 0.01 else 3}f}"


def _ratio(a, b):
    return f"{a / b:.2f}" if a and b else "-"
