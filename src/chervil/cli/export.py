"""`chervil export`."""

import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from chervil.cli import terminal
from chervil.cli.engines import fixed_shapes
from chervil.cli.images import ImageOptions
from chervil.cli.placement import Placement
from chervil.cli.terminal import Report
from chervil.errors import InputError
from chervil.formats.chv import Archive, is_chv
from chervil.formats.files import OpenFile
from chervil.frozen import frozen
from chervil.runtime.compile.precision import Ranges

# Each is a package in deploy/. Any other target is a triple.
_NAMED_TARGETS = ("web", "openvx")


@frozen
class WebOptions:
    labels: Path | None
    backends: str | None  # with commas
    image: ImageOptions


def report(
    model: str,
    target: str,
    folder: Path,
    name: str | None,
    isa: str | None,
    tensors: Sequence[str],
    shapes: Sequence[str],
    placement: Placement,
    web: WebOptions,
) -> Report:
    from chervil.deploy.export_model import ExportModel
    from chervil.deploy.folder import write_folder

    start = time.perf_counter()
    package, arguments = target if target in _NAMED_TARGETS else "native", _arguments(target, isa, web, placement)
    given = {"shapes": fixed_shapes(model, shapes), "outputs": tensors or None, "precision": placement.precision}
    options = _with_saved(model, {**given, "calibration": placement.calibration, "winograd": placement.winograd})
    exported = ExportModel(model, name=name, **options)
    files = import_module(f"chervil.deploy.{package}").export(exported, *arguments)
    write_folder(folder, files)
    return {
        "target": target,
        "name": exported.name,
        "precision": exported.precision.name,
        "folder": str(folder),
        "files": [{"name": file, "bytes": len(data)} for file, data in files.items()],
        "seconds": time.perf_counter() - start,
    }


def show(report: Report) -> None:
    terminal.table(["File", ">Size"], [(x["name"], terminal.size(x["bytes"])) for x in report["files"]])
    took = terminal.duration(report["seconds"])
    terminal.say(f"Exported {report['name']} for {report['target']} to {report['folder']} in {took}")


def _arguments(target: str, isa: str | None, web: WebOptions, placement: Placement) -> list[Any]:
    """What the target's `export` takes after the model. A flag that it has no use for is refused."""
    if isa is not None and target in _NAMED_TARGETS:
        raise InputError(f"--isa is for native targets, not for {target}")
    if target == "web":
        from chervil.deploy.web.demo import Demo

        backends = (web.backends or "").replace(",", " ").split()
        if web.backends is not None and not backends:
            raise InputError("--backends names no back end; it takes a list such as wasm,webgpu")
        return [backends, Demo(web.labels, (web.image.mean, web.image.std) if web.image.is_normalised else None)]
    for flag, value in (("--labels", web.labels), ("--backends", web.backends)):
        if value is not None:
            raise InputError(f"{flag} is for --target web, not for {target}")
    if web.image.is_normalised and placement.calibration is None:
        raise InputError(f"--mean and --std scale the pictures of --target web or of --calibration, not of {target}")
    return [] if target in _NAMED_TARGETS else [target, isa]


def _with_saved(model: str, given: dict[str, Any]) -> dict[str, Any]:
    """The options that flags set, and for the rest those that a .chv file was saved with."""
    saved = Archive(OpenFile.open(Path(model))).index["options"] if is_chv(Path(model)) else {}
    chosen = {name: saved.get(name) if value is None else value for name, value in given.items()}
    options = {name: value for name, value in chosen.items() if value is not None}
    if saved.get("ranges") is not None and options["precision"] == saved["precision"]:
        options.setdefault("calibration", Ranges(saved["ranges"]))
    return options
