"""Helpers that write C source."""

import math
import textwrap
from collections.abc import Iterable
from pathlib import Path
from string import Template

import numpy as np


def filled(template: str, **fields: object) -> str:
    return Template(Path(__file__).with_name(template).read_text("utf-8")).substitute(fields)


def joined(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def wrapped(items: Iterable[object]) -> str:
    """The lines of an array's initialiser."""
    texts, each = list(map(str, items)), 12
    return textwrap.indent(",\n".join(joined(texts[i : i + each]) for i in range(0, len(texts), each)), "    ")


def c_float(number: float) -> str:
    """One that is not finite becomes NAN."""
    return f"{np.float32(number)!s}f" if math.isfinite(number) else "NAN"
