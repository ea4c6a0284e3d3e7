"""What a precision costs in accuracy, for `chervil verify`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from chervil.cli import terminal
from chervil.cli.agreement import compare
from chervil.cli.terminal import Report
from chervil.ir import dtypes
from chervil.ir.dtypes import Array

# Shares of an output's largest value. They leave a margin over the costs that docs/reference/precision.md lists.
TOLERANCES = {"tf32": 0.01, "fp16": 0.01, "bf16": 0.05, "int8": 0.25, "q7.8": 0.25}


def costs(got: Mapping[str, Any], exact: Mapping[str, Any], precision: str, tolerance: float | None) -> list[Report]:
    """One for each output. Unless a tolerance is given, outputs that are not floats must not change."""
    found = []
    for name, expected in exact.items():
        items = expected if isinstance(expected, list) else [expected]
        allowed = TOLERANCES[precision] if tolerance is None and all(map(_is_floats, items)) else tolerance
        (x,) = compare(got, {name: expected}, allowed)
        ours = got.get(name)
        cost = x.to_json() | {"cosine": None, "top_agreement": None}
        if _is_floats(expected) and isinstance(ours, np.ndarray) and ours.shape == expected.shape and ours.size:
            a, b = ours.astype(np.float64), expected.astype(np.float64)
            cost |= {"cosine": _cosine(a, b), "top_agreement": _top_agreement(name, a, b)}
        found.append(cost)
    return found


def show(report: Report) -> None:
    rows = [
        (
            *(x["name"], "yes" if x["agrees"] else "NO", f"{x['error']:.1e}", f"{x['tolerance']:g}"),
            "-" if x["cosine"] is None else f"{x['cosine']:.6f}",
            "-" if x["top_agreement"] is None else f"{x['top_agreement']:.0%}",
        )
        for x in report["outputs"]
    ]
    terminal.table(["Output", "Agrees", ">Difference", ">Allowed", ">Cosine", ">Same top label"], rows)
    terminal.show_device(report["device"])
    verdict, colour = ("is within", "green") if report["agrees"] else ("is outside", "red")
    exact = "Chervil's exact result" if report["against"] == "exact" else report["against"]
    terminal.say(f"{report['precision']} {verdict} the allowed difference from {exact}.", colour)


def _is_floats(value: object) -> bool:
    return isinstance(value, np.ndarray) and dtypes.is_float(value.dtype)


def _cosine(got: Array, exact: Array) -> float | None:
    """Over the places where the exact result is finite. A vector of zeros has no direction."""
    finite = np.isfinite(exact)
    a, b = got[finite], exact[finite]
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(a) * np.linalg.norm(b)
        return float(np.clip(a @ b / lengths, -1, 1)) if lengths else None


def _top_agreement(name: str, got: Array, exact: Array) -> float | None:
    """The share of rows with the same largest element, for what may be scores: a vector, a batch of them, or logits."""
    if "logit" not in name.lower():
        while exact.ndim > 2 and exact.shape[-1] == 1:
            got, exact = got[..., 0], exact[..., 0]
        if exact.ndim > 2:
            return None
    return float(np.mean(got.argmax(-1) == exact.argmax(-1))) if exact.ndim and exact.shape[-1] > 1 else None
