"""The flags that say where and how a model runs, and what they led to."""

import re
from dataclasses import asdict
from fractions import Fraction
from typing import Any

from chervil.api.engine import Engine, compiled_model
from chervil.cli.subprocess_runner import open_engine
from chervil.cli.terminal import Report
from chervil.frozen import frozen

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


@frozen
class Placement:
    """Arguments of `chervil.compile`. None keeps the default, or what a .chv file was saved with."""

    device: str | None = None
    threads: int | None = None
    strict: bool | None = None
    memory_budget: int | None = None
    tune: bool | None = None
    precision: str | None = None
    calibration: list[dict[str, Any]] | None = None
    winograd: bool | None = None

    def open(self, model: str, **options: Any) -> Engine:
        return open_engine(model, **asdict(self), **options)


def parse_bytes(text: str) -> int | None:
    """Reads 1000000, 32e6, 32MB and 1.5GiB. None for anything else, or a size that no memory has."""
    match = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]{1,19})?(?:e[0-9]{1,2})?) ?([kmgt]i?|)b?", text.strip().lower())
    count = int(Fraction(match[1]) * _UNITS[match[2]]) if match else 0
    return count if 0 < count < 2**62 else None


def in_flags(message: str) -> str:
    """The library's errors name its arguments, which the command line spells otherwise."""
    message = re.sub(r"\bprecision='([\w.]+)'", r"--precision \1", message)
    message = re.sub(r"(needs calibration data): an iterable.*", r"\1: give typical inputs with --calibration", message)
    message = re.sub(r"\bcolumns=\{(\w+): COLUMN\}", r"--column \1=COLUMN", message)
    message = message.replace("so give the prompt as a string", "so it can only continue a text, with --raw")
    message = re.sub(r"\b(context|weights)='?(\w+)'?", r"--\1 \2", message)
    return re.sub(r"\bmemory_budget(?:=| )", "--memory-budget ", message.replace("strict=True", "--strict"))


def describe_device(engine: Engine) -> Report:
    hardware = compiled_model(engine).device.hardware
    return {"name": engine.device, "description": hardware.description, "software": hardware.is_software}
