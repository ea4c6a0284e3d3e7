"""`chervil compile`."""

import time
from collections.abc import Sequence
from pathlib import Path

from chervil.api.engine import compiled_model
from chervil.cli import terminal
from chervil.cli.engines import fixed_shapes
from chervil.cli.placement import Placement, describe_device
from chervil.cli.results import describe
from chervil.cli.shapes import parse_sizes
from chervil.cli.terminal import Report
from chervil.errors import InputError
from chervil.runtime.options import BucketSizes


def report(model: str, output: Path, shapes: Sequence[str], buckets: Sequence[str], placement: Placement) -> Report:
    if output.suffix.lower() != ".chv":
        raise InputError(f"--output {output}: the name must end in .chv")
    start = time.perf_counter()
    by_name = dict(map(_bucket_sizes, buckets))
    engine = placement.open(model, shapes=fixed_shapes(model, shapes), buckets=by_name or None)
    if isinstance(kept := compiled_model(engine).options.buckets, dict):  # a .chv file brings its own
        by_name = by_name or kept
    if by_name and "pow2" not in by_name.values():
        engine.warmup()
    engine.save(output)
    return {
        "device": describe_device(engine),
        "file": str(output),
        "bytes": output.stat().st_size,
        "seconds": time.perf_counter() - start,
        "inputs": list(map(describe, engine.inputs)),
        "buckets": by_name,
    }


def show(report: Report) -> None:
    terminal.table(["Input", "Type"], [(x["name"], terminal.type_text(x)) for x in report["inputs"]])
    for name, sizes in report["buckets"].items():
        listing = "powers of two, each compiled on first use" if sizes == "pow2" else ", ".join(map(str, sizes))
        terminal.say(f"Buckets of {name}: {listing}")
    terminal.show_device(report["device"])
    terminal.say(f"Wrote {report['file']} ({report['bytes'] / 1e6:.1f} MB) in {terminal.duration(report['seconds'])}")


def _bucket_sizes(flag: str) -> tuple[str, BucketSizes]:
    name, equals, sizes = flag.rpartition("=")
    if not equals:
        raise InputError(f"--bucket {flag}: expected NAME=SIZES or NAME=pow2")
    return name, "pow2" if sizes == "pow2" else parse_sizes(sizes, f"--bucket {name}")
