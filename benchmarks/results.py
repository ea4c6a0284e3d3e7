"""results.json: each table's measurements, with the machine, the packages, the commit and the command."""

import argparse
import json
import math
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

PATH = Path(__file__).with_name("results.json")
Measurement = dict[str, Any]


class Row(dict):
    """A printed row that also holds the measurements behind it. Any other row is recorded as it is printed."""

    def __init__(self, cells: Mapping[str, object], *measurements: Measurement) -> None:
        super().__init__(cells)
        self.measurements = measurements


def timing(model: str, case: str, threads: int | None, seconds: Mapping[str, float], **more: Any) -> Measurement:
    """`seconds` is by runtime. Chervil's names begin with "chervil", and the others are its peers."""
    return {"model": model, "case": case, "threads": threads, "seconds": dict(seconds), **more}


def agreement(difference: float | None, tolerance: float) -> Measurement:
    """Without a difference, the answers could not be compared."""
    is_known = difference is not None and math.isfinite(difference)
    return {"difference": float(difference) if is_known else None, "agrees": is_known and bool(difference <= tolerance)}


def add_option(parser: argparse.ArgumentParser, table: str) -> None:
    text = f"replace this table in benchmarks/results.json; default: {table}"
    parser.add_argument("--record", nargs="?", const=table, metavar="TABLE", help=text)


def versions(*packages: str) -> dict[str, str]:
    return {package: version(package) for package in packages}


def load() -> dict[str, Any]:
    return json.loads(PATH.read_bytes())


def record(table: str | None, rows: Iterable[Mapping], peers: Mapping[str, str], machine: str = "") -> None:
    """Does nothing without a table, as when --record was not given."""
    if table:
        measurements = [x for row in rows for x in (row.measurements if isinstance(row, Row) else [row])]
        origin = {"machine": machine or _processor(), "peers": peers, "commit": _commit(), "command": _command()}
        save(load() | {table: origin | {"rows": measurements}})


def save(tables: Mapping[str, Any]) -> None:
    """With a row on each line, so that a diff can be read."""

    def entry(name: str, table: Mapping[str, Any]) -> str:
        fields = "".join(f'    "{key}": {json.dumps(x)},\n' for key, x in table.items() if key != "rows")
        rows = ",\n".join(f"      {json.dumps(_rounded(row), default=str)}" for row in table["rows"])
        return f'  {json.dumps(name)}: {{\n{fields}    "rows": [\n{rows}\n    ]\n  }}'

    entries = ",\n".join(entry(*item) for item in tables.items())
    PATH.write_text(f"{{\n{entries}\n}}\n", "utf-8", newline="\n")


def _rounded(x: Any) -> Any:
    if isinstance(x, Mapping):
        return {key: _rounded(value) for key, value in x.items()}
    return float(f"{x:.6g}") if isinstance(x, float) else x


def _processor() -> str:
    """As "AMD EPYC (Zen 5), avx512bf16, 2 cores, Linux"."""
    from chervil.devices.cpu import Cpu  # not at the top, since the peers' processes import this module too
    from chervil.devices.cpu.host import usable_cores

    details = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = match[1] if (match := re.search(r"model name\s*: (.*)", details)) else platform.machine()
    isa, design = re.match(r"(\S+) \(([^,]+)", Cpu().target.description).groups()
    name, design = re.sub(r"\((R|TM)\)", "", name), design.replace("znver", "Zen ")
    return f"{name} ({design}), {isa}, {usable_cores()} cores, {platform.system()}"


def _commit() -> str:
    command = ["git", "describe", "--always", "--exclude=*"]
    return subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True).stdout.strip()


def _command() -> str:
    """An absolute path means nothing on another machine, so only its part inside the folder of models is kept."""

    def portable(word: str) -> str:
        flag, equals, path = word.rpartition("=")
        if not os.path.isabs(path):
            return word
        inside = re.search(r".*/((float32|other|language|tensorflow|npm)(/.*)?)$", Path(path).as_posix())
        return flag + equals + (f"FOLDER/{inside[1]}" if inside else Path(path).name)

    return shlex.join(["python", *map(portable, sys.orig_argv[1:])])
