"""torch.compile's back end "chervil" beside eager PyTorch and Inductor with freezing, on the CPU.

python -m benchmarks.pytorch_speed [--threads 1,2] [ARCHITECTURE]...

Each runtime has a process and empty caches of its own, and they take turns. The first answer is timed after a function
of one line was compiled, which pays for imports and for Inductor's test of the C++ compiler.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress

from benchmarks import results
from benchmarks.tables import numbers, print_table

RUNTIMES = ("chervil", "eager", "inductor")
_SPIN_SECONDS = 0.03  # for which OpenMP's and Chervil's idle threads may keep a core
_TOLERANCE = 1e-4
_IS_INTEL = "int mkl_serv_intel_cpu(void) { return 1; } int mkl_serv_intel_cpu_true(void) { return 1; }"


def _timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def _serve(pipe, runtime, name, settings, folder):
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "CHERVIL_CACHE_DIR": f"{folder}/chervil"}
    import torch
    import torch._inductor.config

    from benchmarks import pytorch_models

    torch.set_num_threads(settings.threads)
    torch.set_grad_enabled(False)
    torch._inductor.config.freezing, torch._dynamo.config.allow_rnn = runtime == "inductor", True
    case, set_up = pytorch_models.make(name, settings.tiny), 0
    if runtime != "eager":
        options = {"backend": runtime, "options": {"strict": True} if runtime == "chervil" else None}
        set_up, _ = _timed(lambda: torch.compile(lambda x: x.sin() + 1, **options)(torch.ones(8)))
        case.compile(**options, dynamic=settings.dynamic or None)
    first, result = _timed(case.call)
    pipe.send((set_up, first, result.numpy()))
    with suppress(EOFError):
        while pipe.recv():
            case.call()  # another runtime has evicted its data from the CPU's caches
            pipe.send([_timed(case.call)[0] for _ in range(2)])


def race(name, settings):
    """By runtime: the median time of a call, the set-up and the first answer, and that answer."""
    context, pipes, starts = multiprocessing.get_context("spawn"), {}, {}
    with ExitStack() as stack:
        folder = settings.cache or stack.enter_context(tempfile.TemporaryDirectory())
        for runtime in settings.runtimes:
            pipes[runtime], theirs = context.Pipe()
            (worker := context.Process(target=_serve, args=(theirs, runtime, name, settings, folder))).start()
            theirs.close()
            stack.callback(worker.join)
            stack.callback(pipes[runtime].close)
            starts[runtime] = pipes[runtime].recv()
        times, end = {runtime: [] for runtime in pipes}, time.perf_counter() + settings.seconds
        while time.perf_counter() < end or len(times["chervil"]) < 6:
            for runtime, pipe in pipes.items():
                time.sleep(_SPIN_SECONDS)
                pipe.send(True)
                times[runtime] += pipe.recv()
    return {runtime: (statistics.median(times[runtime]), *starts[runtime]) for runtime in pipes}


def rows(settings):
    speed_ups, shares = [], []
    for name in settings.names:
        found = race(name, settings)
        (ours, _, first, result), expected = found["chervil"], found["eager"][3]
        speed_ups.append(min(x[0] for runtime, x in found.items() if runtime != "chervil") / ours)
        row = {"Model": name} | {f"{runtime}, ms": f"{1e3 * x[0]:.1f}" for runtime, x in found.items()}
        row["Speed-up"] = f"{speed_ups[-1]:.2f}"
        row |= {
            f"{runtime}'s first, s": f"{x[1]:.1f} + {x[2]:.1f}" for runtime, x in found.items() if runtime != "eager"
        }
        if "inductor" in found:
            shares.append((first / found["inductor"][2], sum(found["chervil"][1:3]) / sum(found["inductor"][1:3])))
            row |= {"Share": f"{shares[-1][0]:.2f}", "With set-up": f"{shares[-1][1]:.2f}"}
        difference = abs(result - expected).max() / abs(expected).max()
        seconds, set_up, first = ({runtime: x[field] for runtime, x in found.items()} for field in range(3))
        more = {"first_answer": first, "set_up": set_up, **results.agreement(difference, _TOLERANCE)}
        row["Difference"] = f"{difference:.0e}"
        yield results.Row(row, results.timing(name, "", settings.threads, seconds, **more))
    means = zip(("Speed-up", "Share", "With set-up"), (speed_ups, *zip(*shares)))
    yield results.Row(
        dict.fromkeys(row, "")
        | {"Model": "Geometric mean"}
        | {title: f"{statistics.geometric_mean(x):.2f}" for title, x in means}
    )


def main(arguments=None):
    from benchmarks.pytorch_models import ARCHITECTURES

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "names", nargs="*", metavar="ARCHITECTURE", default=ARCHITECTURES, help=", ".join(ARCHITECTURES)
    )
    parser.add_argument("--threads", dest="counts", metavar="THREADS", type=numbers, default=[1], help="as 1,2")
    parser.add_argument("--seconds", type=float, default=6, help="for each row")
    parser.add_argument("--dynamic", action="store_true", help="compile for symbolic sizes")
    parser.add_argument("--tiny", action="store_true", help="the sizes of the tests")
    parser.add_argument("--cache", help="a folder that keeps compiled code, so first answers are warm")
    parser.add_argument("--no-inductor", dest="runtimes", action="store_const", const=RUNTIMES[:2], default=RUNTIMES)
    parser.add_argument("--intel-mkl", action="store_true", help="give MKL its fast kernels on AMD too; for Linux")
    results.add_option(parser, "pytorch")
    settings, found = parser.parse_args(arguments), []
    settings.names = list(settings.names)
    with tempfile.TemporaryDirectory() as scratch:
        if settings.intel_mkl:  # the runtimes' processes load this before MKL's own test of the vendor
            library = f"{scratch}/intel.so"
            subprocess.run(["cc", "-shared", "-fPIC", "-o", library, "-xc", "-"], input=_IS_INTEL.encode(), check=True)
            os.environ["LD_PRELOAD"] = library
        for threads in settings.counts:
            print(f"\nThreads: {threads}\n")
            settings.threads = threads
            found += print_table(rows(settings))
        results.record(settings.record, found, results.versions("torch", "transformers"))
    return found


if __name__ == "__main__":
    main()
