"""Measures the published tables, on the models that `python -m benchmarks.models FOLDER` made.

Without names it takes all but PyTorch's, the main ones first, in about 20 minutes on two cores. Each of PyTorch's takes
10 or more. With --record, the results, the page and the chart are rewritten after each table.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

# What follows `python -m`.
TABLES = {
    "cpu": "benchmarks speed --folder FOLDER/float32 --seconds 1.5",
    "language_speed": "benchmarks.language speed FOLDER/language",
    "startup": "benchmarks startup --folder FOLDER/float32 --threads 2",
    "other": "benchmarks speed --folder FOLDER/other --seconds 1",
    "web": "benchmarks.web FOLDER/npm/onnxruntime-web --folder FOLDER/float32 --threads 1,2",
    "native": "benchmarks export --folder FOLDER/float32 resnet50 mobilenetv2 minilm --seconds 1",
    "precisions": "benchmarks precisions --folder FOLDER/float32 --threads 1 --seconds 1",
    "tensorflow": "benchmarks.litert FOLDER/tensorflow/keras_mobilenetv2 --seconds 1.5",
    "language_start": "benchmarks.language start FOLDER/language --prompt 16 --threads 2",
    "jax": "benchmarks.jax_speed resnet50 transformer16 transformer128 --threads 1,2 --seconds 4",
    "language_quality": "benchmarks.language quality FOLDER/language --rounds 4",
    "pytorch": "benchmarks.pytorch_speed --threads 1,2",
    "pytorch_intel_mkl": "benchmarks.pytorch_speed --intel-mkl",
}
_CHECKOUT = Path(__file__).parent.parent


def _run(*words: str) -> bool:
    return subprocess.run([sys.executable, "-m", *words], cwd=_CHECKOUT).returncode == 0


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.suite",
        description=__doc__,
        epilog="\n".join(f"{table:18} python -m {command}" for table, command in TABLES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("tables", nargs="*", metavar="TABLE")
    parser.add_argument("--record", action="store_true")
    options = parser.parse_intermixed_args(arguments)
    commands = {}
    for table in options.tables or [x for x in TABLES if not x.startswith("pytorch")]:
        if table not in TABLES:
            parser.error(f"there is no table {table!r}; there are {', '.join(TABLES)}")
        words = TABLES[table].split()
        paths = {x: options.folder.absolute() / x.removeprefix("FOLDER/") for x in words if x.startswith("FOLDER/")}
        if missing := [path for path in paths.values() if not path.exists()]:
            parser.error(f"{missing[0]} is missing; `python -m benchmarks.models {options.folder}` makes it")
        commands[table] = [str(paths.get(x, x)) for x in words]
    failed = []
    for table, command in commands.items():
        print(f"\n## {table}\n", flush=True)
        began = time.monotonic()
        if not (_run(*command, "--record", table) and _run("benchmarks.publish") if options.record else _run(*command)):
            failed.append(table)
        print(f"\n{table} took {time.monotonic() - began:.0f} s", flush=True)
    if failed:
        sys.exit(f"error: these tables failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
