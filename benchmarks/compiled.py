"""Chervil on one GPU beside torch.compile with CUDA graphs, and beside cuBLAS for a matmul. It downloads nothing.

Cases compile in parallel, each in its own process, and are then timed one at a time. A speed is PyTorch's time over
Chervil's. Whatever is not done by the deadline is reported as unfinished.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

import chervil
from benchmarks.results import add_option, record, versions
from benchmarks.tables import print_table
from chervil.devices import open_device
from chervil.devices.cpu.host import usable_cores

# The largest difference between the answers, as a share of the largest value. Both sides round, each in its own way.
TOLERANCES = {"fp32": 1e-3, "tf32": 2e-2, "fp16": 2e-2}
_GPU_BYTES_PER_JOB = 3 << 30
_SPARE_SECONDS = 1.5  # for each case, beyond its timing
_EXIT_SECONDS = 5


class Case(NamedTuple):
    model: str
    precision: str
    batch: int = 1

    @property
    def target(self):
        return 0.6 if self.model == "matmul" else 1.3 if self.batch == 1 else 0.8


# Those that matter most come first, in case time runs out.
CASES = [
    Case("matmul", "fp16"),
    Case("decoder", "fp16"),
    *(Case(m, p, b) for p in ("fp16", "tf32", "fp32") for m in ("resnet50", "vit", "bert") for b in (1, 32)),
]


def work(connection, case, options):
    """Replies with the answers' difference, and when told to, with both times. A failure is a reply of text."""
    try:
        from benchmarks.compiled_cases import Race

        race = Race(case, options.device, options.torch_device, options.toy)
        connection.send(race.difference)
        connection.recv()
        connection.send(race.medians(options.seconds))
        connection.recv()  # freeing its memory now would disturb the next case
    except Exception as error:
        print(f"{case}: {type(error).__name__}: {str(error)[:1000]}", file=sys.stderr, flush=True)
        connection.send("failed")


class Worker:
    def __init__(self, case, options):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=work, args=(theirs, case, options))
        self._process.start()
        theirs.close()

    def reply(self, deadline):
        """A worker that fails or is late is ended, so that it does not disturb the timing of the others."""
        try:
            reply = (
                self.connection.recv() if self.connection.poll(max(deadline - time.monotonic(), 0)) else "unfinished"
            )
        except (EOFError, OSError):
            reply = "crashed"
        if isinstance(reply, str):
            self.close()
        return reply

    def tell(self, message):
        with suppress(OSError):  # it has ended
            self.connection.send(message)

    def close(self, deadline=0):
        self._process.join(max(deadline - time.monotonic(), 0))
        self._process.kill()
        self._process.join()


def measure(cases, options, deadline):
    """Each case with its difference and both times, or with a word for what went wrong in place of the times."""
    timing = 2 * options.seconds + _SPARE_SECONDS
    for start in range(0, len(cases), options.jobs):
        batch = cases[start : start + options.jobs]
        if (compiled_by := deadline - timing * len(batch)) <= time.monotonic():
            yield from ((case, None, "unfinished") for case in batch)
            continue
        with ExitStack() as stack:
            workers = []
            for case in batch:
                workers.append(Worker(case, options))
                stack.callback(workers[-1].close)
            differences = [worker.reply(compiled_by) for worker in workers]
            for position, (case, worker, difference) in enumerate(zip(batch, workers, differences)):
                if isinstance(difference, str):
                    yield case, None, difference
                    continue
                worker.tell("time")
                yield case, difference, worker.reply(deadline - timing * (len(batch) - position - 1))
            for worker in workers:
                worker.tell("end")
            ended_by = min(deadline, time.monotonic() + _EXIT_SECONDS)
            for worker in workers:
                worker.close(ended_by)


def row(case, difference, times):
    is_timed, agrees = not isinstance(times, str), difference is not None and difference <= TOLERANCES[case.precision]
    speed = times[1] / times[0] if is_timed else None
    return {
        "Model": case.model,
        "Precision": case.precision,
        "Batch": case.batch,
        "Chervil, ms": f"{times[0] * 1e3:.3f}" if is_timed else "-",
        "PyTorch, ms": f"{times[1] * 1e3:.3f}" if is_timed else "-",
        "Difference": "-" if difference is None else f"{difference:.0e}",
        "Speed": f"{speed:.2f}" if is_timed else "-",
        "Target": case.target,
        "Result": times if not is_timed else "DISAGREES" if not agrees else "met" if speed >= case.target else "missed",
    }


def parse_arguments(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.compiled", description=__doc__)
    add, models = parser.add_argument, list(dict.fromkeys(case.model for case in CASES))
    add("models", nargs="*", help=f"of {', '.join(models)}; by default, all")
    add("--precision", action="append", choices=TOLERANCES, help="only this one; it may be repeated")
    add("--batch", action="append", type=int, choices=(1, 32), help="likewise")
    add("--device", default="cuda", help="Chervil's; default: %(default)s")
    add("--torch-device", help="default: the same, which must then be one of CUDA's")
    add("--toy", action="store_true", help="tiny networks, to try the benchmark itself without a GPU")
    add("--deadline", type=float, default=420, help="in seconds; default: %(default)s")
    add("--seconds", type=float, default=0.75, help="of timing, for each side of each case; default: %(default)s")
    add("--jobs", type=int, help="cases that compile at once; by default, what the cores and the GPU's memory allow")
    add_option(parser, "compiled")
    options = parser.parse_intermixed_args(arguments)
    wanted = options.models or models, options.precision or TOLERANCES, options.batch or (1, 32)
    options.cases = [case for case in CASES if all(field in allowed for field, allowed in zip(case, wanted))]
    if not options.cases or set(options.models) - set(models):
        parser.error(f"there is no such case; the models are {', '.join(models)}, and the first two have only fp16")
    if not options.torch_device and options.device.partition(":")[0] != "cuda":
        parser.error(f"give --torch-device, since PyTorch has no device {options.device!r}")
    if not find_spec("torch"):
        parser.error("PyTorch is not installed")
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs must be positive")
    options.torch_device = options.torch_device or options.device
    return options


def main(arguments=None):
    began, options = time.monotonic(), parse_arguments(arguments)
    device = open_device(options.device)
    capacity = getattr(getattr(device, "driver", None), "capacity", None) or sys.maxsize
    options.jobs = options.jobs or max(min(usable_cores() * 5 // 4, capacity // _GPU_BYTES_PER_JOB), 1)
    print(f"Chervil {chervil.__version__} on {device.hardware.description}")
    print(f"PyTorch {version('torch')} on {options.torch_device}")
    if options.toy or device.hardware.is_software or options.torch_device != options.device:
        print("**This run tries the benchmark itself. Its speeds say nothing of a GPU.**")
    print(flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # Each process compiles on one core, and leaves no weights in the user's cache.
        os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1", CHERVIL_CACHE_DIR=scratch)
        rows = print_table(row(*each) for each in measure(options.cases, options, began + options.deadline))
    record(options.record, rows, versions("torch"), device.hardware.description)
    results = [each["Result"] for each in rows]
    print(f"\n{results.count('met')} of {len(rows)} targets were met, in {time.monotonic() - began:.0f} s.")
    if bad := len(rows) - results.count("met") - results.count("missed"):
        sys.exit(f"error: {bad} of the cases failed, disagreed or did not finish")


if __name__ == "__main__":
    try:
        main()
    except chervil.ChervilError as error:
        sys.exit(f"error: {error}")
