"""Decides what the demo page feeds to each input, and how it shows each output."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chervil.deploy.web.labels import fitted, read_labels
from chervil.errors import InputError, listed
from chervil.formats.model import TensorInfo
from chervil.frozen import frozen
from chervil.ir import dims, dtypes
from chervil.ir.dims import Symbol
from chervil.ir.graph import Value

Ports = Sequence[tuple[TensorInfo, Value]]

_CACHE = re.compile(r"(?<![a-z])(past|present|cache|kv)(?![a-z])", re.IGNORECASE)
_MIN_SIDE = 5


@frozen
class Demo:
    """With a `scale`, pixels go from 0 to 1, less its mean, divided by its standard deviation."""

    labels: Path | None = None
    scale: tuple[Sequence[float], Sequence[float]] | None = None

    def settings(self, inputs: Ports, outputs: Ports) -> dict[str, Any]:
        """For chervil-demo.js. Raises InputError if the options do not suit the model."""
        caches = _caches(inputs, outputs)
        pictures = ((x, axes) for x, _ in inputs if x.name not in caches.values() and (axes := _image_axes(x)))
        picture, axes = next(pictures, (None, {}))
        self._check_scale(picture, axes)
        shown = [x for x, _ in outputs if x.name not in caches]
        roles = _detector_roles(shown) if picture else {}
        for x in shown:
            if x.name not in roles and _is_row(x) and (picture or self.labels):
                roles[x.name] = "classes"
            elif picture and len(x.shape or ()) > 3 and not _CACHE.search(x.name):
                roles.setdefault(x.name, "picture")  # if its sizes turn out to be those of one
        return {
            "picture": picture and {"name": picture.name, "axes": axes},
            "scale": self.scale and dict(zip(("mean", "std"), self.scale)),
            "caches": list(caches.items()),
            "roles": list(roles.items()),
            "labels": _checked_labels(self.labels, shown, roles) if self.labels else [],
        }

    def _check_scale(self, picture: TensorInfo | None, axes: dict[str, int]) -> None:
        if self.scale is None:
            return
        if picture is None or picture.shape is None:
            raise InputError("--mean and --std scale a picture, and no input of the model is one")
        if not dtypes.is_float(picture.dtype):
            raise InputError(f"input {picture.name!r} is {picture.dtype.name}, so --mean and --std do not apply")
        channels = size if isinstance(size := picture.shape[axes["channel"]], int) else 3
        if set(map(len, self.scale)) - {1, channels}:
            raise InputError(f"--mean and --std take one number, or one for each of {channels} channels")


def _caches(inputs: Ports, outputs: Ports) -> dict[str, str]:
    """The outputs that a next run would take, each with its input. Models list both in the same order."""
    pairs: dict[str, str] = {}
    takes_tokens = any(x.dtype.kind == "i" and x.dtype.itemsize > 2 and x.rank < 3 for _, x in inputs)
    for x, before in inputs:
        has_twin = before.rank > 3 and sum(other.type == before.type for _, other in inputs) > 1  # keys and values
        for y, after in outputs:
            is_likely = bool(_CACHE.search(x.name) and _CACHE.search(y.name)) or (takes_tokens and has_twin)
            if y.name not in pairs and _continues(before, after, is_likely):
                pairs[y.name] = x.name
                break
    return pairs


def _continues(before: Value, after: Value, is_likely: bool) -> bool:
    """Whether it has the same sizes, if other signs make that enough, or else grows along one axis."""
    if (before.dtype, before.rank) != (after.dtype, after.rank):
        return False
    changed = [(old, new) for old, new in zip(before.shape, after.shape) if old != new]
    if is_likely:
        return not any(isinstance(old, int) and isinstance(new, int) for old, new in changed)
    grown = [old for old, new in changed if isinstance(old, Symbol) and dims.stride_of(new, old) == 1]
    return len(grown) == 1 and sum(isinstance(old, int) or not isinstance(new, int) for old, new in changed) == 1


def _image_axes(x: TensorInfo) -> dict[str, int] | None:
    shape, rank = x.shape or (), len(x.shape or ())
    if rank < 3 or x.dtype in (dtypes.INT64, dtypes.BOOL) or _CACHE.search(x.name):
        return None
    layouts = [(rank - 3, rank - 2, rank - 1), (rank - 1, rank - 3, rank - 2)]
    roomy = [axes for axes in layouts if not any(isinstance(n := shape[a], int) and n < _MIN_SIDE for a in axes[1:])]
    found = [axes for counts in ((3,), (1, 4)) for axes in roomy if shape[axes[0]] in counts]
    found += [axes for axes in layouts if "channel" in str(shape[axes[0]]).lower()]
    return dict(zip(("channel", "row", "column"), found[0])) if found else None


def _own_sizes(x: TensorInfo) -> list[int | str | None]:
    """Without the batch, and without axes of size 1."""
    shape = x.shape or ()
    return [size for size in shape[len(shape) > 1 and isinstance(shape[0], str) :] if size != 1]


def _is_row(x: TensorInfo) -> bool:
    """Whether it may hold a score for each class. A batch may have lost its name."""
    sizes, is_scores = _own_sizes(x), dtypes.is_float(x.dtype) or x.dtype.name in ("int8", "uint8")
    return is_scores and (len(sizes) == 1 or (sizes == list(x.shape or ()) and sizes[:-1] == [None]))


def _detector_roles(outputs: Sequence[TensorInfo]) -> dict[str, str]:
    """Boxes [n, 4] beside scores and classes [n], and perhaps their count; or all of those in rows [n, 6]."""
    for x in outputs:
        sizes = _own_sizes(x)
        if len(sizes) == 2 and sizes[1] == 6 and dtypes.is_float(x.dtype):
            return {x.name: "detections"}
        columns = [y.name for y in outputs if _own_sizes(y) == sizes[:1]]
        if len(sizes) == 2 and sizes[1] == 4 and dtypes.is_float(x.dtype) and 0 < len(columns) < 3:
            counts = [y.name for y in outputs if not _own_sizes(y)]
            return {x.name: "boxes"} | dict.fromkeys(columns, "column") | dict.fromkeys(counts[:1], "count")
    return {}


def _checked_labels(path: Path, outputs: Sequence[TensorInfo], roles: dict[str, str]) -> list[str]:
    labels = read_labels(path)
    counts = {x.name: _own_sizes(x)[-1] for x in outputs if roles.get(x.name) == "classes"}
    if {"boxes", "detections"} & {*roles.values()}:
        return labels
    if any(not isinstance(count, int) or fitted(labels, count) for count in counts.values()):
        return labels
    found = listed(f"output {name!r} has {count} classes" for name, count in counts.items())
    problem = found if counts else "no output is a row of scores or a list of boxes"
    if len(labels) - 1 in counts.values():
        problem += ", and neither the first label nor the last stands for the background"
    raise InputError(f"{str(path)!r} has {len(labels)} labels, but {problem}")
