"""`chervil run`."""

import os
import zipfile
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import numpy as np

from chervil.cli import terminal
from chervil.cli.engines import first_run, open_resized
from chervil.cli.feeds import FeedOptions
from chervil.cli.placement import Placement, describe_device
from chervil.cli.results import flattened, type_name
from chervil.cli.terminal import Report
from chervil.errors import InputError
from chervil.formats.files import write_atomically
from chervil.ir import dtypes
from chervil.ir.dtypes import Array
from chervil.ir.scalars import widened

_FIRST, _TOP = 8, 5
_MAX_IN_FULL = 8


def report(
    model: str, options: FeedOptions, tensors: Sequence[str] | None, output: Path | None, placement: Placement
) -> Report:
    if output and output.suffix.lower() not in (".npz", ".npy"):
        raise InputError(f"--output {output}: the name must end in .npz or .npy")
    engine = open_resized(placement, model, options.shapes, outputs=tensors)
    feed, outputs = first_run(engine, options)
    arrays = list(flattened(outputs))
    if output:
        _write(output, [(name, array) for name, array in arrays if array is not None])
    summaries = [_summary(name, array) for name, array in arrays]
    return {
        "device": describe_device(engine),
        "inputs": feed.describe(),
        "outputs": summaries,
        "file": output and str(output),
    }


def show(report: Report) -> None:
    terminal.show_feed(report["inputs"])
    outputs = report["outputs"]
    rows = [(x["name"], terminal.type_text(x), *(_number(x[key]) for key in ("min", "max", "mean"))) for x in outputs]
    terminal.table(["Output", "Type", ">Min", ">Max", ">Mean"], rows)
    for position, x in enumerate(outputs):
        name = terminal.printable(x["name"])
        if x["first"] and position < _MAX_IN_FULL:
            more = " ..." if np.prod(x["shape"]) > _FIRST else ""
            terminal.say(f"{name}: {' '.join(map(_number, x['first']))}{more}")
            if x["top"]:
                terminal.say("  largest: " + ", ".join(f"[{y['index']}] {_number(y['value'])}" for y in x["top"]))
        if x["nan"] or x["infinite"]:
            terminal.say(f"{name} has {x['nan']} NaN and {x['infinite']} infinite values", "yellow")
    terminal.show_device(report["device"])
    if report["file"]:
        terminal.say(f"Wrote {report['file']}")


def _summary(name: str, array: Array | None) -> Report:
    if array is None:
        return _summary(name, np.zeros(0)) | {"dtype": None, "shape": None}
    first = widened(array.ravel()[:_FIRST])
    flat = np.zeros(0) if array.dtype == dtypes.OBJECT else widened(array.ravel())
    finite, nan = flat[np.isfinite(flat)], int(np.isnan(flat).sum())
    # A float vector is often a classifier's scores.
    is_scores = dtypes.is_float(flat.dtype) and flat.size > _FIRST and flat.size in array.shape
    top = np.argsort(-flat, kind="stable")[:_TOP].tolist() if is_scores else []
    with np.errstate(over="ignore"):
        mean = float(finite.mean(dtype=np.float64)) if finite.size else None
    return {
        "name": name,
        "dtype": type_name(array.dtype),
        "shape": array.shape,
        "min": finite.min().item() if finite.size else None,
        "max": finite.max().item() if finite.size else None,
        "mean": mean,
        "nan": nan,
        "infinite": flat.size - finite.size - nan,
        "first": first.tolist(),
        "top": [{"index": index, "value": flat[index].item()} for index in top],
    }


def _number(value: float | str | None) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else repr(value)


def _write(path: Path, outputs: Sequence[tuple[str, Array]]) -> None:
    arrays = {name: _storable(array) for name, array in outputs}
    if len(arrays) < len(outputs):
        raise InputError("an output has the name of an element of a sequence; write them apart, with --tensor")
    buffer = BytesIO()
    if path.suffix.lower() == ".npy":
        if len(arrays) != 1:
            raise InputError(f"{path} cannot hold {len(arrays)} outputs: write a .npz file, or pick one with --tensor")
        np.save(buffer, next(iter(arrays.values())), allow_pickle=False)
    else:
        # np.savez would take an output named "file" for its own argument.
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, array in arrays.items():
                if "\0" in name or len(name.encode()) > 65000:
                    raise InputError(f"a .npz file cannot hold the name {name!r:.80}; use --tensor and a .npy file")
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"cannot write {str(path)!r}: it is not a regular file")
        write_atomically(Path(os.path.realpath(path)), [buffer.getvalue()], durable=True)
    except OSError as error:
        raise InputError(f"cannot write {str(path)!r}: {error.strerror}") from None


def _storable(array: Array) -> Array:
    """NumPy's format would pickle objects, and lacks bfloat16 and the narrow types, which wider ones hold exactly."""
    if array.dtype == dtypes.OBJECT:
        return array.astype(str)
    return array if array.dtype == np.float16 else widened(array)
