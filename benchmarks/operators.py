"""Single operators beside ONNX Runtime, to find slow ones. A speed is its time over Chervil's."""

import argparse
import re
import statistics
import sys
import tempfile

import onnxruntime

import chervil
from benchmarks import results
from benchmarks.operator_cases import FAMILIES
from benchmarks.tables import print_table
from chervil.cli.agreement import max_error
from chervil.cli.subprocess_runner import time_runs

_TURNS, _TOLERANCE, _SLOW = 3, 1e-3, 0.7


def measure(case, threads, seconds, cache):
    model, feed = case.model_and_feed()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or it would take Chervil's cores
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    engine = chervil.compile(model, threads=threads, cache_dir=cache)
    got = engine.run(feed)
    agrees = case.op.startswith("Random") or max_error(got, dict(zip(got, session.run(None, feed)))) <= _TOLERANCE
    sides = (lambda: engine.run(feed)), (lambda: session.run(None, feed))
    turns = [[statistics.median(time_runs(run, seconds / _TURNS)) for run in sides] for _ in range(_TURNS)]
    ours, theirs = map(statistics.median, zip(*turns))
    times = {"Chervil, us": round(ours * 1e6), "ONNX Runtime, us": round(theirs * 1e6)}
    return {"Case": case, **times, "Speed": f"{theirs / ours:.2f}" if agrees else "DISAGREES"}


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help=f"a regular expression for cases, or for {', '.join(FAMILIES)}"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.06, help="for each side of a case; default: %(default)s")
    results.add_option(parser, "operators")
    options = parser.parse_args(arguments)
    onnxruntime.disable_telemetry_events()
    cases = [
        x
        for name, family in FAMILIES.items()
        for x in family()
        if name == options.pattern or re.search(options.pattern, str(x))
    ]
    if not cases:
        parser.error("no case matches")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        rows = print_table(measure(case, options.threads, options.seconds, cache) for case in cases)
    results.record(options.record, rows, results.versions("onnxruntime"))
    if wrong := sum(row["Speed"] == "DISAGREES" for row in rows):
        sys.exit(f"error: {wrong} of the cases disagree")
    speeds = [float(row["Speed"]) for row in rows]
    mean, slow = statistics.geometric_mean(speeds), sum(x < _SLOW for x in speeds)
    print(f"\n{len(rows)} cases: geometric mean {mean:.2f}, {slow} below {_SLOW}")


if __name__ == "__main__":
    main()
